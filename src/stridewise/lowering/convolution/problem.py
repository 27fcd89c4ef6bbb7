"""A convolution as the candidates see it, and what they answer."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import NamedTuple

from stridewise.base.dtypes import FLOATS, ITEM_BYTES
from stridewise.base.rounding import ceil_div
from stridewise.base.tracing import IndexRange, estimate, is_traced, pinned
from stridewise.codegen.kernel import SCRATCH_BASE
from stridewise.graph.operators.fused import Formula
from stridewise.kernels.common.source import InputPiece
from stridewise.kernels.conv.multiply import (
    BFLOAT16,
    FLOAT32,
    MOST_SCALED_CHANNELS,
    MULTIPLIES,
    Multiply,
)
from stridewise.kernels.machine import COSTS
from stridewise.lowering.context import Context, PlanOptions
from stridewise.lowering.convolution.packing import is_packed_once
from stridewise.lowering.convolution.quantized.weights import spare_bits, weight_bound
from stridewise.lowering.kernel_arguments import Input, Output, Triple, is_flat
from stridewise.lowering.launch import Argument, PlannedCall
from stridewise.lowering.layouts import SHUFFLED_STRIDE
from stridewise.lowering.views import View
from stridewise.runtime.program import ARENA_BASE

CACHE_WAY_BYTES = 4096
"""The distance at which rows share one set of L1, so that copying beats reading in place."""
LOW_ZERO = 32
"""The highest zero point of an input that has few negative values."""
LEAST_FREE_DEPTH = 32
"""The fewest channels in a block, if their number is free. A block takes whole vectors."""


class Window(NamedTuple):
    kernel: Triple = (1, 1, 1)
    strides: Triple = (1, 1, 1)
    dilations: Triple = (1, 1, 1)
    pads: Triple = (0, 0, 0)
    """The padding before each axis, negative to skip inputs. All outside the input is zero."""


class Integers(NamedTuple):
    """The ranges of a quantised layer whose sums fit int32."""

    input_dtype: str
    weight_bound: int
    """No weight, less its zero point, has a larger magnitude."""
    spare_bits: int
    """How many times the largest possible sum could be doubled, and still fit."""
    is_rectified: bool
    """Whether the zero point is near the least code, as after a ReLU. Most codes are then small."""

    def fit(self, multiply: Multiply) -> bool:
        """Whether the instruction holds the operands exactly."""
        holds_inputs = multiply.input_dtype == self.input_dtype or not multiply.takes_codes
        return holds_inputs and self.weight_bound <= multiply.largest_weight


class Geometry(NamedTuple):
    """All of a convolution that the choice of plan depends on. Channels are those of one group."""

    samples: int
    groups: int
    pieces: tuple[InputPiece, ...]
    out_channels: int
    inputs: Triple
    outputs: Triple
    window: Window
    epilogue: Formula
    is_channels_last: bool
    is_matrix: bool
    """Whether it is pointwise, and the input's pixels are evenly spaced."""
    readable_as: str | None
    """The input's type, if it is a plain matrix that a kernel can read where it lies."""
    may_overread: bool
    samples_apart: bool
    """Whether no task may take pixels of two samples."""
    has_constant_weights: bool
    is_strip: bool
    writes_planes: bool
    """Whether the output is in planes. A transposed layer's phase skips pixels of each row."""
    has_statistics: bool = False
    """Whether each task sums its outputs for a norm, so that the cut of pixels decides the bits."""
    has_free_depth: bool = False
    """Whether it is a matrix product whose kernel is told its input channels as it runs."""
    has_free_outputs: bool = False
    """The same for its output channels."""
    output_step: int = 0
    """The distance between the output's pixels, if a vector can be spread so far, or else 0."""
    integers: Integers | None = None
    writes_matrix: bool = False
    """Whether the output's pixels are evenly spaced."""
    phases: Triple = (1, 1, 1)
    """How many such layers share the input along each axis, and take turns in the output."""

    @property
    def channels(self) -> int:
        return sum(piece.channels for piece in self.pieces)

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel)

    def fills_words(self, multiply: Multiply) -> bool:
        """Whether a multiply that takes several channels at once finds zeros after the last."""
        return self.channels % multiply.products in (
            0,
            self.pieces[-1].channels % multiply.products,
        )

    def multiplies(self, options: PlanOptions) -> list[Multiply]:
        """The instructions that the precision allows, that pay on the target, and that fit.

        Of the narrow ones, only 16-bit integers round finely enough for a quantised layer.
        Pairs are as fast as bfloat16 and err a tenth as much, so it does not compete with them.
        """
        is_scalable = not self.has_free_depth and 0 < self.channels <= MOST_SCALED_CHANNELS
        fitting = [
            each
            for each in MULTIPLIES[options.precision]
            if each.pays_on(options.target)
            and (is_scalable if each.is_scaled else self.fills_words(each))
            and (not self.integers or each is FLOAT32 or each.sum_dtype == "int32")
        ]
        has_scaled = any(each.is_scaled for each in fitting)
        return [each for each in fitting if not (has_scaled and each is BFLOAT16)]

    def rescaling_cycles(self, multiply: Multiply) -> float:
        """What each run pays to scale weights that are not constants: two more readings."""
        if self.has_constant_weights or not multiply.is_scaled:
            return 0
        weights = self.runs * self.groups * self.out_channels * self.channels * self.taps
        return 2 * weights * COSTS.pack_weight + COSTS.cores * COSTS.call

    @property
    def runs(self) -> int:
        """The number of ranges of pixels that no task may span: each sample, or else one."""
        return self.samples if self.samples_apart else 1

    @property
    def pixels(self) -> int:
        return self.samples * math.prod(self.outputs)

    @property
    def products(self) -> int:
        """The multiplications of one tap of one group."""
        return self.pixels * self.channels * self.out_channels

    def live_share(self, axis: int, run: int = 1) -> float:
        """The share of an axis's taps that is not padding for a whole run of outputs."""
        kernel, stride, dilation, pad = (each[axis] for each in self.window)
        outputs, live = self.outputs[axis], 0
        for offset in range(-pad, kernel * dilation - pad, dilation):
            first = max(0, ceil_div(-offset, stride))
            stop = min(outputs, ceil_div(self.inputs[axis] - offset, stride))
            if first < stop:
                is_aligned = outputs % run == 0
                edges = first % run + -stop % run if is_aligned else run - 1
                live += min(outputs, stop - first + edges)
        return live / (outputs * kernel)

    def size_class(self, *, of_all: bool = False) -> Geometry:
        """A plain geometry whose plans suit any value of the traced sizes, or else `of_all` sizes.

        Those are rounded up to powers of two, so that similar layers plan alike.
        """
        if not (of_all or is_traced(self)):
            return self

        def rounded(size: int) -> int:
            if not (of_all or is_traced(size)):
                return size
            return 1 if size == 1 else 1 << max(estimate(size) - 1, 1).bit_length()

        d, h, w = outputs = (*map(rounded, self.outputs),)
        inputs = [
            size * stride if of_all or is_traced(own) else own
            for size, stride, own in zip(outputs, self.window.strides, self.inputs, strict=True)
        ]
        typical = self._replace(
            samples=rounded(self.samples),
            inputs=(inputs[0], inputs[1], inputs[2]),
            outputs=(d, h, w),
            window=self.window._replace(pads=estimate(self.window.pads)),
            readable_as=self.readable_as if self.may_overread else None,
        )
        if self.has_free_outputs:
            typical = typical._replace(out_channels=rounded(self.out_channels))
        if self.has_free_depth:
            depth = max(rounded(self.channels), LEAST_FREE_DEPTH)
            typical = typical._replace(pieces=(self.pieces[0]._replace(channels=depth),))
        return pinned(typical)


@dataclass(frozen=True)
class Problem:
    """One convolution, with the views that it reads and writes."""

    source: Input
    weights: View
    """The weights: [group, output, input, *taps], or [sample, ...] with `weights_per_sample`."""
    sink: Output
    window: Window
    new_statistics: Callable[[int], View] | None = None
    """Makes room for the statistics of so many parts of each sample, if they are wanted."""
    weights_per_sample: bool = False
    is_strip: bool = False
    """Whether it is a part of one task, and so must be a single launch on one thread."""
    is_product: bool = False
    """Whether it is a matrix product, whose numbers of channels may be free."""
    phases: Triple = (1, 1, 1)
    """The box of outputs that each pixel makes, if each tap is a phase of a transposed layer."""

    @property
    def groups(self) -> int:
        return 1 if self.weights_per_sample else self.weights.shape[0]

    @property
    def flops(self) -> int:
        return 2 * self.sink.view.size * math.prod(self.weights.shape[2:]) // math.prod(self.phases)

    def sink_argument(self, parts: int, sink: Output | None = None) -> Argument:
        statistics = self.new_statistics and self.new_statistics(parts)
        sink = replace(sink or self.sink, statistics=statistics)
        if self.groups == 1 and not self.is_product and sink.outgrows_the_caches():
            sink = replace(sink, view=replace(sink.view, is_streamed=True))
        return sink.argument()

    @cached_property
    def geometry(self) -> Geometry:
        first, sink = self.source.first, self._first_phase()
        output = sink.view
        views = [view for piece in self.source.views for view in piece]
        is_channels_last = all(piece[0].is_unit(1) for piece in self.source.views)
        is_pointwise = self.window == Window() and first.shape[2:] == output.shape[2:]
        is_matrix = is_pointwise and is_channels_last and is_flat(views, with_samples=False)
        is_plain = len(views) == 1 and not self.source.prologues[0].steps
        integers = self._integers()
        is_plain = is_matrix and (is_plain or integers is not None)
        pitch = first.strides[4] * ITEM_BYTES[first.dtype]
        is_plain &= is_traced(pitch) or pitch == 0 or pitch % CACHE_WAY_BYTES != 0
        steps = (first.offset, self.weights.shape[2], *first.strides[::4])
        is_aligned = all(step * ITEM_BYTES[first.dtype] % 4 == 0 for step in steps)  # whole words
        joined = [*sink.views, *(views if is_matrix else ())]
        must_part = self.new_statistics is not None or self.weights_per_sample
        # Samples of one pixel could make one row, but a prologue's operands are read once a row.
        operands = [view for piece in self.source.views for view in piece[1:]]
        must_part |= is_matrix and any(view.shape[0] > 1 and view.strides[0] for view in operands)
        step = _short_step(output)
        return Geometry(
            samples=output.shape[0],
            groups=self.groups,
            pieces=self.source.pieces(self.groups),
            out_channels=self.weights.shape[1],
            inputs=(first.shape[2], first.shape[3], first.shape[4]),
            outputs=(output.shape[2], output.shape[3], output.shape[4]),
            window=self.window,
            epilogue=self.sink.epilogue,
            is_channels_last=is_channels_last,
            is_matrix=is_matrix,
            readable_as=first.dtype if is_plain and is_aligned else None,
            may_overread=first.buffer.base in (ARENA_BASE, SCRATCH_BASE)
            and all(stride >= 0 for stride in first.strides),
            samples_apart=must_part or not is_flat(joined, with_samples=True),
            is_strip=self.is_strip,
            writes_planes=step == 1 or (step > 1 and not output.is_unit(1)),
            output_step=step,
            has_constant_weights=is_packed_once(self.weights),
            has_statistics=self.new_statistics is not None,
            has_free_depth=self.is_product and is_traced(first.shape[1]),
            has_free_outputs=self.is_product and is_traced(self.weights.shape[1]),
            integers=integers,
            writes_matrix=is_flat(sink.views, with_samples=False),
            phases=self.phases,
        )

    def _first_phase(self) -> Output:
        if math.prod(self.phases) == 1:
            return self.sink
        axes = zip(self.sink.view.shape[2:], self.phases, strict=True)
        places = [IndexRange.between(0, size, step) for size, step in axes]
        return self.sink.changed(lambda view: view.sliced(2, *places))

    def _integers(self) -> Integers | None:
        (x, *zero), weights = self.source.views[0], self.weights
        if weights.dtype in FLOATS or not is_packed_once(weights):
            return None
        has_one_zero = all(each.strides[:2] == (0, 0) for each in zero)
        if not has_one_zero or (spare := spare_bits(weights)) < 0:
            return None
        is_rectified = x.dtype == "uint8" and all(
            each.buffer.data is not None and each.strided((1,), (0,)).contents()[0] <= LOW_ZERO
            for each in zero
        )
        return Integers(x.dtype, weight_bound(weights), spare, is_rectified)


def _short_step(view: View) -> int:
    step = view.strides[4]
    return step if not is_traced(step) and 0 < step <= SHUFFLED_STRIDE and view.shape[4] > 1 else 0


class Declined(NamedTuple):
    reason: str


@dataclass(frozen=True)
class ConvPlan(ABC):
    """A way to run every problem of a size class, with its cost and what it is capable of."""

    cycles: float
    kernel: str
    detail: str
    _: KW_ONLY
    multiply: Multiply = FLOAT32
    grain: tuple[int, ...] = (1, 1, 1)
    """Along each axis, the outputs that it works out together."""
    reads_any_layout: bool = False
    """Whether it needs no conversion of its input to channels-last."""
    writes_planes: bool = False
    """Whether it writes an output in planes without transposing it."""
    runs_in_strips: bool = True
    """Whether it is one launch, which a task can run on a part of the image."""

    @property
    def title(self) -> str:
        """The kernel's name, and its operands' type unless that is float32."""
        return f"{self.kernel} {self.multiply.label}".removesuffix(" float32")

    @abstractmethod
    def calls(self, context: Context, problem: Problem) -> list[PlannedCall]:
        """The calls that run it. Any that pack run-time weights go straight to the context."""
