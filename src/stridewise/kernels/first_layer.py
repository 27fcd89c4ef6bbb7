"""Convolution of an input with any strides, such as the caller's planes of a few channels."""

from collections.abc import Iterator
from dataclasses import dataclass

from stridewise.codegen import (
    Emitter,
    Int,
    Kernel,
    Pointer,
    Tensor,
    is_constant,
    maximum,
    minimum,
    unravel,
    within,
)
from stridewise.graph.fused import Formula
from stridewise.kernels.feeds import Window
from stridewise.kernels.formulas import apply_formula
from stridewise.kernels.sink import Sink, SinkArguments
from stridewise.kernels.source import Piece, Reader, SourceArguments, readers
from stridewise.kernels.tasks import Split, share_of
from stridewise.kernels.tile import RegisterTile, TileShape, lane_counts

ROWS_AHEAD = 4


@dataclass(frozen=True)
class FirstLayer(Kernel):
    """For a run of an output row, copies out the input lines that it needs, with their padding.

    The register tile then slides along those. The weights are [group, panel, depth tap, height
    tap, channel, width tap, lane].
    """

    pieces: tuple[Piece, ...]
    out_channels: int
    """Of one group."""
    epilogue: Formula
    tile: TileShape
    run: int
    """Pixels at a time: a multiple of the tile's rows."""
    taps: int
    stride: int
    dilation: int
    """These three are along the width."""

    def line_pitch(self, lanes: int) -> int:
        """An odd number of vectors, to spread the lines over the cache's sets."""
        span = (self.run - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return (-(-span // lanes) + 1 | 1) * lanes

    def emit(
        self,
        k: Emitter,
        *,
        source: SourceArguments,
        sink: SinkArguments,
        weights: Tensor,
        window: Window,
        splits: tuple[Split, ...],
    ) -> None:
        (sample, _, _), (part, first, stop), (group, _, _) = (share_of(k, s) for s in splits)
        output, inputs = Sink(k, self.epilogue, sink), readers(k, self.pieces, source)
        output.begin(sample, part, group * self.out_channels, (group + 1) * self.out_channels)
        depth, height, width = output.output.shape[2:]
        channels, pitch = sum(piece.channels for piece in self.pieces), self.line_pitch(k.lanes)
        panel_width = self.tile.columns * k.lanes
        with k.range(first, stop) as number:
            d, h, run = unravel(number, (depth, height, (width + self.run - 1) // self.run))
            start = run * self.run
            for tap, (z, y) in _live_taps(k, window, inputs[0].tensor, d, h):
                for reader in inputs:
                    with k.range(reader.piece.channels) as c:
                        line = k.scratch + (tap * channels + reader.first_channel + c) * pitch
                        place = (sample, group * reader.piece.channels + c, z, y)
                        self._copy_line(k, reader, place, start * self.stride - window[3][2], line)
            with k.range(0, minimum(self.run, width - start), self.tile.rows) as x:
                for first_channel, count in k.pieces(self.out_channels, panel_width):
                    tile = RegisterTile(k, self.tile, lane_counts(count, k.lanes))
                    panel = weights.at(group, first_channel // panel_width)
                    for tap, _ in _live_taps(k, window, inputs[0].tensor, d, h):
                        lines = (tap * channels, (tap + 1) * channels)
                        # Not unrolled: LLVM would keep the pixels that taps share, and spill sums.
                        with k.range(*lines) as n, k.range(self.taps) as t:
                            left = k.scratch + n * pitch + x * self.stride + t * self.dilation
                            tile.step(left, self.stride, panel + (n * self.taps + t) * panel_width)
                    channel = group * self.out_channels + first_channel
                    with output.channels(channel, tile.counts) as writer:
                        writer.put_run((sample, d, h, start + x), tile.sums, width - start - x)

    def _copy_line(
        self, k: Emitter, reader: Reader, place: tuple[Int, ...], first: Int, line: Pointer
    ) -> None:
        """The input's pixels from `first` on, with zeros for those that are not there."""
        tensor, room = reader.tensor, self.line_pitch(k.lanes) - k.lanes
        operands = [each.at(*place[:2]).broadcast() for each in reader.operands]
        row_stride = tensor.strides[2 if is_constant(tensor.shape[3], 1) else 3]
        start = minimum(maximum(-first, 0), room)
        stop = maximum(minimum(tensor.shape[4] - first, room), start)
        with k.range(0, start, k.lanes) as x:
            (line + x).store(k.splat(0))
        with k.range(start, stop, k.lanes) as x:
            for is_whole in k.either(x + k.lanes <= stop):
                count = k.lanes if is_whole else stop - x
                stored = tensor.at(*place, first + x).load(count, tensor.strides[4])
                (line + x).store(apply_formula(k, reader.piece.prologue, [stored, *operands]))
            (tensor.at(*place, first + x) + ROWS_AHEAD * row_stride).prefetch(level=2)
        with k.range(stop, room, k.lanes) as x:
            (line + x).store(k.splat(0))


def _live_taps(
    k: Emitter, window: Window, tensor: Tensor, d: Int, h: Int
) -> Iterator[tuple[Int, tuple[Int, Int]]]:
    """The depth and height taps of an output row that are not padding, and the rows they read."""
    kernel, strides, dilations, pads = window
    with k.range(kernel[0]) as depth_tap:
        z = d * strides[0] + depth_tap * dilations[0] - pads[0]
        with k.when(within(z, tensor.shape[2])), k.range(kernel[1]) as height_tap:
            y = h * strides[1] + height_tap * dilations[1] - pads[1]
            with k.when(within(y, tensor.shape[3])):
                yield depth_tap * kernel[1] + height_tap, (z, y)
