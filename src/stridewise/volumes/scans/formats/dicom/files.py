"""Which files are DICOM images, and which series they make up."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stridewise.base.errors import InputError, UnsupportedError
from stridewise.engine.report import counted
from stridewise.volumes.extras import imported

ALL = "all"
"""The choice that takes every series as a scan of its own."""

_PREAMBLE_BYTES, _MARK = 128, b"DICM"
_BARE_START = re.compile(rb"[\x02\x08]\x00[\x00-\x18]\x00(UL|OB|UI|CS|.\x00\x00\x00)", re.DOTALL)
"""How a file without the preamble starts: with one of the first elements of group 2 or 8."""
_ENDINGS = (".dcm", ".dicom", ".ima")
_NOT_SCANS = re.compile(r"Segmentation|RT Dose")
_MOST_LISTED = 30


class Series(NamedTuple):
    uid: str
    images: list[Any]
    """The files' datasets, without their pixels."""

    @property
    def number(self) -> str:
        return str(self.images[0].get("SeriesNumber", "") or "").lstrip("0")

    @property
    def description(self) -> str:
        return str(self.images[0].get("SeriesDescription") or "")


def is_dicom(path: Path) -> bool:
    """Whether a file is DICOM by its name or its first bytes. Most have no ending."""
    if path.suffix.lower() in _ENDINGS:
        return not path.is_dir()
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(_PREAMBLE_BYTES + len(_MARK))
            is_bare = _BARE_START.match(start) and not path.suffix[1:].isalpha()
            return start[_PREAMBLE_BYTES:] == _MARK or bool(is_bare)
    return False


def in_folder(path: Path) -> tuple[Path, ...]:
    """The DICOM files that lie directly in a folder. A file has none in it."""
    return tuple(filter(is_dicom, _visible(path))) if path.is_dir() else ()


def holds_images(folder: Path) -> bool:
    """Whether a folder has a DICOM image, or a file that may be a damaged one."""
    try:
        return any(_image_header(path) is not None for path in filter(is_dicom, _visible(folder)))
    except (InputError, UnsupportedError):  # opening the scan reports it
        return True


def series_in(paths: Iterable[Path]) -> list[Series]:
    """The series of the images among these files, in the order of their numbers."""
    by_uid: dict[str, list[Any]] = {}
    for path in paths:
        if (header := _image_header(path)) is not None:
            by_uid.setdefault(str(header.get("SeriesInstanceUID", "")), []).append(header)
    found = [Series(uid, images) for uid, images in by_uid.items()]
    return sorted(found, key=lambda series: (len(series.number), series.number, series.uid))


def matching(present: Sequence[Series], choice: str) -> list[Series]:
    """The series that a number, a UID or a description names, or else part of a description."""
    words = choice.casefold()
    if choice.isdecimal():
        return [each for each in present if each.number == choice.lstrip("0")]
    exact = [each for each in present if words in (ALL, each.uid, each.description.casefold())]
    return exact or [each for each in present if words in each.description.casefold()]


def tags(present: Sequence[Series]) -> list[str]:
    """What tells the series apart in a list or a file's name: their numbers, or their UIDs."""
    numbers = [series.number for series in present]
    return [
        each.number
        if each.number.isdecimal() and numbers.count(each.number) == 1
        else re.sub(r"[^\w.]", "_", each.uid)
        for each in present
    ]


def listed(present: Sequence[Series]) -> str:
    """The series, for a person to choose from."""
    lines = []
    for series, tag in zip(present[:_MOST_LISTED], tags(present), strict=False):
        count = sum(frame_count(image) for image in series.images)
        modality, images = series.images[0].get("Modality", "?"), counted(count, "image")
        lines.append(f'series {tag} ("{series.description}", {modality}, {images})')
    return "; ".join(lines + ["and more"] * (len(present) > _MOST_LISTED))


def frame_count(image: Any) -> int:
    return int(image.get("NumberOfFrames") or 1)


def read(path: Path, *, pixels: bool) -> Any:
    """A file's dataset. Its values are not held to the standard, which few archives keep."""
    pydicom = imported("pydicom")
    with pydicom.config.disable_value_validation():
        dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
        for keyword in ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID"):
            dataset.get(keyword)  # a value is validated when it is first used
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        uid = pydicom.uid
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else explicit
        )
    return dataset


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _image_header(path: Path) -> Any:
    """An image's dataset, or None for a report, a structure set or the like.

    A file that is cut short must not pass for one of those, or its slice would be lost unseen.
    """
    imported("pydicom")
    damaged = InputError(f"The file {path.name} is damaged, cut short or not DICOM.")
    if not path.is_file():  # a dead link, or a pipe
        raise damaged
    try:
        header = read(path, pixels=False)
        uid = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
        kind = uid.name if uid else ""
        has_pixels = "Columns" in header and "BitsAllocated" in header
    except Exception as error:  # pydicom has many, and MemoryError for an absurd length
        raise damaged from error
    if has_pixels:
        return None if _NOT_SCANS.search(kind) else header
    is_whole = "SeriesInstanceUID" in header or "DirectoryRecordSequence" in header
    if "Image Storage" in kind or not (is_whole or kind.endswith("Storage")):
        raise damaged
    return None
