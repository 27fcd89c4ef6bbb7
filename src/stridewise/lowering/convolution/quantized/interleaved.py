"""The plan for a quantised layer with so few channels that one pixel would not fill its words.

The input is copied with its pixels side by side. All the taps along the width then count as the
channels of one tap, and the direct kernel multiplies them several at a time.
"""

import math
from dataclasses import dataclass, replace

from stridewise.base.rounding import ceil_div, round_up
from stridewise.codegen import CACHE_LINE
from stridewise.graph.operators.fused import WIDENED
from stridewise.kernels.common.source import InputPiece
from stridewise.kernels.conv.interleave import PIXELS, Interleave
from stridewise.kernels.machine import COSTS
from stridewise.lowering import costs
from stridewise.lowering.context import Context, PlanOptions
from stridewise.lowering.convolution.amx import amx
from stridewise.lowering.convolution.direct import direct
from stridewise.lowering.convolution.problem import ConvPlan, Declined, Geometry, Problem, Window
from stridewise.lowering.convolution.quantized.multiplies import integer_multiplies
from stridewise.lowering.convolution.quantized.weights import joined_along_width
from stridewise.lowering.convolution.winograd import winograd
from stridewise.lowering.kernel_arguments import IMAGE_CHANNELS, Input
from stridewise.lowering.launch import Launch, PlannedCall, cut_shape
from stridewise.lowering.views import new_view, row_major


@dataclass(frozen=True)
class InterleavedPlan(ConvPlan):
    product: ConvPlan

    def calls(self, context: Context, problem: Problem) -> list[PlannedCall]:
        geometry, ((x, *zero),) = problem.geometry, problem.source.views
        taps, stride, _, pad = (each[2] for each in problem.window)
        (samples, channels, *planes, _), outputs = x.shape, geometry.outputs[2]
        width = (outputs - 1) * stride + taps
        pitch = round_up((width + PIXELS) * channels, CACHE_LINE)
        rows = new_view(self.multiply.input_dtype, (samples, *planes, pitch), row_major(4))
        cycles = _copying_cycles(geometry)
        copy = Launch.split(
            Interleave(channels, problem.source.prologues[0]),
            cut_shape(rows.shape[:3], costs.wanted_tasks(cycles)),
            cycles,
            source=problem.source.argument(),
            rows=rows.transposed((0, 1, 2)),
            pad=pad,
            width=width,
        )
        shape = (samples, taps * channels, *planes, outputs)
        joined = rows.strided(shape, (rows.strides[0], 1, *rows.strides[1:3], stride * channels))
        source = Input((WIDENED,), ((joined,),))
        if self.multiply.takes_codes:
            zero = [each.strided(shape, each.strides) for each in zero]
            source = Input(problem.source.prologues, ((joined, *zero),))
        product = replace(
            problem,
            source=source,
            weights=context.constants.view(joined_along_width(problem.weights)),
            window=_without_width(problem.window),
        )
        return [PlannedCall("interleave", [copy]), *self.product.calls(context, product)]


def interleaved(geometry: Geometry, options: PlanOptions) -> list[ConvPlan] | Declined:
    multiplies = integer_multiplies(geometry, options.target)
    if not (geometry.integers and multiplies):
        return Declined("it does not multiply integers")
    if geometry.groups > 1 or geometry.channels > IMAGE_CHANNELS:
        return Declined("it has groups, or enough channels to fill its words")
    if geometry.window.dilations[2] > 1:
        return Declined("its taps along the width are not neighbours")
    multiply, channels = multiplies[0], geometry.channels * geometry.window.kernel[2]
    joined = geometry._replace(
        pieces=(
            InputPiece(channels, geometry.pieces[0].prologue if multiply.takes_codes else WIDENED),
        ),
        inputs=(*geometry.inputs[:2], geometry.outputs[2]),
        window=_without_width(geometry.window),
        is_channels_last=True,
        is_matrix=False,
        readable_as=None,
        may_overread=True,
        integers=geometry.integers._replace(input_dtype=multiply.input_dtype),
    )
    copying = costs.with_imbalance(cycles := _copying_cycles(geometry), costs.wanted_tasks(cycles))
    products = direct(joined, options)
    for answer in (winograd(joined, options), amx(joined, options)):
        if not isinstance(answer, Declined):
            products += [plan for plan in answer if plan.multiply.sum_dtype == "int32"]
    return [
        InterleavedPlan(
            plan.cycles + copying,
            "interleave",
            plan.detail,
            plan,
            multiply=plan.multiply,
            reads_any_layout=True,
            runs_in_strips=False,
        )
        for plan in products
    ]


def _without_width(window: Window) -> Window:
    return Window(*((*each[:2], plain[2]) for each, plain in zip(window, Window(), strict=True)))


def _copying_cycles(geometry: Geometry) -> float:
    vectors = geometry.channels * ceil_div(geometry.inputs[2], PIXELS)
    rows = geometry.samples * math.prod(geometry.inputs[:2])
    return rows * (COSTS.line_copy + vectors * COSTS.line_vector)
