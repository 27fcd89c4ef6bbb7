"""The task loop: every task once and in order, and what happens when a run is disturbed."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from harness import build, channels_last, noise, run_graph
from random_graphs import random_graph
from stridewise import Cancel, Cancelled
from stridewise.codegen import Kernel, default_target, system
from stridewise.graph import Conv, ConvTranspose, Elementwise, GroupNorm, LayerNorm, Reduce
from stridewise.kernels.machine import COSTS
from stridewise.lowering.launch import Launch, PlannedCall
from stridewise.lowering.link import link
from stridewise.lowering.views import Buffer, View
from stridewise.runtime import Executor
from stridewise.runtime import executor as executor_module
from stridewise.runtime.program import FIRST_ARRAY_BASE

THREAD_COUNTS = [1, 2, 3, 7, 64]
TICKET_CYCLES = 10_000
ENDLESS = 1 << 38
"""Tasks that would take hours."""


@dataclass(frozen=True)
class Ticket(Kernel):
    """Each task adds 1 to its own cell, notes how many had finished before it, and finishes."""

    def emit(self, k, finished, cells, first):
        cell = cells.at((first + k.task) % cells.shape[0])
        system.atomic_add(cell, 1)
        (cell + 1).write(system.atomic_read(finished.origin))
        system.atomic_add(finished.origin, 1)


class Tickets:
    def __init__(self, tasks_by_call):
        self.firsts = np.cumsum([0, *tasks_by_call]).tolist()
        self.finished = np.zeros(1, np.int64)
        self.cells = np.zeros((min(self.firsts[-1], 1 << 16), 2), np.int64)
        views = {
            "finished": View(Buffer(FIRST_ARRAY_BASE), "int64", (1,), (1,)),
            "cells": View(Buffer(FIRST_ARRAY_BASE + 1), "int64", self.cells.shape, (2, 1)),
        }
        calls = [
            PlannedCall(
                "ticket",
                [Launch(Ticket(), {**views, "first": first}, tasks, TICKET_CYCLES * tasks)],
            )
            for first, tasks in zip(self.firsts, tasks_by_call, strict=False)
        ]
        self.program = link(calls, default_target())

    def run(self, executor, cancel=None):
        executor.run(self.program, [self.finished.ctypes.data, self.cells.ctypes.data], cancel)

    def once_running(self, action):
        def watch():
            while not self.finished[0]:
                time.sleep(1e-3)
            action()

        threading.Thread(target=watch, daemon=True).start()

    def assert_at_rest(self):
        done = self.finished[0]
        assert self.cells[:, 0].sum() == done
        time.sleep(0.02)
        assert self.finished[0] == done


def check_tickets(executor):
    tickets = Tickets([1, 500, 2, 1, 63, 64, 65, 3, 1000] * 5)
    tickets.run(executor)
    assert (tickets.cells[:, 0] == 1).all()
    for first in tickets.firsts[:-1]:
        assert tickets.cells[first:, 1].min() >= first, "a call began before the last had ended"


@pytest.mark.parametrize("threads", THREAD_COUNTS)
def test_each_task_runs_once_and_calls_keep_their_order(threads):
    executor = Executor(threads)
    for _ in range(10):
        check_tickets(executor)


@dataclass(frozen=True)
class Relay(Kernel):
    """Each task notes whether it `follows`, and what it finds in scratch, and leaves its number."""

    def emit(self, k, notes, first):
        baton, note = k.scratch.cast("int64"), notes.at(first + k.task)
        note.write(k.follows)
        (note + 1).write(baton.read())
        baton.write(first + k.task)


@pytest.mark.parametrize("threads", THREAD_COUNTS)
def test_a_task_follows_only_on_the_scratch_of_the_one_before(threads):
    notes = np.zeros((3000, 2), np.int64)
    view = View(Buffer(FIRST_ARRAY_BASE), "int64", notes.shape, (2, 1))
    launches = (Launch(Relay(), {"notes": view, "first": n}, 1000, 1e7, 8) for n in (0, 1000, 2000))
    program = link([PlannedCall("relay", [each]) for each in launches], default_target())
    Executor(threads).run(program, [notes.ctypes.data])
    (following,) = notes[:, 0].nonzero()
    assert (notes[following, 1] == following - 1).all()
    assert not notes[::1000, 0].any()
    assert len(following) == 2997 if threads == 1 else len(following) > 1000


def test_helpers_that_get_no_core_hold_nothing_up():
    late = []
    helpers = SimpleNamespace(offer=late.append, dismiss=lambda run: None)
    tickets = Tickets([1, 500, 63])
    executor = Executor(64)
    executor.team = lambda: (64, helpers)
    tickets.run(executor)
    (run,) = late
    run.loop(run.address, 0, 1, 0)  # with no bases and no scratch, since it is to touch neither
    assert (tickets.cells[:, 0] == 1).all()


@pytest.mark.parametrize("threads", [1, 3])
def test_cancelling_stops_every_thread_and_leaves_the_executor_usable(threads):
    executor, tickets, token = Executor(threads), Tickets([ENDLESS]), Cancel()
    tickets.once_running(token.set)
    with pytest.raises(Cancelled):
        tickets.run(executor, token)
    tickets.assert_at_rest()
    check_tickets(executor)


def test_a_token_that_is_already_set_starts_nothing():
    tickets, token = Tickets([100]), Cancel()
    token.set()
    with pytest.raises(Cancelled):
        tickets.run(Executor(2), token)
    assert not tickets.finished[0]


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c(threads):
    executor, tickets = Executor(threads), Tickets([ENDLESS])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tickets.once_running(lambda: signal.raise_signal(signal.SIGINT))
            tickets.run(executor)
    finally:
        signal.signal(signal.SIGINT, previous)
    tickets.assert_at_rest()
    check_tickets(executor)


def test_ctrl_c_is_looked_for_after_a_bounded_amount_of_work(monkeypatch):
    """It goes by the estimate in cycles, of which a slow core does 200 million in 200 ms."""
    tickets, work, counts = Tickets([100_000]), executor_module._RunState.work, [0]
    monkeypatch.setattr(
        executor_module._RunState,
        "work",
        lambda *a: (work(*a), counts.append(int(tickets.finished[0]))),
    )
    tickets.run(Executor(1))
    assert counts[-1] == 100_000
    assert np.diff(counts).max() * TICKET_CYCLES + COSTS.longest_task < 200e6


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_in_the_middle_of_a_run_has_working_threads():
    executor, tickets, token = Executor(3), Tickets([ENDLESS]), Cancel()
    child = multiprocessing.get_context("fork").Process(target=check_tickets, args=(executor,))
    tickets.once_running(lambda: (child.start(), token.set()))
    with pytest.raises(Cancelled):
        tickets.run(executor, token)
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_callers_share_an_executor():
    executor = Executor(3)
    with ThreadPoolExecutor(4) as callers:
        assert len(list(callers.map(check_tickets, [executor] * 40))) == 40


def test_an_endless_run_does_not_hold_up_another():
    executor, tickets, token = Executor(2), Tickets([ENDLESS]), Cancel()
    with ThreadPoolExecutor(1) as caller:
        endless = caller.submit(tickets.run, executor, token)
        try:
            check_tickets(executor)
        finally:
            token.set()
        assert isinstance(endless.exception(), Cancelled)


def test_denormals_are_flushed_on_every_thread_and_only_during_a_run(target):
    arrays = np.full(1 << 20, 1e-40, np.float32), np.full(1, 1e30, np.float32)
    (product,), program = run_graph(build(Elementwise("multiply"), arrays), arrays, target=target)
    assert program.useful_threads > 1
    assert not product.any()
    np.testing.assert_allclose(arrays[0][:9] * arrays[1], 1e-10, rtol=1e-4)
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_the_thread_count_changes_no_bit():
    def net(b, x):
        conv = Conv((1, 1), (1, 1), (1, 1), (1, 1))
        x = b.add(conv, x, b.constant(noise(40, 24, 3, 3)))
        x = b.add(GroupNorm(4, 1e-5), x, b.constant(noise(40)), b.constant(noise(40, seed=1)))
        x = b.add(LayerNorm((1,), 1e-5), x)
        return x, b.add(Reduce("sum", (0, 2, 3)), x), b.add(Reduce("mean", (0, 1, 2, 3)), x)

    x = channels_last(noise(2, 24, 90, 101))
    assert_the_same_bits(build(net, [x]), [x])


def test_nor_in_a_3d_net_with_depthwise_and_transposed_layers():
    def net(b, x):
        ones, twos, zeros = (1, 1, 1), (2, 2, 2), (0, 0, 0)
        x = b.add(Conv(ones, ones, ones, ones), x, b.constant(noise(24, 1, 3, 3, 3)))
        x = b.add(Conv(ones, ones, zeros, zeros), x, b.constant(noise(96, 24, 1, 1, 1)))
        x = b.add(Conv(twos, ones, ones, ones, 96), x, b.constant(noise(96, 1, 3, 3, 3)))
        x = b.add(ConvTranspose(twos, ones, zeros, zeros), x, b.constant(noise(96, 21, 2, 2, 2)))
        return b.add(GroupNorm(0, 1e-5), x, b.constant(noise(21)), b.constant(noise(21, seed=1)))

    x = noise(1, 1, 24, 40, 40)
    assert_the_same_bits(build(net, [x]), [x])


@pytest.mark.parametrize("seed", range(4))
def test_nor_in_a_random_graph(seed):
    assert_the_same_bits(*random_graph(seed))


def assert_the_same_bits(graph, arrays):
    runs = [run_graph(graph, arrays, threads=threads)[0] for threads in THREAD_COUNTS]
    assert len({b"".join(output.tobytes() for output in outputs) for outputs in runs}) == 1
