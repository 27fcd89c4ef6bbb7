"""Prefetches that ride in a register tile's loop, so that its arithmetic hides their waits.

They keep to mapped memory: one that strays does not fault, but walks the page tables each time.
"""

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import ceil_div, round_up
from stridewise.codegen import CACHE_LINE, Emitter, Int, Pointer

UNROLL = 4
"""The steps in one round of a register tile's loop."""
ROUNDS_PER_LINE = CACHE_LINE // (4 * UNROLL)


class WeightPrefetcher:
    """Brings the next block of weights into L2 a little at a time, while this one is in use."""

    def __init__(self, k: Emitter, start: Pointer, width: int, tiles: Int, prefetches: int) -> None:
        """Share a panel of this `width` among `tiles`, with so many `prefetches` a round."""
        self.place, self.prefetches = k.variable(start.cast("uint8")), prefetches
        self.advance = 4 * width * UNROLL // (tiles * prefetches)

    def step(self, first: Int, number: int) -> None:
        done, due = (steps * self.prefetches // UNROLL for steps in (number, number + 1))
        for _ in range(done, due):
            self.place.value.prefetch(level=2)
            self.place.value += self.advance


class RowPrefetcher:
    """Brings rows of the next left operand into L2, at the pace at which the depth is walked.

    A line lasts for several rounds, so each of the `prefetches` serves as many rows in turn.
    """

    def __init__(self, start: Pointer, row_pitch: Int, per_step: int, prefetches: int) -> None:
        self.start, self.row_pitch = start, row_pitch
        self.per_step, self.prefetches = per_step, prefetches

    def step(self, first: Int, number: int) -> None:
        for turn in range(number, self.prefetches, UNROLL):
            row = first // UNROLL % ROUNDS_PER_LINE + turn * ROUNDS_PER_LINE
            for offset in self._lines(first):
                (self.start + row * self.row_pitch + offset).prefetch(level=2)

    def _lines(self, first: Int) -> list[Int]:
        """An element of each line that a row needs between two of its turns.

        That is one line, unless the input is wider than the words that it will become.
        """
        per_line = CACHE_LINE // ITEM_BYTES[self.start.dtype]
        steps = UNROLL * ROUNDS_PER_LINE
        if steps * self.per_step <= per_line:
            return [first * self.per_step]
        start = first // steps * steps * self.per_step
        return [start + offset for offset in range(0, steps * self.per_step, per_line)]


class SpanPrefetcher:
    """Brings every line of some neighbouring bytes into L2, evenly over a tile's steps."""

    def __init__(self, start: Pointer, size: int, depth: int) -> None:
        self.start, self.per_step = start.cast("uint8"), ceil_div(size, depth)

    def step(self, first: Int, number: int) -> None:
        done, due = (round_up(steps * self.per_step, CACHE_LINE) for steps in (number, number + 1))
        for offset in range(done, due, CACHE_LINE):
            (self.start + first * self.per_step + offset).prefetch(level=2)


def row_prefetcher(
    start: Pointer, row_pitch: Int, rows: int, depth: Int, per_step: int
) -> RowPrefetcher | SpanPrefetcher:
    """What prefetches some rows in `depth` steps: in the order of memory, if they lie close."""
    if isinstance(row_pitch, int) and isinstance(depth, int):
        item = ITEM_BYTES[start.dtype]
        if depth > 0 and 0 < row_pitch * item <= depth * per_step * item + CACHE_LINE:
            return SpanPrefetcher(start, rows * row_pitch * item, depth)
    return RowPrefetcher(start, row_pitch, per_step, ceil_div(rows, ROUNDS_PER_LINE))


Prefetcher = WeightPrefetcher | RowPrefetcher | SpanPrefetcher
"""Its `step` is called after each step of the round that starts at depth `first`."""
