"""Winograd's second step: a matrix product for each point."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stridewise.base.rounding import ceil_div, round_up
from stridewise.codegen import Bool, Emitter, Int, Pointer, Tensor
from stridewise.codegen.scalars import choose, unravel
from stridewise.kernels.common.loops import Span
from stridewise.kernels.common.pitches import LINE_WORDS, row_pitch
from stridewise.kernels.conv.prefetch import Prefetcher, SpanPrefetcher, WeightPrefetcher
from stridewise.kernels.conv.register_tile import TileShape, lane_counts
from stridewise.kernels.conv.rewriting import new_tile
from stridewise.kernels.machine import COSTS
from stridewise.kernels.scaled.rows import ScaledRows
from stridewise.kernels.winograd.tiling import Slots


@dataclass(frozen=True)
class Product:
    """The product at one point. The weights are [band, point, group, panel, depth, lane]."""

    tile: TileShape
    groups: int
    """The number of groups in a band."""
    group_inputs: int
    group_outputs: int
    prefetches: int

    @property
    def row(self) -> int:
        return row_pitch(self.groups * self.group_outputs)

    def panels(self, lanes: int) -> int:
        return ceil_div(self.group_outputs, self.tile.columns * lanes)

    def scratch_words(self, tiles: int) -> int:
        """The room at the start of scratch for so many tiles' inputs, if they are scaled."""
        each = self._scaled_rows.words * self.tile.multiply.is_scaled
        return ceil_div(tiles, self.tile.rows) * self.groups * 2 * each

    @contextmanager
    def points(self, k: Emitter, span: Span, inputs: Slots, tiles: Int) -> Iterator[Int]:
        """A loop over points that are ready to be multiplied.

        Each is measured a turn ahead, so that the product before it hides the wait for its scales.
        """
        if not self.tile.multiply.is_scaled:
            with k.range(span.start, span.stop) as point:
                yield point
            return
        with k.range(span.start, span.stop + 1) as ahead:
            with k.when(ahead > span.start), self._rows(k, inputs, ahead - 1, tiles) as rows:
                self._scaled_rows.convert(k, *rows)
            with k.when(ahead < span.stop), self._rows(k, inputs, ahead, tiles) as rows:
                self._scaled_rows.measure(k, *rows)
                # Measuring has too little arithmetic to hide its waits for L2.
                with k.when(ahead + 1 < span.stop), k.range(0, self.group_inputs, LINE_WORDS) as n:
                    for source in rows[0]:
                        (source + inputs.pitch + n).prefetch()
            with k.when(ahead > span.start):
                yield ahead - 1

    def emit(
        self,
        k: Emitter,
        inputs: Slots,
        weights: Tensor,
        band: Int,
        point: Int,
        outputs: Slots,
        tiles: Int,
        panels: tuple[Int, Int],
        adds: Bool = False,
    ) -> None:
        """Multiply the first slot, and write the result or, if it `adds`, add it to what is there.

        Whole register tiles are read and written, even past `tiles`.
        """
        shape, width = self.tile, self.tile.columns * k.lanes
        depth, per_group = shape.multiply.words(self.group_inputs), self.panels(k.lanes)
        matrix = band * weights.strides[0] + point * weights.strides[1]
        with k.range(*panels) as number:
            group, panel = unravel(number, (self.groups, per_group))
            offset = matrix + number * (shape.multiply.weight_rows(self.group_inputs) * width)
            right, prefetchers = (
                weights.at() + offset,
                self._weights_ahead(k, weights, offset, tiles),
            )
            for count in k.piece(panel * width, self.group_outputs, width):
                with k.range(0, tiles, shape.rows) as row:
                    tile = new_tile(k, shape, lane_counts(count, k.lanes))
                    target = outputs.at(0, row) + group * self.group_outputs + panel * width
                    left, pitch = inputs.at(0, row) + group * depth, inputs.row
                    if shape.multiply.is_scaled:
                        left, pitch = self._scaled(k, point, group, row), self._scaled_rows.pitch
                    later = row + ceil_div(tiles, shape.rows) * shape.rows
                    ahead = prefetchers + [
                        self._rows_ahead(k, slots.moved(0, later), number)
                        for slots in (inputs, outputs)
                        if slots.is_cold
                    ]
                    tile.multiply(left, pitch, right, depth, prefetchers=ahead)
                    if adds is not False:  # afterwards, when the registers have room
                        with k.when(adds):
                            tile.add(target, outputs.row)
                    tile.store(target, outputs.row, exact=self.groups > 1)

    @contextmanager
    def _rows(
        self, k: Emitter, inputs: Slots, point: Int, tiles: Int
    ) -> Iterator[tuple[list[Pointer], Pointer]]:
        """A loop over a point's register tiles: their rows in float32, and the scaled ones."""
        with k.range(self.groups) as group, k.range(0, tiles, self.tile.rows) as row:
            first = inputs.at(point, row) + group * self.group_inputs
            sources = [first + n * inputs.row for n in range(self.tile.rows)]
            yield sources, self._scaled(k, point, group, row)

    def _scaled(self, k: Emitter, point: Int, group: Int, row: Int) -> Pointer:
        """The scaled rows of a register tile. Even and odd points take turns in two places."""
        number = (row // self.tile.rows * self.groups + group) * 2 + point % 2
        return self._scaled_rows.at(k.scratch, number)

    @property
    def _scaled_rows(self) -> ScaledRows:
        return ScaledRows(self.tile, self.group_inputs)

    def _rows_ahead(self, k: Emitter, slots: Slots, panel: Int) -> Prefetcher:
        """A prefetcher for a panel's share of the first register tile's rows."""
        share = ceil_div(self.tile.rows * slots.row, self.groups * self.panels(k.lanes))
        depth = self.tile.multiply.words(self.group_inputs)
        return SpanPrefetcher(slots.first + panel * share, 4 * share, depth)

    def _weights_ahead(
        self, k: Emitter, weights: Tensor, offset: Int, tiles: Int
    ) -> list[Prefetcher]:
        """A prefetcher for a later panel. After the last comes the first, for the next task."""
        if not self.prefetches:
            return []
        width = self.tile.columns * k.lanes
        later = offset + round_up(
            COSTS.winograd_words_ahead, self.tile.multiply.weight_rows(self.group_inputs) * width
        )
        total = weights.shape[0] * weights.shape[1] * weights.strides[1]
        start = weights.at() + choose(later < total, later, later - total)
        return [WeightPrefetcher(k, start, width, ceil_div(tiles, self.tile.rows), self.prefetches)]
