"""`compile` and `load`, the two ways to get a `Model`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from stridewise import formats, passes
from stridewise.base import forking, parallel
from stridewise.base.errors import InputError
from stridewise.base.files import cache
from stridewise.engine.model import Model
from stridewise.engine.options import Options, flag
from stridewise.engine.shapes import Shapes, leaves_free, with_shapes
from stridewise.formats import external_data, files, saved
from stridewise.formats.imported import Imported
from stridewise.lowering.link import Progress


def compile(
    source: Any,
    example: Any = None,
    *,
    dynamic: bool = False,
    shapes: Shapes | None = None,
    outputs: str | Sequence[str] | None = None,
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
        shapes: Shapes by input name. A size is a number, which fixes it, a name, a range to get
            ready for, or None. A name or a range implies `dynamic`.
        outputs: The values to compute in place of the model's outputs, by name. What they do
            not need may be unsupported.
        threads: By default, all the cores that this process may use.
        precision: "reduced" uses 16 bits where that is faster, and errs by about 1e-3.
            "bfloat16" errs more, and is the fastest with AMX.
        winograd: False keeps a NaN or an infinity from spreading to its neighbours.
        progress: Called with the kernels compiled so far and their total.
    """
    options = Options(threads, precision, winograd)
    dynamic = flag("dynamic", dynamic) or (example is not None and leaves_free(shapes))
    names = _names(outputs)
    imported = simplified(source, example, dynamic, threads=options.thread_count(), outputs=names)
    imported, ranges = with_shapes(imported, shapes)
    return Model(imported, options, progress=progress, ranges=ranges)


def load(
    path: str | os.PathLike[str],
    *,
    shapes: Shapes | None = None,
    threads: int | None = None,
    precision: str = "float32",
    winograd: bool = True,
    progress: Progress | None = None,
) -> Model:
    """Open a file that `Model.save` wrote, with the options of `compile`."""
    options = Options(threads, precision, winograd)
    imported, ranges = with_shapes(saved.read(path), shapes)
    return Model(imported, options, progress=progress, ranges=ranges)


@forking.held_off()
def simplified(
    source: Any,
    example: Any,
    dynamic: bool = False,
    use_cache: bool = True,
    threads: int = 1,
    outputs: tuple[str, ...] = (),
) -> Imported:
    """Reads and simplifies a model. Its weights end up in a memory map, so they can leave RAM."""
    is_cacheable = use_cache and example is None and isinstance(source, str | os.PathLike | bytes)
    if isinstance(source, str | os.PathLike):
        source = os.fsdecode(source)
    how = str((dynamic, outputs))
    if is_cacheable and (known := cache.load("graph", _key(source, how), cache.pageable_copy)):
        return saved.from_bytes(known)
    if isinstance(source, str):
        source = files.Snapshot.of(source)
    # The key is of the very bytes that are read, in case the file has changed meanwhile.
    content = source.content if isinstance(source, files.Snapshot) else source
    key = _key(content, how) if is_cacheable and external_data.is_whole(content) else None
    imported = formats.read(source, example, dynamic=dynamic, outputs=outputs)
    del source, content  # They may count towards the peak of memory.

    imported = replace(imported, graph=passes.simplify(imported.graph))
    parts = saved.to_parts(imported)
    size = sum(map(len, parts))
    if not key and size < cache.WORTH_MAPPING_BYTES:
        return imported
    writes: list[Callable[[], Any]] = [partial(cache.store, "graph", key, *parts)] if key else []
    writes.append(partial(cache.pageable_join, parts))
    threads = min(threads, size // parallel.BYTES_PER_THREAD)
    return saved.from_bytes(parallel.run_all(writes, threads)[-1])


def _names(outputs: object) -> tuple[str, ...]:
    if outputs is None:
        return ()
    names = tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)
    if not (names and all(isinstance(name, str) for name in names)):
        raise InputError(f"outputs is {outputs!r}. Pass a name, or a list of names.")
    return tuple(map(str, names))


def _key(source: str | bytes | memoryview, how: str) -> str:
    if not isinstance(source, str):
        return cache.digest(cache.content_digest(source), how)
    with files.blaming(source), files.reading(source) as file:
        return cache.digest(cache.content_digest(file), how)
