"""Plans for Winograd's algorithm: a scheme for each axis, and the fused or the staged form."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import ceil_div, round_up
from stridewise.codegen import Target
from stridewise.kernels.common.source import InputPiece
from stridewise.kernels.conv.multiply import Multiply
from stridewise.kernels.conv.register_tile import TileShape
from stridewise.kernels.machine import COSTS
from stridewise.kernels.winograd import forms
from stridewise.kernels.winograd.inputs import InputTransform
from stridewise.kernels.winograd.outputs import OutputTransform
from stridewise.kernels.winograd.products import Product
from stridewise.kernels.winograd.tiling import MOST_POINTS, Tiling, slot_pitch
from stridewise.kernels.winograd.transforms import schemes_for
from stridewise.lowering import costs
from stridewise.lowering.context import Context, PlanOptions
from stridewise.lowering.convolution import packing, tiles
from stridewise.lowering.convolution.packing import BAND, DEPTH, HEIGHT, WIDTH
from stridewise.lowering.convolution.problem import ConvPlan, Declined, Geometry, Problem
from stridewise.lowering.convolution.quantized.multiplies import exact_multiplies
from stridewise.lowering.costs import even_share
from stridewise.lowering.launch import Launch, PlannedCall
from stridewise.lowering.views import View, new_view, row_major

FEWEST_CHANNELS = 8
BAND_CHANNELS = 64
LARGEST_STAGED_BYTES = 96 << 20
BLOCK_TILES = (6, 12, 24, 48)


@dataclass(frozen=True)
class WinogradPlan(ConvPlan):
    inputs: InputTransform
    product: Product
    outputs: OutputTransform
    block: int | None
    """Tiles in a task of the fused form. The staged form has none."""

    def calls(self, context: Context, problem: Problem) -> list[PlannedCall]:
        width = self.product.tile.columns * context.target.lanes
        packed = packing.pack(
            context,
            problem.weights,
            packing.POINTS_FIRST,
            width,
            self.multiply,
            band=self.product.groups,
            schemes=self.inputs.tiling.schemes,
        )
        weights = packing.merged(packed, (BAND,), (DEPTH, HEIGHT, WIDTH))
        balance = packing.balance(packed, self.product.group_inputs, self.multiply)
        if self.block is None:
            return self._staged(context.target, problem, weights, balance)
        geometry = problem.geometry
        spec = forms.FusedWinograd(self.inputs, self.product, self.outputs, self.block)
        count = self.inputs.tiling.count(geometry.samples, geometry.outputs) // geometry.runs
        launch = Launch.split(
            spec,
            [(1, geometry.runs), (self.block, count), (1, weights.shape[0])],
            self.cycles,
            outermost=2,
            scratch=4 * spec.scratch_words,
            source=problem.source.argument(),
            sink=problem.sink_argument(ceil_div(count, self.block)),
            weights=weights,
            balance=balance,
            pads=problem.window.pads,
        )
        return [PlannedCall(self.kernel, [launch], self.detail, problem.flops)]

    def _staged(
        self, target: Target, problem: Problem, weights: View, balance: View | None
    ) -> list[PlannedCall]:
        geometry, rows = problem.geometry, self.product.tile.rows
        bands, points = weights.shape
        count = self.inputs.tiling.count(geometry.samples, geometry.outputs)
        slot_rows = self.inputs.row, self.product.row
        pitches = (slot_pitch(round_up(count, rows), row) for row in slot_rows)
        before, after = (new_view("float32", (bands, points, n), row_major(3)) for n in pitches)
        wanted = ceil_div(costs.wanted_tasks(self.cycles / 8), bands)
        length, per_run = ceil_div(count, wanted), count // geometry.runs

        panels = self.product.groups * self.product.panels(target.lanes)
        block = even_share(count, target.l2_bytes // 4 // (4 * self.inputs.row), rows)
        readings = ceil_div(COSTS.enough_tasks // 2, bands * points * ceil_div(count, block))
        inputs = Launch.split(
            forms.WinogradInputs(self.inputs),
            [(length, count), (1, bands)],
            self.cycles * 0.15,
            source=problem.source.argument(),
            balance=balance,
            slots=before,
            grid=geometry.outputs,
            pads=problem.window.pads,
        )
        products = Launch.split(
            forms.WinogradProducts(self.product, self.inputs.row),
            [(1, bands), (1, points), (block, count), (ceil_div(panels, readings), panels)],
            self.cycles * 0.7,
            scratch=4 * self.product.scratch_words(block),
            inputs=before,
            weights=weights,
            outputs=after,
        )
        outputs = Launch.split(
            forms.WinogradOutputs(self.outputs),
            [(1, geometry.runs), (length, per_run), (1, bands)],
            self.cycles * 0.15,
            slots=after,
            sink=problem.sink_argument(ceil_div(per_run, length)),
        )
        return [
            PlannedCall("winograd inputs", [inputs], self.detail),
            PlannedCall("winograd", [products], self.detail, problem.flops),
            PlannedCall("winograd outputs", [outputs], self.detail),
        ]


def winograd(geometry: Geometry, options: PlanOptions) -> list[ConvPlan] | Declined:
    """A fused and a staged plan for each combination of schemes."""
    kernel, strides, dilations, _ = geometry.window
    if not options.winograd:
        return Declined("winograd=False")
    if geometry.taps == 1:
        return Declined("it is pointwise")
    if geometry.channels < FEWEST_CHANNELS:
        return Declined(f"the transforms do not pay below {FEWEST_CHANNELS} input channels")
    if any(stride > 1 < dilation for stride, dilation in zip(strides, dilations, strict=True)):
        return Declined("an axis has both stride and dilation")
    if 0 in geometry.inputs:
        return Declined("the input is empty")
    choices = map(schemes_for, geometry.outputs, kernel, strides)
    multiplies = geometry.multiplies(options)
    plans: list[ConvPlan] = []
    for schemes in itertools.product(*choices):
        tiling = Tiling(schemes, dilations)
        if tiling.points <= MOST_POINTS and max(scheme.outputs for scheme in schemes) > 1:
            for multiply in _rivals(multiplies, geometry, tiling):
                plans += _Estimate(geometry, options, tiling, multiply).plans()
            exact = Tiling(tuple(each._replace(is_exact=True) for each in schemes), dilations)
            for multiply in exact_multiplies(geometry, options.target, exact.schemes):
                plans += _Estimate(geometry, options, exact, multiply).plans()
    return plans or Declined("no scheme has these taps and strides, or the output is one pixel")


def _rivals(multiplies: list[Multiply], geometry: Geometry, tiling: Tiling) -> list[Multiply]:
    """The instructions that are accurate enough for these tiles, and whose words fit the groups."""
    products = max(
        s.outputs + ceil_div(s.taps, s.stride) - 1 for s in tiling.schemes if s.outputs > 1
    )
    return [
        each
        for each in multiplies
        if products <= each.winograd_products
        and (geometry.groups == 1 or geometry.channels % each.staged.products == 0)
    ]


class _Estimate:
    def __init__(
        self, geometry: Geometry, options: PlanOptions, tiling: Tiling, multiply: Multiply
    ) -> None:
        target = options.target
        # Scaled weights are transformed twice, into half the bytes.
        repacking = COSTS.repack_byte * (4 if multiply.is_scaled else 1)
        self.price = options.memory_price if geometry.has_constant_weights else repacking
        self.geometry, self.target, self.tiling = geometry, target, tiling
        self.multiply = multiply
        fitting = max(1, BAND_CHANNELS // max(geometry.channels, geometry.out_channels))
        self.band = max(n for n in range(1, fitting + 1) if geometry.groups % n == 0)
        self.bands = geometry.groups // self.band
        self.count = tiling.count(geometry.samples, geometry.outputs)
        self.pieces = tuple(
            InputPiece(self.band * each.channels, each.prologue) for each in geometry.pieces
        )
        self.vectors = ceil_div(geometry.out_channels, target.lanes)
        row_bytes = self.vectors * target.lanes * ITEM_BYTES[self.multiply.weight_dtype]
        self.band_bytes = tiling.points * self.band * geometry.channels * row_bytes
        self.weight_bytes = self.bands * self.band_bytes

    def plans(self) -> Iterator[WinogradPlan]:
        per_run = self.count // self.geometry.runs
        blocks = sorted({even_share(per_run, most) for most in BLOCK_TILES})
        yield min(map(self._plan, blocks), key=lambda plan: plan.cycles)
        row_bytes = 4 * self.geometry.groups * (self.geometry.channels + self.geometry.out_channels)
        if self.count * self.tiling.points * row_bytes <= LARGEST_STAGED_BYTES:
            yield self._plan(None)

    def _plan(self, block: int | None) -> WinogradPlan:
        geometry, rows = self.geometry, block or self.count
        tile = tiles.best_tile(self.target, rows, self.vectors, geometry.channels, self.multiply)
        prefetches = tiles.prefetches(self.target, tile, rows, self.weight_bytes)
        block = block and round_up(block, tile.rows)
        cycles = self._fused_cycles(tile, block) if block else self._staged_cycles(tile)
        dense_bytes = self.weight_bytes * geometry.taps / self.tiling.points
        cycles += (self.weight_bytes - dense_bytes) * self.price
        cycles += geometry.rescaling_cycles(self.multiply)
        schemes = "".join(str(each) for each in self.tiling.schemes if each.points > 1)
        return WinogradPlan(
            cycles,
            "winograd",
            f"{schemes} {f'fused by {block}' if block else 'staged'} {tile}",
            InputTransform(self.tiling, self.pieces, self.multiply.staged),
            Product(tile, self.band, geometry.channels, geometry.out_channels, prefetches),
            OutputTransform(
                self.tiling,
                self.band * geometry.out_channels,
                geometry.epilogue,
                is_summed=block is not None,
            ),
            block,
            multiply=self.multiply,
            grain=tuple(scheme.outputs for scheme in self.tiling.schemes),
            runs_in_strips=block is not None,
        )

    def _transform_cycles(self) -> float:
        geometry, lanes, points = self.geometry, self.target.lanes, self.tiling.points
        passes = 2 + all(scheme.points > 1 for scheme in self.tiling.schemes[:2])
        reading = sum(
            ceil_div(channels, lanes * self.tiling.lane_channels)
            * (passes * COSTS.winograd_input + costs.formula_cycles(prologue))
            for channels, prologue in self.pieces
        )
        results = math.prod(scheme.outputs for scheme in self.tiling.schemes)
        finishing = results * (COSTS.store + costs.formula_cycles(geometry.epilogue))
        vectors = ceil_div(self.band * geometry.out_channels, lanes)
        writing = points * passes * COSTS.winograd_output + finishing + COSTS.winograd_write
        per_tile = points * reading + vectors * writing + COSTS.winograd_locate
        return self.count * self.bands * per_tile

    def _product_cycles(self, tile: TileShape, rows: int) -> float:
        channels = self.geometry.channels
        finishing = COSTS.store + tiles.unscaling_cycles(self.multiply, channels)
        each = tiles.product_cycles(tile, rows, self.vectors, channels, finishing)
        each += round_up(rows, tile.rows) * tiles.scaling_cycles(
            self.target, self.multiply, channels
        )
        return each * self.tiling.points * self.geometry.groups

    def _slot_bytes(self, count: int) -> tuple[int, int]:
        """The size of one band's slots for so many tiles, before and after the product."""
        row = count * self.tiling.points * self.band
        before = self.geometry.channels * ITEM_BYTES[self.multiply.staged.input_dtype]
        return row * before, row * self.geometry.out_channels * ITEM_BYTES[self.multiply.sum_dtype]

    def _fused_cycles(self, tile: TileShape, block: int) -> float:
        target, runs = self.target, self.geometry.runs
        blocks = runs * ceil_div(self.count // runs, block)
        arithmetic = runs * self._product_cycles(tile, self.count // runs)
        if self.multiply.is_scaled and block > tile.rows:
            products = self.tiling.points * self.geometry.groups * self.count / tile.rows
            arithmetic += products * ceil_div(self.vectors, tile.columns) * COSTS.winograd_loop
        slots = max(self._slot_bytes(block))
        room = target.l2_bytes * (COSTS.l2_band_share if self.bands > 1 else 1)
        missing = costs.miss_share((slots + self.band_bytes) / room, COSTS.l2_miss_ramp)
        first = self.weight_bytes / COSTS.memory_bytes_per_cycle
        hits = self.weight_bytes / COSTS.l3_bytes_per_cycle
        kept = min(1, COSTS.l3_share * COSTS.l3_bytes / self.band_bytes)
        again = missing * (kept * hits + (1 - kept) * first)
        each = arithmetic / blocks
        starters = min(blocks, COSTS.cores if self.bands == 1 else 1)
        product = starters * costs.overlapped(each, first)
        product += (blocks - starters) * costs.overlapped(each, again)
        spilled = costs.miss_share((slots + self.band_bytes / 3) / room, COSTS.l2_spill_ramp)
        # Slots that are larger than L2 by themselves are also fetched for writing, and evicted.
        spilled += 2 * max(0, 1 - target.l2_bytes / slots)
        spill = spilled * self.bands * sum(self._slot_bytes(self.count)) / COSTS.l3_bytes_per_cycle
        cycles = product + spill + self._transform_cycles()
        return costs.for_any_host(cycles, blocks * self.bands)

    def _staged_cycles(self, tile: TileShape) -> float:
        target, slots = self.target, self.bands * sum(self._slot_bytes(self.count))
        moving = costs.streaming_cycles(target, slots, max(slots, target.l2_bytes))
        traffic = self.weight_bytes / COSTS.memory_bytes_per_cycle + moving
        product = costs.overlapped(self._product_cycles(tile, self.count), traffic)
        transforms = self._transform_cycles() + COSTS.staging_trips * moving
        tasks = min(self.count * self.bands, COSTS.enough_tasks)
        halves = 2 * costs.with_imbalance(transforms / 2, tasks)
        return halves + costs.with_imbalance(product, COSTS.enough_tasks // 2)
