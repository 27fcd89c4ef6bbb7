"""From a scan to the network's input: transposed, cropped, normalised and resampled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from acvl_utils.cropping_and_padding.bounding_boxes import get_bbox_from_mask
from nnunetv2.preprocessing.cropping.cropping import crop_to_nonzero
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape

from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.nnunet.recipe import Properties, Recipe, Subject, note_lacking
from stridewise.nnunet.resampling import resample_image, resample_labels
from stridewise.volumes import boxes
from stridewise.volumes.launching import Launcher
from stridewise.volumes.reading import require_finite

_BUILT_IN_NORMALIZATIONS = {
    "CTNormalization",
    "NoNormalization",
    "RGBTo01Normalization",
    "RescaleTo01Normalization",
    "ZScoreNormalization",
}


def read_case(
    recipe: Recipe, files: Sequence[Any], previous_file: Any = None
) -> tuple[Array, Array | None, Properties]:
    """The image, the previous stage's labels and the geometry, by the reader in the plans."""
    reader = recipe.plans.image_reader_writer_class()
    try:
        image, properties = reader.read_images([str(file) for file in files])
        previous = None if previous_file is None else reader.read_seg(str(previous_file))[0]
    except (AssertionError, RuntimeError) as error:
        cause = str(error) or "their shapes or spacings differ"  # it only prints that
        names = ", ".join(str(file) for file in (*files, previous_file) if file)
        raise InputError(f"{type(reader).__name__} cannot read {names}: {cause}") from error
    return image, previous, properties


def preprocess(
    recipe: Recipe,
    image: Array,
    previous: Array | None,
    properties: Properties,
    launcher: Launcher,
    *,
    overwrite: bool = False,
) -> Array:
    """Adds to `properties` what is needed to undo it. With `overwrite`, `image` is used up.

    In a cascade, a channel follows for each of the previous stage's foreground labels.
    """
    _check(recipe, image, previous, properties)
    preprocessor = recipe.configuration.preprocessor_class
    if preprocessor is DefaultPreprocessor:
        data, previous = _by_default(recipe, image, previous, properties, launcher, overwrite)
    else:
        note_lacking(f"the preprocessor {recipe.configuration.preprocessor_name}")
        data, previous, _ = preprocessor(verbose=False).run_case_npy(
            image, previous, properties, recipe.plans, recipe.configuration, recipe.dataset
        )
    if recipe.configuration.previous_stage_name is None:
        return data
    indicators = [previous == label for label in recipe.labels.foreground_labels]
    return np.concatenate([data, *indicators], dtype=np.float32)


def _by_default(
    recipe: Recipe,
    image: Array,
    previous: Array | None,
    properties: Properties,
    launcher: Launcher,
    overwrite: bool,
) -> tuple[Array, Array | None]:
    configuration, axes = recipe.configuration, (0, *np.add(recipe.plans.transpose_forward, 1))
    image = image.transpose(axes)
    if previous is not None:
        previous = previous.transpose(axes).astype(np.int32, order="C")
    data, mask, bounds = _cropped(configuration, image, previous)
    properties["shape_before_cropping"] = image.shape[1:]
    properties["bbox_used_for_cropping"] = bounds
    properties["shape_after_cropping_and_before_resampling"] = data.shape[1:]

    data = DefaultPreprocessor(verbose=False)._normalize(
        np.array(data, np.float32, order="C", copy=None if overwrite else True),
        mask,
        configuration,
        recipe.plans.foreground_intensity_properties_per_channel,
    )
    spacings = recipe.spacings(properties)
    shape = compute_new_shape(data.shape[1:], *spacings).tolist()
    if min(shape) < 1:
        raise InputError(
            f"At the model's spacing {spacings[1]}, nothing is left of a scan of {data.shape[1:]} "
            f"voxels at {spacings[0]}. Check the scan's spacing, and its unit."
        )

    def resampled(array: Array, subject: Subject) -> Array:
        if rule := recipe.rule(subject, *spacings):
            ours = resample_labels if subject == "seg" else resample_image
            return ours(array, shape, rule, launcher)
        theirs = getattr(configuration, f"resampling_fn_{subject}")
        return np.asarray(theirs(array, shape, *spacings))

    return resampled(data, "data"), None if previous is None else resampled(mask, "seg")


def _cropped(
    configuration: Any, image: Array, previous: Array | None
) -> tuple[Array, Array, list[list[int]]]:
    """The box around all that is not zero, a mask that is -1 outside the body, and the bounds."""
    is_built_in = _BUILT_IN_NORMALIZATIONS.issuperset(configuration.normalization_schemes)
    if previous is not None or any(configuration.use_mask_for_norm) or not is_built_in:
        data, mask, bounds = crop_to_nonzero(image, previous)
        return data, mask, bounds
    # Nothing reads the mask, so its holes need no filling, which takes seconds on a CT.
    bounds = get_bbox_from_mask(image.any(axis=0))
    data = image[boxes.index(box_of(bounds))]
    return data, np.broadcast_to(np.int8(0), (1, *data.shape[1:])), bounds


def box_of(bounds: Sequence[Sequence[int]]) -> boxes.Box:
    return tuple(range(*pair) for pair in bounds)


def _check(recipe: Recipe, image: Array, previous: Array | None, properties: Properties) -> None:
    names, stage = recipe.modalities, recipe.configuration.previous_stage_name
    if not isinstance(image, np.ndarray) or image.ndim != 4 or not image.size:
        raise InputError(
            f"The image has shape {tuple(np.shape(image))}. Pass a NumPy array of "
            "(modalities, *space) with three axes of space, as the plans' reader gives."
        )
    if len(image) != len(names):
        absent = [f"{names[n]} (_{n:04})" for n in range(len(image), len(names))]
        advice = f" Add the modality {' and '.join(absent)}." if absent else ""
        raise InputError(f"The model takes the channels {names}, but got {len(image)}.{advice}")
    spacing = np.asarray(properties.get("spacing", ()), float)
    if spacing.shape != (3,) or not (np.isfinite(spacing) & (spacing > 0)).all():
        raise InputError(f'The "spacing" is {spacing.tolist()}. Pass three positive numbers.')
    if (stage is None) != (previous is None):
        raise InputError(
            f"This model is a cascade. Pass the labels of its previous stage, {stage}."
            if stage
            else "This model is not a cascade. Pass no labels of a previous stage."
        )
    if previous is not None and previous.shape != (1, *image.shape[1:]):
        raise InputError(
            f"The previous stage's labels have shape {previous.shape}, "
            f"but this image needs {(1, *image.shape[1:])}."
        )
    require_finite(image, boxes.whole(image.shape[1:]))
