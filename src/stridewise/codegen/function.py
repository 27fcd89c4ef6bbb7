"""The text of one LLVM function, written an instruction at a time.

Plain text is several times quicker to produce than `llvmlite.ir` objects, and knows `bfloat`.
"""

import itertools
from collections.abc import Sequence
from typing import Protocol

from stridewise.codegen.abi import abi_of
from stridewise.codegen.target import InstructionSet

_TOUCH_MEMORY = ("load", "call", "atomicrmw", "cmpxchg")


class Operand(Protocol):
    """A value that an instruction can take."""

    @property
    def type(self) -> str: ...

    @property
    def name(self) -> str: ...


def typed(operand: Operand) -> str:
    """An operand as LLVM spells it: its type, then its name."""
    return f"{operand.type} {operand.name}"


class Function:
    """An LLVM function that is being written.

    Every kernel is `void f(ptr arguments, ptr bases, i64 task, ptr scratch, i64 follows)`.
    LLVM's time grows with the text, so within a block nothing is worked out twice, and a variable
    is loaded and stored at most once.
    """

    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self._abi = abi_of(isa)
        self._numbers = itertools.count()
        self._entry: list[str] = []
        self._body: list[str] = []
        self._results: dict[str, str] = {}
        self._variables: dict[str, str] = {}
        self._stores: dict[str, str] = {}
        self._declarations: dict[str, str] = {}

    def fresh(self, prefix: str) -> str:
        """A name that this function has not used yet."""
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        """Emit an instruction that has no result."""
        self._body.append(instruction)

    def compute(self, instruction: str) -> str:
        """Emit an instruction that has a result, and give the result's name."""
        if (name := self._results.get(instruction)) is None:
            name = self.fresh("%v")
            self._body.append(f"{name} = {instruction}")
            if not instruction.startswith(_TOUCH_MEMORY):
                self._results[instruction] = name
        return name

    def allocate(self, type: str, alignment: int | None = None) -> str:
        """Reserve a slot on the stack for the whole function, and give the name of its address."""
        slot = self.fresh("%v")
        self._entry.append(f"{slot} = alloca {type}{f', align {alignment}' if alignment else ''}")
        return slot

    def read(self, slot: str, type: str) -> str:
        """The name of the value in a variable's slot, which only `assign` may write to."""
        if slot not in self._variables:
            self._variables[slot] = self.compute(f"load {type}, ptr {slot}")
        return self._variables[slot]

    def assign(self, slot: str, value: Operand) -> None:
        self._variables[slot] = value.name
        self._stores[slot] = f"store {typed(value)}, ptr {slot}"

    def intrinsic(self, name: str, result: str, *operands: Operand | str) -> str:
        """Call `llvm.<name>`. An operand given as text is a type, a space and a value."""
        texts = [each if isinstance(each, str) else typed(each) for each in operands]
        if name not in self._declarations:
            types = [each.split()[0] if isinstance(each, str) else each.type for each in operands]
            self._declarations[name] = f"declare {result} @llvm.{name}({', '.join(types)})"
        return self._call("ccc", result, f"@llvm.{name}", texts)

    def call(self, pointer: str, result: str, *operands: str) -> str:
        """Call a kernel or a C function. Each operand is a type, a space and a value."""
        return self._call(self._abi.convention, result, pointer, operands)

    def _call(self, convention: str, result: str, callee: str, operands: Sequence[str]) -> str:
        call = f"call {convention} {result} {callee}({', '.join(operands)})"
        if result == "void":
            self.do(call)
            return ""
        return self.compute(call)

    def start(self, block: str) -> None:
        self.do(f"{block}:")

    def jump(self, block: str) -> None:
        self._end_block(f"br label %{block}")

    def branch(self, condition: str, if_true: str, if_false: str) -> None:
        self._end_block(f"br i1 {condition}, label %{if_true}, label %{if_false}")

    def _end_block(self, terminator: str) -> None:
        self._body += (*self._stores.values(), terminator)
        self._results, self._variables, self._stores = {}, {}, {}

    def text(self, symbol: str) -> str:
        """The source of a module that defines this function under the name `symbol`."""
        bits = self.isa.lanes * 32
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        attributes = f"nounwind {widths} {self._abi.attributes}"
        parameters = "ptr %arguments, ptr %bases, i64 %task, ptr %scratch, i64 %follows"
        return "\n".join(
            (
                f"define {self._abi.convention} void @{symbol}({parameters}) {attributes} {{",
                "entry:",
                *self._entry,
                "br label %body",
                "body:",
                *self._body,
                "ret void",
                "}",
                *self._declarations.values(),
            )
        )
