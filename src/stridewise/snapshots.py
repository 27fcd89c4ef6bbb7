"""Compiled models of PyTorch modules whose weights may change between calls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn

from stridewise import cache
from stridewise.compiling import compile
from stridewise.errors import ModelError, UnsupportedError
from stridewise.lowering.link import Progress
from stridewise.model import Model, sibling
from stridewise.options import Options
from stridewise.runtime import Executor


class Snapshots:
    """Compiles a module again only if its weights or its settings have changed.

    The models share their working memory.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self._executor = Executor(options.thread_count())
        self._models: dict[str, Model | ModelError | UnsupportedError] = {}
        """The latest last. A refusal is kept too, since it takes as long to come."""

    def of(
        self,
        module: nn.Module,
        *examples: torch.Tensor,
        kept: int = 1,
        progress: Progress | None = None,
    ) -> Model:
        """The module as it is now. The `kept` models that were used last stay compiled."""
        key = cache.digest(*_state(module), *(f"{x.dtype}{x.shape}" for x in examples))
        model = self._models.pop(key, None)
        while len(self._models) >= kept:
            del self._models[next(iter(self._models))]
        self._models[key] = model = model or self._compiled(module, examples, progress)
        if not isinstance(model, Model):
            raise model.with_traceback(None)
        return model

    def _compiled(
        self, module: nn.Module, examples: tuple[torch.Tensor, ...], progress: Progress | None
    ) -> Model | ModelError | UnsupportedError:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            blanks = tuple(torch.zeros(x.shape, dtype=x.dtype) for x in examples)
            try:
                alone = compile(module, blanks, progress=progress, **asdict(self.options))
            except (ModelError, UnsupportedError) as refusal:
                return refusal
        return sibling(alone, executor=self._executor)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshots, (self.options,)


def unwrapped(module: nn.Module) -> nn.Module:
    """Without what `torch.compile` and data parallelism have put around it."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = getattr(module, "_orig_mod", None)
    return module if inner is None else unwrapped(inner)


def _state(module: nn.Module) -> Iterator[str | memoryview]:
    for part in module.modules():
        yield str(id(type(part)))
        yield from _contents(vars(part))


def _contents(value: Any) -> Iterator[str | memoryview]:
    """Arrays go by content, because a write through `.data` or NumPy leaves no other trace."""
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{value.shape}"
        dense = value.detach().cpu().to_dense().contiguous()
        yield dense.view(-1).view(torch.uint8).numpy().data
    elif isinstance(value, np.ndarray | np.generic):
        yield from (f"{value.dtype}{value.shape}", memoryview(value.tobytes()))
    elif is_plain(value):
        yield repr(value)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield repr(key)
            yield from _contents(item)
    elif callable(value) and not isinstance(value, nn.Module):
        yield f"{id(value)}{getattr(value, '__code__', '')}"
    else:
        settings = getattr(value, "__dict__", {}).items()
        yield f"{id(type(value))}{[item for item in settings if is_plain(item[1])]}"


def is_plain(value: object) -> bool:
    """Whether it is a setting that its `repr` describes fully."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return isinstance(value, bool | int | float | str | None)
