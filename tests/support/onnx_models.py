"""Small ONNX models, written in ONNX's text syntax."""

import numpy as np
import onnx

import harness
from harness import noise

WIDE = 6000  # enough channels for the weights to be mapped from a file


def parse(text, **weights):
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model


def conv_model(sizes="1, 5, 9, 11", width=7):
    """A 3x3 convolution from 5 channels, and a ReLU."""
    return parse(
        f"""net (float[{sizes}] x) => (float[?, {width}, ?, ?] y) {{
            sums = Conv(x, weight)
            y = Relu(sums)
        }}""",
        weight=noise(width, 5, 3, 3),
    )


def conv_reference(x, width=7):
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(x, np.float64), (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, noise(width, 5, 3, 3)).clip(0)


def two_way_model():
    return parse(
        """net (float[n, 3] a, float[n, 3] b) => (float[n, 3] total, float[n, 3] gap) {
            total = Add(a, b)
            gap = Sub(a, b)
        }"""
    )


def assert_close(actual, expected):
    harness.assert_close(np.asarray(actual), expected, tolerance=2e-5)
