"""Memory straight from the system: zeroed, page-aligned, and given back when it is dropped."""

import contextlib
import ctypes
import gc
import mmap
import sys
import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

from stridewise.errors import ResourceError
from stridewise.mapping import HUGE_PAGE, ask_for_huge_pages
from stridewise.rounding import round_up

Bytes = NDArray[np.uint8]


def allocate(size: int, purpose: str, *, tight: bool = False) -> Bytes:
    """`size` bytes, on huge pages if they are many and the system has them.

    If it is `tight`, it asks for no huge page that it would not fill.
    """
    alignment = HUGE_PAGE if size >= HUGE_PAGE // 2 else 1
    length = max(1, round_up(size, alignment) + alignment - 1)
    try:
        if sys.platform == "win32":
            pages = mmap.mmap(-1, length)
        else:
            pages = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)  # a forked child gets its own
    except (OSError, OverflowError, MemoryError) as error:
        raise ResourceError(
            f"{purpose} needs {size:,} bytes, which the system refused. Use a smaller input."
        ) from error
    whole = np.frombuffer(pages, np.uint8)
    skipped = -whole.ctypes.data % alignment
    if alignment > 1:
        ask_for_huge_pages(pages, skipped + size - size % HUGE_PAGE if tight else length)
    return whole[skipped : skipped + size]


class Recycler:
    """Memory for large outputs. It gives out the last two again, once they have been dropped.

    malloc does so only for smaller sizes, and clearing new pages can take longer than a layer.
    """

    SIZES = range(32 << 20, 256 << 20)

    def __init__(self) -> None:
        # No callback notes a drop, because one would swallow a Ctrl-C that came meanwhile.
        self._lent: deque[tuple[weakref.ref[Bytes], Bytes]] = deque(maxlen=2)

    def take(self, size: int) -> Bytes:
        owner = self._dropped(size)
        if owner is None:
            owner = allocate(size, "An output")
        # Every view of this refers to it, and so it is dropped with the last of them.
        lent = np.frombuffer(owner.data, np.uint8)
        self._lent.append((weakref.ref(lent), owner))
        return lent

    def clear(self) -> None:
        self._lent.clear()

    def _dropped(self, size: int) -> Bytes | None:
        """Those of other sizes that it comes across go back to the system."""
        with contextlib.suppress(IndexError):  # another thread has taken the last
            for _ in range(len(self._lent)):
                lent, owner = self._lent.popleft()
                if lent() is not None:
                    self._lent.append((lent, owner))
                elif len(owner) == size:
                    return owner
        return None


def trim_heap() -> None:
    """Free what nothing refers to, and have glibc give back the holes that this leaves."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
