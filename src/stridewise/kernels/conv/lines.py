"""Copies the input lines that a run of outputs needs, from any strides, with their padding."""

from collections.abc import Iterator
from typing import NamedTuple

from stridewise.base.rounding import ceil_div
from stridewise.codegen import Emitter, Int, Pointer, Tensor
from stridewise.codegen.scalars import dot, maximum, minimum, unravel, within
from stridewise.kernels.common.formulas import apply_formula
from stridewise.kernels.common.source import Reader
from stridewise.kernels.conv.operand_loaders import WindowArguments

Start = tuple[Int, Int, Int]
"""The depth, height and width of a run's first output."""


class Run(NamedTuple):
    """A run of neighbouring outputs, and the window along the width."""

    pixels: int
    taps: int
    stride: int
    dilation: int

    def line_pitch(self, lanes: int) -> int:
        """Words between copied lines: an odd number of vectors, to spread over the cache's sets."""
        span = (self.pixels - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return (ceil_div(span, lanes) + 1 | 1) * lanes


class Lines:
    """The copied input lines: one for each depth tap, height tap and channel, in that order."""

    def __init__(
        self,
        k: Emitter,
        run: Run,
        readers: list[Reader],
        window: WindowArguments,
        sample: Int,
        group: Int,
    ) -> None:
        self.k, self.run, self.readers, self.window = k, run, readers, window
        self.sample, self.group = sample, group
        self.channels = sum(reader.piece.channels for reader in readers)
        self.pitch = run.line_pitch(k.lanes)

    @property
    def words(self) -> Int:
        return self.window[0][0] * self.window[0][1] * self.channels * self.pitch

    def start_of(self, number: Int, output: Tensor) -> Start:
        """The first pixel of a run. They are numbered through depth, height and width."""
        depth, height, width = output.shape[2:]
        pixels = self.run.pixels
        d, h, run = unravel(number, (depth, height, ceil_div(width, pixels)))
        return d, h, run * pixels

    def copy(self, start: Start, following: Start, target: Pointer) -> None:
        """Copy the lines of one run, and prefetch those of a following one."""
        first = start[2] * self.run.stride - self.window[3][2]
        moves = tuple((b - a) * n for a, b, n in zip(start, following, self.window[1], strict=True))
        aheads = [dot(moves, reader.tensor.strides[2:]) for reader in self.readers]
        for tap, (z, y) in self._live_taps(start):
            for reader, ahead in zip(self.readers, aheads, strict=True):
                with self.k.range(reader.piece.channels) as c:
                    line = target + (tap * self.channels + reader.first_channel + c) * self.pitch
                    place = (self.sample, self.group * reader.piece.channels + c, z, y)
                    self._copy_line(reader, place, first, line, ahead)

    def steps(self, start: Start, x: Int) -> Iterator[tuple[Int, Int]]:
        """A loop over the terms of the run's pixel `x`: the number of each, and where it lies."""
        k, run = self.k, self.run
        for tap, _ in self._live_taps(start):
            lines = (tap * self.channels, (tap + 1) * self.channels)
            # Not unrolled: LLVM would keep the pixels that taps share, and spill sums.
            with k.range(*lines) as n, k.range(run.taps) as t:
                yield n * run.taps + t, n * self.pitch + x * run.stride + t * run.dilation

    def _live_taps(self, start: Start) -> Iterator[tuple[Int, tuple[Int, Int]]]:
        """The depth and height taps that are not padding, and the rows that they read."""
        k, (kernel, strides, dilations, pads) = self.k, self.window
        depth, height = self.readers[0].tensor.shape[2:4]
        with k.range(kernel[0]) as depth_tap:
            z = start[0] * strides[0] + depth_tap * dilations[0] - pads[0]
            with k.when(within(z, depth)), k.range(kernel[1]) as height_tap:
                y = start[1] * strides[1] + height_tap * dilations[1] - pads[1]
                with k.when(within(y, height)):
                    yield depth_tap * kernel[1] + height_tap, (z, y)

    def _copy_line(
        self, reader: Reader, place: tuple[Int, ...], first: Int, line: Pointer, ahead: Int
    ) -> None:
        """Copy the input's pixels from `first` on, with zeros for those that are not there."""
        k, tensor = self.k, reader.tensor
        room = self.pitch - k.lanes
        operands = [each.at(*place[:2]).broadcast() for each in reader.operands]
        pixels, step = tensor.at(*place, first), tensor.strides[4]
        start = minimum(maximum(-first, 0), room)
        stop = maximum(minimum(tensor.shape[4] - first, room), start)
        with k.range(0, start, k.lanes) as x:
            (line + x).store(k.splat(0))
        with k.range(start, stop, k.lanes) as unmoved:
            # The last vector overlaps the one before, since part of a strided one is a gather.
            x = maximum(minimum(unmoved, stop - k.lanes), start)
            for is_whole in k.either(x + k.lanes <= stop):
                count = k.lanes if is_whole else stop - x
                stored = (pixels + x * step).load(count, step)
                (line + x).store(apply_formula(k, reader.piece.prologue, [stored, *operands]))
            (pixels + x * step + ahead).prefetch(level=2)
        with k.range(stop, room, k.lanes) as x:
            (line + x).store(k.splat(0))
