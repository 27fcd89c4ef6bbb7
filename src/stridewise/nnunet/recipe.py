"""What a model's plans ask for, and which of that our kernels can do."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nnunetv2.configuration import ANISO_THRESHOLD
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis

from stridewise.nnunet.resampling import Rule
from stridewise.nnunet.taps import CUBIC, LINEAR, NEAREST, ORDERS

Subject = Literal["data", "seg", "probabilities"]
Properties = dict[str, Any]
"""nnU-Net's record of a scan: its geometry, and what preprocessing did to it."""

_RESAMPLER = "resample_data_or_seg_to_shape"
_DEFAULTS = {
    "is_seg": False,
    "order": CUBIC,
    "order_z": NEAREST,
    "force_separate_z": False,
    "separate_z_anisotropy_threshold": ANISO_THRESHOLD,
}
_OUR_ORDERS = {
    "data": (ORDERS, ORDERS),
    "seg": ((NEAREST, LINEAR), (NEAREST,)),
    "probabilities": ((NEAREST, LINEAR), (NEAREST, LINEAR)),
}
"""In general, and along a thick axis."""


@dataclass(frozen=True)
class Recipe:
    """nnU-Net's managers of the plans, the configuration and the labels, and its dataset.json."""

    plans: Any
    configuration: Any
    labels: Any
    dataset: dict[str, Any]

    @property
    def modalities(self) -> list[str]:
        names = self.dataset.get("modality") or self.dataset["channel_names"]
        return [names[number] for number in sorted(names, key=int)]

    def spacings(self, properties: Properties) -> tuple[list[float], list[float]]:
        """The scan's and the model's, in the model's order of axes. A 2-D model keeps the first."""
        scan = [properties["spacing"][axis] for axis in self.plans.transpose_forward]
        model = list(self.configuration.spacing)
        return scan, scan[: len(scan) - len(model)] + model

    def rule(
        self, subject: Subject, spacing: Sequence[float], new_spacing: Sequence[float]
    ) -> Rule | None:
        """None, with a warning, if the plans name a way of resampling that we lack."""
        key, configuration = f"resampling_fn_{subject}", self.configuration.configuration
        name, given = configuration[key], configuration[f"{key}_kwargs"]
        options, (orders, thick_orders) = _DEFAULTS | given, _OUR_ORDERS[subject]
        if not (
            name == _RESAMPLER
            and options.keys() == _DEFAULTS.keys()
            and options["is_seg"] == (subject == "seg")
            and options["order"] in orders
            and options["order_z"] in thick_orders
        ):
            note_lacking(f"{name} with {given} as {key}")
            return None
        threshold = options["separate_z_anisotropy_threshold"]
        _, axis = determine_do_sep_z_and_axis(
            options["force_separate_z"], spacing, new_spacing, threshold
        )
        return Rule(options["order"], None if axis is None else int(axis), options["order_z"])


def note_lacking(what: str) -> None:
    warnings.warn(
        f"The plans name {what}, which Stridewise lacks. nnU-Net's own runs instead, "
        "which takes more time and memory.",
        RuntimeWarning,
        stacklevel=3,
    )
