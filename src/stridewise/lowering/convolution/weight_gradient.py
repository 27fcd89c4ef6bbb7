"""Plans for the gradient of a convolution's weights."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from stridewise.base.rounding import ceil_div
from stridewise.codegen import Target
from stridewise.graph.operators.fused import IDENTITY
from stridewise.kernels.common.source import InputPiece
from stridewise.kernels.conv.weight_gradient import DenseWeightGradient, DepthwiseWeightGradient
from stridewise.kernels.machine import COSTS
from stridewise.kernels.winograd.inputs import InputTransform
from stridewise.kernels.winograd.tiling import MOST_POINTS, Tiling
from stridewise.kernels.winograd.transforms import Scheme, schemes_for
from stridewise.lowering import costs
from stridewise.lowering.context import PlanOptions
from stridewise.lowering.convolution import tiles
from stridewise.lowering.convolution.problem import Window
from stridewise.lowering.costs import even_share
from stridewise.lowering.kernel_arguments import Triple
from stridewise.lowering.launch import Cuts

BLOCK_CHANNELS = (32, 64, 128)
BLOCK_TILES = (16, 32, 64, 128)

LONGEST_SUM = 4096
"""Terms that a task adds up in float32."""


class GradientGeometry(NamedTuple):
    """All of a weight gradient that its plan depends on. Channels are those of one group."""

    samples: int
    groups: int
    in_channels: int
    out_channels: int
    outputs: Triple
    window: Window


class GradientPlan(NamedTuple):
    cycles: float
    kernel: DenseWeightGradient | DepthwiseWeightGradient
    detail: str
    cuts: Cuts
    """The first is the cut into parts, each of which has its own sums."""
    scratch_bytes: int = 0


@functools.lru_cache(maxsize=1024)
def choose(geometry: GradientGeometry, options: PlanOptions) -> GradientPlan:
    target, widest = options.target, max(geometry.in_channels, geometry.out_channels)
    if geometry.groups > 1 and geometry.in_channels <= target.lanes // 2 and widest <= target.lanes:
        return _depthwise(geometry, target)
    plans = (
        plan
        for tiling in _tilings(geometry, options.winograd)
        for kernel in _kernels(geometry, target, tiling)
        for plan in _dense(geometry, target, kernel)
    )
    return min(plans, key=lambda plan: plan.cycles)


def _depthwise(geometry: GradientGeometry, target: Target) -> GradientPlan:
    window, inputs, width = geometry.window, geometry.in_channels, geometry.outputs[2]
    kernel = DepthwiseWeightGradient(inputs, geometry.out_channels, *window[:3])
    together = kernel.groups_per_vector(target.lanes)
    vectors = ceil_div(geometry.groups, together)
    lines = geometry.samples * math.prod(geometry.outputs[:2])
    pixel = max(COSTS.fma_latency, window.kernel[2] * inputs)
    cycles = vectors * lines * math.prod(window.kernel[:2]) * (width * pixel + COSTS.gradient_line)
    parts = ceil_div(costs.wanted_tasks(cycles / 8), vectors)
    cuts = ((min(ceil_div(lines, parts), LONGEST_SUM), lines), (together, geometry.groups))
    return GradientPlan(cycles, kernel, "depthwise" if inputs == 1 else "narrow groups", cuts)


def _tilings(geometry: GradientGeometry, winograd: bool) -> Iterator[Tiling]:
    choices = []
    for size, taps, stride, dilation, _ in zip(geometry.outputs, *geometry.window, strict=True):
        most = size if winograd and 1 in (stride, dilation) else 1
        choices.append(schemes_for(most, taps, stride) or [Scheme(1, taps, stride)])
    for number, schemes in enumerate(itertools.product(*choices)):
        tiling = Tiling(schemes, geometry.window.dilations)
        if number == 0 or tiling.points <= MOST_POINTS:
            yield tiling


def _kernels(
    geometry: GradientGeometry, target: Target, tiling: Tiling
) -> Iterator[DenseWeightGradient]:
    inputs, outputs = (
        sorted({min(even_share(total, most, target.lanes), total) for most in BLOCK_CHANNELS})
        for total in (geometry.in_channels, geometry.out_channels)
    )
    for rows, columns, block in itertools.product(inputs, outputs, BLOCK_TILES):
        vectors = ceil_div(columns, target.lanes)
        tile = tiles.best_tile(target, rows, vectors, block)
        transform = InputTransform(tiling, (InputPiece(rows, IDENTITY),))
        yield DenseWeightGradient(transform, tile, ceil_div(vectors, tile.columns), block)


def _dense(
    geometry: GradientGeometry, target: Target, kernel: DenseWeightGradient
) -> Iterator[GradientPlan]:
    """A plan for each number of parts."""
    tiling, rows = kernel.inputs.tiling, kernel.channels
    vectors = kernel.panels * kernel.tile.columns
    count = tiling.count(geometry.samples, geometry.outputs)
    blocks = ((rows, geometry.in_channels), (vectors * target.lanes, geometry.out_channels))
    copies = geometry.groups * math.prod(ceil_div(total, size) for size, total in blocks)
    scratch = 4 * sum(slots * pitch for slots, pitch, _ in kernel.areas(target.lanes))
    depth = min(kernel.block, count)

    points = tiling.points * ceil_div(rows, target.lanes)
    points += math.prod(kernel.gradient_points) * vectors
    product = tiling.points * tiles.product_cycles(kernel.tile, rows, vectors, depth, finishing=2)
    missing = costs.miss_share(scratch / target.l2_bytes, COSTS.l2_miss_ramp)
    traffic = missing * 2 * scratch / COSTS.l3_bytes_per_cycle
    per_tile = (
        points * COSTS.gradient_transform + COSTS.gradient_locate + (product + traffic / 2) / depth
    )
    taps = math.prod(geometry.window.kernel)
    finishing = tiling.points * COSTS.gradient_transform + taps * COSTS.gradient_sum
    finishing *= rows * vectors

    schemes = "".join(str(scheme) for scheme in tiling.schemes if scheme.outputs > 1)
    detail = f"{f'winograd {schemes}' if schemes else 'direct'} by {kernel.block} {kernel.tile}"
    longest = min(count, LONGEST_SUM, max(1, int(COSTS.longest_task / per_tile)))
    for length in {even_share(count, longest >> halvings) for halvings in range(6)}:
        tasks = copies * ceil_div(count, length)
        cycles = costs.for_any_host(copies * count * per_tile + tasks * finishing, tasks)
        cuts = ((length, count), (1, geometry.groups), *blocks)
        yield GradientPlan(cycles, kernel, detail, cuts, scratch)
