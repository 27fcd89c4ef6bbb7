"""Dot products of narrow integers, and the rounding of floats to bytes.

Each lane of a dot product's operands is a 32-bit word of several integers, whatever type the vector
has. Nothing saturates: the int32 sums wrap around. A target without the instruction emulates it.
"""

from dataclasses import replace

from stridewise.codegen.vectors import Vector, bits

_PMADDWD = {16: "x86.avx512.pmaddw.d.512", 8: "x86.avx2.pmadd.wd", 4: "x86.sse2.pmadd.wd"}
_PMADDUBSW = {
    16: "x86.avx512.pmaddubs.w.512",
    8: "x86.avx2.pmadd.ub.sw",
    4: "x86.ssse3.pmadd.ub.sw.128",
}
_CVTPS2DQ = {8: "x86.avx.cvt.ps2dq.256", 4: "x86.sse2.cvtps2dq"}
ROUNDER = 1.5 * 2**23
"""Adding this to a small float32 leaves the nearest integer in its low bits."""


def saturated(x: Vector, dtype: str) -> Vector:
    """Floats within the range of an integer type of 8 or 16 bits, with 0 for NaN."""
    count = 1 << bits(dtype)
    if dtype.startswith("u"):
        return (x > 0).select(x, 0).at_most(count - 1)
    return x.is_nan().select(x.like(0), x).at_least(-count // 2).at_most(count // 2 - 1)


def nearest_bytes(x: Vector, dtype: str) -> Vector:
    """Floats rounded to an 8-bit type. Halves go to even, it saturates, and NaN gives 0.

    On x86, LLVM would make `convert` one lane at a time. The narrowing instructions that it picks
    for the bounds here saturate by themselves.
    """
    isa = x.function.isa
    if isa.architecture == "aarch64":
        low, high = (0, 255) if dtype == "uint8" else (-128, 127)
        return x.intrinsic("roundeven").convert("int32").at_least(low).at_most(high).convert(dtype)
    if dtype == "uint8" and x.lanes in _CVTPS2DQ and x.lanes <= isa.lanes:
        whole = _call(_CVTPS2DQ[x.lanes], x.reinterpret("int32"), x.at_most(255))
        return whole.at_least(0).at_most(255).convert(dtype)  # A NaN has become negative.
    return (saturated(x, dtype) + ROUNDER).reinterpret("int32").convert(dtype)


def dot_uint8(left: Vector, right: Vector, sums: Vector) -> Vector:
    """Add to each sum the four products of the uint8 on the left and the int8 on the right."""
    if sums.function.isa.has_vnni:
        return _vnni("vpdpbusd", left, right, sums)
    return _emulated(left, "uint8", right, "int8", sums)


def dot_uint8_by_int7(left: Vector, right: Vector, sums: Vector) -> Vector:
    """`dot_uint8` for int8 from -64 to 64. Two such products fit in 16 bits, so need no VNNI."""
    if sums.function.isa.architecture != "x86_64":
        return dot_uint8(left, right, sums)
    operands = (left.reinterpret("uint8"), right.reinterpret("int8"))
    pairs = _call(_PMADDUBSW[sums.lanes], sums.reinterpret("int16"), *operands)
    return dot_int16(pairs, pairs.like(1), sums)


def dot_int8(left: Vector, right: Vector, sums: Vector) -> Vector:
    """Add to each sum the four products of the int8 in that lane."""
    if "dotprod" in sums.function.isa.extras:
        operands = (sums, left.reinterpret("int8"), right.reinterpret("int8"))
        return _call("aarch64.neon.sdot.v4i32.v16i8", sums, *operands)
    return _emulated(left, "int8", right, "int8", sums)


def dot_int16(left: Vector, right: Vector, sums: Vector) -> Vector:
    """Add to each sum the two products of the int16 in that lane."""
    isa = sums.function.isa
    if isa.has_vnni:
        return _vnni("vpdpwssd", left, right, sums)
    if isa.architecture == "x86_64":
        operands = (left.reinterpret("int16"), right.reinterpret("int16"))
        total = sums + _call(_PMADDWD[sums.lanes], sums, *operands)
        # Without the fence LLVM regroups a tile's additions, and runs out of registers.
        return total.reinterpret("float32").intrinsic("arithmetic.fence").reinterpret(sums.dtype)
    return _emulated(left, "int16", right, "int16", sums)


def _vnni(instruction: str, left: Vector, right: Vector, sums: Vector) -> Vector:
    """LLVM 22 changed these intrinsics' operands, but still parses this form."""
    operands = (sums, left.reinterpret("int32"), right.reinterpret("int32"))
    return _call(f"x86.avx512.{instruction}.{32 * sums.lanes}", sums, *operands)


def _call(intrinsic: str, like: Vector, *operands: Vector) -> Vector:
    return replace(like, name=like.function.intrinsic(intrinsic, like.type, *operands))


def _emulated(left: Vector, left_type: str, right: Vector, right_type: str, sums: Vector) -> Vector:
    for a, b in zip(_fields(left, left_type), _fields(right, right_type), strict=True):
        sums += a * b
    return sums


def _fields(words: Vector, dtype: str) -> list[Vector]:
    """The integers of this type in each word, from the lowest, as int32."""
    words, width = words.reinterpret("uint32" if dtype == "uint8" else "int32"), bits(dtype)
    tops = (words << (32 - width - start) for start in range(0, 32, width))
    return [(top >> (32 - width)).convert("int32") for top in tops]
