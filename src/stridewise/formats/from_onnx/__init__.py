"""Reading ONNX models."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from stridewise.base.errors import ModelError, UnsupportedError
from stridewise.formats.from_onnx import converters  # noqa: F401 (they register)
from stridewise.formats.from_onnx.tensors import TensorReader, dtype_name
from stridewise.formats.from_onnx.walk import STANDARD_DOMAINS, OnnxWalk, Scope
from stridewise.formats.imported import Imported, Port, flat_structure, require_known
from stridewise.graph import FREE, Builder, Value
from stridewise.graph.shape_rules import quoted, require

NEWEST_OPSET = 29
ANONYMOUS = ("", "?", "-1", "None")
"""What exporters call a free size that has no name."""


def parse(content: bytes | memoryview) -> onnx.ModelProto:
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(bytes(content))
    except DecodeError:
        raise ModelError("it is truncated, or is not an ONNX model") from None
    return model


def read(
    model: onnx.ModelProto,
    path: Path | None = None,
    ranks: Sequence[int] = (),
    like_torch: bool = False,
    outputs: Sequence[str] = (),
    held: Mapping[bytes, memoryview] = {},
) -> Imported:
    """Imports an ONNX model. `ranks` are those of example inputs, in case it declares none.

    With `like_torch` it stands for a PyTorch module, and resizes as that would. `outputs` names
    values to give in place of the model's own outputs. `held` has the weights of an `Outline`.
    """
    require(model.graph.output, "it is truncated, or is not an ONNX model: it has no outputs")
    walk, opset = OnnxWalk(model, TensorReader(path, held=held), like_torch), _opset(model)
    weights = {tensor.name for tensor in model.graph.initializer}
    declared = [info for info in model.graph.input if info.name not in weights]
    inputs = {
        info.name: _input(walk.builder, info, ranks[i] if i < len(ranks) else None)
        for i, info in enumerate(declared)
    }
    require(len(inputs) == len(declared), "two inputs have the same name")
    wanted = _chosen(model.graph, outputs) if outputs else list(model.graph.output)
    scope = Scope(opset, ChainMap(dict(inputs)))
    results = walk.graph(model.graph, scope, [info.name for info in wanted])
    walk.refusals.raise_if_any()
    tensors = [y for y in results if isinstance(y, Value)]
    if len(tensors) < len(results):
        raise UnsupportedError("an output is a sequence, and not a tensor")
    graph = walk.builder.finish(*tensors)
    return Imported(
        graph,
        tuple(map(_port, declared, graph.inputs)),
        tuple(map(_port, wanted, graph.outputs)),
        flat_structure(len(results)),
        metadata={str(entry.key): str(entry.value) for entry in model.metadata_props},
    )


def _chosen(graph: onnx.GraphProto, names: Sequence[str]) -> list[onnx.ValueInfoProto]:
    declared = {info.name: info for info in (*graph.value_info, *graph.input, *graph.output)}
    made = (name for node in graph.node for name in node.output if name)
    require_known(names, [*made, *(each.name for each in (*graph.input, *graph.initializer))])
    return [declared.get(name, onnx.ValueInfoProto(name=name)) for name in names]


def _opset(model: onnx.ModelProto) -> int:
    if model.ir_version > onnx.IR_VERSION:
        raise ModelError(
            f"its format version {model.ir_version} is newer than the {onnx.IR_VERSION} that "
            "the installed onnx package reads. Upgrade onnx."
        )
    opsets = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    require(model.opset_import, "it is truncated, or names no opset")
    opset = opsets[0] if opsets else NEWEST_OPSET
    if opset > NEWEST_OPSET:
        raise ModelError(
            f"its opset {opset} is newer than {NEWEST_OPSET}. "
            "Upgrade Stridewise, or export with an older opset."
        )
    return opset


def _input(builder: Builder, info: onnx.ValueInfoProto, rank: int | None) -> Value:
    tensor = info.type.tensor_type
    if not info.type.HasField("tensor_type"):
        raise UnsupportedError(f"input {quoted(info.name)} is not a tensor")
    if tensor.HasField("shape"):
        dims = tensor.shape.dim
        shape = tuple(max(d.dim_value, FREE) if d.HasField("dim_value") else FREE for d in dims)
    elif rank is None:
        raise UnsupportedError(f"input {quoted(info.name)} declares no rank. Pass an example.")
    else:
        shape = (FREE,) * rank
    return builder.input(str(info.name), dtype_name(tensor.elem_type), shape)


def _port(info: onnx.ValueInfoProto, value: Value) -> Port:
    names = [str(dim.dim_param) for dim in info.type.tensor_type.shape.dim]
    return Port.of(str(info.name), value, [None if name in ANONYMOUS else name for name in names])
