"""An ONNX file as other people's quantisers write it, calibrated on given inputs."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx


def _input_name(path: Path) -> str:
    return onnx.load(path).graph.input[0].name


def static(source: Path, target: Path, inputs: Sequence[np.ndarray], **options: Any) -> None:
    """ONNX Runtime's quantiser, after the preparation that its documentation asks for."""
    from onnxruntime import quantization

    name = _input_name(source)
    feeds = iter([{name: x} for x in inputs])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    for key in ("activation_type", "weight_type"):
        options[key] = quantization.QuantType[options.get(key, "QInt8")]
    options["quant_format"] = quantization.QuantFormat[options.get("quant_format", "QDQ")]
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(prepared, target, Reader(), **options)


def dynamic(source: Path, target: Path, inputs: Sequence[np.ndarray]) -> None:
    """It needs no inputs, since the file measures each activation's range as it runs."""
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)


def nncf(source: Path, target: Path, inputs: Sequence[np.ndarray]) -> None:
    import nncf

    nncf.set_log_level(logging.ERROR)
    name = _input_name(source)
    data = nncf.Dataset([{name: x} for x in inputs])
    onnx.save(nncf.quantize(onnx.load(source), data, subset_size=len(inputs)), target)


FORMS: dict[str, Callable[[Path, Path, Sequence[np.ndarray]], None]] = {
    "qdq": partial(static, per_channel=True, activation_type="QUInt8"),
    "qdq-signed": partial(static, per_channel=True),
    "qdq-unsigned": partial(static, activation_type="QUInt8", weight_type="QUInt8"),
    "qdq-7-bit": partial(static, per_channel=True, activation_type="QUInt8", reduce_range=True),
    "qoperator": partial(
        static, per_channel=True, activation_type="QUInt8", quant_format="QOperator"
    ),
    "dynamic": dynamic,
    "nncf": nncf,
}
"""`qdq` has unsigned activations and signed weights, which is the peers' fastest kind on x86."""
