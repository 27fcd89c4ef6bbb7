"""Weighted sums of the windows' predictions, of which only the unfinished parts are kept."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from stridewise.dtypes import Array
from stridewise.kernels.blend import Blend
from stridewise.volumes.boxes import Box, shape_of, with_span
from stridewise.volumes.launching import Launcher, working_array
from stridewise.volumes.windows import Windows

_CYCLES_PER_ELEMENT = 1.0
_PURPOSE = "Blending the windows"


class Piece(NamedTuple):
    box: Box
    values: Array
    """Its last axes have the box's shape."""


class Blender:
    """Takes a prediction for each of some windows in three axes, in their order.

    What it finishes has one channel more than a prediction: the sum of the weights. That is valid
    until the next `add`, and may reach outside the volume as the windows do. With `slabs`, nothing
    is finished before a whole layer of windows is, which takes a patch's depth of memory.
    """

    def __init__(
        self, windows: Windows, channels: int, launcher: Launcher, *, slabs: bool = False
    ) -> None:
        self._windows, self._launcher, self._channels = windows, launcher, channels + 1
        self._slab_axis = windows.loops[0] if slabs else None
        self._carries = []
        for axis, patch in enumerate(windows.patch):
            shape = list(windows.carried(axis))
            if axis == self._slab_axis:
                shape[axis] = patch
            self._carries.append(working_array((self._channels, *shape), _PURPOSE))
        self._finished = working_array((self._channels * math.prod(windows.patch),), _PURPOSE)

    def add(self, numbers: tuple[int, ...], prediction: Array, terms: int = 1) -> Piece | None:
        """`prediction` is [channels, *patch], and the sum of so many `terms`."""
        windows = self._windows
        box = tuple(
            span[: self._step(axis, numbers[axis])]
            for axis, span in enumerate(windows.box(numbers))
        )
        shape = (self._channels, *shape_of(box))
        finished = self._finished[: math.prod(shape)].reshape(shape)
        self._launcher.run(
            Blend(windows.loops),
            self._channels,
            _CYCLES_PER_ELEMENT * prediction.size,
            prediction=np.require(prediction, np.float32, ["C", "A"]),
            weight=windows.weight,
            terms=terms,
            carries=tuple(self._carry(axis, numbers) for axis in range(len(numbers))),
            finished=finished,
        )
        if (axis := self._slab_axis) is None:
            return Piece(box, finished)
        if any(numbers[a] + 1 < len(windows.starts[a]) for a in windows.loops[1:]):
            return None
        slab = self._carries[axis][_along(axis, slice(len(box[axis])))]
        return Piece(with_span(windows.reach, axis, box[axis]), slab)

    def _step(self, axis: int, number: int) -> int:
        """How many of a window's planes no later one along this axis covers."""
        starts = self._windows.starts[axis]
        if 0 <= number < len(starts) - 1:
            return starts[number + 1] - starts[number]
        return self._windows.patch[axis]

    def _carry(self, axis: int, numbers: tuple[int, ...]) -> tuple[Array, Array, int, int] | None:
        windows, carry = self._windows, self._carries[axis]
        if not carry.size:
            return None
        for inner in windows.loops[windows.loops.index(axis) + 1 :]:
            starts = windows.starts[inner]
            carry = carry[_along(inner, slice(starts[numbers[inner]] - starts[0], None))]
        last_step = self._step(axis, numbers[axis] - 1)
        held = windows.patch[axis] - last_step
        if axis == self._slab_axis:  # every plane stays, so the finished ones are still in front
            return carry[_along(axis, slice(last_step if held else 0, None))], carry, held, 0
        return carry, carry, held, self._step(axis, numbers[axis])


def _along(axis: int, part: slice) -> tuple[slice, ...]:
    """Picks a part of one spatial axis, from an array that has its channels first."""
    return (slice(None),) * (axis + 1) + (part,)
