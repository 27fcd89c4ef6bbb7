"""Reads a DICOM series as a scan. Its axes run along a row, down a column and across slices."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stridewise.base.dtypes import Array
from stridewise.base.errors import InputError
from stridewise.engine.report import counted
from stridewise.volumes.scans import limits
from stridewise.volumes.scans.formats.dicom import files, pixels, slices
from stridewise.volumes.scans.formats.dicom.slices import Slice
from stridewise.volumes.scans.geometry import ScanGeometry
from stridewise.volumes.scans.scan import Scan, Wanted
from stridewise.volumes.scans.views import View
from stridewise.volumes.warning import warn

_VOLUME_KEYS = (
    "TemporalPositionIndex",
    "TemporalPositionIdentifier",
    "EchoNumbers",
    "EffectiveEchoTime",
    "DiffusionBValue",
    "TriggerTime",
    "NominalCardiacTriggerDelayTime",
    "FrameReferenceTime",
    "AcquisitionNumber",
    "FrameAcquisitionNumber",
)
"""What may tell apart the volumes of a series that covers the same place several times."""


class Header(NamedTuple):
    """What ties a result to its series."""

    volumes: list[list[Slice]]


def read(path: Path, wanted: Wanted) -> Scan:
    """Opens a folder's series, or one file."""
    series = _chosen(
        files.series_in(files.in_folder(path) or [path] * path.is_file()), path, wanted
    )
    found = slices.slices_of(_without_scouts(series.images, path))
    if not any(each.has_position for each in found):
        return _pictures(found, wanted)
    directions = slices.directions_of(found)
    volumes = _volumes(slices.by_position(found, directions[2]), path)
    if len(volumes[0]) == 1 and wanted.rank == 3:
        advice = " Pass the folder of its series." * path.is_file()
        raise InputError(f"It is a single slice, but the model is 3-D.{advice}")
    geometry = slices.geometry_of(volumes[0], directions)
    if geometry.is_sheared and geometry.spacing and geometry.voxel_volume:
        tilt = math.degrees(math.acos(geometry.voxel_volume / math.prod(geometry.spacing)))
        warn(
            f"{path} has a gantry tilt of {tilt:.1f}°. The net sees its slices as they are, "
            "sheared. The result lies on the same slices."
        )
    stored, scaling = _stored(volumes)
    letters = "czyx-" if stored.shape[-1] == 1 < wanted.channels else "tzyxc"
    return Scan(View.of(stored, letters, "tcxyz", **scaling), geometry, "xyz", Header(volumes))


def _chosen(present: list[files.Series], path: Path, wanted: Wanted) -> files.Series:
    if not present:
        raise InputError("It holds no DICOM image. Segmentations, doses and reports are not scans.")
    if wanted.series is not None:
        if not (chosen := files.matching(present, wanted.series)):
            raise InputError(f"It has no series {wanted.series!r}, only {files.listed(present)}.")
    else:
        scouts = [each for each in present if all(map(_is_scout, each.images))]
        chosen = [each for each in present if each not in scouts] or present
    if len(chosen) > 1:
        raise InputError(
            f"It holds {len(present)} series. Choose with --series NUMBER, or take each with "
            f"--series {files.ALL}. They are {files.listed(present)}."
        )
    if wanted.series is None and len(present) > 1:
        warn(f"{path} also holds localizers, which are left out: {files.listed(scouts)}.")
    return chosen[0]


def _is_scout(image: Any) -> bool:
    return "LOCALIZER" in (image.get("ImageType") or ())


def _without_scouts(images: list[Any], path: Path) -> list[Any]:
    kept = [image for image in images if not _is_scout(image)] or images
    if len(kept) < len(images):
        warn(f"{path} holds {counted(len(images) - len(kept), 'localizer image')}, left out.")
    return kept


def _pictures(found: list[Slice], wanted: Wanted) -> Scan:
    """Images with no place in the patient, such as X-rays and ultrasound. Each is a frame."""
    if wanted.rank == 3:
        raise InputError(
            "Its images do not say where they lie: they have no ImagePositionPatient and "
            "ImageOrientationPatient. Only a 2-D model can take them."
        )
    found = sorted(found, key=lambda each: int(each.get("InstanceNumber") or 0))
    frames, first = [[each] for each in found], found[0]
    stored, scaling = _stored(frames)
    if first.get("PhotometricInterpretation") == "MONOCHROME1":  # whose lowest value is white
        top = -1 if first.get("PixelRepresentation") else 2 ** first.get("BitsStored") - 1
        slope, intercept = scaling["slope"], scaling["intercept"]
        scaling = {"slope": -slope, "intercept": intercept + slope * top}
    spacing = first.get("PixelSpacing") or first.get("ImagerPixelSpacing") or (None, None)
    geometry = ScanGeometry.spaced(spacing, "Its images do not say which way their axes run.")
    return Scan(View.of(stored, "t-yxc", "tcyx", **scaling), geometry, "yx", Header(frames))


def _volumes(places: list[list[Slice]], path: Path) -> list[list[Slice]]:
    """The slices of each volume, given those at each position."""
    distinct = [_without_copies(place) for place in places]
    if copies := sum(map(len, places)) - sum(map(len, distinct)):
        warn(f"{path} holds {counted(copies, 'duplicate slice')}, the same as another, left out.")
    most = max(distinct, key=len)
    if len(most) == 1:
        return [[place[0] for place in distinct]]
    for keyword in _VOLUME_KEYS:
        keys = [{each.get(keyword) for each in place} - {None, ""} for place in distinct]
        if all(len(each) == len(most) for each in keys):
            warn(f"{path} holds {len(most)} volumes, which are taken in the order of {keyword}.")
            ordered = (sorted(place, key=lambda each: each.get(keyword)) for place in distinct)
            return [list(volume) for volume in zip(*ordered, strict=True)]
    repeated = sum(len(place) > 1 for place in distinct)
    raise InputError(
        f"It has duplicate slices with different pixels, at {repeated} of its {len(places)} "
        f"positions: {most[0].path.name} and {most[1].path.name} are two. Keep one volume's files."
    )


def _without_copies(place: list[Slice]) -> list[Slice]:
    """The slices at one position, less those that repeat another's volume and pixels."""
    alike: dict[str, list[Slice]] = {}
    for each in place:
        alike.setdefault(str([*map(each.get, _VOLUME_KEYS), _scaling(each)]), []).append(each)
    kept = []
    for group in alike.values():
        if len(group) > 1:
            group = [*{values.tobytes(): each for each, values in pixels.decoded(group)}.values()]
        kept += group
    return kept


def _scaling(one: Slice) -> tuple[float, float]:
    if one.get("ModalityLUTSequence"):  # which takes the place of both
        return 1.0, 0.0
    slope, intercept = float(one.get("RescaleSlope") or 1), float(one.get("RescaleIntercept") or 0)
    if not (math.isfinite(slope) and math.isfinite(intercept)):
        raise InputError(f"The file {one.path.name} has no valid RescaleSlope or RescaleIntercept.")
    return slope, intercept


def _stored(volumes: Sequence[Sequence[Slice]]) -> tuple[Array, dict[str, float]]:
    """The pixels as (volumes, slices, rows, columns, samples), and the scaling still to apply.

    Slices that are stored alike keep their small integers. Others are scaled now, to float32.
    """
    found = [each for volume in volumes for each in volume]
    if len(sizes := {(each.image.Rows, each.image.Columns): each for each in found}) > 1:
        named = (f"{rows}×{columns} in {each.path.name}" for (rows, columns), each in sizes.items())
        raise InputError(f"Its slices differ in size: {', '.join(named)}.")
    limits.require_room((len(found), *next(iter(sizes))), np.uint16)
    kinds = {(_scaling(s), s.get("BitsAllocated"), s.get("PixelRepresentation")) for s in found}
    places = {(each.path, each.frame): place for place, each in enumerate(found)}
    stored = np.empty(0)
    for each, values in pixels.decoded(found):
        if len(kinds) > 1:
            slope, intercept = _scaling(each)
            values = (values * slope + intercept).astype(np.float32)
        if not stored.size:  # only now, when a slice has shown that the size is true
            stored = np.empty((len(found), *values.shape), values.dtype.newbyteorder("="))
        stored[places[each.path, each.frame]] = values
    slope, intercept = _scaling(found[0]) if len(kinds) == 1 else (1.0, 0.0)
    stack = stored.reshape(len(volumes), -1, *stored.shape[1:])
    return stack, {"slope": slope, "intercept": intercept}
