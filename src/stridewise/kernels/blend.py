"""Adds up the predictions of overlapping windows, which come in the order of a loop nest.

Each axis has a carry, which holds what the next window along that axis will add to. A voxel
gathers the carries from the innermost loop outwards, and stops in the first whose next window
covers it. A voxel that passes them all is finished. So nothing is ever cleared, and nothing is
kept that no later window overlaps.

Tensors are [channel, depth, height, width], with a contiguous last axis.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from stridewise.codegen import (
    Bool,
    Emitter,
    Index,
    Int,
    Kernel,
    Pointer,
    Tensor,
    choose,
    equal,
    is_constant,
    maximum,
    minimum,
    unravel,
)
from stridewise.kernels.spans import Span, nest, vectors

Carry = tuple[Tensor, Index, Index]
"""The sums, how many planes the last window left there, and how many planes finish now."""

_ROWS_AHEAD = 6


@dataclass(frozen=True)
class Blend(Kernel):
    """A task takes one channel. One more than the prediction has sums the weights themselves.

    It walks every axis upwards, so a carry can be shifted down in place. It adds only the window's
    `planes`, and `finished` starts with the first of those.
    """

    order: tuple[int, ...]
    """Of the loops over the windows, outermost first."""

    def emit(
        self,
        k: Emitter,
        prediction: Tensor,
        weight: Tensor,
        terms: Index,
        planes: tuple[Index, Index],
        carries: tuple[Carry | None, ...],
        finished: Tensor,
    ) -> None:
        channels = prediction.shape[0]
        source = _channel(prediction, minimum(k.task, channels - 1))
        widths = [
            _part(weight.shape[2], carries[2], number) for number in range(_parts(carries[2]))
        ]
        finished = Tensor(finished.at(0, -planes[0]), (), finished.strides)
        for depth, height in _bundles(k, weight.shape[:2], carries[:2]):
            routes = [
                self._route(k, [depth.start, height.start, width.start], carries, finished)
                for width in widths
            ]
            wanted = Span(maximum(depth.start, planes[0]), minimum(depth.stop, planes[1]))
            with nest(k, [wanted, height]) as row:
                for width, (addends, target) in zip(widths, routes, strict=True):
                    for x, count in vectors(k, width, k.lanes):
                        values = _visit(source, row, x).load(count)
                        values = values.only_if(k.task < channels, k.splat(terms))
                        total = k.variable(values * weight.at(*row, x).load(count))
                        for is_held, addend in addends:
                            with k.when(is_held):
                                total.value += _visit(addend, row, x).load(count)
                        _visit(target, row, x, write=True).store(total.value, count)

    def _route(
        self, k: Emitter, corner: list[Int], carries: tuple[Carry | None, ...], finished: Tensor
    ) -> tuple[list[tuple[Bool, Tensor]], Tensor]:
        """What is added to the voxels of the box at this corner, and where their sums go."""
        addends: list[tuple[Bool, Tensor]] = []
        arrives: Bool = True
        target = _channel(finished, k.task)
        for axis in reversed(self.order):
            if (carry := carries[axis]) is None:
                continue
            sums, held, step = carry
            stays, kept = arrives & (step <= corner[axis]), _channel(sums, k.task)
            addends.append((arrives & (held > corner[axis]), kept))
            origin = (kept.origin + -step * kept.strides[axis]).only_if(stays, target.origin)
            pairs = zip(kept.strides[:-1], target.strides[:-1], strict=True)
            target = Tensor(origin, (), (*(choose(stays, *pair) for pair in pairs), 1))
            arrives = arrives & (step > corner[axis])
        return addends, target


@dataclass(frozen=True)
class Accumulate(Kernel):
    """Adds a term, which may run backwards along any axis, to a total. A task takes one channel."""

    is_first: bool
    is_reversed: bool
    """Whether the term's last axis has the stride -1."""

    def emit(self, k: Emitter, term: Tensor, total: Tensor) -> None:
        *rows, width = (Span(0, size) for size in total.shape[1:])
        with nest(k, rows) as row:
            for x, count in vectors(k, width, k.lanes):
                source, target = term.at(k.task, *row, x), total.at(k.task, *row, x)
                if self.is_reversed and is_constant(count, k.lanes):
                    values = (source + (1 - k.lanes)).load().shuffle(range(k.lanes)[::-1])
                else:
                    values = source.load(count, term.strides[-1])
                target.store(values if self.is_first else values + target.load(count), count)


def _channel(tensor: Tensor, number: Int) -> Tensor:
    return Tensor(tensor.at(number), (), (*tensor.strides[1:-1], 1))


def _visit(channel: Tensor, row: tuple[Int, ...], x: Int, *, write: bool = False) -> Pointer:
    """Also fetches a later row, since rows are too short for the hardware to see them coming."""
    place = channel.at(*row, x)
    (place + _ROWS_AHEAD * channel.strides[1]).prefetch(write=write)
    return place


def _bundles(
    k: Emitter, sizes: tuple[Int, ...], carries: tuple[Carry | None, ...]
) -> Iterator[list[Span]]:
    """`for spans in _bundles(...)`: the sets of a window's rows that take the same routes."""
    counts = tuple(map(_parts, carries))
    with k.range(math.prod(counts)) as bundle:
        yield list(map(_part, sizes, carries, unravel(bundle, counts)))


def _parts(carry: Carry | None) -> int:
    """A carry's two lengths cut its axis in three."""
    return 1 if carry is None else 3


def _part(size: Int, carry: Carry | None, number: Int) -> Span:
    if carry is None:
        return Span(0, size)
    low, high = minimum(*carry[1:]), maximum(*carry[1:])
    is_first, is_second = equal(number, 0), equal(number, 1)
    return Span(
        choose(is_first, 0, choose(is_second, low, high)),
        choose(is_first, low, choose(is_second, high, size)),
    )
