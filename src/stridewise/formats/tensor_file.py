"""The safetensors container. The library would copy the weights, to read them and to write them."""

import json
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from stridewise.base.dtypes import ITEM_BYTES, Array, numpy_dtype
from stridewise.base.errors import ModelError
from stridewise.base.rounding import round_up
from stridewise.graph.shape_rules import quoted, require

_PREFIXES = {"bfloat": "BF", "float": "F", "int": "I", "uint": "U"}
DTYPES = {"BOOL": "bool"} | {
    short + name.removeprefix(long): name
    for name in ITEM_BYTES
    for long, short in _PREFIXES.items()
    if name.startswith(long)
}
_CODES = {name: code for code, name in DTYPES.items()}
MAX_HEADER_BYTES = 100_000_000  # as in the library
SIGNS_OF_DAMAGE = (
    ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError
)  # fmt: skip
"""The exceptions that come of using JSON that is not shaped as it should be."""


def looks_like(content: bytes | memoryview) -> bool:
    return content[4:9] == b"\0\0\0\0{"


def encode(tensors: Mapping[str, Array], metadata: dict[str, str]) -> list[memoryview]:
    """The parts of a file: its header, and then a view of each tensor's bytes.

    The widest elements come first, so that each tensor is aligned.
    """
    header: dict[str, Any] = {"__metadata__": metadata}
    parts, end = [], 0
    for name, array in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        span = end, (end := end + array.nbytes)
        code = _CODES[array.dtype.name]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": span}
        parts.append(array.ravel().view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    return [memoryview(len(text).to_bytes(8, "little") + text), *parts]


def decode(content: bytes | memoryview) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors, as views of the content, and the metadata."""
    require(looks_like(content), "it is not a file that Model.save wrote. Try compile().")
    start = 8 + int.from_bytes(content[:8], "little")
    require(start <= MAX_HEADER_BYTES, f"its header has more than {MAX_HEADER_BYTES} bytes")
    require(start <= len(content), "it is truncated")
    try:
        header = json.loads(bytes(content[8:start]))
        metadata = dict(header.pop("__metadata__", None) or {})
        data = np.frombuffer(content, np.uint8)[start:]
        return {name: _view(data, name, **entry) for name, entry in header.items()}, metadata
    except SIGNS_OF_DAMAGE as error:
        raise ModelError("its header is damaged") from error


def _view(data: Array, name: str, dtype: str, shape: list[int], data_offsets: list[int]) -> Array:
    begin, end = data_offsets
    require(0 <= begin <= end <= len(data), "it is truncated")
    fits = all(type(size) is int and size >= 0 for size in shape)
    if not fits or end - begin != prod(shape) * ITEM_BYTES[DTYPES[dtype]]:
        raise ModelError(f"the size of the weight {quoted(name)} disagrees with its shape")
    view = data[begin:end].view(numpy_dtype(DTYPES[dtype])).reshape(shape)
    return view if view.flags.aligned else view.copy()
