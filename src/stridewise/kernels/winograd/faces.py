"""The faces of Winograd's tiles: their points at one place along the width.

A face is transformed along depth and height in registers. Neighbours in a row of tiles overlap, so
they share some faces.
"""

import itertools
from collections.abc import Callable, Sequence

from stridewise.codegen import Bool, Emitter, Int, Pointer, Tensor, Vector
from stridewise.codegen.scalars import choose, maximum, minimum, within
from stridewise.kernels.winograd.transforms import Matrix, Scheme, apply_matrix, matrices

Load = Callable[[Pointer], Vector]


def store_across(
    matrix: Matrix,
    lines: Sequence[Sequence[Vector]],
    target: Pointer,
    pitches: Sequence[int],
    dtype: str | None = None,
) -> None:
    """Transform across the lines, and store. The `pitches` are across the lines, and along them."""
    for along, values in enumerate(zip(*lines, strict=True)):
        for across, result in enumerate(apply_matrix(matrix, values, dtype)):
            (target + (across * pitches[0] + along * pitches[1])).store(result)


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
        self.across = int(schemes[0].points > schemes[1].points)
        self.along, self.dtype = 1 - self.across, schemes[0].input_dtype
        self.offsets: list[list[Int]] = []
        self.inside: list[list[Bool]] = []
        for axis in range(2):
            size, stride = tensor.shape[2 + axis], tensor.strides[2 + axis]
            places = [corner[axis] + n * dilations[axis] for n in range(schemes[axis].points)]
            self.offsets.append([minimum(maximum(at, 0), size - 1) * stride for at in places])
            self.inside.append([within(at, size) for at in places])
        # Masks, and not flags, which LLVM would turn into a branch round each load.
        self.masks = [k.first_lanes(choose(each, k.lanes, 0)) for each in self.inside[self.along]]

    def prefetch(self, start: Pointer) -> None:
        """Ask for a cache line of each pixel of the face at `start`."""
        for plane, row in itertools.product(*self.offsets):
            (start + plane + row).prefetch(level=2)

    def transform(self, load: Load, start: Pointer, x: Int, target: Pointer) -> None:
        """Write the face that is `x` pixels from `start`."""
        k, schemes, across = self.k, self.schemes, self.across
        width, pitch = self.tensor.shape[4], self.tensor.strides[4]
        pitches = (schemes[1].points * k.lanes, k.lanes)
        for exists in k.either(within(x, width)):
            if exists:
                lines = [
                    self._line(load, start + x * pitch + offset, inside)
                    for offset, inside in zip(
                        self.offsets[across], self.inside[across], strict=True
                    )
                ]
                matrix = matrices(schemes[across]).inputs
                steps = (pitches[across], pitches[self.along])
                store_across(matrix, lines, target, steps, self.dtype)
            else:
                with k.range(schemes[0].points * schemes[1].points) as point:
                    (target + point * k.lanes).store(k.splat(0))

    def _line(self, load: Load, first: Pointer, inside: Bool) -> list[Vector]:
        k, offsets = self.k, self.offsets[self.along]
        results = [k.variable(k.splat(0)) for _ in offsets]
        with k.when(inside):
            places = zip(offsets, self.masks, strict=True)
            values = [mask.select(load(first + offset), 0) for offset, mask in places]
            matrix = matrices(self.schemes[self.along]).inputs
            transformed = apply_matrix(matrix, values, self.dtype)
            for result, value in zip(results, transformed, strict=True):
                result.value = value
        return [each.value for each in results]
