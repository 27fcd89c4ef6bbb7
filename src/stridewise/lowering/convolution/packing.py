"""Packs weights: once if they are constants, and otherwise in a call of the program."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stridewise.base.rounding import ceil_div
from stridewise.base.tracing import is_traced
from stridewise.kernels.conv.multiply import FLOAT32, Multiply
from stridewise.kernels.conv.pack import Pack
from stridewise.kernels.machine import COSTS
from stridewise.kernels.scaled.pack import Balance, ScaledPack
from stridewise.kernels.winograd.transforms import Scheme
from stridewise.lowering.constants import PackingOrder
from stridewise.lowering.context import Context
from stridewise.lowering.costs import wanted_tasks
from stridewise.lowering.launch import Launch, PlannedCall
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

    def packer(buffer: Buffer) -> list[Launch]:
        cycles = weights.size * COSTS.pack_weight + layout.size * COSTS.pack_word
        packed, cuts = replace(layout, buffer=buffer), [(1, groups), (1, panels)]
        # Geometry goes as plain numbers, so that a few packers serve every layer.
        source: dict[str, Any] = {
            "weights": weights.strided((1,), (0,)),
            "shape": weights.shape,
            "strides": weights.strides,
        }
        target: dict[str, Any] = {
            "packed": packed.strided((1,), (0,)),
            "packed_shape": layout.shape,
            "packed_strides": layout.strides,
            "panel_outputs": panel_outputs,
        }
        if not multiply.is_scaled:
            cuts.append((ceil_div(words, ceil_div(wanted_tasks(cycles), groups * panels)), words))
            return [Launch.split(kernel, cuts, cycles, **source, **target)]
        source["balance"] = packed.strided((1,), (0,), layout.size)
        target["largest_total"] = multiply.limits.weight_total(inputs)
        return [
            Launch.split(Balance(), [(1, groups), (BALANCED_INPUTS, inputs)], cycles, **source),
            Launch.split(kernel, cuts, 2 * cycles, **source, **target),
        ]

    if not is_packed_once(weights):
        for launch in packer(layout.buffer):
            context.add(PlannedCall("pack", [launch]))
        return layout
    is_slow = multiply.products > 1 or weights.dtype != "float32"  # No gather reads narrow types.
    form = (kernel, layout.shape, order, panel_outputs)
    packing = PackingOrder(weights, form, layout.buffer.size, packer, is_slow)
    return replace(layout, buffer=context.packed(packing))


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
