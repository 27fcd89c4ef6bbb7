"""Winograd's last step: transform each tile's products back, and write them."""

import math
from dataclasses import dataclass

from stridewise.base.rounding import ceil_div
from stridewise.codegen import Emitter, Int, Pointer, Vector
from stridewise.codegen.scalars import dot, maximum, minimum
from stridewise.graph.operators.fused import Formula
from stridewise.kernels.common.pitches import LINE_WORDS
from stridewise.kernels.common.sink import Sink
from stridewise.kernels.winograd import integers
from stridewise.kernels.winograd.tiling import Slots, Tiling
from stridewise.kernels.winograd.transforms import (
    Matrix,
    alike_points,
    apply_matrix,
    matrices,
)


@dataclass(frozen=True)
class OutputTransform:
    tiling: Tiling
    channels: int
    """The output channels of a band."""
    epilogue: Formula
    is_summed: bool
    """Whether the products of points that are alike have been summed, in one slot."""

    @property
    def kept_points(self) -> list[list[int]]:
        """For each axis, the points that have slots."""
        return [
            [run.start for run in alike_points(each)] if self.is_summed else [*range(each.points)]
            for each in self.tiling.schemes
        ]

    def _matrix(self, axis: int) -> Matrix:
        rows, kept = matrices(self.tiling.schemes[axis]).outputs, self.kept_points[axis]
        return tuple(tuple(row[point] for point in kept) for row in rows)

    def emit(
        self, k: Emitter, source: Slots, sink: Sink, place: tuple[Int, list[Int]], band: Int
    ) -> None:
        """Transform the first row of `source` back, and write those outputs that exist."""
        (sample, origin), schemes, dilations = place, self.tiling.schemes, self.tiling.dilations
        faces = len(self.kept_points[2])
        pitches = (schemes[1].outputs * faces * k.lanes, faces * k.lanes, k.lanes)
        box = k.stack(
            schemes[0].outputs * pitches[0], "int32" if self.tiling.is_exact else "float32"
        )
        valid = [
            minimum(ceil_div(maximum(size - first, 0), dilation), scheme.outputs)
            for size, first, dilation, scheme in zip(
                sink.output.shape[2:], origin, dilations, schemes, strict=True
            )
        ]
        with k.when(valid[2] > 0):
            for channel, count in k.pieces(self.channels):
                self._collect(k, source, channel, box, pitches)
                first = band * self.channels + channel
                with (
                    sink.channels(first, [count]) as writer,
                    writer.short_run(math.prod(scheme.outputs for scheme in schemes)),
                    k.range(valid[0]) as plane,
                    writer.short_run(schemes[1].outputs * schemes[2].outputs),
                    k.range(valid[1]) as row,
                ):
                    cell = (plane, row, 0)
                    line = box + dot(cell, pitches)
                    values = [(line + n * k.lanes).load() for n in range(faces)]
                    rows = [[self._sum(each)] for each in apply_matrix(self._matrix(2), values)]
                    z, y = (origin[axis] + cell[axis] * dilations[axis] for axis in range(2))
                    for n in range(len(rows)):
                        sink.prefetch((sample, z, y, origin[2] + len(rows) + n), first, level=2)
                    writer.put_run((sample, z, y, origin[2]), rows, valid[2], dilations[2])

    def _sum(self, result: Vector) -> Vector:
        is_exact = self.tiling.is_exact
        return integers.without_gain(self.tiling.schemes, result) if is_exact else result

    def _collect(
        self, k: Emitter, source: Slots, channel: Int, box: Pointer, pitches: tuple[int, ...]
    ) -> None:
        """Read each face from the slots, and transform it along height and depth."""
        planes, rows, faces = map(len, self.kept_points)
        # The vectors of a cache line take turns to prefetch the next line of each row of points.
        turns = math.gcd(LINE_WORDS // k.lanes, rows)
        turn = channel // k.lanes % turns
        with k.range(faces) as face:
            first, lines = source.at(face, 0).cast(box.dtype) + channel, []
            for z in range(planes):
                places = [first + (z * rows + y) * faces * source.pitch for y in range(rows)]
                lines.append(apply_matrix(self._matrix(1), [place.load() for place in places]))
                for place in places[::turns]:
                    (place + (turn * faces * source.pitch + LINE_WORDS)).prefetch()
            for y, values in enumerate(zip(*lines, strict=True)):
                for z, result in enumerate(apply_matrix(self._matrix(0), values)):
                    (box + face * k.lanes + dot((z, y), pitches[:2])).store(result)
