import contextlib
import math
from dataclasses import replace

import numpy as np
import pytest

from conv_cases import check_conv, small_integers, weight_shape
from harness import channels_last, check, kernels_of, noise
from stridewise.graph import Conv, ConvTranspose, Elementwise, GroupNorm
from stridewise.kernels.conv.multiply import BFLOAT16
from workloads.notation import Layer
from workloads.plans import multiplying_in, preferring

CASES = {
    "pointwise": [
        "2x24x9x7 o71",
        "1x118x5x3x4 o21",
        "1x1100x13 o105 nobias",
        "3x48x1x1 o54 g2",
    ],
    "direct": [
        "2x21x9x11 o24 k3 p1 s2",
        "1x54x5x6x7 o71 k3 p1",
        "1x600x6x5 o64 k3 p4 d4",
        "1x40x30 o38 g2 k7 p5 s3 d2",
        "1x24x7x7 o7 s2",
    ],
    "first layer": [
        "2x3x31x45 o24 k7 p3 s2",
        "1x1x5x9x40 o105 k3 p1",
        "1x4x700 o7 k10 s5 d3",
    ],
    "depthwise": [
        "2x54x5x9x17 g54 k3 p1",
        "1x21x19x23 g21 k5 p4 d2",
        "2x7x9x47 g7 k3 p3 d3",
        "1x137x5x19 g137 k3 p2 d2",
        "1x71x18x31 g71 k3 p1 s2",
        "1x7x15x16 o21 g7 k3x13 p2x6 s4x3 d2",
        "1x21x9x8x23 g21 k3 p2 d2",
        "1x105x300 g105 k31 p15",
        "2x24x7x9x23 g24 k3 p1 s1x2x2",
        "1x20x13x40 o40 g20 k3x2 p2x3 s2x3 d3x2",
    ],
    "narrow groups": ["1x22x9x20 o22 g11 k3 p1", "2x14x4x6x7 o21 g7 k1x3x3 p0x1x1 s1x2x2"],
    "transposed": [
        "2x24x3x4x5 o21 k2 s2 t",
        "1x21x7x6 o24 k3 s2 p1 op1 t",
        "1x24x9 o16 g2 k2 s3 d2 op2 t",
        "1x21x5x6 g21 k4 s2 p1 t",
        "1x6x5x6 o12 g3 k3 s2 t",
    ],
}
ALL_CASES = [(kernel, text) for kernel, texts in CASES.items() for text in texts]


def reaching(kernel, **options):
    """A strided transposed layer has no choice but its phases, each of which takes any plan."""
    return contextlib.nullcontext() if kernel == "transposed" else preferring(kernel, **options)


@pytest.mark.parametrize(("kernel", "text"), ALL_CASES)
def test_each_kernel_on_each_target(kernel, text, target):
    with reaching(kernel):
        check_conv(text, kernel, target=target, winograd=False)


@pytest.mark.parametrize(
    ("kernel", "text"), [(kernel, texts[0]) for kernel, texts in CASES.items()]
)
@pytest.mark.parametrize(
    "options",
    [
        {"order": None, "at_start": True},
        {"weights_as_input": True},
        {"dtype": "float16"},
        {"dtype": "bfloat16"},
        {"precision": "bfloat16"},
    ],
    ids=str,
)
def test_layouts_types_and_run_time_weights(kernel, text, options):
    # A pointwise layer is planned as a direct one until its input has been converted.
    with reaching(kernel, everywhere="order" not in options):
        check_conv(text, kernel, winograd=False, **options)


@pytest.mark.parametrize("text", ["1x21x9x11 o24 k3 p1", "1x1101x13 o20", "1x38x5 o10 g2"])
def test_bfloat16_pairs_on_each_target(text, target):
    with multiplying_in(BFLOAT16):
        (call,) = check_conv(text, target=target, precision="bfloat16", winograd=False).calls
    assert "bfloat16" in call.detail
    assert ("emulated" in call.detail) != target.isa.has_bfloat16_dot


@pytest.mark.parametrize(
    "text",
    [
        "2x40x3x4x13 o71 k2 s2 t",
        "3x40x11 o24 k3 s3 t",
        "2x40x5x1 o24 k2 s2 t",
        "2x48x3x1x7 o42 g2 k2x3x1 s2x3x1 t",
        "1x3000x2x3 o40 k2 s2 t",
    ],
)
def test_phases_whose_windows_abut_run_at_once(text, target):
    (call,) = check_conv(text, target=target).calls
    assert "phases at once" in call.detail
    layer = Layer.parse(text)
    assert call.flops == 2 * math.prod(layer.shape) * math.prod(weight_shape(layer)[1:])


def test_phases_at_once_share_a_norms_statistics_and_add_a_skip_connection(target):
    def layer(builder, x, weight, skip, scale):
        y = builder.add(ConvTranspose((2, 2), (1, 1), (0, 0), (0, 0)), x, weight)
        joined = builder.add(Elementwise("add"), y, skip)
        return builder.add(GroupNorm(0, 1e-5), joined, scale, scale)

    x, skip = channels_last(noise(2, 40, 9, 11)), channels_last(noise(2, 70, 18, 22))
    program = check(layer, x, noise(40, 70, 2, 2), skip, noise(70), target=target)
    assert any("4 phases at once" in call.detail for call in program.calls)


@pytest.mark.parametrize("text", ["1x403x1 o530", "2x22x1 o9000", "1x45x3x3 o530 k3"])
def test_one_or_two_pixels_read_weights_that_outgrow_l2_in_streams(text, target):
    small = replace(target, l2_bytes=256 << 10)
    (call,) = check_conv(text, target=small, winograd=False).calls
    assert "in streams" in call.detail


@pytest.mark.parametrize("groups", [1, 3, 24])
def test_asymmetric_padding(groups):
    op = Conv((1, 2), (1, 1), (0, 3), (2, 1), groups)
    check(op, channels_last(small_integers(1, 24, 6, 9)), small_integers(24, 24 // groups, 3, 3))


@pytest.mark.parametrize("channels", [3, 24])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, ::-1, ::-1, ::-1],
        lambda x: channels_last(x)[:, :, ::-2, ::-1],
        lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
        lambda x: np.broadcast_to(x[:, :1, :, :1], x.shape),
    ],
)
def test_any_input_strides(view, channels):
    x, weight = view(small_integers(2, channels, 8, 9)), small_integers(7, channels, 3, 3)
    check(Conv((1, 1), (1, 1), (1, 1), (1, 1)), x, weight, winograd=False, tolerance=0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_planes_with_an_epilogue_of_every_layout(dtype):
    def layer(builder, x, weight, residual, row):
        y = builder.add(Conv((1, 1), (1, 1), (1, 1), (1, 1)), x, weight)
        return builder.add(
            Elementwise("multiply"), builder.add(Elementwise("add"), y, residual), row
        )

    shapes = (2, 2, 5, 90), (5, 2, 3, 3), (2, 5, 5, 90), (90,)
    x, weight, residual, row = (noise(*shape, dtype=dtype) for shape in shapes)
    with preferring("planar"):
        program = check(
            layer,
            x,
            weight,
            channels_last(residual),
            row,
            tolerance=3e-3 if dtype == "float16" else 2e-6,
        )
    assert any("planar" in call.kernel + call.detail for call in program.calls)


@pytest.mark.parametrize(
    ("text", "in_place"), [("1x96x30x30 g96 k3 p1 s2", True), ("1x96x30x30 g96 k7 p3", False)]
)
def test_depthwise_stages_only_what_it_reads_often(text, in_place):
    (call,) = check_conv(text, "depthwise", at_start=True).calls
    assert ("in place" in call.detail) == in_place


def test_a_callers_planes_are_read_and_written_without_conversion():
    assert kernels_of(check_conv("1x3x20x37 o21 k3 p1", order=None)) == ["planar"]
