"""One pass of the windows over a volume, on this machine."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from stridewise.cancel import Cancel
from stridewise.volumes import boxes
from stridewise.volumes.blending import Blender, Piece
from stridewise.volumes.launching import Launcher
from stridewise.volumes.networks import Network
from stridewise.volumes.reading import read_box
from stridewise.volumes.readout import Readout
from stridewise.volumes.windows import Windows

Progress = Callable[[int, int], object]
Pieces = Generator[Piece, None, None]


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

    def pieces(self, *, thin: bool = True) -> Pieces:
        """The result, in boxes that each come as soon as no later window covers them.

        They form a grid. Unless they may be `thin`, there is at most one for each window.
        """
        launcher = Launcher(self.network.threads, self.cancel)
        inside = boxes.whole(self.windows.shape)
        for box, sums in self._blended(launcher, thin):
            if all(wanted := boxes.common(box, inside)):
                values = self.readout.apply(sums, self.network.head, launcher)
                yield Piece(wanted, values[boxes.index(wanted, box)])

    def _blended(self, launcher: Launcher, thin: bool) -> Iterator[Piece]:
        network, windows = self.network, self.windows
        channels = network.classes if network.head is None else network.head.shape[1] - 1
        blender = Blender(windows, channels, launcher, thin=thin)
        predict, inner = network.predictor(launcher), windows.loops[-1]
        self._report(0)
        for done, numbers in enumerate(windows, start=1):
            box = windows.box(numbers)
            if numbers[inner] == 0:  # a row at once, so that a chunked array is decoded less often
                row = boxes.with_span(box, inner, windows.reach[inner])
                values = read_box(self.volume, boxes.moved(row, self.corner))
            with predict(values[boxes.index(box, row)]) as prediction:
                yield from blender.add(numbers, prediction, network.terms)
            self._report(done)

    def _report(self, done: int) -> None:
        if self.progress:
            self.progress(done, len(self.windows))
