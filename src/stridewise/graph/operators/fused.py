"""The operators that fusion makes. They exist only between the passes and lowering."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from stridewise.base.dtypes import FLOATS, Array, numpy_dtype
from stridewise.base.tracing import never_traced
from stridewise.graph.core import (
    Capability,
    MultiResultOperator,
    Operator,
    Symbolic,
    TensorType,
    Value,
)
from stridewise.graph.operators.elementwise import Cast, Elementwise
from stridewise.graph.shape_rules import broadcast

Item = TypeVar("Item")


@dataclass(frozen=True)
class LookUp(Operator):
    """Replaces each 8-bit integer by the entry of a table that its bits number."""

    dtype: str
    table: str
    """256 bytes, in hexadecimal."""

    def infer(self, *inputs: Value) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)

    def evaluate(self, *inputs: Array) -> Array:
        entries = np.frombuffer(bytes.fromhex(self.table), self.dtype)
        return np.asarray(entries[inputs[0].view(np.uint8)])


@dataclass(frozen=True)
class StoredCast(Cast):
    """A cast that is there to make a tensor smaller in memory, and so ends its formula."""


class Instruction(NamedTuple):
    """One operation of a `Formula`: an `Elementwise` function, "cast", "look_up" or "literal".

    Its arguments number the formula's inputs first, and the results of earlier steps after them.
    """

    function: str
    arguments: tuple[int, ...]
    dtype: str
    literal: str = ""
    """A literal's number, as text. As a float, 0.0 would equal -0.0, and NaN nothing.

    For "look_up", this is its table.
    """

    @property
    def number(self) -> float:
        return float(self.literal) if self.dtype in FLOATS else int(self.literal)

    def __repr__(self) -> str:
        call = self.function + str(list(self.arguments)) if self.arguments else ""
        return f"{self.dtype} {call}{self.literal}"


@never_traced
class Formula(NamedTuple):
    """Elementwise arithmetic as data. Its result is its last step's, or else its one input."""

    inputs: int = 1
    steps: tuple[Instruction, ...] = ()

    def evaluate(self, *inputs: Array) -> Array:
        results = list(inputs)
        for step in self.steps:
            if step.function == "literal":
                results.append(np.array(step.number, numpy_dtype(step.dtype)))
            elif step.function == "look_up":
                results.append(
                    LookUp(step.dtype, step.literal).evaluate(results[step.arguments[0]])
                )
            else:
                op = Cast(step.dtype) if step.function == "cast" else Elementwise(step.function)
                results.append(op.evaluate(*(results[number] for number in step.arguments)))
        return results[-1]

    def infer(self, *inputs: TensorType | Value) -> TensorType:
        shape = broadcast(*(value.shape for value in inputs))
        return TensorType(self.steps[-1].dtype if self.steps else inputs[0].dtype, shape)

    @property
    def bias(self) -> int | None:
        """The number of an input that is added to the first, if nothing else reads either."""
        for other in range(1, self.inputs):
            reading = [step for step in self.steps if {0, other} & {*step.arguments}]
            if [(step.function, {*step.arguments}) for step in reading] == [("add", {0, other})]:
                return other
        return None

    def followed_by(self, later: "Formula") -> "Formula":
        """Both as one formula. Its inputs are this one's, and then the later one's operands."""
        inputs = self.inputs + later.inputs - 1
        own = [*range(self.inputs), *range(inputs, inputs + len(self.steps))]
        after = inputs + len(self.steps)
        result = own[-1] if self.steps else 0
        others = [result, *range(self.inputs, inputs), *range(after, after + len(later.steps))]
        steps = (
            step._replace(arguments=tuple(numbers[n] for n in step.arguments))
            for formula, numbers in ((self, own), (later, others))
            for step in formula.steps
        )
        return Formula(inputs, tuple(steps))

    def __str__(self) -> str:
        return " ".join(step.function for step in self.steps if step.function != "literal")


IDENTITY = Formula()
WIDENED = Formula(1, (Instruction("cast", (0,), "float32"),))
"""The prologue of a quantised layer whose input's zero point is 0."""
CENTRED = Formula(2, (*WIDENED.steps, Instruction("subtract", (2, 1), "float32")))
"""The prologue of any other quantised layer. Its operand is the zero point, as a float32."""


@dataclass(frozen=True)
class Map(Operator):
    """A chain of elementwise operators, with broadcasting."""

    formula: Formula

    def infer(self, *inputs: Value) -> TensorType:
        return self.formula.infer(*inputs)

    def evaluate(self, *inputs: Array) -> Array:
        return self.formula.evaluate(*inputs)


@dataclass(frozen=True)
class Fused(Operator):
    """An operator with elementwise work before and after it.

    Each prologue makes some channels of the core's first input, from a tensor and from operands
    that are constant over space. The epilogue takes the core's result and then its own operands.
    The node's inputs are those of each prologue, the core's other inputs, and the epilogue's.
    Weights may be integers, which stand for the same numbers in float32.
    """

    core: Operator
    prologues: tuple[Formula, ...] = (IDENTITY,)
    epilogue: Formula = IDENTITY

    def split(self, inputs: Sequence[Item]) -> tuple[list[list[Item]], list[Item], list[Item]]:
        """The inputs of each prologue, the core's other inputs, and the epilogue's operands."""
        remaining = iter(inputs)
        pieces = [[next(remaining) for _ in range(each.inputs)] for each in self.prologues]
        rest = list(remaining)
        boundary = len(rest) - (self.epilogue.inputs - 1)
        return pieces, rest[:boundary], rest[boundary:]

    def capabilities(self, *inputs: Value) -> Capability:
        pieces, others, _ = self.split(inputs)
        return self.core.capabilities(pieces[0][0], *others)

    def infer(self, *inputs: Value) -> TensorType:
        pieces, others, operands = self.split(inputs)
        types = [each.infer(*piece) for each, piece in zip(self.prologues, pieces, strict=True)]
        dtype, shape = types[0]
        if len(types) > 1:
            shape = (shape[0], sum(each.shape[1] for each in types), *shape[2:])
        others = [x if x.dtype in FLOATS else Value("", "float32", x.shape) for x in others]
        return self.epilogue.infer(self.core.infer(Value("", dtype, shape), *others), *operands)

    def evaluate(self, *inputs: Array) -> Array:
        pieces, others, operands = self.split(inputs)
        parts = [each.evaluate(*piece) for each, piece in zip(self.prologues, pieces, strict=True)]
        first = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        others = [x if x.dtype.name in FLOATS else x.astype(np.float32) for x in others]
        return self.epilogue.evaluate(self.core.evaluate(first, *others), *operands)


def as_fused(op: Operator) -> Fused:
    return op if isinstance(op, Fused) else Fused(op)


@dataclass(frozen=True)
class NormFactors(MultiResultOperator):
    """The float32 results `a` and `b` for which a group norm of the same inputs is `x * a + b`.

    With a fourth input, the norm is that of `x` times those steps. They are the same over space,
    and within a group.
    """

    groups: int
    epsilon: float

    def capabilities(self, *inputs: Value) -> Capability:
        return Capability.READS_MEANS | Capability.READS_VARIANCES | Capability.READS_BFLOAT16

    def infer_all(self, symbolic: Symbolic, *inputs: Value) -> tuple[TensorType, ...]:
        return (TensorType("float32", ChannelMeans().infer(inputs[0]).shape),) * 2

    def evaluate_all(self, *inputs: Array) -> tuple[Array, ...]:
        x, scale, bias, *steps = (array.astype(np.float64) for array in inputs)
        shape = x.shape[:2] + (1,) * (x.ndim - 2)
        step = np.broadcast_to(steps[0] if steps else 1.0, shape).reshape(shape[:2])
        grouped = x.reshape(len(x), self.groups, -1)
        mean, variance = (
            np.repeat(moment(grouped, axis=2), x.shape[1] // self.groups, axis=1)
            for moment in (np.mean, np.var)
        )
        factor = scale / np.sqrt(variance + self.epsilon / step**2)
        return tuple(y.astype(np.float32).reshape(shape) for y in (factor, bias - mean * factor))


@dataclass(frozen=True)
class ChannelMeans(Operator):
    """The mean over space, from statistics that the producer of its input gathers.

    The mean of integers is a float32.
    """

    def capabilities(self, *inputs: Value) -> Capability:
        return Capability.READS_MEANS | Capability.READS_BFLOAT16

    def infer(self, *inputs: Value) -> TensorType:
        (x,) = inputs
        dtype = x.dtype if x.dtype in FLOATS else "float32"
        return TensorType(dtype, x.shape[:2] + (1,) * (x.rank - 2))

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        means: Array = x.astype(np.float64).mean(tuple(range(2, x.ndim)), keepdims=True)
        return means.astype(x.dtype if x.dtype.name in FLOATS else np.float32)
