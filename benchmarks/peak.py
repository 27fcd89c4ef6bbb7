"""The rate of float32 multiply-adds that this CPU sustains: the yardstick of the benchmarks."""

import time
from dataclasses import dataclass

import numpy as np

from stridewise.codegen import Emitter, Kernel, Routine, default_target, jit
from stridewise.runtime.executor import Executor
from stridewise.runtime.program import Call, Program

CHAINS = 12
STEPS = 100_000


@dataclass(frozen=True)
class MultiplyAdds(Kernel):
    def emit(self, k: Emitter) -> None:
        factor = k.scratch.load()
        sums = [k.variable(k.splat(chain)) for chain in range(CHAINS)]
        with k.range(STEPS):
            for total in sums:
                total.value = total.value.fma(factor, factor)
        for chain, total in enumerate(sums, start=1):
            (k.scratch + chain * k.lanes).store(total.value)


def measure_flops(threads: int) -> float:
    """The best of several short runs, in operations per second."""
    target, tasks = default_target(), 100 * threads
    flops = 2 * target.lanes * CHAINS * STEPS * tasks
    code = jit.address_of(Routine(MultiplyAdds(), (), target.isa))
    cycles = CHAINS * STEPS * tasks / 2
    call = Call((), "peak", "", flops, tasks, cycles, False, (), code, np.zeros(1, np.int64))
    program, executor = Program((call,), 0, 4096, 0, ()), Executor(threads)

    def seconds() -> float:
        start = time.perf_counter()
        executor.run(program, ())
        return time.perf_counter() - start

    return flops / min(seconds() for _ in range(15))
