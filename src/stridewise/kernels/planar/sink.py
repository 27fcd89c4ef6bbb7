"""The end of a kernel whose vectors run along the width: its epilogue, stores and statistics."""

from collections.abc import Iterator

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.codegen import CACHE_LINE, Emitter, Int, Pointer, Tensor, dot, is_constant
from stridewise.graph.operators.fused import Formula
from stridewise.kernels.common.formulas import apply_formula
from stridewise.kernels.common.loops import Span, vectors
from stridewise.kernels.common.sink import Position, Sink, SinkArguments, element
from stridewise.kernels.planar.prefetch import PrefetchQueue


class PlanarSink(Sink):
    """A kernel's output in planes, with its epilogue and its statistics."""

    def __init__(
        self, k: Emitter, epilogue: Formula, arguments: SinkArguments, queue: PrefetchQueue
    ) -> None:
        super().__init__(k, epilogue, arguments)
        self.queue = queue

    def fetch_ahead(
        self, position: Position, channel: Int, pixels: Int, ahead: tuple[Int, Int]
    ) -> None:
        """List the lines that the run so many planes and rows `ahead` of this one will touch."""
        for tensor, step in self._touched():
            later = element(tensor, position, channel) + dot(ahead, tensor.strides[2:4])
            self.queue.add(later, pixels * step)

    def fetch(self, position: Position, channel: Int, pixels: Int) -> None:
        """Prefetch the lines that a run will touch, without waiting for their turn in the list."""
        for tensor, step in self._touched():
            with self.k.range(0, pixels * step, CACHE_LINE // ITEM_BYTES[tensor.dtype]) as offset:
                (element(tensor, position, channel) + offset).prefetch(level=2)

    def _touched(self) -> Iterator[tuple[Tensor, int]]:
        """The tensors whose runs pass through the caches, each with its step along the width."""
        for tensor in self.operands if self.streams else (self.output, *self.operands):
            if isinstance(step := tensor.strides[4], int) and step > 0:
                yield tensor, step

    def put(self, position: Position, channel: Int, sums: Pointer, pixels: Int) -> None:
        """Write a run of one channel."""
        k, tensors = self.k, (self.output, *self.operands)
        (first, step), *others = ((element(t, position, channel), t.strides[4]) for t in tensors)
        uniform = [at.broadcast() if is_constant(apart, 0) else None for at, apart in others]
        for x, count in vectors(k, Span(0, pixels), k.lanes):
            operands = [
                (at + x * apart).load(count, apart) if known is None else known
                for (at, apart), known in zip(others, uniform, strict=True)
            ]
            result = apply_formula(k, self.epilogue, [(sums + x).load(), *operands])
            (first + x * step).store(result, count, step)
        if self._record is not None:
            self._record.add_run(channel, first, step, pixels)
