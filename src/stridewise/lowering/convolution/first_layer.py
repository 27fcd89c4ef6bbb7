"""Plans for the first-layer kernel, which reads an input in any layout."""

import math
from dataclasses import dataclass, replace

from stridewise.kernels.first_layer import FirstLayer
from stridewise.lowering import costs
from stridewise.lowering.context import Context, Options
from stridewise.lowering.convolution import packing, tiles
from stridewise.lowering.convolution.packing import BAND, PANEL
from stridewise.lowering.convolution.problem import Declined, Geometry, Plan, Problem
from stridewise.lowering.costs import ceil_div, even_share
from stridewise.lowering.launch import Launch, PlannedCall, split_work

MOST_CHANNELS_LAST_CHANNELS = 8
LONGEST_RUN = 256
LINE_CYCLES, LINE_VISIT_CYCLES = 20, 2


@dataclass(frozen=True)
class FirstLayerPlan(Plan):
    spec: FirstLayer

    @property
    def kernel(self) -> str:
        return "first layer"

    @property
    def detail(self) -> str:
        return str(self.spec.tile)

    def calls(self, context: Context, problem: Problem) -> list[PlannedCall]:
        spec, geometry, lanes = self.spec, problem.geometry, context.target.lanes
        width = spec.tile.columns * lanes
        packed = packing.pack(context, problem.weights, packing.WIDTH_TAPS_LAST, width)
        runs = math.prod(geometry.outputs[:2]) * ceil_div(geometry.outputs[2], spec.run)
        parts = ceil_div(costs.wanted_tasks(self.cycles), geometry.samples * geometry.groups)
        length = ceil_div(runs, parts)
        splits, tasks = split_work((1, geometry.samples), (length, runs), (1, geometry.groups))
        arguments = {
            "source": problem.source.argument(),
            "sink": problem.sink_argument(ceil_div(runs, length)),
            "weights": packing.merged(packed, (BAND,), (PANEL,)),
            "window": problem.window.argument(),
            "splits": splits,
        }
        scratch = 4 * _lines(geometry) * spec.line_pitch(lanes)
        launch = Launch(spec, arguments, tasks, self.cycles, scratch)
        return [PlannedCall(self.kernel, [launch], self.detail, problem.flops)]


def _lines(geometry: Geometry) -> int:
    return geometry.channels * math.prod(geometry.window.kernel[:2])


def first_layer(geometry: Geometry, options: Options) -> list[Plan] | Declined:
    target, lines, width = options.target, _lines(geometry), geometry.outputs[2]
    if (
        geometry.is_channels_last
        and geometry.channels * geometry.groups > MOST_CHANNELS_LAST_CHANNELS
    ):
        return Declined("the input has many channels, and they are already together")
    taps, stride, dilation, _ = (each[2] for each in geometry.window)
    vectors = ceil_div(geometry.out_channels, target.lanes)
    tile = tiles.best_tile(target, width, vectors, lines * taps)
    ends = (geometry.pieces, geometry.out_channels, geometry.epilogue)
    spec = FirstLayer(*ends, tile, tile.rows, taps, stride, dilation)
    if 4 * lines * spec.line_pitch(target.lanes) > target.l2_bytes // 2:
        return Declined("the input lines of one tile would not fit in L2")
    longest = min(LONGEST_RUN, target.l1_bytes // (4 * lines * stride))
    spec = replace(spec, run=even_share(width, longest, tile.rows))

    rows = geometry.groups * geometry.pixels // width
    live = lines * geometry.live_share(0) * geometry.live_share(1)
    finishing = 1 + costs.formula_cycles(geometry.epilogue)
    arithmetic = tiles.product_cycles(tile, width, vectors, live * taps, finishing)
    visits = ceil_div(width, tile.rows) * ceil_div(vectors, tile.columns) * live * LINE_VISIT_CYCLES
    is_gathered = geometry.is_channels_last and geometry.channels * geometry.groups > 1
    per_vector = target.lanes * 1.5 if is_gathered else 3
    line = LINE_CYCLES + spec.line_pitch(target.lanes) / target.lanes * per_vector
    weight_bytes = 4 * lines * taps * vectors * target.lanes
    streamed = weight_bytes * ceil_div(width, tile.rows)
    traffic = costs.streaming_cycles(target, streamed, weight_bytes)
    cycles = max(arithmetic + visits, traffic) + live * ceil_div(width, spec.run) * line
    tasks = min(costs.wanted_tasks(rows * cycles), rows * ceil_div(width, spec.run))
    return [FirstLayerPlan(costs.with_imbalance(target, rows * cycles, tasks), spec)]
