"""FreeSurfer's MGH and MGZ, through nibabel."""

import gzip
from pathlib import Path

import numpy as np

from stridewise.base.dtypes import Array
from stridewise.base.errors import InputError
from stridewise.volumes.extras import imported
from stridewise.volumes.scans.formats import payload
from stridewise.volumes.scans.formats.stacks import affine_or_spacing, one_stack, stacked
from stridewise.volumes.scans.geometry import ScanGeometry
from stridewise.volumes.scans.results import Content, Result, written_at_once
from stridewise.volumes.scans.scan import Scan, Wanted

_HEADER_BYTES = 284
_VERSION = (1).to_bytes(4, "big")
_ORIENTED_FLAG = slice(28, 30)  # goodRASFlag; where it is 0, nibabel makes a geometry up


def read(path: Path, wanted: Wanted) -> Scan:
    decompress = gzip.open if payload.is_gzip(path) else None
    with (decompress or open)(path, "rb") as file:
        start = file.read(_HEADER_BYTES)
    if len(start) < _HEADER_BYTES or not start.startswith(_VERSION):
        raise InputError("It is not an MGH file.")
    header = imported("nibabel.freesurfer.mghformat").MGHHeader(start)
    shape, dtype = header.get_data_shape(), header.get_data_dtype()
    stored, fetch = payload.read(path, shape, dtype, decompress, skip=_HEADER_BYTES)
    if any(start[_ORIENTED_FLAG]):
        geometry = ScanGeometry.placed(header.get_affine().astype(float), header["delta"].tolist())
    else:
        geometry = ScanGeometry(why_no_affine="It has no orientation: its goodRASFlag is 0.")
    return Scan(stacked(stored, wanted, fetch=fetch), geometry, "xyz", is_on_disk=not decompress)


def create(path: Path, scan: Scan, content: Content) -> Result:
    nibabel, layout = imported("nibabel"), one_stack(scan, content, "MGH")

    def write(values: Array) -> None:
        image = nibabel.MGHImage(values, affine_or_spacing(scan, layout), _header(values))
        is_compressed = path.suffix.lower() == ".mgz"
        with gzip.open(path, "wb", compresslevel=1) if is_compressed else path.open("wb") as file:
            image.to_stream(file)

    return written_at_once(path, layout, content, write)


def _header(values: Array) -> object:
    """A header with a type that all of FreeSurfer reads."""
    header = imported("nibabel").MGHImage.header_class()
    wide = np.float32 if values.dtype.kind == "f" else np.int32
    header.set_data_dtype(np.uint8 if values.dtype == np.uint8 else wide)
    return header
