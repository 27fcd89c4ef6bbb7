"""A graph as a differentiable function of tensors, with programs for each kind of input."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stridewise import passes
from stridewise.base.arrays import checked_address, is_channels_last
from stridewise.base.dtypes import numpy_dtype
from stridewise.base.errors import UnsupportedError
from stridewise.base.rounding import round_up
from stridewise.base.torch_internals import is_zero_tensor
from stridewise.base.tracing import Trace, derive
from stridewise.codegen import CACHE_LINE
from stridewise.engine.options import Options
from stridewise.engine.programs import Executable, Variant, has_free_sizes
from stridewise.engine.signature import InputSpec
from stridewise.gradients import decompose_batch_norms, differentiate
from stridewise.graph import Graph, Value
from stridewise.lowering.views import Order, innermost, row_major
from stridewise.passes.simplifying.cleanup import share_repeats
from stridewise.runtime.pages import Recycler
from stridewise.torch.autograd.storage import TensorSpec, order_of, strides_of
from stridewise.torch.autograd.threads import TORCH_EXECUTOR


class TensorFunction(Executable["Variant | _Training"]):
    """A simplified graph as a function of dense CPU tensors, of the types that it takes.

    Without `orders` for the axes of its outputs, they follow the layout of its first input.
    """

    def __init__(self, graph: Graph, options: Options, orders: Sequence[Order] | None = None):
        self._orders = orders
        self.blocks = Recycler("What the backward pass needs of this input", takes_larger=True)
        is_free = has_free_sizes(graph) or bool(passes.shaping_inputs(graph))
        # Weights in training would fill the cache with their history.
        compiler = options.compiler(is_free, persist=False)
        super().__init__(graph, compiler, TORCH_EXECUTOR)

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        records = torch.is_grad_enabled()
        signature: list[tuple[Any, ...]] = [
            (records and x.requires_grad, x.shape, x.stride()) for x in tensors
        ]
        for index in self._shaping:
            signature[index] += (tensors[index].item(),)
        variant = self.variant(*signature)
        if isinstance(variant, Variant):
            return variant.run(list(map(checked_address, tensors)))
        return _Step.apply(variant, *tensors)  # type: ignore[no-any-return]

    def _compile(self, *signature: Any) -> Variant | _Training:
        inputs = []
        for x, (_, shape, strides, *number) in zip(self.graph.inputs, signature, strict=True):
            values = np.array(number, x.dtype).reshape(shape) if number else None
            inputs.append(InputSpec(numpy_dtype(x.dtype), tuple(shape), strides, values))
        if wanted := [n for n, (wants_gradient, *_) in enumerate(signature) if wants_gradient]:
            graph = self._specialize(self.graph, inputs)
            outputs = list(map(TensorSpec, graph.outputs, self._output_orders(graph, inputs)))
            return _Training(self, graph, wanted, [x.strides for x in inputs], outputs)
        return self._from_class(None, inputs, self._lower_forward)

    def _lower_forward(self, inputs: Sequence[InputSpec], trace: Trace | None) -> Variant:
        graph = self._specialize(self.graph, inputs, trace)
        layouts = zip(graph.outputs, self._output_orders(graph, inputs), strict=True)
        outputs = [(derive(TensorSpec, y, order), strides_of(y, order)) for y, order in layouts]
        graph = share_repeats(decompose_batch_norms(graph))
        return self._lower(graph, [x.strides for x in inputs], outputs, trace=trace)

    def _output_orders(self, graph: Graph, inputs: Sequence[InputSpec]) -> Sequence[Order]:
        return self._orders or [_following(inputs[0], y) for y in graph.outputs]


def _with_strides(specs: Sequence[TensorSpec]) -> list[tuple[TensorSpec, tuple[int, ...]]]:
    return [(spec, spec.strides) for spec in specs]


def _following(first: InputSpec, y: Value) -> Order:
    is_last = y.rank > 2 and is_channels_last(first.shape, first.strides)
    return innermost(1, y.rank) if is_last else row_major(y.rank)


def _in_memory(gradient: Tensor) -> Tensor:
    """A gradient as plain values. Autograd's may be sparse, lazily negated, or without storage."""
    if is_zero_tensor(gradient):
        return torch.zeros(gradient.shape, dtype=gradient.dtype)
    return gradient.to_dense().resolve_neg()


class _Training(Executable[Variant]):
    """The backward graph for one signature, with the forward program that saves values for it.

    The saved values lie in one block. The backward graph's own signature is its inputs' strides.
    """

    def __init__(
        self,
        function: TensorFunction,
        graph: Graph,
        wanted: Sequence[int],
        strides: Sequence[tuple[int, ...]],
        outputs: Sequence[TensorSpec],
    ) -> None:
        self.derivative = derivative = differentiate(graph, wanted)
        super().__init__(derivative.backward, function.compiler, function.executor)
        saved = derivative.forward.outputs[len(outputs) :]
        self._saved = list(map(TensorSpec, saved, derivative.saved_orders))
        sizes = (round_up(spec.nbytes, CACHE_LINE) for spec in self._saved)
        *self._offsets, self._block_bytes = itertools.accumulate(sizes, initial=0)
        # A gradient that lies like its parameter becomes `.grad` without a copy.
        self._gradients = [
            TensorSpec(graph.inputs[n], order_of(strides[n])) for n in derivative.reaches
        ]
        forward = self._lower(derivative.forward, strides, _with_strides([*outputs, *self._saved]))
        self._forward, self._blocks = forward._replace(outputs=outputs), function.blocks

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The outputs, and the block that holds the saved values."""
        block = torch.from_numpy(self._blocks.take(self._block_bytes))
        addresses = list(map(checked_address, tensors))
        outputs = self._forward.allocate(addresses)
        self.executor.run(self._forward.program, addresses + self._within(block))
        return outputs, block

    def backward(self, tensors: Sequence[Tensor], block: Tensor) -> list[Tensor]:
        """The inputs' gradients, from the outputs' gradients and then the inputs that are read."""
        variant = self.variant(*[x.stride() for x in tensors])
        return variant.run([*map(checked_address, tensors), *self._within(block)])

    def _compile(self, *signature: Any) -> Variant:
        strides = [*signature, *(spec.strides for spec in self._saved)]
        return self._lower(self.graph, strides, _with_strides(self._gradients))

    def _within(self, block: Tensor) -> list[int]:
        start = checked_address(block, "What was saved for the backward pass")
        return [start + offset for offset in self._offsets]


class _Step(torch.autograd.Function):
    """A whole graph as one node of autograd's."""

    @staticmethod
    def forward(ctx: Any, training: _Training, *tensors: Tensor) -> tuple[Tensor, ...]:
        (outputs, block), derivative = training.forward(tensors), training.derivative
        ctx.training = training
        ctx.save_for_backward(*(tensors[n] for n in derivative.reads), block)
        constant = set(range(len(outputs))) - set(derivative.differentiable)
        ctx.mark_non_differentiable(*(outputs[n] for n in constant))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "Stridewise has no gradients of gradients, which create_graph=True asks for. "
                "Run this part of the model in plain PyTorch."
            )
        (*read, block), derivative = ctx.saved_tensors, ctx.training.derivative
        given = [_in_memory(gradients[n]) for n in derivative.differentiable]
        results = ctx.training.backward([*given, *read], block)
        found = dict(zip(derivative.reaches, results, strict=True))
        return None, *map(found.get, range(len(derivative.forward.inputs)))
