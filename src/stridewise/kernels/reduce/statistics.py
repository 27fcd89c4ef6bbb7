"""Per-channel statistics: gathered from a tensor, and combined into means or a norm's factors."""

from dataclasses import dataclass

from stridewise.base.rounding import ceil_div
from stridewise.codegen import Emitter, Int, Kernel, Tensor, Vector, is_constant, minimum, unravel
from stridewise.codegen.scalars import maximum
from stridewise.kernels.common.moments import Accumulator, Moment, PartialSums
from stridewise.kernels.machine import COSTS
from stridewise.kernels.tasks import Splits, share_of

VECTORS_AT_A_TIME = 2


@dataclass(frozen=True)
class GatherStatistics(Kernel):
    """Gathers the statistics of a tensor whose producer could not do it on the way."""

    channels: int

    def emit(self, k: Emitter, *, x: Tensor, statistics: Tensor, splits: Splits) -> None:
        (sample, _, _), (part, first, stop) = (share_of(k, split) for split in splits)
        record = PartialSums(k, statistics, sample, part)
        record.clear(0, self.channels)
        for start, width in k.pieces(self.channels, VECTORS_AT_A_TIME * k.lanes):
            columns = [(start + at, min(k.lanes, width - at)) for at in range(0, width, k.lanes)]
            totals = [Accumulator(record, *column) for column in columns]
            with k.range(first, stop) as number:
                pixel = x.at(sample, 0, *unravel(number, x.shape[2:]))
                for total, (channel, count) in zip(totals, columns, strict=True):
                    total.add((pixel + channel).load(count), may_be_first=True)
            for total in totals:
                total.save()


@dataclass(frozen=True)
class GatherPlanarStatistics(Kernel):
    """The same for a tensor in planes."""

    def emit(self, k: Emitter, *, x: Tensor, statistics: Tensor, splits: Splits) -> None:
        (sample, _, _), (part, first, stop) = (share_of(k, split) for split in splits)
        record, (_, channels, *rows, width) = PartialSums(k, statistics, sample, part), x.shape
        record.clear(0, channels)
        with k.range(channels) as channel, k.range(first // width, ceil_div(stop, width)) as row:
            left, right = maximum(first - row * width, 0), minimum(stop - row * width, width)
            pixel = x.at(sample, channel, *unravel(row, tuple(rows)), left)
            record.add_run(channel, pixel, 1, right - left)


def _mean_and_variance(
    k: Emitter, statistics: Tensor, sample: Int, channel: Int, count: Int
) -> tuple[Vector, Vector]:
    """Combine the parts for a vector of channels, in order and about a common origin."""

    def read(part: Int, moment: Moment) -> Vector:
        place = PartialSums(k, statistics, sample, part).at(moment, channel)
        return place.load(count).convert("float64")

    origin = read(0, Moment.ORIGIN)
    pixels, total, squares = (k.variable(origin.like(0)) for _ in range(3))
    with k.range(statistics.shape[1]) as part:
        for moment in Moment:  # The parts lie too far apart for the CPU to fetch them in time.
            later = minimum(part + COSTS.parts_ahead, statistics.shape[1] - 1)
            PartialSums(k, statistics, sample, later).at(moment, channel).prefetch()
        own, shift = read(part, Moment.SUM), read(part, Moment.ORIGIN) - origin
        moved = own + shift * read(part, Moment.COUNT)
        pixels.value += read(part, Moment.COUNT)
        total.value += moved
        squares.value += read(part, Moment.SQUARES) + shift * (own + moved)
    offset = total.value / pixels.value
    return origin + offset, (squares.value / pixels.value - offset * offset).at_least(0)


def _plain_sum(k: Emitter, statistics: Tensor, sample: Int, channel: Int, count: Int) -> Vector:
    """Combine parts that hold nothing but their sums."""
    total = k.variable(k.splat(0, "float64"))
    with k.range(statistics.shape[1]) as part:
        total.value += PartialSums(k, statistics, sample, part).at(Moment.SUM, channel).load(count)
    return total.value


@dataclass(frozen=True)
class CombineMeans(Kernel):
    of_squares: bool = False
    """Whether it gives the mean squared deviation, which is the variance."""

    def emit(
        self, k: Emitter, *, statistics: Tensor, means: Tensor, pixels: Int, splits: Splits
    ) -> None:
        (sample, _, _), (_, first, stop) = (share_of(k, split) for split in splits)
        with k.range(first, stop, k.lanes) as channel:
            count = minimum(stop - channel, k.lanes)
            place = (k, statistics, sample, channel, count)
            if is_constant(statistics.shape[2], 1):
                mean = _plain_sum(*place) / k.splat(k.index(pixels), "float64")
            else:
                mean = _mean_and_variance(*place)[self.of_squares]
            means.at(sample, channel).store(mean.convert("float32"), count, means.strides[1])


@dataclass(frozen=True)
class CombineFactors(Kernel):
    """Makes a norm's factors, [multiplier or addend, sample, channel], whole groups to a task."""

    epsilon: float

    def emit(
        self,
        k: Emitter,
        *,
        statistics: Tensor,
        scale: Tensor,
        bias: Tensor,
        steps: Tensor | None,
        factors: Tensor,
        group_size: Int,
        splits: Splits,
    ) -> None:
        (sample, _, _), (_, first, stop) = (share_of(k, split) for split in splits)
        means = k.scratch.cast("float64")
        variances = means + (stop - first + k.lanes)
        with k.range(0, stop - first, k.lanes) as n:
            count = minimum(stop - first - n, k.lanes)
            mean, variance = _mean_and_variance(k, statistics, sample, first + n, count)
            (means + n).store(mean)
            (variances + n).store(variance)
        with k.range(0, stop - first, group_size) as start:
            size = k.splat(k.index(group_size), "float64", 1)
            total, spread = k.variable(size.like(0)), k.variable(size.like(0))
            with k.range(start, start + group_size) as n:
                total.value += (means + n).load(lanes=1)
            mean = total.value / size
            with k.range(start, start + group_size) as n:
                deviation = (means + n).load(lanes=1) - mean
                spread.value += (variances + n).load(lanes=1) + deviation * deviation
            step = steps.at(sample, first + start).load(lanes=1).convert("float64") if steps else 1
            inverse = 1 / (spread.value / size + self.epsilon / (step * step)).intrinsic("sqrt")
            with k.range(first + start, first + start + group_size) as channel:
                gamma, beta = (
                    t.at(channel).load(lanes=1).convert("float64") for t in (scale, bias)
                )
                # The addend is worked out from the rounded multiplier, so their errors cancel.
                multiplier = (gamma * inverse).convert("float32")
                addend = beta - mean * multiplier.convert("float64")
                factors.at(0, sample, channel).store(multiplier)
                factors.at(1, sample, channel).store(addend.convert("float32"))
