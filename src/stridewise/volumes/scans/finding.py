"""Finds the scans in an input, and names their results."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from stridewise.base.errors import Error, InputError
from stridewise.volumes.io.folders import names_a_folder
from stridewise.volumes.scans import formats
from stridewise.volumes.scans.formats import DICOM, JPEG, PNG, TIFF, ending_of, format_of, writer_of
from stridewise.volumes.scans.formats.dicom import files
from stridewise.volumes.scans.source import Source

_MOST_LISTED = 20


def find_scans(input: Path, series: str | None = None) -> list[Source]:
    """The scan that `input` is, or the scans in it and the DICOM folders at any depth below it."""
    if not input.exists():
        raise InputError(f"There is no file or folder {input}.")
    if format_of(input):
        return [Source.at(input, series)]
    found = [*_series_below(input, series), *_files_in(input, series)] if input.is_dir() else []
    if any(formats.scan_format(source.path) not in (PNG, JPEG, TIFF) for source in found):
        # Pictures beside volumes are previews and thumbnails.
        found = [source for source in found if format_of(source.path) not in (PNG, JPEG)]
    if not found:
        raise InputError(
            f"{input} is not a scan, nor a folder of them. The formats are {formats.READABLE}."
        )
    return sorted(found, key=lambda source: source.name)


def pair_with_results(
    input: Path,
    output: Path,
    *,
    series: str | None = None,
    ending: str | None = None,
    floats: bool = False,
) -> list[tuple[Source, Path]]:
    """Each scan in `input`, with the path of its result.

    Args:
        series: Chooses among a DICOM folder's series, or a TIFF's images.
        ending: That of the results in an output folder. By default each follows its scan.
        floats: Whether the results are floats, which not every format holds.
    """
    sources, ending = find_scans(input, series), ending and _checked_ending(ending)
    if ending_of(output) and (not output.is_dir() or ending_of(output).endswith(".zarr")):
        if ending and not output.name.lower().endswith(ending):
            raise InputError(f"--format is {ending}, but the output is {output}. Leave it out.")
        pairs = [(_only_scan(input, sources), output)]
    elif names_a_folder(output) or not (output.exists() or _own_scans(input, sources)):
        pairs = [(source, output / _result_name(source, ending, floats)) for source in sources]
    else:
        pairs = [(_only_scan(input, sources), output)]  # whose ending is refused below
    for _, result in pairs:
        writer_of(result, floats)
    return pairs


def _files_in(folder: Path, series: str | None) -> list[Source]:
    """The scans among a folder's entries. Files that name each other count once."""
    found: list[Source] = []
    named: set[Path] = set()
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path in named:
            continue
        if (kind := format_of(path)) and kind.name != DICOM.name:
            found.append(Source.at(path, series))
            named.update(found[-1].parts)
    return found


def _series_below(top: Path, choice: str | None) -> list[Source]:
    """A scan for each DICOM folder, or for each series that the user's choice matches."""
    folders = []
    for folder in filter(files.holds_images, _plain_folders(top)):
        source = Source.at(folder)
        folders.append(replace(source, name="_".join(folder.relative_to(top).parts) or source.name))
    if choice is None or not folders:
        return folders
    found, seen = [], []
    for source in folders:
        try:
            seen += (present := files.series_in(source.parts))
        except Error:  # opening the scan reports it, while the others go on
            found.append(replace(source, series=choice))
            continue
        chosen = files.matching(present, choice)
        for each, tag in zip(chosen, files.tags(chosen), strict=True):
            name = f"{source.name}_{tag}" if len(chosen) > 1 or choice == files.ALL else source.name
            found.append(replace(source, name=name, series=each.uid))
    if not found:
        listed = files.listed(seen)
        raise InputError(f"No series in {top} matches --series {choice!r}. It holds {listed}.")
    return found


def _plain_folders(top: Path) -> Iterator[Path]:
    """The folder and those below it, but for hidden ones and zarr stores. Links are followed."""
    seen = set()
    for parent, names, entries in os.walk(top, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        if is_new and {"zarr.json", ".zarray", ".zgroup"}.isdisjoint(entries):
            names[:] = sorted(name for name in names if not name.startswith("."))
            yield Path(parent)
        else:
            names.clear()


def _own_scans(input: Path, sources: list[Source]) -> list[Source]:
    """The scans that `input` itself stands for, as opposed to holding them."""
    is_lone_series = len(sources) == 1 and formats.scan_format(sources[0].path) is DICOM
    return [source for source in sources if source.path == input or is_lone_series]


def _only_scan(input: Path, sources: list[Source]) -> Source:
    """The scan whose result is one named file."""
    if len(own := _own_scans(input, sources)) == 1:
        return own[0]
    names = ", ".join(source.name for source in (own or sources)[:_MOST_LISTED])
    raise InputError(
        f"{input} is a folder of scans. Pass a folder as the output too, or one scan: {names}."
    )


def _checked_ending(given: str) -> str:
    ending = "." + given.lower().lstrip(".")
    if ending not in formats.WRITABLE.split(", "):
        raise InputError(f"--format is {given!r}. Pass one of {formats.WRITABLE}.")
    return ending


def _result_name(source: Source, ending: str | None, floats: bool) -> str:
    """The scan's own name, with another ending if one is asked for or its own cannot be written."""
    kind = formats.scan_format(source.path) or DICOM
    own = ending_of(source.path) if format_of(source.path) else ""
    if floats and not ending and kind in (PNG, JPEG):
        ending = ".tif"
    if (ending := ending or kind.result_ending or own) == own:
        return source.name
    return source.name[: len(source.name) - len(own)] + ending
