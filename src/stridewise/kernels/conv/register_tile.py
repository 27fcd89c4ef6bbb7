"""The register tile: rows of pixels by vectors of output channels. All dense kernels use it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stridewise.codegen import CACHE_LINE, Emitter, Int, Pointer, Vector, minimum
from stridewise.kernels.conv.multiply import FLOAT32, Multiply
from stridewise.kernels.conv.prefetch import UNROLL, Prefetcher
from stridewise.kernels.machine import COSTS


class TileShape(NamedTuple):
    rows: int
    columns: int
    """Vectors across a panel of packed weights."""
    multiply: Multiply = FLOAT32
    reads_streams: bool = False
    """Whether each step of a round has its own part of the depth. Several streams of weights come
    from memory sooner than one, since the CPU fetches only so far ahead in each."""

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} {self.multiply.label}".removesuffix(" float32")


def lane_counts(channels: int, lanes: int) -> list[int]:
    """The real lanes in each of the vectors that hold so many channels."""
    return [min(lanes, channels - first) for first in range(0, channels, lanes)]


class RegisterTile:
    def __init__(self, k: Emitter, shape: TileShape, counts: Sequence[int]) -> None:
        """Start with sums of zero. The last panel may have fewer `counts` than columns."""
        assert not shape.multiply.is_split, "without split rows, its sums would saturate"
        self.k, self.shape, self.counts = k, shape, counts
        self.panel_width = shape.columns * k.lanes
        zero = k.splat(0, shape.multiply.sum_dtype)
        self._sums = [[k.variable(zero) for _ in counts] for _ in range(shape.rows)]

    @property
    def sums(self) -> list[list[Vector]]:
        return [[total.value for total in row] for row in self._sums]

    @property
    def results(self) -> list[list[Vector]]:
        """The sums in float32."""
        return [[total.convert("float32") for total in row] for row in self.sums]

    def each_row(self, valid: Int) -> Iterator[tuple[Int, list[Vector]]]:
        """A loop over the first `valid` rows of the results, which needs their code only once."""
        k, width = self.k, self.panel_width
        held, columns = k.stack(self.shape.rows * width), range(len(self.counts))
        for row, results in enumerate(self.results):
            for column, result in enumerate(results):
                (held + row * width + column * k.lanes).store(result)
        with k.range(minimum(valid, self.shape.rows)) as number:
            yield number, [(held + number * width + n * k.lanes).load() for n in columns]

    def start_from(self, columns: Sequence[Vector]) -> None:
        """Give every row these sums, if there are any."""
        for totals in self._sums:
            for total, start in zip(totals, columns, strict=False):
                total.value = start

    def multiply(
        self,
        left: Pointer,
        row_pitch: Int,
        weights: Pointer,
        depth: Int,
        *,
        prefetchers: Sequence[Prefetcher] = (),
        is_hot: bool = False,
    ) -> None:
        """`multiply_rows` for the rows of a matrix. The pitch counts words."""
        rows = [left.cast("float32") + row * row_pitch for row in range(self.shape.rows)]
        self.multiply_rows(rows, weights, depth, prefetchers=prefetchers, is_hot=is_hot)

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
        """Add rows[row][step] * weights[step, column] for `depth` steps of one word.

        A run-time depth must be a multiple of `UNROLL`, or that and `leftover` more.
        A panel that `is_hot` stays in L1 from tile to tile, and is not prefetched.
        """
        rows, weights = [row.cast("float32") for row in rows], weights.cast("float32")
        for first, steps in self._stretches(depth, leftover):
            for step in range(steps):
                start = first
                if self.shape.reads_streams and steps == UNROLL:
                    start = first // UNROLL + step * (depth // UNROLL - 1)
                pixels, panel = [row + start for row in rows], weights + start * self.panel_width
                self._step([pixel + step for pixel in pixels], panel + step * self.panel_width)
                if not is_hot:
                    self.fetch_ahead(panel, step)
                for prefetcher in prefetchers:
                    prefetcher.step(first, step)

    def load(self, source: Pointer, row_pitch: Int) -> None:
        source = source.cast(self.shape.multiply.sum_dtype)
        for row, totals in enumerate(self._sums):
            for column, total in enumerate(totals):
                total.value = (source + row * row_pitch + column * self.k.lanes).load()

    def add(self, source: Pointer, row_pitch: Int) -> None:
        """Add a matrix of sums."""
        source = source.cast(self.shape.multiply.sum_dtype)
        for row, totals in enumerate(self._sums):
            for column, total in enumerate(totals):
                total.value += (source + row * row_pitch + column * self.k.lanes).load()

    def store(self, target: Pointer, row_pitch: Int, *, exact: bool = False) -> None:
        """Store whole vectors, unless `exact` says that the lanes past the end are another's."""
        target = target.cast(self.shape.multiply.sum_dtype)
        for row, totals in enumerate(self.sums):
            for column, (total, count) in enumerate(zip(totals, self.counts, strict=True)):
                place = target + row * row_pitch + column * self.k.lanes
                place.store(total, count if exact else None)

    def fetch_ahead(self, panel: Pointer, step: int = 0) -> None:
        """Prefetch one line for each line's worth of weights that this step has used."""
        first = step * self.panel_width
        for word in range(first, first + len(self.counts) * self.k.lanes):
            if word % (CACHE_LINE // 4) == 0:
                (panel + word + COSTS.weight_words_ahead).prefetch()

    def _stretches(self, depth: Int, leftover: Int) -> Iterator[tuple[Int, int]]:
        k = self.k
        if isinstance(depth, int):
            # Odd steps go first. LLVM would sink them into the epilogue, and spill their operands.
            looped = depth - depth % UNROLL if depth >= 2 * UNROLL else 0
            if looped < depth:
                yield looped, depth - looped
            yield from k.pieces(looped, UNROLL)
            return
        whole = depth - depth % UNROLL
        with k.range(0, whole, UNROLL) as first:
            yield first, UNROLL
        if not isinstance(leftover, int):
            with k.range(whole, depth) as first:
                yield first, 1
        elif leftover:
            with k.when(whole < depth):
                yield whole, leftover

    def step(self, pixels: Pointer, row_pitch: Int, panel: Pointer) -> None:
        self._step([pixels + row * row_pitch for row in range(self.shape.rows)], panel)

    def _step(self, pixels: Sequence[Pointer], panel: Pointer) -> None:
        weights = [(panel + column * self.k.lanes).load() for column in range(len(self.counts))]
        for pixel, totals in zip(pixels, self._sums, strict=True):
            value = pixel.broadcast()
            for total, weight in zip(totals, weights, strict=True):
                total.value = self.shape.multiply.emit(value, weight, total.value)
