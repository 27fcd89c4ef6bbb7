"""Rearranges weights into the panels that kernels read, transforming them for Winograd."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from stridewise.codegen import (
    Emitter,
    Int,
    Kernel,
    Pointer,
    Tensor,
    Vector,
    choose,
    dot,
    minimum,
    transpose,
    unravel,
)
from stridewise.kernels.common.loops import whole_or_part
from stridewise.kernels.conv.multiply import FLOAT32, Multiply
from stridewise.kernels.tasks import Splits, share_of
from stridewise.kernels.winograd.boxes import box_pitches, lines_along, transform_in_place
from stridewise.kernels.winograd.transforms import Scheme, matrices

Cell = tuple[Int, ...]
"""A tap of the packed weights, which for Winograd is a point."""
AnyTensor = tuple[Tensor, tuple[Int, ...], tuple[Int, ...]]
"""A first element, a shape and strides. Those are plain numbers, so a few packers serve all."""
PanelArguments = tuple[AnyTensor, AnyTensor, Int]
"""The weights, the packed weights, and the outputs in a panel."""


def tensor_of(argument: AnyTensor) -> Tensor:
    first, shape, strides = argument
    return replace(first, shape=shape, strides=strides)


@dataclass(frozen=True)
class Pack(Kernel):
    """Packs [group, output, input, *taps] into [band, group, panel, input, *taps, lane].

    A panel has zeros in the rest of the vectors that its outputs reach.
    """

    schemes: tuple[Scheme, ...] | None
    multiply: Multiply

    def emit(self, k: Emitter, *, panels: PanelArguments, splits: Splits) -> None:
        panel, products = Panel(k, self.schemes, panels, splits), self.multiply.products
        _, first, stop = share_of(k, splits[2])
        with panel.vectors():
            if not self.schemes and self.multiply == FLOAT32 and panel.weights.dtype == "float32":
                first = _transpose_squares(k, panel, first, stop)
            with k.range(first, stop) as word:
                loads = [panel.taps(word * products + n) for n in range(products)]
                with panel.cells() as cell:
                    words = self.multiply.weight_words([load(cell) for load in loads])
                    panel.store(word, cell, words)


class Panel:
    """A task's panel, which it packs a vector of outputs at a time."""

    def __init__(
        self,
        k: Emitter,
        schemes: tuple[Scheme, ...] | None,
        arguments: PanelArguments,
        splits: Splits,
    ) -> None:
        weights, packed, outputs = arguments
        self.k, self.schemes = k, schemes
        self.weights, self.packed = tensor_of(weights), tensor_of(packed)
        (self.group, _, _), (number, _, _) = (share_of(k, split) for split in splits[:2])
        self._source = self.weights.at(self.group, number * outputs)
        self._target = self.packed.at(*unravel(self.group, self.packed.shape[:2]), number)
        self._outputs = minimum(outputs, self.weights.shape[1] - number * outputs)

    @contextmanager
    def vectors(self) -> Iterator[None]:
        """A loop over the vectors. Each has `count` outputs, the first of which is at `source`."""
        with self.k.range(0, self._outputs, self.k.lanes) as lane:
            self._lane, self.source = lane, self._source + lane * self.weights.strides[1]
            self.count = minimum(self._outputs - lane, self.k.lanes)
            yield

    def cells(self) -> AbstractContextManager[Cell]:
        sizes = [each.points for each in self.schemes] if self.schemes else self.packed.shape[4:7]
        return lines_along(self.k, -1, list(sizes))

    def place(self, word: Int, cell: Cell) -> Pointer:
        return self._target + self._lane + dot((word, *cell), self.packed.strides[3:7])

    def store(self, word: Int, cell: Cell, values: Vector) -> None:
        k, place = self.k, self.place(word, cell)
        if self.packed.is_streamed:
            place.stream(values)
            return
        for room in whole_or_part(k, self.packed.shape[7] - self._lane, k.lanes):
            place.store(values, room)

    def taps(self, channel: Int) -> Callable[[Cell], Vector]:
        """A function from a cell to its vector of outputs, for one input channel."""
        k, schemes, inputs = self.k, self.schemes, self.weights.shape[2]
        (output_stride, input_stride), strides = self.weights.strides[1:3], self.weights.strides[3:]
        first_tap = self.source + minimum(channel, inputs - 1) * input_stride

        def load(tap: Cell) -> Vector:
            stored = (first_tap + dot(tap, strides)).load(self.count, output_stride)
            return stored.convert("float32").only_if(channel < inputs)

        if schemes is None:
            return load
        pitches = box_pitches(schemes, k.lanes)
        box = k.stack(schemes[0].points * pitches[0])
        sizes: list[Int] = [scheme.taps for scheme in schemes]
        with lines_along(k, -1, sizes) as tap:
            (box + dot(tap, pitches)).store(load(tap))
        for axis, scheme in enumerate(schemes):
            transform_in_place(k, matrices(scheme).taps, box, pitches, axis, sizes)
        return lambda point: (box + dot(point, pitches)).load()


def _transpose_squares(k: Emitter, panel: Panel, first: Int, stop: Int) -> Int:
    """Pack whole vectors of neighbouring inputs without gathers. Gives the first input left."""
    (output_stride, input_stride), strides = panel.weights.strides[1:3], panel.weights.strides[3:]
    applies = (input_stride > 0) & (input_stride < 2) & (panel.count >= k.lanes)
    end = choose(applies, stop - (stop - first) % k.lanes, first)
    with k.range(first, end, k.lanes) as word, panel.cells() as cell:
        corner, place = panel.source + word + dot(cell, strides), panel.place(word, cell)
        rows = [(corner + n * output_stride).load() for n in range(k.lanes)]
        for n, column in enumerate(transpose(rows)):
            (place + n * panel.packed.strides[3]).store(column)
    return end
