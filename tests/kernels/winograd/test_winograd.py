import itertools

import numpy as np
import pytest

from conv_cases import check_conv
from harness import channels_last, check, noise
from stridewise.graph import Conv
from stridewise.kernels.conv.multiply import BFLOAT16
from stridewise.kernels.winograd.transforms import Scheme, matrices
from workloads.plans import NoSuchPlan, multiplying_in, preferring

SCHEMES = [
    scheme
    for scheme in itertools.starmap(Scheme, itertools.product(range(1, 5), range(1, 8), (1, 2, 3)))
    if scheme.exists
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_scheme_is_a_convolution(scheme):
    rng = np.random.default_rng(0)
    line, taps = rng.standard_normal(scheme.points), rng.standard_normal(scheme.taps)
    b, g, a = map(np.array, matrices(scheme)[:3])
    expected = np.correlate(line, taps)[:: scheme.stride]
    np.testing.assert_allclose(a @ ((g @ taps) * (b @ line)), expected, atol=1e-9)


@pytest.fixture(params=["fused", "staged"])
def form(request):
    return request.param


@pytest.mark.parametrize(
    ("text", "schemes"),
    [
        ("2x21x7x9x10 o24 k3 p1", "F(4,3)F(4,3)F(4,3)"),
        ("1x32x3x9x6 o32 g4 k1x3x3 p0x1x1", "F(2,3)F(4,3)"),
        ("1x24x17x19 o71 k3 p2x3 d2x3", "F(4,3)F(3,3)"),
        ("1x16x9x12 o18 k3 p1 s2", "F(2,3/2)F(4,3/2)"),
    ],
)
def test_on_each_target(text, schemes, form, target):
    with preferring(f"{schemes} {form}"):
        program = check_conv(text, "winograd", target=target)
    assert f"{schemes} {form}" in program.calls[0].detail


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1x54x9x2x3 o105 k3x1x1 p1x0x0", {}),
        ("1x256x6x7 o260 g2 k3", {}),
        ("1x16x6x7x8 o7 k5 p2", {}),
        ("3x24x40 o21 k3 p5", {"weights_as_input": True}),
        ("2x21x9x10 o24 k3 p1", {"output_order": None}),
        ("1x21x9x10 o24 k3 p2 d2", {"output_order": None}),
        ("1x21x9x10 o24 k3 p1", {"dtype": "float16"}),
        ("1x24x6x7 o21 k3 p1 t", {}),
    ],
)
def test_other_geometries(text, options, form):
    with preferring(form):
        check_conv(text, "winograd", **options)


def test_every_leftover_tile():
    with preferring("F(4,3)F(4,3)"):
        for size in range(4, 18):
            check_conv(f"1x16x{size}x{21 - size} k3 p1", "winograd")
    with preferring("winograd"):
        for size in range(2, 21):
            check_conv(f"1x16x{size}x{size} k3 p1", "winograd", dynamic=True)
    for size in (1, 2, 3, 18, 19, 20):  # too thin for that tile
        check_conv(f"1x16x{size}x{21 - size} k3 p1")


def test_a_preference_that_cannot_be_met_fails():
    for everywhere in (True, False):
        with pytest.raises(NoSuchPlan), preferring("winograd", everywhere=everywhere):
            check_conv("1x16x5x5 o16")


def test_bfloat16_tiles_are_small(form, target):
    with multiplying_in(BFLOAT16, f"F(2,3)F(2,3)F(2,3) {form}"):
        program = check_conv("1x21x6x7x8 o24 k3 p1", target=target, precision="bfloat16")
    assert "bfloat16" in program.calls[0].detail
    with preferring(f"F(4,3)F(4,3)F(4,3) {form}"):
        program = check_conv("1x21x6x7x8 o24 k3 p1", target=target, precision="bfloat16")
    assert "bfloat16" not in program.calls[0].detail


@pytest.mark.parametrize("family", ["F(2,3)F(2,3)F(2,3)", "F(4,3)F(4,3)F(4,3)", "direct"])
def test_the_rounding_to_bfloat16_stays_in_bounds(family):
    op, x = Conv(*[(1, 1, 1)] * 4), channels_last(noise(1, 32, 8, 8, 8))
    with preferring(family):
        check(op, x, noise(24, 32, 3, 3, 3), precision="bfloat16", tolerance=1e-2)


def test_it_is_chosen_explained_and_can_be_refused():
    (call,) = (each for each in check_conv("1x32x16x16x16 k3 p1", "winograd").calls if each.flops)
    assert "F(" in call.detail
    assert any(line.startswith("direct") and "times the cost" in line for line in call.considered)
    assert "lanewise: there is only one group" in call.considered
    (call,) = check_conv("1x32x16x16x16 k3 p1", "direct", winograd=False).calls
    assert "winograd: winograd=False" in call.considered
