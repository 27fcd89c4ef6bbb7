"""Which register tile suits a matrix product, and what its loop costs."""

import functools

from stridewise.base.rounding import ceil_div
from stridewise.codegen import CACHE_LINE, Target
from stridewise.kernels.conv.multiply import FLOAT32, Multiply
from stridewise.kernels.conv.prefetch import UNROLL
from stridewise.kernels.conv.register_tile import TileShape
from stridewise.kernels.machine import COSTS

MOST_ROWS, MOST_COLUMNS = 16, 8


def panel_cycles(tile: TileShape, columns: int, steps: float, finishing: float) -> float:
    """The time for one tile, of which each vector takes `finishing` cycles to put away."""
    sums, loads = tile.rows * columns, tile.rows + columns
    multiplying = sums * tile.multiply.cost / COSTS.fmas_per_cycle
    step = max(multiplying, loads / COSTS.loads_per_cycle, COSTS.fma_latency)
    streaming = COSTS.l2_vector * columns if steps * columns > COSTS.l1_vectors else 0
    # A multiply of two instructions leaves the core less room to issue loads.
    loading = COSTS.hidden_load * loads * (1 + tile.multiply.temporaries)
    return steps * (step + loading + streaming) + sums * finishing + COSTS.tile


def product_cycles(
    tile: TileShape, rows: int, vectors: int, depth: float, finishing: float = 1
) -> float:
    steps = depth / tile.multiply.products
    whole, tail = divmod(vectors, tile.columns)
    across = whole * panel_cycles(tile, tile.columns, steps, finishing)
    across += panel_cycles(tile, tail, steps, finishing) if tail else 0
    return ceil_div(rows, tile.rows) * across


def tile_shapes(
    target: Target, rows: int, vectors: int, multiply: Multiply = FLOAT32
) -> list[TileShape]:
    """The tiles that fit in the registers, and in `rows` by `vectors` results."""
    spare = 1 + max(multiply.temporaries, not target.isa.has_fma)
    return [
        TileShape(height, columns, multiply)
        for columns in range(min(vectors, MOST_COLUMNS), 0, -1)
        for height in range(1, min(rows, MOST_ROWS, (target.registers - spare) // columns - 1) + 1)
    ]


def rewriting_cycles(target: Target, multiply: Multiply, channels: int) -> float:
    """The time that the direct kernel takes to scale or split one row of inputs, if it must."""
    if multiply.is_split:
        return ceil_div(multiply.words(channels), target.lanes) * COSTS.split_vector
    return scaling_cycles(target, multiply, channels) * COSTS.scale_exposed


def scaling_cycles(target: Target, multiply: Multiply, channels: int) -> float:
    """The time to scale one row of inputs for an instruction, if it needs that."""
    words = multiply.words(channels)
    vectors = multiply.products * ceil_div(words, target.lanes)
    each = COSTS.scale_vector + COSTS.scale_unaligned * (words % target.lanes > 0)
    return (COSTS.scale_row + vectors * each) * multiply.is_scaled


def unscaling_cycles(multiply: Multiply, channels: int) -> float:
    """The time to scale one vector of sums back, for one tap or point."""
    if not multiply.is_scaled:
        return 0
    return COSTS.scale_sum * ceil_div(multiply.words(channels), multiply.limits.longest_sum)


@functools.lru_cache(maxsize=4096)
def best_tile(
    target: Target,
    rows: int,
    vectors: int,
    depth: int,
    multiply: Multiply = FLOAT32,
    *,
    divides: bool = False,
    most_rows: int = MOST_ROWS,
) -> TileShape:
    """The cheapest tile for `rows` by `vectors` results. With `divides`, none may overhang."""
    shapes = tile_shapes(target, min(rows, most_rows), vectors, multiply)
    shapes = [shape for shape in shapes if not (divides and rows % shape.rows)]
    return min(shapes, key=lambda shape: product_cycles(shape, rows, vectors, depth))


def prefetches(target: Target, tile: TileShape, rows: int, weight_bytes: int) -> int:
    """The prefetches per `UNROLL` steps that bring in the next weights while `rows` use these."""
    if weight_bytes <= target.l1_bytes:
        return 0
    return ceil_div(
        UNROLL * tile.columns * target.lanes * 4, CACHE_LINE * ceil_div(rows, tile.rows)
    )
