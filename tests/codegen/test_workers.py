"""Worker processes share the compiling, and whatever befalls them, the caller gets its code."""

import logging
import os
import subprocess
import sys
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from processes import on_linux, python
from stridewise.codegen import Kernel, Routine, backend, default_target, jit, workers


@dataclass(frozen=True)
class Fill(Kernel):
    value: int
    nonce: str

    def emit(self, k):
        k.scratch.store(k.splat(self.value))


def new_routines(count=2 * jit.ROUTINES_PER_PROCESS):
    return [Routine(Fill(n, uuid.uuid4().hex), (), default_target().isa) for n in range(count)]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def spawned(monkeypatch, own_cache):
    """The processes that the test starts. By its end, each must have been reaped."""
    processes, spawn = [], workers._spawn
    monkeypatch.setattr(workers, "_spawn", lambda: processes.append(spawn()) or processes[-1])
    yield processes
    assert all(process.returncode is not None for process in processes)
    assert not jit._from_workers


def test_a_worker_makes_the_same_code_and_spares_this_process(spawned, monkeypatch, capfd):
    routines = new_routines()
    with jit.compiling_ahead(routines, threads=2):
        wait_until(lambda: len(jit._from_workers) == len(routines))
        first = routines[0]
        assert jit._from_workers[first] == jit.object_code(
            first, jit._symbol(first, jit._key(first))
        )
        monkeypatch.delattr(backend, "object_code")
        assert len({jit.address_of(routine) for routine in routines}) == len(routines)
    assert len(spawned) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("routines", "threads", "expected"), [(11, 8, 0), (60, 1, 0), (60, 3, 2), (18, 8, 2)]
)
def test_workers_keep_to_the_work_and_the_thread_limit(spawned, routines, threads, expected):
    with jit.compiling_ahead(new_routines(routines), threads) as count:
        assert count == expected
    assert len(spawned) == expected


def test_a_warm_cache_starts_none(spawned, monkeypatch):
    routines = new_routines()
    for routine in routines:
        jit.address_of(routine)
    monkeypatch.setattr(jit, "_addresses", {})
    with jit.compiling_ahead(routines, threads=2):
        pass
    assert spawned == []


@pytest.mark.parametrize(
    ("name", "value"), [("frozen", True), ("executable", "/opt/viewer"), ("executable", None)]
)
def test_an_app_is_never_started_again(spawned, monkeypatch, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    with jit.compiling_ahead(new_routines(), threads=2) as count:
        assert count == 0


@pytest.mark.parametrize("mishap", ["kill", "suspend"])
def test_a_worker_that_dies_or_stalls_holds_nothing_up(spawned, mishap):
    routines = new_routines()
    with jit.compiling_ahead(routines, threads=2):
        wait_until(lambda: spawned)
        getattr(psutil.Process(spawned[0].pid), mishap)()
        assert all(map(jit.address_of, routines))


def test_a_pipe_that_outlives_its_worker_holds_nothing_up(spawned, monkeypatch):
    (reading, writing), spawn, asked = os.pipe(), workers._spawn, threading.Event()

    def with_held_pipe():
        process = spawn()
        process.stdout.close()
        process.stdout = os.fdopen(reading, "rb")
        return process

    load = workers.pickle.load
    monkeypatch.setattr(workers.pickle, "load", lambda file: asked.set() or load(file))
    monkeypatch.setattr(workers, "_spawn", with_held_pipe)
    monkeypatch.setattr(workers, "LONGEST_WAIT_SECONDS", 0.01)
    with jit.compiling_ahead(new_routines(), threads=2):
        wait_until(asked.is_set)
    (stuck,) = (each for each in threading.enumerate() if isinstance(each, workers._Worker))
    was_reaped = spawned[0].returncode is not None
    os.close(writing)
    stuck.join()
    assert was_reaped


def test_a_worker_that_cannot_start_is_logged(spawned, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    routines = new_routines()
    with caplog.at_level(logging.INFO), jit.compiling_ahead(routines, threads=2):
        wait_until(lambda: "worker failed" in caplog.text)
        assert all(map(jit.address_of, routines))


def test_ctrl_c_leaves_no_worker(spawned):
    with pytest.raises(KeyboardInterrupt), jit.compiling_ahead(new_routines(), threads=2):
        wait_until(lambda: spawned)
        raise KeyboardInterrupt
    assert not psutil.pid_exists(spawned[0].pid)


FOLDERS = [str(Path(__file__).parents[1] / name) for name in ("codegen", "support")]
PRELUDE = f"""
import multiprocessing, os, signal, sys, psutil
sys.path[:0] = {FOLDERS}
from test_workers import jit, new_routines, wait_until
routines = new_routines()
"""


@on_linux
def test_a_daemonic_process_may_have_workers_and_fork_beside_them():
    script = """
def compile_and_fork():
    with jit.compiling_ahead(routines, threads=2):
        wait_until(lambda: jit._from_workers)
        child = os.fork()
        assert all(map(jit.address_of, routines))
    if child:
        assert os.waitpid(child, 0)[1] == 0
        print(psutil.Process().children())

daemon = multiprocessing.get_context("fork").Process(target=compile_and_fork, daemon=True)
daemon.start()
daemon.join()
"""
    assert python(PRELUDE + script).stdout.strip() == "[]"


@on_linux
def test_a_worker_ends_when_its_parent_is_killed():
    script = """
with jit.compiling_ahead(new_routines(500), threads=2):
    wait_until(lambda: jit._from_workers)
    print(psutil.Process().children()[0].pid, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    worker = int(python(PRELUDE + script, status=-9).stdout)

    def has_ended():
        try:
            return psutil.Process(worker).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


def test_a_script_without_a_main_guard_compiles_a_model_with_workers(tmp_path, own_cache):
    script = """
import numpy as np, stridewise as sw
from onnx_models import parse

print("started")
jit.ROUTINES_PER_PROCESS = 1
net = parse("net (float[4, 9] x) => (float[4, 9] y, float[4, 9] z) { y = Softmax(x) z = Relu(x) }")
seen = []

def progress(done, total):
    wait_until(lambda: seen or jit._from_workers)
    seen.append(done)

y, z = sw.compile(net, threads=2, progress=progress)(np.ones((4, 9), np.float32))
assert np.allclose(y, 1 / 9) and (z == 1).all()
print(seen, psutil.Process().children())
"""
    (tmp_path / "script.py").write_text(PRELUDE + script)
    ended = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("started\n[1, 2] []\n", "")
