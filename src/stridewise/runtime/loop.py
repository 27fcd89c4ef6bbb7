"""The generated loop in which each thread of a run takes its tasks.

Each call's tasks are dealt into one contiguous share per thread. A thread works through its own
share, which keeps it on the same part of the image from layer to layer, and then takes from the
others. A call is over when its tasks are done, so a thread that is late or asleep blocks nobody.
Nor does the caller, while it is back in Python.
"""

from dataclasses import dataclass
from enum import IntEnum

from stridewise.codegen import (
    CACHE_LINE,
    Bool,
    Emitter,
    Index,
    Int,
    Kernel,
    Pointer,
    choose,
    maximum,
    minimum,
    system,
)
from stridewise.runtime.program import Column

LINE = CACHE_LINE // 8
CALL_STEP = 1 << 40
"""A share's counter holds the call that it is in, times this, plus the tasks taken from it."""

NO_TASK = -2
"""A number that no task's follows."""
LONGEST_CLAIM_CYCLES = 200_000
"""A thread claims short tasks together, since each claim waits for all its stores to land."""
SPINS_BEFORE_YIELDING = 200
CYCLES_PER_YIELD = 20_000
UNLIMITED_CYCLES = 1 << 62


class Field(IntEnum):
    """The words of a run's state. Those that change lie on cache lines of their own."""

    TABLE = 0
    CALLS = 1
    THREADS = 2
    CANCEL_ADDRESS = 3
    YIELD_ADDRESS = 4
    CALLER_CYCLES = 5
    """How much work thread 0 does before it returns to Python, so that signals are seen."""
    SCRATCH_ADDRESS = 6
    SCRATCH_BYTES = 7
    STOP = LINE
    DONE = 2 * LINE
    ACTIVE = 3 * LINE
    """How many threads are in the task loop."""
    HOLDERS = ACTIVE + 1
    """How many of a pool's helpers may still read this state."""
    SHARES = 4 * LINE
    """A cache line for each thread. The run's base addresses follow."""


@dataclass(frozen=True)
class TaskLoop(Kernel):
    """One thread's part in a run. It takes the run's state, and its task is the thread's number."""

    def emit(self, k: Emitter) -> None:
        state = system.argument_words(k)
        system.atomic_add(state + Field.ACTIVE.value, 1)
        with system.denormals_flushed(k):
            _Worker(k, state).work()
        system.atomic_add(state + Field.ACTIVE.value, -1)


@dataclass(frozen=True)
class OpenMPJob(Kernel):
    """An OpenMP thread's part in a run. OpenMP passes the arguments alone, with no task.

    They are the addresses of the run, of the task loop and of `omp_get_thread_num`.
    """

    def emit(self, k: Emitter) -> None:
        run, task_loop, thread_number = ((system.argument_words(k) + n).read() for n in range(3))
        number = call_function(k, thread_number) & 0xFFFF_FFFF  # it returns a 32-bit int
        with k.when(number < (system.pointer_to(run) + Field.THREADS.value).read()):
            join(k, task_loop, run, number)


def join(k: Emitter, task_loop: Index, run: Index, number: Index) -> None:
    """Call the task loop as the thread with this number, of the run at this address."""
    threads, scratch, scratch_bytes = (
        (system.pointer_to(run) + field.value).read()
        for field in (Field.THREADS, Field.SCRATCH_ADDRESS, Field.SCRATCH_BYTES)
    )
    bases = run + 8 * (Field.SHARES.value + threads * LINE)
    call_function(k, task_loop, run, bases, number, scratch + number * scratch_bytes)


def call_function(k: Emitter, code: Index, *words: Int) -> Index:
    """Call a C function of integers and pointers, and give the register that it returns in."""
    operands = (f"{Index.type} {word}" for word in words)
    return Index(k.function, k.function.call(system.pointer_to(code).name, Index.type, *operands))


class _Worker:
    """Emits the loop over the calls, and over the tasks of each."""

    def __init__(self, k: Emitter, state: Pointer) -> None:
        self.k, self.state = k, state
        self.threads = self.field(Field.THREADS).read()
        self.cancel = system.pointer_to(self.field(Field.CANCEL_ADDRESS).read())
        budget = choose(k.task > 0, UNLIMITED_CYCLES, self.field(Field.CALLER_CYCLES).read())
        self.cycles_left = k.variable(k.index(budget))

    def field(self, field: Field) -> Pointer:
        return self.state + field.value

    def must_leave(self) -> Bool:
        stopped = system.atomic_read(self.field(Field.STOP)) | system.atomic_read(self.cancel)
        return (stopped > 0) | (self.cycles_left.value < 0)

    def work(self) -> None:
        k = self.k
        table = system.pointer_to(self.field(Field.TABLE).read())
        tasks_so_far = k.variable(k.index(0))
        with k.section() as leave, k.range(self.field(Field.CALLS).read()) as call:
            row = table + call * len(Column)
            tasks_so_far.value += (row + Column.TASKS.value).read()
            with k.section() as skip, k.range(self.threads) as turn:
                skip(system.atomic_read(self.field(Field.DONE)) >= tasks_so_far.value)
                self.drain_share(call, row, (k.task + turn) % self.threads)
            self.wait_for(tasks_so_far.value)
            leave(self.must_leave())

    def drain_share(self, call: Int, row: Pointer, share: Int) -> None:
        k = self.k
        code, arguments, tasks, cycles = ((row + column.value).read() for column in Column)
        first, stop = tasks * share // self.threads, tasks * (share + 1) // self.threads
        counter = self.field(Field.SHARES) + share * LINE
        finished, previous = k.variable(k.index(0)), k.variable(k.index(NO_TASK))
        most = LONGEST_CLAIM_CYCLES // maximum(cycles, 1)
        with k.section(repeat=True) as leave:
            seen = system.atomic_read(counter)
            ticket = maximum(seen, call * CALL_STEP)
            task = first + (ticket - call * CALL_STEP)
            leave((task >= stop) | self.must_leave())
            # Half is left, so that the threads can finish together.
            count = maximum(minimum((stop - task) // 2, most), 1)
            with k.when(system.atomic_replace(counter, seen, ticket + count)):
                with k.range(task, task + count) as number:
                    follows = choose(previous.value + 1 < number, 0, 1)
                    system.call_kernel(k, code, system.pointer_to(arguments), number, follows)
                    previous.value = k.index(number)
                finished.value += count
                self.cycles_left.value -= cycles * count
        with k.when(finished.value > 0):
            system.atomic_add(self.field(Field.DONE), finished.value)

    def wait_for(self, tasks: Index) -> None:
        k = self.k
        spins = k.variable(k.index(0))
        with k.section(repeat=True) as leave:
            leave((system.atomic_read(self.field(Field.DONE)) >= tasks) | self.must_leave())
            spins.value += 1
            for patient in k.either(spins.value < SPINS_BEFORE_YIELDING):
                if patient:
                    system.pause(k)
                else:
                    system.call_plain(k, self.field(Field.YIELD_ADDRESS).read())
                    self.cycles_left.value -= CYCLES_PER_YIELD
