"""Distances between rows that keep them out of each other's cache sets."""

from stridewise.base.rounding import round_up
from stridewise.codegen import CACHE_LINE

LINE_WORDS = CACHE_LINE // 4
CROWDED_PITCH_BYTES = 1024
"""A distance whose multiples use a sixteenth of the cache's sets, or fewer."""


def is_crowded(pitch: int, item_bytes: int) -> bool:
    return pitch * item_bytes % CROWDED_PITCH_BYTES == 0


def uncrowded(pitch: int, item_bytes: int) -> int:
    """The pitch, in elements, with one more cache line if it is crowded."""
    return pitch + is_crowded(pitch, item_bytes) * (CACHE_LINE // item_bytes)


def row_pitch(words: int) -> int:
    """The words from one row of so many to the next: whole cache lines, and not crowded."""
    return uncrowded(round_up(words, LINE_WORDS), 4)
