"""Loops over ranges of a tensor's axes, and over the vectors of a row."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from stridewise.base.rounding import ceil_div
from stridewise.codegen import Emitter, Int, is_constant, maximum, minimum


class Span(NamedTuple):
    start: Int
    stop: Int
    number: Int = 0
    """Which part of its axis it is, where tasks share the axis."""


@contextmanager
def nest(k: Emitter, spans: Sequence[Span]) -> Iterator[tuple[Int, ...]]:
    """A loop for each span, the first outermost."""
    with ExitStack() as loops:
        yield tuple(loops.enter_context(k.range(span.start, span.stop)) for span in spans)


def vectors(k: Emitter, span: Span, lanes: int) -> Iterator[tuple[Int, Int]]:
    """A loop over whole vectors and then any rest, as `for start, count in vectors(...)`."""
    rest = (span.stop - span.start) % lanes
    whole = span.stop - rest
    if not is_constant(whole, 0):
        with k.range(span.start, whole, lanes) as start:
            yield start, lanes
    if not is_constant(rest, 0):
        with k.when(rest > 0):
            yield whole, rest


def steps_within(first: Int, step: Int, count: Int, size: Int) -> Span:
    """Of `count` places, `step` apart from the `first`, those that lie from 0 to before `size`."""
    start, stop = (minimum(ceil_div(maximum(end - first, 0), step), count) for end in (0, size))
    return Span(start, stop)


def whole_or_part(k: Emitter, remaining: Int, lanes: int) -> Iterator[Int]:
    """Yields min(remaining, lanes). Where masks are slow, a whole vector gets its own branch."""
    if k.isa.has_masks:
        yield minimum(remaining, lanes)
        return
    for is_whole in k.either(remaining >= lanes):
        yield lanes if is_whole else remaining
