"""The command that labels a scan, or a folder of them."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from stridewise.cli import models
from stridewise.cli import recipe_options as shared
from stridewise.cli.progress import CompileProgress
from stridewise.cli.segment_batch import run_batch
from stridewise.cli.streams import plain_warnings
from stridewise.recipes.segmenting import planned
from stridewise.runtime import pages

_scans, _results, _running = map(shared.panel, ("Scans", "Results", "Running"))


def segment(
    model: Annotated[Path, Argument(help="A file, an nnU-Net results folder or a MONAI bundle.")],
    input: Annotated[Path, Argument(help="A scan, a folder of DICOM files, or a folder of scans.")],
    destination: Annotated[
        Path, Argument(help="The result's file, or a folder.", metavar="OUTPUT")
    ],
    series: Annotated[
        str | None, _scans("A DICOM series' number, UID or description, or all. Or a TIFF's image.")
    ] = None,
    take_channels: Annotated[str | None, _scans("The image's channels to use, from 0.")] = None,
    previous_stage: Annotated[
        Path | None, _scans("The first model's labels, for a cascade.")
    ] = None,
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
    format: Annotated[str | None, _results("The ending in a folder, as in .seg.nrrd.")] = None,
    measurements: Annotated[Path | None, _results("A CSV file for each label's volume.")] = None,
    preview: Annotated[bool, _results("Also write a PNG of three slices.", "--preview")] = False,
    probabilities: Annotated[
        bool, _results("Also write an nnU-Net folder's .npz and .pkl.", "--probabilities")
    ] = False,
    skip_settled: Annotated[
        bool, _running("Skip folds and flips where no label is in doubt.", "--skip-settled")
    ] = False,
    resume: Annotated[bool, _running("Skip the scans that have a result.", "--resume")] = False,
    scheduler: Annotated[str | None, _running("The address of a Dask scheduler.")] = None,
    threads: models.Threads = None,
    precision: models.Precision = "float32",
    winograd: models.Winograd = True,
) -> None:
    """Label a scan, or a folder of scans. Options override the model's recipe."""
    options = dict(locals())
    del options["model"], options["input"], options["destination"]
    pages.use_one_heap()
    with plain_warnings():
        with CompileProgress() as progress:
            run, settings = planned(model, input, destination, options, progress)
        run_batch(run, settings)
