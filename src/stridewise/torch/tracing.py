"""A module's graph for a drop-in: from the cache if its record is known, and else from a trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from stridewise.base.files import cache
from stridewise.base.torch_internals import quiet_tracers
from stridewise.engine.compiling import simplified
from stridewise.formats import Imported, saved
from stridewise.formats.from_torch import purity, recording
from stridewise.formats.from_torch.recording import Record
from stridewise.formats.from_torch.watching import Reads
from stridewise.torch import onednn
from stridewise.torch.fingerprints import Contents


def graph_of(module: nn.Module, *examples: Tensor, threads: int = 1) -> Imported:
    """The simplified graph of a call on such inputs."""
    with purity.trace_lock(needs_dynamo=False), modes(reads := Reads(module)):
        is_unchanged = checker(reads, Contents(reads.tensors, reads.arrays))
        with purity.for_drop_in():
            return graph(*recorded(module, reads, examples), examples, is_unchanged, threads)


def record_of(module: nn.Module, *examples: Tensor) -> Record | None:
    """The record of a call on such inputs."""
    with purity.trace_lock(needs_dynamo=False), modes(reads := Reads(module)):
        return recorded(module, reads, examples)[1]


@contextmanager
def modes(reads: Reads) -> Iterator[None]:
    """PyTorch's modes for a record or a trace, whatever the caller's are."""
    with (
        # Weights that were made in inference mode can be traced only in it.
        torch.inference_mode(any(x.is_inference() for x in reads.tensors)),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        onednn.StayingDense(),
        quiet_tracers(),
    ):
        yield


def checker(reads: Reads, contents: Contents) -> Callable[[], bool]:
    """A function that tells whether the module is still as it is now."""
    fingerprint = contents.fingerprint()
    return lambda: not reads.changes() and contents.fingerprint() == fingerprint


def recorded(
    module: nn.Module, reads: Reads, examples: Sequence[Tensor]
) -> tuple[nn.Module, Record | None]:
    """The module in a form that can be traced, and its record."""
    dense = onednn.with_dense_layers(module)
    return dense, recording.record(dense, reads if dense is module else Reads(dense), examples)


def graph(
    module: nn.Module,
    record: Record | None,
    examples: Sequence[Tensor],
    is_unchanged: Callable[[], bool],
    threads: int,
) -> Imported:
    """The graph that a trace gave for the same record, in any process, or else a new one."""
    if record and (stored := cache.load("graph", record.key, cache.pageable_copy)):
        return saved.from_bytes(stored)
    zeros = tuple(torch.zeros(x.shape, dtype=x.dtype, device="cpu") for x in examples)
    imported = simplified(module, zeros, threads=threads)
    if record and is_unchanged():
        cache.store("graph", record.key, *saved.to_parts(imported))
    return imported
