"""The options that `segment` and `convert` share: those that describe a model and its recipe."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option


def panel(title: str) -> Callable[..., Any]:
    """Makes the options that --help lists under one title."""
    return lambda help, *names, **more: Option(*names, help=help, rich_help_panel=title, **more)


_grid, _intensity, _windows, _results, _weights = map(
    panel, ("The net's grid", "Intensities", "Windows", "Results", "Folds and weights")
)
_Pair = tuple[float, float] | None

Orient = Annotated[str | None, _grid("Turn each scan so that its axes run these ways, as in RAS.")]
Axes = Annotated[str | None, _grid("Then take its axes in this order, as in 2,1,0.")]
Crop = Annotated[bool | None, _grid("Cut off the zeros around each scan.", show_default=False)]
Spacing = Annotated[str | None, _grid("Resample to voxels of these mm, as in 3x3x3, or none.")]
ScanSpacing = Annotated[str | None, _grid("The scans' own mm, in place of their files'.")]
Channels = Annotated[
    int | None, _grid("How many the net takes, if its file leaves it open.", min=1)
]

Nan = Annotated[str | None, _intensity("The number to put in place of NaN and infinity, or none.")]
Clip = Annotated[_Pair, _intensity("Limit them to a lowest and a highest, as in -300 400.")]
NoClip = Annotated[bool, _intensity("Skip the recipe's clipping.", "--no-clip")]
Normalize = Annotated[
    str | None, _intensity("By each scan: zscore, nonzero, masked, minmax, percentile or none.")
]
Percentiles = Annotated[_Pair, _intensity("The two that go to 0 and 1. By default, 1 and 99.")]
Saturate = Annotated[bool | None, _intensity("Clip what lies beyond those.", show_default=False)]
Mean = Annotated[str | None, _intensity("Subtract this: one, or one per channel.")]
Std = Annotated[str | None, _intensity("Then divide by this.")]

Patch = Annotated[str | None, _windows("As in 64x64x64. By default, the model's own.")]
Overlap = Annotated[str | None, _windows("A fraction of the patch, or one per axis. Usually 0.5.")]
Mirror = Annotated[str | None, _windows("Average over flips of these axes: 0,1,2.")]
NoMirror = Annotated[bool, _windows("Skip the recipe's flips, for speed.", "--no-mirror")]

Output = Annotated[str | None, _results("labels, probabilities or logits.", "--output")]
Regions = Annotated[str | None, _results("The label that each sigmoid output paints.")]
Threshold = Annotated[str | None, _results("The probability that a label must pass, or none.")]
Labels = Annotated[str | None, _results("Names: background,spleen or 1=spleen,5=liver.")]

Ensemble = Annotated[list[Path] | None, _weights("Another model to average with.")]
Folds = Annotated[str | None, _weights("Which to average, as in 0,1. By default, every one.")]
Checkpoint = Annotated[str | None, _weights("In place of checkpoint_final.pth or model.pt.")]
Trust = Annotated[bool, _weights("Load a folder that could run code.", "--trust")]
