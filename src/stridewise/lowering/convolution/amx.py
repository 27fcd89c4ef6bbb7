"""Plans for the kernel that multiplies in AMX's matrix registers."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import cast

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import ceil_div
from stridewise.base.tracing import smaller
from stridewise.codegen import CACHE_LINE, Target
from stridewise.codegen.amx import ROW_BYTES, SIDE
from stridewise.kernels.amx.box import TILE, plane_tiles
from stridewise.kernels.amx.conv import STEP_BYTES, AmxConv
from stridewise.kernels.amx.staging import Axis, Layout
from stridewise.kernels.conv.multiply import AMX_BFLOAT16, AMX_UINT8, Multiply
from stridewise.kernels.machine import COSTS
from stridewise.lowering import costs
from stridewise.lowering.context import Context, PlanOptions
from stridewise.lowering.convolution import packing
from stridewise.lowering.convolution.packing import BAND, PANEL
from stridewise.lowering.convolution.problem import ConvPlan, Declined, Geometry, Problem
from stridewise.lowering.convolution.quantized.multiplies import zero_terms
from stridewise.lowering.convolution.quantized.weights import joined_along_width
from stridewise.lowering.costs import even_share
from stridewise.lowering.kernel_arguments import Triple, flattened
from stridewise.lowering.launch import Launch, PlannedCall, task_count

LINE_LENGTHS = (64, 256)
"""The most outputs across a box. Only short lines fit in L2 if the channels are many."""
SHORT_RUN = 8
LONG_STAY_BOXES = 8
"""The boxes for each core at which one wait for weights that stay in L2 costs little."""


@dataclass(frozen=True)
class AmxPlan(ConvPlan):
    spec: AmxConv
    is_flat: bool
    """Whether the input and the output are both matrices, with all their pixels in one line."""
    is_image: bool
    """Whether depth and height change places, so that an image's rows make one plane."""
    box: Triple
    task_panels: int
    weights_outermost: bool

    def calls(self, context: Context, problem: Problem) -> list[PlannedCall]:
        spec, geometry, pads = self.spec, problem.geometry, problem.window.pads
        source, sink, weights = problem.source, problem.sink, problem.weights
        if self.is_flat:
            flat = partial(flattened, with_samples=not geometry.samples_apart)
            source, sink = source.changed(flat), sink.changed(flat)
        if self.is_image:
            swap = methodcaller("transposed", (0, 1, 3, 2, 4))
            source, sink = source.changed(swap), sink.changed(swap)
            pads = (pads[1], pads[0], pads[2])
        if spec.layout.joins_taps:
            weights = context.constants.view(joined_along_width(weights))
        packed = packing.pack(context, weights, packing.TAPS_THEN_INPUTS, TILE, self.multiply)
        owner = ((BAND,), ()) if problem.weights_per_sample else ((), (BAND,))
        samples, _, *sizes = sink.view.shape
        boxes = list(zip(self.box, sizes, strict=True))
        launch = Launch.split(
            spec,
            [(1, samples), *boxes, (1, geometry.groups), (self.task_panels, packed.shape[PANEL])],
            self.cycles,
            outermost=(4 if geometry.groups > 1 else 5) if self.weights_outermost else None,
            scratch=0 if spec.in_place else spec.layout.size(*map(smaller, self.box, sizes)),
            source=source.argument(),
            sink=problem.sink_argument(task_count(boxes), sink),
            weights=packing.merged(packed, *owner, (PANEL,)),
            zero_terms=zero_terms(context, problem, self.multiply, TILE),
            pads=pads,
        )
        overread = TILE * source.first.strides[4] * ITEM_BYTES[source.first.dtype] + ROW_BYTES
        launch = replace(launch, overread_bytes=overread * spec.in_place)
        return [PlannedCall(self.kernel, [launch], self.detail, problem.flops)]


def amx(geometry: Geometry, options: PlanOptions) -> list[ConvPlan] | Declined:
    multiply = AMX_UINT8 if geometry.integers else AMX_BFLOAT16
    if not (geometry.integers or options.precision == "bfloat16"):
        return Declined("it multiplies in float32")
    if not multiply.is_native(options.target):
        return Declined("the target has no AMX")
    if geometry.integers and not geometry.integers.fit(multiply):
        return Declined("its operands are not uint8 and int8")
    if geometry.has_free_depth or geometry.has_free_outputs:
        return Declined("its number of channels is free")
    if geometry.channels == 0:
        return Declined("the input is empty")
    estimates = _estimates(multiply, geometry, options.target)
    plans: list[ConvPlan] = [each.best() for each in estimates if each.boxes]
    return plans or Declined("the inputs of one tile would not fit in L2")


def _estimates(multiply: Multiply, geometry: Geometry, target: Target) -> Iterator["_Estimate"]:
    kernel, strides, dilations, _ = geometry.window
    deep, down, across = map(Axis, kernel, strides, dilations)
    axes = (down, deep, across) if _is_image(geometry) else (deep, down, across)
    layout = Layout(geometry.pieces, axes, multiply)
    if multiply.takes_codes and across.dilation == 1:
        layout = min(layout, replace(layout, joins_taps=True), key=lambda each: each.steps)
    yield _Estimate(geometry, target, layout, in_place=False)
    is_whole = multiply.takes_codes or geometry.channels % (2 * SIDE) == 0
    is_readable = geometry.readable_as == multiply.input_dtype and geometry.may_overread
    if is_whole and is_readable and _is_flat(geometry):
        yield _Estimate(geometry, target, layout, in_place=True)


def _is_flat(geometry: Geometry) -> bool:
    return geometry.is_matrix and geometry.writes_matrix


def _is_image(geometry: Geometry) -> bool:
    return geometry.outputs[1] == geometry.window.kernel[1] == 1 and not _is_flat(geometry)


class _Estimate:
    def __init__(self, geometry: Geometry, target: Target, layout: Layout, in_place: bool) -> None:
        self.geometry, self.target, self.layout = geometry, target, layout
        run = SIDE if geometry.writes_planes else SHORT_RUN  # Planes are transposed in squares.
        self.spec = AmxConv(layout, in_place, geometry.out_channels, geometry.epilogue, run)
        (depth, height, width), self.samples = geometry.outputs, geometry.samples
        self.sizes = (1, depth, width) if _is_image(geometry) else (depth, height, width)
        if _is_flat(geometry):
            self.samples, self.sizes = geometry.runs, (1, 1, geometry.pixels // geometry.runs)
        self.panels = ceil_div(geometry.out_channels, TILE)
        self.weight_bytes = geometry.groups * self.panels * layout.steps * STEP_BYTES
        self.is_heavy = self.weight_bytes > target.l2_bytes // 2
        self.boxes = self._fitting_boxes()
        self.pixel_bytes = layout.channels * ITEM_BYTES[layout.multiply.input_dtype]

    def best(self) -> AmxPlan:
        """The cheapest plan. The host's cores decide only how it is cut, and not its bits."""
        plan = self._cheapest(self.boxes, COSTS.cores)
        if self.target.cores <= COSTS.cores or self.geometry.is_strip:
            return plan
        boxes = [plan.box] if self.geometry.has_statistics else self.boxes
        return replace(self._cheapest(boxes, self.target.cores), spec=plan.spec, cycles=plan.cycles)

    def _cheapest(self, boxes: list[Triple], cores: int) -> AmxPlan:
        # Two panels of codes fill a cache line.
        step = 2 if self.geometry.integers and self.panels > 1 else 1
        shares = {even_share(self.panels, self.panels >> n, step) for n in range(7)}
        plans = (self._plan(box, panels, cores) for box in boxes for panels in sorted(shares))
        return min(plans, key=lambda plan: plan.cycles)

    def _fitting_boxes(self) -> list[Triple]:
        """The sizes of box whose inputs leave room in L2 for weights and outputs."""
        depth, height, width = self.sizes
        deep, down = ({even_share(size, 1 << n) for n in range(6)} for size in (depth, height))
        across = {even_share(width, most, TILE) for most in LINE_LENGTHS}
        if height == 1:
            across = {even_share(width, TILE << n, TILE) for n in range(7)}
        boxes = sorted(itertools.product(deep, down, across))
        room = self.target.l2_bytes // 3
        return [box for box in boxes if self.layout.size(*map(min, box, self.sizes)) <= room]

    def _plan(self, box: Triple, task_panels: int, cores: int) -> AmxPlan:
        geometry, multiply, in_place = self.geometry, self.layout.multiply, self.spec.in_place
        boxes = self.samples * task_count(list(zip(box, self.sizes, strict=True)))
        tiles = self._tiles(box)
        tasks = geometry.groups * boxes * ceil_div(self.panels, task_panels)
        traffic, weights_outermost = self._traffic(boxes, task_panels, cores)
        cycles = costs.overlapped(self._arithmetic_cycles(tiles, boxes), traffic)
        cycles += tasks * (COSTS.amx_task + (0 if in_place else self._staging_cycles(box)))
        stays_long = not self.is_heavy and boxes >= LONG_STAY_BOXES * COSTS.cores
        prefetches = 0 if stays_long else ceil_div(STEP_BYTES // CACHE_LINE * boxes, tiles)
        return AmxPlan(
            costs.with_imbalance(cycles, tasks, cores),
            "amx",
            f"{TILE}x{TILE} {multiply.input_dtype} {'in place' if in_place else 'copied'}",
            replace(self.spec, prefetches=prefetches),
            _is_flat(geometry),
            _is_image(geometry),
            box,
            task_panels,
            weights_outermost,
            multiply=multiply,
        )

    def _traffic(self, boxes: int, task_panels: int, cores: int) -> tuple[float, bool]:
        """The time to bring both operands into L2, and whether the cores part along the weights."""
        geometry, target, weights = self.geometry, self.target, self.weight_bytes
        inputs = geometry.samples * geometry.groups * math.prod(geometry.inputs) * self.pixel_bytes
        is_resident = task_panels * self.layout.steps * STEP_BYTES <= target.l2_bytes // 2
        outermost = self.is_heavy and (is_resident or weights > inputs)
        rereads = boxes - 1 if not is_resident else 0 if outermost else min(boxes, cores) - 1
        passes = ceil_div(self.panels, task_panels) if outermost else 1
        cycles = weights * (1 / COSTS.memory_bytes_per_cycle + rereads / COSTS.l3_bytes_per_cycle)
        # Another core may have written the input, so even a small one does not count as in L2.
        cycles += costs.streaming_cycles(target, inputs * passes, max(inputs, target.l2_bytes))
        return cycles, outermost

    def _tiles(self, box: Triple) -> int:
        """The tiles of all the boxes. The last box along each axis may be smaller."""
        heights, widths = (
            [(length, size // length), (size % length, size % length > 0)]
            for length, size in zip(box[1:], self.sizes[1:], strict=True)
        )
        per_plane = sum(
            down * across * cast(int, plane_tiles(height, width, self.layout.axes[2].halo))
            for (height, down), (width, across) in itertools.product(heights, widths)
        )
        return self.samples * self.sizes[0] * per_plane

    def _arithmetic_cycles(self, tiles: int, boxes: int) -> float:
        geometry, columns = self.geometry, ceil_div(self.geometry.out_channels, SIDE)
        steps = tiles * self.layout.steps * (1 if _is_image(geometry) else geometry.live_share(0))
        multiplying = steps * (2 * columns * COSTS.amx_product + self.panels * COSTS.amx_step)
        finishing = COSTS.amx_store + costs.formula_cycles(geometry.epilogue)
        rounds = (tiles + 2 * boxes) * self.panels * COSTS.amx_tile
        return geometry.groups * (multiplying + geometry.pixels * columns * finishing + rounds)

    def _staging_cycles(self, box: Triple) -> float:
        layout, lanes = self.layout, self.target.lanes
        *lines, pixels = (
            (min(length, size) + axis.halo) * axis.phases
            for length, size, axis in zip(box, self.sizes, layout.axes, strict=True)
        )
        copying = ceil_div(self.pixel_bytes, CACHE_LINE) * COSTS.amx_copy
        if not layout.multiply.takes_codes:
            copying += sum(
                ceil_div(channels, lanes) * costs.formula_cycles(prologue)
                for channels, prologue in layout.pieces
            )
        return math.prod(lines) * (COSTS.line_copy + pixels * copying) + layout.steps
