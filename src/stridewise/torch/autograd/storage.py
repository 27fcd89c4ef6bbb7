"""The layouts of a forward pass's results, and of what it saves for the backward pass."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stridewise.graph import Value
from stridewise.lowering.views import Order, new_view


class TensorSpec:
    """The type, shape and layout of tensors that are yet to be allocated."""

    def __init__(self, value: Value, order: Order) -> None:
        self.dtype, self.shape = getattr(torch, value.dtype), value.shape
        self.strides = strides_of(value, order)
        self.nbytes: int = math.prod(self.shape) * self.dtype.itemsize

    def allocate(self) -> tuple[Tensor, int]:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        return tensor, tensor.data_ptr()


def strides_of(value: Value, order: Order) -> tuple[int, ...]:
    return new_view(value.dtype, tuple(max(n, 1) for n in value.shape), order).strides


def order_of(strides: Sequence[int]) -> Order:
    """The axes from the outermost to the innermost. A broadcast tensor counts as contiguous."""
    axes = range(len(strides))
    return tuple(axes if 0 in strides else sorted(axes, key=lambda axis: -strides[axis]))
