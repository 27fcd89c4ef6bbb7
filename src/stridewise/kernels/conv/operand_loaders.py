"""The ways in which the direct kernel gets a block of its left operand: pixels by depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import round_up
from stridewise.codegen import CACHE_LINE, Bool, Emitter, Int, Pointer, Vector, system
from stridewise.codegen.scalars import choose, dot, maximum, minimum, unravel, within
from stridewise.kernels.common.source import Reader
from stridewise.kernels.conv.register_tile import TileShape
from stridewise.kernels.conv.zero_points import zero_point

WindowArguments = tuple[tuple[Int, ...], ...]
"""Kernel sizes, strides, dilations and leading pads, each for depth, height and width."""
WIDENED_CODES = 16
"""How many codes are copied at once. A block starts at a multiple of this."""


class Loading(Enum):
    IN_PLACE = "in place"
    """The input is already a matrix of the right type."""
    COPIED = "copied"
    """The input is a matrix, but needs its prologue or another type."""
    GATHERED = "gathered"
    """Each tap of each pixel is fetched, or is zero if it lies in the padding."""
    INDIRECT = "indirect"
    """Each tap of each pixel is read where it lies. The input is quantised."""

    @property
    def has_window(self) -> bool:
        return self in (Loading.GATHERED, Loading.INDIRECT)


class Block(NamedTuple):
    """The largest part of the input that is multiplied at once. Several taps have all channels."""

    pixels: int
    taps: int
    channels: int

    def tap_pitch(self, lanes: int) -> int:
        return round_up(self.channels, lanes)

    def row_pitch(self, lanes: int) -> int:
        """Words between staged rows. A spare vector takes the last store and spreads cache sets."""
        return self.taps * self.tap_pitch(lanes) + lanes

    def staged_words(self, lanes: int) -> int:
        return (self.pixels + 1) * self.row_pitch(lanes)

    @property
    def padding_words(self) -> int:
        """The room for one row of integers of up to 16 bits."""
        return round_up(2 * self.channels, CACHE_LINE) // 4

    def indirect_words(self, rows: int) -> int:
        """The room for a row of padding, and for the addresses of tiles of so many rows."""
        addresses = self.pixels // rows * self.taps * address_slots(rows)
        return self.padding_words + round_up(2 * addresses, CACHE_LINE // 4)


def _next_position(position: tuple[Int, ...], sizes: tuple[Int, ...]) -> tuple[Int, ...]:
    """One step through a grid whose last axis runs fastest."""
    if len(position) == 1:
        return (position[0] + 1,)
    wraps = position[-1] + 1 >= sizes[-1]
    carried = _next_position(position[:-1], sizes[:-1])
    outer = (choose(wraps, new, old) for new, old in zip(carried, position, strict=False))
    return (*outer, choose(wraps, 0, position[-1] + 1))


class _Cursor:
    """Walks through a grid from the pixel of some number."""

    def __init__(self, k: Emitter, pixel: Int, sizes: tuple[Int, ...]) -> None:
        self.k, self.sizes = k, sizes
        self.places = [k.variable(k.index(each)) for each in unravel(pixel, sizes)]

    def take(self) -> tuple[Int, ...]:
        position = tuple(each.value for each in self.places)
        for variable, place in zip(self.places, _next_position(position, self.sizes), strict=True):
            variable.value = self.k.index(place)
        return position


class InPlaceLoader:
    def __init__(
        self, k: Emitter, tile: TileShape, block: Block, readers: list[Reader], group: Int
    ) -> None:
        self.k, self.tile, self.block, self.readers, self.group = k, tile, block, readers, group
        self.per_word = tile.multiply.products
        self._rows = k.scratch

    @property
    def row_pitch(self) -> Int:
        """In words."""
        return self.readers[0].tensor.strides[4] // self.per_word

    def start(self, sample: Int, first_pixel: Int, pixels: Int) -> None:
        """Move to a block of pixels. They are numbered from the start of `sample`."""
        self.sample, self.first_pixel, self.pixels = sample, first_pixel, pixels

    def fill(self, first_tap: Int, taps: Int, first_channel: Int) -> None:
        (reader,) = self.readers
        channel = self.group * reader.piece.channels + first_channel
        self._rows = reader.tensor.at(self.sample, channel, 0, 0, self.first_pixel)

    @contextmanager
    def rows(self, first_row: Int, tap: Int) -> Iterator[list[Pointer]]:
        """A tile's rows for one of the block's taps. The body is skipped if they are all zero."""
        yield self._evenly_from(self._rows.cast("float32") + first_row * self.row_pitch)

    def _evenly_from(self, first: Pointer) -> list[Pointer]:
        return [first.cast("float32") + row * self.row_pitch for row in range(self.tile.rows)]


class CopiedLoader(InPlaceLoader):
    def start(self, sample: Int, first_pixel: Int, pixels: Int) -> None:
        super().start(sample, first_pixel, pixels)
        widens = self.tile.multiply.input_dtype == "int16"
        self._zero = zero_point(self.readers[0], "int16", WIDENED_CODES) if widens else None

    @property
    def row_pitch(self) -> Int:
        return self.block.row_pitch(self.k.lanes) // self.per_word

    def fill(self, first_tap: Int, taps: Int, first_channel: Int) -> None:
        with self.k.range(self.pixels) as row:
            places = [
                r.tensor.at(self.sample, 0, 0, 0, self.first_pixel + row) for r in self.readers
            ]
            self._copy(self.sample, places, self._staged(row, 0), first_channel)

    @contextmanager
    def rows(self, first_row: Int, tap: Int) -> Iterator[list[Pointer]]:
        yield self._evenly_from(self._staged(first_row, tap))

    def _staged(self, row: Int, tap: Int) -> Pointer:
        lanes, block = self.k.lanes, self.block
        offset = lanes + row * block.row_pitch(lanes) + tap * block.tap_pitch(lanes)
        return self.k.scratch.cast(self.tile.multiply.input_dtype) + offset

    def _copy(
        self, sample: Int, pixels: list[Pointer], target: Pointer, first_channel: Int
    ) -> None:
        if self._zero is not None:
            self._widen(pixels[0], self._zero, target, first_channel)
            return
        for reader, pixel in zip(self.readers, pixels, strict=True):
            for channel, count in self._vectors_in_block(reader, first_channel, self.k.lanes):
                load = reader.loader(sample, self.group * reader.piece.channels + channel, count)
                place = target + (reader.first_channel + channel - first_channel)
                self.tile.multiply.store_inputs(place, load(pixel), count)
                self._prefetch(reader, pixel + self.group * reader.piece.channels + channel)

    def _widen(self, pixel: Pointer, zero: Vector, target: Pointer, first_channel: Int) -> None:
        """Copy codes less their zero point. That is their prologue, done without floats."""
        (reader,) = self.readers
        codes = pixel + self.group * reader.piece.channels
        for channel, count in self._vectors_in_block(reader, first_channel, zero.lanes):
            values = (codes + channel).load(count, lanes=zero.lanes).convert(zero.dtype)
            (target + (channel - first_channel)).store(values - zero, count)
        self._prefetch(reader, codes + first_channel)

    def _prefetch(self, reader: Reader, place: Pointer) -> None:
        """Prefetch this place of the next block. For a lone piece, the tiles' loops do that."""
        if len(self.readers) > 1:
            (place + self.block.pixels * reader.tensor.strides[4]).prefetch(level=2)

    def _vectors_in_block(
        self, reader: Reader, first_channel: Int, lanes: int
    ) -> Iterator[tuple[Int, int]]:
        """The vectors of a piece that have a channel in the block."""
        k, total = self.k, reader.piece.channels
        if isinstance(first_channel, int) and isinstance(total, int):
            yield from k.pieces(total, lanes)
            return
        start, whole = first_channel - reader.first_channel, total - total % lanes
        stop = start + self.block.channels
        with k.range(maximum(start, 0) // lanes * lanes, minimum(stop, whole), lanes) as at:
            yield at, lanes
        if (whole < total) is not False:
            with k.when((whole < total) & (start < total) & (stop > whole)):
                yield whole, total - whole


class GatheredLoader(CopiedLoader):
    def over(self, grid: tuple[Int, ...], window: WindowArguments) -> "GatheredLoader":
        """Set the window, and the `grid` of the output's depth, height and width."""
        self.grid, self.window = grid, window
        self._live = self.k.stack(self.block.pixels // self.tile.rows * self.block.taps, "uint8")
        self._taps = self.k.stack(3 * self.block.taps, "int64")
        return self

    def fill(self, first_tap: Int, taps: Int, first_channel: Int) -> None:
        k, strides = self.k, self.window[1]
        self._list_taps(first_tap, taps)
        with k.range(taps) as tap, k.range(0, self.pixels, self.tile.rows) as row:
            self._flag(row, tap).write(0)
        sizes = (1, *self.grid)
        cursors = [_Cursor(k, self.first_pixel + n, sizes) for n in (0, self.block.pixels)]
        with k.range(self.pixels) as row:
            (sample, *here), (_, *later) = (cursor.take() for cursor in cursors)
            corner = [place * stride for place, stride in zip(here, strides, strict=True)]
            self._ahead = tuple(n * s - c for n, s, c in zip(later, strides, corner, strict=True))
            with k.range(taps) as tap:
                places = tuple(a + b for a, b in zip(corner, self._offsets(tap), strict=True))
                self._fetch(self.sample + sample, places, row, tap, first_channel)

    @contextmanager
    def rows(self, first_row: Int, tap: Int) -> Iterator[list[Pointer]]:
        with self.k.when(self._flag(first_row, tap).read() > 0):
            yield self._evenly_from(self._staged(first_row, tap))

    def _list_taps(self, first_tap: Int, taps: Int) -> None:
        kernel, _, dilations, pads = self.window
        with self.k.range(taps) as tap:
            for axis, place in enumerate(unravel(first_tap + tap, kernel)):
                (self._taps + tap * 3 + axis).write(place * dilations[axis] - pads[axis])

    def _offsets(self, tap: Int) -> tuple[Int, ...]:
        """Along each axis, the distance of a tap's input from its output times the stride."""
        return tuple((self._taps + tap * 3 + axis).read() for axis in range(3))

    def _fetch(
        self, sample: Int, places: tuple[Int, ...], row: Int, tap: Int, first_channel: Int
    ) -> None:
        k, target = self.k, self._staged(row, tap)
        inside: Bool = True
        for place, size in zip(places, self.readers[0].tensor.shape[2:], strict=True):
            inside = inside & within(place, size)
        for is_inside in k.either(inside):
            if is_inside:
                tensors = [reader.tensor for reader in self.readers]
                pixels = [each.at(sample) + dot(places, each.strides[2:]) for each in tensors]
                self._copy(sample, pixels, target, first_channel)
                self._flag(row, tap).write(1)
            else:
                with k.range(0, self.block.channels, k.lanes) as channel:
                    self.tile.multiply.store_inputs(target + channel, k.splat(0), k.lanes)

    def _prefetch(self, reader: Reader, place: Pointer) -> None:
        """Prefetch the same tap of the same row of the next block."""
        (place + dot(self._ahead, reader.tensor.strides[2:])).prefetch(level=2)

    def _flag(self, row: Int, tap: Int) -> Pointer:
        return self._live + row // self.tile.rows * self.block.taps + tap


class IndirectLoader(GatheredLoader):
    """Copies nothing, and lists for each tap where each row of a tile lies.

    Padding is one row of the zero point. That and the addresses are in scratch.
    """

    def over(self, grid: tuple[Int, ...], window: WindowArguments) -> "IndirectLoader":
        super().over(grid, window)
        k, zero = self.k, zero_point(self.readers[0], self.tile.multiply.input_dtype)
        self._slots = address_slots(self.tile.rows)
        self._padding = k.scratch.cast(zero.dtype)
        self._steps = tuple(n * ITEM_BYTES[zero.dtype] for n in self.readers[0].tensor.strides)
        with k.range(0, self.block.channels, k.lanes) as channel:
            (self._padding + channel).store(zero)
        self._needs_padding = (~zero.equals(0)).any()
        return self

    def fill(self, first_tap: Int, taps: Int, first_channel: Int) -> None:
        k, (reader,), strides = self.k, self.readers, self.window[1]
        tensor, sizes = reader.tensor, (1, *self.grid)
        self._list_taps(first_tap, taps)
        first = tensor.at(self.sample, self.group * reader.piece.channels + first_channel)
        cursor = [k.variable(each) for each in self._first_tile(sizes)]
        step = unravel(self.tile.rows, sizes)
        with k.range(0, self.pixels, self.tile.rows) as row:
            sample, *outputs = position = [each.value for each in cursor]
            corner = [place * self._all(n) for place, n in zip(outputs, strides, strict=True)]
            origin = self._all(system.address_of(first)) + sample * self._all(self._steps[0])
            for place, stride in zip(corner, self._steps[2:], strict=True):
                origin += place * self._all(stride)
            exists = k.first_lanes(minimum(self.pixels - row, self.tile.rows), self._slots)
            with k.range(taps) as tap:
                self._list_rows(row, tap, corner, origin, exists)
            for variable, place in zip(cursor, self._moved(position, step, sizes), strict=True):
                variable.value = place

    @contextmanager
    def rows(self, first_row: Int, tap: Int) -> Iterator[list[Pointer]]:
        with self.k.when(self._flag(first_row, tap).read() > 0):
            table = self._addresses(first_row, tap)
            yield [system.pointer_to((table + row).read()) for row in range(self.tile.rows)]

    def _list_rows(
        self, row: Int, tap: Int, corner: list[Vector], origin: Vector, inside: Vector
    ) -> None:
        """Write one tap's addresses for a tile, and whether it adds anything to the sums."""
        tensor, offsets = self.readers[0].tensor, self._offsets(tap)
        for place, offset, size in zip(corner, offsets, tensor.shape[2:], strict=True):
            inside &= place + self._all(offset) < self._all(size)
        pixels = origin + self._all(dot(offsets, self._steps[2:]))
        padding = self._all(system.address_of(self._padding))
        self._addresses(row, tap).store(inside.select(pixels, padding))
        self._flag(row, tap).write(choose(inside.any() | self._needs_padding, 1, 0))

    def _all(self, number: Int) -> Vector:
        """A number for each row. It is unsigned, so that one comparison checks both bounds."""
        return self.k.splat(number, "uint64", self._slots)

    def _first_tile(self, sizes: tuple[Int, ...]) -> list[Vector]:
        """The sample, depth, height and width of the block's first rows."""
        numbers, start = self.k.vector(range(self._slots), "uint64"), self.first_pixel
        position = [self._all(each) for each in unravel(start, sizes)]
        for bit in range(self._slots.bit_length() - 1):
            moved = self._moved(position, unravel(1 << bit, sizes), sizes)
            is_moved = (numbers & (1 << bit)) > 0
            position = [is_moved.select(new, old) for new, old in zip(moved, position, strict=True)]
        return position

    def _moved(
        self, position: list[Vector], step: tuple[Int, ...], sizes: tuple[Int, ...]
    ) -> list[Vector]:
        """The sum of two places in a grid whose last axis runs fastest."""
        moved = [place + self._all(more) for place, more in zip(position, step, strict=True)]
        for axis in range(len(sizes) - 1, 0, -1):
            wraps = moved[axis] >= self._all(sizes[axis])
            moved[axis] = wraps.select(moved[axis] - self._all(sizes[axis]), moved[axis])
            moved[axis - 1] = wraps.select(moved[axis - 1] + 1, moved[axis - 1])
        return moved

    def _addresses(self, row: Int, tap: Int) -> Pointer:
        table = (self.k.scratch + self.block.padding_words).cast("uint64")
        return table + (row // self.tile.rows * self.block.taps + tap) * self._slots


def address_slots(rows: int) -> int:
    """The room for a tile's addresses, which are worked out as one vector."""
    return 1 << (rows - 1).bit_length()
