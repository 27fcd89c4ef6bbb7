"""nnU-Net's way to name a case's files: `CASE_0000.nii.gz`, with a number for each modality."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from stridewise.errors import InputError
from stridewise.nnunet.recipe import Recipe


def find(recipe: Recipe, folder: str | os.PathLike[str]) -> dict[str, list[Path]]:
    """By each case's name, its files in order."""
    if not Path(folder).is_dir():
        raise InputError(f"There is no folder {folder}.")
    found: dict[str, list[Path]] = {}
    for path in sorted(Path(folder).iterdir()):
        if (name := name_of(recipe, path)) and not name.startswith("."):
            found.setdefault(name, []).append(path)
    return dict(sorted(found.items()))


def name_of(recipe: Recipe, path: Path) -> str | None:
    """Of the case, if the file is named as one of its modalities."""
    match = re.fullmatch(rf"(.+)_\d{{4}}{re.escape(recipe.dataset['file_ending'])}", path.name)
    return match[1] if match else None


def require_modalities(recipe: Recipe, files: Sequence[Path]) -> None:
    """A lone first file passes. It may hold them all, as a colour image does."""
    name, ending = name_of(recipe, files[0]), recipe.dataset["file_ending"]
    wanted = [files[0].with_name(f"{name}_{n:04}{ending}") for n in range(len(recipe.modalities))]
    if name is None or list(files) == wanted[:1]:
        return
    for path, modality in zip(wanted, recipe.modalities, strict=True):
        if path not in files:
            raise InputError(f"The modality {modality} is missing: there is no {path}.")
    if extra := [path for path in files if path not in wanted]:
        raise InputError(f"{extra[0]} is one too many: the model takes {recipe.modalities}.")
