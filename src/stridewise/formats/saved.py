"""Stridewise's own file: safetensors, with the graph as JSON in its metadata.

Values are numbered: the inputs, then the constants, then the nodes' results. A loop's body numbers
its own in the same way. Loading runs no code from the file, and rebuilds the graph through the same
checks as any other model.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from functools import lru_cache
from typing import Any, get_type_hints

import numpy as np

from stridewise import graph as ir
from stridewise.base.dtypes import Array
from stridewise.base.errors import InputError, ModelError
from stridewise.base.files import cache
from stridewise.base.recipe import Recipe
from stridewise.formats import tensor_file
from stridewise.formats.files import blaming, checked_path, reading, replacing
from stridewise.formats.imported import Imported, Port, nest
from stridewise.formats.typed_json import typed
from stridewise.graph import FREE, Builder, Graph, Node, Operator, Value
from stridewise.graph.limits import MAX_NESTING
from stridewise.graph.shape_rules import quoted, require

VERSION = 2
"""It added the recipe and the metadata. A model with neither is still written as version 1."""
METADATA_KEY = "stridewise"
_WINDOW = "strides dilations pads_begin pads_end"
_GRID = "axes sizes scales coordinates roi fit like_torch"
_FILTER = "mode rounding cubic_coefficient exclude_outside antialias"
OPERATORS: dict[str, tuple[type[Operator], str]] = {
    "AdaptivePool": (ir.AdaptivePool, "kind sizes"),
    "Cast": (ir.Cast, "dtype"),
    "Concat": (ir.Concat, "axis"),
    "Conv": (ir.Conv, f"{_WINDOW} groups auto_pad"),
    "ConvTranspose": (ir.ConvTranspose, f"{_WINDOW} groups auto_pad sizes"),
    "Cumulative": (ir.Cumulative, "kind axis backwards exclusive"),
    "Dequantize": (ir.Dequantize, ""),
    "Elementwise": (ir.Elementwise, "function"),
    "Expand": (ir.Expand, "shape"),
    "Flatten": (ir.Flatten, "start stop"),
    "Fourier": (ir.Fourier, "inverse onesided"),
    "Frames": (ir.Frames, "axis length step"),
    "Gather": (ir.Gather, "axis allows_negative"),
    "GatherElements": (ir.GatherElements, "follows allows_negative"),
    "GridSample": (ir.GridSample, "mode padding coordinates"),
    "GroupNorm": (ir.GroupNorm, "groups epsilon"),
    "Guard": (ir.Guard, "complaint is_refusal"),
    "If": (ir.If, ""),
    "LayerNorm": (ir.LayerNorm, "axes epsilon"),
    "Loop": (ir.Loop, "body carried"),
    "MatMul": (ir.MatMul, ""),
    "NonMaxSuppression": (ir.NonMaxSuppression, "form limit"),
    "NonZero": (ir.NonZero, ""),
    "OutsideCrop": (ir.OutsideCrop, _GRID),
    "Pad": (ir.Pad, "begin end mode value"),
    "Pool": (ir.Pool, f"kind kernel {_WINDOW} ceil count_padding auto_pad divisor"),
    "Quantize": (ir.Quantize, ""),
    "Random": (ir.Random, "kind shape dtype seed parameters"),
    "Range": (ir.Range, ""),
    "Recurrent": (ir.Recurrent, "cell backwards extras activations parameters clip couples_gates"),
    "Reduce": (ir.Reduce, "kind axes last"),
    "Reshape": (ir.Reshape, "shape copy_zeros"),
    "Resize": (ir.Resize, f"{_GRID} {_FILTER} channels_last"),
    "RoiAlign": (ir.RoiAlign, "kind sizes scale samples aligned"),
    "ScatterElements": (ir.ScatterElements, "follows allows_negative reduction"),
    "ShapeOf": (ir.ShapeOf, ""),
    "Slice": (ir.Slice, "axes starts ends steps"),
    "Softmax": (ir.Softmax, "axis log"),
    "Squeeze": (ir.Squeeze, "axes"),
    "TopK": (ir.TopK, "axis k largest"),
    "Transpose": (ir.Transpose, "permutation"),
    "Trim": (ir.Trim, ""),
    "Unsqueeze": (ir.Unsqueeze, "axes"),
}
"""The names that files use for each operator and, in their order, for its fields.

These never change, whatever the classes and fields are called. A new field goes last, with a
default that means what older files meant.
"""


def write(imported: Imported, path: str | os.PathLike[str]) -> None:
    """Saves a model. A save that fails leaves the old file whole."""
    parts = to_parts(imported)
    with replacing(path) as file:
        file.writelines(parts)


def read(path: str | os.PathLike[str]) -> Imported:
    """The model in a file, with its weights mapped from a private copy."""
    with blaming(checked_path(path)):
        with reading(path) as file:
            content = cache.pageable_copy(file)
        return from_bytes(content)


def to_bytes(imported: Imported) -> bytes:
    return b"".join(to_parts(imported))


def to_parts(imported: Imported) -> list[memoryview]:
    """A file's content, in parts that share the weights' memory."""
    graph = imported.graph
    constants = {x: x.data for x in _operands(graph) if x.data is not None}
    tensors = {str(i): _stored(data) for i, data in enumerate(constants.values())}
    description = {
        "version": 1,
        "inputs": [asdict(port) for port in imported.inputs],
        "outputs": [asdict(port) for port in imported.outputs],
        "structure": imported.structure,
        "constants": [x.shape for x in constants],
        **_encode_graph(graph, list(constants)),
    }
    if imported.recipe or imported.metadata:
        recipe = imported.recipe and asdict(imported.recipe)
        description |= {"version": VERSION, "recipe": recipe, "metadata": dict(imported.metadata)}
    description["checksum"] = _checksum(description, tensors)
    return tensor_file.encode(tensors, {METADATA_KEY: json.dumps(description)})


def from_bytes(content: bytes | memoryview) -> Imported:
    """The model in a file's content, with its weights as views of that."""
    tensors, metadata = tensor_file.decode(content)
    require(
        METADATA_KEY in metadata,
        "it holds weights but no graph. Load them into their nn.Module, and compile that.",
    )
    try:
        return _rebuild(json.loads(metadata[METADATA_KEY]), tensors)
    except tensor_file.SIGNS_OF_DAMAGE as error:
        raise ModelError("its graph is damaged") from error


def _stored(data: Array) -> Array:
    """An array in row-major order, with size 1 along the axes that it is broadcast over."""
    once = data[(*(slice(None if stride else 1) for stride in data.strides), ...)]
    return np.asarray(once, order="C")


def _checksum(description: dict[str, Any], tensors: dict[str, Array]) -> str:
    weights = (tensors[name].reshape(-1).view(np.uint8).data for name in sorted(tensors))
    return cache.digest(json.dumps(description), *weights)


def _rebuild(description: dict[str, Any], tensors: dict[str, Array]) -> Imported:
    if not 1 <= (version := typed(description["version"], int)) <= VERSION:
        raise ModelError(
            f"its format version is {version}, and this release reads up to {VERSION}. "
            "Upgrade Stridewise."
        )
    builder = Builder()
    inputs, outputs = (tuple(map(_port, description[side])) for side in ("inputs", "outputs"))
    constants = []
    for i, shape in enumerate(description["constants"]):
        data = tensors[str(i)]
        constants.append(
            builder.constant(data if list(data.shape) == shape else np.broadcast_to(data, shape))
        )
    graph = _decode_graph(description, constants)
    require(len(outputs) == len(graph.outputs), "its graph is damaged")
    nest(description["structure"], outputs)
    if (checksum := description.pop("checksum", None)) is not None:
        require(checksum == _checksum(description, tensors), "it is damaged: its checksum is wrong")
    recipe = _recipe(description.get("recipe"), outputs)
    require(not (recipe and recipe.folds) or description["structure"] == 0, "its graph is damaged")
    metadata = typed(description.get("metadata", {}), Mapping[str, str])
    return Imported(graph, inputs, outputs, description["structure"], recipe, metadata)


def _recipe(entry: Any, outputs: Sequence[Port]) -> Recipe | None:
    try:
        recipe: Recipe | None = typed(entry, Recipe | None)
    except (InputError, TypeError, OverflowError) as error:
        raise ModelError(f"its recipe is damaged: {error}") from None
    names = {port.name for port in outputs[1:]}
    for fold in recipe.folds if recipe else ():
        require(fold in names, f"its recipe is damaged: it has no fold {quoted(fold)}")
    return recipe


def _operands(graph: Graph) -> Iterator[Value]:
    for node in graph.nodes:
        yield from node.operands
        if isinstance(node.op, ir.Loop):
            yield from _operands(node.op.body)
    yield from graph.outputs


def _encode_graph(graph: Graph, constants: Sequence[Value]) -> dict[str, Any]:
    number = {value: i for i, value in enumerate((*graph.inputs, *constants, *graph.producers()))}
    nodes = [_encode_node(node, number) for node in graph.nodes]
    for node, entry in zip(graph.nodes, nodes, strict=True):
        if isinstance(node.op, ir.Loop):
            inputs = [asdict(Port.of(x.name, x)) for x in node.op.body.inputs]
            body = {"inputs": inputs, **_encode_graph(node.op.body, constants)}
            entry["attributes"]["body"] = body
    return {"nodes": nodes, "results": [number[x] for x in graph.outputs]}


def _decode_graph(description: dict[str, Any], constants: Sequence[Value], depth: int = 0) -> Graph:
    require(depth <= MAX_NESTING, f"graphs are nested more than {MAX_NESTING} deep")
    builder = Builder()
    for port in map(_port, description["inputs"]):
        shape = tuple(FREE if isinstance(size, str) else size for size in port.shape)
        builder.input(port.name, port.dtype, shape)
    values = [*builder.inputs, *constants]
    for entry in description["nodes"]:
        if entry["operator"] == "Loop":
            body = _decode_graph(entry["attributes"]["body"], constants, depth + 1)
            entry = entry | {"attributes": entry["attributes"] | {"body": body}}
        values += _decode_node(entry, values, builder)
    return builder.finish(*(values[i] for i in description["results"]))


def _encode_node(node: Node, number: dict[Value, int]) -> dict[str, Any]:
    (operator,) = (name for name, (kind, _) in OPERATORS.items() if kind is type(node.op))
    keys = {field: key for key, (field, _) in _fields(operator).items()}
    return {
        "operator": operator,
        "attributes": {key: getattr(node.op, field) for field, key in keys.items()},
        "inputs": [number[x] for x in node.inputs],
        "late": {keys[field]: number[x] for field, x in node.symbolic.items()},
        "layers": node.layers,
    }


def _decode_node(entry: dict[str, Any], values: list[Value], builder: Builder) -> Sequence[Value]:
    (kind, _), known = OPERATORS[entry["operator"]], _fields(entry["operator"])
    op = kind(**{known[k][0]: typed(item, known[k][1]) for k, item in entry["attributes"].items()})
    symbolic = {known[key][0]: values[i] for key, i in entry["late"].items()}
    inputs, layers = [values[i] for i in entry["inputs"]], typed(entry["layers"], tuple[str, ...])
    return builder.add_node(op, *inputs, layer=layers, symbolic=symbolic)


def _port(entry: dict[str, Any]) -> Port:
    shape = tuple(size if isinstance(size, str) else typed(size, int) for size in entry["shape"])
    require(all(isinstance(size, str) or size >= 0 for size in shape), "a size is negative")
    return Port(typed(entry["name"], str), typed(entry["dtype"], str), shape)


@lru_cache
def _fields(operator: str) -> dict[str, tuple[str, Any]]:
    """The name and the type of each of an operator's fields, by its key in files."""
    kind, keys = OPERATORS[operator]
    pairs = zip(keys.split(), fields(kind), strict=True)
    return {key: (field.name, get_type_hints(kind)[field.name]) for key, field in pairs}
