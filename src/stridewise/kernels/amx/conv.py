"""Convolution as products of matrix registers. A tile is two by two of them."""

import itertools
from dataclasses import dataclass

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import ceil_div
from stridewise.codegen import (
    Emitter,
    Int,
    Kernel,
    Pointer,
    Tensor,
    amx,
    choose,
    maximum,
    minimum,
)
from stridewise.codegen.amx import ROW_BYTES, SIDE
from stridewise.graph.operators.fused import Formula
from stridewise.kernels.amx.box import TILE, Box, Run
from stridewise.kernels.amx.staging import Layout, StagedInput
from stridewise.kernels.common.loops import Span, steps_within
from stridewise.kernels.common.sink import Sink, SinkArguments, Writer
from stridewise.kernels.common.source import SourceArguments, readers
from stridewise.kernels.conv.prefetch import UNROLL, WeightPrefetcher
from stridewise.kernels.conv.register_tile import lane_counts
from stridewise.kernels.conv.zero_points import ZeroTerms, starting_sums
from stridewise.kernels.tasks import Splits, part_number, share_of, task_spans

STEP_BYTES = TILE * ROW_BYTES
"""The weights of a panel that one step multiplies."""

_SUMS, _INPUTS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)


@dataclass(frozen=True)
class AmxConv(Kernel):
    """A task takes a box of pixels through some panels of one group.

    The weights are [sample, group, panel, step, word, lane]. Each tile's epilogue runs between the
    steps of the next, so that the vector units work while the matrix unit does.
    """

    layout: Layout
    in_place: bool
    """Whether the input is a matrix already, and is not staged."""
    out_channels: int
    """The output channels of one group."""
    epilogue: Formula
    run: int
    """The most neighbouring pixels that are written together."""
    prefetches: int = 0
    """Requests for the next panel of weights, in each step."""

    def emit(
        self,
        k: Emitter,
        *,
        source: SourceArguments,
        sink: SinkArguments,
        weights: Tensor,
        zero_terms: ZeroTerms,
        pads: tuple[Int, ...],
        splits: Splits,
    ) -> None:
        output, cuts = Sink(k, self.epilogue, sink), splits[1:4]
        (sample, _, _), (group, _, _), (_, first, stop) = (
            share_of(k, splits[n]) for n in (0, 4, 5)
        )
        box = Box(k, task_spans(k, output.output.shape[2:], cuts), self.layout.axes[2].halo)
        task = _Task(k, self, source, output, weights, zero_terms, pads, box, sample, group)
        output.begin(sample, part_number(k, cuts), task.channel(first), task.channel(stop))
        task.run(Span(first, stop))


@dataclass
class _Task:
    k: Emitter
    kernel: AmxConv
    source: SourceArguments
    sink: Sink
    weights: Tensor
    zero_terms: ZeroTerms
    pads: tuple[Int, ...]
    box: Box
    sample: Int
    group: Int

    def __post_init__(self) -> None:
        k, layout = self.k, self.kernel.layout
        self.layout, self.input = layout, self.source[0][0]
        self.sums = k.stack((TILE + self.kernel.run) * TILE, layout.multiply.sum_dtype)
        self.staged = None
        if not self.kernel.in_place:
            self.staged = StagedInput(k, layout, self.box.spans)
            pieces, pads_ends = readers(k, layout.pieces, self.source), self.zero_terms is not None
            self.staged.fill(pieces, self.sample, self.group, self.pads, pads_ends=pads_ends)

    def channel(self, panel: Int) -> Int:
        outputs = self.kernel.out_channels
        return self.group * outputs + minimum(panel * TILE, outputs)

    def run(self, panels: Span) -> None:
        k = self.k
        with amx.matrices(k) as self.matrices, k.range(panels.start, panels.stop) as panel:
            ahead = self._weights_ahead(panel, panels)
            for channels in k.piece(panel * TILE, self.kernel.out_channels, TILE):
                self._run_panel(panel, lane_counts(channels, k.lanes), ahead)

    def _weights_ahead(self, panel: Int, panels: Span) -> list[WeightPrefetcher]:
        """A prefetcher for the panel after this one: here, or else in the next task."""
        if not (prefetches := self.kernel.prefetches):
            return []
        _, groups, count = self.weights.shape
        more_follow = (panel + 1 < count) | (self.group + 1 < groups)
        start = self._weights(choose(more_follow, panel + 1, panels.start))
        # A step here is one of the prefetcher's rounds.
        width = STEP_BYTES // (4 * UNROLL)
        return [WeightPrefetcher(self.k, start, width, self.box.tiles, prefetches)]

    def _weights(self, panel: Int) -> Pointer:
        return self.weights.at(self.sample, self.group, panel).cast("uint8")

    def _run_panel(self, panel: Int, counts: list[int], ahead: list[WeightPrefetcher]) -> None:
        """A round multiplies one tile and writes the one before it, so there is one to spare."""
        k, box, weights = self.k, self.box, self._weights(panel)
        starts, columns = self._starts(panel, len(counts)), range(ceil_div(sum(counts), SIDE))
        with (
            self.sink.channels(self.channel(panel), counts) as writer,
            k.range(box.tiles + 1) as tile,
        ):
            self._start_sums(starts, columns)
            plane, row = box.locate(tile)
            first, stop = self._live_steps(plane)
            steps = choose(tile < box.tiles, stop - first, 0)
            with box.runs(maximum(tile - 1, 0), self.kernel.run) as run:
                share = (first + ceil_div(steps * n, TILE) for n in (run.first_row, run.stop_row))
                with k.range(*share) as step:
                    self._step(self._inputs(plane, row, step), weights + step * STEP_BYTES, columns)
                    for prefetcher, number in itertools.product(ahead, range(UNROLL)):
                        prefetcher.step(step, number)
                with k.when((tile > 0) & (run.pixels > 0)):
                    self._write(writer, run, len(counts))
            with k.when(tile < box.tiles):
                self._store_sums(columns)

    def _live_steps(self, plane: Int) -> tuple[Int, Int]:
        """The steps whose planes are not all padding. With a zero point, those count too."""
        if self.zero_terms is not None or self.staged is None:
            return 0, self.layout.steps
        deep = self.layout.axes[0]
        z = deep.input_of(self.box.spans[0].start + plane, 0, self.pads[0])
        live = steps_within(z, deep.dilation, deep.taps, self.input.shape[2])
        per_tap = self.layout.steps // deep.taps
        return live.start * per_tap, live.stop * per_tap

    def _inputs(self, plane: Int, row: Int, step: Int) -> tuple[Pointer, Int]:
        """Where the inputs of a tile's first row are for this step, and the bytes to the next's."""
        if self.staged:
            return self.staged.at(plane, row, step), self.layout.cell_bytes
        x, pixel = self.input, self.box.spans[2].start + row
        first = x.at(self.sample, self.group * self.layout.channels, 0, 0, pixel).cast("uint8")
        return first + step * ROW_BYTES, x.strides[4] * ITEM_BYTES[x.dtype]

    def _starts(self, panel: Int, vectors: int) -> Pointer | None:
        """The row that all of a panel's sums start from, unless that is zero."""
        if self.zero_terms is None:
            return None
        k, row = self.k, self.k.stack(TILE, "int32")
        first_output = (self.sample, self.group, panel * TILE)
        for number, start in enumerate(starting_sums(k, self.zero_terms, first_output, vectors)):
            (row + number * k.lanes).store(start)
        return row

    def _start_sums(self, starts: Pointer | None, columns: range) -> None:
        for registers, column in itertools.product(_SUMS, columns):
            if starts is None:
                self.matrices.clear(registers[column])
            else:
                self.matrices.load(registers[column], starts + column * SIDE, 0)

    def _step(self, inputs: tuple[Pointer, Int], weights: Pointer, columns: range) -> None:
        """Multiply one matrix's worth of channels. Each load comes just before its first use."""
        matrices, multiply, (first, pitch) = self.matrices, self.layout.multiply, inputs
        for row, (left, sums) in enumerate(zip(_INPUTS, _SUMS, strict=True)):
            matrices.load(left, first + row * SIDE * pitch, pitch)
            for column in columns:
                right = _WEIGHTS[column]
                if row == 0:
                    matrices.load(right, weights + column * ROW_BYTES, 4 * TILE)
                matrices.multiply(sums[column], left, right, multiply.emit, multiply.sum_dtype)

    def _store_sums(self, columns: range) -> None:
        for row, registers in enumerate(_SUMS):
            for column in columns:
                corner = self.sums + (row * TILE + column) * SIDE
                self.matrices.store(registers[column], corner, 4 * TILE)

    def _write(self, writer: Writer, run: Run, vectors: int) -> None:
        first, lanes = self.sums + run.first_row * TILE, self.k.lanes
        rows = [
            [(first + (row * TILE + n * lanes)).load().convert("float32") for n in range(vectors)]
            for row in range(self.kernel.run)
        ]
        z, y, x = run.place
        writer.put_run((self.sample, z, y, x), rows, run.pixels)
