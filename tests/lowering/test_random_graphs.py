"""Whole random nets against the NumPy reference: fusion, layouts and buffers working together.

How much error is fair depends on the net, since terms may cancel and a norm may magnify what is
left. So each net's bound is worked out before it runs, from how far the reference itself moves when
its operands are disturbed in their last place.
"""

from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from harness import noise, run_graph
from patterns import PATTERNS
from random_graphs import random_graph
from stridewise.codegen import host_targets
from stridewise.graph import (
    Conv,
    ConvTranspose,
    Elementwise,
    GroupNorm,
    LayerNorm,
    MatMul,
    Pool,
    describe,
)
from stridewise.graph.operators.fused import NormFactors
from stridewise.kernels.conv.multiply import PAIRS
from stridewise.passes import canonical, narrowing
from workloads.plans import NoSuchPlan, multiplying_in, on_amx

ROUNDING = {"float32": 2**-23, "float16": 2**-12, "bfloat16": 2**-9, "reduced": 2**-12}
WINOGRAD_ROUNDING = 1e-6
"""As a share of a layer's largest output, because a tile mixes large values with small."""
PAIRS_ROUNDING = 3e-4
"""The same for 16-bit pairs, whose channels share a scale."""
GELU_ERROR = 2e-7
"""As a share of its largest input, because it comes from an approximation of erf."""
TRIALS, MARGIN = 3, 2
LARGE_GRAPHS = 5000
"""Later seeds get fewer moves, since nearly all the time goes to compiling."""


class Variant(NamedTuple):
    dtype: str = "float32"
    precision: str = "float32"
    winograd: bool = True
    dynamic: bool = False


VARIANTS = (
    *[Variant()] * 3,
    Variant(winograd=False),
    Variant(dynamic=True),
    Variant(precision="bfloat16"),
    Variant("float16"),
)


def own_error(op, inputs, y, variant):
    """The size of the error that an operator adds to every element, however small that is."""
    if isinstance(op, Conv | ConvTranspose | MatMul):
        terms = inputs[0].shape[-1] if op == MatMul() else inputs[1].size / y.shape[1]
        summing = ROUNDING["float32"] * (1 + terms**0.5 / 16)  # rounding errors walk at random
        summing += PAIRS_ROUNDING * (variant.precision == "reduced")
        return abs(y).max() * max(summing, WINOGRAD_ROUNDING * variant.winograd)
    if isinstance(op, GroupNorm):  # as in PyTorch it is x * a + b, and a large mean makes b large
        _, addends = NormFactors(op.groups, op.epsilon).evaluate_all(*inputs)
        return abs(addends).max() * ROUNDING["float32"]
    if isinstance(op, LayerNorm):  # a constant row keeps the rounding of its mean's correction
        return abs(inputs[0]).max() * ROUNDING["float32"] ** 2 / op.epsilon**0.5
    return abs(inputs[0]).max() * GELU_ERROR if op == Elementwise("gelu") else 0


def reference(graph, arrays, variant, trial=None):
    """The outputs in float64. In a `trial`, each node errs as the variant's arithmetic might."""
    rng, values = np.random.default_rng(trial), dict(zip(graph.inputs, arrays, strict=True))

    def disturbed(x, share):
        # Equal numbers round alike, so errors need not average out over a constant background.
        distinct, places = np.unique(x, return_inverse=True)
        return x * (1 + share * rng.standard_normal(distinct.shape)[places].reshape(x.shape))

    for node in graph.nodes:
        inputs = [values.get(x, x.data).astype(np.float64) for x in node.inputs]
        if trial is None:
            values[node.output] = np.asarray(node.op.evaluate(*inputs))
            continue
        reads_16_bits = isinstance(node.op, Conv | ConvTranspose | MatMul | Pool | GroupNorm)
        share = max(ROUNDING[variant.dtype], ROUNDING[variant.precision] * reads_16_bits)
        y = np.asarray(node.op.evaluate(*(disturbed(x, share) for x in inputs)))
        y = y + own_error(node.op, inputs, y, variant) * noise(*y.shape, seed=trial)
        values[node.output] = disturbed(y, share)
    return [values[y].astype(np.float64) for y in graph.outputs]


def problem(seed, variant=None):
    """The variant, the graph, its inputs, its exact outputs, and the error allowed in each."""
    variant = variant or VARIANTS[seed % len(VARIANTS)]
    moves = 5 + seed // 3 % 10 if seed < LARGE_GRAPHS else 3 + seed // 7 % 7
    beyond_range = ("huge", "tiny") if variant.dtype == "float16" else ()
    patterns = [name for name in PATTERNS if name not in beyond_range] * (seed % 3 == 0)
    graph, arrays = random_graph(seed, variant.dtype, moves, patterns)
    exact = reference(graph, arrays, variant)
    trials = [reference(graph, arrays, variant, trial) for trial in range(TRIALS)]
    bounds = [
        MARGIN * max(ROUNDING[variant.dtype] * abs(y).max(), *(abs(z - y).max() for z in tried))
        for y, *tried in zip(exact, *trials, strict=True)
    ]
    return variant, graph, arrays, exact, bounds


@mock.patch.object(canonical, "LARGE_SKIP_BYTES", 0)
@mock.patch.object(narrowing.bounds, "LARGE_BYTES", 0)
def errors_over_bounds(seed, variant=None):
    variant, graph, arrays, exact, bounds = problem(seed, variant)
    outputs, _ = run_graph(
        graph,
        arrays,
        target=host_targets()[seed // 2 % len(host_targets())],
        output_order="channels_last" if seed % 2 else None,
        at_start=seed % 5 == 0,
        precision=variant.precision,
        winograd=variant.winograd,
        dynamic=variant.dynamic,
    )
    assert [y.shape for y in outputs] == [y.shape for y in exact]
    smallest = float(np.finfo(variant.dtype).tiny)
    errors = (abs(a.astype(np.float64) - b).max() for a, b in zip(outputs, exact, strict=True))
    return graph, [error / (bound + smallest) for error, bound in zip(errors, bounds, strict=True)]


def check_seed(seed, variant=None):
    graph, shares = errors_over_bounds(seed, variant)
    assert all(share <= 1 for share in shares), f"{shares} of the bounds in\n{describe(graph)}"


@pytest.mark.parametrize("seed", range(36))
def test_a_random_graph(seed):
    check_seed(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(36, 20_000))
def test_many_random_graphs(seed):
    check_seed(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(300))
def test_random_graphs_with_pairs_in_every_layer(seed):
    try:
        with multiplying_in(PAIRS, everywhere=False):
            check_seed(seed, Variant(precision="reduced", dynamic=seed % 4 == 0))
    except NoSuchPlan:
        pytest.skip("this graph has no dense layer")


@pytest.mark.long
@pytest.mark.parametrize("seed", range(300))
def test_random_graphs_with_amx_in_every_layer(seed):
    try:
        with on_amx(everywhere=False):
            check_seed(seed, Variant(precision="bfloat16", dynamic=seed % 4 == 0))
    except NoSuchPlan:
        pytest.skip("this graph has no convolution")
