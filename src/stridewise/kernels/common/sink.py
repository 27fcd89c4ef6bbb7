"""The end of a kernel: apply the epilogue, gather statistics, and store in any layout.

Tensors here are indexed [sample, channel, depth, height, width], and vectors run along channels.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.codegen import (
    CACHE_LINE,
    Emitter,
    Int,
    Pointer,
    Tensor,
    Vector,
    computed_as,
    transpose,
)
from stridewise.codegen.scalars import is_constant, minimum
from stridewise.graph.operators.fused import Formula
from stridewise.kernels.common.formulas import apply_formula
from stridewise.kernels.common.moments import Accumulator, PartialSums

Position = tuple[Int, Int, Int, Int]
"""A pixel's sample, depth, height and width."""

SinkArguments = tuple[Tensor, tuple[Tensor, ...], Tensor | None]
"""The output, the epilogue's operands, and the statistics: [sample, part, moment, channel]."""


def element(tensor: Tensor, position: Position, channel: Int) -> Pointer:
    return tensor.at(position[0], 0, *position[1:]) + channel * tensor.strides[1]


class Sink:
    """A kernel's output, with its epilogue and its statistics."""

    def __init__(self, k: Emitter, epilogue: Formula, arguments: SinkArguments) -> None:
        self.k, self.epilogue = k, epilogue
        self.output, self.operands, self._statistics = arguments
        self._record: PartialSums | None = None
        # A line that is streamed in several parts would go to memory once for each.
        is_line = k.lanes * ITEM_BYTES[self.output.dtype] == CACHE_LINE
        self.streams = self.output.is_streamed and is_line

    def begin(self, sample: Int, part: Int, first_channel: Int, stop_channel: Int) -> None:
        """Start a task, which is the only one with these channels of this part of the sample."""
        if self._statistics is not None:
            self._record = PartialSums(self.k, self._statistics, sample, part)
            self._record.clear(first_channel, stop_channel)

    @contextmanager
    def channels(self, first: Int, counts: Sequence[int]) -> Iterator["Writer"]:
        """Write neighbouring vectors of channels, of which `counts` lanes each are real."""
        starts = [first + sum(counts[:column]) for column in range(len(counts))]
        columns = list(zip(starts, counts, strict=True))
        totals = [Accumulator(self._record, *each) for each in columns] if self._record else []
        yield Writer(self, columns, totals)
        for total in totals:
            total.save()

    def prefetch(self, position: Position, channel: Int, level: int = 1) -> None:
        """Ask for the lines that writing one vector here will touch."""
        if is_constant(self.output.strides[1], 1) and not self.streams:
            element(self.output, position, channel).prefetch(level=level, write=level == 1)
        for operand in self.operands:
            if not is_constant(operand.strides[-1], 0):
                element(operand, position, channel).prefetch(level=level)


class Writer:
    def __init__(
        self, sink: Sink, columns: list[tuple[Int, int]], totals: list[Accumulator]
    ) -> None:
        self.k, self.sink, self.columns, self.totals = sink.k, sink, columns, totals
        # LLVM would load these again after each store, which for all it knows changes them.
        self._by_channel = {
            number: [operand.at(0, first).load(n, operand.strides[1]) for first, n in columns]
            for number, operand in enumerate(sink.operands)
            if all(is_constant(n, 0) for n in (operand.strides[0], *operand.strides[2:]))
        }

    def put(self, position: Position, vectors: Sequence[Vector]) -> None:
        """Write one pixel."""
        results = self._finish(position, vectors)
        for total, result in zip(self.totals, results, strict=False):
            total.add(result, may_be_first=True)
        self._store(position, results)

    def put_run(
        self, position: Position, rows: Sequence[Sequence[Vector]], valid: Int, step: Int = 1
    ) -> None:
        """Write the first `valid` (one or more) of some pixels, `step` apart along the width."""
        k, output = self.k, self.sink.output
        is_planar = is_constant(output.strides[-1] * step, 1) and len(rows) > 1
        zero = k.splat(0, computed_as(output.dtype))
        is_kept = is_planar or self.totals
        finished = [[k.variable(zero) for _ in row] for row in rows] if is_kept else []
        with k.section() as leave:
            for number, row in enumerate(rows):
                leave(number > 0 and valid <= number)
                here = (*position[:3], position[3] + number * step)
                results = self._finish(here, row)
                if is_kept:
                    for slot, result in zip(finished[number], results, strict=True):
                        slot.value = result
                if not is_planar:
                    self._store(here, results)
        for column, total in enumerate(self.totals):
            total.add_row([row[column].value for row in finished], valid)
        for first in range(0, len(rows) * is_planar, k.lanes):
            with k.when(first == 0 or valid > first):
                block = [[slot.value for slot in row] for row in finished[first : first + k.lanes]]
                here = (*position[:3], position[3] + first)
                self._store_planes(here, block, minimum(valid - first, len(block)))

    @contextmanager
    def short_run(self, most_pixels: int) -> Iterator[None]:
        """A block that writes a few pixels, whose statistics are added to the task's in one go."""
        with ExitStack() as runs:
            for total in self.totals:
                runs.enter_context(total.short_run(most_pixels))
            yield

    def _finish(self, position: Position, vectors: Sequence[Vector]) -> list[Vector]:
        results = []
        for column, (channel, count) in enumerate(self.columns):
            operands = [
                self._by_channel[number][column]
                if number in self._by_channel
                else element(operand, position, channel).load(count, operand.strides[1])
                for number, operand in enumerate(self.sink.operands)
            ]
            results.append(apply_formula(self.k, self.sink.epilogue, [vectors[column], *operands]))
        return results

    def _store(self, position: Position, vectors: Sequence[Vector]) -> None:
        output = self.sink.output
        for vector, (channel, count) in zip(vectors, self.columns, strict=True):
            if self.sink.streams and is_constant(count, self.k.lanes):
                element(output, position, channel).stream(vector)
            else:
                element(output, position, channel).store(vector, count, output.strides[1])

    def _store_planes(self, position: Position, rows: list[list[Vector]], valid: Int) -> None:
        """Transpose, so that each channel's pixels go to its plane in one store."""
        k, output = self.k, self.sink.output
        run = 1 << (len(rows) - 1).bit_length()
        rows = rows + [rows[-1]] * (run - len(rows))
        by_channel = k.stack(run * k.lanes, computed_as(output.dtype))
        for column, (first, count) in enumerate(self.columns):
            for number, vector in enumerate(transpose([row[column] for row in rows])):
                (by_channel + number * k.lanes).store(vector)
            with k.range(count) as lane:
                pixels = (by_channel + lane * run).load(lanes=run)
                plane = element(output, position, first + lane)
                plane.store(pixels, valid)
                (plane + 4 * k.lanes).prefetch(write=True)  # too many planes for the hardware
