"""Rules that store a convolution's result in float16, scaled so that its bound just fits."""

from functools import partial

import numpy as np

from stridewise import graph as ir
from stridewise.graph import Capability, Graph, Node, Value
from stridewise.graph.operators.fused import NormFactors, StoredCast
from stridewise.passes.editor import Editor, rewriting
from stridewise.passes.fusing import MOST_PIECES
from stridewise.passes.narrowing.bounds import Bound, bounds_of, is_large

LARGEST_STORED = 2.0**15
"""Half of float16's range, which leaves room for the error of the layer that makes the values."""
MOST_SLACK = 2.0**28
"""A looser bound would push usual values into float16's denormals."""
LEAST_PEAK, MOST_PEAK = 2.0**-40, 2.0**60
"""Within these, a step and its inverse are far from the ends of float32."""

CONVOLUTIONS = (ir.Conv, ir.ConvTranspose)


def drop_cancelled_bias(node: Node, editor: Editor) -> Value | None:
    """Leaves out a bias that an instance norm takes off again. It would use up float16's bits."""
    op = node.op
    if not isinstance(op, ir.GroupNorm) or not is_large(x := node.inputs[0]):
        return None
    conv, inputs = editor.sole_source(x)
    if op.groups not in (0, x.shape[1]) or not isinstance(conv, CONVOLUTIONS) or len(inputs) < 3:
        return None
    unbiased = editor.add(conv, *inputs[:2], layer=editor.producers[x].layers)
    return editor.add(op, unbiased, *node.inputs[1:], layer=node.layers)


def store_in_float16(graph: Graph) -> Graph:
    """Narrows the large, bounded results whose casts will be fused into layers on both sides."""
    bounds, consumers, producers = bounds_of(graph), graph.consumers(), graph.producers()

    def sole_reader(value: Value) -> Node | None:
        is_sole = len(consumers[value]) == 1 and value not in graph.outputs
        return consumers[value][0] if is_sole else None

    def is_convolved(value: Value) -> bool:
        return value in producers and isinstance(producers[value].op, CONVOLUTIONS)

    def is_split_convolution(node: Node) -> bool:
        terms = (is_convolved(x) and sole_reader(x) for x in node.inputs)
        return node.op == ir.Elementwise("add") and all(terms)

    def is_stored(node: Node, reader: Node) -> bool:
        if isinstance(reader.op, ir.GroupNorm):
            return is_convolved(node.output) or is_split_convolution(node)
        if bounds[node.output].is_relative:
            return False
        if is_split_convolution(reader):  # The later half adds the earlier in its epilogue.
            return node is min(map(producers.__getitem__, reader.inputs), key=graph.nodes.index)
        if not isinstance(node.op, ir.ConvTranspose):
            return False
        if reader.op == ir.Concat(1) and len(reader.inputs) <= MOST_PIECES:
            joined = sole_reader(reader.output)
            return joined is not None and joined.can(Capability.PIECES)
        return isinstance(reader.op, CONVOLUTIONS)

    chosen = {
        value: _shared_in_groups(bound, reader)
        for value, bound in bounds.items()
        if is_large(value) and bound.slack <= MOST_SLACK and bound.peaks.max() <= MOST_PEAK
        if (reader := sole_reader(value)) and is_stored(producers[value], reader)
    }
    return rewriting(partial(_narrow, chosen), _norm_of_stored)(graph)


def _shared_in_groups(bound: Bound, reader: Node) -> Bound:
    """The bound, made the same for those channels that a norm takes together."""
    if not isinstance(reader.op, ir.GroupNorm) or not reader.op.groups:
        return bound
    grouped = bound.peaks.reshape(reader.op.groups, -1)
    return bound._replace(peaks=np.repeat(grouped.max(axis=1), grouped.shape[1]))


def _narrow(bounds: dict[Value, Bound], node: Node, editor: Editor) -> Value | None:
    """Stores the result in units of a step for each channel, and multiplies by that again."""
    if not (bound := bounds.get(node.output)):
        return None
    peaks = np.maximum(bound.peaks, LEAST_PEAK).reshape(-1, *[1] * (node.output.rank - 2))
    step = editor.constant((peaks / LARGEST_STORED).astype(np.float32))
    if bound.is_relative:
        step = editor.apply("multiply", step, _largest_or_one(node.inputs[0], editor))
    inverse = editor.apply("reciprocal", step)
    scaled = editor.apply("multiply", editor.add(node.op, *node.inputs), inverse)
    wide = editor.add(ir.Cast("float32"), editor.add(StoredCast("float16"), scaled))
    return editor.apply("multiply", wide, step)


def _largest_or_one(x: Value, editor: Editor) -> Value:
    """Each sample's largest magnitude, or 1 if that is more."""
    largest = editor.add(ir.Reduce("max", tuple(range(1, x.rank))), editor.apply("abs", x))
    return editor.apply("maximum", largest, editor.constant(np.ones((), np.float32)))


def _norm_of_stored(node: Node, editor: Editor) -> Value | None:
    """Normalises the stored numbers themselves. Their step cancels, but for epsilon."""
    op = node.op
    if not isinstance(op, ir.GroupNorm) or not editor.arguments(node.inputs[0], "multiply"):
        return None
    wide, step = editor.arguments(node.inputs[0], "multiply")
    widening, stored = editor.source(wide)
    if widening != ir.Cast("float32") or editor.source(stored[0])[0] != StoredCast("float16"):
        return None
    factors = NormFactors(op.groups or wide.shape[1], op.epsilon)
    a, b = editor.add_node(factors, *stored, *node.inputs[1:], step)
    return editor.apply("add", editor.apply("multiply", wide, a), b)
