"""ONNX Runtime's `InferenceSession`, for code that is written against it."""

import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stridewise import passes
from stridewise.base.cancel import Cancel
from stridewise.base.dtypes import Array, numpy_dtype
from stridewise.base.errors import Cancelled, InputError, UnsupportedError
from stridewise.engine.compiling import simplified
from stridewise.engine.options import Options
from stridewise.engine.programs import has_free_sizes
from stridewise.engine.signature import in_order, listed, positions
from stridewise.engine.stages import LaidOutExecutable, StagedExecutable
from stridewise.formats import files, from_onnx
from stridewise.formats.from_onnx import squeezing
from stridewise.formats.from_onnx.declarations import ModelMetadata, NodeArg, declarations
from stridewise.formats.imported import Imported, Port
from stridewise.formats.onnx_outline import Outline
from stridewise.graph.shape_rules import quoted
from stridewise.runtime import Executor

CPU = "CPUExecutionProvider"
Runner = StagedExecutable | LaidOutExecutable


class _Terminate(Cancel):
    """The flag of ONNX Runtime's `RunOptions` as a token. Only Python can read it, not a kernel."""

    def __init__(self, run_options: Any) -> None:
        super().__init__()
        self._run_options = run_options

    def is_set(self) -> bool:
        return bool(getattr(self._run_options, "terminate", False))


class InferenceSession:
    """An ONNX model behind ONNX Runtime's interface. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        threads: int | None = None,
        precision: str = "float32",
        winograd: bool = True,
    ) -> None:
        """Of `sess_options`, only `intra_op_num_threads` counts. `threads` overrides it."""
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            kind = type(path_or_bytes).__name__
            raise InputError(f"The model is a {kind}. Pass the path or the bytes of an ONNX file.")
        if getattr(sess_options, "optimized_model_filepath", ""):
            raise UnsupportedError("The options ask for ONNX Runtime's optimised model as a file.")
        if (names := provider_names(providers)) and CPU not in names:
            warnings.warn(f"Stridewise runs on the CPU, and not on {listed(names)}.", stacklevel=2)
        if threads is None:
            threads = max(getattr(sess_options, "intra_op_num_threads", 0), 0) or None
        options = Options(threads, precision, winograd)
        model = _parsed(path_or_bytes)
        imported = simplified(path_or_bytes, None, threads=options.thread_count())
        self._inputs, self._outputs, self._metadata = declarations(model, imported)
        self._options, self._lock = options, threading.Lock()
        self._path = None if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        self._squeezing = model if squeezing.squeezes_any_axis(model.graph) else None
        """The model, if it has an executable for each set of free axes whose sizes are 1."""
        self._with_ones: dict[tuple[tuple[str, int], ...], Runner] = {}
        del model
        self._input_names = [port.name for port in imported.inputs]
        self._output_names = [port.name for port in imported.outputs]
        # ONNX Runtime lets sizes of the same name differ, and some files give all sizes one name.
        self._ports = tuple(map(Port.of, self._input_names, imported.graph.inputs))
        self._executable = self._executable_of(imported)
        self._executable.declared_variant()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """The named outputs, or all of them. `run_options` may also be a `stridewise.Cancel`."""
        if not isinstance(input_feed, Mapping):
            raise InputError(f"Pass a dict of arrays with the keys {listed(self._input_names)}.")
        cancel = run_options if isinstance(run_options, Cancel | None) else _Terminate(run_options)
        if cancel and cancel.is_set():
            raise Cancelled("The run was cancelled before it began.")
        wanted = None
        if output_names and output_names != self._output_names:
            wanted = positions(self._output_names, output_names)
        given = list(map(_as_array, in_order(self._input_names, (), input_feed), self._ports))
        return self._executable_for(given).run(given, wanted, cancel)

    def get_inputs(self) -> list[NodeArg]:
        return [replace(arg, shape=list(arg.shape)) for arg in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [replace(arg, shape=list(arg.shape)) for arg in self._outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return replace(self._metadata, custom_metadata_map=dict(self._metadata.custom_metadata_map))

    def get_providers(self) -> list[str]:
        return [CPU]

    def _executable_of(self, imported: Imported) -> Runner:
        graph, options = imported.graph, self._options
        kind = StagedExecutable if passes.needs_stages(graph) else LaidOutExecutable
        ports = tuple(map(Port.of, self._input_names, graph.inputs))
        compiler = options.compiler(has_free_sizes(graph))
        return kind(replace(imported, inputs=ports), compiler, Executor(options.thread_count()))

    def _executable_for(self, given: Sequence[Any]) -> Runner:
        if self._squeezing is None:
            return self._executable
        ones = tuple(
            (port.name, axis)
            for port, x in zip(self._ports, given, strict=True)
            for axis, (declared, size) in enumerate(zip(port.shape, np.shape(x), strict=False))
            if size == 1 and isinstance(declared, str)
        )
        with self._lock:
            if ones and ones not in self._with_ones:
                imported = squeezing.read_with_ones(self._squeezing, self._path, ones)
                simple = replace(imported, graph=passes.simplify(imported.graph))
                self._with_ones[ones] = self._executable_of(simple)
        return self._with_ones.get(ones, self._executable)


def provider_names(providers: Sequence[Any] | None) -> list[str]:
    """The names in ONNX Runtime's list of providers, where each may come with its options."""
    try:
        entries = [providers] if isinstance(providers, str) else providers or ()
        return [each if isinstance(each, str) else each[0] for each in entries]
    except (LookupError, TypeError):
        raise InputError(f'providers is {providers!r}. Pass a list such as ["{CPU}"].') from None


def _parsed(source: str | os.PathLike[str] | bytes) -> Any:
    """The model. It lacks its large weights, unless it may have to be imported again."""
    name, content = ("<bytes>", source) if isinstance(source, bytes) else files.Snapshot.of(source)
    with files.blaming(name):
        model = from_onnx.parse(Outline.of(content).message)
        return from_onnx.parse(content) if squeezing.squeezes_any_axis(model.graph) else model


def _as_array(given: Any, port: Port) -> Any:
    """An input. As in ONNX Runtime, a list takes the type that the model wants."""
    if not isinstance(given, list):
        return given
    try:
        return np.array(given, numpy_dtype(port.dtype))
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"input {quoted(port.name)} cannot be made an array: {error}") from None
