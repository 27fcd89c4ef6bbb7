"""The AMX kernel, which a CPU without AMX emulates. Its sums of small integers must be exact."""

import random
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from test_conv_integers import check_sums, details, extremes
from test_conv_sweep import random_layer, with_random_shape

import onnx_models
from conv_cases import check_conv, small_integers
from harness import assert_close, build, channels_last, check, kernels_of, noise, run_graph
from planning import TARGETS, conv, graph_of, plan
from stridewise.base import hardware
from stridewise.codegen import default_target, host_targets
from stridewise.codegen.target import KIB, amx_is_withheld
from stridewise.graph import Concat, Conv, Elementwise, GroupNorm, MatMul
from stridewise.lowering.convolution.strips import Strips
from stridewise.lowering.rules import chains
from workloads.plans import NoSuchPlan, on_amx

needs_amx = pytest.mark.skipif(not host_targets()[0].isa.has_amx, reason="this CPU has no AMX")
BFLOAT16_TOLERANCE = 2e-2

LAYERS = [
    ("1x64x3x4x5 o70 k3 p1", 0),  # skips the planes that are padding
    ("1x32x3x9x9 o33 k3 p1", 200),  # whole lines are copied, and codes join their taps
    ("3x7x40 o33 k5 s3 p4 d2", 255),
    ("1x36x9x9 o24 g3 k3 s2 p1", 7),
    ("1x256x9x10 o16 k1 s2", 0),
    ("1x12x4x5 o16 k4 s2 p1 t", 9),
    ("1x20x5x300 o8 k2 d3", 0),  # lines are cut
    ("2x24x7x7 o40 k1", 128),
]


def same(b, x, channels, kernel=1, groups=1):
    """A 2-D layer with "same" padding."""
    weight = noise(channels, x.shape[1] // groups, kernel, kernel, seed=len(b.nodes))
    pads = (kernel // 2,) * 2
    op = Conv((1, 1), (1, 1), pads, pads, groups)
    return b.add(op, x, b.constant(weight / np.sqrt(weight[0].size, dtype=np.float32)))


@pytest.mark.parametrize(("layer", "zero"), LAYERS)
def test_codes(layer, zero):
    with on_amx():
        assert "uint8" in details(check_sums(layer, zero=zero))


@pytest.mark.parametrize("layer", [layer for layer, _ in LAYERS])
def test_bfloat16(layer):
    with on_amx():
        check_conv(layer, precision="bfloat16")


def test_on_each_target(target):
    with on_amx():
        check_sums("2x21x5x6 o51 k3 p1", zero=131, target=target)
        check_conv("2x21x5x6 o51 k3 p1", precision="bfloat16", target=target)


@pytest.mark.parametrize("weight", [-128, 127])
def test_nothing_saturates(weight):
    x, weights = np.full((1, 2048, 5), 255, np.uint8), np.full((9, 2048, 3), weight, np.int8)
    with on_amx():
        check_sums("1x2048x5 o9 k3 p1", x, weights)


def test_a_matrix_of_codes_is_read_in_place():
    with on_amx("in place"):
        check_sums("2x72x7x7 o40 k1", zero=3)


@pytest.mark.parametrize("at_start", [False, True])
def test_a_callers_codes_are_not_read_past_their_end(at_start):
    with on_amx():
        check_sums("1x13x4x5 o8 k1", extremes("uint8", 1, 13, 4, 5), zero=3, at_start=at_start)


def test_few_channels_are_interleaved_first():
    with on_amx("interleave"):
        check_sums("1x3x19x37 o20 k7 s2 p3", zero=135, order=None)


def test_weights_of_9_bits_are_declined():
    with pytest.raises(NoSuchPlan), on_amx():
        check_sums("1x16x9 o8 k1", weight=extremes("uint8", 8, 16, 1), weight_zero=3)


@pytest.mark.parametrize(
    "options",
    [
        {"output_order": None},
        {"weights_as_input": True},
        {"dynamic": True},
        {"target": replace(default_target(), l2_bytes=128 * KIB, cores=32)},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("layer", ["2x21x19x23 o40 k3 p1", "2x21x19x23 o40 k1"])
def test_planes_run_time_weights_free_sizes_and_small_boxes(layer, options):
    with on_amx():
        check_conv(layer, precision="bfloat16", **options)


def test_a_nan_reaches_only_the_outputs_that_read_it():
    """The rest of a pixel's last matrix meets weights of 0, and must not hold its neighbour."""
    x, op = channels_last(small_integers(1, 20, 6, 9)), Conv((1, 1), (1, 1), (1, 1), (1, 1))
    x[0, 0, 3, 4] = np.nan
    weights = small_integers(8, 20, 3, 3)
    with on_amx():
        (y,), _ = run_graph(build(op, [x, weights]), [x, weights], precision="bfloat16")
    reached = np.zeros(y.shape, bool)
    reached[..., 2:5, 3:6] = True
    np.testing.assert_array_equal(np.isnan(y), reached)


def test_pieces_prologues_residuals_and_statistics():
    def normalized(b, x):
        terms = (b.constant(noise(x.shape[1], seed=seed)) for seed in (1, 2))
        return b.add(Elementwise("relu"), b.add(GroupNorm(0, 1e-5), x, *terms))

    def net(b, x):
        skip = same(b, x, 32, 3)
        joined = b.add(Concat(1), normalized(b, same(b, skip, 21)), skip)
        return b.add(Elementwise("add"), same(b, joined, 32, 3), skip)

    x = channels_last(noise(2, 16, 21, 19))
    with on_amx():
        program = check(net, x, precision="bfloat16", tolerance=BFLOAT16_TOLERANCE)
    assert kernels_of(program) == ["amx", "amx", "norm factors", "amx"]
    assert "in place" in program.calls[1].detail or not default_target().has_fast_bfloat16


def test_in_strips(monkeypatch):
    def block(b, x):
        return same(b, same(b, same(b, x, 64), 64, 3, groups=64), 24)

    monkeypatch.setattr(chains, "expanded_plan", lambda *_: None)
    monkeypatch.setattr(chains, "best_strips", lambda _, layers, __: Strips(len(layers), (5, 1)))
    x = channels_last(noise(2, 32, 17, 13))
    with on_amx():
        program = check(block, x, precision="bfloat16", tolerance=BFLOAT16_TOLERANCE)
    assert kernels_of(program) == ["strips"] and "amx" in details(program)


@pytest.mark.parametrize("weight_shape", [(52, 21), (3, 52, 21)])
def test_a_matrix_product(weight_shape):
    arrays = [small_integers(3, 40, 52), small_integers(*weight_shape)]
    with on_amx():
        (actual,), _ = run_graph(build(MatMul(), arrays), arrays, precision="bfloat16")
    assert_close(actual, arrays[0] @ arrays[1], 0)


@pytest.mark.parametrize(
    ("precision", "is_used"), [("float32", False), ("reduced", False), ("bfloat16", True)]
)
def test_floats_take_it_only_in_bfloat16(precision, is_used):
    graph = graph_of(lambda b, x: conv(b, conv(b, x, 128), 128, 3), (1, 128, 28, 28))
    assert ("amx" in kernels_of(plan(graph, TARGETS["amx"], precision=precision))) == is_used


def test_a_wide_image_of_many_channels_is_cut_to_fit():
    graph = graph_of(lambda b, x: conv(b, x, 64, 3), (1, 1024, 8, 256))
    assert "amx" in kernels_of(plan(graph, TARGETS["amx"], precision="bfloat16"))


def check_a_random_layer(seed):
    rng = random.Random(seed)
    layer = with_random_shape(random_layer(rng), rng)
    target = replace(default_target(), l2_bytes=rng.choice((256, 2048)) * KIB)
    options = {"target": replace(target, cores=rng.choice((2, 64))), "dynamic": rng.random() < 0.3}
    options["order"] = rng.choice((None, "channels_last"))
    with on_amx():
        if seed % 2:
            check_sums(layer, zero=rng.choice((0, 1, 127)), **options)
        else:
            check_conv(layer, precision="bfloat16", weights_as_input=rng.random() < 0.2, **options)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(400))
def test_random_layers(seed):
    try:
        check_a_random_layer(seed)
    except NoSuchPlan:
        pytest.skip("its window would not fit in L2")


@needs_amx
def test_a_system_that_withholds_amx_gets_avx512():
    assert not amx_is_withheld()
    with mock.patch.object(hardware.system, "enable_amx", return_value=False):
        targets = host_targets.__wrapped__()
    assert targets[0].name == "avx512"
    with mock.patch("stridewise.codegen.target.host_targets", return_value=targets):
        assert amx_is_withheld()


@needs_amx
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has to be asked")
def test_older_threads_forked_children_and_signal_handlers_may_use_it(tmp_path):
    script = """
import faulthandler, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
faulthandler.enable()
older = ThreadPoolExecutor(1)
older.submit(int).result()
import stridewise as sw
model, x = sw.compile(sys.argv[1], precision="bfloat16"), np.ones((256, 256), np.float32)
assert "32x32" in str(model.explain())
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
assert all((model(x) == 256).all() for _ in range(200))
signal.setitimer(signal.ITIMER_REAL, 0)
assert (older.submit(model, x).result() == 256).all()
if not (child := os.fork()):
    os._exit(int((model(x) != 256).any()))
assert os.waitpid(child, 0)[1] == 0
"""
    text = "net (float[256, 256] x) => (float[256, 256] y) { y = MatMul(x, ones) }"
    model = onnx_models.parse(text, ones=np.ones((256, 256), np.float32))
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    subprocess.run([sys.executable, "-c", script, tmp_path / "net.onnx"], check=True)
