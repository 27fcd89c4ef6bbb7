"""Packs weights as 16-bit operands, with a step for each tap or point of each output."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stridewise.codegen import Emitter, Int, Kernel, Tensor, Vector, choose, minimum
from stridewise.kernels.conv.multiply import Multiply
from stridewise.kernels.conv.pack import AnyTensor, Cell, Panel, PanelArguments, tensor_of
from stridewise.kernels.tasks import Splits, share_of
from stridewise.kernels.winograd.boxes import lines_along
from stridewise.kernels.winograd.transforms import Scheme

SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Balance(Kernel):
    """For weights [group, output, input, *taps], the mean magnitude of each input's.

    A row's channels share one step, so a channel of large values with small weights would drown
    the others. Inputs are therefore multiplied by this balance, and their weights divided by it.
    Outputs count by their size: in trained nets, dead ones have tiny weights that mean nothing.
    """

    def emit(self, k: Emitter, *, weights: AnyTensor, balance: Tensor, splits: Splits) -> None:
        (group, _, _), (_, first, stop) = (share_of(k, split) for split in splits)
        dense = tensor_of(weights)
        _, outputs, inputs, *taps = dense.shape
        terms = k.splat(k.index(math.prod(taps, start=outputs)))
        with k.range(first, stop, k.lanes) as channel:
            total, count = k.variable(k.splat(0)), minimum(stop - channel, k.lanes)
            with k.range(outputs) as output, lines_along(k, -1, taps) as tap:
                stored = dense.at(group, output, channel, *tap).load(count, dense.strides[2])
                size = abs(stored.convert("float32"))
                # A weight that is not finite should spoil only its own output.
                total.value += (size < math.inf).select(size, 0)
            (balance.at() + group * inputs + channel).store(total.value / terms, count)


@dataclass(frozen=True)
class ScaledPack(Kernel):
    """`Pack` for scaled operands. After the last input's word comes a row of float32 steps.

    A task takes a whole panel, and goes through its weights twice: to measure, and to write.
    """

    schemes: tuple[Scheme, ...] | None
    multiply: Multiply

    def emit(
        self,
        k: Emitter,
        *,
        panels: PanelArguments,
        balance: Tensor,
        largest_total: Int,
        splits: Splits,
    ) -> None:
        panel = Panel(k, self.schemes, panels, splits)
        inputs, words, place = panel.weights.shape[2], panel.packed.shape[3] - 1, panel.place
        shares = balance.at() + panel.group * inputs
        with panel.vectors():

            def balanced(channel: Int) -> Callable[[Cell], Vector]:
                load = panel.taps(channel)
                share = (shares + minimum(channel, inputs - 1)).broadcast()
                factor = (share >= SMALLEST_NORMAL).select(1 / share, 0)
                return lambda cell: load(cell) * factor

            # Until they are written, the steps' row holds the totals, and the first the peaks.
            with panel.cells() as cell:
                for word in (0, words):
                    place(word, cell).store(k.splat(0))
            with k.range(inputs) as channel:
                load = balanced(channel)
                with panel.cells() as cell:
                    size, peak, total = abs(load(cell)), place(0, cell), place(words, cell)
                    peak.store(size.at_least(peak.load()))
                    total.store(size + total.load())
            with panel.cells() as cell:
                step = place(words, cell).load() / k.splat(k.index(largest_total))
                step = step.at_least(place(0, cell).load() * (1 / self.multiply.limits.operand))
                place(words, cell).store(step.at_least(SMALLEST_NORMAL))
            with k.range(words) as word:
                partner = word + (inputs - words)  # as in `ScaledRows`
                loads = balanced(word), balanced(choose(partner < words, inputs, partner))
                with panel.cells() as cell:
                    scale = 1 / place(words, cell).load()
                    pair = [load(cell) for load in loads]
                    place(word, cell).store(self.multiply.scaled_words(pair, scale))
