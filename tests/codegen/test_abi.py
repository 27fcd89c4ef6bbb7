"""Code for each system keeps that system's rules, as far as this machine can show."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest

from harness import check, noise
from stridewise.codegen import Kernel, Routine, default_target, host_targets, jit, system
from stridewise.codegen.target import INSTRUCTION_SETS
from stridewise.graph import Conv, Softmax

FRAME_WORDS = 32 << 10


@dataclass(frozen=True)
class LargeFrame(Kernel):
    """Passes its task's number through the far end of a stack frame of many pages."""

    def emit(self, k):
        frame, words = k.stack(FRAME_WORDS, "int64"), system.argument_words(k)
        (frame + words.read()).write(k.task)
        words.write((frame + (words + 1).read()).read())


def test_a_new_thread_can_run_a_kernel_with_a_large_frame(target):
    address = jit.address_of(Routine(LargeFrame(), (), target.isa))
    kernel, words = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(address), np.zeros(2, np.int64)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(kernel, words.ctypes.data, 0, 41, 0, 0).result()
    assert words[0] == 41


@pytest.mark.parametrize("isa", INSTRUCTION_SETS, ids=lambda isa: isa.name)
def test_on_windows_a_large_frame_grows_in_small_steps_and_without_a_call(isa):
    code = jit.assembly(Routine(LargeFrame(), (), replace(isa, system="win32")))
    assert ("subq\t$2048, %rsp" if isa.architecture == "x86_64" else "sp, sp, #2048") in code
    assert "chkstk" not in code


@pytest.mark.skipif(sys.platform != "linux", reason="Linux and macOS call functions alike")
def test_mach_o_code_loads_and_runs():
    target = default_target()
    on_a_mac = replace(target, isa=replace(target.isa, system="darwin"))
    check(Softmax(1), noise(3, 37), target=on_a_mac)
    conv = Conv((1, 1), (1, 1), (1, 1), (1, 1))
    check(conv, noise(1, 3, 19, 23), noise(20, 3, 3, 3), target=on_a_mac)
    assert any(routine.isa.system == "darwin" for routine in jit.loaded_routines())


def test_the_architecture_is_that_of_the_process_and_not_of_the_machine(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "RISCV64")
    assert host_targets.__wrapped__() == host_targets()
