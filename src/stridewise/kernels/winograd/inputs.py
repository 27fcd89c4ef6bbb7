"""Winograd's first step: transform the tiles of the input into their slots."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import round_up
from stridewise.codegen import CACHE_LINE, Bool, Emitter, Int, Pointer, Tensor, Vector
from stridewise.codegen.scalars import choose, dot, minimum
from stridewise.kernels.common.loops import Span
from stridewise.kernels.common.pitches import LINE_WORDS, row_pitch
from stridewise.kernels.common.source import InputPiece, SourceArguments, readers
from stridewise.kernels.conv.multiply import FLOAT32, Multiply
from stridewise.kernels.conv.register_tile import lane_counts
from stridewise.kernels.winograd import integers
from stridewise.kernels.winograd.faces import Ahead, FaceReader, Load
from stridewise.kernels.winograd.tiling import Slots, Tiling
from stridewise.kernels.winograd.transforms import apply_matrix, matrices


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
    """Whether it begins a cache line's worth of channels. Only such a vector prefetches."""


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
        return row_pitch(self.multiply.words(sum(earlier) + round_up(last, LINE_WORDS)))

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
        group = LINE_WORDS * self.multiply.products  # A slot's cache lines are written whole.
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
                per_line = CACHE_LINE // ITEM_BYTES[tensor.dtype]
                span = max(group, per_line)
                faces = FaceReader(k, self.tiling.schemes, self.tiling.dilations, tensor, corner)
                with k.range(0, channels, group) as start, k.range(length) as tile:
                    slots = target.moved(0, first - tiles.start + tile)
                    with k.range(start, minimum(start + group, channels), per_vector) as channel:
                        box = boxes + (channel - start) // per_lane * self.tiling.points
                        place = (sample + later, band * channels + channel)
                        opens_line = per_vector >= per_line or channel % per_line <= 0
                        # After these channels come the run's next, or else the next run's first.
                        ends = start // span * span + span >= channels
                        leap = choose(ends, dot(moves, tensor.strides) - start, span)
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
            later = advance * pitch + choose(number + advance < end, 0, run.leap - end * pitch)
            ahead = Ahead(later, run.opens_line)
            faces.transform(load, run.start, x, ahead, self._face(k, box, number))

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
                    (place.cast("float32") + LINE_WORDS).prefetch(level=2)
                else:
                    (place.cast("float32") + scheme.points * slots.pitch).prefetch(write=True)

    def _put(self, place: Pointer, result: Vector, count: int) -> None:
        if self.tiling.is_exact:
            place.cast(result.dtype).store(result)
        else:
            self.multiply.store_inputs(place, result, count)


def _times(load: Load, factors: Vector) -> Load:
    return lambda pixel: load(pixel) * factors
