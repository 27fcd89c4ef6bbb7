"""Quantised convolutions and products against exact arithmetic, on extreme codes and weights."""

import random
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
from test_conv_sweep import random_layer, with_random_shape

from conv_cases import WINOGRAD_TOLERANCE, in_torch, operator, weight_shape
from harness import assert_close, build, kernels_of, laid_out, run_graph
from stridewise.codegen import host_targets
from stridewise.graph import Dequantize, MatMul, Quantize
from stridewise.kernels.conv.multiply import (
    INT8,
    INT16,
    UINT8,
    UINT8_SPLIT,
    UINT8_THEN_ADD,
    Multiply,
)
from workloads.notation import Layer
from workloads.plans import NoSuchPlan, preferring

ONE = np.float32(1)


def extremes(dtype, *shape):
    """Codes of which most are the least or the greatest that there are."""
    rng, limits = np.random.default_rng(shape), np.iinfo(dtype)
    anything = rng.integers(limits.min, limits.max + 1, shape)
    return np.choose(rng.integers(0, 3, shape), (limits.min, limits.max, anything)).astype(dtype)


def dequantized(b, codes, zero, scale=ONE):
    return b.add(Dequantize(), codes, b.constant(scale), b.constant(np.array(zero, codes.dtype)))


@contextmanager
def only(multiply):
    """Pretends that this is the CPU's one integer instruction. A CPU without it emulates it."""

    def is_native(self, target):
        return self is multiply or self.sum_dtype == "float32"

    with mock.patch.object(Multiply, "is_native", is_native):
        yield


def check_sums(layer, x=None, weight=None, zero=0, weight_zero=0, order="channels_last", **options):
    """The layer's sums must be exact. Unless `x` is given, its codes are made in the arena."""
    layer = Layer.parse(layer) if isinstance(layer, str) else layer
    weight = extremes("int8", *weight_shape(layer)) if weight is None else weight
    given = laid_out(extremes("uint8", *layer.shape) - ONE * zero if x is None else x, order)

    def convolve(b, codes):
        if x is None:
            codes = b.add(Quantize(), codes, b.constant(ONE), b.constant(np.uint8(zero)))
        operands = dequantized(b, codes, zero), dequantized(b, b.constant(weight), weight_zero)
        return b.add(operator(layer), *operands)

    (actual,), program = run_graph(build(convolve, [given]), [given], output_order=order, **options)
    whole = given if x is None else given.astype(int) - zero
    expected = in_torch(layer, whole, weight.astype(int) - weight_zero)
    if any("int" in call.detail.replace("pointwise", "") for call in program.calls):
        np.testing.assert_array_equal(actual, expected.astype(np.float32))
    elif "winograd" in details(program):
        assert_close(actual, expected, WINOGRAD_TOLERANCE)
    else:
        assert_close(actual, expected)
    return program


def details(program):
    return " ".join(f"{call.kernel} {call.detail}" for call in program.calls)


@pytest.mark.parametrize("weight", [-128, 127])
def test_nothing_saturates(integer_target, weight):
    """Two such products overflow the 16 bits in which `pmaddubsw` would add them."""
    x, weights = np.full((1, 2048, 5), 255, np.uint8), np.full((9, 2048, 3), weight, np.int8)
    program = check_sums("1x2048x5 o9 k3 p1", x, weights, target=integer_target, winograd=False)
    isa = integer_target.isa
    if isa.architecture == "x86_64" or "dotprod" in isa.extras:
        has_bytes = isa.has_vnni or "dotprod" in isa.extras
        assert "int8" in details(program)
        assert ("split" in details(program)) != has_bytes


@pytest.mark.parametrize("weight", [-64, 64])
def test_weights_of_7_bits_multiply_bytes_without_vnni(target, weight):
    x, weights = np.full((1, 2048, 5), 255, np.uint8), np.full((9, 2048, 3), weight, np.int8)
    with only(UINT8_THEN_ADD), preferring(multiply=UINT8_THEN_ADD):
        check_sums("1x2048x5 o9 k3 p1", x, weights, zero=9, target=target)


@pytest.mark.parametrize("weight", [-65, 65])
def test_one_larger_weight_rules_that_out(weight):
    weights = np.ones((9, 16, 3), np.int8)
    weights[-1, -1, -1] = weight
    with pytest.raises(NoSuchPlan), only(UINT8_THEN_ADD), preferring(multiply=UINT8_THEN_ADD):
        check_sums("1x16x5 o9 k3 p1", weight=weights)


@pytest.mark.parametrize("weight", [-128, 127])
def test_every_pair_of_codes_is_split_if_it_could_saturate(target, weight):
    """Each pixel has one pair among zeros, and the pairs take turns through the channels."""
    pixels = np.arange(256 * 256)
    x = np.zeros((1, 22, 2, pixels.size), np.uint8)
    x[0, pixels % 22, :, pixels] = np.stack(np.divmod(pixels, 256), axis=1)
    x, weights = x.reshape(1, 44, -1), np.full((9, 44, 1), weight, np.int8)
    with only(UINT8_SPLIT), preferring("split"):
        check_sums(f"1x44x{pixels.size} o9 k1", x, weights, target=target)


@pytest.mark.parametrize(
    ("layer", "zero", "plan"),
    [
        ("2x70x7x7 o40 k1", 0, "split"),
        ("1x64x3x4x5 o19 k3 p1", 0, "split indirect"),
        ("3x7x40 o33 k5 s3 p4 d2", 32, "split indirect"),
        ("1x36x9x9 o24 g3 k3 s2 p1", 7, "split indirect"),
        ("1x20000x1 o9 k1", 0, "split"),
    ],
)
def test_split_codes_serve_any_weights_without_vnni(layer, zero, plan):
    with only(UINT8_SPLIT), preferring(plan):
        check_sums(layer, zero=zero)


def test_codes_that_are_mostly_large_are_not_split():
    with pytest.raises(NoSuchPlan), only(UINT8_SPLIT), preferring("split"):
        check_sums("1x16x5 o9 k1", zero=128)


def test_sums_that_could_pass_int32_are_left_to_float32():
    x, weights = np.full((1, 70_000, 1), 255, np.uint8), np.full((2, 70_000, 1), -128, np.int8)
    layer = Layer.parse("1x70000x1 o2 k1")
    graph = build(
        lambda b, x: b.add(
            operator(layer), dequantized(b, x, 0), dequantized(b, b.constant(weights), 0)
        ),
        [x],
    )
    (actual,), _ = run_graph(graph, [x])
    assert_close(actual, in_torch(layer, x, weights), 1e-3)


@pytest.mark.parametrize("multiply", [UINT8, INT8, INT16], ids=lambda each: each.input_dtype)
def test_each_instruction_everywhere(target, multiply):
    with only(multiply), preferring(f" {multiply.input_dtype} "):
        check_sums("2x21x5x6 o19 k3 p1", zero=131, target=target)


@pytest.mark.parametrize(
    ("layer", "zero", "plan"),
    [
        ("1x64x3x4x5 o70 k3 p1", 0, "indirect"),  # skips taps that are all padding
        ("3x7x40 o33 k5 s3 p4 d2", 255, "indirect"),
        ("1x36x9x9 o24 g3 k3 s2 p1", 7, "indirect"),
        ("1x12x4x5 o16 k4 s2 p1 t", 9, "indirect"),
        ("2x24x7x7 o40 k1", 128, "in place"),
        ("1x3x19x37 o20 k7 s2 p3", 135, "interleave"),
        ("1x1x4x5x18 o32 k3 p1", 0, "interleave"),
    ],
)
def test_each_way_of_reading_bytes(layer, zero, plan):
    with only(UINT8), preferring(plan):
        check_sums(layer, zero=zero, order=None if plan == "interleave" else "channels_last")


@pytest.mark.parametrize(
    ("layer", "zero"), [("1x28x3x4x9 g7 k3 p1", 77), ("2x12x9 o9 g3 k3 s2", 0)]
)
def test_narrow_groups_multiply_words_of_codes(layer, zero):
    with only(UINT8), preferring("pixels uint8"):
        check_sums(layer, zero=zero)


@pytest.mark.parametrize("product", ["indirect", "F("])
def test_few_channels_are_interleaved_in_16_bits_too(product):
    with only(INT16), preferring("interleave", product):
        check_sums("2x3x9x21 o20 k3 s2 p1", zero=135, order=None)


@pytest.mark.parametrize(
    ("layer", "plan"), [("1x24x9x9 g24 k3 p1", "depthwise"), ("1x16x8x8 k3 p1", "winograd")]
)
def test_float_kernels_read_codes_and_pad_with_the_zero_point(layer, plan):
    with only(UINT8), preferring(plan):
        assert "int16" not in details(check_sums(layer, zero=200))


@pytest.mark.parametrize(
    ("layer", "zero", "plan"),
    [
        ("2x37x9x10 o19 k3 p1", 131, "F(4,3)F(4,3) fused"),
        ("1x16x3x7x9 o24 k3 p1", 255, "F(2,3)F(3,3)F(4,3) staged"),
        ("1x20x9x12 o18 g2 k3 s2 p1", 0, "F(2,3/2)F(4,3/2) fused"),
    ],
)
def test_winograd_in_integers_is_exact(layer, zero, plan):
    with only(INT16), preferring(plan, "int16"):
        check_sums(layer, zero=zero)


@pytest.mark.parametrize(("weight", "zero"), [(-128, 0), (127, 255)])
def test_winograd_takes_only_schemes_that_leave_room_for_the_sums(weight, zero):
    """F(4,3)F(4,3) keeps 26 bits. With 114 channels the sums just fit, and with 116 they do not."""

    def check(channels, plan):
        x = np.full((1, channels, 6, 6), 255 - zero, np.uint8)
        with only(INT16), preferring(plan, "int16"):
            weights = np.full((8, channels, 3, 3), weight, np.int8)
            check_sums(f"1x{channels}x6x6 o8 k3", x, weights, zero)

    check(114, "F(4,3)F(4,3) staged")
    check(116, "F(3,3)F(4,3) staged")
    with pytest.raises(NoSuchPlan):
        check(116, "F(4,3)F(4,3) staged")


@pytest.mark.parametrize("at_start", [False, True])
def test_a_callers_codes_are_not_read_past_their_end(at_start):
    check_sums("1x13x4x5 o8 k1", extremes("int8", 1, 13, 4, 5), zero=-3, at_start=at_start)


def test_weights_with_zero_points_take_16_bits_only_if_they_need_them():
    weight = extremes("uint8", 8, 16, 1)
    zeros = np.array([0, 255, 3, 100] * 2).reshape(8, 1, 1)
    with only(UINT8), preferring("uint8"):
        check_sums("1x16x9 o8 k1", weight=weight, weight_zero=128, zero=5)
    with only(INT16), preferring("int16"):
        check_sums("1x16x9 o8 k1", weight=weight, weight_zero=zeros, zero=5)


@pytest.mark.parametrize("weight_shape", [(52, 21), (3, 52, 21)])
def test_a_matrix_product(weight_shape):
    x, weight = extremes("uint8", 3, 10, 52), extremes("int8", *weight_shape)

    def multiply(b, x):
        return b.add(MatMul(), dequantized(b, x, 77), dequantized(b, b.constant(weight), 0))

    with only(UINT8), preferring("uint8"):
        (actual,), program = run_graph(build(multiply, [x]), [x])
    np.testing.assert_array_equal(actual, (x.astype(int) - 77) @ weight)
    assert kernels_of(program) == ["matmul"]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(300))
def test_random_layers(seed):
    rng = random.Random(seed)
    layer = with_random_shape(random_layer(rng), rng)
    dtype, options = rng.choice(("uint8", "int8")), {"target": rng.choice(host_targets())}
    options |= {"order": rng.choice((None, "channels_last")), "zero": rng.choice((0, 1, 127))}
    if rng.random() < 0.3:
        options["x"] = extremes(dtype, *layer.shape)
    if rng.random() < 0.2:
        options |= {"weight": extremes("uint8", *weight_shape(layer)), "weight_zero": 100}
    multiply = rng.choice((None, UINT8, UINT8, UINT8_THEN_ADD, UINT8_SPLIT, INT8, INT16))
    if multiply is UINT8_THEN_ADD and "weight" not in options:
        options["weight"] = extremes("int8", *weight_shape(layer)) // 2
    plans = ("indirect", "interleave", "planar", "first layer", "pixels", "fused", "staged")
    plan = "split" if multiply is UINT8_SPLIT else rng.choice(("", *plans))
    with only(multiply) if multiply else nullcontext():
        try:
            with preferring(plan):
                check_sums(layer, **options)
        except NoSuchPlan:
            with preferring(""):
                check_sums(layer, **options)
