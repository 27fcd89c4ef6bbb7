"""The files that a model consists of."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stridewise.base.errors import ModelError
from stridewise.formats import tensor_file
from stridewise.formats.files import ZIP_MARK
from stridewise.formats.onnx_outline import Outline


def is_onnx(start: bytes | memoryview) -> bool:
    """Whether a model that starts so can only be ONNX, which has no mark of its own."""
    return not (tensor_file.looks_like(start) or start[:2] == ZIP_MARK)


def is_whole(content: bytes | memoryview) -> bool:
    """Whether a model surely has no weights in other files."""
    location_key = b"\x0a\x08location"
    return not (is_onnx(content) and location_key in Outline.of(content).message)


def model_files(path: Path) -> Iterator[Path]:
    """The model's own file, and for ONNX those of its external data."""
    yield path
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if not is_onnx(start):
            return
        from stridewise.formats import from_onnx

        model = from_onnx.parse(Outline.of(path.read_bytes()).message)
    except (OSError, ModelError):  # compiling it will say what is wrong
        return
    yield from (path.parent / location for location in sorted(set(_locations(model))))


def _locations(model: Any) -> Iterator[str]:
    """The external file of each weight or tensor attribute, in any subgraph or function."""
    messages = [model]
    while messages:
        if hasattr(message := messages.pop(), "external_data"):
            yield from (entry.value for entry in message.external_data if entry.key == "location")
            continue
        for field, value in message.ListFields():
            if field.message_type:
                messages += [value] if hasattr(value, "ListFields") else value
