"""Convolution of an input with any strides, such as the caller's planes of a few channels."""

from dataclasses import dataclass

from stridewise.codegen import Emitter, Kernel, Tensor, minimum
from stridewise.graph.operators.fused import Formula
from stridewise.kernels.common.loops import Span
from stridewise.kernels.common.sink import Sink, SinkArguments
from stridewise.kernels.common.source import InputPiece, SourceArguments, readers
from stridewise.kernels.conv.lines import Lines, Run
from stridewise.kernels.conv.operand_loaders import WindowArguments
from stridewise.kernels.conv.register_tile import RegisterTile, TileShape, lane_counts
from stridewise.kernels.tasks import Splits, share_of


@dataclass(frozen=True)
class FirstLayer(Kernel):
    """Convolution that copies out the lines for a run of outputs, and slides a tile along them.

    The weights are [group, panel, depth tap, height tap, channel, width tap, lane].
    """

    pieces: tuple[InputPiece, ...]
    out_channels: int
    """The output channels of one group."""
    epilogue: Formula
    tile: TileShape
    run: Run
    """The outputs whose lines are copied at once: a whole number of tiles."""

    def panel_outputs(self, lanes: int) -> int:
        return self.tile.columns * lanes

    def emit(
        self,
        k: Emitter,
        *,
        source: SourceArguments,
        sink: SinkArguments,
        weights: Tensor,
        window: WindowArguments,
        splits: Splits,
    ) -> None:
        (sample, _, _), (part, first, stop), (group, _, _) = (share_of(k, s) for s in splits)
        lines = Lines(k, self.run, readers(k, self.pieces, source), window, sample, group)
        output = Sink(k, self.epilogue, sink)
        output.begin(sample, part, group * self.out_channels, (group + 1) * self.out_channels)
        self._emit_runs(k, lines, weights, output, Span(first, stop))

    def _emit_runs(self, k: Emitter, lines: Lines, weights: Tensor, sink: Sink, runs: Span) -> None:
        panel_width = self.panel_outputs(k.lanes)
        with k.range(runs.start, runs.stop) as number:
            d, h, w = start = lines.start_of(number, sink.output)
            lines.copy(start, lines.start_of(number + 1, sink.output), k.scratch)
            remaining = sink.output.shape[4] - w
            with k.range(0, minimum(self.run.pixels, remaining), self.tile.rows) as x:
                for first_channel, count in k.pieces(self.out_channels, panel_width):
                    tile = RegisterTile(k, self.tile, lane_counts(count, k.lanes))
                    panel = weights.at(lines.group, first_channel // panel_width)
                    channel = lines.group * self.out_channels + first_channel
                    for row in range(self.tile.rows):
                        for lane in range(0, count, k.lanes):
                            sink.prefetch((lines.sample, d, h, w + x + row), channel + lane)
                    for term, place in lines.steps(start, x):
                        tile.step(k.scratch + place, self.run.stride, panel + term * panel_width)
                        tile.fetch_ahead(panel + term * panel_width)
                    with sink.channels(channel, tile.counts) as writer:
                        writer.put_run((lines.sample, d, h, w + x), tile.sums, remaining - x)
