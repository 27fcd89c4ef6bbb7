"""A pointwise layer and the depthwise layer that follows it, as in an inverted-residual block.

The pointwise layer's results go from the registers into a ring of padded planes, where the
depthwise layer reads them. So the expanded tensor, the largest of such a net, is never made.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import ceil_div
from stridewise.codegen import (
    CACHE_LINE,
    Bool,
    Emitter,
    Int,
    Kernel,
    Pointer,
    Tensor,
    Variable,
    Vector,
)
from stridewise.codegen.scalars import choose, maximum, minimum, within
from stridewise.graph.operators.fused import Formula
from stridewise.kernels.common.formulas import apply_formula
from stridewise.kernels.common.sink import Sink, SinkArguments
from stridewise.kernels.conv.depthwise import Axis, Count, slide
from stridewise.kernels.conv.prefetch import Prefetcher, WeightPrefetcher, row_prefetcher
from stridewise.kernels.conv.register_tile import RegisterTile, TileShape, lane_counts
from stridewise.kernels.conv.zero_points import ZeroTerms, starting_sums
from stridewise.kernels.tasks import Splits, part_number, share_of


class Expansion(NamedTuple):
    """The pointwise layer."""

    inputs: int
    outputs: int
    epilogue: Formula
    """It ends with the depthwise layer's prologue. Its operands are the same for every pixel."""
    tile: TileShape
    prefetches: int
    """Requests for the next task's weights, in `UNROLL` steps."""


@dataclass(frozen=True)
class ExpandedDepthwise(Kernel):
    """Both layers in one call. A *walk* takes a box through the depth, for some panels of channels.

    A task is a few planes of a walk. It goes on with the ring that the task before it left, if its
    thread ran that too. So short tasks cost no halo.

    The pointwise weights are [panel, depth, lane], and the depthwise ones [vector, tap, lane].
    Each plane of a box has statistics of its own, so no cut of the depth changes their bits.
    """

    expansion: Expansion
    epilogue: Formula
    axes: tuple[Axis, ...]
    block: tuple[int, int]
    """The outputs along height and width whose sums are in registers."""

    def staged_plane(self, height: Count, width: Count) -> tuple[Count, Count]:
        """The size of a plane of the ring, for a box of so many outputs."""
        rows, run = self.block
        return (
            self.axes[1].staged(ceil_div(height, rows) * rows),
            self.axes[2].staged(ceil_div(width, run) * run),
        )

    def emit(
        self,
        k: Emitter,
        *,
        source: Tensor,
        pointwise: Tensor,
        zero_terms: ZeroTerms,
        operands: tuple[Tensor, ...],
        depthwise: Tensor,
        sink: SinkArguments,
        pads: tuple[Int, ...],
        splits: Splits,
    ) -> None:
        (sample, _, _), *shares, (_, *panels), (_, *planes) = (share_of(k, s) for s in splits)
        spans = [(0, splits[-1][2]), *(share[1:] for share in shares)]
        box = [
            _Extent(first, stop - first, first * axis.stride - pad)
            for (first, stop), axis, pad in zip(spans, self.axes, pads, strict=True)
        ]
        width, depth = self.expansion.tile.columns * k.lanes, self.axes[0]
        first, stop = (minimum(panel * width, self.expansion.outputs) for panel in panels)
        ring, output = _Ring(k, self, box, first, source.shape[2:]), Sink(k, self.epilogue, sink)
        begins = (k.follows <= 0) | (planes[0] <= 0)
        with k.when(begins):
            ring.clear_padding(stop)
        missing = choose(begins, planes[0] * depth.step, depth.staged(planes[0]))
        staged = k.variable(k.index(missing))
        expander = _Expander(
            k, self.expansion, ring, source, sample, pointwise, zero_terms, operands
        )
        expander.look_ahead(panels[0], panels[1], staged.value, depth.staged(box[0].outputs))
        convolver = _Convolver(k, self, ring, depthwise, output, sample)
        with k.range(*planes) as d:
            output.begin(sample, part_number(k, splits[1:3], d), first, stop)
            with k.range(first, stop, width) as panel:
                with k.range(staged.value, depth.staged(d + 1)) as plane:
                    with k.when(ring.has(plane)):
                        expander.fill(plane, panel)
                with k.range(panel, minimum(panel + width, stop), k.lanes) as channel:
                    convolver.write_plane(d, channel)
            staged.value = k.index(depth.staged(d + 1))


class _Extent(NamedTuple):
    """A walk's box along one axis."""

    first: Int
    outputs: Int
    corner: Int
    """The first input that it reads, which is negative in the padding."""


class _Ring:
    """For each vector of a task's channels, the expanded planes that a plane of outputs reads."""

    def __init__(
        self,
        k: Emitter,
        kernel: ExpandedDepthwise,
        box: list[_Extent],
        first_channel: Int,
        sizes: tuple[Int, ...],
    ) -> None:
        self.k, self.box, self.first_channel, self.sizes = k, box, first_channel, sizes
        self.planes = kernel.axes[0].taps
        self.height, self.width = kernel.staged_plane(box[1].outputs, box[2].outputs)
        self.row_pitch = self.width * k.lanes
        self.plane_pitch = self.height * self.row_pitch
        self.vector_pitch = self.planes * self.plane_pitch
        (self.top, self.rows), (self.left, self.columns) = (
            self._inside(axis, kernel.axes[axis].staged(box[axis].outputs)) for axis in (1, 2)
        )

    def _inside(self, axis: int, staged: Int) -> tuple[Int, Int]:
        """The first staged pixel that is not padding, and how many are not."""
        corner = self.box[axis].corner
        first = minimum(maximum(-corner, 0), staged)
        return first, maximum(minimum(self.sizes[axis] - corner, staged) - first, 0)

    def has(self, plane: Int) -> Bool:
        return within(self.box[0].corner + plane, self.sizes[0])

    def plane(self, channel: Int, number: Int) -> Pointer:
        vector = (channel - self.first_channel) // self.k.lanes
        return self.k.scratch + vector * self.vector_pitch + number % self.planes * self.plane_pitch

    def planes_from(self, channel: Int, number: Int) -> Iterator[tuple[Int, Pointer]]:
        """A loop over the planes from this one on that are not padding, with their taps."""
        k, z = self.k, self.box[0].corner + number
        first, stop = maximum(-z, 0), minimum(self.sizes[0] - z, self.planes)
        slot = k.variable(k.index((number + first) % self.planes * self.plane_pitch))
        with k.range(first, stop) as tap:
            yield tap, self.plane(channel, 0) + slot.value
            following = slot.value + self.plane_pitch
            slot.value = k.index(choose(following < self.vector_pitch, following, 0))

    def clear_padding(self, stop_channel: Int) -> None:
        k = self.k
        planes = ceil_div(stop_channel - self.first_channel, k.lanes) * self.planes
        with k.range(planes) as plane, k.range(self.height) as y:
            row = k.scratch + plane * self.plane_pitch + y * self.row_pitch
            filled = choose(within(y - self.top, self.rows), self.columns, 0)
            for first, stop in ((0, self.left), (self.left + filled, self.width)):
                with k.range(first, stop) as x:
                    (row + x * k.lanes).store(k.splat(0))


class _Cursor:
    """Walks the pixels of a plane of the ring that are not padding, from the start of a row."""

    def __init__(self, ring: _Ring, plane: Pointer, row: Int) -> None:
        k, self.ring = ring.k, ring
        self.place = k.variable(plane + (ring.top + row) * ring.row_pitch + ring.left * k.lanes)
        self.remaining = k.variable(k.index(ring.columns))

    def take(self) -> Pointer:
        k, ring, place = self.ring.k, self.ring, self.place.value
        wraps = self.remaining.value <= 1
        self.place.value += choose(wraps, ring.row_pitch - (ring.columns - 1) * k.lanes, k.lanes)
        self.remaining.value = k.index(choose(wraps, ring.columns, self.remaining.value - 1))
        return place


@dataclass
class _Expander:
    """Runs the pointwise layer into the ring."""

    k: Emitter
    layer: Expansion
    ring: _Ring
    source: Tensor
    sample: Int
    weights: Tensor
    zero_terms: ZeroTerms
    operands: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        self.width = self.layer.tile.columns * self.k.lanes
        self.weights_ahead: list[Prefetcher] = []
        # The sums start from a bias, since an addition is much of so shallow a product's work.
        sums_floats = self.layer.tile.multiply.sum_dtype == "float32"
        self.bias = self.layer.epilogue.bias if sums_floats else None

    def look_ahead(self, first_panel: Int, stop_panel: Int, plane: Int, planes: Int) -> None:
        """Spread the prefetching of the next task's weights over all of this one's tiles."""
        if prefetches := self.layer.prefetches:
            ring, last = self.ring, self.weights.shape[0] - (stop_panel - first_panel)
            start = self.weights.at(minimum(stop_panel, last))
            start += (stop_panel - first_panel) * self.weights.strides[0] * plane // planes
            tiles = planes * ceil_div(ring.rows * ring.columns, self.layer.tile.rows)
            prefetcher = WeightPrefetcher(self.k, start, self.width, maximum(tiles, 1), prefetches)
            self.weights_ahead.append(prefetcher)

    def fill(self, plane: Int, channel: Int) -> None:
        """Make one panel of a plane. Whole rows are one line of pixels, so that no tile is cut."""
        k, ring, shape, source = self.k, self.ring, self.layer.tile, self.source
        # A width of 1 has a stride of 0, which would not lead on into the next row.
        rows = choose(ring.columns >= maximum(source.shape[4], 2), maximum(ring.rows, 1), 1)
        pixels, weights = rows * ring.columns, self.weights.at(channel // self.width)
        staged = (plane, ring.top, ring.left)
        corner = [extent.corner + at for extent, at in zip(ring.box, staged, strict=True)]
        pitch = source.strides[4] // shape.multiply.products
        depth = shape.multiply.words(self.layer.inputs)
        for count in k.piece(channel, self.layer.outputs, self.width):
            counts = lane_counts(count, k.lanes)
            starts = starting_sums(k, self.zero_terms, (0, 0, channel), len(counts))
            if self.bias:
                starts = self._input(self.bias, channel, counts)
            with k.range(0, ring.rows, rows) as y:
                line = source.at(self.sample, 0, *corner) + y * source.strides[3]
                cursor = _Cursor(ring, ring.plane(channel, plane), y)
                with k.range(0, pixels, shape.rows) as pixel:
                    left = line + pixel * source.strides[4]
                    tile = RegisterTile(k, shape, counts)
                    tile.start_from(starts)
                    ahead = self.weights_ahead + self._rows_ahead(left, depth)
                    tile.multiply(left, pitch, weights, depth, prefetchers=ahead, is_hot=True)
                    self._store(tile, channel, cursor, pixels - pixel)

    def _rows_ahead(self, left: Pointer, depth: int) -> list[Prefetcher]:
        """A prefetcher for these pixels in the next plane or, if there is none, a few rows on."""
        strides, tile = self.source.strides, self.layer.tile
        later = left + (strides[2] if self.ring.planes > 1 else 2 * strides[3])
        return [row_prefetcher(later, strides[4], tile.rows, depth, tile.multiply.products)]

    def _input(self, number: int, channel: Int, counts: Sequence[int]) -> list[Vector]:
        """One of the epilogue's inputs, for each vector of a panel."""
        tensor, lanes = self.operands[number - 1], self.k.lanes
        places = (tensor.at(self.sample, channel + n * lanes) for n in range(len(counts)))
        return [at.load(count, tensor.strides[1]) for at, count in zip(places, counts, strict=True)]

    def _store(self, tile: RegisterTile, channel: Int, cursor: _Cursor, valid: Int) -> None:
        k = self.k
        nothing = [k.splat(-0.0)] * len(tile.counts)  # LLVM drops an addition of this.
        operands = [
            nothing if number == self.bias else self._input(number, channel, tile.counts)
            for number in range(1, len(self.operands) + 1)
        ]
        with k.section() as leave:
            for row, sums in enumerate(tile.results):
                leave(row > 0 and valid <= row)
                place = cursor.take()
                for column, inputs in enumerate(zip(sums, *operands, strict=True)):
                    result = apply_formula(k, self.layer.epilogue, inputs)
                    (place + column * self.ring.vector_pitch).store(result)


@dataclass
class _Convolver:
    """Runs the depthwise layer from the ring."""

    k: Emitter
    kernel: ExpandedDepthwise
    ring: _Ring
    weights: Tensor
    sink: Sink
    sample: Int

    def write_plane(self, d: Int, channel: Int) -> None:
        """Make one vector of channels for a plane of the box."""
        k, (rows, run), box = self.k, self.kernel.block, self.ring.box
        with k.range(0, box[1].outputs, rows) as h, k.range(0, box[2].outputs, run) as w:
            z, y, x = (extent.first + at for extent, at in zip(box, (d, h, w), strict=True))
            self._fetch_ahead(z, y, x, channel)
            sums = self._sums(d, h, w, channel)
            for count in k.piece(channel, self.kernel.expansion.outputs, k.lanes):
                with self.sink.channels(channel, [count]) as writer:
                    for row, totals in enumerate(sums):
                        with k.when(row == 0 or h + row < box[1].outputs):
                            pixels = [[total.value] for total in totals]
                            writer.put_run((self.sample, z, y + row, x), pixels, box[2].outputs - w)

    def _fetch_ahead(self, z: Int, y: Int, x: Int, channel: Int) -> None:
        """Prefetch the outputs two blocks down. Only a volume's windows take long enough to pay."""
        (rows, run), lanes = self.kernel.block, self.k.lanes
        per_line = max(CACHE_LINE // ITEM_BYTES[self.sink.output.dtype], lanes)
        if all(axis.taps > 1 for axis in self.kernel.axes):
            with self.k.when(per_line == lanes or channel % per_line <= 0):
                for row, n in itertools.product(range(2 * rows, 3 * rows), range(run)):
                    self.sink.prefetch((self.sample, z, y + row, x + n), channel, level=2)

    def _sums(self, d: Int, h: Int, w: Int, channel: Int) -> list[list[Variable[Vector]]]:
        k, ring, (depth, height, width) = self.k, self.ring, self.kernel.axes
        rows, run = self.kernel.block
        sums = [[k.variable(k.splat(0)) for _ in range(run)] for _ in range(rows)]
        weights = self.weights.at(channel // k.lanes)
        corner = h * height.step * ring.row_pitch + w * (width.step * k.lanes)
        for depth_tap, first in ring.planes_from(channel, d * depth.step):
            plane = first + corner
            with k.range(height.taps) as height_tap:
                taps = weights + (depth_tap * height.taps + height_tap) * (width.taps * k.lanes)
                factors = [self._load(taps, tap) for tap in range(width.taps)]
                for row, totals in enumerate(sums):
                    line = plane + (row * height.step + height_tap) * ring.row_pitch
                    slide(totals, partial(self._load, line), factors, width.step)
        return sums

    def _load(self, first: Pointer, x: int) -> Vector:
        return (first + x * self.k.lanes).load()
