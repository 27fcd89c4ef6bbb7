"""The disposable store on disk for object code, simplified graphs, plans and packed weights.

An entry is a file: the payload, then a seal that holds its checksum. It appears by renaming, so
processes need no lock. A reader takes a copy and checks that, so nothing that happens to the file
afterwards can reach a model.
"""

import functools
import hashlib
import os
import stat
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from stridewise.base import settings
from stridewise.base.files import drafts
from stridewise.base.files.mapping import map_copy, parts_of, read_file
from stridewise.version import VERSION

KINDS = ("code", "graph", "plan", "weights")
LIMIT_BYTES = 8 << 30
WORTH_MAPPING_BYTES = 1 << 20

_SEAL_BYTES = 64
_SUFFIX = ".stridewise"  # the folder is the user's choice, so only such files are ever deleted
_TRIMS_PER_LIMIT = 16
_IN_USE = (PermissionError,) if sys.platform == "win32" else ()

_bytes_until_trim: dict[Path, int] = {}
_unwritable: set[Path] = set()


class Entry(NamedTuple):
    last_used: float
    size: int
    path: Path

    @property
    def kind(self) -> str:
        return self.path.parent.name


def digest(*parts: str | bytes | memoryview) -> str:
    """A quick 128-bit hash of the parts, for use as a key. A memoryview must be contiguous."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = memoryview(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
        state.update(data.nbytes.to_bytes(8, "little"))  # so that ("ab", "c") is not ("a", "bc")
        state.update(data)
    return state.hexdigest()


def content_digest(content: bytes | memoryview | BufferedIOBase) -> str:
    """The hash of some bytes, or of a file that holds them, which is read a little at a time."""
    if isinstance(content, bytes | memoryview):
        return xxhash.xxh3_128_hexdigest(content)
    hasher: Any = xxhash.xxh3_128
    return str(hashlib.file_digest(content, hasher).hexdigest())


def pageable_copy(file: BufferedIOBase) -> memoryview:
    """A file's content, mapped from a copy on disk so that it can leave RAM.

    The copy is in the cache's folder, or else the system's temporary one. If neither can take it,
    or it is small, it stays in RAM.
    """
    return _mapped(lambda: parts_of(file), file.seek(0, os.SEEK_END)) or read_file(file)


def pageable_join(parts: Sequence[memoryview]) -> memoryview:
    """`pageable_copy` for a content that is in memory, in parts."""
    return _mapped(lambda: parts, _size(parts)) or memoryview(b"".join(parts))


def _mapped(parts: Callable[[], Iterable[bytes | memoryview]], size: int) -> memoryview | None:
    if size >= WORTH_MAPPING_BYTES:
        if sys.platform != "win32":  # there the copy has a name, and would pin the cache's folder
            with suppress(OSError, ValueError):  # the latter if a file has been emptied since
                settings.cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
                return map_copy(parts(), settings.cache_folder())
        with suppress(OSError, ValueError):
            return map_copy(parts(), None)
    return None


def holds(kind: str, key: str) -> bool:
    """Whether there is such an entry. It may yet prove to be damaged."""
    return os.path.exists(_path(kind, key))


def load(
    kind: str, key: str, copy: Callable[[BufferedIOBase], memoryview] = read_file
) -> memoryview | None:
    """A read-only copy of the payload, aligned to a page. None if it is absent or damaged."""
    path = _path(kind, key)
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size < _SEAL_BYTES or not _is_trusted(status):
                return None
            content = copy(file)
    except OSError:
        return None
    payload = content[:-_SEAL_BYTES]
    if content[-_SEAL_BYTES:] != _seal(path, payload):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by this time
    return payload


def store(kind: str, key: str, *parts: bytes | memoryview) -> None:
    """Keep the parts as one payload if possible. A folder that cannot take it costs one warning."""
    folder, path = settings.cache_folder(), _path(kind, key)
    size = _size(parts) + _SEAL_BYTES
    if size > LIMIT_BYTES // 2:
        return
    try:
        for level in (folder, path.parent):
            level.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room(folder, size)
        # The draft is not found if somebody has deleted the folder meanwhile.
        with suppress(FileNotFoundError), drafts.drafting(path, mode=0o600) as file:
            file.writelines((*parts, _seal(path, *parts)))
    except OSError as error:
        if isinstance(error, _IN_USE) and os.path.exists(path):
            return  # another process has stored it, and is reading it
        if folder not in _unwritable:
            _unwritable.add(folder)
            warnings.warn(
                f"Stridewise cannot write to its cache in {folder} ({error.strerror}), so "
                "models will start more slowly. Set STRIDEWISE_CACHE to another folder.",
                RuntimeWarning,
                stacklevel=2,
            )


def entries() -> list[Entry]:
    """All that the cache holds, the least recently used first."""
    found = []
    for path in settings.cache_folder().glob(f"*/*{_SUFFIX}"):
        with suppress(OSError):  # another process has just evicted it
            status = path.stat()
            found.append(Entry(status.st_mtime, status.st_size, path))
    return sorted(found)


def trim(size: int) -> int:
    """Evict entries until at most `size` bytes remain. Returns the bytes freed.

    On Windows, an entry stays if another process is reading it just then.
    """
    for kind in KINDS:
        drafts.clear_abandoned(settings.cache_folder() / kind)
    held = entries()
    total, freed = sum(entry.size for entry in held), 0
    for entry in held:
        if size and total - freed <= size:
            break
        with suppress(*_IN_USE):
            entry.path.unlink(missing_ok=True)
            freed += entry.size
    return freed


def _make_room(folder: Path, size: int) -> None:
    """Evict old entries if need be. Listing the folder is slow, so it makes room for many."""
    room = _bytes_until_trim.get(folder, 0)
    if room < size:
        room = max(size, LIMIT_BYTES // _TRIMS_PER_LIMIT)
        trim(LIMIT_BYTES - room)
    _bytes_until_trim[folder] = room - size


def _path(kind: str, key: str) -> Path:
    return settings.cache_folder() / kind / (digest(_package_digest(), kind, key) + _SUFFIX)


def _size(parts: Iterable[bytes | memoryview]) -> int:
    return sum(memoryview(part).nbytes for part in parts)


def _seal(path: Path, *parts: bytes | memoryview) -> bytes:
    state = xxhash.xxh3_128(path.name.encode())
    for part in parts:
        state.update(part)
    return f"stridewise {state.hexdigest()}".encode().ljust(_SEAL_BYTES)


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can have written an entry, which may hold code."""
    if sys.platform == "win32":
        return True
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (0, os.geteuid()) and not shared


@functools.cache
def _package_digest() -> str:
    """A hash of the package's source, so that an entry never outlives the code behind it."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return digest(VERSION, *(source.read_bytes() for source in sources))
