"""A scan: an array of voxels with its geometry, whatever file it came from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stridewise.base.dtypes import Array
from stridewise.base.errors import Error, InputError, ResourceError
from stridewise.volumes.io.sources import FileMonitor
from stridewise.volumes.scans.geometry import ScanGeometry, Turn
from stridewise.volumes.scans.views import View


class Wanted(NamedTuple):
    """What the model and the user ask for. It settles what a file leaves open."""

    channels: int
    rank: int
    series: str | None = None
    """Which of the images in a DICOM folder or a TIFF file."""
    take: Sequence[int] | None = None
    """Which of the file's channels."""


@dataclass(frozen=True, eq=False)
class Scan:
    """A file's voxels and geometry. The fields are as stored, and the properties after `turn`."""

    voxels: View
    """Real values, as (frames, channels, *space)."""
    geometry: ScanGeometry = field(default_factory=ScanGeometry)
    axes: str = ""
    """The axes of space: "xyz" in radiology, "zyx" or "yx" in microscopy, or "" if unnamed."""
    header: Any = None
    """What a writer of the same format carries over to the result."""
    is_on_disk: bool = False
    monitors: tuple[FileMonitor, ...] = ()
    turn: Turn | None = None

    @property
    def volumes(self) -> list[View]:
        """One volume of (channels, *space) for each frame."""
        voxels = self.turned_alike(self.voxels)
        return [voxels.part(frame) for frame in range(voxels.shape[0])]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.turned_alike(self.voxels).shape[2:]

    @property
    def spacing(self) -> tuple[float, ...] | None:
        return self._turned_geometry.spacing

    @property
    def affine(self) -> Array | None:
        return self._turned_geometry.affine

    @property
    def voxel_volume(self) -> float | None:
        return self.geometry.voxel_volume

    def oriented(self, directions: str) -> Scan:
        """The scan with its axes running towards `directions`, such as RAS."""
        return replace(self, turn=self.geometry.turn_towards(directions))

    def transposed(self, order: Sequence[int]) -> Scan:
        turn = Turn(tuple(order))
        return replace(self, turn=self.turn.then(turn) if self.turn else turn)

    def slices_first(self) -> Scan:
        """The scan as a 2-D net takes it. A scanner's slices lie along the third axis."""
        return self.transposed((2, 0, 1)) if self.axes == "xyz" else self

    def turned_alike(self, view: View) -> View:
        """A view on the stored grid, turned as this scan is."""
        return self.turn.of(view) if self.turn else view

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises after the block if the voxels are still read from files, and those changed."""
        with ExitStack() as checks:
            for monitor in self.monitors if self.is_on_disk else ():
                checks.enter_context(monitor.unchanged())
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A block that reads the voxels, and so may come upon damage."""
        with self.unchanged(), reporting_damage():
            yield

    @property
    def _turned_geometry(self) -> ScanGeometry:
        return (
            self.geometry.turned(self.turn, self.voxels.shape[2:]) if self.turn else self.geometry
        )


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Turns into one error the many that libraries have for a file which they cannot read."""
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise ResourceError("There is not enough memory to read it.") from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"It cannot be read: {error.strerror}.") from error
        raise InputError(f"It is damaged, cut short or of another format: {error}") from error
