"""Asks each candidate for its plans, and takes the cheapest."""

import functools
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise.base.files import cache
from stridewise.base.tracing import is_traced
from stridewise.codegen import Target
from stridewise.kernels.machine import COSTS
from stridewise.lowering import costs
from stridewise.lowering.context import Context, PlanOptions
from stridewise.lowering.convolution.amx import amx
from stridewise.lowering.convolution.depthwise import depthwise
from stridewise.lowering.convolution.direct import direct
from stridewise.lowering.convolution.first_layer import first_layer
from stridewise.lowering.convolution.planar import planar, thin_winograd
from stridewise.lowering.convolution.problem import ConvPlan, Declined, Geometry, Problem
from stridewise.lowering.convolution.quantized.interleaved import interleaved
from stridewise.lowering.convolution.winograd import winograd
from stridewise.lowering.kernel_arguments import IMAGE_CHANNELS
from stridewise.lowering.launch import PlannedCall


class Candidate(NamedTuple):
    """A family of convolution kernels. `offer` gives its plans, or the reason why it has none."""

    name: str
    offer: Callable[[Geometry, PlanOptions], list[ConvPlan] | Declined]
    runs_phases: bool = True
    """Whether it can run one phase of a strided transposed convolution."""
    reads_any_layout: bool = False
    """Whether all its plans do."""

    def plans(self, geometry: Geometry, options: PlanOptions) -> list[ConvPlan] | Declined:
        answer = self.offer(geometry, options)
        if isinstance(answer, Declined):
            return answer
        return [plan for plan in answer if plan.runs_in_strips or not geometry.is_strip]


DIRECT, AMX = Candidate("direct", direct), Candidate("amx", amx)
CANDIDATES: tuple[Candidate, ...] = (
    Candidate("winograd", winograd, runs_phases=False),
    Candidate("lanewise", depthwise),
    Candidate("first layer", first_layer, reads_any_layout=True),
    Candidate("planar", planar, reads_any_layout=True),
    Candidate("thin winograd", thin_winograd, runs_phases=False, reads_any_layout=True),
    Candidate("interleaved", interleaved, runs_phases=False),
    AMX,
    DIRECT,
)
RIVALS_SHOWN = 4


class PlanChoice(NamedTuple):
    plan: ConvPlan
    considered: tuple[str, ...]


def choose(
    context: Context, geometry: Geometry, candidates: Sequence[Candidate] = CANDIDATES
) -> PlanChoice:
    typical = geometry.size_class(of_all=context.options.dynamic)
    choice = _choose(typical, context.options, tuple(candidates))
    if not is_traced(geometry.products):
        return choice
    cycles = geometry.products * (choice.plan.cycles / typical.products)
    return choice._replace(plan=replace(choice.plan, cycles=cycles))


def planned_calls(context: Context, problem: Problem, choice: PlanChoice) -> list[PlannedCall]:
    calls = choice.plan.calls(context, problem)
    multiply, target = choice.plan.multiply, context.target
    for call in calls:
        call.considered = choice.considered if call.flops else ()
        if not multiply.is_native(target):
            missing = f"{multiply.input_dtype} dot product instruction"
            call.detail += f" (emulated: {target.name} here has no {missing})"
    if problem.sink.view.dtype == "float16":
        calls[-1].detail += ", stores float16"
    return calls


@functools.lru_cache(maxsize=4096)
def _choose(
    geometry: Geometry, options: PlanOptions, candidates: tuple[Candidate, ...]
) -> PlanChoice:
    key = cache.digest(repr((geometry, options, [each.name for each in candidates], COSTS)))
    if (stored := cache.load("plan", key)) is not None:
        known: PlanChoice = pickle.loads(stored)  # The cache is trusted with machine code, too.
        return known
    choice = _cheapest(geometry, options, candidates)
    cache.store("plan", key, pickle.dumps(choice))
    return choice


def _cheapest(
    geometry: Geometry, options: PlanOptions, candidates: tuple[Candidate, ...]
) -> PlanChoice:
    plans: list[ConvPlan] = []
    refusals = []
    for candidate in candidates:
        answer = candidate.plans(geometry, options)
        if isinstance(answer, Declined):
            refusals.append(f"{candidate.name}: {answer.reason}")
        else:
            plans += sorted(answer, key=_price)[:RIVALS_SHOWN]
    priced = (_with_layout_costs(plan, geometry, options.target) for plan in plans)
    best, *rivals = sorted(priced, key=_price)
    costlier = [
        f"{p.kernel} {p.detail}: {_price(p) / _price(best):.2f} times the cost" for p in rivals
    ]
    return PlanChoice(best, (*costlier, *refusals))


def _price(plan: ConvPlan) -> float:
    """A plan's cost, with a margin if it rounds. Accuracy is given up only for a sure gain."""
    return plan.cycles * (COSTS.rounding_price if plan.multiply.rounds else 1)


def _with_layout_costs(plan: ConvPlan, geometry: Geometry, target: Target) -> ConvPlan:
    """The plan, charged for transposing its output into planes and for converting its input."""
    cycles, channels = plan.cycles, geometry.groups * geometry.channels
    if geometry.writes_planes and not plan.writes_planes:
        vectors = geometry.pixels * geometry.groups * geometry.out_channels / target.lanes
        cycles += vectors * COSTS.planar_store * min(geometry.output_step or 1, 2)
    if not (geometry.is_channels_last or plan.reads_any_layout):
        moved = 8 * geometry.samples * channels * math.prod(geometry.inputs)
        cycles += costs.streaming_cycles(target, moved, max(moved, target.l2_bytes))
        cycles += moved / (8 * target.lanes) * COSTS.transpose + 2 * COSTS.call
        is_image = channels <= IMAGE_CHANNELS and not geometry.may_overread
        cycles *= 100 if is_image else 1  # a caller's image is read as it lies
    return replace(plan, cycles=cycles)
