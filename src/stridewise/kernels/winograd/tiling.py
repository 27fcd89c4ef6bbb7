"""How Winograd cuts an output into tiles, and where their points lie between its three steps.

They lie in slots, one for each point: a matrix of tiles by channels.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from stridewise.base.rounding import ceil_div
from stridewise.codegen import Bool, Emitter, Int, Pointer
from stridewise.codegen.scalars import choose, maximum, minimum, unravel, within
from stridewise.kernels.common.loops import Span
from stridewise.kernels.common.pitches import LINE_WORDS
from stridewise.kernels.winograd.transforms import (
    Scheme,
    alike_points,
)

MOST_POINTS = 256


def slot_pitch(tiles: int, row: int) -> int:
    """Words for so many rows: an odd number of lines, so that the next ones use other sets."""
    return (tiles * row // LINE_WORDS + 1 | 1) * LINE_WORDS


@dataclass(frozen=True)
class Tiling:
    """How an output is cut into tiles. A dilated axis is tiled as interleaved sub-grids."""

    schemes: tuple[Scheme, ...]
    dilations: tuple[int, ...]

    @property
    def points(self) -> int:
        return math.prod(scheme.points for scheme in self.schemes)

    @property
    def is_exact(self) -> bool:
        return self.schemes[0].is_exact

    @property
    def lane_channels(self) -> int:
        """The input channels that one lane holds as it is transformed."""
        return 2 if self.is_exact else 1

    def sum_of(self, point: Int) -> tuple[Int, Bool]:
        """Which sum of alike points a product joins, and whether an earlier one has begun it."""
        if all(len(alike_points(scheme)) == scheme.points for scheme in self.schemes):
            return point, False
        total: Int = 0
        is_begun: Bool = False
        sizes = tuple(scheme.points for scheme in self.schemes)
        for number, scheme in zip(unravel(point, sizes), self.schemes, strict=True):
            runs = alike_points(scheme)
            total = total * len(runs) + number
            for later in (each for run in runs for each in run[1:]):
                total -= choose(number >= later, 1, 0)
                is_begun |= within(number - later, 1)
        return total, is_begun

    def counts(self, sizes: tuple[Int, ...]) -> tuple[Int, ...]:
        """Tiles along each axis of an output."""
        return tuple(
            ceil_div(size, scheme.outputs * dilation) * dilation
            for size, scheme, dilation in zip(sizes, self.schemes, self.dilations, strict=True)
        )

    def count(self, samples: int, sizes: tuple[int, ...]) -> int:
        return samples * math.prod(cast(tuple[int, ...], self.counts(sizes)))

    @contextmanager
    def runs(self, k: Emitter, tiles: Span, sizes: tuple[Int, ...]) -> Iterator[tuple[Int, Int]]:
        """A loop over runs of tiles that overlap along the width: the first, and their number."""
        per_row = self.counts(sizes)[2] if self.dilations[2] == 1 else 1
        with k.range(tiles.start - tiles.start % per_row, tiles.stop, per_row) as row:
            first = maximum(row, tiles.start)
            yield first, minimum(row + per_row, tiles.stop) - first

    def locate(self, tile: Int, sizes: tuple[Int, ...]) -> tuple[Int, list[Int]]:
        """How many samples on a tile is, and its first output."""
        sample, *cell = unravel(tile, (1, *self.counts(sizes)))
        return sample, [
            number // dilation * (scheme.outputs * dilation) + number % dilation
            for number, scheme, dilation in zip(cell, self.schemes, self.dilations, strict=True)
        ]


@dataclass(frozen=True)
class Slots:
    first: Pointer
    pitch: Int
    row: int
    """The words from one tile to the next, as `pitch` is from one point to the next."""
    is_cold: bool = False
    """Whether they are in the arena, which is seldom in this core's caches."""

    def at(self, point: Int, tile: Int) -> Pointer:
        return self.first + point * self.pitch + tile * self.row

    def moved(self, point: Int, tile: Int) -> "Slots":
        return Slots(self.at(point, tile), self.pitch, self.row, self.is_cold)
