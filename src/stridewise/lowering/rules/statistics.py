"""Rules that turn per-channel statistics into a norm's factors, or into means."""

import math
from typing import cast

from stridewise.base.rounding import ceil_div, round_up
from stridewise.base.tracing import IndexRange, smaller
from stridewise.graph import Node, Value
from stridewise.graph.core import Capability
from stridewise.graph.operators.fused import NormFactors
from stridewise.kernels.machine import COSTS
from stridewise.kernels.reduce.statistics import (
    CombineFactors,
    CombineMeans,
    GatherPlanarStatistics,
    GatherStatistics,
)
from stridewise.lowering import costs, kernel_arguments
from stridewise.lowering.context import Context
from stridewise.lowering.kernel_arguments import flattened, is_flat
from stridewise.lowering.launch import Launch, PlannedCall
from stridewise.lowering.layouts import suits_planes
from stridewise.lowering.views import View, innermost


def lower_norm_factors(context: Context, node: Node) -> None:
    op, (x, scale, bias, *steps) = cast(NormFactors, node.op), node.inputs
    statistics, (samples, channels) = _statistics(context, x), x.shape[:2]
    shape = (2 * samples, *node.outputs[0].shape[1:])
    stacked = context.temporary("float32", shape, innermost(1, x.rank))
    for first, factor in zip((0, samples), node.outputs, strict=True):
        context.bind(factor, stacked.sliced(0, IndexRange(first, samples)))
    step, group_size = stacked.strides[0], channels // op.groups
    length = round_up(_task_channels(context, statistics), group_size)
    launch = Launch.split(
        CombineFactors(op.epsilon),
        [(1, samples), (length, channels)],
        _cycles(context, statistics),
        scratch=16 * (length + context.target.lanes),
        statistics=statistics,
        scale=context.view(scale),
        bias=context.view(bias),
        steps=context.view(steps[0]).broadcast_to(node.outputs[0].shape) if steps else None,
        factors=stacked.strided((2, samples, channels), (samples * step, *stacked.strides[:2])),
        group_size=group_size,
    )
    context.add(PlannedCall("norm factors", [launch]))


def lower_channel_means(context: Context, node: Node) -> None:
    (x,) = node.inputs
    statistics, means = _statistics(context, x), context.place(node.output, innermost(1, x.rank))
    launch = Launch.split(
        CombineMeans(of_squares=node.can(Capability.READS_VARIANCES)),
        [(1, x.shape[0]), (_task_channels(context, statistics), x.shape[1])],
        _cycles(context, statistics),
        statistics=statistics,
        means=means.transposed((0, 1)),
        pixels=math.prod(x.shape[2:]),
    )
    context.add(PlannedCall("channel means", [launch]))


def _cycles(context: Context, statistics: View) -> float:
    samples, parts, _, channels = statistics.shape
    return samples * (parts + 4) * ceil_div(channels, context.target.lanes) * COSTS.statistics_part


def _task_channels(context: Context, statistics: View) -> int:
    tasks = ceil_div(costs.wanted_tasks(_cycles(context, statistics)), statistics.shape[0])
    return round_up(ceil_div(statistics.shape[3], tasks), context.target.lanes)


def _statistics(context: Context, x: Value) -> View:
    """The statistics of `x`: those that its producer gathered, or else from a call of their own."""
    if x not in context.statistics:
        in_planes = suits_planes(x, context.target) and context.view(x).is_unit(-1)
        view = kernel_arguments.volume(context.with_unit_stride(x, -1 if in_planes else 1))
        view = flattened(view, with_samples=False) if is_flat([view], with_samples=False) else view
        pixels = math.prod(x.shape[2:])
        cycles = costs.streaming_cycles(context.target, view.bytes, view.bytes)
        parts = ceil_div(costs.wanted_tasks(cycles), x.shape[0])
        cached = max(1, context.target.l2_bytes // 4 // (4 * x.shape[1]))
        length = smaller(ceil_div(pixels, parts), cached)
        statistics = kernel_arguments.new_statistics(context, x, ceil_div(pixels, length))
        kernel = GatherPlanarStatistics() if in_planes else GatherStatistics(x.shape[1])
        cuts = [(1, x.shape[0]), (length, pixels)]
        launch = Launch.split(kernel, cuts, cycles, x=view, statistics=statistics.counting(1))
        context.add(PlannedCall("statistics", [launch]))
    return context.statistics[x].counting(1)
