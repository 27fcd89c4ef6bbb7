"""NIfTI files, and the turning of their axes."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import Any

import numpy as np

from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.volumes.extras import imported

_GZIP_MARK = b"\x1f\x8b"
_OPPOSITES = ("LR", "PA", "IS")
_LARGEST_NIFTI1_SIZE = 32767


def read(path: Path) -> tuple[Any, Array]:
    """The image and its unscaled voxels, which are mapped unless the file is compressed.

    The content tells the version and the compression, since a name may say otherwise.
    """
    nibabel = imported("nibabel")
    with path.open("rb") as raw:
        is_compressed = raw.read(len(_GZIP_MARK)) == _GZIP_MARK
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
        for kind in (nibabel.Nifti1Image, nibabel.Nifti2Image):
            if kind.header_class.may_contain_header(start):
                files = kind.make_file_map({"image": file})
                image = kind.from_file_map(files, mmap=False if is_compressed else "r")
                stored = image.dataobj.get_unscaled()
                file.read(1)  # gzip tests its checksum only at the end
                return image, np.asarray(stored)
    raise InputError("It is not a NIfTI file.")


def write(path: Path, labels: Array, like: Any = None) -> None:
    """With the geometry of the image `like`, and nothing of what that says about intensities."""
    nibabel = imported("nibabel")
    if like is None:
        is_small = max(labels.shape) <= _LARGEST_NIFTI1_SIZE
        image = (nibabel.Nifti1Image if is_small else nibabel.Nifti2Image)(labels, np.eye(4))
    else:
        header = like.header.copy()
        header.extensions.clear()
        header["cal_min"] = header["cal_max"] = 0
        image = type(like)(labels, None, header, dtype=labels.dtype)  # no affine: both forms stay
    image.header.set_intent("label")
    is_compressed = path.suffix.lower() == ".gz"
    with gzip.open(path, "wb", compresslevel=1) if is_compressed else path.open("wb") as file:
        image.to_stream(file)


def check_directions(directions: str) -> None:
    if len(directions) != 3 or not all(set(pair) & set(directions) for pair in _OPPOSITES):
        raise InputError(
            f"--orient is {directions!r}. Pass one letter from each of LR, PA and IS, as in RAS."
        )


def turned(array: Array, image: Any, directions: str) -> Array:
    """A view of an array on the image's grid, whose first three axes run towards `directions`."""
    orientations = imported("nibabel.orientations")
    present = orientations.io_orientation(image.affine)
    if np.isnan(present).any():
        raise InputError("Its affine is singular, and does not say which way its axes run.")
    turn = orientations.ornt_transform(present, orientations.axcodes2ornt(directions))
    return np.asarray(orientations.apply_orientation(array, turn))


def spacing(image: Any, directions: str) -> tuple[float, ...]:
    """The size of a voxel along each axis of a `turned` array."""
    sizes = np.linalg.norm(image.affine[:3, :3], axis=0)
    probe = turned(np.empty((1, 2, 3)), image, directions)  # its sizes tell the axes apart
    return tuple(float(sizes[size - 1]) for size in probe.shape)
