"""The plan that the kernels which stage their input share: its tasks, its scratch and its price."""

import math
from dataclasses import dataclass, replace

from stridewise.base.rounding import ceil_div, round_up
from stridewise.base.tracing import derive, is_traced, larger, smaller
from stridewise.codegen import CACHE_LINE, Target
from stridewise.kernels.conv.register_tile import TileShape
from stridewise.kernels.machine import COSTS
from stridewise.kernels.planar.prefetch import BATCH, QUEUE_BYTES
from stridewise.kernels.planar.staged_conv import StagedConv
from stridewise.kernels.planar.staging import Pitches, WidthTaps, is_transposed
from stridewise.kernels.planar.walks import Taps
from stridewise.kernels.winograd.transforms import Scheme, schemes_for
from stridewise.lowering import costs
from stridewise.lowering.context import Context
from stridewise.lowering.convolution import packing
from stridewise.lowering.convolution.packing import BAND, PANEL
from stridewise.lowering.convolution.problem import ConvPlan, Geometry, Problem
from stridewise.lowering.costs import even_share
from stridewise.lowering.launch import Cuts, Launch, PlannedCall, task_count
from stridewise.lowering.views import View

LONGEST_RUN = 1024
TASKS_PER_CORE = 16
"""Fewer than other kernels have, since each task copies the rows around its box too."""
CORES_WITH_STATISTICS = 8
"""The cut decides the last bits of statistics, so there it may not depend on the host."""


@dataclass(frozen=True)
class StagedPlan(ConvPlan):
    spec: StagedConv
    run: int
    """The most pixels of a row that one task takes."""

    def calls(self, context: Context, problem: Problem) -> list[PlannedCall]:
        spec, geometry, target = self.spec, problem.geometry, context.target
        pixels, channels = spec.tile_size(target.lanes)
        plain = [Scheme(1, taps) for taps in geometry.window.kernel[1:]]
        schemes = (spec.scheme, *plain) if spec.transforms else None
        order = packing.WIDTH_TAPS_LAST
        packed = packing.pack(context, problem.weights, order, channels, schemes=schemes)
        run = even_share(geometry.outputs[2], self.run, pixels)
        cuts = _cuts(geometry, target, spec, run, self.cycles)
        pitches = _pitches(geometry, target, spec, run, rows=cuts[3][0])
        held = pitches.plane * spec.scheme.points
        queue = held + spec.held_words(target.lanes, run)
        launch = Launch.split(
            spec,
            [(1, geometry.samples), *cuts, (1, geometry.groups)],
            self.cycles,
            scratch=4 * queue + QUEUE_BYTES,
            source=problem.source.argument(),
            sink=problem.sink_argument(task_count(cuts), problem.sink.changed(_with_fixed_step)),
            weights=packing.merged(packed, (BAND,), (PANEL,)),
            window=problem.window,
            pitches=tuple(pitches),
            places=(held, queue),
        )
        return [PlannedCall(self.kernel, [launch], self.detail, problem.flops)]


def _with_fixed_step(view: View) -> View:
    return view if is_traced(view.strides[4]) else view.fixing(4)


def depth_schemes(geometry: Geometry) -> list[Scheme]:
    """The plain sum along the depth, and then each of Winograd's schemes for it."""
    planes, taps = ceil_div(geometry.outputs[0], _spacing(geometry, 0)), _taps(geometry, 0)
    return [Scheme(1, *taps), *schemes_for(planes, *taps)[1:]]


def terms_of(geometry: Geometry, scheme: Scheme) -> int:
    """The products in one sum."""
    return geometry.channels * geometry.taps // (scheme.taps if scheme.outputs > 1 else 1)


def live_terms(geometry: Geometry, scheme: Scheme) -> float:
    """Those that are not skipped as padding, on average."""
    share = geometry.live_share(1) * (geometry.live_share(0) if scheme.outputs == 1 else 1)
    return terms_of(geometry, scheme) * share


def staged_kernel(
    kind: type[StagedConv], geometry: Geometry, target: Target, tile: TileShape, scheme: Scheme
) -> tuple[StagedConv, int]:
    """The kernel, and the longest run of a row that a task should take."""
    across, stride = _taps(geometry, 2), geometry.window.strides[2]
    share_pixels = _spacing(geometry, 2) <= min(geometry.outputs[2], LONGEST_RUN)
    along = WidthTaps(across.size, stride, min(across) if share_pixels else across.size)
    taps = _taps(geometry, 0), _taps(geometry, 1), along
    spec = kind(geometry.pieces, geometry.out_channels, geometry.epilogue, tile, taps, scheme)
    pixel_bytes = 4 * geometry.channels * along.phases * scheme.points * taps[1].size
    run = min(LONGEST_RUN, COSTS.staged_row_bytes // pixel_bytes)
    run = max(run, spec.tile_size(target.lanes)[0])
    return replace(spec, prefetches=_prefetches(geometry, target, spec)), run


def row_bytes(geometry: Geometry, target: Target, spec: StagedConv, run: int) -> int:
    """The staged input of one row of outputs."""
    run = smaller(run, round_up(geometry.outputs[2], target.lanes))
    return 4 * spec.scheme.points * _pitches(geometry, target, spec, run, rows=1).plane


def layer_cycles(
    geometry: Geometry, target: Target, spec: StagedConv, run: int, summing: float
) -> float:
    """The time for the whole layer, if one `run` of a row takes so long besides its staging."""
    (deep, down, across), (depth, height, width) = spec.taps, geometry.outputs
    load = COSTS.line_vector * across.stride
    if geometry.is_channels_last and geometry.channels * geometry.groups > 1:
        in_squares = is_transposed(geometry.channels, spec.scheme, target.lanes)
        load = (
            COSTS.line_vector + COSTS.transpose if in_squares else target.lanes * COSTS.line_gather
        )
    load += max(costs.formula_cycles(piece.prologue) for piece in geometry.pieces)
    vectors = (spec.sums if spec.transforms else min(deep)) * ceil_div(run, target.lanes)
    staging = geometry.channels * across.phases * min(down) * (COSTS.line_copy + vectors * load)
    spacing = _spacing(geometry, 0)
    tiles = min(spacing, depth) * ceil_div(ceil_div(depth, spacing), spec.scheme.outputs)
    runs = geometry.samples * geometry.groups * tiles * height * ceil_div(width, run)
    cycles = runs * (staging + summing + COSTS.staged_row)
    return costs.with_imbalance(cycles, min(costs.wanted_tasks(cycles), runs))


def _spacing(geometry: Geometry, axis: int) -> int:
    """The distance between outputs whose windows lie on one sub-grid of the input."""
    stride, dilation = geometry.window.strides[axis], geometry.window.dilations[axis]
    return dilation // math.gcd(stride, dilation)


def _taps(geometry: Geometry, axis: int) -> Taps:
    size, stride, dilation, _ = (each[axis] for each in geometry.window)
    return Taps(size, stride // math.gcd(stride, dilation))


def _prefetches(geometry: Geometry, target: Target, spec: StagedConv) -> int:
    """The pace at which the tiles of one row get through the lines that a later row needs."""
    (deep, down, across), scheme = spec.taps, spec.scheme
    pixels, channels = spec.tile_size(target.lanes)
    planes = scheme.points if spec.transforms else min(deep)
    words = planes * min(down) * across.stride * geometry.channels
    words += scheme.outputs * geometry.out_channels * (geometry.output_step or 1)
    rounds = scheme.points * down.size * geometry.channels // spec.lines_per_round
    rounds *= ceil_div(geometry.out_channels, channels)
    return min(ceil_div(4 * words * pixels, rounds * CACHE_LINE), BATCH)


def _pitches(
    geometry: Geometry, target: Target, spec: StagedConv, run: int, rows: int
) -> Pitches[int]:
    """The layout of the staged input of a task that takes so many `rows` of each plane."""
    _, down, across = spec.taps
    halo = (across.size - 1) // across.phases * _spacing(geometry, 2)
    phase = (ceil_div(run + halo, target.lanes) + 1 | 1) * target.lanes  # odd, to spread cache sets
    lines = ((rows - 1) * min(down) + down.size) * geometry.channels * across.phases
    return Pitches(lines * phase, phase, halo)


def _cuts(geometry: Geometry, target: Target, spec: StagedConv, run: int, cycles: float) -> Cuts:
    """The cuts of one sample and group: the phase and the place in depth and height, and width."""
    phases = [smaller(_spacing(geometry, axis), geometry.outputs[axis]) for axis in range(2)]
    depth, height = (ceil_div(geometry.outputs[a], _spacing(geometry, a)) for a in range(2))
    width, down = geometry.outputs[2], spec.taps[1]
    cores = CORES_WITH_STATISTICS if geometry.has_statistics else max(target.cores, COSTS.cores)
    wanted = smaller(costs.wanted_tasks(cycles), TASKS_PER_CORE * cores)
    apart = geometry.samples * geometry.groups * math.prod(phases) * ceil_div(width, run)
    boxes = ceil_div(larger(wanted, costs.fewest_tasks(cycles)), apart)
    cached = (
        target.l2_bytes // 4 * down.size // (row_bytes(geometry, target, spec, run) * min(down))
    )
    rows = even_share(height, smaller(cached, ceil_div(height, derive(math.isqrt, boxes))))
    slabs = ceil_div(boxes, ceil_div(height, rows))
    planes = round_up(ceil_div(depth, slabs), spec.scheme.outputs)
    return [(1, phases[0]), (planes, depth), (1, phases[1]), (rows, height), (run, width)]
