"""Packs weights: once if they are constants, and otherwise in a call of the program."""

import math
from collections.abc import Sequence
from dataclasses import replace

from stridewise.base.rounding import ceil_div, round_up
from stridewise.base.tracing import is_traced
from stridewise.codegen import CACHE_LINE
from stridewise.kernels.conv.multiply import FLOAT32, Multiply
from stridewise.kernels.conv.pack import Pack
from stridewise.kernels.machine import COSTS
from stridewise.kernels.scaled.pack import Balance, ScaledPack
from stridewise.kernels.winograd.transforms import Scheme
from stridewise.lowering.constants import PackingOrder
from stridewise.lowering.context import Context
from stridewise.lowering.costs import wanted_tasks
from stridewise.lowering.launch import Argument, Launch, PlannedCall
from stridewise.lowering.views import Buffer, Order, View, new_view

BAND, GROUP, PANEL, INPUT, DEPTH, HEIGHT, WIDTH, LANE = range(8)
"""The axes of packed weights. A band is the groups that one task takes together."""

TAPS_THEN_INPUTS: Order = (BAND, GROUP, PANEL, DEPTH, HEIGHT, WIDTH, INPUT, LANE)
WIDTH_TAPS_LAST: Order = (BAND, GROUP, PANEL, DEPTH, HEIGHT, INPUT, WIDTH, LANE)
POINTS_FIRST: Order = (BAND, DEPTH, HEIGHT, WIDTH, GROUP, PANEL, INPUT, LANE)

BALANCED_INPUTS = 32
"""The input channels in one task of `Balance`."""


def pack(
    context: Context,
    weights: View,
    order: Order,
    panel_width: int,
    multiply: Multiply = FLOAT32,
    *,
    panel_outputs: int | None = None,
    band: int = 1,
    schemes: tuple[Scheme, ...] | None = None,
) -> View:
    """Pack [group, output, input, *taps] into panels, with `panel_outputs` of their lanes full."""
    groups, outputs, inputs, *taps = weights.shape
    panel_outputs = panel_outputs or panel_width
    points = [scheme.points for scheme in schemes] if schemes else taps
    panels, words = ceil_div(outputs, panel_outputs), multiply.weight_rows(inputs)
    layout = new_view("float32", (groups // band, band, panels, words, *points, panel_width), order)
    layout.buffer.size += 4 * groups * inputs * multiply.is_scaled  # for the balance
    kernel = (ScaledPack if multiply.is_scaled else Pack)(schemes, multiply)

    lanes, is_constant = context.target.lanes, is_packed_once(weights)
    # Winograd's points lie far apart, in more places than the CPU would fetch ahead by itself.
    is_whole_lines = 4 * lanes == CACHE_LINE and panel_width % lanes == 0
    is_streamed = bool(schemes) and is_constant and is_whole_lines

    def packer(buffer: Buffer) -> list[Launch]:
        cycles = weights.size * COSTS.pack_weight + layout.size * COSTS.pack_word
        packed = replace(layout, buffer=buffer, is_streamed=is_streamed)
        cuts = [(1, groups), (1, panels)]
        arguments = (_any_tensor(weights), _any_tensor(packed), panel_outputs)
        if not multiply.is_scaled:
            length = ceil_div(words, ceil_div(wanted_tasks(cycles), groups * panels))
            cuts.append((length if schemes else round_up(length, lanes), words))
            return [Launch.split(kernel, cuts, cycles, panels=arguments)]
        shares, total = (
            packed.strided((1,), (0,), layout.size),
            multiply.limits.weight_total(inputs),
        )
        by_input = [(1, groups), (BALANCED_INPUTS, inputs)]
        return [
            Launch.split(Balance(), by_input, cycles, weights=arguments[0], balance=shares),
            Launch.split(
                kernel, cuts, 2 * cycles, panels=arguments, balance=shares, largest_total=total
            ),
        ]

    if not is_constant:
        for launch in packer(layout.buffer):
            context.add(PlannedCall("pack", [launch]))
        return layout
    is_narrow = multiply.products > 1 or weights.dtype != "float32"
    is_slow = is_narrow or (bool(schemes) and not is_streamed)
    form = (kernel, layout.shape, order, panel_outputs)
    packing = PackingOrder(weights, form, layout.buffer.size, packer, is_slow)
    return replace(layout, buffer=context.packed(packing))


def _any_tensor(view: View) -> Argument:
    return replace(view.strided((1,), (0,)), is_streamed=view.is_streamed), view.shape, view.strides


def balance(packed: View, inputs: int, multiply: Multiply) -> View | None:
    """Where each [band, group] has the balance of its inputs, which follows scaled weights."""
    if not multiply.is_scaled:
        return None
    bands, band = packed.shape[:2]
    return packed.strided((bands, band), (band * inputs, inputs), packed.size)


def is_packed_once(weights: View) -> bool:
    """Whether they are constants, and the same part of those for every shape."""
    where = (weights.offset, *weights.shape, *weights.strides)
    return weights.buffer.data is not None and not is_traced(where)


def merged(view: View, *spans: Sequence[int]) -> View:
    """The view with each span of axes as one. Those must lie one within the other, in order."""
    shape = [math.prod(view.shape[axis] for axis in span) for span in spans]
    return view.strided(shape, [view.strides[span[-1]] if span else 0 for span in spans])
