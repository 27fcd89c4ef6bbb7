"""Winograd convolution in any rank, as one cache-fused kernel or as three staged ones."""

from dataclasses import dataclass
from typing import cast

from stridewise.codegen import Emitter, Int, Kernel, Tensor
from stridewise.kernels.common.loops import Span
from stridewise.kernels.common.pitches import row_pitch
from stridewise.kernels.common.sink import Sink, SinkArguments
from stridewise.kernels.common.source import SourceArguments
from stridewise.kernels.tasks import Splits, share_of
from stridewise.kernels.winograd.inputs import InputTransform
from stridewise.kernels.winograd.outputs import OutputTransform
from stridewise.kernels.winograd.products import Product
from stridewise.kernels.winograd.tiling import Slots, slot_pitch


@dataclass(frozen=True)
class FusedWinograd(Kernel):
    """Winograd in one call. A task takes a few tiles through all three steps in its cache."""

    inputs: InputTransform
    product: Product
    outputs: OutputTransform
    tiles: int

    @property
    def _lead(self) -> int:
        """The words by which a tile's inputs follow its products, which overwrite those used."""
        tiling, before, after = self.inputs.tiling, self.inputs.row, self.product.row
        sums = [cast(int, tiling.sum_of(point)[0]) for point in range(tiling.points)]
        return max((total + 1) * after - point * before for point, total in enumerate(sums))

    @property
    def _tile_pitch(self) -> int:
        return slot_pitch(1, self._lead + self.inputs.tiling.points * self.inputs.row)

    @property
    def scratch_words(self) -> int:
        return self.product.scratch_words(self.tiles) + self.tiles * self._tile_pitch

    def emit(
        self,
        k: Emitter,
        *,
        source: SourceArguments,
        sink: SinkArguments,
        weights: Tensor,
        balance: Tensor | None,
        pads: tuple[Int, ...],
        splits: Splits,
    ) -> None:
        (sample, _, _), (part, first, stop), (band, _, _) = (share_of(k, s) for s in splits)
        tiling, output = self.inputs.tiling, Sink(k, self.outputs.epilogue, sink)
        output.begin(sample, part, band * self.outputs.channels, (band + 1) * self.outputs.channels)
        # A tile's points are neighbours, so that the transforms pass through memory in order.
        room = k.scratch + self.product.scratch_words(self.tiles)
        before = Slots(room + self._lead, self.inputs.row, self._tile_pitch)
        after = Slots(room, self.product.row, self._tile_pitch)

        def place(tile: Int) -> tuple[Int, list[Int]]:
            later, origin = tiling.locate(first + tile, output.output.shape[2:])
            return sample + later, origin

        grid, tiles = output.output.shape[2:], stop - first
        self.inputs.emit(k, source, pads, grid, sample, Span(first, stop), band, before, balance)
        panels = (0, self.product.groups * self.product.panels(k.lanes))
        # One register tile is multiplied whole in any case, and a fixed count needs no loop.
        rows = self.tiles if self.tiles == self.product.tile.rows else tiles
        with self.product.points(k, Span(0, tiling.points), before, rows) as point:
            total, adds = tiling.sum_of(point)
            left, target = before.moved(point, 0), after.moved(total, 0)
            self.product.emit(k, left, weights, band, point, target, rows, panels, adds)
        with k.range(tiles) as tile:
            self.outputs.emit(k, after.moved(0, tile), output, place(tile), band)


def _slots(tensor: Tensor, band: Int, row: int) -> Slots:
    """One band's slots in the arena, where staged Winograd keeps them as [band, point, word]."""
    return Slots(tensor.at(band), tensor.strides[1], row, is_cold=True)


@dataclass(frozen=True)
class WinogradInputs(Kernel):
    """The first of three calls, for layers whose weights should stream through only once."""

    transform: InputTransform

    def emit(
        self,
        k: Emitter,
        *,
        source: SourceArguments,
        balance: Tensor | None,
        slots: Tensor,
        grid: tuple[Int, ...],
        pads: tuple[Int, ...],
        splits: Splits,
    ) -> None:
        (_, first, stop), (band, _, _) = (share_of(k, split) for split in splits)
        target = _slots(slots, band, self.transform.row).moved(0, first)
        self.transform.emit(k, source, pads, grid, 0, Span(first, stop), band, target, balance)


@dataclass(frozen=True)
class WinogradProducts(Kernel):
    product: Product
    input_row: int

    def emit(
        self,
        k: Emitter,
        *,
        inputs: Tensor,
        weights: Tensor,
        outputs: Tensor,
        splits: Splits,
    ) -> None:
        (band, _, _), (point, _, _), (_, first, stop), share = (share_of(k, s) for s in splits)
        before = _slots(inputs, band, self.input_row).moved(0, first)
        target = _slots(outputs, band, self.product.row).moved(point, first)
        with self.product.points(k, Span(point, point + 1), before, stop - first):
            left = before.moved(point, 0)
            self.product.emit(k, left, weights, band, point, target, stop - first, share[1:])


@dataclass(frozen=True)
class WinogradOutputs(Kernel):
    transform: OutputTransform

    def emit(self, k: Emitter, *, slots: Tensor, sink: SinkArguments, splits: Splits) -> None:
        (sample, _, _), (part, first, stop), (band, _, _) = (share_of(k, s) for s in splits)
        transform, channels = self.transform, self.transform.channels
        output = Sink(k, transform.epilogue, sink)
        output.begin(sample, part, band * channels, (band + 1) * channels)
        with k.range(first, stop) as number:
            tile = sample * splits[1][2] + number
            source = _slots(slots, band, row_pitch(channels)).moved(0, tile)
            place = transform.tiling.locate(tile, output.output.shape[2:])
            transform.emit(k, source, output, place, band)
