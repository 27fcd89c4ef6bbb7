"""TIFF, with OME's and ImageJ's axes and voxel sizes, through tifffile."""

import logging
import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from stridewise.base.dtypes import Array
from stridewise.base.errors import InputError
from stridewise.volumes.extras import imported
from stridewise.volumes.io.sources import MappedFile
from stridewise.volumes.scans import limits
from stridewise.volumes.scans.geometry import ScanGeometry, in_millimetres
from stridewise.volumes.scans.results import Content, Layout, Result, written_at_once
from stridewise.volumes.scans.scan import Scan, Wanted
from stridewise.volumes.scans.views import View

_NAMED_AXES = {"T": "t", "C": "c", "S": "c", "Z": "z", "Y": "y", "X": "x"}
_LOST_PAGES = re.compile(r"page offset|first page|corrupt|series|circular", re.IGNORECASE)
"""What tifffile logs when it goes on without some of a file's pages."""
_IMAGEJ_TYPES = (np.uint8, np.uint16, np.float32)
_LARGEST_IMAGEJ_BYTES = 3 << 30
_MICRONS = 1000


class Header(NamedTuple):
    is_ome: bool


def parts(path: Path) -> tuple[Path, ...]:
    """The other files of an OME-TIFF that is spread over several."""
    with imported("tifffile").TiffFile(path) as file:
        if not file.is_ome:
            return ()
        ome = _ome(file)
    # A file knows itself by its UUID, since it may have been renamed.
    others = (each for each in ome.iterfind(".//{*}UUID") if each.text != ome.get("UUID"))
    names = {each.get("FileName", path.name) for each in others}
    return tuple(path.parent / name for name in sorted(names - {path.name}))


def read(path: Path, wanted: Wanted) -> Scan:
    """Opens an image. It stays on disk if its voxels lie uncompressed in one run."""
    with _refusing_lost_pages(), _opened(path) as file:
        number = _chosen(file.series, wanted.series)
        series = file.series[number]
        letters = _letters(series.axes, series.shape, wanted)
        space = "zyx" if "z" in letters else "yx"
        geometry = ScanGeometry.spaced(map(_spacing(file, number).get, space))
        is_on_disk = series.dataoffset is not None and series.parent is file
        if is_on_disk:
            dtype = np.dtype(series.dtype).newbyteorder(file.byteorder)
            limits.require_stored(series.shape, dtype, path.stat().st_size - series.dataoffset)
            mapped = MappedFile(path, np.memmap(path, dtype, "r", series.dataoffset, series.shape))
            voxels = View.of(mapped.array, letters, "tc" + space, fetch=mapped.fetch)
        else:
            _require_whole(series)
            voxels = View.of(series.asarray(), letters, "tc" + space)
        return Scan(voxels, geometry, space, Header(file.is_ome), is_on_disk)


def create(path: Path, scan: Scan, content: Content) -> Result:
    """Begins an ImageJ hyperstack, or an OME-TIFF if the name, the scan or the size asks for it."""
    tifffile, layout = imported("tifffile"), Layout.of(scan, content, "tzcyx", optional="tzc")
    is_ome = (
        path.stem.lower().endswith(".ome")
        or scan.header == Header(is_ome=True)
        or content.dtype not in _IMAGEJ_TYPES
        or limits.checked_bytes(layout.shape, content.dtype) > _LARGEST_IMAGEJ_BYTES
    )
    microns = {letter: size * _MICRONS for letter, size in (layout.spacing or {}).items()}
    metadata: dict[str, Any] = {"axes": layout.letters.upper()}
    if is_ome:
        metadata |= {f"PhysicalSize{letter.upper()}": size for letter, size in microns.items()}
        if not content.is_labels:
            metadata["Channel"] = {"Name": [*map(content.name_of, range(layout.sizes["c"]))]}
    elif microns:
        metadata |= {"unit": "um", "spacing": microns.get("z", 1)}

    def write(values: Array) -> None:
        tifffile.imwrite(
            path, values, photometric="minisblack", ome=is_ome, imagej=not is_ome,
            bigtiff=values.nbytes > _LARGEST_IMAGEJ_BYTES, metadata=metadata,
            resolution=(1 / microns["x"], 1 / microns["y"]) if microns and not is_ome else None,
            compression="zlib" if content.is_labels else None,
        )  # fmt: skip

    return written_at_once(path, layout, content, write)


def _opened(path: Path) -> Any:
    """The open file. Pages that were appended one by one make one stack, not many images."""
    tifffile = imported("tifffile")
    with tifffile.TiffFile(path) as file:
        if file.is_ome:
            _require_believable(_ome(file), sum(map(_size_of, (path, *parts(path)))))
        is_appended = file.is_shaped and len(file.series) == len(file.pages) > 1
    return tifffile.TiffFile(path, is_shaped=False) if is_appended else tifffile.TiffFile(path)


def _size_of(path: Path) -> int:
    if not path.is_file():
        raise InputError(f"Some of its planes are missing: there is no file {path}.")
    return path.stat().st_size


def _require_believable(ome: ElementTree.Element, stored_bytes: int) -> None:
    """Refuses more planes than there are bytes. tifffile would make a list of them all."""
    for pixels in ome.iterfind(".//{*}Pixels"):
        claims = [int(run.get("PlaneCount", 0)) for run in pixels.iterfind("{*}TiffData")]
        claims.append(math.prod(int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT"))
        if max(claims) > stored_bytes:
            raise InputError(f"It is damaged: it claims {max(claims):,} planes.")


def _chosen(images: list[Any], choice: str | None) -> int:
    """The place of the image that the user chose, who counts from 1."""
    numbers = [str(number) for number in range(1, len(images) + 1)]
    if len(images) == 1:
        return 0
    if choice in numbers:
        return numbers.index(choice)
    if not images:
        raise InputError("It is damaged: it holds no image.")
    listed = "; ".join(
        f"{number}: {image.name or 'unnamed'}, of shape {image.shape}"
        for number, image in zip(numbers, images, strict=True)
    )
    raise InputError(f"It holds {len(images)} images. Choose one with --series NUMBER. {listed}.")


def _letters(axes: str, shape: tuple[int, ...], wanted: Wanted) -> str:
    """Our letter for each axis, or - for one of size 1.

    Unnamed axes are the channels, if they are as many as the model's; then slices; then frames.
    """
    letters = [
        "-" if size == 1 and axis not in "YX" else _NAMED_AXES.get(axis, "?")
        for axis, size in zip(axes, shape, strict=True)
    ]
    unnamed = [axis for axis, letter in enumerate(letters) if letter == "?"]
    fitting = [axis for axis in unnamed if shape[axis] == wanted.channels]
    if fitting and "c" not in letters:
        letters[fitting[0]] = "c"
        unnamed.remove(fitting[0])
    free = [letter for letter in "zt" if letter not in letters]
    for axis, letter in zip(reversed(unnamed), free, strict=False):
        letters[axis] = letter
    if "?" in letters or letters.count("c") > 1:
        raise InputError(f"Its axes are {axes}, of shape {shape}. Save it with at most TCZYX.")
    return "".join(letters)


def _spacing(file: Any, number: int) -> dict[str, float | None]:
    """The sizes of a voxel by axis. A plain TIFF's resolution is for printers, and is left out."""
    if file.is_ome:
        pixels = _ome(file).findall(".//{*}Pixels")[number]
        names = {letter: f"PhysicalSize{letter.upper()}" for letter in "zyx"}
        return {
            letter: in_millimetres(pixels.get(name), pixels.get(f"{name}Unit", "µm"))
            for letter, name in names.items()
        }
    if not (file.is_imagej and (unit := file.imagej_metadata.get("unit"))):
        return {}
    across, down = file.pages.first.resolution
    sizes = {"x": across and 1 / across, "y": down and 1 / down}
    sizes["z"] = file.imagej_metadata.get("spacing", 1)
    return {
        letter: in_millimetres(size, file.imagej_metadata.get(f"{letter}unit", unit))
        for letter, size in sizes.items()
    }


def _ome(file: Any) -> ElementTree.Element:
    return ElementTree.fromstring(file.ome_metadata)


def _require_whole(series: Any) -> None:
    """Refuses an image with pages or strips missing, which tifffile would fill with zeros."""
    limits.require_room(series.shape, series.dtype)
    for page in series:
        if page is None or len(page.dataoffsets) < math.prod(page.keyframe.chunked):
            raise InputError("It is damaged: some of its planes or strips are missing.")
        ends = np.add(page.dataoffsets, page.databytecounts)
        limits.require_stored([int(ends.max())], np.uint8, page.parent.filehandle.size)


@contextmanager
def _refusing_lost_pages() -> Iterator[None]:
    thread, complaints = threading.get_ident(), []

    def keep(record: logging.LogRecord) -> bool:
        if record.thread == thread and _LOST_PAGES.search(record.getMessage()):
            complaints.append(record.getMessage().rpartition("> ")[2])
            return False
        return True

    logger = logging.getLogger("tifffile")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
        if complaints:
            raise InputError(f"It is damaged or cut short: {complaints[0]}.")
