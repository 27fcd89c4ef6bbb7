"""The plan that runs a pointwise layer inside the depthwise layer that follows it."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import ceil_div, round_up
from stridewise.codegen import Target
from stridewise.graph.operators.fused import CENTRED, IDENTITY, WIDENED, Formula, Instruction
from stridewise.kernels.conv.depthwise import MOST_TAPS_IN_REGISTERS, Axis
from stridewise.kernels.conv.expanded_depthwise import ExpandedDepthwise, Expansion
from stridewise.kernels.conv.multiply import FLOAT32, INT16, UINT8, Multiply
from stridewise.kernels.conv.register_tile import TileShape
from stridewise.kernels.machine import COSTS
from stridewise.lowering import costs
from stridewise.lowering.context import Context
from stridewise.lowering.convolution import packing, tiles
from stridewise.lowering.convolution.depthwise import LONGEST_RUN, best_run
from stridewise.lowering.convolution.problem import Geometry, Problem
from stridewise.lowering.convolution.quantized.multiplies import integer_multiplies, zero_terms
from stridewise.lowering.costs import even_share
from stridewise.lowering.kernel_arguments import Input
from stridewise.lowering.launch import Launch, PlannedCall
from stridewise.lowering.strided import map_launch
from stridewise.lowering.views import View, innermost, new_view

HALVINGS = (6, 6, 4)
"""How often each axis may be halved to make a box."""
NARROW_PANELS = (2, 3)
"""Widths of register tile, in vectors, that are tried beside the fastest."""
LONG_STAY_PIXELS = 1024
"""The pixels of a walk at which one wait for its weights costs little."""
TO_INT16 = Formula(1, (Instruction("cast", (0,), "int16"),))


class Cut(NamedTuple):
    """A way to share the work among tasks."""

    cycles: float
    box: tuple[int, ...]
    """The most outputs of a task along each axis."""
    panels: int
    tile: TileShape


@dataclass(frozen=True)
class ExpandedPlan:
    cycles: float
    spec: ExpandedDepthwise
    cut: Cut
    is_one_plane: bool
    """Whether an image's rows are the height, so that a register tile runs on into the next."""

    def call(self, context: Context, first: Problem, second: Problem) -> PlannedCall:
        spec, lanes, tile = self.spec, context.target.lanes, self.cut.tile
        pointwise = packing.pack(
            context, first.weights, packing.TAPS_THEN_INPUTS, tile.columns * lanes, tile.multiply
        )
        taps = second.weights.transposed((1, 0, 2, 3, 4, 5))
        depthwise = packing.pack(context, taps, packing.WIDTH_TAPS_LAST, lanes)
        source, sink, pads = first.source.first, second.sink, second.window.pads
        if source.dtype != tile.multiply.input_dtype:
            source = _widened(context, first.source)
        if self.is_one_plane:
            source, sink, pads = (
                _as_plane(source),
                sink.changed(_as_plane),
                (pads[1], pads[0], pads[2]),
            )
        operands = (*first.sink.operands, *second.source.views[0][1:])
        samples, _, *sizes = sink.view.shape
        box = list(map(even_share, sizes, self.cut.box, (1, *spec.block)))
        ring = spec.axes[0].taps * math.prod(spec.staged_plane(*self.cut.box[1:]))
        launch = Launch.split(
            spec,
            [
                (1, samples),
                *zip(box[1:], sizes[1:], strict=True),
                (self.cut.panels, pointwise.shape[packing.PANEL]),
                (box[0], sizes[0]),
            ],
            self.cycles,
            scratch=4 * lanes * ring * tile.columns * self.cut.panels,
            source=source.fixing(4),
            pointwise=packing.merged(pointwise, (packing.PANEL,)),
            zero_terms=zero_terms(context, first, tile.multiply, tile.columns * lanes),
            operands=tuple(each.transposed((0, 1)) for each in operands),
            depthwise=packing.merged(depthwise, (packing.PANEL,)),
            sink=second.sink_argument(math.prod(map(ceil_div, sizes, (1, *box[1:]))), sink),
            pads=pads,
        )
        overread = tile.rows * source.strides[4] * ITEM_BYTES[source.dtype]
        detail = f"{tile}, {spec.block[0]}x{spec.block[1]} pixels"
        launches = [replace(launch, overread_bytes=overread)]
        return PlannedCall("expanded depthwise", launches, detail, first.flops + second.flops)


def _widened(context: Context, codes: Input) -> View:
    """A copy of the codes in int16, less their zero point. It is small beside their expansion."""
    shape = codes.first.shape
    wide = new_view("int16", shape, innermost(1, len(shape)), round_up(shape[1], INT16.products))
    formula = codes.prologues[0].followed_by(TO_INT16)
    context.add(PlannedCall("widen", [map_launch(context.target, formula, codes.views[0], wide)]))
    return wide


def _as_plane(view: View) -> View:
    return view.transposed((0, 1, 3, 2, 4))


def expanded_plan(
    target: Target, first: Problem, second: Problem, multiply: Multiply
) -> ExpandedPlan | None:
    """The cheapest way to run both layers in one kernel, if it takes them.

    `multiply` is what the first would use by itself. It stays if the input is stored for it.
    Codes that cannot be multiplied as they are get widened to int16 first.
    """
    pointwise, depthwise = first.geometry, second.geometry
    kernel, strides, dilations, _ = depthwise.window
    if multiply.step_words > 1:  # Those CPUs' vectors multiply bytes quickly, but not bfloat16.
        multiply = UINT8 if multiply.takes_codes else FLOAT32
    wide = [each for each in integer_multiplies(pointwise, target) if not each.takes_codes]
    if multiply.rewrites_rows or pointwise.readable_as != multiply.input_dtype:
        multiply = wide[0] if wide else FLOAT32
    is_readable = pointwise.readable_as == multiply.input_dtype and pointwise.may_overread
    is_expansion = (
        pointwise.groups == 1
        and (pointwise.is_matrix if multiply in wide else is_readable)
        and not any(any(each.strides[2:]) for each in first.sink.operands)
    )
    is_depthwise = (
        depthwise.channels == depthwise.out_channels == 1
        and depthwise.pieces[0].prologue in (IDENTITY, WIDENED, CENTRED)
        and dilations == (1, 1, 1)
        and all(stride <= taps for stride, taps in zip(strides, kernel, strict=True))
        and kernel[2] <= MOST_TAPS_IN_REGISTERS
    )
    if not (is_expansion and is_depthwise):
        return None
    typical = depthwise.size_class()
    plan = _cheapest(target, pointwise.size_class(), typical, multiply)
    cycles = depthwise.pixels * (plan.cycles / typical.pixels)
    if multiply in wide:
        vectors = pointwise.pixels * ceil_div(pointwise.channels, target.lanes)
        cycles += vectors * COSTS.depthwise_load + COSTS.cores * COSTS.call
    return replace(plan, cycles=cycles)


@functools.lru_cache(maxsize=4096)
def _cheapest(
    target: Target, pointwise: Geometry, depthwise: Geometry, multiply: Multiply
) -> ExpandedPlan:
    is_image = depthwise.inputs[1] == depthwise.outputs[1] == depthwise.window.kernel[1] == 1
    ways = (False, True) if is_image else (False,)
    plans = (_Estimate(target, pointwise, depthwise, multiply, way).plan() for way in ways)
    return min(plans, key=lambda plan: plan.cycles)


class _Estimate:
    def __init__(
        self,
        target: Target,
        pointwise: Geometry,
        depthwise: Geometry,
        multiply: Multiply,
        is_one_plane: bool,
    ) -> None:
        self.target, self.pointwise, self.depthwise = target, pointwise, depthwise
        self.multiply, self.is_one_plane = multiply, is_one_plane
        self.between = pointwise.epilogue.followed_by(depthwise.pieces[0].prologue)
        order = (1, 0, 2) if is_one_plane else (0, 1, 2)
        self.axes = tuple(Axis(*(each[axis] for each in depthwise.window[:3])) for axis in order)
        self.inputs = [depthwise.inputs[axis] for axis in order]
        self.outputs = [depthwise.outputs[axis] for axis in order]
        self.vectors = ceil_div(depthwise.groups, target.lanes)
        room = min(LONGEST_RUN, target.registers - self.axes[2].taps - 2)
        run = best_run(self.outputs[2], room)
        self.block = (even_share(self.outputs[1], room // run), run)
        self.pixel_bytes = 4 * multiply.words(pointwise.channels)
        self.weight_bytes = self.vectors * target.lanes * self.pixel_bytes

    def plan(self) -> ExpandedPlan:
        target, steps = self.target, (1, *self.block)
        lengths = [
            {even_share(size, round_up(size, step) >> n, step) for n in range(most)}
            for size, step, most in zip(self.outputs, steps, HALVINGS, strict=True)
        ]
        cut = best = min(self._cuts(lengths, COSTS.cores), key=_cheapness)
        if target.cores > COSTS.cores:  # The kernel stays, and so does the order of all sums.
            if self.depthwise.has_statistics:
                lengths[1:] = ({length} for length in best.box[1:])
            cut = min(self._cuts(lengths, target.cores, best.tile), key=_cheapness)
        walk = self._staged((self.outputs[0], *best.box[1:]))
        pixels, tile = math.ceil(math.prod(walk)), best.tile
        expansion = Expansion(
            self.pointwise.channels,
            self.depthwise.groups,
            self.between,
            tile,
            tiles.prefetches(target, tile, pixels, self.weight_bytes) * (pixels < LONG_STAY_PIXELS),
        )
        spec = ExpandedDepthwise(expansion, self.depthwise.epilogue, self.axes, self.block)
        return ExpandedPlan(best.cycles, spec, cut, self.is_one_plane)

    def _staged(self, box: Sequence[int]) -> list[float]:
        """The inputs of an average box along each axis, with its halo."""
        counts = map(ceil_div, self.outputs, box)
        return [
            max(size + (count - 1) * (axis.taps - axis.step), 1) / count
            for size, axis, count in zip(self.inputs, self.axes, counts, strict=True)
        ]

    def _cuts(
        self, lengths: Sequence[set[int]], cores: int, tile: TileShape | None = None
    ) -> Iterator[Cut]:
        """Each cut into boxes of these lengths, with its cost on so many cores."""
        finishing = COSTS.store + costs.formula_cycles(self.between)
        for face in itertools.product(*lengths[1:]):
            box = (self.outputs[0], *face)
            boxes = self.depthwise.samples * math.prod(map(ceil_div, self.outputs, box))
            planes, rows, columns = self._staged(box)
            is_joined = box[2] >= self.outputs[2]
            line = math.ceil(rows * columns if is_joined else columns)
            lines = boxes * planes * (1 if is_joined else rows)
            product = (line, self.vectors, self.pointwise.channels)
            for own in [tile] if tile else self._tiles(line):
                expanding = lines * tiles.product_cycles(own, *product, finishing)
                halo = expanding * (self.axes[0].taps - self.axes[0].step) / planes
                panels = ceil_div(self.vectors, own.columns)
                for count in {ceil_div(panels, 1 << halvings) for halvings in range(8)}:
                    readings = ceil_div(panels, count)
                    work = self._with_traffic(expanding + self._window_cycles, box, boxes, readings)
                    walks = boxes * readings
                    cycles, depth = min(
                        (self._in_stretches(work, halo, walks, n, cores), n) for n in lengths[0]
                    )
                    yield Cut(cycles, (depth, *face), count, own)

    def _tiles(self, pixels: int) -> set[TileShape]:
        """The fastest tile for a line of pixels, and narrow ones, whose rings are smaller."""
        widths = {min(self.vectors, most) for most in (self.vectors, *NARROW_PANELS)}
        depth = self.pointwise.channels
        return {tiles.best_tile(self.target, pixels, n, depth, self.multiply) for n in widths}

    def _in_stretches(self, work: float, halo: float, walks: int, planes: int, cores: int) -> float:
        """The time if each task takes so many planes of a walk through the depth.

        A thread that takes over another's walk makes its halo again. All walks' cost `halo`.
        """
        tasks = walks * ceil_div(self.outputs[0], planes)
        handovers = min(tasks - walks, COSTS.handovers * cores)
        work += handovers * halo / walks + tasks * COSTS.expanded_task
        return costs.with_imbalance(work, tasks, cores)

    @functools.cached_property
    def _window_cycles(self) -> float:
        """The time of the depthwise layer."""
        layer, outputs = self.depthwise, map(round_up, self.outputs, (1, *self.block))
        each = layer.taps / COSTS.fmas_per_cycle + COSTS.store
        each += costs.formula_cycles(layer.epilogue)
        parts = self.outputs[0] * layer.has_statistics
        return (
            layer.samples
            * self.vectors
            * (math.prod(outputs) * each + parts * COSTS.statistics_part)
        )

    def _with_traffic(
        self, arithmetic: float, box: Sequence[int], boxes: int, readings: int
    ) -> float:
        """Add the time to move the input, the weights and the ring, and to clear the last."""
        target, (planes, rows, columns) = self.target, self._staged(box)
        expanded_bytes, slots = 4 * target.lanes * self.vectors, self.axes[0].taps
        plane = math.prod(map(Axis.staged, self.axes[1:], box[1:]))
        ring_bytes = slots * plane * expanded_bytes / readings
        box_bytes = self.pixel_bytes * planes * rows * columns
        moved = [
            (boxes * box_bytes, self.pointwise.pixels * self.pixel_bytes),
            ((readings - 1) * boxes * box_bytes, box_bytes + ring_bytes),
            ((boxes - 1) * self.weight_bytes, self.weight_bytes),
        ]
        if ring_bytes > target.l1_bytes:
            moved.append(((1 + slots) * boxes * planes * plane * expanded_bytes, ring_bytes))
        traffic = self.weight_bytes / COSTS.memory_bytes_per_cycle
        traffic += sum(costs.streaming_cycles(target, *each) for each in moved)
        clearing = boxes * self.vectors * slots * max(plane - rows * columns, 0) * COSTS.store
        return costs.overlapped(arithmetic, traffic) + clearing


def _cheapness(cut: Cut) -> tuple[float | tuple[int, ...], ...]:
    return cut.cycles, cut.box, cut.panels, cut.tile.columns, cut.tile.rows
