"""The two ways to get a `Model`."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Any

from stridewise import cache, formats, passes
from stridewise.formats import files, saved
from stridewise.formats.imported import Imported
from stridewise.lowering.link import Progress
from stridewise.model import Model
from stridewise.options import Options

_WORTH_MAPPING_BYTES = 1 << 20
_EXTERNAL_DATA_MARK = re.compile(b"\x0a\x08location")  # how ONNX's encoding names a file of weights


def compile(
    source: Any,
    example: Any = None,
    *,
    dynamic: bool = False,
    threads: int | None = None,
    precision: str = "float32",
    winograd: bool = True,
    progress: Progress | None = None,
) -> Model:
    """Compile a net for this CPU, from a snapshot of its weights.

    Args:
        source: A path to an ONNX, `.pt2` or TorchScript file, ONNX bytes or a `ModelProto`,
            an `ExportedProgram`, or an `nn.Module`.
        example: A tensor or a tuple of them, which a module and a TorchScript file need.
        dynamic: Leave a module's batch and spatial sizes free, not fixed at the example's.
        threads: By default, all the cores that this process may use.
        precision: "bfloat16" rounds what convolutions multiply. Sums stay float32.
        winograd: False keeps a NaN or an infinity from spreading to its neighbours.
        progress: Called with the kernels compiled so far and their total.
    """
    options = Options(threads, precision, winograd)
    return Model(_simplified(source, example, dynamic), options, progress=progress)


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    precision: str = "float32",
    winograd: bool = True,
    progress: Progress | None = None,
) -> Model:
    """Open a file that `Model.save` wrote, with the options of `compile`."""
    options = Options(threads, precision, winograd)
    return Model(saved.read(path), options, progress=progress)


def _simplified(source: Any, example: Any, dynamic: bool) -> Imported:
    """The simplified graph, with its weights mapped from the cache where that can take them."""
    content = _content(source) if example is None else None
    key = None if content is None else cache.digest(content, str(dynamic))
    if key and (known := cache.load("graph", key)):
        return saved.from_bytes(known)
    stands_alone = content is not None and not _EXTERNAL_DATA_MARK.search(content)
    del content  # its pages would count towards the peak

    imported = formats.read(source, example, dynamic=dynamic)
    imported = replace(imported, graph=passes.simplify(imported.graph))
    encoded = saved.to_bytes(imported)
    if not (key and stands_alone):
        if len(encoded) < _WORTH_MAPPING_BYTES:
            return imported
        key = cache.digest(encoded)
    if (known := cache.load("graph", key)) is None:
        cache.store("graph", key, encoded)
        known = cache.load("graph", key)
    return imported if known is None else saved.from_bytes(known)


def _content(source: Any) -> memoryview | None:
    """The bytes of a source that has them."""
    if isinstance(source, str | os.PathLike):
        with files.blaming(source):
            return files.mapped(source)
    return memoryview(source) if isinstance(source, bytes) else None
