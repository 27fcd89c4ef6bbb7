"""The rule for MatMul: a pointwise convolution whose pixels are the rows of the left matrix."""

import itertools
from collections.abc import Sequence

import numpy as np

from stridewise.base.tracing import is_traced
from stridewise.graph import Node
from stridewise.graph.operators.fused import as_fused
from stridewise.lowering.context import Context
from stridewise.lowering.convolution.choice import AMX, DIRECT, choose, planned_calls
from stridewise.lowering.convolution.problem import Problem, Window
from stridewise.lowering.kernel_arguments import Input, Output
from stridewise.lowering.launch import interleaved
from stridewise.lowering.views import View, coalesce, row_major


def lower_matmul(context: Context, node: Node) -> None:
    op, result = as_fused(node.op), node.output
    ((a, *zero),), (b,), operands = op.split(node.inputs)
    batch = result.shape[:-2]
    left = context.with_unit_stride(a, a.rank - 1).broadcast_to(batch + a.shape[-2:])
    if not is_traced(b.shape[-2]):  # the two depths are equal, and a fixed one makes better code
        left = left.strided((*left.shape[:-1], b.shape[-2]), left.strides)
    right = context.view(b).broadcast_to(batch + b.shape[-2:])
    others = context.operand_views(operands, result.shape, result.rank - 1)
    output = context.place(result, row_major(result.rank), overwrites=operands)
    if a.shape[-1] == 0:  # an empty sum, as one product of zeros
        nothing = context.constant(np.zeros((), np.float32))
        left = nothing.broadcast_to((*result.shape[:-1], 1))
        right = nothing.broadcast_to((*batch, 1, b.shape[-1]))
    views = [left, output, *(each.broadcast_to(result.shape) for each in others)]
    varying = [axis for axis, size in enumerate(batch) if size > 1 and right.strides[axis]]
    shared = [axis for axis in range(result.rank - 1) if axis not in varying]
    while (rows := coalesce([each.transposed(shared) for each in views]))[0].rank > 3:
        varying.append(shared.pop(0))  # a kernel's pixels have only three axes
    *samples, matrices = coalesce([each.transposed(varying) for each in (*views, right)])
    # A schedule repeats the launches along one free axis. The others have launches of their own.
    counts = list(matrices.shape[:-1])
    free, rounds = next((axis for axis, count in enumerate(counts) if is_traced(count)), None), None
    if free is not None:
        rounds, counts[free] = counts[free], 1
        *samples, matrices = (v.drifting((rounds, v.strides[free])) for v in (*samples, matrices))
    calls = []
    for outer in itertools.product(*map(range, counts)):
        x, y, *rest = (
            _volume(_line(sample, outer), view, row)
            for sample, view, row in zip(samples, views, rows, strict=True)
        )
        line = _line(matrices, outer)
        weights = line.strided(
            (*line.shape, right.shape[-1], right.shape[-2], 1, 1, 1),
            (*line.strides, right.strides[-1], right.strides[-2], 0, 0, 0),
        )
        piece = (x, *(context.view(each).broadcast_to(x.shape) for each in zero))
        source, sink = Input(op.prologues, (piece,)), Output(op.epilogue, y, tuple(rest))
        problem = Problem(source, weights, sink, Window(), None, bool(varying), is_product=True)
        calls += planned_calls(context, problem, choose(context, problem.geometry, [AMX, DIRECT]))
    call = interleaved(calls, rounds)
    call.kernel = "matmul"
    context.add(call)


def _line(view: View, outer: Sequence[int]) -> View:
    """The view's last axis, at these places along the others. With no axes, it has one element."""
    skip = sum(place * stride for place, stride in zip(outer, view.strides, strict=False))
    return view.strided(view.shape[-1:] or (1,), view.strides[-1:] or (0,), skip)


def _volume(samples: View, matrix: View, rows: View) -> View:
    missing = 3 - rows.rank
    return samples.strided(
        (*samples.shape, matrix.shape[-1], *[1] * missing, *rows.shape),
        (*samples.strides, matrix.strides[-1], *[0] * missing, *rows.strides),
    )
