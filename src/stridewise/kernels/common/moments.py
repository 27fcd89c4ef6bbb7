"""The running sums from which a channel's mean and variance are worked out.

They are float64. In float32 a long run of one value, such as a scan's background, rounds the same
way at every step, and the sums drift. Only a short run is summed in float32, about its own mean.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from stridewise.codegen import Emitter, Int, Pointer, Tensor, Vector, is_constant, minimum
from stridewise.kernels.common.loops import Span, vectors

SHORTEST_RUN, LONGEST_RUN = 6, 16
"""The pixels from which a run in float32 repays its merging, and up to which it cannot drift."""


class Moment(IntEnum):
    """The rows of a task's record. Where only a mean is wanted, it has just the first.

    Otherwise the sums are of differences from the task's first value, its origin, so that a large
    mean costs no precision and a constant has a variance of exactly 0.
    """

    SUM = 0
    SQUARES = 1
    COUNT = 2
    ORIGIN = 3

    @property
    def dtype(self) -> str:
        return "uint32" if self is Moment.COUNT else "float64"


class PartialSums:
    """One task's part of a table of statistics, which is [sample, part, moment, channel]."""

    def __init__(self, k: Emitter, table: Tensor, sample: Int, part: Int) -> None:
        self.k, self._table, self._place = k, table, (sample, part)
        self.moments = [Moment.SUM] if is_constant(table.shape[2], 1) else list(Moment)

    def at(self, moment: Moment, channel: Int) -> Pointer:
        return self._table.at(*self._place, moment.value).cast(moment.dtype) + channel

    def clear(self, first_channel: Int, stop_channel: Int) -> None:
        k = self.k
        with k.range(first_channel, stop_channel, k.lanes) as channel:
            count = minimum(stop_channel - channel, k.lanes)
            for moment in self.moments:
                self.at(moment, channel).store(k.splat(0, moment.dtype), count)

    def add_run(self, channel: Int, first: Pointer, step: Int, pixels: Int) -> None:
        """Add one or more pixels of a channel, which are `step` apart in memory."""
        k, has_origin = self.k, Moment.ORIGIN in self.moments
        old = {moment: self.at(moment, channel).load(lanes=1) for moment in self.moments}
        origin = k.splat(0, "float64", 1)
        if has_origin:
            opening = first.load(lanes=1).convert("float64")
            origin = old[Moment.COUNT].equals(0).select(opening, old[Moment.ORIGIN])
            self.at(Moment.ORIGIN, channel).store(origin)
            self.at(Moment.COUNT, channel).store(old[Moment.COUNT] + k.splat(pixels, "uint32", 1))
        total, squares = (k.variable(k.splat(0, "float64")) for _ in range(2))
        for x, count in vectors(k, Span(0, pixels), k.lanes):
            values = (first + x * step).load(count, step).convert("float64")
            difference = k.first_lanes(count).select(values - origin.shuffle([0] * k.lanes), 0)
            total.value += difference
            squares.value = difference.fma(difference, squares.value)
        for moment, sums in zip(self.moments, (total, squares), strict=False):
            added = sums.value.across(Vector.__add__).resized(1)
            self.at(moment, channel).store(old[moment] + added)


def _summed_in_pairs(row: Sequence[Vector]) -> Vector:
    """The total of some vectors, added so that few additions wait for each other."""
    half = len(row) // 2
    return _summed_in_pairs(row[:half]) + _summed_in_pairs(row[half:]) if half else row[0]


class _Run:
    """The float32 sums of a few pixels: of their differences from an origin, and of the squares.

    Squares about a spike would cancel, so where they are wanted the origin is the first row's mean.
    """

    def __init__(self, k: Emitter, wants_squares: bool) -> None:
        self.k, self.wants_squares, self.pixels = k, wants_squares, k.variable(k.index(0))
        self.origin, self.total, self.squares = (k.variable(k.splat(0)) for _ in range(3))

    def add(self, row: Sequence[Vector], valid: Int) -> None:
        k = self.k
        pixels = k.index(minimum(valid, len(row)))
        with k.when(self.pixels.value <= 0):
            mean = _summed_in_pairs(row) / k.splat(pixels)
            self.origin.value = mean if self.wants_squares else row[0]
        self.pixels.value += pixels
        with k.section() as leave:
            for number, values in enumerate(row):
                leave(number > 0 and valid <= number)
                difference = values - self.origin.value
                self.total.value += difference
                self.squares.value = difference.fma(difference, self.squares.value)


class Accumulator:
    """A vector of channels of a record, held in registers while pixels are added to it."""

    def __init__(self, record: PartialSums, channel: Int, count: int) -> None:
        self._k, self._count = record.k, count
        self._run: _Run | None = None
        self._places = [record.at(moment, channel) for moment in record.moments]
        self._moments = [record.k.variable(place.load(count)) for place in self._places]

    @contextmanager
    def short_run(self, most_pixels: int) -> Iterator[None]:
        """A block that adds rows of too few pixels to drift, so that it may sum them in float32."""
        if self._run or not SHORTEST_RUN <= most_pixels <= LONGEST_RUN:
            yield
            return
        self._run = run = _Run(self._k, wants_squares=len(self._moments) > 1)
        yield
        self._run = None
        self._merge(run)

    def _merge(self, run: _Run) -> None:
        """Add a run's sums, moved to the record's origin."""
        k, sums = self._k, (run.origin, run.total, run.squares)
        first, own, own_squares = (each.value.convert("float64") for each in sums)
        length = k.splat(run.pixels.value, "float64")
        if not run.wants_squares:
            self._moments[Moment.SUM].value += first.fma(length, own)
            return
        total, squares, pixels, origin = self._moments
        origin.value = pixels.value.equals(0).select(first, origin.value)
        shift = first - origin.value
        moved = shift.fma(length, own)
        pixels.value += k.splat(run.pixels.value, "uint32")
        total.value += moved
        squares.value += shift.fma(own + moved, own_squares)

    def add_row(self, row: Sequence[Vector], valid: Int) -> None:
        """Add the first `valid` (one or more) of some pixels. The others must be zero."""
        with self.short_run(len(row)):
            if self._run:
                self._run.add([each.convert("float32") for each in row], valid)
                return
            with self._k.section() as leave:
                for number, values in enumerate(row):
                    leave(number > 0 and valid <= number)
                    self.add(values, may_be_first=number == 0)

    def add(self, values: Vector, *, may_be_first: bool) -> None:
        values = values.convert("float64")
        if len(self._moments) == 1:
            self._moments[Moment.SUM].value += values
            return
        total, squares, pixels, origin = self._moments
        if may_be_first:
            origin.value = pixels.value.equals(0).select(values, origin.value)
        difference = values - origin.value
        pixels.value += 1
        total.value += difference
        squares.value = difference.fma(difference, squares.value)

    def save(self) -> None:
        for place, moment in zip(self._places, self._moments, strict=True):
            place.store(moment.value, self._count)
