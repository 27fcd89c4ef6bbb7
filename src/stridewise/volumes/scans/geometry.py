"""Where a scan's voxels lie, in millimetres, and the turns that change the order of its axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stridewise.base.dtypes import Array
from stridewise.base.errors import InputError
from stridewise.volumes.extras import imported
from stridewise.volumes.scans.views import View

LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Takes an affine from DICOM's and ITK's space (left, posterior, superior) to RAS, and back."""

_OPPOSITES = ("LR", "PA", "IS")
_LEAST_SKEWED_VOLUME = 1e-6  # of a voxel whose edges have the length 1
_RIGHT_ANGLE_COSINE = 1e-3
_MILLIMETRES = {
    1e3: ("m", "meter", "metre"),
    10.0: ("cm", "centimeter", "centimetre"),
    1.0: ("mm", "millimeter", "millimetre"),
    1e-3: ("um", "µm", "μm", "\\u00b5m", "micron", "micrometer", "micrometre"),
    1e-6: ("nm", "nanometer", "nanometre"),
    1e-7: ("å", "angstrom"),
    1e-9: ("pm", "picometer", "picometre"),
}


class Turn(NamedTuple):
    """A change of axes: those in `flips` are reversed, and then all are put in `order`."""

    order: tuple[int, ...]
    flips: frozenset[int] = frozenset()

    def then(self, other: Turn) -> Turn:
        flips = self.flips ^ {self.order[axis] for axis in other.flips}
        return Turn(tuple(self.order[axis] for axis in other.order), flips)

    def of(self, view: View) -> View:
        """The view with its last axes turned."""
        steps = (-1 if axis in self.flips else 1 for axis in range(len(self.order)))
        return view.part((..., *(slice(None, None, step) for step in steps))).transposed(self.order)


@dataclass(frozen=True, eq=False)
class ScanGeometry:
    """What a file says of its grid: an affine, or only a spacing, or nothing."""

    spacing: tuple[float, ...] | None = None
    affine: Array | None = None
    """From a voxel's index to its centre in RAS: towards the patient's right, front and head."""
    why_no_affine: str = "Its format does not say which way its axes run."

    @classmethod
    def spaced(
        cls, sizes: Iterable[float | None], why_no_affine: str = why_no_affine
    ) -> ScanGeometry:
        """A geometry with this spacing, or with none unless all the sizes make sense."""
        given = tuple(float(size or 0) for size in sizes)
        is_known = all(0 < size < math.inf for size in given)
        return cls(given if is_known else None, None, why_no_affine)

    @classmethod
    def placed(cls, affine: Array, stated: Sequence[float] | None = None) -> ScanGeometry:
        """A geometry with this affine. A `stated` spacing that agrees keeps its own rounding."""
        edges = affine[:3, :3]
        if np.isfinite(affine).all():
            sizes = np.linalg.norm(edges, axis=0)
            if abs(np.linalg.det(edges)) > _LEAST_SKEWED_VOLUME * sizes.prod():
                is_stated = stated is not None and np.allclose(stated, sizes, 1e-5, 0)
                return cls(tuple(np.asarray(stated if is_stated else sizes).tolist()), affine)
        why = "Its affine is singular, and does not say which way its axes run."
        return cls.spaced((None,) if stated is None else stated, why)

    @property
    def voxel_volume(self) -> float | None:
        """In cubic millimetres. Under gantry tilt it is less than the product of the spacing."""
        if self.affine is not None:
            return abs(float(np.linalg.det(self.affine[:3, :3])))
        return math.prod(self.spacing) if self.spacing and len(self.spacing) == 3 else None

    @property
    def is_sheared(self) -> bool:
        """Whether the axes are not at right angles, as under gantry tilt."""
        if self.affine is None:
            return False
        directions = self.affine[:3, :3] / self.spacing
        return not np.allclose(directions.T @ directions, np.eye(3), 0, _RIGHT_ANGLE_COSINE)

    def turn_towards(self, directions: str) -> Turn:
        """The turn after which the axes run most nearly towards `directions`, such as RAS."""
        if self.affine is None:
            raise InputError(self.why_no_affine)
        orientations = imported("nibabel.orientations")
        present = orientations.io_orientation(self.affine)
        places, signs = orientations.ornt_transform(
            present, orientations.axcodes2ornt(directions)
        ).T
        flips = frozenset(np.flatnonzero(signs < 0).tolist())
        return Turn(tuple(np.argsort(places).tolist()), flips)

    def turned(self, turn: Turn, shape: Sequence[int]) -> ScanGeometry:
        """The geometry of a grid of this shape, after a turn."""
        spacing = self.spacing and tuple(self.spacing[axis] for axis in turn.order)
        if self.affine is None:
            return replace(self, spacing=spacing)
        affine = self.affine.copy()
        for axis in turn.flips:
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return ScanGeometry(spacing, affine[:, [*turn.order, 3]])


def affine_of(edges: Iterable[Array], origin: Array) -> Array:
    """The affine whose columns are a voxel's three `edges`, and the first voxel's centre."""
    return np.vstack([np.column_stack([*edges, origin]), [0.0, 0.0, 0.0, 1.0]])


def in_millimetres(size: float | str | None, unit: str | None) -> float | None:
    """A length in millimetres, or None if it or its unit is unknown."""
    name = (unit or "").strip().lower().removesuffix("s")
    factor = next((factor for factor, names in _MILLIMETRES.items() if name in names), None)
    return None if size is None or factor is None else float(size) * factor


def check_directions(directions: str) -> None:
    if len(directions) != 3 or not all(set(pair) & set(directions) for pair in _OPPOSITES):
        raise InputError(
            f"--orient is {directions!r}. Pass one letter from each of LR, PA and IS, as in RAS."
        )
