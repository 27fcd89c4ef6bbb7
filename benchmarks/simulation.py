"""What a simulation of many cores needs: task times, the runtime's dealing, and a clock."""

from __future__ import annotations

import ctypes
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from stridewise.codegen.system import BAD_INDEX_WORDS
from stridewise.runtime import Program

TaskSeconds = list[list[float]]
"""For each call of a program, the time of each task."""

CALL_SECONDS, WAKE_SECONDS = 5e-6, 100e-6
"""Assumed: for threads to go from one call to the next, and for helpers to join a run."""

_Kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)


def time_tasks(program: Program, arena: np.ndarray, addresses: Sequence[int]) -> TaskSeconds:
    """Runs a program on this thread, and gives the CPU time of each task."""
    words = np.array([0] * (BAD_INDEX_WORDS + 1) + [arena.ctypes.data, *addresses], np.int64)
    bases, scratch = words[BAD_INDEX_WORDS:].ctypes.data, arena.ctypes.data + program.arena_bytes
    seconds = []
    for call in program.calls:
        kernel, arguments = _Kernel(call.code), call.arguments.ctypes.data
        stamps = [time.thread_time()]
        for task in range(call.tasks):
            kernel(arguments, bases, task, scratch, task > 0)
            stamps.append(time.thread_time())
        seconds.append(np.diff(stamps).tolist())
    return seconds


def run_seconds(calls: TaskSeconds, threads: int) -> float:
    """How long a run takes on this many threads."""
    if threads == 1:
        return sum(map(sum, calls))
    return WAKE_SECONDS + sum(CALL_SECONDS + call_seconds(tasks, threads) for tasks in calls)


def call_seconds(tasks: Sequence[float], threads: int) -> float:
    """Deals the tasks by the rule of `runtime/loop.py`, which itself is generated code.

    Each thread works through its own contiguous share, and then through the following ones.
    """
    cuts = [len(tasks) * share // threads for share in range(threads + 1)]
    shares = [iter(tasks[start:stop]) for start, stop in itertools.pairwise(cuts)]
    free = [(0.0, thread, thread) for thread in range(threads)]  # when, who, and at which share
    for _ in tasks:
        now, thread, share = free[0]
        while (seconds := next(shares[share], None)) is None:
            share = (share + 1) % threads
        heapq.heapreplace(free, (now + seconds, thread, share))
    return max(free)[0]


class Clock:
    """Runs real threads one at a time, in the order of a simulated time.

    Whatever a thread really executes takes its CPU time, and keeps every other thread from
    executing, as under the GIL. Only what they `sleep` through overlaps.
    """

    def __init__(self) -> None:
        self.now = self._gil_free_at = 0.0
        self._ready: list[tuple[float, int, threading.Semaphore]] = []
        self._waiting: list[threading.Semaphore] = []
        self._order, self._resumed = itertools.count(), time.thread_time()

    def threading(self) -> SimpleNamespace:
        """A stand-in for the module `threading`, whose threads and conditions use this clock."""
        replaced = {"Thread": self._thread, "Condition": lambda lock: self}
        return SimpleNamespace(**{**vars(threading), **replaced, "RLock": nullcontext})

    def sleep(self, seconds: float | Callable[[], float]) -> None:
        """Lets time pass. The work of finding out how much is not counted."""
        start, baton = self._charge(), threading.Semaphore(0)
        self._wake_at(start + (seconds() if callable(seconds) else seconds), baton)
        self._pass_on()
        self._resume(baton)

    def wait_for(self, holds: Callable[[], bool], timeout: float | None = None) -> bool:
        while not holds():
            self._charge()
            self._waiting.append(baton := threading.Semaphore(0))
            self._pass_on()
            self._resume(baton)
        return True

    def notify_all(self) -> None:
        while self._waiting:
            self._wake_at(self.now, self._waiting.pop(0))

    def _thread(self, target: Callable[..., None], args: tuple, **options: object) -> object:
        baton, ended = threading.Semaphore(0), threading.Event()

        def live() -> None:
            self._resume(baton)
            target(*args)
            ended.set()
            self.notify_all()
            self._charge()
            self._pass_on()

        def start() -> None:
            self._wake_at(self.now, baton)
            threading.Thread(target=live, **options).start()

        return SimpleNamespace(start=start, join=lambda: self.wait_for(ended.is_set))

    def _charge(self) -> float:
        """Counts what this thread has executed since it resumed, and gives when that ends."""
        self._gil_free_at = max(self.now, self._gil_free_at) + time.thread_time() - self._resumed
        return self._gil_free_at

    def _wake_at(self, when: float, baton: threading.Semaphore) -> None:
        heapq.heappush(self._ready, (when, next(self._order), baton))

    def _pass_on(self) -> None:
        self.now, _, baton = heapq.heappop(self._ready)
        baton.release()

    def _resume(self, baton: threading.Semaphore) -> None:
        baton.acquire()
        self._resumed = time.thread_time()
