"""Rules for convolution and its transpose."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from operator import methodcaller
from typing import NamedTuple, cast

from stridewise.base.dtypes import FLOATS
from stridewise.base.tracing import IndexRange, estimate
from stridewise.graph import Conv, ConvTranspose, Node
from stridewise.graph.operators.fused import as_fused
from stridewise.lowering import kernel_arguments
from stridewise.lowering.context import Context
from stridewise.lowering.convolution.choice import CANDIDATES, DIRECT, choose, planned_calls
from stridewise.lowering.convolution.direct import DirectPlan
from stridewise.lowering.convolution.problem import Problem, Window
from stridewise.lowering.kernel_arguments import three_axes
from stridewise.lowering.launch import interleaved
from stridewise.lowering.layouts import is_thin

PHASE_CANDIDATES = tuple(each for each in CANDIDATES if each.runs_phases)
PLANAR_PHASE_CANDIDATES = tuple(each for each in PHASE_CANDIDATES if each.reads_any_layout)


def lower_conv(context: Context, node: Node) -> None:
    _lower_whole(context, node, problem_of(context, node))


def _lower_whole(context: Context, node: Node, problem: Problem) -> None:
    choice = choose(context, problem.geometry)
    if not (problem.geometry.is_channels_last or choice.plan.reads_any_layout):
        problem = replace(problem, source=kernel_arguments.input_of(context, node))
        choice = choose(context, problem.geometry)
    for call in planned_calls(context, problem, choice):
        context.add(call)


def lower_conv_transpose(context: Context, node: Node) -> None:
    """Lower each phase, the outputs that are a stride apart, as a plain convolution."""
    whole = problem_of(context, node)
    whole = replace(whole, weights=whole.weights.transposed((0, 2, 1, 3, 4, 5)))
    if whole.window.strides == (1, 1, 1):
        _lower_whole(context, node, next(_phases(whole)))
        return
    in_planes = is_thin(node, context.target) and whole.geometry.writes_planes
    source_of = kernel_arguments.planar_input_of if in_planes else kernel_arguments.input_of
    whole = replace(whole, source=source_of(context, node))
    able = PLANAR_PHASE_CANDIDATES if in_planes else PHASE_CANDIDATES
    choices = [(phase, choose(context, phase.geometry, able)) for phase in _phases(whole)]
    phases = f"{len(choices)} phases"
    if isinstance(choices[0][1].plan, DirectPlan) and _phases_share_rows(whole):
        joint = replace(whole, window=Window(), phases=whole.window.strides)
        choices, phases = [(joint, choose(context, joint.geometry, [DIRECT]))], f"{phases} at once"
    calls = [call for phase, choice in choices for call in planned_calls(context, phase, choice)]
    _, *others = dict.fromkeys(choice.plan.title for _, choice in choices)
    detail = ", ".join([phases, f"{calls[0].kernel} {calls[0].detail}", *others])
    context.add(replace(interleaved(calls), kernel="transposed", detail=detail))


def _phases_share_rows(whole: Problem) -> bool:
    """Whether each pixel alone makes a box of outputs, so that one copy of it serves all phases.

    Codes need no copy, and their zero point has other terms in each phase.
    """
    strides, inputs, outputs = whole.window.strides, whole.source.first, whole.sink.view
    boxes = tuple(size * stride for size, stride in zip(inputs.shape[2:], strides, strict=True))
    windows_abut = whole.window == Window(strides, strides) and outputs.shape[2:] == boxes
    return windows_abut and whole.weights.dtype in FLOATS


def problem_of(context: Context, node: Node, *, in_place: bool = True) -> Problem:
    """Place a convolution's result, and describe it with its input as that lies."""
    fused = as_fused(node.op)
    op, (weight,) = cast(Conv | ConvTranspose, fused.core), fused.split(node.inputs)[1]
    dense = kernel_arguments.volume(context.view(weight))  # any bias is in the epilogue
    group_size = dense.shape[0] // op.groups
    weights = dense.strided(
        (op.groups, group_size, *dense.shape[1:]), (group_size * dense.strides[0], *dense.strides)
    )
    kernel = three_axes(weight.shape[2:], 1)
    spacings = zip(three_axes(op.dilations, 1), kernel, strict=True)
    dilations = three_axes([spacing if taps > 1 else 1 for spacing, taps in spacings], 1)
    window = Window(kernel, three_axes(op.strides, 1), dilations, three_axes(op.pads_begin, 0))
    source = kernel_arguments.input_of(context, node, channels_last=False)
    statistics = None
    if kernel_arguments.wants_statistics(context, node.output):
        statistics = functools.partial(kernel_arguments.new_statistics, context, node.output)
    is_transposed = isinstance(op, ConvTranspose)
    # The depthwise kernel skips pixels if it is dilated, but long rows of planes do not need it.
    has_long_rows = (
        source.first.is_unit(4) and estimate(node.output.shape[-1]) >= context.target.lanes
    )
    skips = op.groups > 1 and window.dilations[2] > 1 and not has_long_rows
    skips |= is_transposed and window.strides[2] > 1
    sink = kernel_arguments.output_of(context, node, in_place=in_place, writes_runs=not skips)
    return Problem(source, weights, sink, window, statistics)


class _Phase(NamedTuple):
    """Along one axis, some outputs of a transposed convolution, as those of a plain one."""

    outputs: IndexRange
    taps: range
    dilation: int
    pad: int


def _axis_phases(whole: Problem, axis: int) -> Iterator[_Phase]:
    kernel, stride, dilation, pad = (each[axis] for each in whole.window)
    size, common = whole.sink.view.shape[2 + axis], math.gcd(stride, dilation)
    for first in range(min(stride, size)):
        outputs = IndexRange.between(first, size, stride)
        reaching = (t for t in range(kernel) if (first + pad - t * dilation) % stride == 0)
        last = max(reaching, default=None)
        if last is None:  # nothing but the bias lands here: aim one tap past the input's end
            yield _Phase(outputs, range(1), 1, -whole.source.first.shape[2 + axis])
        else:
            taps = range(last, -1, -(stride // common))
            spacing = dilation // common if len(taps) > 1 else 1
            yield _Phase(outputs, taps, spacing, (last * dilation - first - pad) // stride)


def _phases(whole: Problem) -> Iterator[Problem]:
    for phases in itertools.product(*(_axis_phases(whole, axis) for axis in range(3))):
        outputs, taps, dilations, pads = zip(*phases, strict=True)
        kernel = three_axes([len(each) for each in taps], 1)
        yield replace(
            whole,
            weights=whole.weights.sliced(3, *taps),
            sink=whole.sink.changed(methodcaller("sliced", 2, *outputs)),
            window=Window(kernel, (1, 1, 1), three_axes(dilations, 1), three_axes(pads, 0)),
        )
