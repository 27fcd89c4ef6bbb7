"""One pass of the windows over a volume, on this machine."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from stridewise.cancel import Cancel
from stridewise.volumes import boxes
from stridewise.volumes.blending import Blender, Piece
from stridewise.volumes.boxes import Box
from stridewise.volumes.launching import Launcher
from stridewise.volumes.networks import Network
from stridewise.volumes.reading import read_box
from stridewise.volumes.readout import Readout
from stridewise.volumes.windows import Windows

Progress = Callable[[int, int], object]
Pieces = Generator[Piece, None, None]

SLAB_BYTES = 32 << 20
"""A slab of logits is cut into thinner ones of about this size, or into single planes."""


@dataclass(frozen=True)
class Sweep:
    """The windows have three axes, and so do the boxes of the pieces."""

    network: Network
    volume: Any
    windows: Windows
    readout: Readout
    progress: Progress | None = None
    cancel: Cancel | None = None
    corner: tuple[int, ...] = (0, 0, 0)
    """Where in `volume` the windows' own volume begins."""

    def pieces(self, *, slabs: bool = False) -> Pieces:
        """The result, in boxes that each come as soon as no later window covers them.

        With `slabs`, each box is a whole cross-section, and a few planes of the outermost loop.
        """
        launcher = Launcher(self.network.threads, self.cancel)
        inside = boxes.whole(self.windows.shape)
        for finished in self._blended(launcher, slabs):
            for box in self._thinned(finished.box) if slabs else [finished.box]:
                if all(wanted := boxes.common(box, inside)):
                    sums = finished.values[boxes.index(box, finished.box)]
                    values = self.readout.apply(sums, self.network.head, launcher)
                    yield Piece(wanted, values[boxes.index(wanted, box)])

    def _blended(self, launcher: Launcher, slabs: bool) -> Iterator[Piece]:
        network, windows = self.network, self.windows
        channels = network.classes if network.head is None else network.head.shape[1] - 1
        blender = Blender(windows, channels, launcher, slabs=slabs)
        predict, inner = network.predictor(launcher), windows.loops[-1]
        self._report(0)
        for done, numbers in enumerate(windows, start=1):
            box = windows.box(numbers)
            if numbers[inner] == 0:  # a row at once, so that a chunked array is decoded less often
                row = boxes.with_span(box, inner, windows.reach[inner])
                values = read_box(self.volume, boxes.moved(row, self.corner))
            window = values[boxes.index(box, row)]
            if finished := blender.add(numbers, predict(window), network.terms):
                yield finished
            self._report(done)

    def _thinned(self, slab: Box) -> Iterator[Box]:
        axis = self.windows.loops[0]
        _, rows, columns = (len(slab[each]) for each in self.windows.loops)
        planes = max(1, SLAB_BYTES // (4 * self.readout.classes * rows * columns))
        for first in range(0, len(slab[axis]), planes):
            yield boxes.with_span(slab, axis, slab[axis][first : first + planes])

    def _report(self, done: int) -> None:
        if self.progress:
            self.progress(done, len(self.windows))
