"""Two AVX-512 instructions that take a number apart for an exponential, and put it together."""

from dataclasses import replace

from stridewise.codegen.vectors import Vector

_ALL_LANES, _CURRENT_ROUNDING, _DOWN_QUIETLY = "i16 -1", "i32 4", "i32 9"


def are_native(values: Vector) -> bool:
    """Whether `fraction` and `scaled` can be used on this vector."""
    return values.function.isa.has_masks and (values.dtype, values.lanes) == ("float32", 16)


def fraction(values: Vector) -> Vector:
    """The fractional part, values - floor(values). That of an infinity is 0."""
    operands = (values, _DOWN_QUIETLY, values, _ALL_LANES, _CURRENT_ROUNDING)
    name = values.function.intrinsic("x86.avx512.mask.reduce.ps.512", values.type, *operands)
    return replace(values, name=name)


def scaled(values: Vector, exponents: Vector) -> Vector:
    """The product values * 2 ** floor(exponents), for exponents of any size."""
    operands = (values, exponents, values, _ALL_LANES, _CURRENT_ROUNDING)
    name = values.function.intrinsic("x86.avx512.mask.scalef.ps.512", values.type, *operands)
    return replace(values, name=name)
