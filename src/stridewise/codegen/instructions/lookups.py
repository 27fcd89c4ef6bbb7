"""Picking lanes by numbers that are known only when the kernel runs."""

from dataclasses import replace

from stridewise.codegen.function import typed
from stridewise.codegen.memory import Pointer
from stridewise.codegen.scalars import Index, Int
from stridewise.codegen.target import InstructionSet
from stridewise.codegen.vectors import Vector, constant

_PERMUTES = {16: "x86.avx512.permvar.sf.512", 8: "x86.avx2.permps"}


def _permute(isa: InstructionSet) -> str | None:
    return _PERMUTES.get(isa.lanes)


def has_permutes(isa: InstructionSet) -> bool:
    """Whether `look_up` takes a few instructions, and not some for each lane."""
    return _permute(isa) is not None


def look_up(table: Vector, picks: Vector) -> Vector:
    """The lanes of `table` that the int32 lanes of `picks` name.

    The table is one or two registers of float32, and the picks wrap around at its end.
    """
    function, lanes = table.function, picks.lanes
    low, *rest = (table.shuffle(range(at, at + lanes)) for at in range(0, table.lanes, lanes))
    if rest and function.isa.has_masks:
        name = function.intrinsic("x86.avx512.vpermi2var.ps.512", low.type, low, picks, *rest)
        return replace(low, name=name)
    if permute := _permute(function.isa):
        low, *rest = (
            replace(half, name=function.intrinsic(permute, half.type, half, picks))
            for half in (low, *rest)
        )
        return (picks & lanes).equals(0).select(low, rest[0]) if rest else low
    picks, result = picks & (table.lanes - 1), low
    for lane in range(lanes):
        pick = picks.shuffle([lane]).first()
        value = function.compute(f"extractelement {typed(table)}, {typed(pick)}")
        insert = f"insertelement {typed(result)}, float {value}, i64 {lane}"
        result = replace(result, name=function.compute(insert))
    return result


def look_up_bytes(table: bytes, codes: Vector) -> Vector:
    """The uint8 entries of a table of 256 that the bits of some 8-bit integers number."""
    function, lanes = codes.function, codes.function.isa.lanes
    if codes.lanes != lanes:
        starts = range(0, codes.lanes, lanes)
        padded = codes.resized(len(starts) * lanes)
        result, *rest = (look_up_bytes(table, padded.shuffle(range(n, n + lanes))) for n in starts)
        for part in rest:
            result = result.shuffle(range(result.lanes + lanes), part.resized(result.lanes))
        return result.resized(codes.lanes)
    # Entry `n` is in word `n % 64`, so that the low bits pick the word as they are.
    words = [int.from_bytes(table[word::64], "little") for word in range(64)]
    picks, span = codes.convert("uint8").convert("int32"), 2 * lanes
    found = [
        look_up(constant(function, words[n : n + span], "int32").reinterpret("float32"), picks)
        for n in range(0, len(words), span)
    ]
    while len(found) > 1:
        is_odd = picks << (32 - span.bit_length()) < 0
        found = [
            is_odd.select(odd, even) for even, odd in zip(found[::2], found[1::2], strict=True)
        ]
        span *= 2
    return (found[0].reinterpret("int32") >> (picks >> 3 & 24)).convert("uint8")


def store_chosen(target: Pointer, values: Vector, mask: Vector) -> Int:
    """Write the lanes of the mask side by side, and give their number.

    The target needs room for the whole vector, since what follows those lanes is overwritten.
    """
    function = values.function
    if function.isa.has_masks and values.suffix in ("v8i64", "v16i32"):
        name = f"x86.avx512.mask.compress.{values.suffix}"
        packed = function.intrinsic(name, values.type, values, values, mask)
        target.store(replace(values, name=packed))
        bits = function.compute(f"bitcast {typed(mask)} to i{mask.lanes}")
        wide = Index(function, function.compute(f"zext i{mask.lanes} {bits} to i64"))
        return Index(function, function.intrinsic("ctpop.i64", "i64", wide))
    count: Int = 0
    for lane in range(values.lanes):
        (target + count).store(values.shuffle([lane]))
        count = count + mask.shuffle([lane]).first()
    return count
