"""Reading PyTorch's modules, exported programs and TorchScript."""

import copy
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stridewise.errors import Error, InputError, ModelError, UnsupportedError
from stridewise.formats.from_torch.programs import describe_outputs, read_program
from stridewise.formats.imported import Imported
from stridewise.formats.refusals import QUANTIZED
from stridewise.graph import describe

TORCHSCRIPT_OPSET = 18
EVAL_FIRST = "the module is in training mode, which changes its result. Call eval() on it first."


def load(archive: BinaryIO, is_script: bool) -> nn.Module | ExportedProgram:
    with _explaining(ModelError, "PyTorch cannot read it"):
        if not is_script:
            return torch.export.load(archive)
        module: nn.Module = torch.jit.load(archive, "cpu")  # type: ignore[no-untyped-call]
        return module


def read(source: nn.Module | ExportedProgram, examples: tuple[Any, ...], dynamic: bool) -> Imported:
    if isinstance(source, ExportedProgram):
        return read_program(source)
    if not examples:
        raise InputError("a module or a TorchScript file needs an example: pass example=x.")
    examples = pytree.tree_map_only(np.ndarray, lambda x: torch.from_numpy(x.copy()), examples)
    if any(".quantized" in type(part).__module__ for part in source.modules()):
        raise UnsupportedError(QUANTIZED.strip())
    if isinstance(source, torch.jit.ScriptModule):
        return _read_script(source, examples, dynamic)
    training = [part for part in source.modules() if part.training]
    if all(type(part).__module__.startswith("torch.nn.") for part in training):
        return _read_module(source, examples, dynamic)  # its operators tell of their mode
    # Other code may branch on the mode in ways that only a second trace shows.
    with _in_eval_mode(training):
        imported = _read_module(source, examples, dynamic)
    try:
        same = describe(_read_module(source, examples, dynamic).graph) == describe(imported.graph)
    except Error:
        same = False
    if not same:
        raise UnsupportedError(EVAL_FIRST)
    return imported


@contextmanager
def _in_eval_mode(training: list[nn.Module]) -> Iterator[None]:
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


@contextmanager
def _explaining(kind: type[Error], what: str) -> Iterator[None]:
    """Turns what PyTorch, or the model's own code, raises into one of our errors."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause = "".join(filter(str.isprintable, str(error).strip().partition("\n")[0][:400]))
        raise kind(f"{what}: {type(error).__name__}: {cause}") from error


class _KeepingSizesFree(TorchFunctionMode):
    """Tracing `max_pool1d` fixes its input's length, but its form with indices does not."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.max_pool1d, nn.functional.max_pool1d):
            options = {k: v for k, v in (kwargs or {}).items() if k != "return_indices"}
            return nn.functional.max_pool1d_with_indices(*args, **options)[0]
        return func(*args, **(kwargs or {}))


def _free_axes(x: torch.Tensor) -> list[int]:
    return [axis for axis in range(x.ndim) if axis != 1]


def _read_module(module: nn.Module, examples: tuple[Any, ...], dynamic: bool) -> Imported:
    # A tensor that is passed twice must still be traced as two inputs.
    examples = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, examples)
    free = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for x in pytree.tree_leaves(examples):
        if isinstance(x, torch.Tensor):
            free[x] = dict.fromkeys(_free_axes(x), Dim.AUTO)
    settings: Any = shape_config
    with (
        _explaining(ModelError, "torch.export cannot trace the module on this example"),
        settings.patch(backed_size_oblivious=dynamic),  # or else a size of 1 could not be free
        _KeepingSizesFree() if dynamic else nullcontext(),
    ):
        program = torch.export.export(module, examples, dynamic_shapes=free if dynamic else None)
    return read_program(program, just_traced=True)


def _read_script(module: nn.Module, examples: tuple[Any, ...], dynamic: bool) -> Imported:
    """By way of PyTorch's older ONNX exporter, as `torch.export` refuses TorchScript."""
    from stridewise.formats import from_onnx

    encoded = io.BytesIO()
    with _explaining(ModelError, "the TorchScript module cannot run on this example"):
        module, examples = copy.deepcopy((module, examples))  # running may change both
        leaves, tree = pytree.tree_flatten(module(*examples))
    tensors = pytree.tree_leaves(examples)
    names = [argument.name for argument in module.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    if len(names) < len(tensors) or len(tensors) != len(examples):
        names = [f"input_{i}" for i in range(len(tensors))]
    axes = {
        name: {axis: f"{name}.shape[{axis}]" for axis in _free_axes(x)}
        for name, x in zip(names, tensors, strict=False)
        if dynamic and isinstance(x, torch.Tensor)
    }
    with _explaining(UnsupportedError, "PyTorch cannot export this TorchScript module"):
        torch.onnx.export(
            module, examples, encoded,  # type: ignore[arg-type]
            input_names=names[: len(tensors)], dynamic_axes=axes, opset_version=TORCHSCRIPT_OPSET,
            training=torch.onnx.TrainingMode.PRESERVE, do_constant_folding=False, dynamo=False,
        )  # fmt: skip
    imported = from_onnx.read(from_onnx.parse(encoded.getvalue()))
    structure, names = describe_outputs(tree, leaves)
    if len(names) != len(imported.outputs):
        raise UnsupportedError("the TorchScript module returns something other than tensors")
    outputs = tuple(replace(port, name=n) for port, n in zip(imported.outputs, names, strict=True))
    return replace(imported, outputs=outputs, structure=structure)
