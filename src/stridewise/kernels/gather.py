"""Picking elements along an axis by indices that are data."""

from dataclasses import dataclass

from stridewise.codegen import Emitter, Index, Kernel, Tensor, choose, is_constant, maximum, minimum
from stridewise.kernels.spans import Tiles, nest, task_spans, vectors


@dataclass(frozen=True)
class Pick(Kernel):
    """The tensors have the result's shape, and `source` is what an index of 0 would give.

    `size` and `stride` are those of the indexed axis. An index outside it gives the nearest end.
    """

    def emit(
        self,
        k: Emitter,
        result: Tensor,
        source: Tensor,
        indices: Tensor,
        size: Index,
        stride: Index,
        tiles: Tiles,
    ) -> None:
        *outer, inner = task_spans(k, result.shape, tiles)
        lanes = k.lanes if is_constant(indices.strides[-1], 0) else 1
        with nest(k, outer) as row:
            for start, count in vectors(k, inner, lanes):
                index = indices.at(*row, start).read()
                index_inside = minimum(maximum(index + choose(index < 0, size, 0), 0), size - 1)
                place = source.at(*row, start) + index_inside * stride
                values = place.load(count, source.strides[-1], lanes)
                result.at(*row, start).store(values, count, result.strides[-1])
