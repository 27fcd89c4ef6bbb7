"""Rounding up, for Python's integers and for those of a running kernel."""

from typing import Any, TypeVar, overload

Index = TypeVar("Index")


@overload
def ceil_div(number: int, divisor: int) -> int: ...
@overload
def ceil_div(number: Index | int, divisor: Index | int) -> Index | int: ...
def ceil_div(number: Any, divisor: Any) -> Any:
    """The quotient, rounded up. The divisor must be positive."""
    return (number + (divisor - 1)) // divisor


@overload
def round_up(number: int, step: int) -> int: ...
@overload
def round_up(number: Index | int, step: int) -> Index | int: ...
def round_up(number: Any, step: int) -> Any:
    return ceil_div(number, step) * step
