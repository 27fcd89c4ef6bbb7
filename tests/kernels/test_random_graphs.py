"""Whole random nets against the NumPy reference: fusion, layouts and buffers working together."""

from unittest import mock

import numpy as np
import pytest

from harness import assert_close, noise, run_graph
from random_graphs import random_graph
from stridewise.codegen import host_targets
from stridewise.graph import describe, evaluate
from stridewise.passes import canonical

VARIANTS = (
    *[("float32", {}, 2e-4)] * 3,
    ("float32", {"winograd": False}, 5e-5),
    ("float32", {"dynamic": True}, 2e-4),
    ("float32", {"precision": "bfloat16"}, 6e-2),
    ("float16", {}, 1e-2),
)
"""The element type, the compiler's options and the tolerance."""

LARGE_GRAPHS = 5000
"""Later seeds get fewer moves, since nearly all the time goes to compiling."""


def with_rounding(graph, arrays, error):
    """The reference's outputs if each node errs by about this share of its largest value."""
    values = dict(zip(graph.inputs, arrays, strict=True))
    for seed, node in enumerate(graph.nodes):
        y = np.asarray(node.op.evaluate(*(values.get(x, x.data) for x in node.inputs)))
        values[node.output] = (y + error * abs(y).max() * noise(*y.shape, seed=seed)).astype(
            y.dtype
        )
    return [values[y] for y in graph.outputs]


@mock.patch.object(canonical, "LARGE_SKIP_BYTES", 0)
def check_seed(seed):
    dtype, options, tolerance = VARIANTS[seed % len(VARIANTS)]
    moves = 5 + seed // 3 % 10 if seed < LARGE_GRAPHS else 3 + seed // 7 % 7
    graph, arrays = random_graph(seed, dtype, moves)
    outputs, _ = run_graph(
        graph,
        arrays,
        target=host_targets()[seed // 2 % len(host_targets())],
        output_order="channels_last" if seed % 2 else None,
        at_start=seed % 5 == 0,
        **options,
    )
    for number, (actual, expected) in enumerate(zip(outputs, evaluate(graph, arrays), strict=True)):
        try:
            assert_close(actual, expected, tolerance)
        except AssertionError:
            # Terms may cancel, as in the mean of a norm. Then the rounding before counts for more.
            rounded = with_rounding(graph, arrays, tolerance / 30)[number]
            error, drift = (abs(y.astype(float) - expected).max() for y in (actual, rounded))
            assert error <= 3 * drift, describe(graph)


@pytest.mark.parametrize("seed", range(36))
def test_a_random_graph(seed):
    check_seed(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(36, 20_000))
def test_many_random_graphs(seed):
    check_seed(seed)
