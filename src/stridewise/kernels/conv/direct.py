"""Convolution as a blocked matrix product of pixels by packed weights. It is also MatMul."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.base.rounding import ceil_div
from stridewise.codegen import CACHE_LINE, Bool, Emitter, Int, Kernel, Pointer, Tensor
from stridewise.codegen.scalars import choose, is_constant, maximum, minimum, unravel
from stridewise.graph import FREE
from stridewise.graph.operators.fused import Formula
from stridewise.kernels.common.sink import Position, Sink, SinkArguments
from stridewise.kernels.common.source import InputPiece, SourceArguments, readers
from stridewise.kernels.conv import prefetch
from stridewise.kernels.conv.operand_loaders import (
    Block,
    CopiedLoader,
    GatheredLoader,
    IndirectLoader,
    InPlaceLoader,
    Loading,
    WindowArguments,
)
from stridewise.kernels.conv.register_tile import RegisterTile, TileShape, lane_counts
from stridewise.kernels.conv.rewriting import RewritingLoader, new_tile, rewritten_words
from stridewise.kernels.conv.zero_points import ZeroTerms, starting_sums
from stridewise.kernels.tasks import Splits, share_of


@dataclass(frozen=True)
class Direct(Kernel):
    """Direct convolution. A task takes some pixels and panels of one group, a block at a time.

    Pixels are numbered through depth, height and width, and on into the next sample unless the
    samples are split between tasks. The weights are [sample, group, panel, tap, depth, lane].
    A matrix product's numbers of channels may be `FREE`, and then come from its tensors.
    """

    pieces: tuple[InputPiece, ...]
    out_channels: int
    """The output channels of one group."""
    epilogue: Formula
    tile: TileShape
    block: Block
    loading: Loading
    prefetches: int
    """Requests for the next block of weights, in `UNROLL` steps."""
    row_prefetches: int
    """Requests for the next block of an input that is one matrix, in as many steps."""
    phases: tuple[int, ...] = (1, 1, 1)
    """The box of outputs that each pixel makes. Neighbouring panels make its phases in turn."""

    def emit(
        self,
        k: Emitter,
        *,
        source: SourceArguments,
        sink: SinkArguments,
        weights: Tensor,
        zero_terms: ZeroTerms,
        balance: Tensor | None,
        grid: tuple[Int, ...] | None,
        window: WindowArguments | None,
        splits: Splits,
    ) -> None:
        shares = (share_of(k, split) for split in splits)
        (sample, _, _), (part, first, stop), (group, _, _), (_, *panels) = shares
        pieces = self.pieces
        if pieces[0].channels == FREE:
            pieces = (pieces[0]._replace(channels=cast(int, source[0][0].shape[1])),)
        staged = self.tile._replace(multiply=self.tile.multiply.staged)
        inputs = (k, staged, self.block, readers(k, pieces, source), group)
        loader: InPlaceLoader
        if grid and window:
            is_indirect = self.loading is Loading.INDIRECT
            loader = (IndirectLoader if is_indirect else GatheredLoader)(*inputs).over(grid, window)
        else:
            loader = (CopiedLoader if self.loading is Loading.COPIED else InPlaceLoader)(*inputs)
        if self.tile.multiply.rewrites_rows:
            room = k.scratch + self._loaded_words(k.lanes)
            operands = () if balance is None else (balance.at(sample, group),)
            loader = RewritingLoader(loader, self.tile, room, *operands)
        output = Sink(k, self.epilogue, sink)
        task = _Task(k, self, loader, output, weights, zero_terms, sample, group, panels)
        task.sink.begin(sample, part, task.channel(panels[0]), task.channel(panels[1]))
        with k.range(first, stop, self.block.pixels) as start:
            task.run_block(start, minimum(self.block.pixels, stop - start))

    def staged_words(self, lanes: int) -> int:
        return self._loaded_words(lanes) + rewritten_words(self.tile, self.block)

    def _loaded_words(self, lanes: int) -> int:
        if self.loading is Loading.INDIRECT:
            return self.block.indirect_words(self.tile.rows)
        return 0 if self.loading is Loading.IN_PLACE else self.block.staged_words(lanes)


@dataclass
class _Task:
    k: Emitter
    kernel: Direct
    loader: InPlaceLoader
    sink: Sink
    weights: Tensor
    zero_terms: ZeroTerms
    sample: Int
    group: Int
    panels: Sequence[Int]

    def __post_init__(self) -> None:
        self.tile, self.block = self.kernel.tile, self.kernel.block
        self.width = self.tile.columns * self.k.lanes
        self.channels = sum(reader.piece.channels for reader in self.loader.readers)
        outputs = self.kernel.out_channels
        self.outputs: Int = self.sink.output.shape[1] if outputs == FREE else outputs
        self.taps, self.phases = self.weights.shape[3], math.prod(self.kernel.phases)

    def channel(self, panel: Int) -> Int:
        return self.group * self.outputs + minimum(self._first_output(panel), self.outputs)

    def _first_output(self, panel: Int) -> Int:
        return panel // self.phases * self.width

    def run_block(self, start: Int, pixels: Int) -> None:
        k, block = self.k, self.block
        self.loader.start(self.sample, start, pixels)
        with (
            k.range(0, self.taps, block.taps) as tap,
            k.range(0, self.channels, block.channels) as c,
        ):
            taps = minimum(block.taps, self.taps - tap)
            self.loader.fill(tap, taps, c)
            with k.range(*self.panels) as panel:
                for counts in self._lane_counts(panel):
                    self._run_panel(start, pixels, panel, counts, tap, taps, c)

    def _lane_counts(self, panel: Int) -> Iterator[list[int]]:
        """A branch on the real lanes in each of a panel's vectors."""
        k, first = self.k, self._first_output(panel)
        if isinstance(self.outputs, int):
            for width in k.piece(first, self.outputs, self.width):
                yield lane_counts(width, k.lanes)
            return
        rest, starts = self.outputs - first, range(0, self.width, k.lanes)
        for is_whole in k.either(rest >= self.width):
            counts = (
                k.lanes if is_whole else minimum(maximum(rest - n, 0), k.lanes) for n in starts
            )
            yield cast(list[int], list(counts))

    def _run_panel(
        self, start: Int, pixels: Int, panel: Int, counts: list[int], tap: Int, taps: Int, c: Int
    ) -> None:
        k, block, shape = self.k, self.block, self.tile
        is_first: Bool = (tap <= 0) & (c <= 0)
        is_last: Bool = (tap + taps >= self.taps) & (c + block.channels >= self.channels)
        per_word, words = self.loader.per_word, shape.multiply.words(self.channels)
        depth = minimum(shape.multiply.words(block.channels), words - c // per_word)
        per_tap = shape.multiply.weight_rows(self.channels)
        weights = self._weights(panel) + (tap * per_tap + c // per_word) * self.width
        weights_ahead = self._weights_ahead(weights, panel, taps * depth, pixels, is_last)
        first_output = (self.sample, self.group, self._first_output(panel))
        starts = starting_sums(k, self.zero_terms, first_output, len(counts))
        with k.range(0, pixels, shape.rows) as row:
            tile, first = new_tile(k, shape, counts), self._position(start + row, panel)
            tile.start_from(starts)
            carried = k.scratch + self.kernel.staged_words(k.lanes)
            carried += ((panel - self.panels[0]) * block.pixels + row) * self.width
            if is_first is not True:
                with k.when(tap + c > 0):
                    tile.load(carried, self.width)
            with k.when(is_last):
                self._prefetch_output(first, panel, counts)
            with k.range(taps) as t, self.loader.rows(row, t) as left:
                right = weights + t * (per_tap * self.width)
                ahead = weights_ahead + self._rows_ahead(start + row, panel, c, depth, is_last)
                tile.multiply_rows(
                    left, right, depth, leftover=words % prefetch.UNROLL, prefetchers=ahead
                )
            for finished in k.either(is_last):
                if finished:
                    self._write(tile, start + row, first, pixels - row, panel)
                else:
                    tile.store(carried, self.width)

    def _weights(self, panel: Int) -> Pointer:
        return self.weights.at(self.sample, self.group, panel)

    def _weights_ahead(
        self, weights: Pointer, panel: Int, steps: Int, pixels: Int, is_last: Bool
    ) -> list[prefetch.Prefetcher]:
        """A prefetcher for the weights that follow these: here, or else in the next task."""
        if not (prefetches := self.kernel.prefetches):
            return []
        first, stop = self.panels
        pitch = self.weights.strides[2]
        deeper = weights + ((first - panel) * pitch + steps * self.width)
        _, groups, panels, _ = self.weights.shape
        more_follow = (stop < panels) | (self.group + 1 < groups)
        afterwards = self._weights(choose(more_follow, stop, first)).only_if(is_last, deeper)
        following = (weights + pitch).only_if(panel + 1 < stop, afterwards)
        tiles = ceil_div(pixels, self.tile.rows)
        return [prefetch.WeightPrefetcher(self.k, following, self.width, tiles, prefetches)]

    def _rows_ahead(
        self, pixel: Int, panel: Int, c: Int, depth: Int, is_last: Bool
    ) -> list[prefetch.Prefetcher]:
        """A prefetcher for this tile's rows in the next block. The panels share them out."""
        if not (prefetches := self.kernel.row_prefetches):
            return []
        tensor, rows = self.loader.readers[0].tensor, prefetches * prefetch.ROUNDS_PER_LINE
        pixel += minimum((panel - self.panels[0]) * rows, max(self.tile.rows - rows, 0))
        pixel += choose(is_last, self.block.pixels, 0)
        channel = self.group * self.channels + choose(is_last, 0, c + self.block.channels)
        first = tensor.at(self.sample, channel, 0, 0, pixel)
        rows, per_word = min(rows, self.tile.rows), self.loader.per_word
        return [prefetch.row_prefetcher(first, tensor.strides[4], rows, depth, per_word)]

    def _is_flat(self) -> bool:
        return self.phases == 1 and all(is_constant(n, 1) for n in self.sink.output.shape[2:4])

    def _position(self, pixel: Int, panel: Int) -> Position:
        """Where a panel writes a pixel. A flat output has all its pixels along the width."""
        if self._is_flat():
            return self.sample, 0, 0, pixel
        steps = self.kernel.phases
        grid = (size // step for size, step in zip(self.sink.output.shape[2:], steps, strict=True))
        later, *cell = unravel(pixel, (1, *grid))
        phase = unravel(panel % self.phases, steps)
        d, h, w = (at * step + n for at, step, n in zip(cell, steps, phase, strict=True))
        return self.sample + later, d, h, w

    def _prefetch_output(self, first: Position, panel: Int, counts: list[int]) -> None:
        """Prefetch a tile's outputs, as if they never passed the end of a line of pixels."""
        lanes, per_line = self.k.lanes, CACHE_LINE // ITEM_BYTES[self.sink.output.dtype]
        for row in range(self.tile.rows):
            place = (*first[:3], first[3] + row * self.kernel.phases[2])
            for lane in range(0, len(counts) * lanes, max(per_line, lanes)):
                self.sink.prefetch(place, self.channel(panel) + lane)

    def _write(
        self, tile: RegisterTile, pixel: Int, first: Position, valid: Int, panel: Int
    ) -> None:
        step, width = self.kernel.phases[2], self.sink.output.shape[4]
        fits = self._is_flat() or first[3] + (self.tile.rows - 1) * step < width
        with self.sink.channels(self.channel(panel), tile.counts) as writer:
            for is_one_line in self.k.either(fits):
                if is_one_line:
                    writer.put_run(first, tile.results, valid, step)
                else:
                    for row, sums in tile.each_row(valid):
                        writer.put(self._position(pixel + row, panel), sums)
