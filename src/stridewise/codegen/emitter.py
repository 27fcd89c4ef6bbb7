"""Loops, conditions, variables and constants for kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, TypeVar

from stridewise.base.dtypes import ITEM_BYTES
from stridewise.codegen.function import Function
from stridewise.codegen.memory import Pointer, first_lanes
from stridewise.codegen.scalars import Bool, Index, Int
from stridewise.codegen.target import CACHE_LINE
from stridewise.codegen.vectors import Vector, constant, splat

Held = TypeVar("Held", Vector, Index, Pointer)


class Variable(Generic[Held]):
    """A value that loops and conditions can change. It ends up in a register."""

    def __init__(self, start: Held) -> None:
        self._kind: Held = start
        self._slot = start.function.allocate(start.type)
        self.value = start

    @property
    def value(self) -> Held:
        return replace(self._kind, name=self._kind.function.read(self._slot, self._kind.type))

    @value.setter
    def value(self, new: Held) -> None:
        self._kind.function.assign(self._slot, new)


class Emitter:
    """Writes a kernel's control flow and constants. A kernel's `emit` method gets one as `k`."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.isa = function.isa
        self.lanes = function.isa.lanes
        self.task = Index(function, "%task")
        """The number of the running task, among those of its call."""
        self.scratch = Pointer(function, "%scratch", "float32")
        """Memory that belongs to this thread, aligned to a cache line."""
        self.follows = Index(function, "%follows")
        """1 if the scratch is as the task numbered before this one left it, or else 0."""

    def index(self, number: Int) -> Index:
        """An integer as a run-time value, even if it is a constant."""
        return number if isinstance(number, Index) else Index(self.function, str(number))

    def splat(
        self, value: float | Index, dtype: str = "float32", lanes: int | None = None
    ) -> Vector:
        """A vector with the same number in every lane."""
        if isinstance(value, Index):
            return splat(value, 1).convert(dtype).shuffle([0] * (lanes or self.lanes))
        return constant(self.function, [value] * (lanes or self.lanes), dtype)

    def vector(self, values: Sequence[float], dtype: str = "float32") -> Vector:
        """A vector of these constants."""
        return constant(self.function, values, dtype)

    def first_lanes(self, count: Int, lanes: int | None = None) -> Vector:
        """A mask of the first `count` lanes."""
        return first_lanes(self.function, count, lanes or self.lanes)

    def variable(self, start: Held) -> Variable[Held]:
        return Variable(start)

    def stack(self, elements: int, dtype: str = "float32") -> Pointer:
        """A small array that lives as long as the task."""
        size = elements * ITEM_BYTES[dtype]
        return Pointer(self.function, self.function.allocate(f"[{size} x i8]", CACHE_LINE), dtype)

    @contextmanager
    def range(self, first: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Int]:
        """A loop with the arguments of Python's `range`, and a positive step."""
        start, stop = (0, first) if stop is None else (first, stop)
        if (start < stop) is True and (stop <= start + step) is True:
            yield start
            return
        function = self.function
        body, done = function.fresh("loop"), function.fresh("done")
        counter = self.variable(self.index(start))
        function.branch((self.index(start) < stop).name, body, done)
        function.start(body)
        position = counter.value
        yield position
        counter.value = following = position + step
        function.branch((following < stop).name, body, done)
        function.start(done)

    @contextmanager
    def when(self, condition: Bool) -> Iterator[None]:
        """An `if` statement: the block runs only where the condition holds."""
        if condition is True:
            yield
            return
        function = self.function
        body, done = function.fresh("then"), function.fresh("done")
        function.branch("false" if isinstance(condition, bool) else condition.name, body, done)
        function.start(body)
        yield
        function.jump(done)
        function.start(done)

    def either(self, condition: Bool) -> Iterator[bool]:
        """An `if` with an `else`: `for holds in k.either(...)` emits its body for each outcome."""
        if isinstance(condition, bool):
            yield condition
            return
        function = self.function
        then, otherwise, done = (function.fresh(name) for name in ("then", "else", "done"))
        function.branch(condition.name, then, otherwise)
        for holds, block in ((True, then), (False, otherwise)):
            function.start(block)
            yield holds
            function.jump(done)
        function.start(done)

    @contextmanager
    def section(self, *, repeat: bool = False) -> Iterator[Callable[[Bool], None]]:
        """A block with an early exit. It gives `leave(condition)`, which skips the rest.

        With `repeat` it is an endless loop, and `leave` is its `break`.
        """
        function = self.function
        body, done = function.fresh("section"), function.fresh("done")

        def leave(condition: Bool) -> None:
            if condition is not False:
                rest = function.fresh("rest")
                function.branch("true" if condition is True else condition.name, done, rest)
                function.start(rest)

        function.jump(body)
        function.start(body)
        yield leave
        function.jump(body if repeat else done)
        function.start(done)

    def pieces(self, total: int, width: int | None = None) -> Iterator[tuple[Int, int]]:
        """A loop over whole vectors, and then the tail: `for start, count in k.pieces(total)`."""
        width = width or self.lanes
        whole = total - total % width
        if whole:
            with self.range(0, whole, width) as start:
                yield start, width
        if total % width:
            yield whole, total % width

    def piece(self, start: Int, total: int, width: int) -> Iterator[int]:
        """A branch on the size of the vector at `start`: `width`, or the tail of `total`.

        `for count in k.piece(start, total, width)` emits its body for each size that can occur.
        """
        tail = total % width
        for is_whole in self.either(tail == 0 or (total > width and start < total - tail)):
            yield width if is_whole else tail
