"""What is worked out from a quantised layer's weights, once for all its size classes."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import numpy as np

from stridewise.base.dtypes import Array
from stridewise.lowering.views import Buffer, View

Result = TypeVar("Result")

MOST_SPARE_BITS = 6
"""No plan needs more, so layers that have more are not told apart."""


def once(function: Callable[[View], Result]) -> Callable[[View], Result]:
    """Keeps a function's result for a view of constants, as long as those live."""
    results = weakref.WeakKeyDictionary[Buffer, dict[Hashable, Result]]()

    @functools.wraps(function)
    def remembered(view: View) -> Result:
        known = results.setdefault(view.buffer, {})
        if (key := (view.dtype, view.offset, view.shape, view.strides)) not in known:
            known[key] = function(view)
        return known[key]

    return remembered


def largest_weight(dtype: str) -> int:
    """The largest magnitude among weights of this type, less their zero point."""
    return 128 if dtype == "int8" else 255


@once
def totals(weights: View) -> Array:
    """The sum of each output's weights: [group, output]."""
    return cast(Array, weights.contents().sum((2, 3, 4, 5), np.int32))


@once
def spare_bits(weights: View) -> int:
    """The top bits of int32 that no sum can need. It is negative if a sum might not fit."""
    spare = _bits_above(largest_weight(weights.dtype) * math.prod(weights.shape[2:]))
    # Only Winograd has a use for the closer bound, which takes a pass over the weights.
    if 0 <= spare < MOST_SPARE_BITS and math.prod(weights.shape[3:]) > 1:
        sizes = np.abs(weights.contents()).view(f"u{weights.dtype}").sum((2, 3, 4, 5), np.int32)
        spare = _bits_above(int((sizes + np.abs(totals(weights))).max(initial=0)) // 2)
    return min(spare, MOST_SPARE_BITS)


def _bits_above(total: int) -> int:
    """The spare bits, if neither the positive nor the negative weights add up to more."""
    return 31 - (255 * total).bit_length()
