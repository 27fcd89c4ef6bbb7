"""The `Random` operator. Any task can make any part of a counter-based stream.

Nothing here is fused or approximated by the CPU, so every target gives the same bits.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.codegen import (
    CACHE_LINE,
    Emitter,
    Index,
    Int,
    Kernel,
    Tensor,
    Vector,
    computed_as,
    transpose,
)
from stridewise.codegen.scalars import maximum, minimum
from stridewise.graph.operators.random import KEY_STEPS, MULTIPLIERS, ROUNDS, WORD

TASK_ELEMENTS = 1 << 16
ELEMENTS_AHEAD = 1024
UNROLLED_ROUNDS = 2
CHAINS = 4
"""The vectors of blocks that take each round together, so that none waits for its own products."""

Words = Sequence[Vector]
"""The uint32 words of a counter, a block or a key."""


def philox(k: Emitter, counters: Sequence[Words], key: Words) -> list[list[Vector]]:
    """The block of four words for each counter of four, under a key of two.

    A product's lanes come out crossed, and go to the other pair of words. So the first pair is kept
    crossed throughout, and the second plain.
    """
    states = [
        [k.variable(word) for word in (_crossed(a), _crossed(b), c, d)] for a, b, c, d in counters
    ]
    keys = [k.variable(word) for word in key]
    for _ in _rounds(k):
        for state in states:
            a, b, c, d = (word.value for word in state)
            high, state[1].value = _product(c, MULTIPLIERS[1])
            state[0].value = high ^ (b ^ keys[0].value)
            high, state[3].value = _product(a, MULTIPLIERS[0])
            state[2].value = high ^ (d ^ keys[1].value)
        for word, step in zip(keys, KEY_STEPS, strict=True):
            word.value += step
    return [[_crossed(a.value), _crossed(b.value), c.value, d.value] for a, b, c, d in states]


def _rounds(k: Emitter) -> Iterator[None]:
    """A loop over the rounds. The first are unrolled, since much of a counter is constant."""
    yield from [None] * UNROLLED_ROUNDS
    with k.range(ROUNDS - UNROLLED_ROUNDS):
        yield


def _product(words: Vector, multiplier: int) -> tuple[Vector, Vector]:
    """The upper and lower 32 bits of each product. In `_crossed` order, each takes one shuffle."""
    pairs, lanes = words.reinterpret("uint64"), words.lanes
    even, odd = ((each * multiplier).reinterpret("float32") for each in (pairs & WORD, pairs >> 32))
    lows = [first + pick for first in range(0, lanes, 4) for pick in (0, 2, lanes, lanes + 2)]
    high, low = (even.shuffle([pick + half for pick in lows], odd) for half in (1, 0))
    return high.reinterpret("uint32"), low.reinterpret("uint32")


def _crossed(words: Vector) -> Vector:
    """The middle two of every four lanes, exchanged."""
    return words.shuffle([first + n for first in range(0, words.lanes, 4) for n in (0, 2, 1, 3)])


@dataclass(frozen=True)
class RandomFill(Kernel):
    """Fills a contiguous vector with `offset + scale * draw`, kept within `least` and `most`."""

    normal: bool
    """Whether a draw is standard normal, and not uniform in [0, 1)."""

    def emit(self, k: Emitter, *, out: Tensor, seed: Index, terms: tuple[Index, ...]) -> None:
        """Emit one task. `terms` are the bits of those four numbers as float64."""
        dtype = computed_as(out.dtype)
        offset, scale, least, most = (
            k.splat(term, "int64").reinterpret("float64").convert(dtype) for term in terms
        )
        key = _halves(k.splat(seed, "uint64"))
        per_block = 16 // ITEM_BYTES[dtype]
        first, step = k.task * TASK_ELEMENTS, per_block * k.lanes
        stop = minimum(first + TASK_ELEMENTS, out.shape[0])
        held = Tensor(k.stack(CHAINS * 4 * k.lanes, "uint32"), (), (4 * k.lanes, k.lanes))
        with k.range(first, stop, CHAINS * step) as start:
            # A task's blocks all have one upper word, since its length is a power of two.
            low, high = _halves(k.splat(start // per_block, "uint64"))
            lows = (
                low + k.vector(range(n * k.lanes, (n + 1) * k.lanes), "uint32")
                for n in range(CHAINS)
            )
            counters = [(each, high, low.like(0), low.like(0)) for each in lows]
            for n, block in enumerate(philox(k, counters, key)):
                for number, word in enumerate(block):
                    held.at(n, number).store(word)
            with k.range(CHAINS) as chain:
                for line in range(0, step, CACHE_LINE // ITEM_BYTES[out.dtype]):
                    (out.origin + start + chain * step + line + ELEMENTS_AHEAD).prefetch(write=True)
                words = [held.at(chain, number).load() for number in range(4)]
                draws = self._draws(words if dtype == "float32" else _joined(words), dtype)
                values = [(draw * scale + offset).at_least(least).at_most(most) for draw in draws]
                _store(k, out, start + chain * step, stop, transpose(values))

    def _draws(self, words: list[Vector], dtype: str) -> list[Vector]:
        if not self.normal:
            return [_uniform(word, dtype) for word in words]
        pairs = zip(words[::2], words[1::2], strict=True)
        return [draw for pair in pairs for draw in _box_muller(*pair, dtype)]


def _store(k: Emitter, out: Tensor, start: Int, stop: Int, vectors: list[Vector]) -> None:
    for whole in k.either(start + len(vectors) * k.lanes <= stop):
        for index, vector in enumerate(vectors):
            place = start + index * k.lanes
            count = k.lanes if whole else minimum(maximum(stop - place, 0), k.lanes)
            (out.origin + place).store(vector, count)


def _halves(wide: Vector) -> tuple[Vector, Vector]:
    return wide.convert("uint32"), (wide >> 32).convert("uint32")


def _joined(words: list[Vector]) -> list[Vector]:
    wide = [word.convert("uint64") for word in words]
    return [wide[0] | (wide[1] << 32), wide[2] | (wide[3] << 32)]


def _uniform(word: Vector, dtype: str) -> Vector:
    form = np.finfo(dtype)
    digits = form.nmant + 1
    return (word >> (form.bits - digits)).convert(f"int{form.bits}").convert(dtype) * 2.0**-digits


def _box_muller(first: Vector, second: Vector, dtype: str) -> tuple[Vector, Vector]:
    """Two normal draws: a point at the radius that one word picks and the angle of the other."""
    bits = np.finfo(dtype).bits
    signed, unit, terms = f"int{bits}", 2.0 ** (1 - bits), 7 if bits == 32 else 12
    positive = ((first >> 1) | 1).convert(signed).convert(dtype) * unit  # in (0, 1]
    radius = (_log(positive, terms) * -2).intrinsic("sqrt")
    half_angle = second.convert(signed).convert(dtype) * (unit * math.pi / 2)
    square = half_angle * half_angle
    cosine = _series(square, [(-1) ** n / math.factorial(2 * n) for n in range(terms)])
    sine = _series(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(terms)])
    sine *= half_angle
    return radius * (cosine * cosine - sine * sine), radius * (sine * cosine * 2)


def _log(x: Vector, terms: int) -> Vector:
    """The logarithm of a positive normal number, by the series of artanh on a mantissa near 1."""
    form = np.finfo(x.dtype)
    signed = f"int{form.bits}"
    pattern = x.reinterpret(signed)
    exponent = (pattern - x.like(math.sqrt(0.5)).reinterpret(signed)) >> form.nmant
    mantissa = (pattern - (exponent << form.nmant)).reinterpret(x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _series(ratio * ratio, [2 / (2 * n + 1) for n in range(terms)])
    return exponent.convert(x.dtype) * math.log(2) + ratio * series


def _series(x: Vector, coefficients: list[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
