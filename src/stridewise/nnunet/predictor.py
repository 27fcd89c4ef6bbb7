"""nnU-Net's predictor, with the network and the resampling in Stridewise's kernels."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from tqdm import tqdm

from stridewise.arrays import to_numpy
from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.lowering.link import Progress
from stridewise.nnunet import cases, exporting, results
from stridewise.nnunet.preprocessing import preprocess, read_case
from stridewise.nnunet.recipe import Properties, Recipe
from stridewise.nnunet.sliding import Logits, place_windows
from stridewise.options import Options
from stridewise.snapshots import Snapshots, unwrapped
from stridewise.volumes import Ensemble
from stridewise.volumes.launching import Launcher

CPU = torch.device("cpu")

Item = dict[str, Any]
"""A preprocessed case, as nnU-Net's data iterators give it: "data", "data_properties", "ofile"."""

_BYPASSED = (
    "predict_logits_from_preprocessed_data",
    "predict_sliding_window_return_logits",
    "_internal_get_sliding_window_slicers",
    "_internal_maybe_mirror_and_predict",
    "_internal_predict_sliding_window_return_logits",
)
"""The steps of nnU-Net's way from a scan to labels that ours does not take."""


class Predictor(nnUNetPredictor):  # type: ignore[misc]
    """Takes the place of `nnUNetPredictor` on the CPU, and adds up its logits in float32.

    It starts no processes, so the arguments that give their number have no effect. Nor has
    TotalSegmentator's `use_cropped_logits_resampling`, which approximates what is exact here.
    """

    def __init__(
        self,
        tile_step_size: float = 0.5,
        use_gaussian: bool = True,
        use_mirroring: bool = True,
        perform_everything_on_device: bool = True,
        device: torch.device = CPU,
        verbose: bool = False,
        verbose_preprocessing: bool = False,
        allow_tqdm: bool = True,
        *,
        threads: int | None = None,
        precision: str = "float32",
        winograd: bool = True,
        trust: bool = False,
    ) -> None:
        """The options after the star are those of `compile`, but for `trust`.

        That allows checkpoints and plans which could run code as they load.
        """
        if torch.device(device).type != "cpu":
            warnings.warn(
                f"Stridewise runs on the CPU, not {device}.", RuntimeWarning, stacklevel=2
            )
        super().__init__(
            tile_step_size, use_gaussian, use_mirroring, False, CPU,
            verbose, verbose_preprocessing, allow_tqdm,
        )  # fmt: skip
        self.trust, self._snapshots = trust, Snapshots(Options(threads, precision, winograd))

    def __init_subclass__(cls, **named: Any) -> None:
        super().__init_subclass__(**named)
        if bypassed := bypassed_methods(cls):
            message = f"{cls.__name__} has its own {bypassed}, which predicting labels won't call."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def initialize_from_trained_model_folder(
        self,
        model_training_output_dir: str | os.PathLike[str],
        use_folds: results.Folds,
        checkpoint_name: str = results.FINAL_CHECKPOINT,
    ) -> None:
        folder = Path(model_training_output_dir)
        trained = results.load(folder, use_folds, checkpoint_name, trust=self.trust)
        self.manual_initialization(*trained)

    def predict_single_npy_array(
        self,
        input_image: Array,
        image_properties: Properties,
        segmentation_previous_stage: Array | None = None,
        output_file_truncated: str | None = None,
        save_or_return_probabilities: bool = False,
        use_cropped_logits_resampling: bool = False,
    ) -> Any:
        case = input_image, segmentation_previous_stage, image_properties, output_file_truncated
        return self._predict(self._item(*case), save_or_return_probabilities)

    def predict_from_data_iterator(
        self,
        data_iterator: Iterable[Item],
        save_probabilities: bool = False,
        num_processes_segmentation_export: int | None = None,
        use_cropped_logits_resampling: bool = False,
    ) -> list[Any]:
        """`predict_from_files` and `predict_from_list_of_npy_arrays` end here."""
        outcomes = []
        for item in data_iterator:
            outcomes.append(self._predict(item, save_probabilities))
            del item  # before the next one is read
        return outcomes

    def predict_from_files_sequential(
        self,
        list_of_lists_or_source_folder: str | list[list[str]],
        output_folder_or_list_of_truncated_output_files: str | list[str] | None,
        save_probabilities: bool = False,
        overwrite: bool = True,
        folder_with_segs_from_prev_stage: str | None = None,
        use_cropped_logits_resampling: bool = False,
    ) -> list[Any] | None:
        output = output_folder_or_list_of_truncated_output_files
        outcomes = self.predict_from_files(
            list_of_lists_or_source_folder,
            list(map(os.path.abspath, output)) if isinstance(output, list) else output,
            save_probabilities,
            overwrite,
            folder_with_segs_from_prev_stage=folder_with_segs_from_prev_stage,
        )
        return outcomes and [outcome for outcome in outcomes if outcome is not None]

    def get_data_iterator_from_raw_npy_data(
        self,
        image_or_list_of_images: Array | list[Array],
        segs_from_prev_stage_or_list_of_segs_from_prev_stage: Array | list[Array] | None,
        properties_or_list_of_properties: Properties | list[Properties],
        truncated_ofname: str | list[str] | None,
        num_processes: int | None = None,
    ) -> Iterator[Item]:
        images, previous, properties, stems = _aligned(
            image_or_list_of_images,
            segs_from_prev_stage_or_list_of_segs_from_prev_stage,
            properties_or_list_of_properties,
            truncated_ofname,
        )
        return map(self._item, images, previous, map(dict, properties), stems)

    def predict_logits_from_preprocessed_data(self, data: torch.Tensor) -> torch.Tensor:
        """The mean of the folds."""
        return self._whole_logits(self.ensemble(), data)

    def predict_sliding_window_return_logits(self, input_image: torch.Tensor) -> torch.Tensor:
        """With the weights that `network` holds now."""
        return self._whole_logits(self._ensemble_of([None]), input_image)

    @property
    def recipe(self) -> Recipe:
        if self.plans_manager is None:
            raise InputError("There is no model yet. Call initialize_from_trained_model_folder.")
        managers = self.plans_manager, self.configuration_manager, self.label_manager
        return Recipe(*managers, self.dataset_json)

    def ensemble(self, progress: Progress | None = None) -> Ensemble:
        """The folds, compiled now unless they have been. `progress` is that of `compile`."""
        return self._ensemble_of(self.list_of_parameters or [None], progress)

    def _ensemble_of(self, folds: Sequence[Any], progress: Progress | None = None) -> Ensemble:
        """A fold is a state dict, or None for the network as it is."""
        recipe, network, models = self.recipe, unwrapped(self.network).cpu().eval(), []
        channels = determine_num_input_channels(recipe.plans, recipe.configuration, recipe.dataset)
        shape, kept = (
            (channels, *recipe.configuration.patch_size),
            self.list_of_parameters or [None],
        )
        for weights in folds:
            if weights is not None:
                network.load_state_dict(weights)
            example = torch.empty(1, *shape)
            models.append(self._snapshots.of(network, example, kept=len(kept), progress=progress))
        return Ensemble(models, shape, (self.use_mirroring and self.allowed_mirroring_axes) or ())

    def _manage_input_and_output_lists(self, source: Any, *arguments: Any, **named: Any) -> Any:
        if isinstance(source, str | os.PathLike):
            source = [list(map(str, files)) for files in cases.find(self.recipe, source).values()]
            for files in source:
                cases.require_modalities(self.recipe, list(map(Path, files)))
        return super()._manage_input_and_output_lists(source, *arguments, **named)

    def _internal_get_data_iterator_from_lists_of_filenames(
        self,
        input_list_of_lists: list[list[str]],
        seg_from_prev_stage_files: list[str] | None,
        output_filenames_truncated: list[str] | None,
        num_processes: int,
    ) -> Iterator[Item]:
        lists = _aligned(input_list_of_lists, seg_from_prev_stage_files, output_filenames_truncated)
        for files, previous, stem in zip(*lists, strict=True):
            yield self._item(*read_case(self.recipe, files, previous), stem, overwrite=True)

    def _item(
        self,
        image: Array,
        previous: Array | None,
        properties: Properties,
        stem: str | None,
        overwrite: bool = False,
    ) -> Item:
        launcher = Launcher(self._snapshots.options.thread_count())
        data = preprocess(self.recipe, image, previous, properties, launcher, overwrite=overwrite)
        return {"data": torch.from_numpy(data), "data_properties": properties, "ofile": stem}

    def _predict(self, item: Item, probabilities: bool) -> Any:
        data, properties = item["data"], item["data_properties"]
        if isinstance(data, str):  # nnU-Net's way to hand over a large array
            data = np.load(data)
            os.remove(item["data"])
        with self._logits(self.ensemble(), data) as logits:
            result = exporting.predict(self.recipe, logits, properties, probabilities=probabilities)
        if item["ofile"] is None:
            return tuple(result) if probabilities else result.labels
        exporting.write(self.recipe, result, properties, os.fspath(item["ofile"]))
        return None

    def _whole_logits(self, network: Ensemble, data: Any) -> torch.Tensor:
        with self._logits(network, data) as logits:
            return torch.from_numpy(logits.whole())

    @contextmanager
    def _logits(self, network: Ensemble, given: Any) -> Iterator[Logits]:
        data, (channels, *patch) = to_numpy(given, "data"), network.shape
        if data.ndim != 4 or len(data) != channels:
            raise InputError(f"data has shape {data.shape}. Pass ({channels}, x, y, z).")
        windows = place_windows(data.shape[1:], patch, self.tile_step_size, self.use_gaussian)
        with tqdm(total=len(windows), disable=not self.allow_tqdm) as bar:
            yield Logits(network, data, windows, lambda done, _: bar.update(done - bar.n))


def bypassed_methods(kind: type) -> str:
    """The names of those that a subclass has replaced, and that we would never call."""
    own = [base for base in kind.__mro__ if base not in Predictor.__mro__]
    return ", ".join(name for name in _BYPASSED if any(name in vars(base) for base in own))


def _aligned(*arguments: Any) -> list[list[Any]]:
    """A list for each, as long as the first. Each is a list, a single item, or None."""
    first, *rest = (given if isinstance(given, list | None) else [given] for given in arguments)
    lists = [first or [], *([None] * len(first or []) if each is None else each for each in rest)]
    if len({len(each) for each in lists}) > 1:
        raise InputError(f"The lists have the lengths {list(map(len, lists))}. Pass one per case.")
    return lists
