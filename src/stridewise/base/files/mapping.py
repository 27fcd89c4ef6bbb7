"""Memory maps: of fresh pages, and of files that only this process can reach.

A file that has a name is never mapped. Whoever wrote to it would change the map, even a private
one, and whoever cut it short would kill the process.
"""

import ctypes
import mmap
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from stridewise.base.rounding import round_up

HUGE_PAGE = 2 << 20

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs


def fresh_pages(size: int, *, tight: bool = False) -> NDArray[np.uint8]:
    """`size` zeroed bytes, on huge pages if they are many and the system has them.

    If it is `tight`, it asks for no huge page that it would not fill.
    """
    alignment = HUGE_PAGE if size >= HUGE_PAGE // 2 else 1
    length = max(1, round_up(size, alignment) + alignment - 1)
    if sys.platform == "win32":
        pages = mmap.mmap(-1, length)
    else:
        pages = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)  # a forked child gets its own
    whole = np.frombuffer(pages, np.uint8)
    skipped = -whole.ctypes.data % alignment
    if alignment > 1:
        _ask_for_huge_pages(pages, skipped + size - size % HUGE_PAGE if tight else length)
    return whole[skipped : skipped + size]


def read_file(file: BufferedIOBase) -> memoryview:
    """All of a file, in fresh pages."""
    content = fresh_pages(file.seek(0, os.SEEK_END), tight=True).data
    file.seek(0)
    return content[: file.readinto(content)].toreadonly()


def parts_of(file: BufferedIOBase) -> Iterator[bytes]:
    """All of a file, a little at a time."""
    file.seek(0)
    while part := file.read(HUGE_PAGE // 2):
        yield part


def map_copy(parts: Iterable[bytes | memoryview], folder: Path | None) -> memoryview:
    """Map a file of these parts, not all empty. It lies in `folder`, and goes when the map does.

    It has no name there, except on Windows, where other programs are kept from writing to it.
    """
    with tempfile.TemporaryFile(dir=folder) as copy:
        copy.writelines(parts)
        copy.flush()
        return _map(copy)


def _map(file: IO[bytes]) -> memoryview:
    """The map outlives `file` and holds no descriptor, of which a process may have only 1,024."""
    if sys.platform == "win32":
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    # Before 3.13, Python's own file maps keep a descriptor. So let Python own an anonymous
    # range, and put the file in its place.
    size = os.fstat(file.fileno()).st_size
    alignment = HUGE_PAGE if size >= HUGE_PAGE else 1
    pages = mmap.mmap(-1, size + alignment - 1, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    start = np.frombuffer(pages, np.uint8).ctypes.data
    skipped = -start % alignment
    address = start + skipped
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if _libc_mmap(address, size, mmap.PROT_READ, flags, file.fileno(), 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
    if alignment > 1:
        _ask_for_huge_pages(pages, skipped + size)
    return memoryview(pages)[skipped : skipped + size]


def _ask_for_huge_pages(pages: mmap.mmap, length: int) -> None:
    """For the first `length` bytes. It is only a hint, which not every system takes."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, 0, length)


def drop_pages(views: Iterable[object]) -> None:
    """Take out of this process's RAM the read-only maps that these arrays look into.

    They stay valid, and are read again on their next use. Other arrays are left alone.
    """
    for owner in {id(owner): owner for owner in map(_owner, views)}.values():
        is_map = isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED")
        if is_map and memoryview(owner).readonly:
            owner.madvise(mmap.MADV_DONTNEED)


def _owner(view: object) -> Any:
    if isinstance(view, memoryview):
        return _owner(view.obj)
    if isinstance(view, np.ndarray) and view.base is not None:
        return _owner(view.base)
    return view


if sys.platform != "win32":
    _libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
    _libc_mmap.restype = ctypes.c_void_p
    _libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
