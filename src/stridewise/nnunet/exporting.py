"""From logits on the model's grid to labels and probabilities on the scan's, and their files."""

from __future__ import annotations

import pickle
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nnunetv2.inference import export_prediction
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from stridewise.dtypes import Array
from stridewise.nnunet.preprocessing import box_of
from stridewise.nnunet.recipe import Properties, Recipe, note_lacking
from stridewise.nnunet.resampling import read_out_pieces
from stridewise.nnunet.sliding import Logits
from stridewise.programs import require_memory
from stridewise.volumes import boxes
from stridewise.volumes.launching import Launcher
from stridewise.volumes.readout import Readout

_LABELS_IN_A_BYTE = 255


class Prediction(NamedTuple):
    labels: Array
    probabilities: Array | None = None


def predict(
    recipe: Recipe, logits: Logits, properties: Properties, *, probabilities: bool = False
) -> Prediction:
    """Undoes the preprocessing that `properties` records."""
    rule = recipe.rule("probabilities", *recipe.spacings(properties)[::-1])
    if type(recipe.labels) is not LabelManager:
        note_lacking(f"the label manager {type(recipe.labels).__name__}")
        rule = None
    if rule is None:
        result = export_prediction.convert_predicted_logits_to_segmentation_with_correct_shape(
            logits.whole(), recipe.plans, recipe.configuration, recipe.labels, properties,
            return_probabilities=probabilities,
        )  # fmt: skip
        return Prediction(*result) if probabilities else Prediction(result)

    regions = recipe.labels.regions_class_order if recipe.labels.has_regions else None
    outputs = ["labels", "probabilities"] if probabilities else ["labels"]
    readouts = [Readout.of(output, logits.network.classes, regions) for output in outputs]
    wholes = [_background(recipe, each, properties["shape_before_cropping"]) for each in readouts]
    box = box_of(properties["bbox_used_for_cropping"])
    with closing(logits.pieces()) as pieces:
        read_out_pieces(
            pieces,
            rule.tables(logits.windows.shape, boxes.shape_of(box)),
            [(each, whole[boxes.index(box)]) for each, whole in zip(readouts, wholes, strict=True)],
            Launcher(logits.network.threads, logits.cancel),
        )
    labels, *rest = (
        each.transpose(0, *np.add(recipe.plans.transpose_backward, 1)) for each in wholes
    )
    return Prediction(labels[0], *rest)


def write(recipe: Recipe, prediction: Prediction, properties: Properties, stem: str) -> None:
    """The files that nnU-Net writes, under its names: `stem` with an ending."""
    if prediction.probabilities is not None:
        np.savez_compressed(f"{stem}.npz", probabilities=prediction.probabilities)
        Path(f"{stem}.pkl").write_bytes(pickle.dumps(properties))
    writer = recipe.plans.image_reader_writer_class()
    writer.write_seg(prediction.labels, stem + recipe.dataset["file_ending"], properties)


def _background(recipe: Recipe, readout: Readout, shape: tuple[int, ...]) -> Array:
    """A result as it is outside the cropped box. Labels have an axis of one channel."""
    if readout.gives_labels:
        few = len(recipe.labels.foreground_labels) < _LABELS_IN_A_BYTE
        return np.zeros((1, *shape), np.promote_types(readout.dtype, "u1" if few else "u2"))
    require_memory(4 * readout.classes * int(np.prod(shape)))
    result = np.zeros((readout.classes, *shape), np.float32)
    result[0] = readout.kind == "softmax"
    return result
