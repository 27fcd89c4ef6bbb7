"""Scales the rows of a product's left operand to 16 bits, a register tile's rows at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.codegen import Emitter, Int, Pointer, Vector
from stridewise.kernels.common.pitches import LINE_WORDS, row_pitch
from stridewise.kernels.conv.register_tile import TileShape

STEPS, SCALES = -LINE_WORDS, -2 * LINE_WORDS
"""Where a tile's steps lie before its rows, and their inverses. An operand of 1 is one step."""
LOWEST_PEAK = 1e-33
"""Smaller rows are scaled as if they reached this, so that no step is a denormal."""


class ScaledRows(NamedTuple):
    """The layout of one tile's scaled rows: their steps, and then a row of words for each.

    A word pairs a channel of the first half with one of the last, which takes no shuffle. The
    middle one of an odd number is in both halves, and has a weight only in the first.
    """

    tile: TileShape
    channels: int

    @property
    def pitch(self) -> int:
        """Words from one row to the next. Long rows are kept off a power of two."""
        return row_pitch(self.tile.multiply.words(self.channels))

    @property
    def words(self) -> int:
        return self.tile.rows * self.pitch - SCALES

    def at(self, first: Pointer, number: Int) -> Pointer:
        """The first row of one of several such tiles, which lie one after the other."""
        return first + (number * self.words - SCALES)

    def write(
        self, k: Emitter, sources: Sequence[Pointer], target: Pointer, *balance: Pointer
    ) -> None:
        """Multiply float32 rows by any `balance` of channels, and scale each by its largest."""
        self.measure(k, sources, target, *balance)
        self.convert(k, sources, target, *balance)

    def measure(
        self, k: Emitter, sources: Sequence[Pointer], target: Pointer, *balance: Pointer
    ) -> None:
        """Write the rows' steps and scales.

        A row with a NaN or an infinity gets that as its step, so none of its sums is finite.
        """
        # Magnitudes are in the order of their bits, in which a NaN is the largest.
        lowest = k.splat(int(np.float32(LOWEST_PEAK).view(np.int32)), "int32")
        peaks = [k.variable(lowest) for _ in sources]
        for row, _, pair in self._pairs(k, sources, *balance):
            low, high = (abs(each).reinterpret("int32") for each in pair)
            peaks[row].value = peaks[row].value.at_least(low.at_least(high))
        most = self.tile.multiply.limits.input_peak(self.channels)
        for first in range(0, len(sources), k.lanes):
            largest = _largest_of_each([each.value for each in peaks[first : first + k.lanes]])
            (target + (first + SCALES)).store(most / largest.reinterpret("float32"))
            (target + (first + STEPS)).store(largest.reinterpret("float32") * (1 / most))

    def convert(
        self, k: Emitter, sources: Sequence[Pointer], target: Pointer, *balance: Pointer
    ) -> None:
        """Write the words of rows that have been measured."""
        scales = [(target + (row + SCALES)).broadcast() for row in range(len(sources))]
        for row, word, pair in self._pairs(k, sources, *balance):
            words = self.tile.multiply.scaled_words(pair, scales[row])
            (target + row * self.pitch + word).store(words)

    def _pairs(
        self, k: Emitter, sources: Sequence[Pointer], balance: Pointer | None = None
    ) -> Iterator[tuple[int, Int, list[Vector]]]:
        """A loop over each row's vectors of words, with the two vectors of channels in them."""
        words = self.tile.multiply.words(self.channels)
        for word, count in k.pieces(words):
            if count < k.lanes < words:  # A whole vector that overlaps is quicker than a part.
                word, count = words - k.lanes, k.lanes
            halves = (word, word + (self.channels - words))
            factors = [(c, (balance + c).load(count) if balance else 1) for c in halves]
            for row, source in enumerate(sources):
                yield row, word, [(source + c).load(count) * factor for c, factor in factors]


def _largest_of_each(vectors: Sequence[Vector]) -> Vector:
    """A vector whose lane n is the largest lane of vector n."""
    lanes, distance = vectors[0].lanes, 1
    while distance < lanes:
        own = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
        partners = [pick ^ distance for pick in own]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle(own, b).at_least(a.shuffle(partners, b)) for a, b in pairs]
        distance *= 2
    return vectors[0]
