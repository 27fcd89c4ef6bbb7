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

HUGE_PAGE = 2 << 20

Bytes = NDArray[np.uint8]


def allocate(size: int, purpose: str, *, tight: bool = False) -> Bytes:
    """`size` bytes, on huge pages if they are many and the system has them.

    If it is `tight`, it asks for no huge page that it would not fill.
    """
    alignment = HUGE_PAGE if size >= HUGE_PAGE // 2 else 1
    length = max(1, -(-size // alignment) * alignment + alignment - 1)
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
    if alignment > 1 and hasattr(mmap, "MADV_HUGEPAGE"):
        advised = skipped + size - size % HUGE_PAGE if tight else length
        with contextlib.suppress(OSError):  # only a hint
            pages.madvise(mmap.MADV_HUGEPAGE, 0, advised)
    return whole[skipped : skipped + size]


class Recycler:
    """Memory for large outputs. It keeps the last that was dropped, to give it out again.

    malloc does so only for smaller sizes, and clearing new pages can take longer than a layer.
    """

    SIZES = range(32 << 20, 256 << 20)

    def __init__(self) -> None:
        self._spare: deque[Bytes] = deque(maxlen=1)

    def take(self, size: int) -> Bytes:
        try:
            owner = self._spare.pop()
        except IndexError:
            owner = np.empty(0, np.uint8)
        if len(owner) != size:
            del owner  # before its successor takes up room
            owner = allocate(size, "An output")
        # Every view of this refers to it, and so it is dropped with the last of them.
        lent = np.frombuffer(owner.data, np.uint8)
        weakref.finalize(lent, _keep, weakref.ref(self._spare), owner).atexit = False
        return lent

    def clear(self) -> None:
        self._spare = deque(maxlen=1)  # so that what is dropped later is not kept either


def _keep(spare: weakref.ref[deque[Bytes]], owner: Bytes) -> None:
    if (living := spare()) is not None:
        living.append(owner)


def trim_heap() -> None:
    """Free what nothing refers to, and have glibc give back the holes that this leaves."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
