"""Boxes of voxels: a range of positions on each axis, which may reach outside the volume."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

Box = tuple[range, ...]

_TILE_VOXELS = 1 << 21


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def common(first: Box, second: Box) -> Box:
    pairs = zip(first, second, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def index(box: Box, within: Box | None = None) -> tuple[Any, ...]:
    """What picks the box out of an array whose last axes hold `within`, or the whole volume."""
    origins = [0] * len(box) if within is None else [span.start for span in within]
    pairs = zip(box, origins, strict=True)
    return (..., *(slice(span.start - origin, span.stop - origin) for span, origin in pairs))


def moved(box: Box, shifts: Sequence[int]) -> Box:
    pairs = zip(box, shifts, strict=True)
    return tuple(range(span.start + shift, span.stop + shift) for span, shift in pairs)


def with_span(box: Box, axis: int, span: range) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def tiles(shape: Sequence[int]) -> Iterator[Box]:
    """Cubes of a few megabytes, which suit an array on disk whichever way it lies."""
    side = round(_TILE_VOXELS ** (1 / len(shape)))
    spans = ([range(size)[at : at + side] for at in range(0, size, side)] for size in shape)
    return itertools.product(*spans)
