"""NIfTI-1 and NIfTI-2, through nibabel. Checked against nibabel 5.5.0."""

import gzip
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stridewise.base.dtypes import Array
from stridewise.base.errors import InputError
from stridewise.engine.report import counted
from stridewise.volumes.extras import imported
from stridewise.volumes.scans.formats import payload
from stridewise.volumes.scans.formats.stacks import affine_or_spacing, stacked
from stridewise.volumes.scans.geometry import ScanGeometry
from stridewise.volumes.scans.results import Content, Layout, Result, written_at_once
from stridewise.volumes.scans.scan import Scan, Wanted

_LARGEST_NIFTI1_SIZE = 32767
_SPACE_UNIT_BITS = 0b111
_MILLIMETRES_BY_UNIT = {1: 1e3, 3: 1e-3}  # metres and microns; all else is taken as millimetres


class Header(NamedTuple):
    """What a result takes over from a NIfTI scan."""

    image: Any
    label_shape: tuple[int, ...]
    """The file's own shape, less its channels."""


def read(path: Path, wanted: Wanted) -> Scan:
    """Opens a file, which stays on disk unless it is compressed.

    The content tells the version and the compression, since a name may say otherwise.
    """
    decompress = gzip.open if payload.is_gzip(path) else None
    with (decompress or open)(path, "rb") as file:
        image = _image(file)
    shape, dtype = image.shape, image.get_data_dtype()
    # The format has the voxels follow the header at the earliest, where nibabel would read at 0.
    offset = max(image.dataobj.offset, image.header.single_vox_offset)
    stored, fetch = payload.read(path, shape, dtype, decompress, skip=offset)
    slope, intercept = float(image.dataobj.slope), float(image.dataobj.inter)
    if dtype.names:  # the format scales no colours
        stored, slope, intercept = _colours(stored, wanted.channels), 1.0, 0.0
    voxels = stacked(stored, wanted, fetch=fetch, slope=slope, intercept=intercept)
    header = Header(image, shape if voxels.shape[0] > 1 else shape[:3])
    return Scan(voxels, _geometry(image), "xyz", header, is_on_disk=not decompress)


def create(path: Path, scan: Scan, content: Content) -> Result:
    """Begins a file. It gets a NIfTI scan's header, but not the intensity settings."""
    nibabel = imported("nibabel")
    layout = Layout.of(scan, content, "xyztc", optional="tc")

    def write(values: Array) -> None:
        if isinstance(scan.header, Header):
            image = _like(scan.header, values, content)
        else:
            is_small = max(values.shape) <= _LARGEST_NIFTI1_SIZE
            kind = nibabel.Nifti1Image if is_small else nibabel.Nifti2Image
            is_flat = "z" not in layout.sizes and values.ndim == 3
            image = kind(values[..., 0] if is_flat else values, affine_or_spacing(scan, layout))
            _describe_space(image, scan.geometry)
        image.header.set_intent("label" if content.is_labels else "none")
        is_compressed = path.suffix.lower() == ".gz"
        with gzip.open(path, "wb", compresslevel=1) if is_compressed else path.open("wb") as file:
            image.to_stream(file)

    return written_at_once(path, layout, content, write)


def _image(file: Any) -> Any:
    nibabel = imported("nibabel")
    start = file.read(nibabel.Nifti2Header.sizeof_hdr)
    for kind in (nibabel.Nifti1Image, nibabel.Nifti2Image):
        if kind.header_class.may_contain_header(start):
            return kind.from_file_map(kind.make_file_map({"image": file}), mmap=False)
    raise InputError("It is not a NIfTI file.")


def _geometry(image: Any) -> ScanGeometry:
    header = image.header
    unit = _MILLIMETRES_BY_UNIT.get(int(header["xyzt_units"]) & _SPACE_UNIT_BITS, 1.0)
    sizes = [float(size) * unit for size in (*header.get_zooms(), 1, 1)[:3]]
    if header["qform_code"] or header["sform_code"]:
        return ScanGeometry.placed(image.affine * [[unit], [unit], [unit], [1]], sizes)
    return ScanGeometry.spaced(
        sizes, "It has no orientation: its qform and sform codes are both 0."
    )


def _colours(stored: Array, channels: int) -> Array:
    """A view of RGB or RGBA voxels with their colours along the fourth axis."""
    names = "".join(stored.dtype.names or ())
    if channels != len(names):
        takes = counted(channels, "channel")
        raise InputError(f"Its voxels are {names} colours, but the model takes {takes}.")
    if math.prod(stored.shape[3:]) != 1:
        raise InputError(f"It has shape {stored.shape}. Pass one volume of colours at a time.")
    return stored.reshape(*(*stored.shape, 1, 1)[:3], 1, order="F").view(np.uint8)


def _like(source: Header, values: Array, content: Content) -> Any:
    header = source.image.header.copy()
    header.extensions.clear()
    header["cal_min"] = header["cal_max"] = 0
    if (content.channels or 1) == 1:
        values = values.reshape(source.label_shape, order="F")
    return type(source.image)(
        values, None, header, dtype=values.dtype
    )  # no affine: both forms stay


def _describe_space(image: Any, geometry: ScanGeometry) -> None:
    """Says in a new image's header as much as is known of its space, and no more."""
    if geometry.spacing:
        image.header.set_xyzt_units("mm")
    if geometry.affine is not None:
        image.set_sform(geometry.affine, "scanner")
        if not geometry.is_sheared:  # which a qform cannot say
            image.set_qform(geometry.affine, "scanner")
    elif geometry.spacing:
        image.set_sform(None, "unknown")
