"""Plans for the direct kernel, which takes any convolution of a channels-last input."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import ceil_div, round_up
from stridewise.codegen import CACHE_LINE, Target
from stridewise.graph import FREE
from stridewise.graph.operators.fused import Formula
from stridewise.kernels.common.source import InputPiece
from stridewise.kernels.conv.direct import Direct
from stridewise.kernels.conv.multiply import FLOAT32, UINT8_SPLIT, Multiply
from stridewise.kernels.conv.operand_loaders import Block, Loading
from stridewise.kernels.conv.prefetch import ROUNDS_PER_LINE, UNROLL
from stridewise.kernels.conv.register_tile import TileShape
from stridewise.kernels.machine import COSTS
from stridewise.lowering import costs
from stridewise.lowering.context import Context, PlanOptions
from stridewise.lowering.convolution import packing, tiles
from stridewise.lowering.convolution.packing import BAND, DEPTH, HEIGHT, PANEL, WIDTH
from stridewise.lowering.convolution.problem import ConvPlan, Geometry, Problem
from stridewise.lowering.convolution.quantized.multiplies import integer_multiplies, zero_terms
from stridewise.lowering.costs import even_share
from stridewise.lowering.kernel_arguments import flattened
from stridewise.lowering.launch import Launch, PlannedCall

SMALL_BLOCK_PIXELS = 48
PRICE_OF_MORE_TASKS = 1.005
WIDE_PADDING_SHARE = 0.85
NARROW_PANEL = 4
MOST_INDIRECT_ROWS = 8
"""Each row of such a tile keeps its address in a general register."""
STREAMING_ROWS = 2
"""The most rows that leave too little arithmetic to hide a prefetch of the weights behind."""
LONG_STAY_ROWS = 384
"""The rows for each core at which one wait for weights that stay in L2 costs little."""


@dataclass(frozen=True)
class DirectPlan(ConvPlan):
    spec: Direct
    task_pixels: int
    task_panels: int
    weights_outermost: bool
    tasks: int

    def calls(self, context: Context, problem: Problem) -> list[PlannedCall]:
        spec, geometry, lanes = self.spec, problem.geometry, context.target.lanes
        width, pixels = spec.tile.columns * lanes, geometry.pixels // geometry.runs
        packed = packing.pack(
            context, problem.weights, packing.TAPS_THEN_INPUTS, width, self.multiply
        )
        owner = ((BAND,), ()) if problem.weights_per_sample else ((), (BAND,))
        balance = packing.balance(packed, geometry.channels, self.multiply)
        flat = partial(flattened, with_samples=not geometry.samples_apart)
        is_gathered = spec.loading.has_window
        source, sink = problem.source if is_gathered else problem.source.changed(flat), problem.sink
        spans = [(PANEL,), (DEPTH, HEIGHT, WIDTH)]
        if math.prod(spec.phases) > 1:
            spans = [(PANEL, DEPTH, HEIGHT, WIDTH), ()]
        elif geometry.writes_matrix:
            sink = sink.changed(flat)
        weights = packing.merged(packed, *owner, *spans)
        depth = (geometry.taps, sum(piece.channels for piece in spec.pieces))
        is_whole = (spec.block.taps, spec.block.channels) == depth
        carried = 0 if is_whole else spec.block.pixels * self.task_panels * width
        overread = spec.tile.rows * source.first.strides[4] * ITEM_BYTES[source.first.dtype]
        overread *= spec.loading is Loading.IN_PLACE and geometry.may_overread
        overread += 3 * (spec.loading is Loading.INDIRECT)  # the rest of the last word
        cuts = [(1, geometry.runs), (self.task_pixels, pixels), (1, geometry.groups)]
        launch = Launch.split(
            spec,
            [*cuts, (self.task_panels, weights.shape[2])],
            self.cycles,
            outermost=(2 if geometry.groups > 1 else 3) if self.weights_outermost else None,
            scratch=4 * (spec.staged_words(lanes) + carried),
            source=source.argument(),
            sink=problem.sink_argument(ceil_div(pixels, self.task_pixels), sink),
            weights=weights.counting(2),
            zero_terms=zero_terms(context, problem, self.multiply, width),
            balance=balance and packing.merged(balance, *owner),
            grid=geometry.outputs if is_gathered else None,
            window=problem.window if is_gathered else None,
        )
        launch = replace(launch, overread_bytes=overread)
        return [PlannedCall(self.kernel, [launch], self.detail, problem.flops)]


def direct(geometry: Geometry, options: PlanOptions) -> list[ConvPlan]:
    target = options.target
    multiplies = _multiplies(geometry, options)
    return [
        _cut_for_host(_best_with(each, geometry, target), geometry, target) for each in multiplies
    ]


def _multiplies(geometry: Geometry, options: PlanOptions) -> list[Multiply]:
    """The instructions that are worth pricing. A quantised layer takes only exact ones."""
    if geometry.integers is None:
        return geometry.multiplies(options)
    exact = integer_multiplies(geometry, options.target)

    def is_readable(multiply: Multiply) -> bool:
        # A pixel's last word may reach past its channels, where the weights are 0.
        is_inside = geometry.may_overread or geometry.channels % multiply.products == 0
        return is_inside and _reads_as_stored(geometry, multiply)

    if best := next(filter(is_readable, exact), None):
        return [best]
    others = [*(each for each in exact if not _reads_as_stored(geometry, each)), FLOAT32]
    is_splittable = geometry.integers.is_rectified and geometry.integers.fit(UINT8_SPLIT)
    if is_splittable and UINT8_SPLIT.is_native(options.target) and is_readable(UINT8_SPLIT):
        return [UINT8_SPLIT, *others]
    return others


def _reads_as_stored(geometry: Geometry, multiply: Multiply) -> bool:
    return geometry.integers is not None and geometry.integers.input_dtype == multiply.input_dtype


def _best_with(multiply: Multiply, geometry: Geometry, target: Target) -> DirectPlan:
    vectors, rows = ceil_div(geometry.out_channels, target.lanes), geometry.pixels // geometry.runs
    depth = geometry.channels * geometry.taps
    tile = tiles.best_tile(target, rows, vectors, depth, multiply)
    is_indirect = _reads_as_stored(geometry, multiply)
    windowed = Loading.INDIRECT if is_indirect else Loading.GATHERED
    most_rows = MOST_INDIRECT_ROWS if is_indirect else tiles.MOST_ROWS
    fitting = partial(tiles.best_tile, target, most_rows=most_rows)
    is_copied = geometry.is_matrix and not is_indirect
    usual = fitting(rows, vectors, depth, multiply)
    variants = [(Loading.COPIED if is_copied else windowed, usual)]
    if geometry.readable_as == multiply.staged.input_dtype:
        exact = tiles.best_tile(target, rows, vectors, depth, multiply, divides=True)
        variants.append((Loading.IN_PLACE, tile if geometry.may_overread else exact))
    if geometry.live_share(2) < WIDE_PADDING_SHARE:  # tiles that line up with it skip more of it
        aligned = fitting(geometry.outputs[2], vectors, depth, multiply, divides=True)
        variants.append((windowed, aligned))
    if rows <= tile.rows and tile.columns > NARROW_PANEL:  # only panels can be dealt out
        narrow = tile._replace(columns=NARROW_PANEL)
        variants += [(loading, narrow) for loading, own in variants if own == tile]
    plans = [plan for variant in variants for plan in _plans(geometry, target, *variant)]
    return _best(plans)


def _best(plans: list[DirectPlan]) -> DirectPlan:
    """Of the plans that are about the cheapest, the one with the most tasks."""
    affordable = min(plan.cycles for plan in plans) * PRICE_OF_MORE_TASKS
    cheap = (plan for plan in plans if plan.cycles <= affordable)
    return max(cheap, key=lambda plan: (min(plan.tasks, COSTS.enough_tasks), -plan.cycles))


def _cut_for_host(plan: DirectPlan, geometry: Geometry, target: Target) -> DirectPlan:
    """The plan, cut into tasks for the host's cores. This is their only influence on any plan.

    Its kernel and the order of its sums stay, and so does the cost by which it is chosen.
    """
    if target.cores <= COSTS.cores or geometry.is_strip:
        return plan
    cuts = [
        cut
        for cut in _plans(geometry, target, plan.spec.loading, plan.spec.tile, target.cores)
        if cut.task_pixels == plan.task_pixels or not geometry.has_statistics
    ]
    return replace(_best(cuts), spec=plan.spec, cycles=plan.cycles)


def _depth_block(geometry: Geometry, target: Target, tile: TileShape) -> tuple[int, int]:
    """Taps and channels whose weights, for one panel, fill an eighth of L2 at most."""
    row_bytes = tile.columns * target.lanes * ITEM_BYTES[tile.multiply.weight_dtype]
    most = target.l2_bytes // 8 // row_bytes
    if geometry.channels > most and not tile.multiply.rewrites_rows:
        return 1, even_share(geometry.channels, most, 16)
    return even_share(geometry.taps, most // round_up(geometry.channels, 16)), geometry.channels


def _plans(
    geometry: Geometry, target: Target, loading: Loading, tile: TileShape, cores: int = COSTS.cores
) -> Iterator[DirectPlan]:
    """Each way to cut the work, with its cost on so many cores."""
    lanes, item = target.lanes, ITEM_BYTES[tile.multiply.weight_dtype]
    rows, copies = geometry.pixels // geometry.runs, geometry.runs * geometry.groups
    vectors, phases = ceil_div(geometry.out_channels, lanes), math.prod(geometry.phases)
    panels, depth = phases * ceil_div(vectors, tile.columns), geometry.channels * geometry.taps
    taps, channels = _depth_block(geometry, target, tile)
    live = geometry.live_share(0) * geometry.live_share(1) * geometry.live_share(2, tile.rows)
    finishing = COSTS.store + costs.formula_cycles(geometry.epilogue)
    finishing += geometry.taps * live * tiles.unscaling_cycles(tile.multiply, geometry.channels)
    arithmetic = tiles.product_cycles(tile, rows, vectors, depth * live, finishing)
    arithmetic *= phases * copies
    if loading is Loading.INDIRECT:
        arithmetic += copies * rows * panels * geometry.taps * COSTS.indirect_row
    steps = copies * ceil_div(rows, tile.rows) * panels * tile.multiply.words(depth) * live
    staging = copies * rows * geometry.taps * _staging_cycles(geometry, target, loading)
    rewriting = tiles.rewriting_cycles(target, tile.multiply, geometry.channels)
    staging += copies * rows * geometry.taps * live * rewriting
    input_bytes = geometry.samples * math.prod(geometry.inputs) * geometry.channels
    input_bytes *= 1 if geometry.integers else 4
    weight_bytes = phases * vectors * lanes * depth * item
    unit = CACHE_LINE if tile.multiply.is_split else lanes
    row_bytes = taps * round_up(channels, unit) * ITEM_BYTES[tile.multiply.staged.input_dtype]
    most_rows = max(target.l2_bytes // 4 // row_bytes, tile.rows)
    if loading is Loading.INDIRECT and not tile.multiply.is_split:  # Neighbours share taps.
        most_rows = max(target.l2_bytes // 4 // (3 * channels + 16 * taps), tile.rows)
    fused = _fused(geometry)
    kernel = "direct" if loading.has_window else "pointwise"
    detail = f"{tile} {loading.value}"
    all_weights, moved = weight_bytes * geometry.groups, input_bytes * geometry.groups
    prefetches_weights = rows > STREAMING_ROWS
    if not prefetches_weights and all_weights > COSTS.cores * target.l2_bytes:
        tile, detail = tile._replace(reads_streams=True), f"{detail}, in streams"
    is_one_matrix = not loading.has_window and len(geometry.pieces) == 1
    prefetches_rows = prefetches_weights and is_one_matrix
    is_copied = loading in (Loading.COPIED, Loading.GATHERED) or tile.multiply.is_split
    stays_long = geometry.pixels >= LONG_STAY_ROWS * COSTS.cores
    # A task takes all phases of its channels, so that it alone sums their statistics.
    for task_panels in {round_up(ceil_div(panels, 1 << n), phases) for n in range(8)}:
        task_weights = weight_bytes * task_panels // panels
        carry_rows = target.l2_bytes // 4 // (task_panels * tile.columns * lanes * 4)
        is_resident = task_weights <= target.l2_bytes // 2
        looks_ahead = prefetches_weights and not (is_resident and stays_long)
        limit = SMALL_BLOCK_PIXELS if is_resident else max(carry_rows, SMALL_BLOCK_PIXELS)
        readings = ceil_div(panels, task_panels)
        is_heavy = all_weights > target.l2_bytes // 2
        outermost = is_heavy and (is_resident or weight_bytes > input_bytes)
        for cut in {even_share(rows, rows >> halvings, tile.rows) for halvings in range(12)}:
            block = Block(even_share(cut, min(limit, most_rows), tile.rows), taps, channels)
            task_pixels = round_up(cut, block.pixels)
            tasks = copies * ceil_div(rows, task_pixels) * readings
            rereads = 0 if is_resident else geometry.runs * ceil_div(rows, block.pixels) - 1
            traffic = all_weights / COSTS.memory_bytes_per_cycle
            traffic += costs.streaming_cycles(target, all_weights * rereads, all_weights)
            passes = readings if outermost else 1
            traffic += costs.streaming_cycles(target, moved * passes, moved)
            # The first rows meet weights that are still on their way from memory.
            cold = all_weights / COSTS.memory_bytes_per_cycle - arithmetic * block.pixels / rows
            cycles = costs.overlapped(arithmetic, traffic) + staging * readings
            cycles += max(cold, 0) * COSTS.cold_share
            if is_copied and outermost:  # no arithmetic hides a copy's waits
                cycles += (readings - 1) * costs.streaming_cycles(target, moved, moved)
            ahead = (
                tiles.prefetches(target, tile, block.pixels, all_weights) * looks_ahead,
                ceil_div(tile.rows, task_panels * ROUNDS_PER_LINE) * prefetches_rows,
            )
            cycles += steps / UNROLL * sum(ahead) * COSTS.prefetch
            spec = Direct(*fused, tile, block, loading, *ahead, geometry.phases)
            cycles = costs.with_imbalance(cycles, tasks, cores)
            cycles += geometry.rescaling_cycles(tile.multiply)
            cuts = (task_pixels, task_panels, outermost, tasks)
            yield DirectPlan(cycles, kernel, detail, spec, *cuts, multiply=tile.multiply)


def _fused(geometry: Geometry) -> tuple[tuple[InputPiece, ...], int, Formula]:
    """The kernel's pieces, output channels and epilogue."""
    pieces = geometry.pieces
    pieces = (pieces[0]._replace(channels=FREE),) if geometry.has_free_depth else pieces
    return pieces, FREE if geometry.has_free_outputs else geometry.out_channels, geometry.epilogue


def _staging_cycles(geometry: Geometry, target: Target, loading: Loading) -> float:
    """The time to copy one tap of one pixel into the block."""
    if loading is Loading.IN_PLACE:
        return 0
    if loading is Loading.INDIRECT:
        return COSTS.indirect_tap
    locating = COSTS.gathered_tap if loading is Loading.GATHERED else COSTS.copied_tap
    return locating + sum(
        ceil_div(channels, target.lanes) * (COSTS.operand_copy + costs.formula_cycles(prologue))
        for channels, prologue in geometry.pieces
    )
