"""The steps of Winograd convolution: transform a tile, multiply a point, transform back.

Between those steps the data lies in slots, one for each point: a matrix of tiles by channels.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, cast

from stridewise.base.rounding import ceil_div, round_up
from stridewise.codegen import CACHE_LINE, Bool, Emitter, Int, Pointer, Tensor, Vector
from stridewise.codegen.scalars import choose, dot, maximum, minimum, unravel, within
from stridewise.graph.operators.fused import Formula
from stridewise.kernels.common.loops import Span
from stridewise.kernels.common.sink import Sink
from stridewise.kernels.common.source import InputPiece, SourceArguments, readers
from stridewise.kernels.conv.multiply import FLOAT32, Multiply
from stridewise.kernels.conv.prefetch import Prefetcher, SpanPrefetcher, WeightPrefetcher
from stridewise.kernels.conv.register_tile import TileShape, lane_counts
from stridewise.kernels.conv.rewriting import new_tile
from stridewise.kernels.machine import COSTS
from stridewise.kernels.scaled.rows import ScaledRows
from stridewise.kernels.winograd import integers
from stridewise.kernels.winograd.faces import FaceReader, Load, store_across
from stridewise.kernels.winograd.transforms import (
    Matrix,
    Scheme,
    alike_points,
    apply_matrix,
    matrices,
)

LINE = CACHE_LINE // 4
MOST_POINTS = 256


def row_pitch(channels: int) -> int:
    """Words for a tile's channels in a slot. Long rows are kept off a power of two."""
    pitch = round_up(channels, LINE)
    return pitch + LINE * (pitch % (16 * LINE) == 0)


def slot_pitch(tiles: int, row: int) -> int:
    """Words for so many rows: an odd number of lines, so that the next ones use other sets."""
    return (tiles * row // LINE + 1 | 1) * LINE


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


class _Run(NamedTuple):
    """One vector of channels of some tiles that overlap along the width."""

    start: Pointer
    """Those channels of the sample's first pixel."""
    corner: Int
    """The first input along the width."""
    tiles: Int
    leap: Int
    """The elements from its first input to that of the run that is read next."""
    opens_line: Bool
    """Whether it is the first vector of its cache lines, and so the one that prefetches."""


@dataclass(frozen=True)
class InputTransform:
    tiling: Tiling
    pieces: tuple[InputPiece, ...]
    """The channels of a band, which is the groups that a task takes together."""
    multiply: Multiply = FLOAT32

    @property
    def row(self) -> int:
        """Words for a tile's channels, with room for the overhang of the last whole vector."""
        *earlier, last = (piece.channels for piece in self.pieces)
        return row_pitch(self.multiply.words(sum(earlier) + round_up(last, LINE)))

    def emit(
        self,
        k: Emitter,
        source: SourceArguments,
        pads: tuple[Int, ...],
        grid: tuple[Int, ...],
        sample: Int,
        tiles: Span,
        band: Int,
        target: Slots,
        balance: Tensor | None = None,
    ) -> None:
        """Transform some tiles, for the `band`th set of groups, into the first rows of `target`.

        They are numbered from the start of `sample`, whose outputs are a `grid`. Inputs that will
        be scaled get their `balance` here, where there are fewer of them than points.
        """
        group = LINE * self.multiply.products  # A slot's cache lines are written whole.
        boxes = k.stack(self.tiling.points * group)
        per_lane = self.tiling.lane_channels
        per_vector = per_lane * k.lanes
        with self.tiling.runs(k, tiles, grid) as (first, length):
            (later, corner), following = (
                self._corner(tile, grid, pads) for tile in (first, first + length)
            )
            moves = (following[0] - later, 0, *map(operator.sub, following[1], corner))
            for reader in readers(k, self.pieces, source):
                tensor, channels = reader.tensor, reader.piece.channels
                faces = FaceReader(k, self.tiling.schemes, self.tiling.dilations, tensor, corner)
                with k.range(0, channels, group) as start, k.range(length) as tile:
                    slots = target.moved(0, first - tiles.start + tile)
                    # After these channels come the run's next ones, or else the next run's first.
                    leap = choose(
                        start + group < channels, group, dot(moves, tensor.strides) - start
                    )
                    with k.range(start, minimum(start + group, channels), per_vector) as channel:
                        box = boxes + (channel - start) // per_lane * self.tiling.points
                        place = (sample + later, band * channels + channel)
                        opens_line = per_vector >= LINE or channel % LINE <= 0
                        for count in k.piece(channel, channels, per_vector):
                            if self.tiling.is_exact:
                                load = integers.pair_loader(reader, count)
                            else:
                                load = reader.channel_loader(*place, count)
                            if balance is not None:
                                factors = balance.at(band) + reader.first_channel + channel
                                load = _times(load, factors.load(count))
                            run = _Run(tensor.at(*place), corner[2], length, leap, opens_line)
                            self._read(faces, load, run, tile, box)
                    for count in k.piece(start, channels, group):
                        self._spread(k, boxes, tile, slots, reader.first_channel + start, count)

    def _corner(
        self, tile: Int, grid: tuple[Int, ...], pads: tuple[Int, ...]
    ) -> tuple[Int, list[Int]]:
        """How many samples on a tile is, and its first input."""
        later, origin = self.tiling.locate(tile, grid)
        axes = zip(origin, self.tiling.schemes, pads, strict=True)
        return later, [first * scheme.stride - pad for first, scheme, pad in axes]

    @property
    def _advance(self) -> int:
        """The faces from one tile of a run to the next."""
        return self.tiling.schemes[2].outputs * self.tiling.schemes[2].stride

    def _face(self, k: Emitter, box: Pointer, number: Int) -> Pointer:
        """Where a face of a run lies. The box is a ring of one tile's faces."""
        faces = self.tiling.schemes[2].points
        return box + number % faces * (self.tiling.points // faces * k.lanes)

    def _read(self, faces: FaceReader, load: Load, run: _Run, tile: Int, box: Pointer) -> None:
        """Bring into the box those faces of a run's tile that the one before it did not have."""
        k, advance, dilation = faces.k, self._advance, self.tiling.dilations[2]
        points, pitch = self.tiling.schemes[2].points, dilation * faces.tensor.strides[4]
        stop, end = tile * advance + points, (run.tiles - 1) * advance + points
        with k.range(choose(tile > 0, stop - advance, 0), stop) as number:
            x = run.corner + number * dilation
            with k.when(run.opens_line & within(x, faces.tensor.shape[4])):
                ahead = advance * pitch + choose(number + advance < end, 0, run.leap - end * pitch)
                faces.prefetch(run.start + (x * faces.tensor.strides[4] + ahead))
            faces.transform(load, run.start, x, self._face(k, box, number))

    def _spread(
        self, k: Emitter, boxes: Pointer, tile: Int, slots: Slots, channel: Int, channels: int
    ) -> None:
        """Transform a cache line's channels along the width, and write each point to its slot."""
        scheme, per_vector = self.tiling.schemes[2], self.tiling.lane_channels * k.lanes
        faces = [self._face(k, boxes, tile * self._advance + n) for n in range(scheme.points)]
        with k.range(self.tiling.points // scheme.points) as line:
            row = slots.at(line * scheme.points, 0).cast(self.multiply.input_dtype) + channel
            places = [row + n * slots.pitch * self.multiply.products for n in range(scheme.points)]
            for vector, count in enumerate(lane_counts(channels, per_vector)):
                first = (vector * self.tiling.points + line) * k.lanes
                values = [(face + first).load() for face in faces]
                results = apply_matrix(matrices(scheme).inputs, values, scheme.input_dtype)
                for place, result in zip(places, results, strict=True):
                    self._put(place + vector * per_vector, result, count)
            # Stores that miss L1 wait for their lines one by one, but prefetches do not.
            for place in places:
                if slots.is_cold:
                    (place.cast("float32") + LINE).prefetch(level=2)
                else:
                    (place.cast("float32") + scheme.points * slots.pitch).prefetch(write=True)

    def _put(self, place: Pointer, result: Vector, count: int) -> None:
        if self.tiling.is_exact:
            place.cast(result.dtype).store(result)
        else:
            self.multiply.store_inputs(place, result, count)


def _times(load: Load, factors: Vector) -> Load:
    return lambda pixel: load(pixel) * factors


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

        Each is scaled a turn ahead, so that the product before it hides the wait for its steps.
        """
        if not self.tile.multiply.is_scaled:
            with k.range(span.start, span.stop) as point:
                yield point
            return
        with k.range(span.start, span.stop + 1) as ahead:
            with k.when(ahead < span.stop):
                self._scale(k, inputs, ahead, tiles, has_next=ahead + 1 < span.stop)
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

    def _scale(self, k: Emitter, inputs: Slots, point: Int, tiles: Int, has_next: Bool) -> None:
        with k.range(self.groups) as group, k.range(0, tiles, self.tile.rows) as row:
            first = inputs.at(point, row) + group * self.group_inputs
            sources = [first + n * inputs.row for n in range(self.tile.rows)]
            self._scaled_rows.write(k, sources, self._scaled(k, point, group, row))
            # Scaling has too little arithmetic to hide its waits for L2.
            with k.when(has_next), k.range(0, self.group_inputs, LINE) as line:
                for source in sources:
                    (source + inputs.pitch + line).prefetch()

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


@dataclass(frozen=True)
class OutputTransform:
    tiling: Tiling
    channels: int
    """The output channels of a band."""
    epilogue: Formula
    is_summed: bool
    """Whether the products of points that are alike have been summed, in one slot."""

    @property
    def kept_points(self) -> list[list[int]]:
        """For each axis, the points that have slots."""
        return [
            [run.start for run in alike_points(each)] if self.is_summed else [*range(each.points)]
            for each in self.tiling.schemes
        ]

    def _matrix(self, axis: int) -> Matrix:
        rows, kept = matrices(self.tiling.schemes[axis]).outputs, self.kept_points[axis]
        return tuple(tuple(row[point] for point in kept) for row in rows)

    def emit(
        self, k: Emitter, source: Slots, sink: Sink, place: tuple[Int, list[Int]], band: Int
    ) -> None:
        """Transform the first row of `source` back, and write those outputs that exist."""
        (sample, origin), schemes, dilations = place, self.tiling.schemes, self.tiling.dilations
        faces = len(self.kept_points[2])
        pitches = (schemes[1].outputs * faces * k.lanes, faces * k.lanes, k.lanes)
        box = k.stack(
            schemes[0].outputs * pitches[0], "int32" if self.tiling.is_exact else "float32"
        )
        valid = [
            minimum(ceil_div(maximum(size - first, 0), dilation), scheme.outputs)
            for size, first, dilation, scheme in zip(
                sink.output.shape[2:], origin, dilations, schemes, strict=True
            )
        ]
        with k.when(valid[2] > 0):
            for channel, count in k.pieces(self.channels):
                self._collect(k, source, channel, box, pitches)
                first = band * self.channels + channel
                with (
                    sink.channels(first, [count]) as writer,
                    writer.short_run(math.prod(scheme.outputs for scheme in schemes)),
                    k.range(valid[0]) as plane,
                    writer.short_run(schemes[1].outputs * schemes[2].outputs),
                    k.range(valid[1]) as row,
                ):
                    cell = (plane, row, 0)
                    line = box + dot(cell, pitches)
                    values = [(line + n * k.lanes).load() for n in range(faces)]
                    rows = [[self._sum(each)] for each in apply_matrix(self._matrix(2), values)]
                    z, y = (origin[axis] + cell[axis] * dilations[axis] for axis in range(2))
                    for n in range(len(rows)):
                        sink.prefetch((sample, z, y, origin[2] + len(rows) + n), first, level=2)
                    writer.put_run((sample, z, y, origin[2]), rows, valid[2], dilations[2])

    def _sum(self, result: Vector) -> Vector:
        is_exact = self.tiling.is_exact
        return integers.without_gain(self.tiling.schemes, result) if is_exact else result

    def _collect(
        self, k: Emitter, source: Slots, channel: Int, box: Pointer, pitches: tuple[int, ...]
    ) -> None:
        """Read each face from the slots, and transform it along height and depth."""
        planes, rows, faces = map(len, self.kept_points)
        with k.range(faces) as face:
            first, lines = source.at(face, 0).cast(box.dtype) + channel, []
            for z in range(planes):
                places = [first + (z * rows + y) * faces * source.pitch for y in range(rows)]
                lines.append(apply_matrix(self._matrix(1), [place.load() for place in places]))
                for place in places:
                    (place + LINE).prefetch()
            store_across(self._matrix(0), lines, box + face * k.lanes, pitches)
