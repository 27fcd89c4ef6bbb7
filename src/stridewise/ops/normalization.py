"""Norms. Their terms may be float32 where the input is a half-width float."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from stridewise.errors import InputError, UnsupportedError
from stridewise.graph import Builder, Cast, Elementwise, GroupNorm, LayerNorm, Reshape, Value
from stridewise.ops.calling import blaming_arguments, number, run, whole

_EACH_CHANNEL = 0  # as a number of groups


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """As `torch.nn.functional.batch_norm`, except that it never updates running statistics."""
    with blaming_arguments("batch_norm"):
        statistics = _statistics(running_mean, running_var, from_input=training)
        terms = {"weight": weight, "bias": bias, **statistics}
        return run(_by_channel, _epsilon(eps), input, terms)


def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """As `torch.nn.functional.instance_norm`, except that it never updates running statistics."""
    with blaming_arguments("instance_norm"):
        statistics = _statistics(running_mean, running_var, from_input=use_input_stats)
        terms = {"weight": weight, "bias": bias, **statistics}
        if statistics:
            return run(_by_channel, _epsilon(eps), input, terms)
        return run(_by_group, GroupNorm(_EACH_CHANNEL, _epsilon(eps)), input, terms)


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """As `torch.nn.functional.group_norm`."""
    with blaming_arguments("group_norm"):
        if whole("num_groups", num_groups) < 1:
            raise InputError(f"num_groups is {num_groups}. Pass 1 or more.")
        op = GroupNorm(int(num_groups), _epsilon(eps))
        return run(_by_group, op, input, {"weight": weight, "bias": bias})


def _epsilon(eps: object) -> float:
    if not (isinstance(eps, Real) and float(eps) >= 0):
        raise InputError(f"eps is {eps!r}. Pass a number from 0 up.")
    return float(eps)


def _statistics(mean: Any, variance: Any, from_input: bool) -> dict[str, Any]:
    if not from_input:
        if mean is None or variance is None:
            raise InputError("running_mean and running_var are both needed.")
        return {"running_mean": mean, "running_var": variance}
    if mean is not None or variance is not None:
        raise UnsupportedError(
            "Stridewise never writes to its inputs, so it cannot update running statistics. "
            "Pass None for running_mean and running_var."
        )
    return {}


def _by_group(builder: Builder, op: GroupNorm, input: Value, **terms: Value) -> list[Value]:
    channels = input.shape[1]
    terms = _as_float32(builder, channels, terms)
    weight = terms.get("weight") or builder.constant(np.ones(channels, np.float32))
    bias = terms.get("bias") or builder.constant(np.zeros(channels, np.float32))
    normed = builder.add(op, _cast(builder, input, "float32"), weight, bias)
    return [_cast(builder, normed, input.dtype)]


def _by_channel(builder: Builder, epsilon: float, input: Value, **terms: Value) -> list[Value]:
    """With the running statistics if there are any, or else with the whole batch's."""

    def apply(function: str, *operands: Value) -> Value:
        return builder.add(Elementwise(function), *operands)

    channels, x = input.shape[1], _cast(builder, input, "float32")
    column = Reshape((channels, *[1] * (input.rank - 2)))
    terms = _as_float32(builder, channels, terms)
    terms = {name: builder.add(column, term) for name, term in terms.items()}
    if "running_mean" in terms:
        variance = apply("add", terms["running_var"], number(builder, epsilon, "float32"))
        scale = apply("reciprocal", apply("sqrt", variance))
        x = apply("multiply", apply("subtract", x, terms["running_mean"]), scale)
    else:
        x = builder.add(LayerNorm((0, *range(2, input.rank)), epsilon), x)
    for name, function in (("weight", "multiply"), ("bias", "add")):
        if name in terms:
            x = apply(function, x, terms[name])
    return [_cast(builder, x, input.dtype)]


def _as_float32(builder: Builder, channels: int, terms: dict[str, Value]) -> dict[str, Value]:
    for name, term in terms.items():
        if term.shape != (channels,):
            raise InputError(f"{name} has shape {term.shape}, but there are {channels} channels.")
    return {name: _cast(builder, term, "float32") for name, term in terms.items()}


def _cast(builder: Builder, value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else builder.add(Cast(dtype), value)
