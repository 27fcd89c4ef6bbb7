"""The command that writes a model, with its recipe, as one file."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from stridewise.cli import recipe_options as shared
from stridewise.cli.models import recipe_lines
from stridewise.cli.progress import CompileProgress
from stridewise.cli.streams import plain_warnings
from stridewise.engine.report import printable
from stridewise.recipes import converting
from stridewise.recipes.overriding import Overrides
from stridewise.recipes.sources import Choice
from stridewise.volumes.warning import warn


def convert(
    source: Annotated[Path, Argument(help="A file, an nnU-Net results folder or a MONAI bundle.")],
    out: Annotated[Path, Argument(help="The new file, which ends in .safetensors.")],
    orient: shared.Orient = None,
    axes: shared.Axes = None,
    crop: shared.Crop = None,
    spacing: shared.Spacing = None,
    scan_spacing: shared.ScanSpacing = None,
    channels: shared.Channels = None,
    nan: shared.Nan = None,
    clip: shared.Clip = None,
    no_clip: shared.NoClip = False,
    normalize: shared.Normalize = None,
    percentiles: shared.Percentiles = None,
    saturate: shared.Saturate = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    patch: shared.Patch = None,
    overlap: shared.Overlap = None,
    mirror: shared.Mirror = None,
    no_mirror: shared.NoMirror = False,
    ensemble: shared.Ensemble = None,
    folds: shared.Folds = None,
    checkpoint: shared.Checkpoint = None,
    trust: shared.Trust = False,
    output: shared.Output = None,
    regions: shared.Regions = None,
    threshold: shared.Threshold = None,
    labels: shared.Labels = None,
) -> None:
    """Save a model with its recipe and folds, so that it needs no PyTorch and no options."""
    overrides, choice = Overrides(locals()), Choice(ensemble, folds, checkpoint, trust)
    with plain_warnings():
        with CompileProgress() as progress:
            recipe = converting.convert(source, out, choice, overrides, progress)
        print(printable(f"{source} -> {out}"), *recipe_lines(recipe), sep="\n", flush=True)
        for step in recipe.omitted:
            warn(f"The recipe lacks a step of the source, so results may differ: {step}.")
        if not recipe.orient and recipe.spacing and len(recipe.patch or ()) == 3:
            warn(
                "The recipe has no orientation, so each scan is taken as it is stored. If the "
                "training scans all ran one way, convert again with it, as in --orient RAS. "
                "Every format and orientation then gives the same labels."
            )
