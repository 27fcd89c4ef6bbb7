"""Opens the folder that nnU-Net's training leaves, without running code that it names."""

from __future__ import annotations

import inspect
import json
import pickle
import pydoc
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from nnunetv2.inference import predict_from_raw_data
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import nn

from stridewise.errors import InputError, ModelError
from stridewise.formats.from_torch.failures import explaining

FINAL_CHECKPOINT = "checkpoint_final.pth"

Folds = Iterable[int | str] | int | str | None

_TRUSTING = "If you trust its author, pass trust=True, or --trust on the command line."
_make_scalar = np.float64().__reduce__()[0]
_NUMPY_SCALARS: list[Any] = [
    _make_scalar,
    (_make_scalar, "numpy.core.multiarray.scalar"),  # its name in NumPy 1
    np.dtype,
    *{type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
]


class Trained(NamedTuple):
    """The arguments of `nnUNetPredictor.manual_initialization`."""

    network: nn.Module
    plans_manager: Any
    configuration_manager: Any
    parameters: list[dict[str, torch.Tensor]]
    dataset_json: dict[str, Any]
    trainer_name: str
    inference_allowed_mirroring_axes: tuple[int, ...] | None


class _Checkpoint(NamedTuple):
    weights: dict[str, torch.Tensor]
    configuration: str
    trainer: str
    mirror: tuple[int, ...] | None


def load(folder: Path, folds: Folds, checkpoint: str, *, trust: bool) -> Trained:
    plans, dataset = (_read_json(folder, name) for name in ("plans.json", "dataset.json"))
    paths = _checkpoint_paths(folder, folds, checkpoint)
    first, *_ = checkpoints = [_read_checkpoint(path, trust) for path in paths]
    with explaining(ModelError, f"nnU-Net cannot use {folder / 'plans.json'}"):
        manager = PlansManager(plans)
        configuration = manager.get_configuration(first.configuration)
        strangers = [] if trust else _other_than_layers(configuration)
    if strangers:
        raise ModelError(
            f"{folder / 'plans.json'} names {strangers[0]}, which is not a layer, so building "
            f"the network could run other code. {_TRUSTING}"
        )
    with explaining(ModelError, f"nnU-Net cannot build the network in {folder}"):
        network = _built(first.trainer, manager, configuration, dataset)
    for path, each in reversed(list(zip(paths, checkpoints, strict=True))):
        with explaining(ModelError, f"{path} does not fit the plans"):
            network.load_state_dict(each.weights)
    weights = [each.weights for each in checkpoints]
    return Trained(network, manager, configuration, weights, dataset, first.trainer, first.mirror)


def _read_json(folder: Path, name: str) -> Any:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    try:
        return json.loads((folder / name).read_bytes())
    except FileNotFoundError:
        inner = sorted(path.parent for path in folder.glob(f"*/{name}"))
        advice = f", such as {inner[0]}" if inner else ""
        raise ModelError(
            f"There is no {name} in {folder}. Pass the folder of one trained configuration, "
            f"which holds plans.json, dataset.json and the folds{advice}."
        ) from None
    except ValueError as error:
        raise ModelError(f"{folder / name} is not valid JSON: {error}.") from None


def _checkpoint_paths(folder: Path, folds: Folds, checkpoint: str) -> list[Path]:
    """By default, those of every numbered fold that has one, or else that of the fold "all"."""
    present = sorted(path for path in folder.glob("fold_*") if path.is_dir())
    if folds is None:
        found = [path / checkpoint for path in present if (path / checkpoint).is_file()]
        if not found:
            raise ModelError(f"There is no fold_*/{checkpoint} in {folder}.")
        return [path for path in found if path.parent.name != "fold_all"] or found
    names = [f"fold_{fold}" for fold in ([folds] if isinstance(folds, int | str) else folds)]
    if not names:
        raise InputError("The list of folds is empty. Pass None for all that there are.")
    for fold in (folder / name for name in names):
        if fold not in present:
            raise ModelError(f"There is no {fold.name} in {folder}. It has {_listed(present)}.")
        if not (fold / checkpoint).is_file():
            others = _listed(sorted(fold.glob("*.pth")))
            raise ModelError(f"There is no {checkpoint} in {fold}. It has {others}.")
    return [folder / name / checkpoint for name in names]


def _listed(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths) or "none"


def _read_checkpoint(path: Path, trust: bool) -> _Checkpoint:
    """Leaves out the optimiser's state, which is as large as the weights."""
    known = torch.serialization.get_safe_globals()  # leaving the block would take these off too
    with (
        explaining(ModelError, f"{path} is not a checkpoint of nnU-Net"),
        torch.serialization.safe_globals([each for each in _NUMPY_SCALARS if each not in known]),
    ):
        try:
            content = torch.load(path, "cpu", weights_only=not trust)
            return _Checkpoint(
                content["network_weights"],
                content["init_args"]["configuration"],
                content["trainer_name"],
                content.get("inference_allowed_mirroring_axes"),
            )
        except pickle.UnpicklingError:
            if trust:
                raise
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    raise ModelError(
        f"{path} holds more than weights and numbers ({', '.join(named) or 'objects'}), "
        f"so loading it could run code. {_TRUSTING}"
    )


def _other_than_layers(configuration: Any) -> list[str]:
    """nnU-Net calls whatever the plans name as a layer, with arguments from the plans."""
    options = configuration.network_arch_init_kwargs
    layers = map(options.get, configuration.network_arch_init_kwargs_req_import)
    names = filter(None, [configuration.network_arch_class_name, *layers])
    return [name for name in names if not _is_layer(pydoc.locate(name) or nn.Module)]


def _is_layer(found: object) -> bool:
    return inspect.isclass(found) and issubclass(found, nn.Module)


def _built(trainer: str, plans: Any, configuration: Any, dataset: dict[str, Any]) -> nn.Module:
    # Looked up here and now, because this is where TotalSegmentator adds its own trainers.
    find_trainer = predict_from_raw_data.recursive_find_trainer_class_by_name
    build = find_trainer(trainer).build_network_architecture
    design: tuple[Any, ...] = (plans, configuration)
    if "plans_manager" not in inspect.signature(build).parameters:  # written for an older nnU-Net
        design = (
            configuration.network_arch_class_name,
            configuration.network_arch_init_kwargs,
            configuration.network_arch_init_kwargs_req_import,
        )
    inputs = determine_num_input_channels(plans, configuration, dataset)
    outputs = plans.get_label_manager(dataset).num_segmentation_heads
    network: nn.Module = build(*design, inputs, outputs, enable_deep_supervision=False)
    return network
