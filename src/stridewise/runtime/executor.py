"""Runs programs on threads, in arenas that it keeps from one run to the next."""

import functools
import struct
import threading
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from stridewise.base.cancel import Cancel
from stridewise.base.errors import Cancelled, InputError
from stridewise.codegen import system
from stridewise.runtime import pages
from stridewise.runtime.loop import LINE, UNLIMITED_CYCLES, Field
from stridewise.runtime.program import ARENA_BASE, Program
from stridewise.runtime.threads import YIELD_ADDRESS, Helpers, entry_points, shared_pool

CYCLES_BETWEEN_SIGNAL_CHECKS = 100_000_000
MOST_SPARE_BYTES = 64 << 20
"""The most by which an arena grows beyond need. Pages that no run touches take no memory."""

_NEVER = Cancel()
_DONE, _ACTIVE, _STOP, _SHARES = map(int, (Field.DONE, Field.ACTIVE, Field.STOP, Field.SHARES))


@functools.lru_cache(256)
def _layout(threads: int, arrays: int) -> struct.Struct:
    """The layout of a run's state: fixed fields, counters at zero, and base addresses."""
    zeros = _SHARES + threads * LINE - _STOP + ARENA_BASE
    return struct.Struct(f"{_STOP}q{8 * zeros}x{1 + arrays}q")


class _Arena:
    def __init__(self, size: int) -> None:
        self.memory = pages.allocate(size, "Working memory for this input")
        self.size, self.address = size, self.memory.ctypes.data


class Executor:
    """Runs programs. Any number of Python threads may do so at once, each in its own arena.

    Each run also has helper threads of its own. On Linux, `cores` confines those to the logical
    CPUs with these numbers. The caller's affinity is left alone.
    """

    def __init__(self, threads: int, cores: Iterable[int] | None = None) -> None:
        self.threads = threads
        self._pool = shared_pool(threads, None if cores is None else frozenset(cores))
        self._idle: list[_Arena] = []
        self.outputs = pages.Recycler("An output")

    def team(self) -> tuple[int, Helpers]:
        """The most threads that the next run may use, and where they come from."""
        return self.threads, self._pool

    def run(self, program: Program, addresses: Sequence[int], cancel: Cancel | None = None) -> None:
        """Run a program on the arrays at these addresses: its inputs, and then its outputs."""
        self._idle.append(self._run(program, addresses, cancel))

    @contextmanager
    def holding_arena(
        self, program: Program, addresses: Sequence[int], cancel: Cancel | None = None
    ) -> Iterator[pages.Bytes]:
        """Run a program whose outputs stay in its arena, which is kept until the block ends."""
        arena = self._run(program, addresses, cancel)
        yield arena.memory
        self._idle.append(arena)

    def profile(self, program: Program, addresses: Sequence[int]) -> list[float]:
        """Run the program, and give the seconds that each call took."""
        arena = self._run(program, addresses, None)  # first touches are slow
        (most, helpers), seconds = self.team(), []
        threads = min(most, program.useful_threads)
        for step in [replace(program, calls=(call,)) for call in program.calls]:
            start = time.perf_counter()
            _RunState(step, arena, addresses, threads, _NEVER, helpers).finish()
            seconds.append(time.perf_counter() - start)
        self._idle.append(arena)
        return seconds

    def release(self) -> None:
        self._idle.clear()
        self.outputs.clear()

    def _run(self, program: Program, addresses: Sequence[int], cancel: Cancel | None) -> _Arena:
        most, helpers = self.team()
        threads = min(most, program.useful_threads)
        arena = self._take_arena(program.arena_bytes + threads * program.scratch_bytes)
        _RunState(program, arena, addresses, threads, cancel or _NEVER, helpers).finish()
        return arena

    def _take_arena(self, size: int) -> _Arena:
        try:
            arena = self._idle.pop()
        except IndexError:
            return _Arena(size)
        if arena.size >= size:
            return arena
        # Shapes that grow a little on each call must not pay for fresh pages each time.
        size = max(size, arena.size + min(arena.size // 2, MOST_SPARE_BYTES))
        del arena  # before its successor takes up room
        return _Arena(size)


class _RunState:
    """What the threads of one run share. A helper that comes after the end finds no work left."""

    def __init__(
        self,
        program: Program,
        arena: _Arena,
        addresses: Sequence[int],
        threads: int,
        cancel: Cancel,
        helpers: Helpers,
    ) -> None:
        self.program, self.threads, self.cancel, self.helpers = program, threads, cancel, helpers
        self.scratch, self.loop = arena.address + program.arena_bytes, entry_points().task_loop
        self.referenced: object = program.table, cancel
        words = _layout(threads, len(addresses)).pack(
            program.table_address,
            len(program.calls),
            threads,
            cancel.address,
            YIELD_ADDRESS,
            CYCLES_BETWEEN_SIGNAL_CHECKS,
            self.scratch,
            program.scratch_bytes,
            arena.address,
            *addresses,
        )
        self.state = array("q", words)
        self.address, self.bases = self.state.buffer_info()[0], _SHARES + threads * LINE

    def work(self) -> None:
        """Take tasks as thread 0, until the run ends or it is time to look for signals."""
        self.loop(self.address, self.address + 8 * self.bases, 0, self.scratch)

    def finish(self) -> None:
        """Work until all tasks are done."""
        try:
            if self.threads > 1:
                self.helpers.offer(self)
            self.work()
            while self.state[_DONE] != self.program.tasks:
                if self.cancel.is_set():
                    raise Cancelled("The run was cancelled.")
                if threading.get_ident() != threading.main_thread().ident:
                    # Only the main thread handles signals, so this one need not wait for the GIL.
                    self.state[Field.CALLER_CYCLES] = UNLIMITED_CYCLES
                self.work()
            if self.state[self.bases - 1]:
                raise self._bad_index()
        except BaseException:
            self._drain()
            raise
        finally:
            if self.threads > 1:
                self.helpers.dismiss(self)

    def _bad_index(self) -> InputError:
        call, index, size = self.state[self.bases - system.BAD_INDEX_WORDS : self.bases]
        where = "".join(f" in layer {name!r}" for name in self.program.calls[call].layers[-1:])
        return InputError(f"The index {index}{where} lies outside an axis of size {size}.")

    def _drain(self) -> None:
        """Wait for the running tasks, which still use the arena and the caller's arrays."""
        self.state[_STOP] = 1
        while True:
            try:
                self.work()  # leaves at once; its atomics order the write above before the read
                if not self.state[_ACTIVE]:
                    return
                time.sleep(1e-4)
            except KeyboardInterrupt:
                continue  # a second Ctrl-C must not free memory under a task
