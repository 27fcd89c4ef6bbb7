"""A task's box of outputs, and how the rows of its tiles lie in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stridewise.base.rounding import ceil_div
from stridewise.codegen import Emitter, Int, choose, is_constant, minimum, unravel
from stridewise.codegen.amx import SIDE
from stridewise.kernels.common.loops import Span

TILE = 2 * SIDE
"""A tile's pixels, and also its output channels, which are one panel."""


class Run(NamedTuple):
    """Some rows of a tile. The first `pixels` are neighbouring outputs, and the rest are halo."""

    first_row: Int
    stop_row: Int
    place: tuple[Int, ...]
    """The first pixel's depth, height and width in the output."""
    pixels: Int


def plane_tiles(height: Int, width: Int, halo: int) -> Int:
    """The tiles that cover a plane, whose lines each end in a halo."""
    return ceil_div(height * (width + halo) - halo, TILE)


class Box:
    def __init__(self, k: Emitter, spans: Sequence[Span], halo: int) -> None:
        self.k, self.spans = k, spans
        self.depth, self.height, self.width = (span.stop - span.start for span in spans)
        self._line, self._plane_tiles = (
            self.width + halo,
            plane_tiles(self.height, self.width, halo),
        )
        self.tiles = self.depth * self._plane_tiles

    def locate(self, tile: Int) -> tuple[Int, Int]:
        """A tile's plane, and its first row there."""
        if is_constant(self.depth, 1):
            return 0, tile * TILE
        return tile // self._plane_tiles, tile % self._plane_tiles * TILE

    @contextmanager
    def runs(self, tile: Int, longest: int) -> Iterator[Run]:
        """A loop through all the rows of a tile."""
        k, (plane, first) = self.k, self.locate(tile)
        if is_constant(self.height, 1):
            with k.range(0, TILE, longest) as row:
                x = first + row
                yield Run(row, row + longest, self._in_output(plane, 0, x), self.width - x)
            return
        cursor = [k.variable(k.index(n)) for n in (0, *unravel(first, (self.height, self._line)))]
        with k.section(repeat=True) as leave:
            row, y, x = (each.value for each in cursor)
            pixels = minimum(minimum(TILE - row, longest), self.width - x)
            ends_line = x + pixels >= self.width
            stop = minimum(row + choose(ends_line, self._line - x, pixels), TILE)
            yield Run(row, stop, self._in_output(plane, y, x), choose(y < self.height, pixels, 0))
            following = stop, choose(ends_line, y + 1, y), choose(ends_line, 0, x + pixels)
            for variable, value in zip(cursor, following, strict=True):
                variable.value = k.index(value)
            leave(stop >= TILE)

    def _in_output(self, *place: Int) -> tuple[Int, ...]:
        return tuple(span.start + each for span, each in zip(self.spans, place, strict=True))
