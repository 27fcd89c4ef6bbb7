"""Plans graphs for fixed targets. No code is generated, so any machine can plan for any other."""

from dataclasses import replace
from unittest import mock

import numpy as np

from stridewise import passes
from stridewise.base.arrays import dense_strides
from stridewise.codegen import Target, jit
from stridewise.codegen.target import INSTRUCTION_SETS, KIB, MIB
from stridewise.graph import Builder, Conv, Elementwise
from stridewise.lowering import Compiler
from stridewise.lowering.constants import Constants
from stridewise.lowering.views import Buffer

_ISAS = {isa.name: isa for isa in INSTRUCTION_SETS}
TARGETS = {
    "avx512": Target(replace(_ISAS["avx512"], extras=()), 32 * KIB, MIB, cores=8),
    "avx512bf16": Target(_ISAS["avx512"], 48 * KIB, 2 * MIB, cores=16),
    "amx": Target(_ISAS["amx"], 48 * KIB, 2 * MIB, cores=16, weak_products=("bfloat16",)),
    "avx2": Target(_ISAS["avx2"], 32 * KIB, 512 * KIB, cores=4),
    "neon": Target(_ISAS["neon"], 64 * KIB, MIB, cores=4),
}


def graph_of(make, *shapes):
    """The simplified graph whose output `make(builder, *inputs)` gives."""
    builder = Builder()
    inputs = [builder.input(f"x{n}", "float32", shape) for n, shape in enumerate(shapes)]
    return passes.specialize(passes.simplify(builder.finish(make(builder, *inputs))), shapes)


def plan(graph, target, **options):
    """The program for row-major arrays. It has neither code nor packed weights, and cannot run."""
    strides = ([dense_strides(x.shape) for x in side] for side in (graph.inputs, graph.outputs))
    with (
        mock.patch.object(jit, "address_of", return_value=0),
        mock.patch.object(Constants, "packed", return_value=Buffer(0)),
    ):
        return Compiler(target=target, persist=False, **options).lower(graph, *strides)


def ones(builder, *shape):
    return builder.constant(np.ones(shape, np.float32))


def conv(builder, x, channels, kernel=1, stride=1, groups=1):
    """A convolution with "same" padding."""
    rank = x.rank - 2
    pads = (kernel // 2,) * rank
    weight = ones(builder, channels, x.shape[1] // groups, *(kernel,) * rank)
    return builder.add(Conv((stride,) * rank, (1,) * rank, pads, pads, groups), x, weight)


def apply(builder, function, *inputs):
    return builder.add(Elementwise(function), *inputs)
