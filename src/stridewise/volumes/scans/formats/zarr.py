"""Zarr arrays and OME-Zarr images, versions 0.1 to 0.5. Scans and results both stay on disk."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stridewise.base.errors import InputError
from stridewise.volumes.extras import imported
from stridewise.volumes.io.colours import label_colour
from stridewise.volumes.io.folders import OME_ZARR_MARK
from stridewise.volumes.scans import limits
from stridewise.volumes.scans.formats import arrays
from stridewise.volumes.scans.geometry import ScanGeometry, in_millimetres
from stridewise.volumes.scans.results import Content, Layout, Result
from stridewise.volumes.scans.scan import Scan, Wanted
from stridewise.volumes.scans.views import View

Json = dict[str, Any]

_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
_TRANSFORMATIONS = "coordinateTransformations"
_ALWAYS_BELIEVED_BYTES = 64 << 30
_SPARSEST_RATIO = 100_000


class Header(NamedTuple):
    """An image's axes and their scales, which a result takes over."""

    letters: str
    axes: list[Json]
    transformations: list[Json]
    shared_transformations: list[Json]
    """Those that apply to every level of the pyramid."""
    zarr_format: int = 2


def read(path: Path, wanted: Wanted) -> Scan:
    """Opens an array, or an image at its finest level."""
    node = imported("zarr").open(path, mode="r")
    if hasattr(node, "shape"):
        return Scan(arrays.unnamed(_believable(node, path), wanted), is_on_disk=True)
    attributes = node.attrs.get("ome", node.attrs)
    if "bioformats2raw.layout" in attributes and "1" not in node:
        return read(path / "0", wanted)
    if "multiscales" not in attributes:
        raise InputError(f"It is a zarr group. Name one of its members: {', '.join(sorted(node))}.")
    pyramid = attributes["multiscales"][0]
    finest = pyramid["datasets"][0]
    stored = _believable(node[finest["path"]], path)
    axes = [
        {"name": axis} if isinstance(axis, str) else axis for axis in pyramid.get("axes", "tczyx")
    ]
    letters = _letters(axes, stored.shape)
    own, shared = (each.get(_TRANSFORMATIONS, []) for each in (finest, pyramid))
    header = Header(letters, axes, own, shared, node.metadata.zarr_format)
    space = "zyx" if "z" in letters and stored.shape[letters.index("z")] > 1 else "yx"
    scales = [each["scale"] for each in own + shared if each["type"] == "scale"]
    sizes = np.prod([np.ones(len(axes)), *scales], axis=0)
    spacing = (in_millimetres(sizes[at], axes[at].get("unit")) for at in map(letters.index, space))
    voxels = View.of(stored, letters, "tc" + space)
    return Scan(voxels, ScanGeometry.spaced(spacing), space, header, is_on_disk=True)


def create(path: Path, scan: Scan, content: Content) -> Result:
    """Begins an image if the scan is one, and otherwise a bare array."""
    if isinstance(scan.header, Header):
        return create_image(path, scan, content)

    def allocate(shape: tuple[int, ...]) -> Any:
        chunks = _chunks(("" if content.is_labels else "c").ljust(len(shape), "x"), shape)
        return imported("zarr").create_array(path, shape=shape, dtype=content.dtype, chunks=chunks)

    return arrays.create(path, scan, content, allocate)


def create_image(path: Path, scan: Scan, content: Content) -> Result:
    """Begins an OME-Zarr image of one level."""
    layout, header = _described(scan, content)
    group = imported("zarr").create_group(path, zarr_format=header.zarr_format)
    names = {"dimension_names": [axis["name"] for axis in header.axes]}
    stored = group.create_array(
        "0", shape=layout.shape, dtype=content.dtype, chunks=_chunks(layout.letters, layout.shape),
        fill_value=0, chunk_key_encoding=_key_encoding(header),
        **(names if header.zarr_format == 3 else {}),
    )  # fmt: skip
    group.update_attributes(_attributes(header, content))
    return Result(layout.view(stored), content, lambda: None)


def _believable(array: Any, folder: Path) -> Any:
    """The array, unless it claims far more than its folder could hold.

    Absent chunks count as zeros, so nothing else would stop a run of years over an empty store.
    """
    limits.require_room(array.chunks, array.dtype)
    if (claimed := limits.checked_bytes(array.shape, array.dtype)) > _ALWAYS_BELIEVED_BYTES:
        stored = 0
        for parent, _, names in os.walk(folder):
            stored += sum(Path(parent, name).stat().st_size for name in names)
            if stored * _SPARSEST_RATIO >= claimed:
                break
        limits.require_stored(array.shape, array.dtype, stored, _SPARSEST_RATIO)
    return array


def _letters(axes: list[Json], shape: tuple[int, ...]) -> str:
    """Our letter for each axis. Those of space go by their names, or else by their order."""
    names = [axis["name"].lower() for axis in axes]
    types = [axis.get("type") or _TYPES.get(name) for axis, name in zip(axes, names, strict=True)]
    space = [name for name, kind in zip(names, types, strict=True) if kind == "space"]
    usual = list("zyx"[-len(space) :])
    order = iter(space if sorted(space) == sorted(usual) else usual)
    letters = "".join(next(order, "c") if t == "space" else "tc"[t != "time"] for t in types)
    if len(space) not in (2, 3) or not len(set(letters)) == len(letters) == len(shape):
        raise InputError(f"Its axes are {', '.join(names)}, and its shape is {shape}. Pass TCZYX.")
    return letters


def _described(scan: Scan, content: Content) -> tuple[Layout, Header]:
    """A result's axes: those of the scan's image with any channels added, or else new ones."""
    if not isinstance(header := scan.header, Header):
        layout = Layout.of(scan, content, "tczyx", optional="tcz")
        spacing = layout.spacing or {}
        axes = [
            {"name": each, "type": _TYPES[each]}
            | ({"unit": "millimeter"} if each in spacing else {})
            for each in layout.letters
        ]
        scale = {"type": "scale", "scale": [spacing.get(each, 1.0) for each in layout.letters]}
        return layout, Header(layout.letters, axes, [scale], [])
    letters = header.letters
    if "c" not in letters and (content.channels or 1) > 1:
        letters = letters.replace("t", "tc") if "t" in letters else "c" + letters

    def widened(transformation: Json) -> Json:
        kind = transformation["type"]
        numbers = dict(zip(header.letters, transformation[kind], strict=True))
        return {"type": kind, kind: [numbers.get(each, float(kind == "scale")) for each in letters]}

    known = dict(zip(header.letters, header.axes, strict=True))
    axes = [{"name": each, "type": _TYPES[each]} | known.get(each, {}) for each in letters]
    own = [*map(widened, header.transformations)] or [{"type": "scale", "scale": [1] * len(axes)}]
    shared = [*map(widened, header.shared_transformations)]
    return Layout.of(scan, content, letters), Header(letters, axes, own, shared, header.zarr_format)


def _attributes(header: Header, content: Content) -> Json:
    dataset = {"path": "0", _TRANSFORMATIONS: header.transformations}
    pyramid: Json = {"axes": header.axes, "datasets": [dataset], "metadata": OME_ZARR_MARK}
    if header.shared_transformations:
        pyramid[_TRANSFORMATIONS] = header.shared_transformations
    version = {"version": "0.4"} if header.zarr_format == 2 else {}
    attributes: Json = {"multiscales": [pyramid | version]}
    if content.is_labels and (named := sorted(set(content.names) - {0})):
        attributes["image-label"] = version | {
            "colors": [{"label-value": each, "rgba": [*label_colour(each), 255]} for each in named],
            "properties": [{"label-value": each, "name": content.name_of(each)} for each in named],
        }
    return attributes if version else {"ome": {"version": "0.5", **attributes}}


def _key_encoding(header: Header) -> Json:
    return {"name": "v2" if header.zarr_format == 2 else "default", "separator": "/"}


def _chunks(letters: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """About a quarter of a million voxels of one frame and one channel."""
    side = 64 if sum(letter in "xyz" for letter in letters) > 2 else 512
    return tuple(
        min(size, side) if each in "xyz" else 1 for each, size in zip(letters, shape, strict=True)
    )
