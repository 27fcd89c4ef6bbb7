"""Winograd without rounding, for quantised layers: 16-bit operands, and int32 sums that may wrap.

Exact schemes have whole numbers in their matrices, and give a multiple of each output. Only its low
32 bits are known. An odd factor can still be divided out, but each 2 costs a bit of range.
"""

import math
from collections.abc import Sequence

import numpy as np

from stridewise.codegen import Int, Vector
from stridewise.kernels.common.source import Reader
from stridewise.kernels.conv.zero_points import zero_point
from stridewise.kernels.winograd.faces import Load
from stridewise.kernels.winograd.transforms import Scheme, matrices

LARGEST_OPERAND = 2**15 - 1
CODE_RANGE = 255


def fits(schemes: Sequence[Scheme], largest_weight: int, spare_bits: int) -> bool:
    """Whether these schemes are exact for any codes, if the sums leave so many bits free."""
    # Codes less their zero point lie around 0. So only one sign's factors can add up.
    signs = [(1, 0)]
    for scheme in schemes:
        rows = np.array(matrices(scheme).inputs)
        own = set(zip(rows.clip(min=0).sum(1), (-rows).clip(min=0).sum(1), strict=True))
        signs = [(a * c + b * d, a * d + b * c) for a, b in signs for c, d in own]
    weight_growth = math.prod(np.abs(matrices(each).taps).sum(1).max() for each in schemes)
    largest = max(CODE_RANGE * max(map(max, signs)), largest_weight * weight_growth)
    return bool(largest <= LARGEST_OPERAND) and _gain(schemes)[1] <= spare_bits


def pair_loader(reader: Reader, count: Int) -> Load:
    """A function from the address of `count` codes to words of two, less their zero point."""
    lanes = 2 * reader.k.lanes
    zero = zero_point(reader, "int16", lanes)
    return lambda first: (first.load(count, lanes=lanes).convert("int16") - zero).reinterpret(
        "float32"
    )


def without_gain(schemes: Sequence[Scheme], results: Vector) -> Vector:
    """The layer's sums in float32, from what the output transforms give."""
    odd, twos = _gain(schemes)
    return (results * pow(odd, -1, 2**32) >> twos).convert("float32")


def _gain(schemes: Sequence[Scheme]) -> tuple[int, int]:
    """What the outputs are multiplied by: an odd number, and the exponent of a power of two."""
    gain = math.prod(matrices(each).gain for each in schemes)
    twos = (gain & -gain).bit_length() - 1
    return gain >> twos, twos
