"""Some instructions cannot take a tile's rows as they come, and have them scaled or split first."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stridewise.codegen import Emitter, Int, Pointer
from stridewise.kernels.conv.operand_loaders import Block, InPlaceLoader
from stridewise.kernels.conv.register_tile import RegisterTile, TileShape
from stridewise.kernels.conv.split_codes import SplitRows, SplitTile
from stridewise.kernels.scaled.rows import ScaledRows
from stridewise.kernels.scaled.tile import ScaledTile


def new_tile(k: Emitter, shape: TileShape, counts: Sequence[int]) -> RegisterTile:
    """The kind of register tile that the shape's instruction needs."""
    if shape.multiply.is_split:
        return SplitTile(k, shape, counts)
    return (ScaledTile if shape.multiply.is_scaled else RegisterTile)(k, shape, counts)


def rewritten_words(tile: TileShape, block: Block) -> int:
    """The scratch that a block's rewritten rows take."""
    if not tile.multiply.rewrites_rows:
        return 0
    return block.pixels // tile.rows * block.taps * _layout(tile, block).words


def _layout(tile: TileShape, block: Block) -> ScaledRows | SplitRows:
    return (SplitRows if tile.multiply.is_split else ScaledRows)(tile, block.channels)


class RewritingLoader(InPlaceLoader):
    """Rewrites each tap of each pixel that another loader gives. A block has all channels."""

    def __init__(
        self, plain: InPlaceLoader, tile: TileShape, room: Pointer, *operands: Pointer
    ) -> None:
        """The `operands` are any that the layout needs to write its rows."""
        super().__init__(plain.k, tile, plain.block, plain.readers, plain.group)
        self._plain, self._room, self._operands = plain, room, operands
        self._layout = _layout(tile, plain.block)

    @property
    def row_pitch(self) -> Int:
        return self._layout.pitch

    def start(self, sample: Int, first_pixel: Int, pixels: Int) -> None:
        self._plain.start(sample, first_pixel, pixels)

    def fill(self, first_tap: Int, taps: Int, first_channel: Int) -> None:
        k, plain = self.k, self._plain
        plain.fill(first_tap, taps, first_channel)
        with (
            k.range(0, plain.pixels, self.tile.rows) as row,
            k.range(taps) as tap,
            plain.rows(row, tap) as sources,
        ):
            self._layout.write(k, sources, self._rewritten(row, tap), *self._operands)

    @contextmanager
    def rows(self, first_row: Int, tap: Int) -> Iterator[list[Pointer]]:
        with self._plain.rows(first_row, tap):
            yield self._evenly_from(self._rewritten(first_row, tap))

    def _rewritten(self, first_row: Int, tap: Int) -> Pointer:
        return self._layout.at(self._room, first_row // self.tile.rows * self.block.taps + tap)
