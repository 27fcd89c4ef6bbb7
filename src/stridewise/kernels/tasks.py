"""How a task learns from its number which part of the work is its own."""

from collections.abc import Sequence

from stridewise.base.rounding import ceil_div
from stridewise.codegen import Emitter, Int, is_constant, minimum
from stridewise.kernels.common.loops import Span

Split = tuple[Int, Int, Int]
"""How one axis of the work is cut into parts: (period, length, total).

Each part is `length` of the `total` long, and the next part begins `period` tasks later.
"""
Splits = tuple[Split, ...]


def share_of(k: Emitter, split: Split) -> tuple[Int, Int, Int]:
    """The number of this task's part, and where that part starts and stops."""
    period, length, total = split
    part = k.task // period % ceil_div(total, length)
    return part, part * length, minimum(total, (part + 1) * length)


def part_number(k: Emitter, splits: Splits, outer: Int = 0) -> Int:
    """This task's number among the parts of some splits, which lie within an `outer` part."""
    for split in splits:
        outer = outer * ceil_div(split[2], split[1]) + share_of(k, split)[0]
    return outer


def task_spans(k: Emitter, shape: Sequence[Int], splits: Splits) -> list[Span]:
    """This task's share of each axis of a shape. An axis of one element needs no loop."""
    shares = (share_of(k, split) for split in splits)
    return [
        Span(0, 1) if is_constant(size, 1) else Span(start, minimum(stop, size), part)
        for size, (part, start, stop) in zip(shape, shares, strict=True)
    ]
