"""The generated code in which helper threads wait for runs, and through which they are given one.

Each helper has a mailbox. A caller puts its run's address there, and the helper takes it out. A
helper with an empty mailbox lingers briefly, and then sleeps on a lock. None of that needs the GIL.

Nobody waits for a helper to arrive or to leave, so one may reach a run that has ended. A run
therefore counts the mailboxes and helpers that hold its address, and is kept until none does.
"""

from dataclasses import dataclass
from enum import IntEnum

from stridewise.codegen import Emitter, Index, Int, Kernel, Pointer, minimum, system
from stridewise.runtime.loop import LINE, Field, call_function, join

LINGERING_YIELDS = 1000
"""How long a helper stays awake for the next run: a few times as long as waking it takes.
That spans the gap between two calls, even when a net has pushed Python out of the caches."""

WAKES_PER_THREAD = 4
"""Threads wake each other in a tree, so that the caller does not make a system call for each."""


class Header(IntEnum):
    """The words in the first cache line of a team's memory. Line `n` is helper `n`'s mailbox."""

    STARTED = 0
    """How many helpers the team has."""
    TASK_LOOP = 1
    YIELD = 2
    ACQUIRE_LOCK = 3
    RELEASE_LOCK = 4


class Mailbox(IntEnum):
    """The words of a helper's mailbox."""

    RUN = 0
    ASLEEP = 1
    """1 from just before the helper sleeps. Another thread that clears it must release the lock."""
    LOCK = 2


@dataclass(frozen=True)
class OfferRun(Kernel):
    """Gives a run to a team's helpers. It takes the team's memory, and its task is the run."""

    def emit(self, k: Emitter) -> None:
        team, run = _Team(k), k.task
        helpers = minimum(_field(run, Field.THREADS).read() - 1, team.header(Header.STARTED))
        system.atomic_add(_field(run, Field.HOLDERS), helpers)
        # Backwards, so that a helper has the run before the one that is to wake it does.
        with k.range(helpers) as turn:
            missed = _exchange(k, team.mailbox(helpers - turn, Mailbox.RUN), run)
            with k.when(missed > 0):
                system.atomic_add(_field(missed, Field.HOLDERS), -1)
        team.wake_children(0, run)


@dataclass(frozen=True)
class HelperLoop(Kernel):
    """A helper's whole life. It takes the team's memory, and its task is the helper's number."""

    def emit(self, k: Emitter) -> None:
        team, number = _Team(k), k.task
        offered = team.mailbox(number, Mailbox.RUN)
        with k.section(repeat=True):
            with k.section() as leave, k.range(LINGERING_YIELDS):
                leave(system.atomic_read(offered) > 0)
                system.call_plain(k, team.header(Header.YIELD))
            run = _exchange(k, offered, 0)
            for has_run in k.either(run > 0):
                if has_run:
                    team.wake_children(number, run)
                    join(k, team.header(Header.TASK_LOOP), run, number)
                    system.atomic_add(_field(run, Field.HOLDERS), -1)
                else:
                    team.sleep(number)


class _Team:
    """Emits the code that reads a team's memory, and that puts its helpers to sleep and back."""

    def __init__(self, k: Emitter) -> None:
        self.k, self.words = k, system.argument_words(k)

    def header(self, word: Header) -> Index:
        return (self.words + word.value).read()

    def mailbox(self, number: Int, word: Mailbox) -> Pointer:
        return self.words + (number * LINE + word.value)

    def sleep(self, number: Int) -> None:
        k, asleep = self.k, self.mailbox(number, Mailbox.ASLEEP)
        system.atomic_add(asleep, 1)
        with k.section() as stay_awake:
            # The sender of a run that has just come may have seen this helper awake.
            with k.when(system.atomic_read(self.mailbox(number, Mailbox.RUN)) > 0):
                stay_awake(system.atomic_replace(asleep, 1, 0))
            lock, blocking = self.mailbox(number, Mailbox.LOCK).read(), 1
            call_function(k, self.header(Header.ACQUIRE_LOCK), lock, blocking)

    def wake_children(self, parent: Int, run: Index) -> None:
        k, first = self.k, parent * WAKES_PER_THREAD + 1
        stop = minimum(first + WAKES_PER_THREAD, _field(run, Field.THREADS).read())
        with k.range(first, stop) as child:
            with k.when(system.atomic_replace(self.mailbox(child, Mailbox.ASLEEP), 1, 0)):
                lock = self.mailbox(child, Mailbox.LOCK).read()
                call_function(k, self.header(Header.RELEASE_LOCK), lock)


def _field(run: Index, field: Field) -> Pointer:
    return system.pointer_to(run) + field.value


def _exchange(k: Emitter, word: Pointer, new: Int) -> Index:
    """Write a word, and give the value that it replaced."""
    with k.section(repeat=True) as leave:
        old = system.atomic_read(word)
        leave(system.atomic_replace(word, old, new))
    return old
