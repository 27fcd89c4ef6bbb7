"""Places the arena's buffers so that those alive at the same time share no byte."""

from collections.abc import Sequence

from stridewise.codegen import CACHE_LINE
from stridewise.dtypes import ITEM_BYTES
from stridewise.lowering.views import Buffer, View
from stridewise.rounding import round_up


def place_buffers(uses: Sequence[Sequence[View]]) -> int:
    """Given the views that each call touches, set the offsets, and give the arena's size."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for call, views in enumerate(uses):
        for view in views:
            if view.buffer.in_arena:
                lifetimes[view.buffer] = (lifetimes.get(view.buffer, (call,))[0], call)
    alive: list[list[tuple[int, int]]] = [[] for _ in uses]
    top = 0
    for buffer, (first, last) in sorted(lifetimes.items(), key=lambda item: -item[0].size):
        size, offset = round_up(buffer.size, CACHE_LINE), 0
        for start, stop in sorted({span for spans in alive[first : last + 1] for span in spans}):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        buffer.offset, top = offset, max(top, offset + size)
        for spans in alive[first : last + 1]:
            spans.append((offset, offset + size))
    return top


def check_placement(uses: Sequence[Sequence[View]], arena_bytes: int) -> None:
    """Replay the calls, and raise if a view leaves its buffer or one buffer damages another.

    This shares no reasoning with `place_buffers`, and it is always on.
    """
    intact: set[Buffer] = set()
    damaged: set[Buffer] = set()
    for call, views in enumerate(uses):
        touched = {view.buffer for view in views if view.buffer.in_arena}
        for buffer in touched - intact - damaged:
            start, stop = buffer.offset, buffer.offset + buffer.size
            hit = {each for each in intact if max(start, each.offset) < min(stop, _end(each))}
            intact, damaged = (intact - hit) | {buffer}, damaged | hit
        if touched & damaged:
            raise RuntimeError(f"internal error: call {call} uses a buffer that another overlaps")
        for view in views:
            if view.buffer.in_arena and not (_fits(view) and _end(view.buffer) <= arena_bytes):
                raise RuntimeError(f"internal error: call {call} reaches outside a buffer")


def _end(buffer: Buffer) -> int:
    return buffer.offset + buffer.size


def _fits(view: View) -> bool:
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    lowest = view.offset + sum(reach for reach in reaches if reach < 0)
    highest = view.offset + sum(reach for reach in reaches if reach > 0)
    return 0 in view.shape or (lowest >= 0 and highest * ITEM_BYTES[view.dtype] < view.buffer.size)
