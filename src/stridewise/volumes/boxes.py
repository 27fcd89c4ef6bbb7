"""Boxes of voxels: a range of positions on each axis, which may reach outside the volume."""

from collections.abc import Sequence
from typing import Any

Box = tuple[range, ...]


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
