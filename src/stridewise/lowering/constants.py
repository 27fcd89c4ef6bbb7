"""A model's constants, and the packed forms of its weights, kept from one program to the next."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from stridewise.base import parallel
from stridewise.base.dtypes import ITEM_BYTES, Array
from stridewise.base.files import cache
from stridewise.graph import Value
from stridewise.kernels.machine import COSTS
from stridewise.lowering.launch import Launch
from stridewise.lowering.views import Buffer, View
from stridewise.runtime import pages
from stridewise.runtime.program import ABSOLUTE_BASE

SMALLEST_CACHED_BYTES = 1 << 18
"""The smallest packed weights that go to disk. Less is packed faster than a file is opened."""

Run = Callable[[Launch], None]


def _buffer_of(data: Array) -> Buffer:
    return Buffer(ABSOLUTE_BASE, data.nbytes, data.ctypes.data, data)


class PackingOrder(NamedTuple):
    """A request to pack constant weights into `size` bytes. `form` says all that `packer` does."""

    weights: View
    form: Hashable
    size: int
    packer: Callable[[Buffer], list[Launch]]
    """Gives the launches that fill a buffer, to be run in turn."""
    is_slow: bool
    """Whether packing takes so much longer than reading a file that the cache should keep it."""

    @property
    def key(self) -> Hashable:
        view = self.weights
        return (self.form, self.size, view.dtype, view.offset, view.shape, view.strides)


class Constants:
    def __init__(self, *, persist: bool) -> None:
        self._persist = persist
        self._views = weakref.WeakKeyDictionary[Value, View]()
        self._packed = weakref.WeakKeyDictionary[Buffer, dict[Hashable, Buffer]]()

    def view(self, value: Value) -> View:
        if value not in self._views:
            data = np.require(value.data, requirements="A")
            strides = tuple(stride // ITEM_BYTES[value.dtype] for stride in data.strides)
            self._views[value] = View(_buffer_of(data), value.dtype, value.shape, strides)
        return self._views[value]

    def preload(self, orders: Iterable[PackingOrder], threads: int) -> None:
        """Read on several threads what the cache holds of these, if there is enough to share."""
        wanted = [each for each in orders if self._is_cached(each) and not self._has(each)]
        wanted.sort(key=lambda order: -order.size)
        threads = min(threads, sum(order.size for order in wanted) // parallel.BYTES_PER_THREAD)

        def load(order: PackingOrder) -> None:
            self._load(order, _digest(order))

        if threads > 1:
            parallel.run_all([partial(load, order) for order in wanted], threads)

    def packed(self, order: PackingOrder, run: Run) -> Buffer:
        """The packed weights, made now by `run` unless they are in memory or in the cache."""
        if not self._has(order):
            key = _digest(order) if self._is_cached(order) else None
            if not (key and self._load(order, key)):
                data = self._pack(order, run)
                if key:
                    cache.store("weights", key, data.data)
                self._keep(order, data)
        return self._packed[order.weights.buffer][order.key]

    def release(self) -> None:
        """Forget the packed weights. Each is freed with the last program that reads it."""
        self._packed.clear()

    def _has(self, order: PackingOrder) -> bool:
        return order.key in self._packed.get(order.weights.buffer, ())

    def _keep(self, order: PackingOrder, data: Array) -> None:
        self._packed.setdefault(order.weights.buffer, {})[order.key] = _buffer_of(data)

    def _is_cached(self, order: PackingOrder) -> bool:
        return self._persist and order.is_slow and order.size >= SMALLEST_CACHED_BYTES

    def _load(self, order: PackingOrder, key: str) -> bool:
        if (stored := cache.load("weights", key)) is not None:
            self._keep(order, np.frombuffer(stored, np.uint8))
        return stored is not None

    def _pack(self, order: PackingOrder, run: Run) -> Array:
        margin = 4 * COSTS.weight_words_ahead if order.size < SMALLEST_CACHED_BYTES else 0
        data = pages.allocate(order.size + margin, "A layer's packed weights", tight=self._persist)
        data[order.size :] = 0  # prefetches get this far, and are slow where there is no page
        for launch in order.packer(_buffer_of(data[: order.size])):
            run(launch)
        return data[: order.size]


def _digest(order: PackingOrder) -> str:
    data = np.asarray(order.weights.buffer.data)
    in_memory_order = data.ravel(order="K")  # no copy for a transposed matrix
    described = repr((order.key, data.shape, data.strides))
    return cache.digest(described, in_memory_order.view(np.uint8).data)
