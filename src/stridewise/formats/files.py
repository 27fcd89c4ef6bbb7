"""Opening a model's file, telling from its content what kind it is, and replacing a file."""

import os
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from stridewise.errors import InputError, ModelError, ResourceError
from stridewise.graph.rules import quoted, require
from stridewise.mapping import map_file

CHECKPOINT = (
    "it is a PyTorch checkpoint, such as a bare state dict, and holds no graph. "
    "Load it into its nn.Module, and compile that with an example."
)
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
        raise ModelError(f"cannot load {quoted(os.fspath(path))}: {error}") from error.__cause__


def mapped(path: str | os.PathLike[str]) -> memoryview:
    require(os.path.exists(path), "there is no such file")
    require(os.path.isfile(path), "it is not a file")
    try:
        with open(path, "rb") as file:
            refuse_non_models(file.read(32))
            return map_file(file)
    except OSError as error:
        raise ModelError(str(error.strerror)) from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A hidden file to write, which takes the place of `path` in one step if all goes well."""
    target = Path(path)
    draft = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        is_mistake = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        message = f"cannot write {quoted(target)}: {error.strerror or error}"
        raise (InputError if is_mistake else ResourceError)(message) from None
    finally:
        if draft.exists():
            draft.unlink()


def refuse_non_models(start: bytes) -> None:
    require(start, "it is empty")
    for mark, complaint in NOT_MODELS.items():
        require(not start.startswith(mark), complaint)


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
