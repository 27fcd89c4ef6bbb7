"""ITK's MetaImage (.mha and .mhd), through SimpleITK.

SimpleITK is given only temporary files with plain names. On Windows it opens no other.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stridewise.base.dtypes import Array
from stridewise.base.errors import InputError
from stridewise.volumes.extras import imported
from stridewise.volumes.scans import limits
from stridewise.volumes.scans.formats import payload
from stridewise.volumes.scans.formats.stacks import affine_or_spacing, header_lines, stacked
from stridewise.volumes.scans.geometry import LPS, ScanGeometry, affine_of
from stridewise.volumes.scans.results import Content, Layout, Result, written_at_once
from stridewise.volumes.scans.scan import Scan, Wanted

_DATA_FILE = "ElementDataFile"  # a header's last field
_DIMENSIONS = ("2", "3", "4")


class Header(NamedTuple):
    dimension: int


def parts(path: Path) -> tuple[Path, ...]:
    name = _fields(_lines(path))[_DATA_FILE]
    return () if name.upper() == "LOCAL" else (path.parent / name,)


def read(path: Path, wanted: Wanted) -> Scan:
    lines = _lines(path)
    fields = _fields(lines)
    reader = _information(lines, fields)
    shape = [reader.GetNumberOfComponents(), *map(int, fields["DimSize"].split())]
    if shape[0] > 1 and len(shape) > 4:
        raise InputError("It has both channels and frames. Pass one frame at a time.")
    start, is_compressed = sum(map(len, lines)), _is_set(fields, "CompressedData")
    for part in parts(path):
        path, start = part, 0
        if not path.is_file():
            raise InputError(f"Its voxels are missing: there is no file {path}.")
    stored, fetch = payload.read(
        path, shape, _dtype(reader, fields), payload.open_zlib if is_compressed else None,
        start=int(fields.get("HeaderSize", 0)) or start, is_last=True,
    )  # fmt: skip
    stored = np.moveaxis(stored if stored.ndim > 3 else stored[..., None], 0, -1)
    voxels, header = stacked(stored, wanted, fetch=fetch), Header(reader.GetDimension())
    return Scan(voxels, _geometry(reader), "xyz", header, is_on_disk=not is_compressed)


def create(path: Path, scan: Scan, content: Content) -> Result:
    itk = imported("SimpleITK")
    layout = Layout.of(scan, content, "tyxc" if scan.header == Header(2) else "tzyxc", "tc")
    dimension = len(layout.letters.removesuffix("c"))
    limits.require_room(layout.shape, content.dtype)  # SimpleITK copies it whole
    affine = affine_or_spacing(scan, layout)
    affine = affine if scan.geometry.affine is None else LPS @ affine
    edges, origin = np.eye(4), np.zeros(4)  # a fourth axis is time
    edges[:3, :3], origin[:3] = affine[:3, :3], affine[:3, 3]
    edges, origin = edges[:dimension, :dimension], origin[:dimension]

    def write(values: Array) -> None:
        image = itk.GetImageFromArray(values, isVector="c" in layout.letters)
        spacing = np.linalg.norm(edges, axis=0)
        image.SetSpacing(spacing.tolist())
        image.SetDirection((edges / spacing).ravel().tolist())
        image.SetOrigin(origin.tolist())
        with _plain_name() as plain:
            itk.WriteImage(image, os.fspath(plain), useCompression=True, compressionLevel=1)
            shutil.copyfile(plain, path)

    return written_at_once(path, layout, content, write)


def _lines(path: Path) -> list[bytes]:
    return header_lines(path, lambda line: line.lstrip().startswith(_DATA_FILE.encode()))


def _fields(lines: list[bytes]) -> dict[str, str]:
    pairs = (line.decode(errors="surrogateescape").partition("=") for line in lines)
    fields = {name.strip(): value.strip() for name, _, value in pairs}
    if not {_DATA_FILE, "NDims", "DimSize", "ElementType"} <= set(fields):
        raise InputError("It is not a MetaImage file, or its header is cut short.")
    return fields


def _is_set(fields: dict[str, str], name: str, default: str = "False") -> bool:
    return fields.get(name, default).startswith(("T", "t", "1"))


def _information(lines: list[bytes], fields: dict[str, str]) -> Any:
    """SimpleITK's reader, after it has read the header."""
    if fields["NDims"] not in _DIMENSIONS or len(fields["DimSize"].split()) != int(fields["NDims"]):
        raise InputError(f"It has {fields['NDims']} axes, of sizes {fields['DimSize']}.")
    if fields[_DATA_FILE].upper().split()[:1] == ["LIST"] or not _is_set(fields, "BinaryData", "T"):
        raise InputError("Its voxels are text, or lie in a list of files. Save it as a .mha file.")
    reader = imported("SimpleITK").ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    with _plain_name() as plain:
        plain.write_bytes(b"".join(lines[:-1]) + f"{_DATA_FILE} = LOCAL\n".encode())
        reader.SetFileName(os.fspath(plain))
        try:
            reader.ReadImageInformation()
        except RuntimeError as error:  # whose text is about ITK's source and the temporary file
            raise InputError("It is damaged: ITK cannot read its header.") from error
    return reader


def _dtype(reader: Any, fields: dict[str, str]) -> np.dtype[Any]:
    itk = imported("SimpleITK")
    dtype: np.dtype[Any] = itk.GetArrayFromImage(itk.Image(1, 1, reader.GetPixelID())).dtype
    names = ("BinaryDataByteOrderMSB", "ElementByteOrderMSB")
    return dtype.newbyteorder(">" if any(_is_set(fields, name) for name in names) else "<")


def _geometry(reader: Any) -> ScanGeometry:
    dimension = reader.GetDimension()
    edges, origin, spacing = np.eye(4), np.zeros(4), (*reader.GetSpacing(), 1.0)
    edges[:dimension, :dimension] = np.reshape(reader.GetDirection(), (dimension, dimension))
    origin[:dimension] = reader.GetOrigin()
    affine = affine_of((edges[:3, :3] * spacing[:3]).T, origin[:3])
    return ScanGeometry.placed(LPS @ affine, spacing[:3])


@contextmanager
def _plain_name() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "image.mha")
