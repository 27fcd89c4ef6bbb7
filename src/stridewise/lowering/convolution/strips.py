"""Runs a few convolutions in a row strip by strip, so that what passes between them stays in cache.

A task takes one box of the last layer's output, as wide as the image, and runs each layer on just
what that box needs, with the kernels that would have run the whole layers.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import ceil_div, round_up
from stridewise.base.tracing import IndexRange, estimate, is_traced, larger, largest, smaller
from stridewise.codegen import CACHE_LINE, Target
from stridewise.codegen.kernel import SCRATCH_BASE
from stridewise.kernels.machine import COSTS
from stridewise.lowering import costs
from stridewise.lowering.context import Context
from stridewise.lowering.convolution.choice import choose
from stridewise.lowering.convolution.problem import ConvPlan, Geometry, Problem
from stridewise.lowering.costs import even_share
from stridewise.lowering.kernel_arguments import Input
from stridewise.lowering.launch import Batch, Launch, PlannedCall, Schedule
from stridewise.lowering.views import Buffer, View, new_view

Box = tuple[IndexRange, IndexRange]
"""The ranges of a strip along depth and height."""
Flags = tuple[bool, bool]

MOST_STRIPS = 64
"""The most strips of one sample. Each costs some time to lower."""
SPARE_PIXELS = 32
"""The room after a strip, for a register tile that hangs over its end."""


class Strips(NamedTuple):
    saving: float
    """The cycles that strips save over running the layers one after the other."""
    sizes: tuple[int, int]
    """The depth and height of a box of the last output."""


def best_strips(target: Target, problems: Sequence[Problem], plans: Sequence[ConvPlan]) -> Strips:
    """The size of strip that saves the most. `plans` are for the layers by themselves."""
    outputs = problems[-1].geometry.outputs
    lengths = [{even_share(size, max(size >> n, 1)) for n in range(7)} for size in outputs[:2]]
    apart = cycles_apart(target, problems, plans)
    return max(
        Strips(apart - _cycles_in_strips(target, problems, plans, sizes), sizes)
        for sizes in itertools.product(lengths[0], lengths[1])
    )


def cycles_apart(target: Target, problems: Sequence[Problem], plans: Sequence[ConvPlan]) -> float:
    """The time to run the layers one after the other, with the traffic between them."""
    return sum(plan.cycles for plan in plans) + sum(
        _traffic(target, each.sink.view.bytes, each.sink.view.bytes * 2) for each in problems[:-1]
    )


def _traffic(target: Target, size: float, footprint: float) -> float:
    return COSTS.exposed_share * costs.streaming_cycles(target, 2 * size, footprint)


def _cycles_in_strips(
    target: Target, problems: Sequence[Problem], plans: Sequence[ConvPlan], sizes: tuple[int, ...]
) -> float:
    last = problems[-1].geometry
    counts = [ceil_div(whole, size) for whole, size in zip(last.outputs, sizes, strict=False)]
    if math.prod(counts) > MOST_STRIPS:
        return math.inf
    strips = last.samples * math.prod(counts)
    middle = [IndexRange(n // 2 * size, size) for n, size in zip(counts, sizes, strict=True)]
    boxes = _boxes(problems, (middle[0], middle[1]))
    shares = [
        depth.length * height.length / (math.prod(each.geometry.outputs[:2]) * last.samples)
        for each, (depth, height) in zip(problems, boxes, strict=True)
    ]
    passed = sum(each.sink.view.bytes * n for each, n in zip(problems[:-1], shares, strict=False))
    weights = sum(each.weights.bytes for each in problems)
    footprint = passed + weights
    if footprint > target.l2_bytes // 2:  # then it competes with the other cores' strips
        footprint *= 2 * COSTS.cores
    work = sum(map(_box_cycles, problems, plans, boxes))
    work += _traffic(target, passed + weights / 2, footprint) + COSTS.strip * len(problems)
    calls_saved = len(problems) * COSTS.cores * COSTS.call
    return costs.for_any_host(work * strips, strips) - calls_saved


def _box_cycles(problem: Problem, plan: ConvPlan, box: Box) -> float:
    """A layer's share of its whole cost, and the reading of a halo that others read too."""
    geometry = problem.geometry
    outputs = math.prod(
        round_up(span.length, step) for span, step in zip(box, plan.grain, strict=False)
    )
    share = outputs / (geometry.samples * math.prod(geometry.outputs[:2]))
    reached = math.prod(span.length for span in _reach(problem, box))
    halo = reached / (geometry.samples * math.prod(geometry.inputs[:2])) - share
    reread = max(halo, 0) * problem.source.first.bytes
    return plan.cycles * share + reread / COSTS.l3_bytes_per_cycle


def _boxes(problems: Sequence[Problem], last: Box, inner: Flags = (False, False)) -> list[Box]:
    """For each layer, the part of its output that a box of the last one's depends on."""
    boxes = [last]
    for problem in problems[:0:-1]:
        boxes.append(_reach(problem, boxes[-1], inner))
    return boxes[::-1]


def _reach(problem: Problem, box: Box, inner: Flags = (False, False)) -> Box:
    """The part of the input that these outputs read. It is never empty.

    Along an `inner` axis, they are known to read no padding.
    """

    def along(axis: int) -> IndexRange:
        kernel, stride, dilation, pad = (each[axis] for each in problem.window)
        first = box[axis].start * stride - pad
        last = box[axis].last * stride - pad + (kernel - 1) * dilation
        if not inner[axis]:
            end = problem.geometry.inputs[axis] - 1
            first = min(max(first, 0), end)
            last = smaller(max(last, first), end)
        return IndexRange(first, last + 1 - first)

    return along(0), along(1)


class _Stretch(NamedTuple):
    """Along one axis, a strip's outputs. With `repeats`, it is the first of so many alike."""

    outputs: IndexRange
    repeats: int | None = None


def _stretches(problems: Sequence[Problem], axis: int, size: int) -> list[_Stretch]:
    """Cut an axis into strips of about this size.

    A traced axis has a first strip and a last, which take all padding, and any number between.
    """
    whole = problems[-1].geometry.outputs[axis]
    if not is_traced(whole):
        return [_Stretch(IndexRange(n, min(size, whole - n))) for n in range(0, whole, size)]
    before = after = 0  # the outputs at each end that depend on padding
    for problem in problems:
        kernel, stride, dilation, pad = (each[axis] for each in problem.window)
        outputs, inputs = problem.geometry.outputs[axis], problem.geometry.inputs[axis]
        clean = (inputs - after + pad - (kernel - 1) * dilation - 1) // stride + 1
        before, after = ceil_div(before + pad, stride), outputs - clean
    head, tail = larger(before, max(size, 2)), larger(after, max(size // 2, 2))
    if size >= estimate(whole) or whole < head + tail:
        return [_Stretch(IndexRange(0, whole))]
    count = (whole - head - tail) // size
    rest = IndexRange(head + count * size, whole - head - count * size)
    return [_Stretch(IndexRange(0, head)), _Stretch(IndexRange(head, size), count), _Stretch(rest)]


def strip_call(
    context: Context, problems: Sequence[Problem], sizes: tuple[int, int]
) -> PlannedCall:
    """The call with a task for each strip. Its schedule has a round for each sample."""
    buffers = [Buffer(SCRATCH_BASE) for _ in problems[:-1]]
    kinds = list(itertools.product(*(_stretches(problems, a, sizes[a]) for a in (0, 1))))
    strips = [list(_strip(problems, buffers, stretches)) for stretches in kinds]
    plans = [choose(context, _common_geometry(layer)) for layer in zip(*strips, strict=True)]
    launches: list[Launch] = []
    batches = []
    for strip, stretches in zip(strips, kinds, strict=True):
        batches.append(Batch(range(len(launches), len(launches) + len(strip)), _repeats(stretches)))
        launches += (
            choice.plan.calls(context, each)[0].launches[0]
            for choice, each in zip(plans, strip, strict=True)
        )
    top = largest(launch.scratch_bytes for launch in launches)
    for buffer in buffers:
        buffer.offset = round_up(top, CACHE_LINE)
        top = buffer.offset + buffer.size
    launches[0] = replace(launches[0], scratch_bytes=top)
    detail = f"{sizes[0]}x{sizes[1]} rows: " + ", ".join(each.plan.title for each in plans)
    schedule = Schedule(batches, rounds=problems[-1].geometry.samples)
    return PlannedCall("strips", launches, detail, sum(each.flops for each in problems), schedule)


def _repeats(stretches: Sequence[_Stretch]) -> tuple[int, int]:
    depth, height = (1 if each.repeats is None else each.repeats for each in stretches)
    return depth, height


def _common_geometry(problems: Sequence[Problem]) -> Geometry:
    """The largest strip's geometry, with only what holds for all, so that one plan serves them."""
    geometries = [problem.geometry for problem in problems]
    most = max(geometries, key=lambda each: estimate(each.pixels))
    is_readable = all(each.readable_as and each.may_overread for each in geometries)
    return most._replace(
        is_matrix=all(each.is_matrix for each in geometries),
        writes_matrix=all(each.writes_matrix for each in geometries),
        readable_as=most.readable_as if is_readable else None,
    )


def _strip(
    problems: Sequence[Problem], buffers: Sequence[Buffer], stretches: Sequence[_Stretch]
) -> Iterator[Problem]:
    """The layers, cut down to one box of the first sample. Their views drift to the others."""
    depth, height = stretches
    box, inner = (
        (depth.outputs, height.outputs),
        (depth.repeats is not None, height.repeats is not None),
    )
    rounds = (problems[-1].geometry.samples, *_repeats(stretches))

    def statistics(parts: int) -> View:
        """The first repeat's part of the statistics, with room for all."""
        make = cast(Callable[[int], View], problems[-1].new_statistics)
        room = make(parts * rounds[1] * rounds[2])
        steps = (room.strides[0], room.strides[1] * parts * rounds[2], room.strides[1] * parts)
        first = room.sliced(0, range(1), IndexRange(0, parts))
        return first.drifting(*zip(rounds, steps, strict=True))

    def cropping(part: Box, layer: int) -> Callable[[View], View]:
        """What crops the views that this layer reads, or that the one before it writes."""
        scales = (math.prod(each.window.strides[a] for each in problems[layer:]) for a in (0, 1))
        steps = (1, *(span.length * scale for span, scale in zip(box, scales, strict=True)))
        loops = list(zip(rounds, (0, 2, 3), steps, strict=True))
        return lambda view: (
            view.sliced(0, range(1))
            .sliced(2, *part)
            .drifting(*((count, view.strides[axis] * step) for count, axis, step in loops))
        )

    passed: View | None = None
    layers = zip(problems, _boxes(problems, box, inner), (*buffers, None), strict=True)
    for layer, (problem, outputs, buffer) in enumerate(layers):
        inputs = _reach(problem, outputs, inner)
        source = problem.source.changed(cropping(inputs, layer))
        if passed is not None:
            source = Input(source.prologues, ((passed, *source.views[0][1:]),))
        sink = problem.sink.changed(cropping(outputs, layer + 1))
        if buffer is not None:
            passed = _in_scratch(sink.view, buffer)
            sink = replace(sink, view=passed)
        _, strides, _, pads = problem.window
        before = [pads[a] - outputs[a].start * strides[a] + inputs[a].start for a in (0, 1)]
        own_statistics = statistics if problem.new_statistics else None
        window = problem.window._replace(pads=(before[0], before[1], pads[2]))
        yield Problem(source, problem.weights, sink, window, own_statistics, is_strip=True)


def _in_scratch(like: View, buffer: Buffer) -> View:
    """A channels-last view of this shape, in a buffer that grows to hold it."""
    pitch = max(like.strides[4], like.shape[1])
    dense = new_view(like.dtype, like.shape, (0, 2, 3, 4, 1), pitch)
    spare = SPARE_PIXELS * pitch * ITEM_BYTES[like.dtype]
    buffer.size = larger(buffer.size, dense.buffer.size + spare)
    return replace(dense, buffer=buffer)
