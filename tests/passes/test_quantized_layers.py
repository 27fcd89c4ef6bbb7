"""Each quantised layer stays within one step of the specification, in as few calls as it can."""

import math
from unittest import mock

import numpy as np
import pytest

from graph_tools import steps
from harness import assert_close, build, channels_last, check, kernels_of, noise, run_graph
from planning import TARGETS, apply, plan
from stridewise import graph as ir
from stridewise import passes
from stridewise.codegen.instructions.lookups import has_permutes
from stridewise.graph import evaluate
from stridewise.kernels.conv.multiply import INT8, UINT8
from stridewise.lowering.rules import chains


def codes(*shape, dtype="uint8", seed=0):
    limits, rng = np.iinfo(dtype), np.random.default_rng([seed, *shape])
    return channels_last(rng.integers(limits.min, limits.max + 1, shape).astype(dtype))


def grid(b, scale, zero, dtype):
    return b.constant(np.asarray(scale, np.float32)), b.constant(np.asarray(zero, dtype))


def quantize(b, x, scale, zero=0, dtype="uint8"):
    return b.add(ir.Quantize(), x, *grid(b, scale, zero, dtype))


def dequantize(b, x, scale=0.02, zero=0):
    return b.add(ir.Dequantize(), x, *grid(b, scale, zero, x.dtype))


def rounded(b, x, scale, zero=0, dtype="uint8"):
    return dequantize(b, quantize(b, x, scale, zero, dtype), scale, zero)


def weight(b, *shape, axis=0):
    """Weights with a scale for each index along an axis."""
    scales = np.linspace(1e-3, 2e-3, shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return dequantize(b, b.constant(codes(*shape, dtype="int8")), scales)


def conv(b, x, channels, kernel=1, groups=1):
    op = ir.Conv((1, 1), (1, 1), (kernel // 2,) * 2, (kernel // 2,) * 2, groups)
    shape = (channels, x.shape[1] // groups, kernel, kernel)
    return b.add(op, x, weight(b, *shape), b.constant(noise(channels)))


def check_steps(make, *arrays, order="channels_last", **options):
    """Nearly all codes must be the specification's, and the rest one step away. Gives the calls."""
    graph = build(make, arrays)
    (actual,), program = run_graph(graph, arrays, output_order=order, **options)
    (expected,) = evaluate(graph, arrays)
    assert actual.dtype == expected.dtype and len(np.unique(expected)) > 5
    errors = np.abs(actual.astype(int) - expected)
    assert errors.max() <= 1 and errors.mean() < 0.01
    return kernels_of(program)


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 37), ("int8", -91)])
def test_a_bias_and_a_clip_ride_in_the_epilogue(target, dtype, zero):
    def layer(b, x):
        y = conv(b, dequantize(b, x, zero=128), 21)
        y = apply(b, "clip", y, *(b.constant(np.float32(n)) for n in (0, 2)))
        return quantize(b, y, 0.01, zero, dtype)

    assert check_steps(layer, codes(1, 16, 5, 7), target=target)[-1] in ("pointwise", "direct")


def test_both_branches_of_a_residual_sum_stay_in_8_bits():
    def block(b, x):
        x = dequantize(b, x, zero=100)
        main, shortcut = (rounded(b, conv(b, x, 32, k), 0.05, 120) for k in (3, 1))
        return quantize(b, apply(b, "relu", apply(b, "add", main, shortcut)), 0.07)

    x = codes(1, 16, 6, 6)
    assert "map" not in check_steps(block, x, winograd=False)[-2:]
    fused = passes.fuse(passes.canonicalize(build(block, [x])))
    assert [node.output.dtype for node in fused.nodes] == ["uint8"] * 2


def test_an_activation_between_roundings_joins_its_layer():
    def silu(b, x):
        y = rounded(b, conv(b, dequantize(b, x, zero=128), 24), 0.03, 128)
        gate = rounded(b, apply(b, "sigmoid", y), 1 / 255)
        return quantize(b, apply(b, "multiply", y, gate), 0.03, 10)

    x = codes(1, 16, 6, 6)
    check_steps(silu, x, order=None)
    assert steps(passes.fuse(passes.canonicalize(build(silu, [x])))) == ["Fused"]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_table_gives_every_code_its_exact_result(target, dtype):
    def activation(b, x):
        x = dequantize(b, x, 0.04, 70)
        gate = rounded(b, apply(b, "hard_swish", x), 0.03, 20, dtype)
        return quantize(b, apply(b, "subtract", gate, x), 0.025, 5, dtype)

    x = np.arange(259).astype(dtype)
    if not has_permutes(target.isa):
        check_steps(activation, x, target=target)
        return
    (call,) = check(activation, x, target=target).calls
    assert call.detail.count("look_up") == 1 and "hard_swish" not in call.detail


def test_a_table_starts_from_codes_that_a_layer_needs_anyway():
    def net(b, x):
        y = rounded(b, conv(b, dequantize(b, x), 16), 0.03, 128)
        y = rounded(b, apply(b, "tanh", y), 0.01, 128)
        return conv(b, y, 16), quantize(b, apply(b, "exp", y), 0.02)

    fused = passes.fuse(passes.canonicalize(build(net, [codes(1, 16, 4, 4)])))
    assert sorted(steps(fused)) == ["Fused", "Fused", "Map"]


@pytest.mark.parametrize("kind", ["max", "average"])
def test_a_pool_reads_and_writes_codes(kind):
    def pool(b, x):
        op = ir.Pool(kind, (3, 3), (2, 2), (1, 1), (1, 1), (1, 1))
        return quantize(b, b.add(op, dequantize(b, x, zero=9)), 0.0213, 9)

    assert check_steps(pool, codes(1, 21, 9, 9)) == [f"{kind} pool"]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_reads_and_writes_codes(mode):
    def resize(b, x):
        op = ir.Resize(axes=(2, 3), sizes=(9, 11), mode=mode)
        return quantize(b, b.add(op, dequantize(b, x, zero=9)), 0.0213, 9)

    assert check_steps(resize, codes(1, 21, 4, 5)) == [f"{mode} resize"]


def test_a_max_pool_hands_codes_to_a_layer_without_a_quantize_between():
    def net(b, x):
        op = ir.Pool("max", (2, 2), (2, 2), (1, 1), (0, 0), (0, 0))
        return quantize(b, conv(b, b.add(op, dequantize(b, x, zero=128)), 16), 0.03, 128)

    x = codes(1, 16, 8, 8)
    check_steps(net, x)
    fused = passes.fuse(passes.canonicalize(build(net, [x])))
    assert [node.output.dtype for node in fused.nodes] == ["uint8"] * 2


@pytest.mark.parametrize(
    ("scale", "zero", "inputs", "wide"),
    [(0.02, 128, 16, 40), (0.002, 0, 64, 48), (0.02, 117, 19, 33)],
)
def test_an_expansion_runs_inside_its_depthwise_layer(integer_target, scale, zero, inputs, wide):
    def block(b, x):
        y = conv(b, rounded(b, x, scale, zero), wide)
        return quantize(b, conv(b, rounded(b, y, 0.02, 99), wide, 3, groups=wide), 0.03, 128)

    with mock.patch.object(chains, "cycles_apart", return_value=math.inf):
        kernels = check_steps(block, channels_last(noise(2, inputs, 9, 11)), target=integer_target)
    if integer_target.isa.architecture == "x86_64":
        assert "expanded depthwise" in kernels
        assert ("widen" in kernels) == (inputs % 4 > 0 or not UINT8.is_native(integer_target))
    elif INT8.is_native(integer_target):
        assert ("expanded depthwise" in kernels) == (inputs % 4 == 0)


def test_layers_write_their_codes_into_a_concatenation():
    def join(b, x):
        x = dequantize(b, x, zero=128)
        parts = (rounded(b, conv(b, x, n), scale, 128) for n, scale in ((16, 0.02), (24, 0.033)))
        return quantize(b, b.add(ir.Concat(1), *parts), 0.033, 128)

    assert not {"copy", "convert"} & set(check_steps(join, codes(1, 16, 5, 5)))


def test_a_depthwise_layer_takes_a_scale_and_a_zero_point_for_each_channel():
    def layer(b, x):
        scales, zeros = np.linspace(0.01, 0.03, 20), np.arange(20) * 9
        x = dequantize(b, x, scales.reshape(-1, 1, 1), zeros.reshape(-1, 1, 1))
        return quantize(b, conv(b, x, 20, 3, groups=20), 0.05, 128)

    assert check_steps(layer, codes(1, 20, 7, 9))[-1] == "depthwise"


@pytest.mark.parametrize("axis", [0, 1])
def test_a_transposed_layers_scales_may_lie_along_either_axis(axis):
    def layer(b, x):
        op = ir.ConvTranspose((1, 1), (1, 1), (0, 0), (0, 0), 2)
        y = b.add(op, dequantize(b, x, zero=128), weight(b, 16, 12, 1, 1, axis=axis))
        return quantize(b, y, 0.02, 128)

    check_steps(layer, codes(1, 16, 4, 5))


def test_a_norm_and_a_mean_take_their_statistics_from_the_codes():
    def net(b, x):
        y = rounded(b, conv(b, dequantize(b, x, zero=128), 16), 0.03, 125)
        norm = b.add(ir.GroupNorm(4, 0.5), y, *(b.constant(noise(16, seed=n)) for n in (1, 2)))
        return norm, b.add(ir.Reduce("mean", (2, 3)), y)

    x = codes(2, 16, 9, 9)
    graph = build(net, [x])
    outputs, program = run_graph(graph, [x], output_order="channels_last")
    for actual, expected in zip(outputs, evaluate(graph, [x]), strict=True):
        assert np.abs(actual - expected).mean() < 1e-4
    assert not {"statistics", "reduce"} & set(kernels_of(program))


def test_a_zero_point_may_be_known_only_as_the_model_runs():
    def layer(b, x, zero):
        return conv(b, b.add(ir.Dequantize(), x, b.constant(np.float32(0.02)), zero), 16, 3)

    arrays = [codes(1, 16, 5, 5), np.array(201, np.uint8)]
    graph = build(layer, arrays)
    (actual,), _ = run_graph(graph, arrays, winograd=False)
    assert_close(actual, evaluate(graph, arrays)[0])


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("isa", "above_least", "operands"),
    [
        ("avx512bf16", 131, " uint8"),
        ("avx2", 131, " int16"),
        ("avx2", 3, " uint8 split"),
        ("neon", 131, " int8"),
    ],
)
def test_codes_take_the_sign_that_the_cpu_multiplies(isa, above_least, operands, dtype):
    def net(b, x):
        for _ in range(2):
            x = conv(b, rounded(b, x, 0.1, np.iinfo(dtype).min + above_least, dtype), 64)
        return x

    program = plan(build(net, [noise(1, 64, 16, 16)]), TARGETS[isa])
    assert sum(operands in call.detail for call in program.calls) == 2
    assert kernels_of(program).count("map") == 1
