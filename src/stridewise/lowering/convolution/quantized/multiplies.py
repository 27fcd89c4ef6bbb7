"""What the plans for quantised layers share: their instructions, and the zero point's terms."""

import numpy as np

from stridewise.base.rounding import round_up
from stridewise.codegen import Target
from stridewise.graph import Value
from stridewise.kernels.conv.multiply import INTEGER_MULTIPLIES, Multiply
from stridewise.kernels.winograd.integers import fits
from stridewise.kernels.winograd.transforms import Scheme
from stridewise.lowering.context import Context
from stridewise.lowering.convolution.problem import Geometry, Problem
from stridewise.lowering.convolution.quantized.weights import once, totals
from stridewise.lowering.views import View


def integer_multiplies(geometry: Geometry, target: Target) -> list[Multiply]:
    """The target's instructions that hold a quantised layer's operands exactly, best first."""
    if geometry.integers is None:
        return []
    fitting = filter(geometry.integers.fit, INTEGER_MULTIPLIES)
    return [each for each in fitting if each.is_native(target)]


def exact_multiplies(
    geometry: Geometry, target: Target, schemes: tuple[Scheme, ...]
) -> list[Multiply]:
    """The instructions with which these exact Winograd schemes can run a quantised layer."""
    if geometry.integers is None or (geometry.groups > 1 and geometry.channels % 2):
        return []
    if not fits(schemes, geometry.integers.weight_bound, geometry.integers.spare_bits):
        return []
    return [each for each in integer_multiplies(geometry, target) if not each.takes_codes]


def zero_terms(
    context: Context, problem: Problem, multiply: Multiply, panel_width: int
) -> tuple[View, View] | None:
    """The input's zero point, and the sum of each output's weights: [sample, group, output].

    They are needed only where the zero point is multiplied along with the codes.
    """
    _, *zero = problem.source.views[0]
    if not (zero and multiply.takes_codes):
        return None
    table = context.constants.view(_totals_in_panels(problem.weights, panel_width))
    return zero[0].strided((1,), (0,)), table.with_axis(int(problem.weights_per_sample))


@once
def _totals_in_panels(weights: View, panel_width: int) -> Value:
    spare = round_up(weights.shape[1], panel_width) - weights.shape[1]
    return Value.constant(np.pad(totals(weights), ((0, 0), (0, spare))))
