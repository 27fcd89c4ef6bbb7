"""Reduced precision keeps large activations in float16, wherever they provably fit."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

import stridewise as sw
from harness import assert_close, build, noise, run_graph
from planning import TARGETS, apply, graph_of, plan
from stridewise import graph as ir
from stridewise.codegen import default_target, host_targets
from stridewise.graph import evaluate
from stridewise.passes import canonical
from stridewise.passes.narrowing import bounds

TOLERANCE = 3e-3
SHAPE = (2, 1, 8, 12, 16)
CONVERTING = {t.lanes: t for t in reversed(host_targets()) if t.isa.converts_float16}.values()
"""The best target for each width of vector."""


@pytest.fixture
def everything_is_large():
    with mock.patch.object(bounds, "LARGE_BYTES", 0):
        yield


@pytest.fixture(params=CONVERTING, ids=lambda target: target.name)
def converting(request, everything_is_large):
    return request.param


def conv(b, x, channels, kernel=3, stride=1, *, pad=None, scale=1, bias=0.1):
    rank, pads = x.rank - 2, (kernel // 2 if pad is None else pad,) * (x.rank - 2)
    weight = noise(channels, x.shape[1], *[kernel] * rank) / (x.shape[1] * kernel**rank) ** 0.5
    weight *= np.reshape(scale, (-1, *[1] * (rank + 1)))
    terms = map(b.constant, (weight, bias * noise(channels)))
    return b.add(ir.Conv((stride,) * rank, (1,) * rank, pads, pads), x, *terms)


def norm(b, x, groups=0, gain=1, epsilon=1e-5):
    terms = (gain * (1 + noise(x.shape[1], seed=1) / 4), gain * noise(x.shape[1], seed=2) / 4)
    y = b.add(ir.GroupNorm(groups, epsilon), x, *map(b.constant, terms))
    return apply(b, "leaky_relu", y, b.constant(np.float32(0.01)))


def up(b, x, channels):
    rank = x.rank - 2
    weight = b.constant(noise(x.shape[1], channels, *[2] * rank) / x.shape[1] ** 0.5)
    return b.add(ir.ConvTranspose((2,) * rank, (1,) * rank, (0,) * rank, (0,) * rank), x, weight)


def unet(b, x, width=16, **options):
    normed = partial(norm, b, **options)
    skip = normed(conv(b, normed(conv(b, x, width)), width))
    low = normed(conv(b, skip, 2 * width, stride=2))
    joined = b.add(ir.Concat(1), up(b, low, width), skip)
    return conv(b, normed(conv(b, joined, width)), 3, kernel=1)


def stores_in(program):
    return sum("stores float16" in call.detail for call in program.calls)


def check(make, x, target, stores):
    """Compare a reduced run with float64, and count the layers that store float16."""
    graph = build(make, [x])
    (y,), program = run_graph(graph, [x], target=target, precision="reduced")
    assert stores_in(program) == stores
    assert_close(y, evaluate(graph, [x])[0], TOLERANCE)
    return program


@pytest.mark.parametrize(("width", "groups"), [(16, 0), (16, 4), (10, 0), (36, 1)])
def test_every_large_tensor_of_a_unet_is_narrowed(converting, width, groups):
    program = check(partial(unet, width=width, groups=groups), noise(*SHAPE), converting, stores=5)
    assert not any(call.is_conversion for call in program.calls)


def test_the_first_half_of_a_split_convolution_is_narrowed_too(converting):
    with mock.patch.object(canonical, "LARGE_SKIP_BYTES", 0):
        check(unet, noise(*SHAPE), converting, stores=6)


@pytest.mark.parametrize(("size", "gain"), [(1e30, 1), (1e-2, 1e8), (3e4, 1e-2)])
def test_values_far_past_the_range_of_float16(converting, size, gain):
    check(partial(unet, gain=gain), size * noise(*SHAPE), converting, stores=5)


def test_a_lone_spike_comes_near_the_bound_and_fits(converting):
    """With one tap of positive weights, nothing in the bound is loose but the norm's mean."""

    def net(b, x):
        pointwise = ir.Conv((1, 1), (1, 1), (0, 0), (0, 0))
        y = b.add(pointwise, norm(b, x, gain=1e3), b.constant(abs(noise(16, 8, 1, 1))))
        return conv(b, norm(b, y), 16)

    x = np.zeros((1, 8, 64, 64), np.float32)
    x[..., 5, 7] = 100
    graph = build(net, [x])
    stored = next(node.output for node in graph.nodes if isinstance(node.op, ir.Conv))
    (values,) = evaluate(ir.Graph(graph.inputs, (stored,), graph.nodes), [x])
    shares = values.max(axis=(0, 2, 3)) / bounds.bounds_of(graph)[stored].peaks
    assert 0.98 < shares.min() <= shares.max() <= 1
    check(net, x, converting, stores=1)


def test_each_channel_keeps_its_accuracy_beside_larger_ones_and_a_large_bias(converting):
    def net(b, x):
        scales = np.float32([0, *np.logspace(-8, 4, 15)])
        return norm(b, conv(b, norm(b, x), 16, scale=scales, bias=bias), epsilon=1e-20)

    x, bias = noise(1, 16, 20, 24), 0
    (expected,) = evaluate(build(net, [x]), [x])
    bias = 100  # The norm cancels it, which float32 itself could not.
    (y,), program = run_graph(build(net, [x]), [x], target=converting, precision="reduced")
    assert stores_in(program) == 1
    assert_close(y, expected, TOLERANCE)


def test_a_scan_with_a_large_offset_and_an_empty_one(converting):
    x = noise(*SHAPE) + 1000
    x[1] = 0
    check(unet, x, converting, stores=5)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_spoils_its_own_sample_and_no_other(converting, value):
    x = noise(*SHAPE)
    graph = build(unet, [x])
    (clean,), _ = run_graph(graph, [x], target=converting, precision="reduced")
    x[0, 0, 3, 4, 5] = value
    (y,), _ = run_graph(graph, [x], target=converting, precision="reduced")
    assert np.isnan(y[0]).all()
    np.testing.assert_array_equal(y[1], clean[1])


def after_layers(b, x, count):
    x = norm(b, x)
    for _ in range(count):
        x = apply(b, "relu", conv(b, x, 64))
    return norm(b, conv(b, x, 64))


UNPROVED = {
    "no norm before": lambda b, x: norm(b, conv(b, x, 64)),
    "a stem without padding": lambda b, x: norm(b, conv(b, conv(b, x, 2), 64, pad=0)),
    "an activation that grows": lambda b, x: norm(b, conv(b, apply(b, "exp", norm(b, x)), 64)),
    "a bound that is too loose": partial(after_layers, count=5),
    "a bound past float32": lambda b, x: norm(b, conv(b, norm(b, x, gain=1e20), 64)),
}


@pytest.mark.parametrize("name", UNPROVED)
def test_without_a_useful_bound_nothing_is_narrowed(name):
    stores = [
        stores_in(plan(graph_of(make, (1, 64, 256, 256)), TARGETS["avx2"], precision="reduced"))
        for make in (UNPROVED[name], partial(after_layers, count=1))
    ]
    assert stores == [0, 1]


def test_only_large_tensors_are_narrowed_and_only_on_a_cpu_that_converts():
    avx2, large = TARGETS["avx2"], graph_of(partial(unet, width=32), (1, 1, 64, 64, 64))
    narrow, wide = (plan(large, avx2, precision=each) for each in ("reduced", "float32"))
    assert (stores_in(narrow), stores_in(wide)) == (5, 0)
    assert narrow.arena_bytes < 0.6 * wide.arena_bytes
    assert not stores_in(plan(graph_of(unet, SHAPE), avx2, precision="reduced"))
    older = replace(avx2, isa=replace(avx2.isa, converts_float16=False))
    assert not stores_in(plan(large, older, precision="reduced"))


def test_one_plan_serves_free_sizes(everything_is_large):
    torch = pytest.importorskip("torch")
    from torch import nn

    def block(inputs):
        return nn.Conv2d(inputs, 16, 3, padding=1), nn.InstanceNorm2d(16), nn.ReLU()

    torch.manual_seed(0)
    net = nn.Sequential(*block(1), *block(16), nn.Conv2d(16, 2, 1)).eval()
    model = sw.compile(net, torch.zeros(2, 1, 40, 40), precision="reduced", dynamic=True)
    for shape in [(2, 1, 40, 40), (3, 1, 33, 61), (1, 1, 300, 70)]:
        x = 500 * noise(*shape)
        assert_close(model(x), net(torch.from_numpy(x)).detach().numpy(), TOLERANCE)
        report = model.explain(x)
        assert stores_in(report) == 2 * default_target().isa.converts_float16
        assert not report.notes
