"""Memory straight from the system: zeroed, page-aligned, and given back when it is dropped."""

import contextlib
import ctypes
import gc
import mmap
import sys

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


def trim_heap() -> None:
    """Free what nothing refers to, and have glibc give back the holes that this leaves."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
