"""ONNX's element types and stored tensors, external data included."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from stridewise.base.dtypes import ITEM_BYTES, Array, numpy_dtype
from stridewise.base.errors import ModelError, UnsupportedError
from stridewise.formats.files import CHANGED, stamp
from stridewise.formats.onnx_outline import TOKEN_BYTES
from stridewise.graph.limits import MAX_CONSTANT_BYTES, MAX_ELEMENTS, MAX_RANK
from stridewise.graph.shape_rules import quoted, require

_SPELLINGS = {"float32": "FLOAT", "float64": "DOUBLE"}
DTYPES = {getattr(TensorProto, _SPELLINGS.get(name, name.upper())): name for name in ITEM_BYTES}


def dtype_name(code: int) -> str:
    if code in DTYPES:
        return DTYPES[code]
    require(code > 0 and code in TensorProto.DataType.values(), f"{code} is not an element type")
    raise UnsupportedError(
        f"tensors of {TensorProto.DataType.Name(code).lower()} are not supported"
    )


@dataclass(frozen=True)
class TensorReader:
    model_path: Path | None
    """The file that external data lies beside."""
    stamps: dict[Path, tuple[int, ...]] = field(default_factory=dict, compare=False)
    """Each file's `stamp` when it was first read, so that all weights are of one version."""
    held: Mapping[bytes, memoryview] = field(default_factory=dict, compare=False)
    """The weights that an `Outline` has left out."""

    def __call__(self, proto: TensorProto) -> Array:
        """The tensor's data, which outlives the proto."""
        what = f"the weight {quoted(proto.name)}"
        dtype, shape = dtype_name(proto.data_type), tuple(proto.dims)
        require(len(shape) <= MAX_RANK, f"{what} has rank {len(shape)}; the limit is {MAX_RANK}")
        possible = min(shape, default=0) >= 0 and prod(filter(None, shape)) <= MAX_ELEMENTS
        require(possible, f"{what} has the impossible shape {list(shape)}")
        size = prod(shape) * ITEM_BYTES[dtype]
        if size > MAX_CONSTANT_BYTES:
            raise ModelError(f"{what} has {size} bytes; the limit is {MAX_CONSTANT_BYTES}")
        mismatch = ModelError(f"the size of {what} disagrees with its shape {list(shape)}")
        data: Any
        if proto.data_location == TensorProto.EXTERNAL:
            data = self._external(proto, size, what)
        elif proto.HasField("raw_data"):
            data = proto.raw_data
            data = self.held.get(data, data) if len(data) == TOKEN_BYTES else data
        else:
            try:
                return numpy_helper.to_array(proto).astype(numpy_dtype(dtype), copy=False)
            except ValueError:
                raise mismatch from None
        if len(data) != size:
            raise mismatch
        if dtype == "bool":
            return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
        return np.frombuffer(data, numpy_dtype(dtype)).reshape(shape)

    def _external(self, proto: TensorProto, size: int, what: str) -> bytes:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        where = f"the external data {quoted(location)} of {what}"
        if self.model_path is None:
            raise ModelError(f"{where} cannot be found from bytes. Pass the model's path.")
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
            require(length == size, f"the size of {what} disagrees with its shape")
            path = (self.model_path.parent / location).resolve()
            # Download caches link a model and its data to two files in one other folder.
            folders = self.model_path.parent.resolve(), self.model_path.resolve().parent
            require(
                any(map(path.is_relative_to, folders)), f"{where} is outside the model's folder"
            )
            require(path.is_file(), f"{where} is missing. Put it beside the model.")
            require(0 <= offset <= path.stat().st_size - size, f"{where} is truncated")
            before = {each: stamp(each) for each in (self.model_path, path)}
            with path.open("rb") as file:
                file.seek(offset)
                data: bytes = file.read(size)
            for each, seen in before.items():
                is_same = self.stamps.setdefault(each, seen) == stamp(each)
                require(is_same, f"{quoted(each.name)} {CHANGED}")
            return data
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(f"{where} cannot be read ({type(error).__name__})") from None
