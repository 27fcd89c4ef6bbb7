"""Exact products of bytes on an x86 without VNNI, whatever the weights are.

`pmaddubsw` adds two products in 16 bits. That cannot saturate if the two codes add up to 256 at
most, which after a ReLU nearly all do. Any other pair is split into halves, and the step that holds
it is taken once more, for the second half.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from stridewise.codegen import Emitter, Int, Pointer, Vector
from stridewise.kernels.common.pitches import LINE_WORDS, row_pitch
from stridewise.kernels.conv.multiply import UINT8_THEN_ADD
from stridewise.kernels.conv.prefetch import Prefetcher
from stridewise.kernels.conv.register_tile import RegisterTile, TileShape

LARGEST_PAIR = 256
"""The largest sum of two codes that weights of -128 keep within int16."""


class SplitRows(NamedTuple):
    """The layout of one tile's rows: the first halves, the second halves, and a list.

    The list has a count, and then the steps that were split. Only those have second halves.
    """

    tile: TileShape
    channels: int

    @property
    def pitch(self) -> int:
        """Words from one row to the next."""
        return row_pitch(self.tile.multiply.words(self.channels))

    @property
    def words(self) -> int:
        return (2 * self.tile.rows + 1) * self.pitch + LINE_WORDS

    def at(self, first: Pointer, number: Int) -> Pointer:
        """The first row of one of several such tiles, which lie one after the other."""
        return first + number * self.words

    def second_half(self, row: Pointer) -> Pointer:
        return row + self.tile.rows * self.pitch

    def listing(self, first_row: Pointer) -> Pointer:
        return (first_row + 2 * self.tile.rows * self.pitch).cast("int32")

    def write(self, k: Emitter, sources: Sequence[Pointer], target: Pointer) -> None:
        """Copy rows of codes, and split the pairs that are too large in any of them."""
        listing, listed = self.listing(target), k.variable(k.index(0))
        flags = k.stack(k.lanes, "int32")
        sources = [source.cast("float32") for source in sources]
        for word, count in k.pieces(self.tile.multiply.words(self.channels)):
            rows = [(source + word).load(count).reinterpret("uint16") for source in sources]
            places = [target + (row * self.pitch + word) for row in range(len(rows))]
            for place, pairs in zip(places, rows, strict=True):
                place.store(pairs.reinterpret("float32"))
            totals = (((pairs & 0xFF) + (pairs >> 8)).convert("int16") for pairs in rows)
            is_large = reduce(Vector.at_least, totals) > LARGEST_PAIR
            with k.when(is_large.any()):
                halving = is_large.select(rows[0].like(0x7F7F), 0)
                for place, pairs in zip(places, rows, strict=True):
                    half = (pairs >> 1) & halving
                    place.store((pairs - half).reinterpret("float32"))
                    self.second_half(place).store(half.reinterpret("float32"))
                flags.store(halving.reinterpret("int32").at_most(1))
                for lane in range(count):  # A branch on each lane would be mispredicted.
                    (listing + (listed.value + 1)).write(word + lane)
                    listed.value += (flags + lane).read()
        listing.write(listed.value)


class SplitTile(RegisterTile):
    """Multiplies `SplitRows` by ordinary weights."""

    def __init__(self, k: Emitter, shape: TileShape, counts: Sequence[int]) -> None:
        super().__init__(k, shape._replace(multiply=UINT8_THEN_ADD), counts)

    def multiply_rows(
        self,
        rows: Sequence[Pointer],
        weights: Pointer,
        depth: Int,
        *,
        leftover: Int = 0,
        prefetchers: Sequence[Prefetcher] = (),
        is_hot: bool = False,
    ) -> None:
        assert isinstance(depth, int), "split rows have a fixed depth"
        super().multiply_rows(rows, weights, depth, prefetchers=prefetchers, is_hot=is_hot)
        layout = SplitRows(self.shape, depth * self.shape.multiply.products)
        listing = layout.listing(rows[0])
        with self.k.range(listing.read()) as entry:
            step = (listing + (entry + 1)).read()
            self.step(
                layout.second_half(rows[0]) + step, layout.pitch, weights + step * self.panel_width
            )
