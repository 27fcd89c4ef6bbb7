"""The third stage: rewriting a graph of known sizes into the forms that lowering does best."""

from dataclasses import replace
from functools import partial
from itertools import permutations
from math import prod

from stridewise import graph as ir
from stridewise.base.rounding import ceil_div
from stridewise.base.tracing import estimate
from stridewise.graph import Graph, Node, Value
from stridewise.passes import narrowing, quantized
from stridewise.passes.editor import Editor, derived_once, rewrite, rewriting
from stridewise.passes.runner import run_passes
from stridewise.passes.simplifying.padding import decompose_padding

FEW_CHANNELS = 8
"""The number of output channels below which most lanes of a vector are idle."""

THIN_CHANNELS = 12
"""The most channels of a tensor that lowering keeps in planes, with vectors along the width."""

LARGE_SKIP_BYTES = 64 << 20
"""The least size at which the memory that `convolve_skip_first` saves is worth another call."""


def nest_concatenations(graph: Graph) -> Graph:
    """Makes concat(a, b, c) extend an earlier concat(a, b), so that both can share one buffer."""
    # A trie: a run of parts is numbered by its last part and the number of the run before that.
    runs: dict[tuple[int, Value], int] = {}
    earlier: dict[tuple[int, int], Value] = {}

    def extend(node: Node, editor: Editor) -> Value | None:
        if not isinstance(node.op, ir.Concat):
            return None
        axis, parts, result = node.op.axis, node.inputs, None
        numbers = [-1]
        for part in parts:
            numbers.append(runs.setdefault((numbers[-1], part), len(runs)))
        for length in range(len(parts) - 1, 1, -1):
            if prefix := earlier.get((axis, numbers[length])):
                result = editor.add(node.op, prefix, *parts[length:])
                break
        earlier[axis, numbers[-1]] = result or node.output
        return result

    return rewrite(graph, extend)


def _phases_in_channels(term: Value, stride: int, editor: Editor) -> Value:
    """A bias or weight whose output channels are repeated for each phase of the last axis."""
    if term.rank == 1:
        return editor.add(ir.Concat(0), *[term] * stride)
    fan_in, fan_out, *outer, width = term.shape
    taps, none = ceil_div(width, stride), (0,) * term.rank
    term = editor.add(ir.Pad(none, (*none[1:], taps * stride - width)), term)
    term = editor.add(ir.Reshape((fan_in, fan_out, *outer, taps, stride)), term)
    term = editor.add(ir.Transpose((0, term.rank - 1, *range(1, term.rank - 1))), term)
    return editor.add(ir.Reshape((fan_in, stride * fan_out, *outer, taps)), term)


def widen_transposed_conv(node: Node, editor: Editor) -> Value | None:
    """Trades the last axis's stride for as many times the output channels, unless both are thin."""
    op = node.op
    if not isinstance(op, ir.ConvTranspose) or op.groups > 1 or max(op.dilations) > 1:
        return None
    batch, channels, *outer, width = node.output.shape
    stride = op.strides[-1]
    if channels >= FEW_CHANNELS or stride == 1 or node.inputs[0].shape[1] <= THIN_CHANNELS:
        return None
    x, *terms = node.inputs
    terms = [
        derived_once(term, stride, partial(_phases_in_channels, term, stride, editor))
        for term in terms
    ]
    first, skipped = divmod(op.pads_begin[-1], stride)
    steps = ceil_div(skipped + width, stride)
    full = x.shape[-1] + terms[0].shape[-1] - 1
    coarse = replace(
        op,
        strides=(*op.strides[:-1], 1),
        pads_begin=(*op.pads_begin[:-1], first),
        pads_end=(*op.pads_end[:-1], full - first - steps),
    )
    y = editor.add(coarse, x, *terms)
    y = editor.add(ir.Reshape((batch, stride, channels, *outer, steps)), y)
    y = editor.add(ir.Transpose((0, *range(2, y.rank), 1)), y)
    y = editor.add(ir.Reshape((batch, channels, *outer, steps * stride)), y)
    if steps * stride == width:
        return y
    return editor.add(ir.Slice((y.rank - 1,), (skipped,), (skipped + width,), (1,)), y)


def convolve_skip_first(node: Node, editor: Editor) -> Value | None:
    """Makes conv(concat(skip, upsampled)) a sum, whose first term comes before the upsampling.

    A U-Net then holds two of its largest tensors at a time, and not three.
    """
    conv = node.op
    if not isinstance(conv, ir.Conv) or conv.groups > 1 or node.output.dtype != "float32":
        return None
    x, weight, *bias = node.inputs
    concat, parts = editor.sole_source(x)
    if concat != ir.Concat(1) or len(parts) != 2:
        return None
    cut = parts[0].shape[1]
    halves = ir.Slice((1,), (0,), (cut,), (1,)), ir.Slice((1,), (cut,), (x.shape[1],), (1,))
    for (skip, skip_half), (upsampled, upsampled_half) in permutations(
        zip(parts, halves, strict=True)
    ):
        upsampling, sources = editor.sole_source(upsampled)
        is_large = 4 * estimate(prod(skip.shape)) >= LARGE_SKIP_BYTES
        if is_large and isinstance(upsampling, ir.ConvTranspose | ir.Resize):
            add = partial(editor.add, layer=node.layers)
            weights = [
                derived_once(weight, half, partial(add, half, weight))
                for half in (skip_half, upsampled_half)
            ]
            first = add(conv, skip, weights[0], *bias)
            later = editor.add(upsampling, *sources, layer=editor.producers[upsampled].layers)
            return add(ir.Elementwise("add"), add(conv, later, weights[1]), first)
    return None


PASSES = {
    "convolve_skips_first": rewriting(convolve_skip_first),
    "widen_transposed_convs": rewriting(widen_transposed_conv),
    "decompose_padding": rewriting(decompose_padding),
    "nest_concatenations": nest_concatenations,
}


def canonicalize(
    graph: Graph, code_type: str = "uint8", has_tables: bool = True, *, narrows: bool = False
) -> Graph:
    """A specialized graph without `Pad`, `Quantize` or `Dequantize`, ready for fusion.

    The next two arguments describe the CPU, for `quantized.passes_for`. If it `narrows`, large
    activations are stored in float16 where they cannot overflow.
    """
    is_quantized = any(isinstance(node.op, ir.Quantize | ir.Dequantize) for node in graph.nodes)
    first = quantized.passes_for(code_type, has_tables) if is_quantized else {}
    if narrows:
        first["drop_cancelled_biases"] = rewriting(narrowing.drop_cancelled_bias)
    last = {"store_in_float16": narrowing.store_in_float16} if narrows else {}
    return run_passes("canonicalize", first | PASSES | last, graph)
