"""The rule for recurrent layers."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from stridewise.base.rounding import ceil_div, round_up
from stridewise.base.tracing import estimate, pinned
from stridewise.codegen import CACHE_LINE, Target
from stridewise.graph import Node, Recurrent
from stridewise.graph.operators.sequences.recurrent import GATES
from stridewise.kernels.conv.register_tile import TileShape
from stridewise.kernels.machine import COSTS
from stridewise.kernels.sequences.crew import HEADER_LINES
from stridewise.kernels.sequences.recurrent import RecurrentKernel
from stridewise.lowering import costs
from stridewise.lowering.context import Context
from stridewise.lowering.convolution import packing
from stridewise.lowering.launch import Argument, Launch, PlannedCall
from stridewise.lowering.views import View, new_view, row_major

MOST_SAMPLES = 48
"""The most samples in one job. Their states should stay in the cache beside the weights."""
FEWEST_SAMPLES = 12
"""The fewest samples for which a job of their own is worth streaming large weights again."""
SMALLEST_PART_BYTES = 256 << 10
"""The least share of a step's weights that is worth the wait for another core."""
TILE_ROWS = (1, 2, 4, 6)
MOST_COLUMNS = 12


def lower_recurrent(context: Context, node: Node) -> None:
    op, target = cast(Recurrent, node.op), context.target
    views = op.named([context.view(value) for value in node.inputs])
    x, matrices = context.with_unit_stride(node.inputs[0], 2), _matrices(op, views)
    (steps, samples, _), (directions, outputs, width) = x.shape, pinned(views["weights"].shape)
    weights = pinned(sum(matrix.size for matrix in matrices)) // directions
    block, parts = _sharing(target, estimate(samples), directions, 4 * weights)
    tile = _tile(target, block, matrices[0].shape[1])
    block = round_up(block, tile.rows)
    jobs, units = directions * ceil_div(samples, block), outputs // GATES[op.cell]
    kernel = RecurrentKernel(
        op.cell, units, width, op.backwards, op.formulas(), op.couples_gates, tile
    )
    multiplying = max(
        block * weights / target.lanes / COSTS.fmas_per_cycle,
        costs.streaming_cycles(target, 4 * weights, 4 * weights),
    )
    gating = block * ceil_div(outputs, target.lanes) * COSTS.long_function
    arguments: dict[str, Argument] = {
        "x": x,
        "weights": tuple(_packed(context, matrix, tile) for matrix in matrices),
        "y": context.place(node.outputs[0], row_major(3), accepts=lambda view: view.is_unit(2)),
        "firsts": tuple(views[name] for name in ("hidden", "memory") if name in views),
        "lasts": tuple(context.place(state, row_major(3)) for state in node.outputs[1:]),
        **{name: views.get(name) for name in ("bias", "peepholes", "lengths")},
        "rows": new_view("float32", (jobs, block * kernel.row(target.lanes).pitch), row_major(2)),
        "block": block,
        "boards": _boards(context, jobs, parts) if parts > 1 else None,
        "patience": int(multiplying / parts + gating),  # A spin takes a cycle at the least.
        "call": len(context.calls),
    }
    launch = Launch(kernel, arguments, jobs * parts, jobs * steps * (multiplying + gating))
    flops = 2 * steps * samples * directions * weights
    context.add(PlannedCall(op.cell, [launch], str(tile), flops=flops))


def _matrices(op: Recurrent, views: Mapping[str, View]) -> list[View]:
    """The weights [direction, output, input] of each product of a step."""
    weights = views["weights"]
    if op.cell == "gru" and "bias" not in views:
        gates = weights.shape[1] // 3 * 2
        return [weights.sliced(1, span) for span in (range(gates), range(gates, weights.shape[1]))]
    return [weights, views["projection"]] if "projection" in views else [weights]


def _sharing(target: Target, samples: int, directions: int, weight_bytes: int) -> tuple[int, int]:
    """The samples in a job, and the tasks that share it. Together they fill the cores, no more."""
    cores, most_parts = ceil_div(target.cores, directions), weight_bytes // SMALLEST_PART_BYTES
    block = max(ceil_div(samples, cores), min(samples, FEWEST_SAMPLES) if most_parts > 1 else 1)
    block = costs.even_share(samples, min(block, MOST_SAMPLES))
    return block, max(1, min(cores // ceil_div(samples, block), most_parts))


def _boards(context: Context, jobs: int, parts: int) -> View:
    boards = new_view("int64", (jobs, HEADER_LINES + parts, CACHE_LINE // 8), row_major(3))
    context.copy(context.constant(np.zeros((), np.int64)), boards, is_conversion=False)
    return boards


def _tile(target: Target, samples: int, outputs: int) -> TileShape:
    """The register tile that takes so many samples through a product soonest."""

    def cycles(tile: TileShape) -> float:
        rows, columns = tile.rows, tile.columns
        loads = (rows + columns) / COSTS.loads_per_cycle
        step = max(rows * columns / COSTS.fmas_per_cycle, loads, COSTS.fma_latency)
        step += COSTS.hidden_load * (rows + columns) + COSTS.l2_vector * columns
        return step * ceil_div(samples, rows) * ceil_div(outputs, columns * target.lanes)

    tiles = (
        TileShape(rows, columns)
        for rows in TILE_ROWS
        for columns in range(1, MOST_COLUMNS + 1)
        if rows * columns + (columns if rows > 1 else 1) + 2
        <= target.registers + target.isa.has_fma
    )
    return min(tiles, key=cycles)


def _packed(context: Context, weights: View, tile: TileShape) -> View:
    """Weights [direction, output, input], as the starts of their panels: [direction, panel]."""
    taps = weights.strided((*weights.shape, 1, 1, 1), (*weights.strides, 0, 0, 0))
    panel_width = tile.columns * context.target.lanes
    packed = packing.pack(context, taps, packing.TAPS_THEN_INPUTS, panel_width)
    return packing.merged(packed, [packing.BAND], [packing.PANEL])
