"""The gradient of a convolution's weights, as partial sums over parts of the image.

The sums are indexed [part, input of the group, depth, height, width, output].
"""

import math
from dataclasses import dataclass
from itertools import chain
from typing import cast

from stridewise.base.rounding import ceil_div, round_up
from stridewise.codegen import Emitter, Int, Kernel, Pointer, Tensor
from stridewise.codegen.scalars import choose, dot, maximum, minimum, unravel, within
from stridewise.kernels.common.loops import Span
from stridewise.kernels.conv.register_tile import RegisterTile, TileShape
from stridewise.kernels.tasks import Splits, share_of
from stridewise.kernels.winograd.boxes import box_pitches, lines_along, transform_in_place
from stridewise.kernels.winograd.inputs import InputTransform
from stridewise.kernels.winograd.tiling import Slots, slot_pitch
from stridewise.kernels.winograd.transforms import Matrix, Scheme, apply_matrix, matrices


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _spreading(scheme: Scheme) -> Matrix:
    """The matrix from a tile's gradients to its points. With one output, one point serves all."""
    return _transposed(matrices(scheme).outputs) if scheme.outputs > 1 else ((1.0,),)


@dataclass(frozen=True)
class DenseWeightGradient(Kernel):
    """Winograd's algorithm with the roles turned: taps = Gᵀ @ Σ (B @ inputs) * (Aᵀ @ gradients).

    The sum over tiles is one matrix product for each point. Schemes of one output make it direct.
    A task takes a block of input channels by a block of output channels, of one group.
    """

    inputs: InputTransform
    tile: TileShape
    panels: int
    block: int
    """Tiles that are transformed before they are multiplied."""

    @property
    def channels(self) -> int:
        return self.inputs.pieces[0].channels

    @property
    def gradient_points(self) -> tuple[int, ...]:
        return tuple(len(_spreading(scheme)) for scheme in self.inputs.tiling.schemes)

    def areas(self, lanes: int) -> list[tuple[int, int, int]]:
        """The slots, their pitch and their row for the inputs, the gradients and the totals."""
        points, width = self.inputs.tiling.points, self.tile.columns * lanes
        rows = round_up(self.channels, self.tile.rows)
        return [
            (points, slot_pitch(self.block, self.inputs.row), self.inputs.row),
            (math.prod(self.gradient_points), slot_pitch(self.panels * self.block, width), width),
            (points, slot_pitch(rows, self.panels * width), self.panels * width),
        ]

    def emit(
        self,
        k: Emitter,
        *,
        x: Tensor,
        gradient: Tensor,
        sums: Tensor,
        pads: tuple[Int, ...],
        splits: Splits,
    ) -> None:
        (part, first, stop), (group, _, _), rows, columns = (share_of(k, s) for s in splits)
        group_inputs, group_outputs = splits[2][2], splits[3][2]
        # The last block of inputs moves back to be a whole one, and stores only its own rows.
        first_input = minimum(rows[1], group_inputs - self.channels)
        first_output, outputs = group * group_outputs + columns[1], columns[2] - columns[1]
        x = Tensor(x.at(0, group * group_inputs + first_input), x.shape, x.strides)
        gradient = Tensor(gradient.at(0, first_output), gradient.shape, gradient.strides)
        areas, free = [], k.scratch
        for slots, pitch, row in self.areas(k.lanes):
            areas.append(Slots(free, pitch, row))
            free += slots * pitch
        left, right, totals = areas

        with k.range(first, stop, self.block) as start:
            tiles = minimum(stop - start, self.block)
            block = Span(start, start + tiles)
            self.inputs.emit(k, ((x,),), pads, gradient.shape[2:], 0, block, 0, left)
            with k.range(tiles) as tile:
                place = self.inputs.tiling.locate(start + tile, gradient.shape[2:])
                self._spread(k, gradient, place, outputs, right.moved(0, tile))
            self._multiply(k, areas, tiles, outputs, start - first)
        with k.range(rows[1], rows[2]) as own, k.range(0, outputs, k.lanes) as lane:
            box = Slots(totals.at(0, own - first_input) + lane, totals.pitch, totals.row)
            taps = Tensor(sums.at(part, own, 0, 0, 0, first_output + lane), (), sums.strides[2:5])
            self._store_taps(k, box, taps, minimum(outputs - lane, k.lanes))

    def _spread(
        self, k: Emitter, gradient: Tensor, place: tuple[Int, list[Int]], outputs: Int, slots: Slots
    ) -> None:
        """Transform one tile of gradients, with zeros for its overhang, into panels."""
        (sample, origin), tiling = place, self.inputs.tiling
        down, across, along = map(_spreading, tiling.schemes)
        pitches = (len(across) * len(along) * k.lanes, len(along) * k.lanes, k.lanes)
        box, per_plane = k.stack(len(down) * pitches[0]), len(across) * len(along)
        with k.range(ceil_div(outputs, k.lanes)) as vector:
            count = minimum(outputs - vector * k.lanes, k.lanes)
            sizes: list[Int] = [scheme.outputs for scheme in tiling.schemes]
            with lines_along(k, 2, sizes) as cell:
                z, y = (origin[axis] + cell[axis] * tiling.dilations[axis] for axis in range(2))
                is_inside = within(z, gradient.shape[2]) & within(y, gradient.shape[3])
                values = []
                for n in range(tiling.schemes[2].outputs):
                    column = origin[2] + n * tiling.dilations[2]
                    pixel = gradient.at(sample, vector * k.lanes, z, y, column)
                    present = is_inside & within(column, gradient.shape[4])
                    values.append(pixel.load(choose(present, count, 0)))
                for n, result in enumerate(apply_matrix(along, values)):
                    (box + dot(cell, pitches) + n * k.lanes).store(result)
            sizes[2] = len(along)
            transform_in_place(k, across, box, pitches, 1, sizes)
            panel, column = unravel(vector, (self.panels, self.tile.columns))
            with k.range(per_plane) as point:
                line = box + point * k.lanes
                values = [(line + n * pitches[0]).load() for n in range(len(down[0]))]
                for n, result in enumerate(apply_matrix(down, values)):
                    row = slots.at(n * per_plane + point, panel * self.block)
                    (row + column * k.lanes).store(result)

    def _multiply(
        self, k: Emitter, areas: list[Slots], tiles: Int, outputs: Int, tiles_done: Int
    ) -> None:
        (left, right, totals), shape = areas, self.tile
        points = tuple(scheme.points for scheme in self.inputs.tiling.schemes)
        with k.range(math.prod(points)) as point:
            twin: Int = 0
            for number, size in zip(unravel(point, points), self.gradient_points, strict=True):
                twin = twin * size + (number if size > 1 else 0)
            with (
                k.range(ceil_div(outputs, right.row)) as panel,
                k.range(0, self.channels, shape.rows) as row,
            ):
                tile = RegisterTile(k, shape, [k.lanes] * shape.columns)
                total = totals.at(point, row) + panel * right.row
                with k.when(tiles_done > 0):
                    tile.load(total, totals.row)
                with k.range(tiles) as n:
                    tile.step(left.at(point, n) + row, 1, right.at(twin, panel * self.block + n))
                tile.store(total, totals.row)

    def _store_taps(self, k: Emitter, totals: Slots, taps: Tensor, count: Int) -> None:
        schemes, first = self.inputs.tiling.schemes, totals.first
        pitches = box_pitches(schemes, cast(int, totals.pitch))
        sizes: list[Int] = [scheme.points for scheme in schemes]
        for axis, scheme in enumerate(schemes):
            transform_in_place(k, _transposed(matrices(scheme).taps), first, pitches, axis, sizes)
        with lines_along(k, -1, sizes) as tap:
            taps.at(*tap).store((first + dot(tap, pitches)).load(), count)


@dataclass(frozen=True)
class DepthwiseWeightGradient(Kernel):
    """The gradient for narrow groups: each lane is an output, beside its own group's input."""

    group_inputs: int
    group_outputs: int
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def groups_per_vector(self, lanes: int) -> int:
        return lanes // max(self.group_inputs, self.group_outputs)

    def emit(
        self,
        k: Emitter,
        *,
        x: Tensor,
        gradient: Tensor,
        sums: Tensor,
        pads: tuple[Int, ...],
        splits: Splits,
    ) -> None:
        (part, first, stop), (_, first_group, stop_group) = (share_of(k, s) for s in splits)
        inputs, outputs = (
            (first_group * size, (stop_group - first_group) * size)
            for size in (self.group_inputs, self.group_outputs)
        )
        shape: list[Int] = [self.group_inputs, *self.kernel]
        pitches = tuple(math.prod(self.kernel[axis:]) * k.lanes for axis in range(4))
        totals = Tensor(k.stack(self.group_inputs * pitches[0]), (), pitches)
        with lines_along(k, -1, shape) as cell:
            totals.at(*cell).store(k.splat(0))
        with k.range(first, stop) as line, lines_along(k, 2, [*self.kernel]) as tap:
            sample, *place = unravel(line, (1, *gradient.shape[2:4]))
            z, y = (
                place[axis] * self.strides[axis] + tap[axis] * self.dilations[axis] - pads[axis]
                for axis in range(2)
            )
            with k.when(within(z, x.shape[2]) & within(y, x.shape[3])):
                self._add_line(
                    k,
                    _line(x, x.at(sample, inputs[0], z, y), inputs[1]),
                    _line(gradient, gradient.at(sample, outputs[0], *place), outputs[1]),
                    pads[2],
                    Tensor(totals.at(0, *tap), (), (pitches[0], pitches[3])),
                )
        with lines_along(k, -1, shape) as cell:
            sums.at(part, *cell, outputs[0]).store(totals.at(*cell).load(), outputs[1])

    def _add_line(self, k: Emitter, x: Tensor, gradient: Tensor, pad: Int, totals: Tensor) -> None:
        """Add a row of `x` and `gradient`, [pixel, channel], to `totals`, [input, tap]."""
        taps, stride, dilation = self.kernel[2], self.strides[2], self.dilations[2]
        last = self.groups_per_vector(k.lanes) - 1
        owners = [min(lane // self.group_outputs, last) for lane in range(k.lanes)]
        places = [[totals.at(n, tap) for n in range(self.group_inputs)] for tap in range(taps)]
        held = [[k.variable(k.splat(0)) for _ in row] for row in places]
        width = gradient.shape[0]
        inner_start = minimum(ceil_div(maximum(pad, 0), stride), width)
        reach = maximum(x.shape[0] + pad - (taps - 1) * dilation, 0)
        inner_stop = maximum(minimum(ceil_div(reach, stride), width), inner_start)
        stretches = [(0, inner_start, True), (inner_start, inner_stop, False)]
        for start, stop, may_leave in [*stretches, (inner_stop, width, True)]:
            with k.range(start, stop) as pixel:
                slope = gradient.at(pixel).load(gradient.shape[1])
                for tap, row in enumerate(held):
                    column = pixel * stride + tap * dilation - pad
                    with k.when(not may_leave or within(column, x.shape[0])):
                        values = x.at(column).load(x.shape[1])
                        for n, total in enumerate(row):
                            own = values.shuffle([self.group_inputs * g + n for g in owners])
                            total.value = own.fma(slope, total.value)
        for place, total in zip(chain(*places), chain(*held), strict=True):
            place.store(place.load() + total.value)


def _line(volume: Tensor, start: Pointer, channels: Int) -> Tensor:
    return Tensor(start, (volume.shape[4], channels), (volume.strides[4], 1))
