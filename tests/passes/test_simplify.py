"""Each rewrite happens where it should, and nowhere else, and leaves the result as it was."""

import math

import numpy as np
import pytest

from graph_tools import fitted, parse, steps
from harness import assert_close, noise
from stridewise import formats, passes
from stridewise.graph import describe, evaluate, verify

X = noise(2, 4, 7, 6)
NUMBERS = {
    "zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "sixth": 1 / 6,
    "root2": math.sqrt(2), "cubic": 0.044715, "slope": math.sqrt(2 / math.pi), "eps": 1e-3,
    "never": -math.inf,
}  # fmt: skip
WEIGHTS = {
    **{name: np.float32(number) for name, number in NUMBERS.items()},
    "w": noise(4, 4, 3, 3), "grouped": noise(4, 2, 2, 2), "m": noise(4, 4), "wide": noise(6, 6),
    "v": noise(4), "u": noise(4, seed=1) ** 2, "pair": noise(2), "row": noise(6),
    "channel": noise(4, 1, 1), "border": [0, 0, 1, 0, 0, 0, 1, 1], "space": [1, 2], "second": [1],
    "groups": [0, 2, -1], "flat": [2, -1], "whole": X.shape,
    "nhwc_border": [0, 1, 0, 0, 0, 1, 1, 0],
}  # fmt: skip
TO_LAST, TO_FIRST = "Transpose <perm = [0, 2, 3, 1]>", "Transpose <perm = [0, 3, 1, 2]>"
CENTERED = "mean = ReduceMean(x, second) d = Sub(x, mean)"
POOL = "<kernel_shape = [3, 3], strides = [2, 2]"

CASES = {
    "identities": (
        "a = Mul(x, one) b = Cast <to = 1> (a) c = Add(b, zero) d = Concat <axis = 1> (c) "
        "y = Relu(d)",
        "relu",
    ),
    "repeats": ("a = Exp(x) b = Exp(x) y = Add(a, b)", "exp add"),
    "reshapes": ("a = Reshape(x, flat) b = Reshape(a, whole) y = Relu(b)", "relu"),
    "batch norm": ("a = Conv(x, w) y = BatchNormalization(a, v, v, v, u)", "Conv"),
    "grouped transposed": (
        "a = ConvTranspose <group = 2> (x, grouped, v) b = Sub(a, channel) y = Div(b, channel)",
        "ConvTranspose",
    ),
    "a result that is read twice": (
        "a = Conv(x, w) b = Mul(a, channel) y = Add(a, b)", "Conv multiply add"
    ),
    "a scale along the width": (
        "a = Conv <pads = [1, 1, 1, 1]> (x, w) y = Mul(a, row)", "Conv multiply"
    ),
    "a constant minus the result": ("a = Conv(x, w) y = Sub(channel, a)", "Conv subtract"),
    "linear": ("a = MatMul(x, wide) b = Add(a, row) c = Mul(row, b) y = Add(c, one)", "MatMul add"),
    "silu": ("a = Sigmoid(x) y = Mul(a, x)", "silu"),
    "another's gate": ("a = Neg(x) b = Sigmoid(a) y = Mul(b, x)", "negate sigmoid multiply"),
    "mish": ("a = Softplus(x) b = Tanh(a) y = Mul(x, b)", "mish"),
    "gelu": (
        "a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)", "gelu"
    ),
    "gelu, halved first": (
        "a = Div(x, root2) b = Erf(a) c = Add(one, b) d = Mul(half, x) y = Mul(c, d)", "gelu"
    ),
    "not quite gelu": (
        "a = Div(x, two) b = Erf(a) c = Add(b, one) y = Mul(x, c)", "divide erf add multiply"
    ),
    "gelu by tanh": (
        "a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(slope, c) e = Tanh(d) "
        "f = Add(e, one) g = Mul(f, half) y = Mul(x, g)",
        "gelu_tanh",
    ),
    "hard swish": (
        "a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Mul(c, sixth)", "hard_swish"
    ),
    "hard swish by its gate": (
        "a = HardSigmoid <alpha = 0.16666667> (x) y = Mul(x, a)", "hard_swish"
    ),
    "a steeper gate": ("a = HardSigmoid(x) y = Mul(x, a)", "hard_sigmoid multiply"),
    "layer norm": (
        f"{CENTERED} a = Pow(d, two) b = ReduceMean(a, second) c = Add(b, eps) e = Sqrt(c) "
        "f = Div(d, e) g = Mul(f, channel) h = Add(g, channel) y = Conv(h, w)",
        "LayerNorm Conv",
    ),
    "a variance over other axes": (
        f"{CENTERED} a = Mul(d, d) b = ReduceMean(a, space) c = Add(b, eps) e = Sqrt(c) "
        "y = Div(d, e)",
        "Reduce subtract multiply Reduce add sqrt divide",
    ),
    "group norm": (
        "a = Reshape(x, groups) b = InstanceNormalization(a, pair, pair) s = Shape(x) "
        "c = Reshape(b, s) d = Mul(c, channel) y = Add(d, channel)",
        "GroupNorm",
    ),
    "global pool": ("y = AveragePool <kernel_shape = [7, 6]> (x)", "Reduce"),
    "nhwc": (
        f"a = {TO_LAST} (x) b = Pad(a, nhwc_border) c = {TO_FIRST} (b) d = Conv(c, w) "
        f"e = {TO_LAST} (d) f = Add(e, v) g = Relu(f) h = ReduceMean(g, space) i = Mul(g, h) "
        f"j = Concat <axis = 3> (i, g) y = {TO_FIRST} (j)",
        "Conv relu Reduce multiply Concat",
    ),
    "linear on channels": (
        f"a = {TO_LAST} (x) b = MatMul(a, m) c = Add(b, v) d = {TO_FIRST} (c) y = Add(d, x)",
        "Conv add",
    ),
    "pad, conv": ("a = Pad(x, border) y = Conv <pads = [1, 0, 0, 1]> (a, w)", "Conv"),
    "pad by ones, conv": ("a = Pad(x, border, one) y = Conv(a, w)", "Pad Conv"),
    "pad, average": (f"a = Pad(x, border) y = AveragePool {POOL}> (a)", "Pool"),
    "pad, average that leaves its own out": (
        f"a = Pad(x, border) y = AveragePool {POOL}, pads = [1, 1, 1, 1]> (a)", "Pad Pool"
    ),
    "pad, max": (f"a = Pad(x, border) y = MaxPool {POOL}> (a)", "Pad Pool"),
    "pad by -inf, max": (f"a = Pad(x, border, never) y = MaxPool {POOL}> (a)", "Pool"),
    "relu, pad, max": (f"r = Relu(x) a = Pad(r, border) y = MaxPool {POOL}> (a)", "relu Pool"),
}  # fmt: skip


@pytest.mark.parametrize("sizes", ["2, 4, 7, 6", "n, 4, h, w"])
@pytest.mark.parametrize("name", CASES)
def test_rewrite(name, sizes):
    body, expected = CASES[name]
    graph = formats.read(
        parse(f"g (float[{sizes}] x) => (float[] y) {{ {body} }}", **WEIGHTS)
    ).graph
    before = describe(graph)
    simple = passes.simplify(graph)
    verify(simple)
    assert describe(graph) == before
    assert steps(passes.specialize(simple, [X.shape])) == expected.split()
    assert_close(*evaluate(fitted(simple, X), [X]), *evaluate(graph, [X]), 1e-5)
