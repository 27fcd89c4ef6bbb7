"""Memory straight from the system: zeroed, page-aligned, and given back when it is dropped."""

import contextlib
import ctypes
import gc
import sys
import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

from stridewise.base.errors import ResourceError
from stridewise.base.files.mapping import fresh_pages

Bytes = NDArray[np.uint8]

RECYCLED_OUTPUT_SIZES = range(32 << 20, 256 << 20)
"""The outputs whose memory is worth keeping. malloc does that by itself for smaller ones."""

_M_ARENA_MAX = -8  # from glibc's malloc.h


def allocate(size: int, purpose: str, *, tight: bool = False) -> Bytes:
    """Map fresh pages, or raise a `ResourceError` that names their purpose."""
    try:
        return fresh_pages(size, tight=tight)
    except (OSError, OverflowError, MemoryError) as error:
        raise ResourceError(
            f"{purpose} needs {size:,} bytes, which the system refused. Use a smaller input."
        ) from error


class Recycler:
    """Fresh pages, of which the last two blocks are given out again once they have been dropped.

    Clearing new pages can take longer than a layer. With `takes_larger`, a block also serves a
    smaller size, which suits memory that is not kept for long.
    """

    def __init__(self, purpose: str, *, takes_larger: bool = False) -> None:
        self._purpose, self._takes_larger = purpose, takes_larger
        # No callback notes a drop, because one would swallow a Ctrl-C that came meanwhile.
        self._recent: deque[tuple[weakref.ref[Bytes], Bytes]] = deque(maxlen=2)

    def take(self, size: int) -> Bytes:
        owner = self._dropped(size)
        if owner is None:
            owner = allocate(size, self._purpose)
        # Every view of this refers to it, and so it is dropped with the last of them.
        in_use = np.frombuffer(owner.data, np.uint8, size)
        self._recent.append((weakref.ref(in_use), owner))
        return in_use

    def clear(self) -> None:
        self._recent.clear()

    def _dropped(self, size: int) -> Bytes | None:
        """A dropped block that serves this size, if any. The others are freed on the way."""
        with contextlib.suppress(IndexError):  # another thread has taken the last
            for _ in range(len(self._recent)):
                in_use, owner = self._recent.popleft()
                if in_use() is not None:
                    self._recent.append((in_use, owner))
                elif len(owner) == size or (self._takes_larger and len(owner) > size):
                    return owner
        return None


def trim_heap() -> None:
    """Free what nothing refers to, and have glibc give back the holes that this leaves."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def use_one_heap() -> None:
    """Have glibc serve all new threads from one heap. It is for a process that is wholly ours.

    Each thread's own heap would keep up to 64 MiB that `trim_heap` cannot give back.
    """
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_M_ARENA_MAX, 1)
