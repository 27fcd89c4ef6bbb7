"""The faces of Winograd's tiles: their points at one place along the width.

A face is transformed along depth and height in registers. Neighbours in a row of tiles overlap, so
they share some faces.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stridewise.codegen import Bool, Emitter, Int, Pointer, Tensor, Vector
from stridewise.codegen.scalars import choose, maximum, minimum, within
from stridewise.kernels.winograd.transforms import Scheme, apply_matrix, matrices

Load = Callable[[Pointer], Vector]


class Ahead(NamedTuple):
    """Where a later face lies, from the one that is being read."""

    elements: Int
    is_wanted: Bool
    """False if another vector of the same cache lines has asked for it."""


class FaceReader:
    """Reads and transforms the faces of one row of tiles, with zeros for what lies outside."""

    def __init__(
        self,
        k: Emitter,
        schemes: Sequence[Scheme],
        dilations: Sequence[int],
        tensor: Tensor,
        corner: Sequence[Int],
    ) -> None:
        self.k, self.schemes, self.tensor = k, schemes, tensor
        self.corner, self.dilations = corner, dilations
        self.across = int(schemes[0].points > schemes[1].points)
        self.along = 1 - self.across
        size, stride = tensor.shape[2 + self.along], tensor.strides[2 + self.along]
        points = range(schemes[self.along].points)
        places = [corner[self.along] + n * dilations[self.along] for n in points]
        self.offsets = [minimum(maximum(at, 0), size - 1) * stride for at in places]
        # Masks, and not flags, which LLVM would turn into a branch round each load.
        self.masks = [k.first_lanes(choose(within(at, size), k.lanes, 0)) for at in places]

    def transform(self, load: Load, start: Pointer, x: Int, ahead: Ahead, target: Pointer) -> None:
        """Write the face that is `x` pixels from `start`, and prefetch the one that is `ahead`."""
        k, (depth, height) = self.k, (scheme.points for scheme in self.schemes[:2])
        for exists in k.either(within(x, self.tensor.shape[4])):
            if exists:
                lines = self._lines(load, start + x * self.tensor.strides[4], ahead)
                self._store_across(lines, target)
            else:
                with k.range(depth * height) as point:
                    (target + point * k.lanes).store(k.splat(0))

    def _lines(self, load: Load, first: Pointer, ahead: Ahead) -> Tensor:
        """Transform each line of a face onto the stack, since the registers cannot hold all."""
        k, across, tensor = self.k, self.across, self.tensor
        count, length = self.schemes[across].points, len(self.masks)
        lines = Tensor(k.stack(count * length * k.lanes), (), (length * k.lanes, k.lanes))
        with k.range(count) as line:
            at = self.corner[across] + line * self.dilations[across]
            pixels = first + at * tensor.strides[2 + across]
            for is_inside in k.either(within(at, tensor.shape[2 + across])):
                results = self._line(load, pixels, ahead) if is_inside else [k.splat(0)] * length
                for point, result in enumerate(results):
                    lines.at(line, point).store(result)
        return lines

    def _line(self, load: Load, first: Pointer, ahead: Ahead) -> list[Vector]:
        # A whole face's prefetches at once would fill the queue of misses, and stall the core.
        with self.k.when(ahead.is_wanted):
            for offset in self.offsets:
                (first + ahead.elements + offset).prefetch(level=2)
        places = zip(self.offsets, self.masks, strict=True)
        values = [mask.select(load(first + offset), 0) for offset, mask in places]
        return self._transformed(self.along, values)

    def _store_across(self, lines: Tensor, target: Pointer) -> None:
        pitches = (self.schemes[1].points * self.k.lanes, self.k.lanes)
        for point in range(len(self.masks)):
            values = [lines.at(n, point).load() for n in range(self.schemes[self.across].points)]
            for n, result in enumerate(self._transformed(self.across, values)):
                (target + (n * pitches[self.across] + point * pitches[self.along])).store(result)

    def _transformed(self, axis: int, values: Sequence[Vector]) -> list[Vector]:
        scheme = self.schemes[axis]
        return apply_matrix(matrices(scheme).inputs, values, scheme.input_dtype)
