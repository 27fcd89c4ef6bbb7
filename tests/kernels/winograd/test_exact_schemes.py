"""Winograd's schemes of whole numbers, followed in NumPy's integers, which wrap as the CPU's do."""

import functools
import itertools

import numpy as np
import pytest

from stridewise.kernels.winograd.integers import fits
from stridewise.kernels.winograd.transforms import Scheme, apply_matrix, matrices

SIZES = itertools.product(range(1, 5), range(1, 8), (1, 2, 3))
SCHEMES = [each for sizes in SIZES if (each := Scheme(*sizes, is_exact=True)).exists]


class Whole(np.ndarray):
    """Stands for a vector of integers, which drops the fraction of any factor."""

    def __mul__(self, factor):
        return np.multiply(self, int(factor))

    def fma(self, factor, addend):
        return self * factor + addend


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_an_exact_scheme_gives_a_multiple_of_the_convolution(scheme):
    rng, (b, g, a, gain) = np.random.default_rng(0), matrices(scheme)
    line, taps = (rng.integers(-255, 256, (n, 1)).view(Whole) for n in (scheme.points, scheme.taps))
    products = np.multiply(np.array(g, int) @ taps, apply_matrix(b, line)).view(Whole)
    expected = np.correlate(line[:, 0], taps[:, 0])[:: scheme.stride]
    np.testing.assert_array_equal(np.ravel(apply_matrix(a, products)), gain * expected)


@pytest.mark.parametrize("largest_weight", [128, 255])
def test_schemes_fit_if_and_only_if_no_operand_can_pass_16_bits(largest_weight):
    answers = set()
    for outputs in itertools.combinations_with_replacement(range(1, 5), 3):
        schemes = [Scheme(n, 3, is_exact=True) for n in outputs]
        b, g = (functools.reduce(np.kron, [matrices(s)[part] for s in schemes]) for part in (0, 1))
        inputs = max(255 * np.maximum(sign * b, 0).sum(1).max() for sign in (1, -1))
        expected = max(inputs, largest_weight * np.abs(g).sum(1).max()) < 2**15
        assert fits(schemes, largest_weight, spare_bits=31) == expected
        answers.add(expected)
    assert answers == {True, False}
