"""Overrides the cost model's choice of plan, so that one kernel can be tested or measured."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from stridewise.kernels.amx.box import TILE
from stridewise.kernels.conv.multiply import FLOAT32, MULTIPLIES, UINT8, Multiply
from stridewise.lowering.convolution import choice


class NoSuchPlan(Exception):
    """No candidate offers the plan that was asked for."""


@contextmanager
def preferring(
    *texts: str, multiply: Multiply | None = None, everywhere: bool = True
) -> Iterator[None]:
    """Has the cheapest plan chosen that is described by all the `texts`, and has the `multiply`.

    Each convolution must have such a plan or, without `everywhere`, at least one of them.
    """
    honoured = []

    def describes(plan):
        has_texts = all(text in f"{plan.kernel} {plan.detail}" for text in texts)
        return has_texts and (multiply is None or plan.multiply is multiply)

    @functools.cache
    def choose(geometry, options, candidates):
        answers = (candidate.plans(geometry, options) for candidate in candidates)
        plans = [plan for answer in answers if isinstance(answer, list) for plan in answer]
        wanted = [plan for plan in plans if describes(plan)]
        if everywhere and not wanted:
            raise NoSuchPlan(f"{texts} for {geometry}")
        honoured.extend(wanted)
        return choice.PlanChoice(min(wanted or plans, key=lambda plan: plan.cycles), ())

    with mock.patch.object(choice, "_choose", choose):
        yield
    if not honoured:
        raise NoSuchPlan(f"{texts} for any layer")


@contextmanager
def multiplying_in(
    multiply: Multiply, text: str = "", *, everywhere: bool = True
) -> Iterator[None]:
    """`preferring`, among plans with this instruction. A CPU that lacks it emulates it.

    It holds for every precision but float32.
    """
    only = {name: (multiply, FLOAT32) for name in MULTIPLIES if name != "float32"}
    with (
        mock.patch.dict(MULTIPLIES, only),
        mock.patch.object(Multiply, "pays_on", return_value=True),
        preferring(text, multiply=multiply, everywhere=everywhere),
    ):
        yield


@contextmanager
def on_amx(*texts: str, everywhere: bool = True) -> Iterator[None]:
    """`preferring`, among the AMX kernel's plans. A CPU without AMX emulates it.

    Every CPU with AMX has VNNI, which is emulated too. So codes are then unsigned, even on Arm.
    """
    is_native = Multiply.is_native

    def with_amx(self, target):
        is_implied = self.step_words > 1 or self is UINT8
        return is_implied or (is_native(self, target) and self.input_dtype != "int8")

    with (
        mock.patch.object(Multiply, "is_native", with_amx),
        preferring(f"{TILE}x{TILE}", *texts, everywhere=everywhere),
    ):
        yield
