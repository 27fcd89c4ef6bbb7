"""What predicts a window: one model or several, each on one mirror image of it or several."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np

from stridewise.dtypes import FLOATS, Array, numpy_dtype
from stridewise.errors import InputError
from stridewise.kernels.blend import Accumulate
from stridewise.model import Model, imported_of, lent_output, sibling
from stridewise.passes import specialize
from stridewise.runtime import Executor
from stridewise.signature import Operand, check, spelled
from stridewise.volumes.heads import body_of, head_of
from stridewise.volumes.launching import Launcher, working_array
from stridewise.volumes.windows import whole_numbers

Predict = Callable[[Array], AbstractContextManager[Array]]
"""From a window to the sum of a network's terms, which lasts until the block ends.

Both are float32, with three spatial axes.
"""


class Network(Protocol):
    classes: int
    threads: int
    terms: int
    """How many predictions are added up for each window."""
    head: Array | None
    """[classes, channels + 1], with the bias last, if predictions are features and not logits."""

    def predictor(self, launcher: Launcher) -> Predict:
        """For one pass over a volume."""

    def with_threads(self, threads: int) -> Network:
        """For a cluster's worker, which gets the network pickled and has a share of the cores."""


class Ensemble:
    """The mean of the models' logits, over each combination of flips along the `mirror` axes.

    A model's first output is its logits. `shape` is that of a window: (channels, *patch).
    """

    def __init__(
        self, models: Model | Sequence[Model], shape: Sequence[int], mirror: Sequence[int] = ()
    ) -> None:
        self.models, self.shape = listed_models(models), tuple(shape)
        self.mirror = _checked_mirror(mirror, len(shape) - 1)
        counts = [_classes(model, self.shape) for model in self.models]
        if len(set(counts)) > 1:
            raise InputError(f"The models give {counts} classes. Pass folds of the same net.")
        self.classes, self.threads = counts[0], self.models[0].threads
        self.head = _joint_head(self.models, self.classes)
        self._flips = [
            tuple(axis - len(shape) + 1 for axis in axes)
            for count in range(len(self.mirror) + 1)
            for axes in itertools.combinations(self.mirror, count)
        ]
        self.terms = len(self._flips) * len(self.models)
        self._runners = self.models if self.head is None else tuple(map(body_of, self.models))

    def predictor(self, launcher: Launcher) -> Predict:
        if self.terms == 1:
            return lambda window: self._run(self._runners[0], window, launcher)
        channels = self.classes if self.head is None else self.head.shape[1] - 1
        total = working_array((channels, *(1, 1, *self.shape[1:])[-3:]), "Mirroring and folds")

        @contextmanager
        def predict(window: Array) -> Iterator[Array]:
            filled = 0
            for model in self._runners:
                first = 0 if self.head is None else filled  # folds' features lie side by side
                for axes in self._flips:
                    with self._run(model, np.flip(window, axes), launcher) as mirrored:
                        term = np.flip(mirrored, axes)
                        kernel = Accumulate(first == filled, term.strides[-1] < 0)
                        filled = first + len(term)
                        sums = total[first:filled]
                        launcher.run(kernel, len(term), term.size, term=term, total=sums)
            yield total

        return predict

    def with_threads(self, threads: int) -> Ensemble:
        if threads == self.threads:
            return self
        executor = Executor(threads)
        models = [sibling(model, executor=executor) for model in self.models]
        return Ensemble(models, self.shape, self.mirror)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ensemble, (self.models, self.shape, self.mirror)

    @contextmanager
    def _run(self, model: Model, window: Array, launcher: Launcher) -> Iterator[Array]:
        x = np.ascontiguousarray(window, numpy_dtype(model.inputs[0].dtype))
        with lent_output(model, x.reshape(1, *self.shape), launcher.cancel) as y:
            yield np.asarray(y, np.float32).reshape(-1, *window.shape[1:])


def listed_models(given: Any) -> tuple[Model, ...]:
    models = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not models:
        raise InputError("The list of models is empty.")
    for model in models:
        if not isinstance(model, Model):
            raise InputError(
                f"model is a {type(model).__name__}. Pass what stridewise.compile gives, "
                "or a list of such models."
            )
    return models


def _checked_mirror(given: Any, rank: int) -> tuple[int, ...]:
    axes = whole_numbers("mirror", given, "(0, 1, 2)")
    if len(set(axes)) < len(axes) or not all(0 <= axis < rank for axis in axes):
        raise InputError(f"mirror is {axes}. Pass axes of the patch, 0 to {rank - 1}, each once.")
    return tuple(sorted(axes))


def _classes(model: Model, window: tuple[int, ...]) -> int:
    """How many the model gives, once it is seen to give each voxel of such a window its logits."""
    if len(model.inputs) != 1 or model.inputs[0].dtype not in FLOATS:
        raise InputError(f"Pass a model that takes one image of floats, not {model!r}.")
    port, shape = model.inputs[0], (1, *window)
    try:
        check([port], [Operand(numpy_dtype(port.dtype), shape)])
    except InputError:
        raise InputError(
            f"The model takes {spelled(port.shape)}, but a window is {spelled(shape)}: "
            "a batch of one, the volume's channels, and the patch."
        ) from None
    result = specialize(imported_of(model).graph, [shape]).outputs[0].shape
    if len(result) != len(shape) or (result[0], *result[2:]) != (1, *shape[2:]):
        raise InputError(
            f"The model gives {spelled(result)} for a window of {spelled(shape)}. "
            "Pass one whose first output has classes for every voxel."
        )
    return result[1]


def _joint_head(models: Sequence[Model], classes: int) -> Array | None:
    """One layer on all the models' features, if those are fewer than the classes."""
    heads = [head for model in models if (head := head_of(model))]
    if len(heads) < len(models) or sum(head.weight.shape[1] for head in heads) >= classes:
        return None
    bias = np.mean([head.bias for head in heads], axis=0)
    return np.column_stack([*(head.weight for head in heads), bias])
