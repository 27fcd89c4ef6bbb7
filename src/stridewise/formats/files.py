"""Opening a model's file, telling from its content what kind it is, and replacing a file."""

import errno
import os
import stat
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO, NamedTuple

from stridewise.base.errors import InputError, ModelError, ResourceError
from stridewise.base.files import drafts
from stridewise.base.files.mapping import read_file
from stridewise.graph.shape_rules import quoted, require

CHECKPOINT = (
    "it is a PyTorch checkpoint, such as a bare state dict, and holds no graph. "
    "Load it into its nn.Module, and compile that with an example."
)
CHANGED = "changed while it was being read. Try again once it is written."
ZIP_MARK = b"PK"
NOT_MODELS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the model. Run `git lfs pull`.",
    b"\x80\x02": CHECKPOINT,
    b"\x89HDF": "it is a Keras file. Convert it to ONNX first.",
    b"<!DOCTYPE": "it is a web page, not the model. Download the file itself.",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first.",
}


@contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Names the file in any `ModelError`."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"cannot load {_quoted_path(path)}: {error}") from error.__cause__


def _quoted_path(path: str | os.PathLike[str]) -> str:
    """A path for a message. It has forward slashes, since backslashes would be doubled."""
    return quoted(os.fspath(path).replace(os.sep, "/"))


def checked_path(path: object) -> Path:
    """The caller's argument as a path, if it can be one."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"path is of type {type(path).__name__}. Pass a name, or a pathlib.Path.")
    name = os.fsdecode(path)
    try:
        is_name = b"\0" not in os.fsencode(name)
    except UnicodeEncodeError:
        is_name = False
    if not is_name:
        raise InputError(f"path is {quoted(name[:40])}, which no file can be called.")
    return Path(name)


def stamp(file: Path | int) -> tuple[int, ...]:
    """A file's identity, size and time, which change when it is written to or replaced."""
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[BufferedIOBase]:
    """A model's file, which is refused if somebody writes to it before the block ends."""
    require(os.path.exists(path), "there is no such file")
    require(os.path.isfile(path), "it is not a file")
    try:
        with open(path, "rb") as file:
            before = stamp(file.fileno())
            refuse_non_models(file.read(32))
            file.seek(0)
            yield file
            require(stamp(file.fileno()) == before, f"it {CHANGED}")
    except (OSError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise ModelError(str(error.strerror)) from None
        raise ResourceError(f"there is no memory to read {_quoted_path(path)}") from None


class Snapshot(NamedTuple):
    """A model's file as it was at one moment."""

    path: Path
    content: bytes | memoryview

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Snapshot":
        with blaming(path), reading(path) as file:
            is_zip = file.read(2) == ZIP_MARK
            file.seek(0)
            # Huge pages are quicker to fill, but an archive's `BytesIO` would copy them.
            content = file.read(os.fstat(file.fileno()).st_size) if is_zip else read_file(file)
            return cls(Path(path), content)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A hidden file to write, which takes the place of `path` in one step if all goes well.

    It is no more widely readable than the file that it replaces.
    """
    target = checked_path(path)
    try:
        exists = target.exists()
        is_folder = target.is_dir() or os.fsdecode(path).endswith(("/", os.sep))
        if is_folder or (exists and not target.is_file()):
            kind = "a directory" if is_folder else "a device or a pipe"
            raise InputError(f"cannot write {_quoted_path(target)}: it is {kind}, not a file")
        drafts.clear_abandoned(target.parent)
        mode = stat.S_IMODE(target.stat().st_mode) if exists else 0o666
        with drafts.drafting(target, mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        is_mistake = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        message = f"cannot write {_quoted_path(target)}: {error.strerror or error}"
        raise (InputError if is_mistake else ResourceError)(message) from None


def refuse_non_models(start: bytes) -> None:
    require(start, "it is empty")
    for mark, complaint in NOT_MODELS.items():
        require(not start.startswith(mark), complaint)


def holds_torchscript(path: Path) -> bool:
    with suppress(OSError, ModelError):  # Compiling it will say what is wrong.
        if path.is_file():
            with path.open("rb") as file:
                return is_torchscript(file)
    return False


def is_torchscript(archive: BinaryIO) -> bool:
    """Tells TorchScript from a `.pt2` archive, and refuses any other zip file."""
    try:
        with zipfile.ZipFile(archive) as opened:
            names = {name.split("/", 1)[-1] for name in opened.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        raise ModelError("it is a truncated or damaged zip archive") from None
    finally:
        archive.seek(0)
    if names & {"archive_format", "serialized_exported_program.json"}:
        return False
    require("data.pkl" in names, "it is a zip archive that holds no model")
    require("constants.pkl" in names, CHECKPOINT)
    return True
