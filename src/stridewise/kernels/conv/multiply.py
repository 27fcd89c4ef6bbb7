"""The multiply instructions that a register tile can use, described as data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from stridewise.base.dtypes import BYTES
from stridewise.base.rounding import ceil_div, round_up
from stridewise.codegen import Int, Pointer, Target, Vector, amx
from stridewise.codegen.instructions import halves, integers
from stridewise.codegen.target import InstructionSet


@dataclass(frozen=True)
class Limits:
    """The range of an instruction whose operands are scaled to fit it, with room for rounding.

    No sum can pass a row's largest magnitude times the total of a column's magnitudes.
    """

    operand: int
    total: int
    longest_sum: int
    """The most words whose products are added up before the sum moves to float32."""
    widen: Callable[[Vector], Vector] = field(repr=False)
    """Gives the float32 values of sums."""
    rounder: float = 0
    """An addend that rounds a scaled value to a whole number, and leaves that in the low bits."""

    def input_peak(self, channels: int) -> float:
        """What a row's largest value is scaled to. Typical inputs and weights then round alike."""
        return min(self.operand, math.sqrt(5 * self.total / channels))

    def weight_total(self, channels: int) -> int:
        """What the magnitudes of a column of weights may add up to."""
        return int(self.total / self.input_peak(channels))


UNSCALED = Limits(0, 0, 0, lambda sums: sums)
"""Stands for the limits of an instruction that takes its operands as they come."""


@dataclass(frozen=True)
class Multiply:
    """An instruction that adds, to each lane of a sum, the products of two 32-bit words."""

    input_dtype: str
    weight_dtype: str
    products: int
    """How many operands a word holds, and so how many products make one lane of the sum."""
    sum_dtype: str
    cost: float
    """In float32 multiply-adds."""
    emit: Callable[[Vector, Vector, Vector], Vector] = field(repr=False)
    """Gives the new sums, from words of inputs, words of weights and the old sums."""
    narrow: Callable[[Vector], Vector] = field(repr=False)
    """Gives the bits of the operands that stand for float32 values."""
    winograd_products: int
    """The most along one axis of a Winograd tile. Larger tiles magnify the operands' rounding."""
    runs_on: Callable[[InstructionSet], bool] = field(default=lambda isa: True, repr=False)
    """Whether a CPU has the instruction. Any other emulates it."""
    temporaries: int = 0
    """The registers that it needs besides its operands."""
    largest_weight: float = math.inf
    """The largest magnitude of a whole weight that it multiplies exactly."""
    limits: Limits = UNSCALED
    """Its range, if operands must be scaled to fit."""
    is_split: bool = False
    """Whether large pairs of codes must be split, so that nothing saturates."""
    step_words: int = 1
    """The words of each row that one instruction takes. Weights are padded to a multiple."""

    def __reduce__(self) -> str:
        """Pickle it as its name in this file, so that a cached plan holds the very same one."""
        return next(name for name, each in globals().items() if each is self)

    @property
    def label(self) -> str:
        """What `explain` calls it."""
        return self.input_dtype + " split" * self.is_split

    def is_native(self, target: Target) -> bool:
        return self.runs_on(target.isa)

    @property
    def takes_codes(self) -> bool:
        """Whether it multiplies a quantised input as it is stored, with its zero point still in."""
        return self.input_dtype in BYTES

    def pays_on(self, target: Target) -> bool:
        """Whether the target has the instruction, and runs it at its full rate."""
        return self.is_native(target) and self.input_dtype not in target.weak_products

    @property
    def is_scaled(self) -> bool:
        return self.limits is not UNSCALED

    @property
    def rewrites_rows(self) -> bool:
        return self.is_scaled or self.is_split

    @property
    def rounds(self) -> bool:
        """Whether it rounds float32 operands to 16 bits."""
        return self.is_scaled or self.input_dtype in halves.HALVES

    @property
    def staged(self) -> "Multiply":
        """The multiply in whose type inputs are gathered. Scaled ones are narrowed afterwards."""
        return FLOAT32 if self.is_scaled else self

    def words(self, channels: int) -> int:
        return ceil_div(channels, self.products)

    def weight_rows(self, channels: int) -> int:
        """The rows of a panel for one tap or point: its words, and the steps of scaled ones."""
        return round_up(self.words(channels), self.step_words) + self.is_scaled

    def store_inputs(self, place: Pointer, values: Vector, count: Int) -> None:
        """Write a whole vector of inputs, of which `count` lanes will be multiplied."""
        # The rest of the last word is multiplied too. With a free count it is zero as loaded.
        if isinstance(count, int) and count % self.products:
            values = values.resized(count).resized(values.lanes)
        place.cast("uint32").store(self.narrow(values).reinterpret("uint32"))

    def weight_words(self, channels: Sequence[Vector]) -> Vector:
        """Join the weights of `products` neighbouring input channels, lane by lane."""
        word, *rest = (self.narrow(each).convert("uint32") for each in channels)
        for number, bits in enumerate(rest, start=1):
            word |= bits << (32 // self.products * number)
        return word.reinterpret("float32")

    def scaled_words(self, channels: Sequence[Vector], scale: Vector) -> Vector:
        """Scale `products` vectors of inputs or of weights, and join them lane by lane."""
        return self.weight_words([each.fma(scale, self.limits.rounder) for each in channels])


def _integer_bits(values: Vector, dtype: str) -> Vector:
    """The low bits of whole numbers."""
    return values.truncated("int32").convert(dtype)


MOST_SCALED_CHANNELS = 8192
"""The deepest scaled product. A deeper one leaves too few bits for each operand."""

FLOAT32 = Multiply(
    "float32", "float32", products=1, sum_dtype="float32", cost=1, winograd_products=6,
    emit=Vector.fma, narrow=lambda values: values.reinterpret("uint32"),
)  # fmt: skip
BFLOAT16 = Multiply(
    "bfloat16", "bfloat16", products=2, sum_dtype="float32", cost=1, winograd_products=4,
    emit=halves.dot_pairs, narrow=partial(halves.narrow, dtype="bfloat16"),
    runs_on=lambda isa: isa.has_bfloat16_dot,
)  # fmt: skip
UINT8 = Multiply(
    "uint8", "int8", products=4, sum_dtype="int32", cost=1, winograd_products=0,
    emit=integers.dot_uint8, narrow=partial(_integer_bits, dtype="uint8"),
    runs_on=lambda isa: isa.has_vnni, largest_weight=128,
)  # fmt: skip
INT8 = replace(
    UINT8, input_dtype="int8", emit=integers.dot_int8, runs_on=lambda isa: "dotprod" in isa.extras
)
INT16 = Multiply(
    "int16", "int16", products=2, sum_dtype="int32", cost=1, winograd_products=0,
    emit=integers.dot_int16, narrow=partial(_integer_bits, dtype="uint16"),
    runs_on=lambda isa: isa.has_vnni,
)  # fmt: skip
INT16_THEN_ADD = replace(
    INT16, cost=1.14, temporaries=1,
    runs_on=lambda isa: isa.architecture == "x86_64" and not isa.has_vnni,
)  # fmt: skip
UINT8_THEN_ADD = replace(
    UINT8, cost=2, temporaries=2, emit=integers.dot_uint8_by_int7, largest_weight=64,
    runs_on=INT16_THEN_ADD.runs_on,
)  # fmt: skip
# The cost allows for one step in twenty that is taken twice.
UINT8_SPLIT = replace(UINT8_THEN_ADD, cost=2.1, largest_weight=128, is_split=True)
PAIRS = replace(
    INT16, winograd_products=6,
    narrow=lambda values: values.reinterpret("uint32").convert("uint16"),
    limits=Limits(
        32_000, 2_100_000_000, MOST_SCALED_CHANNELS, lambda sums: sums.convert("float32"),
        rounder=integers.ROUNDER,
    ),
)  # fmt: skip
# AVX-512 has two vector ports, so there a multiply and an add take as long as float32 does.
PAIRS_THEN_ADD = replace(
    PAIRS, cost=INT16_THEN_ADD.cost, temporaries=1,
    runs_on=lambda isa: INT16_THEN_ADD.runs_on(isa) and isa.lanes < 16,
)  # fmt: skip
FLOAT16 = Multiply(
    "float16", "float16", products=2, sum_dtype="uint32", cost=1, winograd_products=4,
    emit=halves.multiply_add_float16, narrow=partial(halves.narrow, dtype="float16"),
    runs_on=lambda isa: "fullfp16" in isa.extras,
    limits=Limits(32_000, 32_000, 32, halves.add_float16_pairs),
)  # fmt: skip
# Only the AMX kernel takes these. It emulates them with `emit`.
AMX_UINT8 = replace(UINT8, step_words=amx.SIDE, runs_on=lambda isa: isa.has_amx)
AMX_BFLOAT16 = replace(BFLOAT16, step_words=amx.SIDE, runs_on=AMX_UINT8.runs_on)

MULTIPLIES = {
    "float32": (FLOAT32,),
    "bfloat16": (FLOAT32, BFLOAT16),
    "reduced": (FLOAT32, PAIRS, PAIRS_THEN_ADD, FLOAT16, BFLOAT16),
}
"""The instructions that each precision allows. A layer takes the cheapest."""

INTEGER_MULTIPLIES = (UINT8, INT8, UINT8_THEN_ADD, INT16, INT16_THEN_ADD)
"""The instructions that are exact for a quantised layer, best first."""


def code_type(target: Target) -> str:
    """The 8-bit type in which activations are best kept."""
    return (INT8 if INT8.is_native(target) else UINT8).input_dtype
