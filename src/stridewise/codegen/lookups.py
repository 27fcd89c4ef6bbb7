"""Picking lanes by numbers that are known only when the kernel runs."""

from dataclasses import replace

from stridewise.codegen.function import typed
from stridewise.codegen.vectors import Vector


def look_up(table: Vector, picks: Vector) -> Vector:
    """`table` is two registers of float32. The int32 picks wrap around at its end."""
    function, lanes = table.function, picks.lanes
    low, high = (table.shuffle(range(start, start + lanes)) for start in (0, lanes))
    if function.isa.name == "avx512":
        name = function.intrinsic("x86.avx512.vpermi2var.ps.512", low.type, low, picks, high)
        return replace(low, name=name)
    if function.isa.name == "avx2":
        low, high = (
            replace(half, name=function.intrinsic("x86.avx2.permps", half.type, half, picks))
            for half in (low, high)
        )
        return (picks & lanes).equals(0).select(low, high)
    picks, result = picks & (table.lanes - 1), low
    for lane in range(lanes):
        pick = picks.shuffle([lane]).first()
        value = function.compute(f"extractelement {typed(table)}, {typed(pick)}")
        insert = f"insertelement {typed(result)}, float {value}, i64 {lane}"
        result = replace(result, name=function.compute(insert))
    return result
