"""A simulation of `segment` on many cores, from task times that are measured on one.

python -m benchmarks.many_cores
python -m benchmarks.many_cores --space 256x166x166 --patch 64x64x64 --overlap 0.2

One scan is blended and labelled for real, to time every task of every kernel. Then `sw.segment`
runs again for each machine: its own code chooses the groups, reads, waits for turns and stores the
labels, on a simulated clock. Only the kernels are replaced, by their recorded times.
"""

from __future__ import annotations

import argparse
import itertools
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import stridewise as sw
from benchmarks import simulation
from benchmarks.segment import CLASSES, WIDTHS, scan, torch_net
from benchmarks.simulation import Clock, TaskSeconds
from stridewise.base import hardware
from stridewise.base.hardware.topology import Cache, Core, grouped
from stridewise.runtime import Executor, Program, pages
from stridewise.volumes import Ensemble, Windows, segment_windows
from stridewise.volumes.sliding_window import grouping, inference, scheduling
from workloads.notation import format_sizes, parse_sizes

NET = "net"
JITTER = 0.05
"""Assumed: the deviation of a window's time, which makes groups wait for their turns."""


class Machine(NamedTuple):
    caches: int
    cores_per_cache: int
    gibibytes: int
    target: float | None = None
    """The share of linear speed-up that a scan must keep."""

    @property
    def cores(self) -> int:
        return self.caches * self.cores_per_cache

    def core_groups(self) -> list[list[Core]]:
        size = self.cores_per_cache
        shared = (frozenset(range(first, first + size)) for first in range(0, self.cores, size))
        return grouped(
            Core(frozenset({cpu}), caches=frozenset({Cache(3, 32 << 20, cpus)}))
            for cpus in shared
            for cpu in cpus
        )


MACHINES = (
    Machine(2, 8, 32, 0.8),
    Machine(1, 16, 32, 0.8),
    Machine(8, 8, 128, 0.7),
    Machine(1, 64, 128, 0.7),
    Machine(8, 8, 12),
)


class Recording:
    """The task times of one scan, for each kernel in the order of its runs.

    The net runs only twice, in a fresh arena and in a used one. Later windows reuse its output.
    """

    def __init__(self, segment: Callable[[], object]) -> None:
        self.runs: dict[str, list[TaskSeconds]] = defaultdict(list)
        self.seconds = cache(self._seconds)
        arenas: dict[Program, np.ndarray] = {}

        def run(_: Executor, program: Program, *unused: Any) -> None:
            scratch = np.empty(program.scratch_bytes + 4096, np.uint8)
            scratch = scratch[-scratch.ctypes.data % 4096 :]
            self.runs[program.calls[0].kernel].append(simulation.time_tasks(program, scratch, ()))

        @contextmanager
        def hold(_: Executor, program: Program, addresses: Sequence[int], *unused: Any) -> Iterator:
            if program not in arenas:
                arenas[program] = _arena(program)
            if len(self.runs[NET]) < 2:
                self.runs[NET].append(simulation.time_tasks(program, arenas[program], addresses))
            yield arenas[program]

        with mock.patch.multiple(Executor, run=run, holding_arena=hold):
            segment()

    def _seconds(self, kernel: str, number: int, threads: int) -> float:
        return simulation.run_seconds(self.runs[kernel][number], threads)


class Replay:
    """One scan on a simulated machine: how long it takes, and on which groups."""

    def __init__(
        self, recording: Recording, segment: Callable[[], object], machine: Machine, grouped: bool
    ) -> None:
        self._recording, self._machine, self._clock = recording, machine, Clock()
        self._counts = defaultdict(itertools.count)
        self._random, self._windows_run = random.Random(0), Counter[Executor]()
        with ExitStack() as patches:
            for owner, replacements in self._replacements(grouped):
                patches.enter_context(mock.patch.multiple(owner, **replacements))
            segment()
            self._clock.sleep(0)
        self.seconds, self.groups = self._clock.now, len(self._windows_run)

    def _replacements(self, grouped: bool) -> Iterator[tuple[object, dict[str, Any]]]:
        machine, caches = self._machine, self._machine.core_groups()
        # A lambda is bound to the executor, which a bound method would not be.
        yield Executor, {"run": lambda *given: self._run(*given)}
        yield Executor, {"holding_arena": lambda *given: self._net(*given)}
        yield scheduling, {"threading": self._clock.threading()}
        yield hardware, {"core_groups": lambda: caches}
        yield hardware, {"memory_limit": lambda: machine.gibibytes << 30}
        yield hardware.system, {"allowed_cpus": lambda: frozenset(range(machine.cores))}
        if not grouped:
            yield inference, {"choose_groups": lambda _: [grouping.CoreGroup(machine.cores)]}

    def _threads(self, executor: Executor, program: Program) -> int:
        return min(executor.threads, self._machine.cores, program.useful_threads)

    def _run(self, executor: Executor, program: Program, *unused: Any) -> None:
        kernel, threads = program.calls[0].kernel, self._threads(executor, program)
        number = next(self._counts[kernel])
        self._clock.sleep(lambda: self._recording.seconds(kernel, number, threads))

    @contextmanager
    def _net(self, executor: Executor, program: Program, *unused: Any) -> Iterator[np.ndarray]:
        number, threads = min(self._windows_run[executor], 1), self._threads(executor, program)
        self._windows_run[executor] += 1
        pace = self._random.gauss(1, JITTER)
        self._clock.sleep(lambda: pace * self._recording.seconds(NET, number, threads))
        yield _arena(program)


def _arena(program: Program) -> np.ndarray:
    return pages.allocate(program.arena_bytes + program.scratch_bytes, "An arena")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--space", type=parse_sizes, default=(200, 512, 512))
    parser.add_argument("--patch", type=parse_sizes, default=(128, 128, 128))
    parser.add_argument("--overlap", type=float, default=0.5)
    options = parser.parse_args()
    volume = scan(options.space)
    windows = Windows.spread(options.space, options.patch, options.overlap)
    if len(windows) < 2:
        parser.error("the scan needs two windows or more, since the first only warms the arena")
    shape = (1, *options.patch)
    network = Ensemble(sw.compile(torch_net(WIDTHS), np.zeros((1, *shape), np.float32)), shape)

    @cache
    def on(cores: int) -> Callable[[], object]:
        return partial(segment_windows, network.with_threads(cores), volume, windows)

    recording = Recording(on(1))
    alone = Replay(recording, on(1), Machine(1, 1, 32), grouped=False).seconds
    totals = {
        kernel: sum(map(sum, itertools.chain(*runs))) for kernel, runs in recording.runs.items()
    }
    print(
        f"A SIMULATION of nnunet3d with {CLASSES} classes on {format_sizes(options.space)}, "
        f"in {len(windows)} windows of {format_sizes(options.patch)}.\n"
        f"Measured on one core: {recording.seconds(NET, 1, 1):.2f} s for a window, and for the "
        f"scan {totals['Blend']:.1f} s to blend and {totals['Decode']:.1f} s to label. "
        f"One core would take {alone:.0f} s.\n\n"
        "| cores | caches | GiB | groups | seconds | of linear | one window at a time | target |\n"
        "|---|---|---|---|---|---|---|---|"
    )
    is_met = True
    for machine in MACHINES:
        ours, single = (Replay(recording, on(machine.cores), machine, way) for way in (True, False))
        share, single_share = (alone / machine.cores / each.seconds for each in (ours, single))
        is_met &= share >= (machine.target or 0)
        print(
            f"| {machine.cores} | {machine.caches} | {machine.gibibytes} | {ours.groups} "
            f"| {ours.seconds:.2f} | {share:.0%} | {single_share:.0%} "
            f"| {f'{machine.target:.0%}' if machine.target else 'none'} |"
        )
    print(
        "\nLeft out: memory bandwidth, shared caches, slower clocks under load, and the system's "
        "time to free pages.\n"
        f"Assumed: {simulation.CALL_SECONDS * 1e6:.0f} us between calls, "
        f"{simulation.WAKE_SECONDS * 1e6:.0f} us to wake helpers, and windows that vary by "
        f"{JITTER:.0%}. All Python and NumPy time is serial."
    )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
