"""The slices of a series: what each says of itself, and the grid that they make together."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stridewise.base.dtypes import Array
from stridewise.base.errors import InputError
from stridewise.volumes.scans.formats.dicom import files
from stridewise.volumes.scans.geometry import LPS, ScanGeometry, affine_of

_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "FrameAcquisitionNumber": "FrameContentSequence",
    "EffectiveEchoTime": "MREchoSequence",
    "NominalCardiacTriggerDelayTime": "CardiacSynchronizationSequence",
}
"""The functional group in which an enhanced file keeps each attribute."""

_SAME_PLACE_MM = 0.01
_SAME_COSINE = 1e-3
_LEAST_RIGHT_ANGLE_COSINE = 0.01
# Positions are rounded decimals. These are how far one may lie off the grid, in voxels.
_SLACK_ACROSS, _SLACK_WITHIN = 0.1, 0.25


class Slice(NamedTuple):
    """A file's image, or one frame of a multi-frame file."""

    image: Any
    frame: int

    @property
    def path(self) -> Path:
        return Path(self.image.filename)

    @property
    def position(self) -> Array:
        return self.numbers("ImagePositionPatient", 3)

    @property
    def has_position(self) -> bool:
        return bool(self.get("ImagePositionPatient") and self.get("ImageOrientationPatient"))

    def get(self, keyword: str) -> Any:
        """An attribute of this frame, or else of all frames, or else of the file, or None."""
        places = (
            ("PerFrameFunctionalGroupsSequence", self.frame),
            ("SharedFunctionalGroupsSequence", 0),
        )
        for name, index in places if keyword in _GROUPS else ():
            items = (groups := self.image.get(name)) and groups[index].get(_GROUPS[keyword])
            if items and keyword in items[0]:
                return items[0].get(keyword)
        if keyword == "ImagePositionPatient" and files.frame_count(self.image) > 1:
            return None  # it would be the first frame's alone
        return self.image.get(keyword)

    def numbers(self, keyword: str, count: int) -> Array:
        values = np.array(self.get(keyword) or (), float)
        if values.shape != (count,) or not np.isfinite(values).all():
            raise InputError(f"The file {self.path.name} has no valid {keyword}.")
        return values


def slices_of(images: Sequence[Any]) -> list[Slice]:
    found = []
    for image in images:
        count, path = files.frame_count(image), Path(image.filename)
        described = len(image.get("PerFrameFunctionalGroupsSequence", ())) or count
        if count != described or not 0 < count <= path.stat().st_size // 8:
            raise InputError(f"The file {path.name} is damaged: it claims {count:,} frames.")
        if "MOSAIC" in (image.get("ImageType") or ()):
            raise InputError("It is a Siemens mosaic. Convert it with dcm2niix first.")
        found += [Slice(image, frame) for frame in range(count)]
    return found


def require_alike(slices: Sequence[Slice], keyword: str, count: int, noun: str) -> Array:
    """The numbers that all the slices have for an attribute. It refuses slices that differ."""
    values = np.array([each.numbers(keyword, count) for each in slices])
    usual = np.array(Counter(map(tuple, values.tolist())).most_common(1)[0][0])
    if (is_odd := abs(values - usual).max(axis=1) > _SAME_COSINE).any():
        odd = int(is_odd.argmax())
        raise InputError(
            f"Its slices differ in {noun}: {is_odd.sum()} of {len(slices)} do not have "
            f"{usual.tolist()}. One is in {slices[odd].path.name}, with {values[odd].tolist()}."
        )
    return usual


def directions_of(slices: Sequence[Slice]) -> Array:
    """Unit vectors in LPS along a row, down a column, and across the slices."""
    cosines = require_alike(slices, "ImageOrientationPatient", 6, "orientation").reshape(2, 3)
    if not np.allclose(cosines @ cosines.T, np.eye(2), 0, _LEAST_RIGHT_ANGLE_COSINE):
        raise InputError(f"Its ImageOrientationPatient is not valid: {cosines.ravel().tolist()}.")
    along = cosines[0] / np.linalg.norm(cosines[0])
    normal = np.cross(*cosines) / np.linalg.norm(np.cross(*cosines))
    return np.array([along, np.cross(normal, along), normal])


def by_position(slices: Sequence[Slice], normal: Array) -> list[list[Slice]]:
    """The slices that lie at each position, in the positions' order along the normal."""
    places: list[list[Slice]] = []
    for each in sorted(slices, key=lambda each: float(each.position @ normal)):
        if places and np.linalg.norm(each.position - places[-1][0].position) < _SAME_PLACE_MM:
            places[-1].append(each)
        else:
            places.append([each])
    return places


def geometry_of(stack: Sequence[Slice], directions: Array) -> ScanGeometry:
    """The grid of one volume's slices, in their order. It refuses any that do not lie on one."""
    down, along = require_alike(stack, "PixelSpacing", 2, "pixel spacing")  # rows come first
    if min(down, along) <= 0:
        raise InputError(f"Its PixelSpacing is not valid: {down}, {along}.")
    origin = stack[0].position
    offsets = (np.array([each.position for each in stack]) - origin) @ directions.T
    if len(stack) == 1:
        step = np.array([0, 0, abs(float(stack[0].get("SliceThickness") or 1))])
    else:
        step = _even_step(offsets, stack, np.array([along, down]))
    edges = np.array([[along, 0, 0], [0, down, 0], step]) @ directions
    return ScanGeometry.placed(LPS @ affine_of(edges, origin), (along, down, round(step[2], 6)))


def _even_step(offsets: Array, stack: Sequence[Slice], pixel: Array) -> Array:
    """The step from one slice to the next. Under gantry tilt it has a part within their plane."""
    step: Array = offsets[-1] / (len(stack) - 1)
    errors = abs(offsets - np.arange(len(stack))[:, None] * step)
    if step[2] < _SAME_PLACE_MM or errors[:, 2].max() > _SLACK_ACROSS * step[2]:
        raise InputError(_unevenness(np.diff(offsets[:, 2]), stack))
    if (shifts := (errors[:, :2] / pixel).max(axis=1)).max() > _SLACK_WITHIN:
        name = stack[shifts.argmax()].path.name
        raise InputError(f"Its slices are shifted sideways against each other, most in {name}.")
    is_tilted = (abs(offsets[-1, :2]) > _SLACK_WITHIN * pixel).any()
    return step if is_tilted else step * [0, 0, 1]


def _unevenness(gaps: Array, stack: Sequence[Slice]) -> str:
    """Says in which way the gaps between slices are not all the same."""
    usual, at = max(float(gaps.min()), _SAME_PLACE_MM), int(gaps.argmax())
    multiples = (gaps / usual).round()
    if (
        abs(gaps / usual - multiples).max() <= _SLACK_ACROSS
        and multiples.min() == 1 < multiples[at]
    ):
        return (
            f"Slices are missing, {int((multiples - 1).sum())} in all: {stack[at].path.name} and "
            f"{stack[at + 1].path.name} lie {gaps[at]:.4g} mm apart, where others lie {usual:.4g}. "
            "If it was scanned so, its spacing is uneven: resample it first."
        )
    return (
        f"Its slice spacing is uneven, from {gaps.min():.4g} to {gaps.max():.4g} mm. "
        "Resample it to an even spacing first."
    )
