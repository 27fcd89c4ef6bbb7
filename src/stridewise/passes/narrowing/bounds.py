"""Bounds on activations that hold for any input. They start at a norm, or at a small input."""

from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from stridewise import graph as ir
from stridewise.base.dtypes import Array
from stridewise.base.tracing import estimate, is_traced, pinned
from stridewise.graph import Graph, Node, Value

LARGE_BYTES = 8 << 20
"""The least size of a float32 tensor that waits for memory longer than it takes to convert it."""
MOST_GROWTH = 64
"""How many times its typical number of pixels a tensor of free sizes may have."""
STEM_GROWTH = 8
"""How many times as large as its input the result of a stem is, at the least."""
SHRINKING = ("relu", "leaky_relu", "elu", "silu", "gelu", "gelu_tanh", "mish", "hard_swish")
"""Activations that make no magnitude larger, unless by the factor that is their parameter."""


class Bound(NamedTuple):
    peaks: Array
    """For each channel, a magnitude that none of its values can pass."""
    slack: float
    """About how many times a usual value that is. Each layer loosens it."""
    is_relative: bool = False
    """Whether it holds only for inputs of its layer up to 1, and grows in step with larger ones."""


def is_large(value: Value) -> bool:
    return value.dtype == "float32" and 4 * estimate(prod(value.shape)) >= LARGE_BYTES


def bounds_of(graph: Graph) -> dict[Value, Bound]:
    """The bounds that can be proved. Those of small layers are not worth reading their weights."""
    known: dict[Value, Bound] = {}
    stems: dict[Value, Bound] = {}
    for node in graph.nodes:
        if len(node.outputs) != 1 or node.output.rank < 3 or node.symbolic:
            continue
        if bound := _bound(node, [known.get(x) for x in node.inputs]):
            known[node.output] = bound
        elif _is_stem(node) and (bound := _bound(node, _up_to_one(node))):
            stems[node.output] = bound._replace(is_relative=True)
    return known | stems


def _is_stem(node: Node) -> bool:
    """Whether it makes many channels from a few, which are then cheap to measure on each call.

    It must pad with zeros. Its results then vary by about the input's mean, however large that is.
    """
    if not isinstance(node.op, ir.Conv) or not any(pad > 0 for pad in node.op.pads_begin):
        return False
    return STEM_GROWTH * estimate(prod(node.inputs[0].shape)) <= estimate(prod(node.output.shape))


def _up_to_one(stem: Node) -> list[Bound | None]:
    x, *terms = stem.inputs
    return [Bound(np.ones(pinned(x.shape[1])), slack=1), *[None] * len(terms)]


def _bound(node: Node, inputs: list[Bound | None]) -> Bound | None:
    if isinstance(node.op, ir.GroupNorm):
        return _of_norm(node.op, *node.inputs)
    if not inputs or not (first := inputs[0]):
        return None
    terms = [x.data for x in node.inputs[1:] if x.data is not None]
    parts = [each for each in inputs if each]
    has_constants, has_bounds = len(terms) == len(inputs) - 1, len(parts) == len(inputs)
    slack = max(each.slack for each in parts)
    match node.op:
        case ir.Conv() | ir.ConvTranspose() if has_constants and is_large(node.output):
            return _of_convolution(node.op, first, *terms)
        case ir.Elementwise(function) if has_constants and function in SHRINKING:
            factor = max((float(np.abs(each).max(initial=1)) for each in terms), default=1)
            return Bound(first.peaks * factor, slack * factor) if _keeps_channels(node) else None
        case ir.Elementwise("add") if has_bounds and _keeps_channels(node):
            return Bound(first.peaks + parts[1].peaks, slack)
        case ir.Concat(1) if has_bounds:
            return Bound(np.concatenate([each.peaks for each in parts]), slack)
        case ir.Resize(mode="nearest" | "linear", roi=()) if node.can(ir.Capability.EPILOGUE):
            return first
        case ir.Pool(kind="max"):
            return first
    return None


def _keeps_channels(node: Node) -> bool:
    """Whether broadcasting neither moves nor repeats the channels of the node's activations."""
    kinds = {(x.rank, *x.shape[1:2]) for x in (*node.inputs, node.output) if x.data is None}
    return len(kinds) == 1


def _of_norm(op: ir.GroupNorm, x: Value, scale: Value, bias: Value) -> Bound | None:
    """The squares of n standardised values add up to n at most, so none passes its root."""
    pixels = prod(x.shape[2:])
    most = estimate(pixels) * (MOST_GROWTH if is_traced(pixels) else 1)
    if scale.data is None or bias.data is None or not (op.epsilon > 0 and 0 < pixels <= most):
        return None
    deviations = sqrt(most * (len(scale.data) // op.groups if op.groups else 1))
    return Bound(_magnitudes(scale.data) * deviations + _magnitudes(bias.data), deviations)


def _of_convolution(op: ir.Conv | ir.ConvTranspose, x: Bound, weight: Array, *bias: Array) -> Bound:
    totals = _magnitudes(weight).reshape(op.groups, -1, weight.shape[1], prod(weight.shape[2:]))
    pattern = "goit,gi->go" if isinstance(op, ir.Conv) else "giot,gi->go"
    peaks = np.einsum(pattern, totals, x.peaks.reshape(op.groups, -1)).ravel()
    # Terms of either sign add up to far less than their magnitudes do.
    return Bound(peaks + sum(map(_magnitudes, bias)), x.slack * sqrt(weight.size / len(peaks)))


def _magnitudes(array: Array) -> Array:
    return np.abs(array.astype(np.float64))
