"""Results that appear under their names whole, or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from stridewise.errors import InputError
from stridewise.volumes.scans import is_zarr_array


class Draft:
    """A hidden folder beside the result. Write that at `path`, and any companions next to it."""

    def __init__(self, result: Path) -> None:
        if result.is_dir() and not is_zarr_array(result):
            raise InputError(f"The folder {result} is in the way of the result. Move it.")
        self._result = result
        self._folder = Path(tempfile.mkdtemp(".partial", ".", result.parent))
        self.path = self._folder / result.name

    def publish(self) -> None:
        """The result goes last, so that whoever finds it finds its companions too."""
        for file in filter(Path.is_file, self._folder.rglob("*")):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        for entry in sorted(self._folder.iterdir(), key=lambda entry: entry == self.path):
            if entry == self.path and self._result.is_dir():  # no rename replaces a full folder
                self._result.rename(self._folder / ".replaced")
            entry.replace(self._result.with_name(entry.name))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
