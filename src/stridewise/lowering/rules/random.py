"""Random tensors."""

import math
from typing import cast

import numpy as np

from stridewise.graph import Node, Random
from stridewise.kernels.philox import TASK_ELEMENTS, RandomFill
from stridewise.lowering.context import Context
from stridewise.lowering.costs import ceil_div
from stridewise.lowering.launch import Argument, Launch, PlannedCall
from stridewise.lowering.views import View, new_view, row_major

CYCLES_PER_DRAW = 2.0


def fill_launch(kernel: RandomFill, out: View, seed: int, terms: tuple[float, ...]) -> Launch:
    """`out` is a contiguous vector. `terms` are the offset, the scale, the least and the most."""
    arguments: dict[str, Argument] = {
        "out": out,
        "seed": int(np.array(seed, np.uint64).view(np.int64)),
        "terms": tuple(np.array(terms, np.float64).view(np.int64).tolist()),
    }
    return Launch(kernel, arguments, ceil_div(out.size, TASK_ELEMENTS), CYCLES_PER_DRAW * out.size)


def lower_random(context: Context, node: Node) -> None:
    op = cast(Random, node.op)
    dense = new_view(op.dtype, op.shape, row_major(len(op.shape)))
    context.bind(node.output, dense)
    terms = (op.offset, op.scale, -math.inf, op.ceiling if op.kind == "uniform" else math.inf)
    kernel = RandomFill(normal=op.kind == "normal")
    launch = fill_launch(kernel, dense.strided((dense.size,), (1,)), op.seed, terms)
    context.add(PlannedCall("philox", [launch], op.kind))
