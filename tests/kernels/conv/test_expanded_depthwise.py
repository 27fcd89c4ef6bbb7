"""A pointwise layer and a depthwise one in one kernel. On small integers it must be exact."""

import math
import random
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from conv_cases import operator, small_integers, weight_shape
from harness import build, channels_last, check, kernels_of, noise, run_graph
from planning import TARGETS, conv, graph_of, plan
from stridewise.codegen import Target, host_targets
from stridewise.graph import Conv, Elementwise, Reduce
from stridewise.lowering.convolution import expanded_depthwise
from stridewise.lowering.rules import chains
from workloads.notation import Layer

KERNEL = "expanded depthwise"


@contextmanager
def expanding(box=None, is_one_plane=False):
    """Has the kernel run wherever it can, and with `box` cut into such boxes of single panels."""

    def cheapest(*layers):
        own = expanded_depthwise._Estimate(*layers, is_one_plane).plan()
        if box:
            lengths = [n * step for n, step in zip(box, (1, *own.spec.block), strict=True)]
            own = replace(own, cut=own.cut._replace(box=tuple(lengths), panels=1))
        return own

    with (
        mock.patch.object(expanded_depthwise, "_cheapest", cheapest),
        mock.patch.object(chains, "cycles_apart", return_value=math.inf),
    ):
        yield


def block(text, make=small_integers, inputs=16, after=lambda b, x, y: y):
    """The graph's maker and its input, for the depthwise layer that `text` names."""
    layer = Layer.parse(text)
    ones, zeros = (1,) * layer.rank, (0,) * layer.rank

    def net(b, x):
        # The kernel reads past its input's end, so that must lie in the arena.
        x = b.add(Conv(ones, ones, zeros, zeros), x, b.constant(make(inputs, 9, *ones)))
        terms = map(b.constant, (make(layer.channels, inputs, *ones), make(layer.channels)))
        wide = b.add(Elementwise("relu"), b.add(Conv(ones, ones, zeros, zeros), x, *terms))
        terms = map(b.constant, (make(*weight_shape(layer)), make(layer.channels, seed=1)))
        return after(b, wide, b.add(operator(layer), wide, *terms))

    return net, channels_last(make(layer.shape[0], 9, *layer.shape[2:]))


def check_block(text, *, inputs=19, order="channels_last", **options):
    program = check(*block(text, inputs=inputs), tolerance=0, output_order=order, **options)
    assert KERNEL in kernels_of(program)


@pytest.mark.parametrize(
    ("text", "box", "is_one_plane"),
    [
        ("2x54x5x9x31 g54 k3 p1", (2, 2, 1), False),
        ("1x40x19x33 g40 k5 s2 p2", (1, 3, 1), True),
    ],
)
def test_boxes_with_halos(text, box, is_one_plane, target):
    with expanding(box, is_one_plane):
        check_block(text, target=target)


@pytest.mark.parametrize("threads", [1, 3, 64])
def test_a_walk_is_resumed_or_taken_over_at_any_plane(threads):
    """The first task of each thread's share finds no ring."""
    with expanding((1, 2, 1)):
        check_block("2x54x5x9x31 g54 k3 p1", threads=threads)


@pytest.mark.parametrize(
    ("text", "order"),
    [
        ("1x70x4x7x7 g70 k3 s1x2x2 p1", "channels_last"),
        ("1x33x6x5 g33 k3 p4", None),
        ("3x24x1x50 g24 k1x7 p0x3", "channels_last"),
    ],
)
def test_whole_images(text, order):
    with expanding():
        check_block(text, order=order)


@pytest.mark.parametrize(
    ("text", "is_one_plane"), [("2x48x6x3x1 g48 k3 p1", False), ("1x24x9x1 g24 k3 p1", True)]
)
def test_rows_of_one_pixel(text, is_one_plane):
    with expanding(is_one_plane=is_one_plane):
        check_block(text)


@pytest.mark.parametrize("then", ["the sums", "the bias", "another"])
def test_sums_start_from_a_bias_only_if_nothing_else_reads_either(then):
    def net(b, x):
        plain = Conv((1, 1), (1, 1), (0, 0), (0, 0))
        x = b.add(plain, x, b.constant(small_integers(16, 9, 1, 1)))
        sums = b.add(plain, x, b.constant(small_integers(40, 16, 1, 1)))
        bias, another = (b.constant(small_integers(1, 40, 1, 1, seed=seed)) for seed in (0, 1))
        rival = {"the sums": sums, "the bias": bias, "another": another}[then]
        wide = b.add(Elementwise("maximum"), b.add(Elementwise("add"), sums, bias), rival)
        taps = b.constant(small_integers(40, 1, 3, 3))
        return b.add(Conv((1, 1), (1, 1), (1, 1), (1, 1), 40), wide, taps)

    with expanding():
        x = channels_last(small_integers(1, 9, 9, 11))
        assert KERNEL in kernels_of(check(net, x, tolerance=0, output_order="channels_last"))


def test_means_have_the_same_bits_on_any_host(target):
    net, x = block(
        "1x70x4x18x20 g70 k3 p1", noise, 16, lambda b, _, y: b.add(Reduce("mean", (2, 3, 4)), y)
    )
    # The cuts depend on the caches, so this host's own sizes are left out.
    hosts = [Target(target.isa, cores=cores) for cores in (2, 64)]
    with expanding():
        check(net, x, target=target)
        graph = build(net, [x])
        (few, first), (many, second) = (run_graph(graph, [x], target=host) for host in hosts)
    assert np.array_equal(few, many)
    assert kernels_of(first)[-2:] == [KERNEL, "channel means"]
    assert first.calls[-2].tasks < second.calls[-2].tasks
    # Other boxes would seldom change a float32, but there would be more sums to combine.
    assert first.calls[-1].cycles == second.calls[-1].cycles


@pytest.mark.parametrize(
    ("text", "after"),
    [
        ("1x32x9x9 g32 k3 p2 d2", lambda b, x, y: y),
        ("1x32x9x9 g32 k3 p1", lambda b, x, y: b.add(Elementwise("add"), x, y)),
    ],
    ids=["dilated", "expanded tensor is read again"],
)
def test_what_it_cannot_run_goes_to_other_kernels(text, after):
    net, x = block(text, after=after)
    with expanding():
        assert KERNEL not in kernels_of(check(net, x, tolerance=0))


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
def test_it_is_chosen_for_an_inverted_residual(isa):
    def net(b, x):
        return conv(b, conv(b, conv(b, conv(b, x, 16, 3), 96), 96, 3, 2, groups=96), 24)

    assert KERNEL in kernels_of(plan(graph_of(net, (1, 3, 112, 112)), TARGETS[isa]))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(40))
def test_random_blocks(seed):
    draw = random.Random(seed)
    rank, channels = draw.choice((2, 2, 3)), draw.choice((17, 24, 54, 105))
    kernel = [draw.choice((1, 2, 3, 3, 5)) for _ in range(rank - 1)] + [draw.choice((2, 3, 7))]
    sizes = [draw.randint(taps, taps + 60 // rank) for taps in kernel]
    strides = [draw.randint(1, min(taps, 3)) for taps in kernel]
    pads = [draw.randint(0, taps) for taps in kernel]
    shape = (draw.randint(1, 2), channels, *sizes)
    shape, k, s, p = ("x".join(map(str, each)) for each in (shape, kernel, strides, pads))
    box = draw.choice((None, (1, 1, 1), (3, 2, 2)))
    with expanding(box, is_one_plane=rank == 2 and draw.random() < 0.5):
        check_block(
            f"{shape} g{channels} k{k} s{s} p{p}",
            inputs=draw.choice((16, 21, 40)),
            target=draw.choice(host_targets()),
        )
