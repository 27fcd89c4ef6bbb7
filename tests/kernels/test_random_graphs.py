"""Whole random nets against the NumPy reference: fusion, layouts and buffers working together."""

import pytest

from harness import assert_close, run_graph
from random_graphs import random_graph
from stridewise.codegen import host_targets
from stridewise.graph import describe, evaluate

VARIANTS = (
    *[("float32", {}, 2e-4)] * 3,
    ("float32", {"winograd": False}, 5e-5),
    ("float32", {"dynamic": True}, 2e-4),
    ("float32", {"precision": "bfloat16"}, 6e-2),
    ("float16", {}, 1e-2),
)
"""The element type, the compiler's options and the tolerance."""


def check_seed(seed):
    dtype, options, tolerance = VARIANTS[seed % len(VARIANTS)]
    graph, arrays = random_graph(seed, dtype)
    outputs, _ = run_graph(
        graph,
        arrays,
        target=host_targets()[seed // 2 % len(host_targets())],
        output_order="channels_last" if seed % 2 else None,
        at_start=seed % 5 == 0,
        **options,
    )
    for actual, expected in zip(outputs, evaluate(graph, arrays), strict=True):
        try:
            assert_close(actual, expected, tolerance)
        except AssertionError as error:
            error.add_note(describe(graph))
            raise


@pytest.mark.parametrize("seed", range(36))
def test_a_random_graph(seed):
    check_seed(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(36, 1500))
def test_many_random_graphs(seed):
    check_seed(seed)
