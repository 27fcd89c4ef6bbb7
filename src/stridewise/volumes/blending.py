"""Weighted sums of the windows' predictions, of which only the unfinished parts are kept."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stridewise.dtypes import Array
from stridewise.kernels.blend import Blend
from stridewise.volumes.boxes import Box, shape_of, with_span
from stridewise.volumes.launching import Launcher, working_array
from stridewise.volumes.windows import Windows

PIECE_BYTES = 12 << 20
"""A window is finished in thin pieces of about this size, or in single planes."""

_CYCLES_PER_ELEMENT = 1.0
_PURPOSE = "Blending the windows"


class Piece(NamedTuple):
    box: Box
    values: Array
    """Its last axes have the box's shape."""


class Blender:
    """Takes a prediction for each of some windows in three axes, in their order.

    What it finishes has one channel more than a prediction: the sum of the weights. That is valid
    until the next piece is asked for, and may reach outside the volume as the windows do.
    """

    def __init__(
        self, windows: Windows, channels: int, launcher: Launcher, *, thin: bool = True
    ) -> None:
        """Unless they may be `thin`, there is one piece for each window."""
        self._windows, self._launcher, self._channels = windows, launcher, channels + 1
        self._carries = [
            working_array((self._channels, *windows.carried(axis)), _PURPOSE)
            for axis in range(len(windows.patch))
        ]
        depth, plane = windows.patch[0], self._channels * math.prod(windows.patch[1:])
        self._planes = min(depth, max(1, PIECE_BYTES // (4 * plane))) if thin else depth
        self._finished = working_array((self._planes * plane,), _PURPOSE)

    def add(self, numbers: tuple[int, ...], prediction: Array, terms: int = 1) -> Iterator[Piece]:
        """`prediction` is [channels, *patch], and the sum of so many `terms`.

        It is added as the pieces are taken, so all of them must be.
        """
        windows, prediction = self._windows, np.require(prediction, np.float32, ["C", "A"])
        whole = tuple(
            span[: self._step(axis, numbers[axis])]
            for axis, span in enumerate(windows.box(numbers))
        )
        carries = tuple(self._carry(axis, numbers) for axis in range(len(numbers)))
        starts = range(0, max(len(whole[0]), 1), self._planes)
        for first, stop in zip(starts, (*starts[1:], windows.patch[0]), strict=True):
            box = with_span(whole, 0, whole[0][first:stop])
            shape = (self._channels, *shape_of(box))
            finished = self._finished[: math.prod(shape)].reshape(shape)
            self._launcher.run(
                Blend(windows.loops),
                self._channels,
                _CYCLES_PER_ELEMENT * prediction[:, first:stop].size,
                prediction=prediction,
                weight=windows.weight,
                terms=terms,
                planes=(first, stop),
                carries=carries,
                finished=finished,
            )
            if finished.size:
                yield Piece(box, finished)

    def _step(self, axis: int, number: int) -> int:
        """How many of a window's planes no later one along this axis covers."""
        starts = self._windows.starts[axis]
        if 0 <= number < len(starts) - 1:
            return starts[number + 1] - starts[number]
        return self._windows.patch[axis]

    def _carry(self, axis: int, numbers: tuple[int, ...]) -> tuple[Array, int, int] | None:
        windows, carry = self._windows, self._carries[axis]
        if not carry.size:
            return None
        for inner in windows.loops[windows.loops.index(axis) + 1 :]:
            starts = windows.starts[inner]
            skipped = slice(starts[numbers[inner]] - starts[0], None)
            carry = carry[(slice(None),) * (inner + 1) + (skipped,)]
        held = windows.patch[axis] - self._step(axis, numbers[axis] - 1)
        return carry, held, self._step(axis, numbers[axis])
