"""Elementwise chains on every type and layout, and copies."""

import itertools

import numpy as np
import pytest

from harness import build, channels_last, check, kernels_of, laid_out, noise, run_graph
from stridewise.base.dtypes import ITEM_BYTES
from stridewise.graph import FUNCTIONS, Cast, Elementwise


def apply(builder, name, *inputs):
    """Plain numbers become constants of the first input's type."""
    values = [
        builder.constant(np.array(x, inputs[0].dtype)) if isinstance(x, int | float) else x
        for x in inputs
    ]
    return builder.add(Elementwise(name), *values)


def check_function(name, dtype, target):
    arrays = [noise(37, dtype=dtype, seed=n) for n in range(FUNCTIONS[name].arity)]
    if name == "where":
        arrays[0] = noise(37, dtype="bool")
    if dtype == "float32":
        for n, array in enumerate(arrays[name == "where" :]):
            array[n] = np.nan
    check(Elementwise(name), *arrays, target=target)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function(name, target):
    check_function(name, "float32" if "float32" in FUNCTIONS[name].dtypes else "bool", target)


@pytest.mark.parametrize("dtype", ["int64", "uint8"])
def test_integer_functions(dtype):
    for name, function in FUNCTIONS.items():
        if dtype in function.dtypes:
            check_function(name, dtype, None)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ITEM_BYTES)
def test_every_function_on_every_type(dtype, target):
    for name, function in FUNCTIONS.items():
        if dtype in function.dtypes and not (dtype == "float64" and name in ("erf", "gelu")):
            check_function(name, dtype, target)


@pytest.mark.parametrize("name", ["divide", "fmod", "modulo"])
def test_integer_division_never_traps(name, target):
    numbers = np.array([0, 1, -1, 7, -7, 2, -(2**31), 2**31 - 1], np.int32)
    check(Elementwise(name), numbers[:, None], numbers, target=target)


def check_casts(pairs, target):
    for source, dtype in pairs:
        x = noise(37, dtype=source)
        check(Cast(dtype), abs(x) if dtype.startswith("u") else x, tolerance=0, target=target)


def test_casts(target):
    others = ["bool", "uint8", "int64", "float16", "bfloat16", "float64"]
    check_casts([pair for t in others for pair in (("float32", t), (t, "float32"))], target)


@pytest.mark.parametrize("dtype", ["int16", "uint16"])
def test_a_cast_to_16_bits_truncates_and_saturates(dtype, target):
    ends = [0.9, 1.5, 32767.5, 32768, 32769, 65535.5, 65536, 3e9, np.inf, np.nan]
    x = np.float32([*ends, *np.negative(ends)])
    check(Cast(dtype), x, tolerance=0, target=target)


@pytest.mark.long
def test_every_cast(target):
    check_casts(itertools.permutations(ITEM_BYTES, 2), target)


def test_a_cast_to_half_width_rounds_inside_a_chain(target):
    def round_trip(b, x):
        return b.add(Cast("float32"), apply(b, "abs", b.add(Cast("float16"), x)))

    check(round_trip, noise(50), tolerance=0, target=target)


@pytest.mark.parametrize(
    "steps",
    [
        [("power", exponent) for exponent in (2, 0.5, -1, 3, -0.5, 1.5)],
        [("leaky_relu", slope) for slope in (0.01, 1.5, -0.5, 0)],
        [("clip", 0, 0.7), ("maximum", 0.2), ("minimum", 0.5)],
    ],
    ids=["power", "leaky_relu", "clip"],
)
def test_literal_arguments(steps):
    x = noise(40)
    x[3] = np.nan
    check(lambda b, x: tuple(apply(b, name, x, *rest) for name, *rest in steps), x)


def test_products_join_the_sums_that_use_them():
    def chain(b, x, y, z):
        first = apply(b, "subtract", apply(b, "multiply", x, y), z)
        second = apply(b, "subtract", first, apply(b, "multiply", y, z))
        return apply(b, "add", second, apply(b, "multiply", x, z))

    assert kernels_of(check(chain, *(noise(99, seed=n) for n in range(3)))) == ["map"]


@pytest.mark.parametrize("shape", [(2, 3, 17, 19), (1, 71, 5, 9), (1, 150, 33, 40), (3, 16, 4, 4)])
@pytest.mark.parametrize("at_start", [False, True])
def test_layout_conversions(shape, at_start, target):
    x, options = noise(*shape), {"target": target, "at_start": at_start, "tolerance": 0}
    there = check(lambda b, x: x, x, output_order="channels_last", **options)
    back = check(lambda b, x: x, channels_last(x), **options)
    assert kernels_of(there) == kernels_of(back) == ["convert"]


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "int64"])
def test_conversions_of_other_types(dtype):
    check(lambda b, x: x, channels_last(noise(2, 21, 7, 9, dtype=dtype)), tolerance=0)


def test_a_copy_keeps_every_bit():
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256).T
    (y,), _ = run_graph(build(lambda b, x: x, [x]), [x])
    assert y.tobytes() == x.tobytes()


OPERANDS = {
    "channels last": channels_last,
    "height last": lambda x: laid_out(x, (0, 3, 1, 2)),
    "reversed": lambda x: x[::-1, :, ::-1, ::-1],
    "every other": lambda x: np.repeat(x, 2, axis=3)[..., ::2],
    "per channel": lambda x: x[0, :, :1, :1],
    "broadcast": lambda x: np.broadcast_to(x[:1, :1], x.shape),
    "scalar": lambda x: np.array(x[0, 0, 0, 0]),
}


@pytest.mark.parametrize("operand", OPERANDS)
@pytest.mark.parametrize("order", [None, "channels_last"])
def test_operands_of_any_strides(operand, order, target):
    x, y = laid_out(noise(2, 21, 18, 19), order), OPERANDS[operand](noise(2, 21, 18, 19, seed=1))
    program = check(Elementwise("subtract"), x, y, target=target, output_order=order)
    assert kernels_of(program) == ["map"]


@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (300_001,), (2, 1, 3, 1, 2, 2, 5)])
def test_unusual_shapes(shape):
    check(Elementwise("relu"), noise(*shape))
