"""What is worked out from a quantised layer's weights, once for all its size classes."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Concatenate, ParamSpec, TypeVar, cast

import numpy as np

from stridewise.base.dtypes import Array
from stridewise.graph import Value
from stridewise.lowering.views import Buffer, View

Others = ParamSpec("Others")
Result = TypeVar("Result")

MOST_SPARE_BITS = 6
"""No plan needs more, so layers that have more are not told apart."""


def once(
    function: Callable[Concatenate[View, Others], Result],
) -> Callable[Concatenate[View, Others], Result]:
    """Keeps a function's result for a view of constants, as long as those live."""
    results = weakref.WeakKeyDictionary[Buffer, dict[Hashable, Result]]()

    @functools.wraps(function)
    def remembered(view: View, /, *others: Others.args, **named: Others.kwargs) -> Result:
        known = results.setdefault(view.buffer, {})
        key = (view.dtype, view.offset, view.shape, view.strides, *others, *named.items())
        if key not in known:
            known[key] = function(view, *others, **named)
        return known[key]

    return remembered


@once
def weight_bound(weights: View) -> int:
    """A bound on the weights' magnitudes: that of 7, 8 or 9 bits."""
    if weights.dtype != "int8":
        return 255
    # Quantisers give each output the whole range, so the first few nearly always settle it.
    parts = (weights.contents()[:1, :4], weights.contents())
    is_small = all(each.min(initial=0) >= -64 and each.max(initial=0) <= 64 for each in parts)
    return 64 if is_small else 128


@once
def totals(weights: View) -> Array:
    """The sum of each output's weights: [group, output]."""
    return cast(Array, weights.contents().sum((2, 3, 4, 5), np.int32))


@once
def joined_along_width(weights: View) -> Value:
    """The weights, with the taps along the width as more input channels."""
    groups, outputs, channels, depth, height, width = weights.shape
    joined = weights.contents().transpose(0, 1, 5, 2, 3, 4)
    return Value.constant(joined.reshape(groups, outputs, width * channels, depth, height, 1))


@once
def spare_bits(weights: View) -> int:
    """The top bits of int32 that no sum can need. It is negative if a sum might not fit."""
    spare = _bits_above(weight_bound(weights) * math.prod(weights.shape[2:]))
    # Only Winograd has a use for the closer bound, which takes a pass over the weights.
    if 0 <= spare < MOST_SPARE_BITS and math.prod(weights.shape[3:]) > 1:
        sizes = np.abs(weights.contents()).view(f"u{weights.dtype}").sum((2, 3, 4, 5), np.int32)
        spare = _bits_above(int((sizes + np.abs(totals(weights))).max(initial=0)) // 2)
    return min(spare, MOST_SPARE_BITS)


def _bits_above(total: int) -> int:
    """The spare bits, if neither the positive nor the negative weights add up to more."""
    return 31 - (255 * total).bit_length()
