"""Fast convolution along one axis: outputs = A @ ((G @ taps) * (B @ inputs)).

Winograd's algorithm in N dimensions applies one such scheme along each axis in turn.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stridewise.base.dtypes import Array
from stridewise.base.rounding import ceil_div
from stridewise.codegen import Vector

POINTS = {3: (0, 1), 4: (0, 1, -1), 5: (0, 1, -1, 0.5), 6: (0, 0.625, -0.625, 1.5, -1.5)}
"""Where Toom-Cook evaluates, besides infinity, by the number of products. Chosen for low error."""
WHOLE_POINTS = (0, 1, -1, 2, -2)
"""Where an exact scheme evaluates. It takes as many as it needs."""
WEIGHT_GROWTH = 7
"""How much larger an exact scheme may make the weights, to spare the outputs a multiplication."""

Matrix = tuple[tuple[float, ...], ...]


class Matrices(NamedTuple):
    inputs: Matrix
    taps: Matrix
    outputs: Matrix
    gain: int = 1
    """How many times too large the outputs are."""


class Scheme(NamedTuple):
    """F(outputs, taps). A strided one is the sum of plain ones over the phases of its input."""

    outputs: int
    taps: int
    stride: int = 1
    is_exact: bool = False
    """Whether its matrices hold only whole numbers."""

    @property
    def points(self) -> int:
        """The number of inputs that it reads, and of products that it makes."""
        return (self.outputs - 1) * self.stride + self.taps

    @property
    def input_dtype(self) -> str:
        """The type in which inputs are transformed."""
        return "int16" if self.is_exact else "float32"

    @property
    def exists(self) -> bool:
        longest = ceil_div(self.taps, self.stride)
        return self.stride <= self.taps and (
            self.outputs == 1 or (longest > 1 and self.outputs + longest - 1 in POINTS)
        )

    def __str__(self) -> str:
        return f"F({self.outputs},{self.taps}{f'/{self.stride}' if self.stride > 1 else ''})"


def schemes_for(size: int, taps: int, stride: int) -> list[Scheme]:
    """The schemes that exist for an axis with `size` outputs, the smallest first."""
    schemes = (Scheme(outputs, taps, stride) for outputs in range(1, min(size, 4) + 1))
    return [scheme for scheme in schemes if scheme.exists]


@functools.cache
def matrices(scheme: Scheme) -> Matrices:
    inputs = np.zeros((scheme.points, scheme.points))
    taps = np.zeros((scheme.points, scheme.taps))
    outputs = np.zeros((scheme.outputs, scheme.points))
    for phase in range(scheme.stride):
        own = slice(phase, None, scheme.stride)
        count = len(range(scheme.taps)[own])
        parts = _toom_cook(scheme.outputs, count, scheme.is_exact)
        inputs[own, own], taps[own, own], outputs[:, own] = parts
    gain = _clear_fractions(taps, outputs) if scheme.is_exact else 1
    b, g, a = (tuple(map(tuple, each.round(12).tolist())) for each in (inputs, taps, outputs))
    return Matrices(b, g, a, gain)


def _clear_fractions(taps: Array, outputs: Array) -> int:
    """Multiply each point by one number that leaves no fraction, and return that number."""
    denominators = [round(1 / np.abs(row[row != 0]).min()) for row in taps]
    gain = math.lcm(*denominators)
    for point, denominator in enumerate(denominators):
        row, factor = (taps[point] * denominator).round(), gain // denominator
        room = max(1, int(WEIGHT_GROWTH / np.abs(row).sum()))
        share = max(n for n in range(1, room + 1) if factor % n == 0)
        taps[point] = row * share
        outputs[:, point] *= factor // share
    return gain


@functools.cache
def alike_points(scheme: Scheme) -> tuple[range, ...]:
    """The runs of points that enter the outputs alike, so that their products can be summed.

    The phases of a strided axis have such points in common, and one output has only one run.
    """
    columns = list(zip(*matrices(scheme).outputs, strict=True))
    starts = [n for n, column in enumerate(columns) if n == 0 or column != columns[n - 1]]
    return tuple(map(range, starts, [*starts[1:], len(columns)]))


def _toom_cook(outputs: int, taps: int, is_exact: bool) -> tuple[Array, Array, Array]:
    products = outputs + taps - 1
    if outputs == 1:
        return np.eye(taps), np.eye(taps), np.ones((1, taps))
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    points = WHOLE_POINTS[: products - 1] if is_exact else POINTS[products]

    def evaluation(terms: int) -> Array:
        finite = np.vander(np.array(points, float), terms, increasing=True)
        return np.vstack((finite, np.eye(terms)[-1]))

    interpolation = np.linalg.inv(evaluation(products)).T
    # With a leading 1 in each row the inputs need no multiply. The weights take the factor.
    leading = np.array([[row[np.abs(row) > 1e-9][-1]] for row in interpolation])
    return interpolation / leading, evaluation(taps) * leading, evaluation(outputs).T


def apply_matrix(
    matrix: Matrix, values: Sequence[Vector], dtype: str | None = None
) -> list[Vector]:
    """matrix @ values, sharing the work that the points +p and -p have in common.

    With a `dtype`, the vectors only carry the bits of numbers of that type.
    """
    if dtype and dtype != values[0].dtype:
        results = _apply(matrix, [each.reinterpret(dtype) for each in values])
        return [each.reinterpret(values[0].dtype) for each in results]
    return _apply(matrix, values)


def _apply(matrix: Matrix, values: Sequence[Vector]) -> list[Vector]:
    weights, values = np.array(matrix), list(values)
    for i, j in _mirrored(weights.T):
        values[i], values[j] = values[i] + values[j], values[i] - values[j]
        weights[:, [i, j]] = weights[:, [i, j]] @ np.array([[0.5, 0.5], [0.5, -0.5]])
    results: dict[int, Vector] = {}
    for i, j in _mirrored(weights):
        opposed = (weights[i] - weights[j]) / 2
        factor = opposed[opposed != 0][-1]
        parts = [_combine(weights[i] - opposed, values), _combine(opposed / factor, values)]
        results[i], results[j] = _combine([1, factor], parts), _combine([1, -factor], parts)
    return [results[i] if i in results else _combine(row, values) for i, row in enumerate(weights)]


def _mirrored(rows: Array) -> list[tuple[int, int]]:
    """Pairs of rows that differ in the signs of some, but not all, of their entries."""
    pairs: list[tuple[int, int]] = []
    for i, j in itertools.combinations(range(len(rows)), 2):
        unused = not {i, j} & {number for pair in pairs for number in pair}
        same_sizes = np.array_equal(np.abs(rows[i]), np.abs(rows[j]))
        if unused and same_sizes and (rows[i] + rows[j]).any() and (rows[i] - rows[j]).any():
            pairs.append((i, j))
    return pairs


def _combine(weights: Sequence[float] | Array, values: Sequence[Vector]) -> Vector:
    terms = [(float(w), value) for w, value in zip(weights, values, strict=True) if w]
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        if abs(weight) == 1:
            total = total + value if weight > 0 else total - value
        else:
            total = value.fma(weight, total)
    return total
