"""A `Formula` as vector instructions: the body of a map, a prologue or an epilogue."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence

from stridewise.base.dtypes import BYTES, FLOATS
from stridewise.codegen import Emitter, Vector, computed_as
from stridewise.codegen.instructions import halves, integers
from stridewise.codegen.instructions.lookups import look_up_bytes
from stridewise.graph.operators.fused import Formula, Instruction
from stridewise.kernels.common import division, mathematics
from stridewise.kernels.common.mathematics import clamp

LARGEST_MULTIPLIED_POWER = 4


def maximum(a: Vector, b: Vector) -> Vector:
    """The greater of two vectors. A NaN in either gives NaN."""
    return _unless_nan(b, a.at_least(b))


def minimum(a: Vector, b: Vector) -> Vector:
    """The lesser of two vectors. A NaN in either gives NaN."""
    return _unless_nan(b, a.at_most(b))


def _unless_nan(x: Vector, result: Vector) -> Vector:
    """`result`, or NaN where `x` is. Selecting `x` itself would make LLVM emit slower code."""
    return x.is_nan().select(x.like(math.nan), result) if x.dtype in FLOATS else result


def cast(x: Vector, dtype: str) -> Vector:
    """Convert to a type. A half-width float is rounded, though it stays float32 in its register."""
    if x.dtype == "float32" and dtype in BYTES:
        return integers.nearest_bytes(x.intrinsic("trunc"), dtype)
    if x.dtype == "float32" and dtype in ("int16", "uint16"):  # LLVM would take a lane at a time.
        return integers.saturated(x, dtype).truncated("int32").convert(dtype)
    x = x.convert(computed_as(dtype))
    return halves.widen(halves.narrow(x, dtype), dtype) if dtype in halves.HALVES else x


_FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": division.divide,
    "power": mathematics.power,
    "minimum": minimum,
    "maximum": maximum,
    "negate": operator.neg,
    "abs": abs,
    "sign": lambda x: (x > 0).select(x.like(1), (x < 0).select(x.like(-1), x)),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": lambda x: x.intrinsic("roundeven"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "reciprocal": lambda x: 1 / x,
    "exp": mathematics.exp,
    "log": mathematics.log,
    "erf": mathematics.erf,
    "tanh": mathematics.tanh,
    "sin": mathematics.sin,
    "cos": mathematics.cos,
    "atan": mathematics.atan,
    "sigmoid": mathematics.sigmoid,
    "softplus": mathematics.softplus,
    "relu": lambda x: x.at_least(0),
    "leaky_relu": lambda x, slope: (x < 0).select(x * slope, x),
    # With a literal bound, LLVM drops the test for NaN.
    "clip": lambda x, low, high: minimum(maximum(x, low), high),
    "elu": lambda x, alpha: (x < 0).select(alpha * mathematics.expm1(x), x),
    "gelu": mathematics.gelu,
    "gelu_tanh": mathematics.gelu_tanh,
    "silu": mathematics.silu,
    "mish": mathematics.mish,
    "hard_sigmoid": lambda x, alpha, beta: clamp(x.fma(alpha, beta), 0, 1),
    "hard_swish": lambda x: x * clamp(x.fma(1 / 6, 0.5), 0, 1),
    "equal": Vector.equals,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "is_nan": Vector.is_nan,
    "where": Vector.select,
}


def apply_formula(k: Emitter, formula: Formula, inputs: Sequence[Vector]) -> Vector:
    """Emit a formula, for inputs that all have the same number of lanes."""
    evaluation = _Evaluation(k, formula, inputs)
    for step in formula.steps:
        evaluation.results.append(evaluation.apply(step))
    return evaluation.results[-1]


class _Evaluation:
    def __init__(self, k: Emitter, formula: Formula, inputs: Sequence[Vector]) -> None:
        self.k, self.results = k, list(inputs)
        steps = dict(enumerate(formula.steps, start=formula.inputs))
        uses = Counter(number for step in formula.steps for number in step.arguments)
        self.literals = {n: step.number for n, step in steps.items() if step.function == "literal"}
        self.roundings = {n: s.arguments[0] for n, s in steps.items() if s.function == "round"}
        self.codes: dict[int, Vector] = {}
        """For each float that was rounded to 8 bits, the same code as a float32."""
        self.lone_products = {
            number: step.arguments
            for number, step in steps.items()
            if step.function == "multiply" and uses[number] == 1
        }

    def apply(self, step: Instruction) -> Vector:
        k, arguments = self.k, [self.results[number] for number in step.arguments]
        match step.function:
            case "literal":
                return k.splat(step.number, computed_as(step.dtype), self.results[0].lanes)
            case "cast":
                return self._cast(step.arguments[0], step.dtype)
            case "look_up":
                return look_up_bytes(bytes.fromhex(step.literal), arguments[0]).convert(step.dtype)
            case "fmod":
                return division.fmod(k, *arguments)
            case "modulo":
                return division.modulo(k, *arguments)
            case "power" if step.dtype not in FLOATS:
                return division.integer_power(k, *arguments)
        shortcut = self._shortcut(step, arguments)
        return _FUNCTIONS[step.function](*arguments) if shortcut is None else shortcut

    def _cast(self, number: int, dtype: str) -> Vector:
        """A cast. Quantising rounds on the way, and codes that are widened again stay floats."""
        x = self.results[number]
        if number in self.roundings and x.dtype == "float32" and dtype in BYTES:
            unrounded = self.results[self.roundings[number]]
            whole = integers.saturated(unrounded, dtype).intrinsic("roundeven")
            self.codes[len(self.results)] = whole if dtype == "uint8" else whole + 0  # never -0
            return integers.nearest_bytes(unrounded, dtype)
        if number in self.codes and dtype == "float32":
            return self.codes[number]
        return cast(x, dtype)

    def _shortcut(self, step: Instruction, arguments: list[Vector]) -> Vector | None:
        """A step in fewer instructions, where it is known how an argument was made."""
        x, last = arguments[0], self.literals.get(step.arguments[-1], math.nan)
        match step.function:
            case "add" | "subtract":
                return self._multiply_add(step, *arguments)
            case "leaky_relu" if 0 < last <= 1:
                return x.at_least(x * last)
            case "power":
                return _simple_power(x, last)
        return None

    def _multiply_add(self, step: Instruction, left: Vector, right: Vector) -> Vector | None:
        on_left, on_right = (
            [self.results[factor] for factor in self.lone_products.get(number, ())]
            for number in step.arguments
        )
        adds = step.function == "add"
        if on_left:
            return on_left[0].fma(on_left[1], right if adds else -right)
        if on_right:
            return on_right[0].fma(on_right[1] if adds else -on_right[1], left)
        return None


def _simple_power(x: Vector, exponent: float) -> Vector | None:
    if abs(exponent) == 0.5:
        result = x.intrinsic("sqrt")
    elif abs(exponent) in range(1, LARGEST_MULTIPLIED_POWER + 1):
        result = math.prod([x] * (int(abs(exponent)) - 1), start=x)
    else:
        return None
    return result if exponent > 0 else 1 / result
