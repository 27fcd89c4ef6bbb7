"""NRRD through pynrrd, and 3D Slicer's segmentations in it."""

import bz2
import gzip
import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stridewise.base.dtypes import Array
from stridewise.base.errors import InputError
from stridewise.volumes.extras import imported
from stridewise.volumes.io.colours import label_colour
from stridewise.volumes.scans import limits
from stridewise.volumes.scans.formats import payload
from stridewise.volumes.scans.formats.stacks import header_lines, one_stack, stacked
from stridewise.volumes.scans.geometry import LPS, ScanGeometry, affine_of, in_millimetres
from stridewise.volumes.scans.results import Content, Layout, Result, written_at_once
from stridewise.volumes.scans.scan import Scan, Wanted

Fields = dict[str, Any]

_SIGNS_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras", "rast"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las", "last"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps", "lpst"), (-1, -1, 1)),
}
_DECOMPRESSORS: dict[str, Any] = {"gzip": gzip.open, "gz": gzip.open, "raw": None}
_DECOMPRESSORS |= {"bzip2": bz2.open, "bz2": bz2.open}
_TEXT_ENCODINGS = ("ascii", "text", "txt")
_SPACE_KINDS = ("domain", "space", "???", "none")
_SPACE_FIELDS = ("space", "space dimension", "space directions", "space origin", "space units")
_NO_ORIENTATION = "It has no orientation: its space is not RAS, LAS or LPS."


class Header(NamedTuple):
    """The place of a scan that has no affine, which a result takes over as it is."""

    dimension: int
    fields: Fields


def parts(path: Path) -> tuple[Path, ...]:
    name = _fields(path)[0].get("data file")
    return (path.parent / name,) if name else ()


def read(path: Path, wanted: Wanted) -> Scan:
    fields, header_bytes = _fields(path)
    space = _axes_of_space(fields)
    others = [axis for axis in range(fields["dimension"]) if axis not in space]
    if len(space) < 2 or len(others) > 1:
        raise InputError(f"It has sizes {fields['sizes']}. Pass an image, or one stack of them.")
    stored, fetch = _payload(path, fields, header_bytes)
    stored = np.expand_dims(stored.transpose(*space, *others), tuple(range(len(space), 3)))
    geometry, header = _geometry(fields, space), None
    if geometry.affine is None and not others:
        kept = (*_SPACE_FIELDS, "spacings", "units")
        header = Header(len(space), {name: fields[name] for name in kept if name in fields})
    voxels = stacked(stored, wanted, fetch=fetch)
    return Scan(voxels, geometry, "xyz", header, is_on_disk=fields["encoding"] == "raw")


def create(path: Path, scan: Scan, content: Content) -> Result:
    layout = one_stack(scan, content, "NRRD")
    imported("nrrd")
    limits.require_room(layout.shape, content.dtype)  # pynrrd copies it whole

    def write(values: Array) -> None:
        with path.open("wb") as file:
            _write(file, values, scan, layout)

    return written_at_once(path, layout, content, write)


def create_segmentation(path: Path, scan: Scan, content: Content) -> Result:
    """Begins a .seg.nrrd: a label map with the name and the colour of each segment."""
    layout = Layout.of(scan, content, "xyz")
    layout.require_only("a .seg.nrrd")
    imported("nrrd")

    def write(labels: Array) -> None:
        _write(plain := io.BytesIO(), labels, scan, layout)
        header, _, voxels = plain.getvalue().partition(b"\n\n")
        # Slicer reads the names as UTF-8, where pynrrd would write only ASCII.
        lines = (f"\n{key}:={value}" for key, value in _segment_fields(labels, content).items())
        path.write_bytes(header + "".join(lines).encode() + b"\n\n" + voxels)

    return written_at_once(path, layout, content, write)


def _fields(path: Path) -> tuple[Fields, int]:
    """The header's fields, and its length in bytes."""
    lines = header_lines(path, is_last=lambda line: not line.strip())
    if not (lines and lines[0].startswith(b"NRRD")):
        raise InputError("It is not a NRRD file.")
    fields = imported("nrrd").read_header([line.decode(errors="replace") for line in lines])
    for name in ("data file", "line skip", "byte skip"):
        if (joined := name.replace(" ", "")) in fields:
            fields[name] = fields.pop(joined)
    if lacking := {"dimension", "sizes", "type", "encoding"} - set(fields):
        raise InputError(f"It is damaged: its header lacks {' and '.join(sorted(lacking))}.")
    return {**fields, "encoding": fields["encoding"].lower()}, sum(map(len, lines))


def _axes_of_space(fields: Fields) -> list[int]:
    if "space directions" in fields:
        return [axis for axis, edge in enumerate(_edges(fields)) if edge is not None][:3]
    kinds = fields.get("kinds", ["domain"] * fields["dimension"])
    return [axis for axis, kind in enumerate(kinds) if kind.lower() in _SPACE_KINDS][:3]


def _edges(fields: Fields) -> list[Array | None]:
    """The step in space along each axis. pynrrd gives NaNs or None for an axis that has none."""
    edges = fields["space directions"]
    return [None if edge is None or np.isnan(edge).all() else np.array(edge) for edge in edges]


def _payload(path: Path, fields: Fields, header_bytes: int) -> payload.Payload:
    nrrd, shape, encoding = imported("nrrd"), fields["sizes"].tolist(), fields["encoding"]
    start, skip = header_bytes, fields.get("byte skip", 0)
    if name := fields.get("data file"):
        path, start = path.parent / name, 0
        if not path.is_file():
            raise InputError(f"Its voxels are missing: there is no file {path}.")
    with path.open("rb") as file:
        file.seek(start)
        if encoding in _TEXT_ENCODINGS:
            limits.require_stored(shape, np.uint8, path.stat().st_size)
            return payload.Payload(nrrd.read_data({**fields, "data file": None}, file))
        if fields.get("line skip", 0) > 0:
            start += sum(
                len(line) for _, line in zip(range(fields["line skip"]), file, strict=False)
            )
    if encoding not in _DECOMPRESSORS:
        raise InputError(f"Its encoding is {encoding}. Save it as raw, gzip, bzip2 or text.")
    if skip == payload.AT_THE_END:
        start, skip = (payload.AT_THE_END if encoding == "raw" else start), 0
    decompress = _DECOMPRESSORS[encoding]
    ratio = math.inf if decompress is bz2.open else limits.DEFLATE_RATIO
    return payload.read(
        path, shape, _dtype(fields), decompress, start=start, skip=skip, ratio=ratio, is_last=True
    )


def _dtype(fields: Fields) -> np.dtype[Any]:
    """The voxels' type, which pynrrd tells only by reading some."""
    one: Fields = {name: fields[name] for name in ("type", "endian") if name in fields}
    one |= {"dimension": 1, "sizes": np.array([1]), "encoding": "raw"}
    return np.asarray(imported("nrrd").read_data(one, io.BytesIO(bytes(8)))).dtype


def _geometry(fields: Fields, space: list[int]) -> ScanGeometry:
    padding = [1.0] * (3 - len(space))
    if "space directions" not in fields:
        sizes = fields.get("spacings", [None] * fields["dimension"])
        units = fields.get("units", [""] * fields["dimension"])
        spacing = [in_millimetres(sizes[axis], units[axis] or "mm") for axis in space]
        return ScanGeometry.spaced(spacing + padding, _NO_ORIENTATION)
    scales = [in_millimetres(1, unit or "mm") for unit in fields.get("space units", [""] * 3)[:3]]
    if None in scales:
        return ScanGeometry(why_no_affine=f"Its units, {fields['space units']}, are not lengths.")
    steps = np.array([_edges(fields)[axis] for axis in space])[:, :3]
    edges = steps * np.array(scales)[: steps.shape[1]]
    if not (signs := _SIGNS_TO_RAS.get(fields.get("space", "").lower().removesuffix("-time"))):
        return ScanGeometry.spaced([*np.linalg.norm(edges, axis=1), *padding], _NO_ORIENTATION)
    if padding:
        normal = np.cross(*edges)
        edges = np.vstack([edges, normal / np.linalg.norm(normal)])
    origin = np.nan_to_num(fields.get("space origin", np.zeros(3))[:3]) * np.array(scales)
    return ScanGeometry.placed(affine_of(edges * signs, origin * signs))


def _write(file: Any, values: Array, scan: Scan, layout: Layout) -> None:
    others = values.ndim - 3
    fields: Fields = {"kinds": ["domain"] * 3 + ["list"] * others}
    if scan.geometry.affine is not None:
        *edges, origin = (LPS @ scan.geometry.affine)[:3].T
        directions = np.vstack([edges, np.full((others, 3), np.nan)])
        fields |= {"space": "left-posterior-superior", "space directions": directions}
        fields["space origin"] = origin
    elif isinstance(scan.header, Header) and not others:
        values = values.reshape(values.shape[: scan.header.dimension])
        fields = {**scan.header.fields, "kinds": ["domain"] * values.ndim}
    elif layout.spacing:
        fields["spacings"] = [layout.spacing.get(each, 1) for each in "xyz"] + [np.nan] * others
    imported("nrrd").write(file, values, fields, compression_level=1)


def _segment_fields(labels: Array, content: Content) -> dict[str, object]:
    fields: dict[str, object] = {
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for number, label in enumerate(content.segments(labels)):
        segment = {
            "ID": f"Segment_{label}",
            "Name": content.name_of(label).replace("\\", "\\\\"),
            "NameAutoGenerated": 0,
            "Color": " ".join(f"{part / 255:.3f}" for part in label_colour(label)),
            "ColorAutoGenerated": 0,
            "LabelValue": label,
            "Layer": 0,
            "Extent": " ".join(f"0 {size - 1}" for size in labels.shape),
        }
        fields |= {f"Segment{number}_{key}": value for key, value in segment.items()}
    return fields
