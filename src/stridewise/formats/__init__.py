"""Models in other forms, to and from a graph. torch and onnx are imported only when needed."""

import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stridewise.base.errors import InputError, UnsupportedError
from stridewise.formats import files, saved, tensor_file
from stridewise.formats.external_data import is_onnx
from stridewise.formats.imported import Imported, Port, nest, with_outputs
from stridewise.formats.onnx_outline import Outline

__all__ = ["Imported", "Port", "nest", "read", "saved"]


def read(
    source: Any, example: Any = None, *, dynamic: bool = False, outputs: Sequence[str] = ()
) -> Imported:
    """The graph of a model, not yet simplified, with a snapshot of its weights.

    The arguments are those of `stridewise.compile`. A file's kind is told by its content.
    """
    examples = () if example is None else example if isinstance(example, tuple) else (example,)
    if isinstance(source, str | os.PathLike):
        source = files.Snapshot.of(source)
    if isinstance(source, files.Snapshot):
        with files.blaming(source.path):
            return _read_content(source.content, source.path, examples, dynamic, outputs)
    if isinstance(source, bytes | bytearray | memoryview):
        content = bytes(source)
        with files.blaming("<bytes>"):
            files.refuse_non_models(content[:32])
            return _read_content(content, None, examples, dynamic, outputs)
    if (onnx := sys.modules.get("onnx")) and isinstance(source, onnx.ModelProto):
        from stridewise.formats import from_onnx

        return from_onnx.read(source, None, _ranks(examples), outputs=outputs)
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
        from stridewise.formats import from_torch

        return from_torch.read(source, examples, dynamic, outputs)
    if isinstance(source, dict):
        raise InputError(
            "a state dict holds no graph. Load it into its nn.Module, and compile that."
        )
    raise InputError(
        f"cannot compile a {type(source).__name__}. Pass a path, ONNX bytes, a ModelProto, "
        "an ExportedProgram, or an nn.Module with an example."
    )


def _ranks(examples: tuple[Any, ...]) -> list[int]:
    try:
        return [np.ndim(x) for x in examples]
    except Exception as error:  # its `__array__` is somebody else's code
        raise InputError(f"the example cannot be made an array: {error}") from error


def _read_content(
    content: bytes | memoryview,
    path: Path | None,
    examples: tuple[Any, ...],
    dynamic: bool,
    outputs: Sequence[str],
) -> Imported:
    if tensor_file.looks_like(content):
        return with_outputs(saved.from_bytes(content), outputs)
    if is_onnx(content):
        from stridewise.formats import from_onnx

        message, held = Outline.of(content)
        model = from_onnx.parse(message)
        return from_onnx.read(model, path, _ranks(examples), outputs=outputs, held=held)
    with io.BytesIO(content) as archive:
        is_script = files.is_torchscript(archive)
        try:
            from stridewise.formats import from_torch
        except ImportError as error:
            raise UnsupportedError("reading this file needs PyTorch: pip install torch") from error
        return from_torch.read(from_torch.load(archive, is_script), examples, dynamic, outputs)
