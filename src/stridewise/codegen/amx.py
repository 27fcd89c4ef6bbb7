"""Intel's Advanced Matrix Extensions: eight registers that each hold a matrix of 16 by 16 words.

A target without them emulates them on the stack, so that their kernel can be tested anywhere.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stridewise.codegen.emitter import Emitter
from stridewise.codegen.memory import Pointer
from stridewise.codegen.scalars import Int
from stridewise.codegen.vectors import Vector

REGISTERS, SIDE = 8, 16
ROW_BYTES = 4 * SIDE

Dot = Callable[[Vector, Vector, Vector], Vector]
"""Gives the new sums, from words of inputs, words of weights and the old sums."""

_PRODUCTS = {"int32": "x86.tdpbusd", "float32": "x86.tdpbf16ps"}
_PALETTE = 1


class Matrices:
    """The registers, by number. A pitch is the distance between rows in memory, in bytes."""

    def __init__(self, k: Emitter) -> None:
        self.k = k

    def clear(self, register: int) -> None:
        self._do("x86.tilezero", f"i8 {register}")

    def load(self, register: int, source: Pointer, pitch: Int) -> None:
        self._do("x86.tileloadd64", f"i8 {register}", source, f"i64 {pitch}")

    def store(self, register: int, target: Pointer, pitch: Int) -> None:
        self._do("x86.tilestored64", f"i8 {register}", target, f"i64 {pitch}")

    def multiply(self, sums: int, left: int, right: int, dot: Dot, dtype: str) -> None:
        """Add a product: of uint8 by int8 to int32 sums, or of bfloat16 to float32 ones."""
        self._do(_PRODUCTS[dtype], *(f"i8 {register}" for register in (sums, left, right)))

    def _do(self, intrinsic: str, *operands: Pointer | str) -> None:
        self.k.function.intrinsic(intrinsic, "void", *operands)


class _Emulated(Matrices):
    def __init__(self, k: Emitter) -> None:
        super().__init__(k)
        self._memory = k.stack(REGISTERS * SIDE * SIDE)

    def clear(self, register: int) -> None:
        with self._vectors() as (row, column):
            self._at(register, row, column).store(self.k.splat(0))

    def load(self, register: int, source: Pointer, pitch: Int) -> None:
        with self._vectors() as (row, column):
            words = (source.cast("uint8") + row * pitch).cast("float32") + column
            self._at(register, row, column).store(words.load())

    def store(self, register: int, target: Pointer, pitch: Int) -> None:
        with self._vectors() as (row, column):
            words = (target.cast("uint8") + row * pitch).cast("float32") + column
            words.store(self._at(register, row, column).load())

    def multiply(self, sums: int, left: int, right: int, dot: Dot, dtype: str) -> None:
        with self._vectors() as (row, column), self.k.range(SIDE) as step:
            total = self._at(sums, row, column).cast(dtype)
            inputs, weights = self._at(left, row, step), self._at(right, step, column)
            total.store(dot(inputs.broadcast(), weights.load(), total.load()))

    @contextmanager
    def _vectors(self) -> Iterator[tuple[Int, Int]]:
        with self.k.range(SIDE) as row, self.k.range(0, SIDE, self.k.lanes) as column:
            yield row, column

    def _at(self, register: int, row: Int, column: Int) -> Pointer:
        return self._memory + ((register * SIDE + row) * SIDE + column)


@contextmanager
def matrices(k: Emitter) -> Iterator[Matrices]:
    """A block that uses the registers. It releases them, or each context switch would save them."""
    if not k.isa.has_amx:
        yield _Emulated(k)
        return
    # After the palette come 16 registers' bytes in a row, as uint16, and then their rows.
    unused = [0] * (16 - REGISTERS)
    shapes = [*[ROW_BYTES, 0] * REGISTERS, *unused, *unused, *[SIDE] * REGISTERS, *unused]
    configuration = k.stack(64, "uint8")
    configuration.store(k.vector([_PALETTE, *[0] * 15, *shapes], "uint8"))
    k.function.intrinsic("x86.ldtilecfg", "void", configuration)
    yield Matrices(k)
    k.function.intrinsic("x86.tilerelease", "void")
