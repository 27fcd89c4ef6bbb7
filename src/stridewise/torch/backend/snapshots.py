"""Compiling weights in as constants, for only as long as they stay the same."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from stridewise.autograd import TensorFunction, run_program
from stridewise.codegen import default_target
from stridewise.kernels.fingerprint import HASH_WORDS, Fingerprint
from stridewise.lowering import costs
from stridewise.lowering.launch import Launch, PlannedCall
from stridewise.lowering.link import link
from stridewise.lowering.views import new_view, row_major
from stridewise.runtime import Program
from stridewise.runtime.program import FIRST_ARRAY_BASE

CHUNK_BYTES = 1 << 18


class Fingerprinter:
    """Hashes the contents of tensors that have the sizes and strides of these, in one run."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        rows = [
            (slot, first, min(CHUNK_BYTES, size - first))
            for slot, size in enumerate(map(_extent, tensors), start=FIRST_ARRAY_BASE + 2)
            for first in range(0, max(size, 1), CHUNK_BYTES)
        ]
        self._chunks = np.array(rows, np.int64)
        arguments = {
            "chunks": new_view("int64", (len(rows), 3), row_major(2), base=FIRST_ARRAY_BASE),
            "hashes": new_view(
                "uint32", (len(rows), HASH_WORDS), row_major(2), base=FIRST_ARRAY_BASE + 1
            ),
        }
        cycles = int(self._chunks[:, 2].sum()) / costs.MEMORY_BYTES_PER_CYCLE
        launch = Launch(Fingerprint(), dict(arguments), len(rows), cycles)
        self._program: Program = link([PlannedCall("fingerprint", [launch])], default_target())

    def __call__(self, addresses: Sequence[int]) -> bytes:
        hashes = np.empty((len(self._chunks), HASH_WORDS), np.uint32)
        run_program(self._program, [self._chunks.ctypes.data, hashes.ctypes.data, *addresses])
        return hashes.tobytes()


def _extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


@dataclass
class _Snapshot:
    fingerprint: bytes
    function: TensorFunction | None = None
    watchers: list[object] = field(default_factory=list)


class Snapshots:
    """Modules of one class share a captured graph, so each set of weights has its own snapshot.

    Only contents are trusted: a tensor's `_version` misses fused optimisers, `.data` and more.
    """

    def __init__(self, frozen: bool) -> None:
        self._frozen = frozen
        self._fingerprinter: Fingerprinter | None = None
        self._known: dict[tuple[int, ...], _Snapshot] = {}
        self._has_been_used = False

    def find(
        self, weights: Sequence[Tensor], make: Callable[[Sequence[Tensor]], TensorFunction]
    ) -> TensorFunction | None:
        """None for weights that have only just changed, and so may well change again."""
        addresses = tuple(x.data_ptr() for x in weights)
        fingerprint = b"" if self._frozen else self._fingerprint(weights, addresses)
        known = self._known.get(addresses)
        if known is None or known.fingerprint != fingerprint:
            known = self._known[addresses] = self._watched(weights, addresses, fingerprint)
            if self._has_been_used and not self._frozen:
                return None
        self._has_been_used = True
        known.function = known.function or make(weights)
        return known.function

    def _fingerprint(self, weights: Sequence[Tensor], addresses: Sequence[int]) -> bytes:
        self._fingerprinter = self._fingerprinter or Fingerprinter(weights)
        return self._fingerprinter(addresses)

    def _watched(
        self, weights: Sequence[Tensor], addresses: tuple[int, ...], fingerprint: bytes
    ) -> _Snapshot:
        """It is dropped with the weights' memory, which others may then be given."""

        def forget(_: object) -> None:
            self._known.pop(addresses, None)

        watchers: list[object] = [weakref.ref(x.untyped_storage(), forget) for x in weights]
        return _Snapshot(fingerprint, None, watchers)
