"""Plans for depthwise convolution, and for groups narrower than a vector."""

import math
from dataclasses import dataclass, replace

from stridewise.base.rounding import ceil_div
from stridewise.base.tracing import larger, smaller
from stridewise.codegen import Target
from stridewise.graph.operators.fused import CENTRED, IDENTITY, WIDENED
from stridewise.kernels.conv.depthwise import MOST_TAPS_IN_REGISTERS, Axis, Depthwise
from stridewise.kernels.conv.multiply import FLOAT32
from stridewise.kernels.machine import COSTS
from stridewise.lowering import costs
from stridewise.lowering.context import Context, PlanOptions
from stridewise.lowering.convolution import packing
from stridewise.lowering.convolution.problem import ConvPlan, Declined, Geometry, Problem
from stridewise.lowering.convolution.quantized.multiplies import integer_multiplies
from stridewise.lowering.costs import even_share
from stridewise.lowering.launch import Launch, PlannedCall

LONGEST_RUN, LONGEST_RUN_IN_PLACE = 14, 7
SHORTEST_RUN = 7
"""Fewer sums would wait for each other's multiply-adds."""
LONGEST_LINE = 112
MOST_REREADS, MOST_DILATED_REREADS = 5, 8
"""How often an input pixel may be loaded before staging it is worth the cost."""
MOST_INTERLEAVED_GROUPS = 128
"""The widest pixels whose sub-grids take turns. Wider ones are memory streams of their own."""


@dataclass(frozen=True)
class DepthwisePlan(ConvPlan):
    spec: Depthwise
    plane: tuple[int, int]
    """The most outputs of a task along height and width."""

    def calls(self, context: Context, problem: Problem) -> list[PlannedCall]:
        spec, geometry, target = self.spec, problem.geometry, context.target
        together = spec.groups_per_vector(target.lanes)
        groups, outputs, *rest = problem.weights.shape
        weights = problem.weights.reshaped((1, groups * outputs, *rest))
        if weights is None:  # a transposed convolution's groups are not neighbours
            order = (2, 3, 4, 5, 0, 1)
            dense = context.temporary(problem.weights.dtype, problem.weights.shape, order)
            dense = dense.strided(dense.shape, (outputs, 1, *dense.strides[2:]))
            context.copy(problem.weights, dense, is_conversion=False)
            weights = packing.merged(dense, (), (0, 1), (2,), (3,), (4,), (5,))
        packed = packing.pack(
            context,
            weights,
            packing.WIDTH_TAPS_LAST,
            target.lanes,
            self.multiply,
            panel_outputs=together * outputs,
        )
        vectors = ceil_div(groups, together)
        task_vectors, depth = self._cuts(geometry, target, vectors)
        lengths = (depth, *self.plane)
        blocks = [
            spec.phases_apart[axis] * ceil_div(size, spec.axes[axis].phases * lengths[axis])
            for axis, size in enumerate(geometry.outputs)
        ]
        space = [(length, count * length) for length, count in zip(lengths, blocks, strict=True)]
        launch = Launch.split(
            spec,
            [(1, geometry.samples), (task_vectors, vectors), *space],
            self.cycles,
            outermost=2,
            scratch=4 * target.lanes * spec.ring_vectors * task_vectors,
            source=problem.source.argument(),
            sink=problem.sink_argument(math.prod(blocks)),
            weights=packing.merged(packed, (packing.PANEL,)),
            pads=problem.window.pads,
        )
        return [PlannedCall(self.kernel, [launch], self.detail, problem.flops)]

    def _cuts(self, geometry: Geometry, target: Target, vectors: int) -> tuple[int, int]:
        """The vectors of groups, and the planes, that a task takes."""
        spec, planes = self.spec, ceil_div(geometry.outputs[0], self.spec.axes[0].phases)
        fitting = target.l2_bytes // 8 // max(4 * target.lanes * spec.ring_vectors, 1)
        if geometry.is_strip:
            return even_share(vectors, fitting), planes
        columns = geometry.samples * spec.axes[0].phases
        for size, length in zip(geometry.outputs[1:], self.plane, strict=True):
            columns *= ceil_div(size, length)
        columns = ceil_div(columns, spec.interleaved)
        wanted = ceil_div(costs.wanted_tasks(self.cycles / 4), columns)
        if spec.plane is None:  # whole pixels are read in the order in which they lie
            shortest = smaller(smaller(columns, 3) * spec.axes[0].taps, planes // 2)
            depth = even_share(planes, larger(planes // wanted, shortest))
            wanted = ceil_div(wanted, ceil_div(planes, depth))
            return even_share(vectors, larger(vectors // wanted, 8)), depth
        # Each cut along the depth stages some planes twice, so it comes second.
        task_vectors = even_share(vectors, smaller(fitting, larger(vectors // wanted, 4)))
        wanted = ceil_div(wanted, ceil_div(vectors, task_vectors))
        shortest = 4 * (spec.axes[0].taps - spec.axes[0].step)
        longest = larger(planes // wanted, max(shortest, 1))
        return task_vectors, even_share(planes, smaller(longest, ceil_div(planes, 2)))


def depthwise(geometry: Geometry, options: PlanOptions) -> list[ConvPlan] | Declined:
    target, widest = options.target, max(geometry.channels, geometry.out_channels)
    if geometry.groups == 1 and widest > 1:
        return Declined("there is only one group")
    exact = (each for each in integer_multiplies(geometry, target) if each.takes_codes)
    multiply = next((each for each in exact if geometry.channels % each.products == 0), FLOAT32)
    words = multiply.words(geometry.channels)
    if words > target.lanes // 2 or widest > target.lanes:
        return Declined("its groups are as wide as a vector")
    depth, height, width = (Axis(*each) for each in zip(*geometry.window[:3], strict=True))
    axes = (depth, height, width)
    sizes = [ceil_div(size, axis.phases) for size, axis in zip(geometry.outputs, axes, strict=True)]
    room = target.registers - min(width.taps, MOST_TAPS_IN_REGISTERS) - 2 - (widest > 1)
    room -= 2 * multiply.takes_codes  # for the zero point and its products
    room -= multiply.temporaries
    run = best_run(sizes[2], min(LONGEST_RUN, room))
    fused = (geometry.pieces[0].prologue, geometry.epilogue)
    spec = Depthwise(
        *fused, geometry.groups, geometry.channels, geometry.out_channels, axes, run, (1, run)
    )
    spec = replace(spec, multiply=multiply)
    if 4 * target.lanes * spec.ring_vectors > COSTS.l3_bytes:
        return Declined("its window would not fit in the cache")
    if _reads_in_place(spec):
        run = best_run(
            sizes[2], min(LONGEST_RUN if width.step == 1 else LONGEST_RUN_IN_PLACE, room)
        )
        interleaved = width.phases if geometry.groups <= MOST_INTERLEAVED_GROUPS else 1
        spec = replace(spec, run=run, plane=None, interleaved=interleaved)
    else:
        spec = _with_largest_plane(spec, target, sizes)
    plane = spec.plane or _plane_in_place(spec, target, sizes)

    vectors = geometry.samples * ceil_div(geometry.groups, spec.groups_per_vector(target.lanes))
    results = vectors * math.prod(geometry.outputs)
    shuffles = 0 if widest == 1 else COSTS.group_shuffle / width.taps
    cycles = results * words * geometry.taps * (1 / COSTS.fmas_per_cycle + shuffles)
    cycles += results * (COSTS.depthwise_store + costs.formula_cycles(geometry.epilogue))
    read = results * depth.step * height.staged(plane[0]) * width.staged(plane[1])
    cycles += read / math.prod(plane) * (COSTS.depthwise_load + costs.formula_cycles(spec.prologue))
    cycles = costs.with_imbalance(cycles, costs.wanted_tasks(cycles))
    kernel = "depthwise" if geometry.channels == 1 else "narrow groups"
    detail = f"{spec.run} pixels{'' if spec.plane else ' in place'}"
    detail += f" {multiply.input_dtype}" * multiply.takes_codes
    return [DepthwisePlan(cycles, kernel, detail, spec, plane, multiply=multiply)]


def best_run(width: int, longest: int) -> int:
    """The run of pixels that covers a row soonest. Starting one costs about as much as a pixel."""
    runs = {even_share(width, most) for most in range(min(longest, SHORTEST_RUN), longest + 1)}
    return min(runs, key=lambda run: (ceil_div(width, run) * (max(run, SHORTEST_RUN) + 1), -run))


def _reads_in_place(spec: Depthwise) -> bool:
    depth, height, width = spec.axes
    rereads = depth.taps / depth.step * height.taps / height.step
    rereads *= width.staged(LONGEST_RUN_IN_PLACE) / (LONGEST_RUN_IN_PLACE * width.step)
    is_plain = spec.group_inputs == 1 and spec.prologue in (IDENTITY, WIDENED, CENTRED)
    most = MOST_DILATED_REREADS if width.phases > 1 else MOST_REREADS
    return is_plain and rereads <= most and width.taps <= MOST_TAPS_IN_REGISTERS


def _plane_in_place(spec: Depthwise, target: Target, sizes: list[int]) -> tuple[int, int]:
    """The plane of a task whose input stays in L2 for as long as the depth taps need it."""
    depth, height, width = spec.axes
    room = target.l2_bytes // 4 // (4 * spec.groups * depth.taps * width.step * spec.interleaved)
    line = even_share(sizes[2], room // height.taps, spec.run)
    wanted = 2 + 3 * (height.taps - height.step)  # so that the halo is a small part
    return even_share(sizes[1], min(wanted, room // (line * height.step))), line


def _with_largest_plane(spec: Depthwise, target: Target, sizes: list[int]) -> Depthwise:
    """Grow the plane while one vector's ring fits in L1, along the side with the wider halo."""
    room = target.l1_bytes // (4 * target.lanes)
    while True:
        height, width = plane = spec.plane or (1, spec.run)
        taller = (even_share(sizes[1], 2 * height), width)
        wider = (height, even_share(sizes[2], min(2 * width, LONGEST_LINE), spec.run))
        planes = [each for each in (taller, wider) if each > plane]
        fitting = [each for p in planes if (each := replace(spec, plane=p)).ring_vectors <= room]
        if not fitting:
            return spec
        spec = min(fitting, key=lambda each: each.ring_vectors / math.prod(each.plane or ()))
