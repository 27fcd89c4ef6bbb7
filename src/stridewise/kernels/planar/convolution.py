"""The two ways to sum staged rows: with vectors along the width, or along the output channels."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from stridewise.base.rounding import ceil_div
from stridewise.codegen import Emitter, Int, Pointer, Tensor, choose
from stridewise.kernels.common.sink import Position
from stridewise.kernels.conv.register_tile import RegisterTile, lane_counts
from stridewise.kernels.planar.staged_conv import Row, StagedConv

MOST_PLANES_AHEAD = 12
"""More planes than this, if they share cache sets, would evict each other's prefetched rows."""


@dataclass(frozen=True)
class PlanarConv(StagedConv):
    """Writes planes. Its tile is vectors of pixels by output channels, so no lane is idle."""

    most_unrolled_taps = 7

    def tile_size(self, lanes: int) -> tuple[int, int]:
        return self.tile.rows * lanes, self.tile.columns

    def held_words(self, lanes: int, run: int) -> int:
        return self.sums * self.tile.columns * run

    def _emit_panel(self, row: Row, panel: Pointer, first: Int, channels: int) -> None:
        k, pixels, step = row.k, row.box.pixels, self.tile.rows * row.k.lanes
        run = ceil_div(pixels, step) * step
        held = Tensor(row.held, (), (self.tile.columns * run, run, 1))
        row.sink.queue.close()
        with k.range(self.sums) as point, k.range(0, pixels, step) as x:
            terms = self._terms(row, panel, x, point)
            self._multiply(k, terms, channels, held.at(point, 0, x), run)
        self._end_sums(row, first + channels)
        ahead = row.ahead()
        with k.range(channels) as c:
            self._transform(k, held.at(0, c), pixels, held.strides[0])
            for plane, position in row.planes():
                if self.out_channels <= MOST_PLANES_AHEAD:
                    row.sink.fetch_ahead(position, first + c, pixels, ahead)
                else:
                    self._fetch_next_panel(row, position, first + c)
                row.sink.put(position, first + c, held.at(plane, c), pixels)

    def _fetch_next_panel(self, row: Row, position: Position, channel: Int) -> None:
        """Prefetch the run that follows this one by a panel. The last is followed by a new row."""
        sample, d, h, left = position
        channel += self.tile.columns
        wraps = channel >= (row.box.group + 1) * self.out_channels
        later = (sample, d, h + choose(wraps, row.box.height.spacing, 0), left)
        row.sink.fetch(later, channel - choose(wraps, self.out_channels, 0), row.box.pixels)

    def _multiply(
        self,
        k: Emitter,
        terms: Iterator[tuple[Pointer, Pointer]],
        channels: int,
        target: Pointer,
        run: Int,
    ) -> None:
        """Sum one tile, and store it with its channels a `run` apart."""
        cells = list(itertools.product(range(self.tile.rows), range(channels)))
        if self.tile.rows <= channels:  # The shorter side stays in registers.
            cells.sort(key=lambda cell: cell[1])
        sums = {cell: k.variable(k.splat(0)) for cell in cells}
        for pixels, weights in terms:
            vectors = functools.cache(lambda row, at=pixels: (at + row * k.lanes).load())
            factors = functools.cache(lambda channel, at=weights: (at + channel).broadcast())
            for (row, channel), total in sums.items():
                total.value = vectors(row).fma(factors(channel), total.value)
        for (row, channel), total in sums.items():
            (target + channel * run + row * k.lanes).store(total.value)


@dataclass(frozen=True)
class Stem(StagedConv):
    """Makes many channels from a few, in the ordinary register tile.

    The channels-last Winograd kernel transforms vectors of input channels, which a few cannot fill.
    """

    most_unrolled_taps = 1  # LLVM would load the later taps' pixels early, and spill the sums.

    def tile_size(self, lanes: int) -> tuple[int, int]:
        return self.tile.rows, self.tile.columns * lanes

    def held_words(self, lanes: int, run: int) -> int:
        return self.sums * self.tile.rows * self.tile.columns * lanes

    def _emit_panel(self, row: Row, panel: Pointer, first: Int, channels: int) -> None:
        k, pixels, counts = row.k, row.box.pixels, lane_counts(channels, row.k.lanes)
        width = len(counts) * k.lanes
        held = Tensor(row.held, (), (self.tile.rows * width, width, k.lanes))
        with k.when(first <= row.box.group * self.out_channels):
            ahead = row.ahead()
            for _, position in row.planes():
                row.sink.fetch_ahead(position, first, pixels, ahead)
            row.sink.queue.close()
        with k.range(0, pixels, self.tile.rows) as x:
            with k.range(self.sums) as point:
                tile = RegisterTile(k, self.tile, counts)
                for inputs, weights in self._terms(row, panel, x, point):
                    tile.step(inputs, 1, weights)
                    tile.fetch_ahead(weights)
                tile.store(held.at(point), width)
            self._transform(k, row.held, held.strides[0], held.strides[0])
            with row.sink.channels(first, counts) as writer:
                for plane, (sample, d, h, left) in row.planes():
                    rows, columns = range(self.tile.rows), range(len(counts))
                    sums = [[held.at(plane, n, column).load() for column in columns] for n in rows]
                    writer.put_run((sample, d, h, left + x), sums, pixels - x)
        self._end_sums(row, first + channels)
