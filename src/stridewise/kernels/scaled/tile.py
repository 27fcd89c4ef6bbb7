"""The register tile for scaled operands. To the kernel that uses it, its sums are float32."""

from collections.abc import Sequence

from stridewise.codegen import Emitter, Int, Pointer
from stridewise.kernels.conv.multiply import FLOAT32
from stridewise.kernels.conv.prefetch import Prefetcher
from stridewise.kernels.conv.register_tile import RegisterTile, TileShape
from stridewise.kernels.scaled.rows import STEPS


class ScaledTile(RegisterTile):
    """Multiplies `ScaledRows` by weights from `ScaledPack`, and scales each sum back."""

    def __init__(self, k: Emitter, shape: TileShape, counts: Sequence[int]) -> None:
        super().__init__(k, shape._replace(multiply=FLOAT32), counts)
        self._narrow = shape
        for row in self._sums:
            for total in row:
                total.value = k.splat(-0.0)  # LLVM drops an addition of this, but not of 0.

    def multiply_rows(
        self,
        rows: Sequence[Pointer],
        weights: Pointer,
        depth: Int,
        *,
        leftover: Int = 0,
        prefetchers: Sequence[Prefetcher] = (),
        is_hot: bool = False,
    ) -> None:
        """Add the product of whole rows. Their steps precede them, and the weights' follow."""
        assert isinstance(depth, int), "a scaled product has a fixed depth"
        k, limits, width = self.k, self._narrow.multiply.limits, self.panel_width
        for first, words in k.pieces(depth, min(depth, limits.longest_sum)):
            part = RegisterTile(k, self._narrow, self.counts)
            left, panel = [row + first for row in rows], weights + first * width
            part.multiply_rows(left, panel, words, prefetchers=prefetchers, is_hot=is_hot)
            columns = range(0, len(self.counts) * k.lanes, k.lanes)
            column_steps = [(weights + (depth * width + column)).load() for column in columns]
            for row, (totals, sums) in enumerate(zip(self._sums, part.sums, strict=True)):
                row_step = (rows[0] + (row + STEPS)).broadcast()
                for total, narrow, step in zip(totals, sums, column_steps, strict=True):
                    total.value = (limits.widen(narrow) * step).fma(row_step, total.value)
