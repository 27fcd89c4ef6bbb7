"""Copies the input of a box of outputs, so that each tap reads it as one evenly spaced matrix.

The copy is padded, and split into the phases of its strides. A *cell* is what lies at one output's
place, and each tap is a constant distance from that. Lines follow one another in a plane, so the
matrix's rows run on through the halo at the end of each. The sums of those rows are dropped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import ceil_div, round_up
from stridewise.codegen import (
    Emitter,
    Int,
    Pointer,
    choose,
    dot,
    is_constant,
    unravel,
    within,
)
from stridewise.codegen.amx import ROW_BYTES
from stridewise.kernels.amx.box import TILE
from stridewise.kernels.common.loops import Span, nest, steps_within, vectors
from stridewise.kernels.common.source import InputPiece, Reader
from stridewise.kernels.conv.multiply import Multiply
from stridewise.kernels.conv.zero_points import zero_point

CROWDED_BYTES = 512
"""Rows that are a multiple of this apart would share a few cache sets."""


class Axis(NamedTuple):
    """The window along one axis."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1

    @property
    def phases(self) -> int:
        """After so many taps, a tap reads what an earlier one does for a later output."""
        return min(self.taps, self.stride // math.gcd(self.stride, self.dilation))

    @property
    def halo(self) -> int:
        """The cells that the last output reads beyond its own."""
        return cast(int, self.place(self.taps - 1)[0])

    def place(self, tap: Int) -> tuple[Int, Int]:
        """The cell and the phase that a tap reads, for the first output."""
        spacing = self.dilation // math.gcd(self.stride, self.dilation)
        return tap // self.phases * spacing, tap % self.phases

    def input_of(self, cell: Int, phase: Int, pad: Int) -> Int:
        return cell * self.stride + phase * self.dilation - pad


@dataclass(frozen=True)
class Layout:
    """The form of the copy: [plane, its phase, a line's phase, line, cell, its phase, channel]."""

    pieces: tuple[InputPiece, ...]
    axes: tuple[Axis, ...]
    multiply: Multiply
    joins_taps: bool = False
    """Whether codes lie side by side, so that the taps along the width count as one long tap."""

    @property
    def channels(self) -> int:
        return sum(piece.channels for piece in self.pieces)

    @property
    def taps(self) -> tuple[int, int, int]:
        deep, down, across = (axis.taps for axis in self.axes)
        return deep, down, 1 if self.joins_taps else across

    @property
    def tap_steps(self) -> int:
        """The matrices that one tap's channels fill."""
        channels = self.channels * (self.axes[2].taps if self.joins_taps else 1)
        return ceil_div(channels * ITEM_BYTES[self.multiply.input_dtype], ROW_BYTES)

    @property
    def steps(self) -> int:
        return math.prod(self.taps) * self.tap_steps

    @property
    def pixel_bytes(self) -> int:
        if self.joins_taps:
            return self.channels
        size = self.tap_steps * ROW_BYTES
        return size + ROW_BYTES * (size * self.axes[2].phases % CROWDED_BYTES == 0)

    @property
    def cell_bytes(self) -> int:
        return self.axes[2].phases * self.pixel_bytes

    @property
    def table_bytes(self) -> int:
        """The room, before the copy, for the distance from a cell to each step's inputs."""
        return round_up(8 * self.steps, ROW_BYTES)

    def pitches(self, height: Int, width: Int) -> tuple[Int, Int, Int, Int]:
        """For a box's copy, the bytes of a plane, of its phase, of a line's phase and of a line."""
        deep, down, across = self.axes
        line = (width + across.halo) * self.cell_bytes
        lines = round_up((height + down.halo) * line, ROW_BYTES)
        return lines * down.phases * deep.phases, lines * down.phases, lines, line

    def size(self, depth: int, height: int, width: int) -> int:
        """The bytes of a box's copy, and of the rows of its last tile that hang over."""
        plane = cast(int, self.pitches(height, width)[0])
        overhang = TILE * self.cell_bytes + ROW_BYTES
        return self.table_bytes + (depth + self.axes[0].halo) * plane + overhang


class StagedInput:
    """One task's copy, in its scratch.

    What follows a pixel's channels meets weights of 0. So any code will do there, but no NaN.
    """

    def __init__(self, k: Emitter, layout: Layout, box: Sequence[Span]) -> None:
        self.k, self.layout, self.box = k, layout, box
        sizes = [span.stop - span.start for span in box]
        self.cells = [size + axis.halo for size, axis in zip(sizes, layout.axes, strict=True)]
        self.pitches, self._offsets = layout.pitches(*sizes[1:]), k.scratch.cast("int64")
        self.first = k.scratch.cast("uint8") + layout.table_bytes
        self._list_steps()

    def at(self, plane: Int, row: Int, step: Int) -> Pointer:
        """The inputs that a step multiplies for one row of a plane."""
        cell = self.first + plane * self.pitches[0] + row * self.layout.cell_bytes
        return cell + (self._offsets + step).read()

    def fill(
        self,
        readers: list[Reader],
        sample: Int,
        group: Int,
        pads: Sequence[Int],
        *,
        pads_ends: bool,
    ) -> None:
        """Copy the input. Planes of nothing but padding are left out, unless it `pads_ends`."""
        k, (deep, down, _), shape = self.k, self.layout.axes, readers[0].tensor.shape
        copier = _Copier(k, self.layout, readers, sample, group)
        with nest(k, [Span(0, self.cells[0]), Span(0, deep.phases)]) as (plane, plane_phase):
            z = deep.input_of(self.box[0].start + plane, plane_phase, pads[0])
            with (
                k.when(pads_ends or within(z, shape[2])),
                nest(k, [Span(0, self.cells[1]), Span(0, down.phases)]) as (line, line_phase),
            ):
                y = down.input_of(self.box[1].start + line, line_phase, pads[1])
                target = self.first + dot((plane, plane_phase, line_phase, line), self.pitches)
                width = choose(within(z, shape[2]) & within(y, shape[3]), shape[4], 0)
                self._fill_line(copier, target, (z, y), width, pads[2])

    def _list_steps(self) -> None:
        k, layout, (plane, plane_phase, line_phase, line) = self.k, self.layout, self.pitches
        pitches = (plane, plane_phase, line, line_phase, layout.cell_bytes, layout.pixel_bytes)
        with k.range(math.prod(layout.taps)) as tap, k.range(layout.tap_steps) as step:
            numbers = zip(layout.axes, unravel(tap, layout.taps), strict=True)
            offset = dot(tuple(n for axis, each in numbers for n in axis.place(each)), pitches)
            (self._offsets + tap * layout.tap_steps + step).write(offset + step * ROW_BYTES)

    def _fill_line(
        self, copier: "_Copier", line: Pointer, place: tuple[Int, Int], width: Int, pad: Int
    ) -> None:
        """Write a line's cells. A `width` of 0 makes them all padding."""
        k, layout, axis = self.k, self.layout, self.layout.axes[2]
        phases, step, pitch, count = axis.phases, axis.stride, layout.cell_bytes, self.cells[2]
        if axis.dilation == 1 and phases == step:  # The phases are in the input's own order.
            phases, step, pitch, count = 1, 1, layout.pixel_bytes, count * phases
        with k.range(phases) as phase:
            first = axis.input_of(self.box[2].start, phase, pad)
            start, stop, _ = steps_within(first, step, count, width)
            target = line + phase * layout.pixel_bytes
            for padding in ((0, start), (stop, count)):
                with k.range(*padding) as number:
                    copier.pad(target + number * pitch)
            if step == 1 and copier.copies_lines:
                copier.copy_line((*place, first + start), target + start * pitch, stop - start)
                return
            with k.range(start, stop) as number:
                copier.copy((*place, first + number * step), target + number * pitch)


class _Copier:
    """Writes pixels in the multiply's type."""

    def __init__(
        self, k: Emitter, layout: Layout, readers: list[Reader], sample: Int, group: Int
    ) -> None:
        self.k, self.layout, self.readers = k, layout, readers
        self.sample, self.group, self.dtype = sample, group, layout.multiply.input_dtype
        self._zero = k.splat(0, "uint8", 4 * k.lanes)
        if layout.multiply.takes_codes:
            self._zero = zero_point(readers[0], "uint8", 4 * k.lanes)

    @property
    def copies_lines(self) -> bool:
        """Whether the input's pixels are just like the copy's, and as far apart."""
        (reader, *others), size = self.readers, self.layout.channels * ITEM_BYTES[self.dtype]
        is_dense = is_constant(reader.tensor.strides[4], self.layout.channels)
        return (
            not others and self._is_ready(reader) and is_dense and size == self.layout.pixel_bytes
        )

    def pad(self, target: Pointer) -> None:
        for at, count in self.k.pieces(self.layout.pixel_bytes, self._zero.lanes):
            (target + at).store(self._zero, count)

    def copy_line(self, place: tuple[Int, ...], target: Pointer, pixels: Int) -> None:
        source = self._pixel(self.readers[0], place)
        self._copy_bytes(source, target, pixels * self.layout.pixel_bytes)

    def copy(self, place: tuple[Int, ...], target: Pointer) -> None:
        k, target, item = self.k, target.cast(self.dtype), ITEM_BYTES[self.dtype]
        for reader in self.readers:
            channels, start = reader.piece.channels, target + reader.first_channel
            if self._is_ready(reader):
                self._copy_bytes(self._pixel(reader, place), start, channels * item)
                continue
            for at, count in k.pieces(channels):
                load = reader.channel_loader(self.sample, self.group * channels + at, count)
                (start + at).store(load(self._pixel(reader, place) + at), count)
        if not self.layout.multiply.takes_codes:
            for at, count in k.pieces(-self.layout.channels % (ROW_BYTES // item)):
                (target + self.layout.channels + at).store(k.splat(0), count)

    def _is_ready(self, reader: Reader) -> bool:
        """Whether a piece is multiplied as it is stored."""
        is_plain = self.layout.multiply.takes_codes or not reader.piece.prologue.steps
        return is_plain and reader.tensor.dtype == self.dtype

    def _pixel(self, reader: Reader, place: tuple[Int, ...]) -> Pointer:
        return reader.tensor.at(self.sample, self.group * reader.piece.channels, *place)

    def _copy_bytes(self, source: Pointer, target: Pointer, size: Int) -> None:
        for at, count in vectors(self.k, Span(0, size), self._zero.lanes):
            values = (source.cast("uint8") + at).load(count, lanes=self._zero.lanes)
            (target.cast("uint8") + at).store(values, count)
