"""What the convolutions that stage their input row by row have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from stridewise.codegen import Emitter, Int, Kernel, Pointer, Tensor, minimum
from stridewise.graph.operators.fused import Formula
from stridewise.kernels.common.loops import Span
from stridewise.kernels.common.sink import Position, SinkArguments
from stridewise.kernels.common.source import InputPiece, SourceArguments, readers
from stridewise.kernels.conv.operand_loaders import WindowArguments
from stridewise.kernels.conv.prefetch import UNROLL
from stridewise.kernels.conv.register_tile import TileShape
from stridewise.kernels.planar.prefetch import PrefetchQueue
from stridewise.kernels.planar.sink import PlanarSink
from stridewise.kernels.planar.staging import Pitches, Staging, TransformingStaging, WidthTaps
from stridewise.kernels.planar.walks import Box, Taps, Walk, row_ahead
from stridewise.kernels.tasks import Splits, share_of
from stridewise.kernels.winograd.transforms import Scheme, apply_matrix, matrices


class Row(NamedTuple):
    """One row of a task's box, in each of the planes that are summed together."""

    k: Emitter
    staging: Staging
    sink: PlanarSink
    depth: Int
    height: Int
    held: Pointer
    """Room for sums that wait to be put away."""

    @property
    def box(self) -> Box:
        return self.staging.box

    def planes(self) -> Iterator[tuple[Int, Position]]:
        """A loop over its planes: the number of each, and the row's first pixel there."""
        box, most = self.box, self.staging.scheme.outputs
        with self.k.range(1 if most == 1 else minimum(most, box.depth.count - self.depth)) as n:
            d, h = box.depth.output(self.depth + n), box.height.output(self.height)
            yield n, (box.sample, d, h, box.left)

    def ahead(self) -> tuple[Int, Int]:
        """The distance in depth and height to the row of the output that is to be prefetched."""
        box = self.box
        planes, rows = row_ahead(self.height, box.height.count)
        return planes * self.staging.scheme.outputs * box.depth.spacing, rows * box.height.spacing


@dataclass(frozen=True)
class StagedConv(Kernel, ABC):
    """Takes a box of the output a row at a time: stage its input, sum, and put the sums away.

    The weights are [group, panel, depth tap or point, height tap, channel, width tap, output].
    Tasks split [sample, depth phase, depth, height phase, height, width, group].
    """

    most_unrolled_taps: ClassVar[int]

    pieces: tuple[InputPiece, ...]
    out_channels: int
    """The output channels of one group."""
    epilogue: Formula
    tile: TileShape
    taps: tuple[Taps, Taps, WidthTaps]
    scheme: Scheme
    """Winograd's scheme along the depth. One with a single output is the plain sum."""
    prefetches: int = 1
    """The cache lines that a tile prefetches in each round of its loop."""

    @property
    def lines_per_round(self) -> int:
        """The lines of input that one round reads. A lone tap has too little work for a round."""
        channels = sum(piece.channels for piece in self.pieces)
        return math.gcd(channels, UNROLL) if self.taps[2].size == 1 else 1

    @property
    def transforms(self) -> bool:
        return self.scheme.outputs > 1

    @property
    def sums(self) -> int:
        """The sums that it makes for each pixel of a row."""
        return self.scheme.points if self.transforms else 1

    @abstractmethod
    def tile_size(self, lanes: int) -> tuple[int, int]:
        """The pixels and the output channels of a tile."""

    @abstractmethod
    def held_words(self, lanes: int, run: int) -> int:
        """The room that the sums of a row need."""

    @abstractmethod
    def _emit_panel(self, row: Row, panel: Pointer, first: Int, channels: int) -> None:
        """Sum and write so many output channels of a row."""

    def emit(
        self,
        k: Emitter,
        *,
        source: SourceArguments,
        sink: SinkArguments,
        weights: Tensor,
        window: WindowArguments,
        pitches: tuple[Int, Int, Int],
        places: tuple[Int, Int],
        splits: Splits,
    ) -> None:
        """Emit one task. `places` are where the held sums and the prefetch queue lie in scratch."""
        box = self._box(k, source[0][0], sink[0], window, splits)
        queue = PrefetchQueue(k, k.scratch + places[1], self.prefetches)
        output = PlanarSink(k, self.epilogue, sink, queue)
        first_output, part = box.group * self.out_channels, k.task % splits[0][0] // splits[-1][2]
        output.begin(box.sample, part, first_output, first_output + self.out_channels)
        kind = TransformingStaging if self.transforms else Staging
        pieces, (_, panel_width) = readers(k, self.pieces, source), self.tile_size(k.lanes)
        staging = kind(k, pieces, box, self.scheme, self.taps[2], Pitches(*pitches), queue)
        staging.begin(window[2][2], window[3][2])
        with k.range(0, box.depth.count, self.scheme.outputs) as d, k.range(box.height.count) as h:
            staging.load(d, h)
            row = Row(k, staging, output, d, h, k.scratch + places[0])
            for first, channels in k.pieces(self.out_channels, panel_width):
                panel = weights.at(box.group, first // panel_width)
                self._emit_panel(row, panel, first_output + first, channels)

    def _box(
        self, k: Emitter, x: Tensor, y: Tensor, window: WindowArguments, splits: Splits
    ) -> Box:
        (sample, _, _), *outer, (_, left, right), (group, _, _) = (share_of(k, s) for s in splits)
        depth, height = (
            Walk(
                taps,
                tuple(each[axis] for each in window[1:]),
                (x.shape[2 + axis], y.shape[2 + axis]),
                phase=outer[2 * axis][0],
                part=Span(*outer[2 * axis + 1][1:]),
            )
            for axis, taps in enumerate(self.taps[:2])
        )
        return Box(sample, group, depth, height, left, right - left)

    def _terms(
        self, row: Row, panel: Pointer, x: Int, point: Int
    ) -> Iterator[tuple[Pointer, Pointer]]:
        """A loop over the terms of a tile's sums: where the pixels lie, and where the weights."""
        staging, width, (_, outputs) = row.staging, self.taps[2].size, self.tile_size(row.k.lanes)
        live, channels = row.box.height.live_taps(row.height), staging.channels
        for depth_tap, plane in staging.live_planes(row.depth, point):
            lines = staging.line(plane, row.height, 0) + x
            factors = panel + depth_tap * (self.taps[1].size * channels * width * outputs)
            per_round = self.lines_per_round
            with row.k.range(live.start * channels, live.stop * channels, per_round) as first:
                staging.queue.step()
                for number in (first + n for n in range(per_round)):
                    line = lines + number * staging.line_pitch
                    for tap, offset in staging.width_taps(self.most_unrolled_taps):
                        yield line + offset, factors + (number * width + tap) * outputs

    def _end_sums(self, row: Row, stop_channel: Int) -> None:
        """After a row's last panel, prefetch the lines that its tiles have not got to."""
        with row.k.when(stop_channel >= (row.box.group + 1) * self.out_channels):
            row.sink.queue.flush()

    def _transform(self, k: Emitter, sums: Pointer, words: Int, pitch: Int) -> None:
        """Turn the sums of Winograd's points, a `pitch` apart, into those of output planes."""
        if not self.transforms:
            return
        with k.range(0, words, k.lanes) as word:
            points = [(sums + point * pitch + word).load() for point in range(self.sums)]
            for plane, vector in enumerate(apply_matrix(matrices(self.scheme).outputs, points)):
                (sums + plane * pitch + word).store(vector)
