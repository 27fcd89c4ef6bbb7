"""Processes that run LLVM beside this one, since llvmlite lets only one thread in at a time.

A worker is a new interpreter that runs `backend.py`. It neither forks this process nor imports its
main module. Nobody ever waits for a worker's answer, so one that dies or stalls costs only time.
"""

import logging
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

import llvmlite

from stridewise.base import forking
from stridewise.codegen import backend

Compile = Callable[[str, backend.Machine], bytes]

LONGEST_WAIT_SECONDS = 5.0
"""For a killed worker's thread. Another process, such as its console, may keep the pipes open."""

# A worker stays away from the terminal, so that Ctrl-C reaches only its parent.
if sys.platform == "win32":
    _DETACHED: dict[str, Any] = {"creationflags": subprocess.CREATE_NO_WINDOW}
else:
    _DETACHED: dict[str, Any] = {"start_new_session": True}

_log = logging.getLogger(__name__)


def can_start() -> bool:
    """Whether `sys.executable` is Python. In a frozen app or an embedding host, it is the app."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not getattr(sys, "frozen", False) and Path(backend.__file__).is_file()


@contextmanager
def running(count: int, feed: Callable[[Compile], None]) -> Iterator[None]:
    """Start so many workers, each with a thread that calls `feed`. None outlasts the block."""
    workers = [_Worker(feed) for _ in range(count)]
    try:
        with suppress(RuntimeError):  # The system has refused a thread.
            for worker in workers:
                worker.start()
        yield
    finally:
        for worker in workers:
            worker.stop()
        for worker in filter(_Worker.is_alive, workers):
            worker.reap()


class _Worker(threading.Thread):
    """A process, and the thread that owns it. Ctrl-C cannot interrupt such a thread's cleanup."""

    def __init__(self, feed: Callable[[Compile], None]) -> None:
        super().__init__(name="stridewise-compile", daemon=True)
        self._feed, self._is_wanted = feed, True
        self._process: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        if sys.platform != "win32":  # Writing to a dead worker must not kill the application.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        try:
            with _spawn() as self._process:
                try:
                    self._feed(self._compile)
                finally:
                    self._process.kill()
        except Exception:  # If a kernel is at fault, the caller meets the same error.
            if self._is_wanted:
                _log.info("A compile worker failed. This process does its work.", exc_info=True)

    def stop(self) -> None:
        self._is_wanted = False
        if self._process:
            self._process.kill()

    def reap(self) -> None:
        """Wait for a stopped worker. A thread that is stuck on a pipe cannot reap its process."""
        self.join(LONGEST_WAIT_SECONDS)
        if self._process:
            self._process.wait()

    def _compile(self, source: str, machine: backend.Machine) -> bytes:
        if not (self._is_wanted and self._process):
            raise EOFError("the worker has been stopped")
        requests, answers = (
            cast(IO[bytes], p) for p in (self._process.stdin, self._process.stdout)
        )
        pickle.dump((source, machine), requests)
        requests.flush()
        return cast(bytes, pickle.load(answers))


@forking.held_off()  # A forked child would keep open a pipe whose end `Popen` waits for.
def _spawn() -> subprocess.Popen[bytes]:
    """Start a worker that ignores Python's environment variables, `.pth` files and site hooks."""
    # Without the parent's bytecode, it would compile llvmlite's Python at every start.
    bytecode = ["-X", f"pycache_prefix={sys.pycache_prefix}"] if sys.pycache_prefix else []
    script = [backend.__file__, str(Path(llvmlite.__file__).parents[1])]
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-B", *bytecode, *script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        **_DETACHED,
    )
