"""The array rules, and what a wrong call is told."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import stridewise as sw
from harness import channels_last, noise
from onnx_models import assert_close, conv_model, conv_reference, parse, two_way_model
from stridewise.codegen import host_targets
from stridewise.engine.programs import PROGRAMS_KEPT
from stridewise.kernels.conv.multiply import PAIRS
from workloads.plans import multiplying_in

X = noise(1, 5, 9, 11)


@pytest.fixture(scope="module")
def fixed():
    return sw.compile(conv_model())


@pytest.fixture(scope="module")
def free():
    return sw.compile(conv_model("n, 5, h, w"))


@pytest.fixture(scope="module")
def two_way():
    return sw.compile(two_way_model())


def misaligned(x):
    shifted = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


@pytest.mark.parametrize(
    ("x", "last"),
    [
        pytest.param(X, False, id="contiguous"),
        pytest.param(channels_last(X), True, id="channels-last"),
        pytest.param(channels_last(noise(1, 8, 12, 12))[:, :5, 3:, 1:], True, id="cropped"),
        pytest.param(X[:, ::-1, ::-1, ::-1], False, id="reversed"),
        pytest.param(np.broadcast_to(X[:, :1, :, :1], X.shape), False, id="broadcast"),
        pytest.param(noise(1, 5, 18, 33)[..., ::2, ::3], False, id="stepped"),
        pytest.param(misaligned(X), False, id="misaligned"),
        pytest.param(channels_last(X).astype(">f4"), True, id="big-endian"),
        pytest.param(np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape), False, id="read-only"),
    ],
)
def test_any_strides_go_in_and_the_layout_comes_out(fixed, x, last):
    before = x.copy()
    y = fixed(x)
    assert_close(y, conv_reference(x))
    assert (np.moveaxis(y, 1, -1) if last else y).flags.c_contiguous
    np.testing.assert_array_equal(x, before)


def test_a_one_channel_image_gives_a_contiguous_output():
    conv = nn.Conv2d(1, 64, 3).to(memory_format=torch.channels_last).eval()
    x = torch.randn(1, 1, 100, 100).to(memory_format=torch.channels_last)
    y = sw.compile(conv, x)(x)
    assert y.is_contiguous()
    assert y.data_ptr() % 64 == 0
    assert_close(y, conv(x).detach().numpy())


def test_torch_in_gives_torch_out(fixed):
    y = fixed(torch.tensor(X, requires_grad=True))
    assert isinstance(y, torch.Tensor)
    assert_close(y, conv_reference(X))


def test_bfloat16_tensors_and_arrays():
    x = torch.randn(2, 3, 4).bfloat16()
    model = sw.compile(nn.ReLU().eval(), x)
    assert torch.equal(model(x), x.relu())
    y = model(x.float().numpy().astype("bfloat16"))
    assert y.dtype.name == "bfloat16"
    np.testing.assert_array_equal(y.astype(np.float32), x.relu().float())


def test_an_output_belongs_to_the_caller(fixed):
    first = fixed(X)
    fixed(-X)
    assert_close(first, conv_reference(X))
    identity = sw.compile(parse("net (float[4] x) => (float[4] y) { y = Identity(x) }"))
    x = noise(4)
    assert not np.shares_memory(identity(x), x)


def test_a_module_keeps_its_output_structure_and_its_weights_are_a_snapshot():
    class Net(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            return {"out": y, "more": [y.relu(), x]}

    net, x = Net(5, 4, 1).eval().requires_grad_(False), torch.tensor(X)
    expected, model = net(x), sw.compile(net, x)
    net.weight.zero_()
    torch.testing.assert_close(model(x), expected)


def test_inputs_by_position_and_by_name(two_way):
    a, b = noise(2, 3), noise(3, 3)[1:]
    for outputs in (two_way(a, b), two_way(a, b=b), two_way(b=b, a=a)):
        assert isinstance(outputs, tuple)
        np.testing.assert_array_equal(outputs, (a + b, a - b))
    assert list(two_way.run({"a": a, "b": b})) == ["total", "gap"]
    np.testing.assert_equal(two_way.run({"a": a, "b": b}, ["gap"]), {"gap": a - b})


def test_ports(free):
    (x,), (y,) = free.inputs, free.outputs
    assert (x.name, x.dtype, x.shape) == ("x", "float32", ("n", 5, "h", "w"))
    assert (y.name, y.dtype, y.shape[1]) == ("y", "float32", 7)


def test_many_shapes_keep_few_programs(free):
    for width in range(3, PROGRAMS_KEPT + 8):
        x = noise(width % 3 + 1, 5, 6, width)
        assert_close(free(x), conv_reference(x))
    assert free.executable.variant.cache_info().currsize == PROGRAMS_KEPT


def test_an_empty_batch(free):
    assert free(noise(0, 5, 6, 6)).shape == (0, 7, 4, 4)


def test_an_input_whose_values_decide_a_shape():
    model = sw.compile(
        parse("net (float[12] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    )
    x = noise(12)
    for shape in ([3, 4], [2, -1]):
        np.testing.assert_array_equal(model(x, np.array(shape)), x.reshape(shape))
    with pytest.raises(sw.InputError, match="cannot reshape"):
        model(x, np.array([5, 5]))


def test_threads_may_share_a_model(free):
    inputs = [noise(1, 5, 20 + index % 5, 30) * index for index in range(1, 41)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(free, inputs), strict=True):
            assert_close(y, conv_reference(x))


@pytest.mark.parametrize(
    ("x", "advice"),
    [
        (
            X.astype(np.float64),
            r'"x" is float64, but this model takes float32.*astype\("float32"\)',
        ),
        (X[0], r"x\[None\]"),
        (X[0, 0], "4 axes, not 2"),
        (X[:, :3], "5 channels on axis 1, not 3"),
        (np.moveaxis(X, 1, -1), "np.moveaxis"),
        (X[..., :8], "dynamic=True"),
        (X.tolist(), "is a list, not an array"),
        (np.ma.masked_less(X, 0), "masked"),
        (torch.empty(X.shape, device="meta"), r"is on meta.*x.cpu\(\)"),
        (torch.tensor(X).to_sparse(), "not a plain dense tensor"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_wrong_array_is_told_what_to_do(fixed, x, advice):
    with pytest.raises(sw.InputError, match=advice):
        fixed(x)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda model, x: model(x), '"b" is missing'),
        (lambda model, x: model(x, x, x), "Got 3 inputs"),
        (lambda model, x: model(x, a=x), '"a" is given twice'),
        (lambda model, x: model(x, c=x), 'no input "c". This model takes "a", "b"'),
        (lambda model, x: model(x, x[:1]), 'the size "n" is 2 elsewhere'),
        (lambda model, x: model.run([x, x]), "dict"),
        (lambda model, x: model.run({"a": x, "b": x}, ["sum"]), 'no output "sum"'),
        (lambda model, x: model.run({"a": x, "b": x}, cancel=True), "Cancel"),
        (lambda model, x: model.explain(), "free sizes"),
    ],
)
def test_a_wrong_call(two_way, call, complaint):
    with pytest.raises(sw.InputError, match=complaint):
        call(two_way, noise(2, 3))


def test_a_token_that_is_already_set(free):
    token = sw.Cancel()
    token.set()
    with pytest.raises(sw.Cancelled):
        free.run({"x": X}, cancel=token)


def test_a_free_size_that_is_too_small(free):
    with pytest.raises(sw.InputError, match=r"shape \[1, 5, 2, 11\] do not fit"):
        free(X[:, :, :2])


def test_a_shape_too_large_for_memory(free):
    with pytest.raises(sw.ResourceError, match="28,000,000,000,000 bytes"):
        free(np.broadcast_to(np.float32(0), (1, 5, 10**6 + 2, 10**6 + 2)))


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": "2"}, {"precision": "int8"}])
def test_a_wrong_option(options):
    with pytest.raises(sw.InputError, match=next(iter(options))):
        sw.compile(conv_model(), **options)


def test_explain_and_profile(fixed):
    report, timed = fixed.explain(X), fixed.profile(X)
    assert report == fixed.explain()
    (call,) = report.calls
    assert (call.flops, call.seconds, len(call.layers)) == (2 * 7 * 5 * 9 * 7 * 9, None, 2)
    assert (report.conversions, report.weight_bytes >= 7 * 5 * 9 * 4) == (0, True)
    assert timed.calls[0].seconds == timed.seconds > 0
    entries = json.loads(timed.to_json())
    assert (entries["calls"][0]["kernel"], entries["stages"]) == (call.kernel, 1)
    assert call.kernel in str(report)
    assert call.considered
    assert all(other in report.table(considered=True) for other in call.considered)


def test_reduced_precision_is_explained_and_survives_a_pickle():
    source = conv_model()
    with multiplying_in(PAIRS):
        model = pickle.loads(pickle.dumps(sw.compile(source, precision="reduced")))
        actual, report = model(X), model.explain()
    assert report.precision == "reduced" and "int16" in str(report)
    assert 0 < abs(actual - sw.compile(source)(X)).max() < 1e-3 * abs(actual).max()


def test_explain_says_where_bfloat16_has_no_instruction(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", host_targets()[-1].name)
    model = sw.compile(conv_model(), precision="bfloat16")
    assert "no bfloat16 instruction" in str(model.explain())
    np.testing.assert_allclose(model(X), conv_reference(X), atol=3e-2 * conv_reference(X).max())


def test_names_reach_the_terminal_as_text():
    source = conv_model()
    source.graph.node[0].name = "\x1b[2Jconv\n"
    table = str(sw.compile(source).explain())
    assert "\x1b" not in table
    assert r"\x1b[2Jconv\n" in table
