"""Where results are put: in place, in a concatenation, or in the caller's array."""

from dataclasses import replace
from unittest import mock

import pytest

from conv_cases import small_integers
from harness import channels_last, check, kernels_of
from planning import TARGETS, apply, conv, graph_of, plan
from stridewise.codegen import default_target, jit
from stridewise.graph import Concat, Conv, Softmax, Transpose
from stridewise.kernels.machine import COSTS
from stridewise.kernels.planar.convolution import Stem
from stridewise.kernels.planar.prefetch import PrefetchQueue
from stridewise.lowering import kernel_arguments
from stridewise.lowering.constants import Constants
from stridewise.lowering.context import PLANE_GAP_LINES, Context, PlanOptions
from stridewise.lowering.convolution.strips import Strips
from stridewise.lowering.rules import chains
from stridewise.lowering.views import innermost, new_view, row_major
from workloads.plans import preferring

TARGET = TARGETS["avx512"]


def softmax(b, x, axis=1):
    return b.add(Softmax(axis), x)


def context_for(make, shape=(4, 32)):
    graph = graph_of(make, shape)
    return graph, Context(graph, PlanOptions(TARGET), Constants(persist=False))


def place(context, node):
    context.node = node
    return context.place(node.output, row_major(2), overwrites=node.inputs)


@pytest.mark.parametrize(("channels", "pitch"), [(3, 3), (21, 21), (30, 32), (256, 272)])
def test_pixels_are_padded_to_vectors_and_kept_off_crowded_cache_sets(channels, pitch):
    _, context = context_for(softmax)
    assert context.temporary("float32", (1, channels, 5), innermost(1, 3)).strides[2] == pitch


@pytest.mark.parametrize("is_needed_later", [False, True])
def test_a_result_overwrites_only_an_input_that_nothing_needs_later(is_needed_later):
    def net(b, x):
        y = softmax(b, x)
        return apply(b, "add", y, x) if is_needed_later else y

    graph, context = context_for(net)
    x = new_view("float32", (4, 32), row_major(2))
    context.bind(graph.inputs[0], x)
    assert (place(context, graph.nodes[0]).buffer is x.buffer) != is_needed_later


def test_producers_write_through_a_concatenation_and_a_transpose_to_the_output():
    def net(b, x):
        halves = apply(b, "exp", x), apply(b, "tanh", x)
        return b.add(Transpose((1, 0, 2)), b.add(Concat(1), *halves))

    program = plan(graph_of(net, (2, 3, 32)), TARGET)
    assert kernels_of(program) == ["map", "map"] and program.arena_bytes == 0


def test_a_trial_leaves_no_trace():
    graph, context = context_for(lambda b, x: b.add(Concat(0), softmax(b, x), softmax(b, x, 0)))
    (x,), first = graph.inputs, graph.nodes[0]
    context.bind(x, new_view("float32", (4, 32), (1, 0)))
    trial = context.trial()
    trial.with_unit_stride(x, 1)
    tried = place(trial, first)
    assert len(trial.calls) == 1 and context.calls == []
    with pytest.raises(KeyError):
        context.view(first.output)
    context.with_unit_stride(x, 1)
    assert len(context.calls) == 1 and place(context, first).buffer is not tried.buffer


def test_pricing_strips_places_nothing():
    def block(b, x):
        return conv(b, conv(b, conv(b, x, 16), 16, 3, groups=16), 16)

    placed, real = [], Context.place

    def spy(context, value, *arguments, **options):
        placed.append((context, value))
        return real(context, value, *arguments, **options)

    with (
        mock.patch.object(Context, "place", spy),
        mock.patch.object(chains, "best_strips", return_value=Strips(-1, (1, 1))) as pricing,
    ):
        plan(graph_of(block, (1, 3, 8, 8)), TARGET)
    final = [value for context, value in placed if context is placed[-1][0]]
    assert pricing.called and len(final) == len(set(final)) == 3


@pytest.mark.parametrize(("last_kernel", "has_gaps"), [(3, True), (1, False)])
def test_crowded_planes_are_spread_unless_a_layer_reads_a_matrix(last_kernel, has_gaps):
    def net(b, x):
        return conv(b, conv(b, x, 32, 3), 32, last_kernel)

    program = plan(graph_of(net, (1, 1, 16, 16, 16)), TARGETS["avx512"], winograd=False)
    assert (program.arena_bytes >= 4 * 32 * 16**3 + 16 * 64 * PLANE_GAP_LINES) == has_gaps


@pytest.mark.parametrize(("channels", "is_streamed"), [(32, True), (24, False)])
def test_a_tensor_that_outgrows_the_caches_is_streamed_in_whole_lines(channels, is_streamed):
    def net(b, x):
        ones = [(1, 1)] * 4
        y = b.add(Conv(*ones), x, b.constant(small_integers(channels, 16, 3, 3)))
        return b.add(Conv(*ones), y, b.constant(small_integers(16, channels, 3, 3)))

    with (
        mock.patch.object(kernel_arguments, "COSTS", replace(COSTS, l3_bytes=4096)),
        mock.patch.object(jit, "address_of", wraps=jit.address_of) as loading,
    ):
        check(net, channels_last(small_integers(2, 16, 9, 11)), tolerance=0, winograd=False)
    streams = any("nontemporal" in call.args[0].source("k") for call in loading.call_args_list)
    assert streams == (is_streamed and default_target().lanes == 16)


@pytest.mark.skipif(default_target().lanes != 16, reason="only whole lines are streamed")
def test_a_stem_prefetches_no_line_that_it_streams():
    def net(b, x):
        return conv(b, conv(b, x, 32, 3), 16, 1)

    with (
        preferring("stem", everywhere=False),
        mock.patch.object(kernel_arguments, "COSTS", replace(COSTS, l3_bytes=4096)),
        mock.patch.object(jit, "address_of", wraps=jit.address_of) as loading,
    ):
        check(net, small_integers(1, 2, 9, 40))
    routines = (call.args[0] for call in loading.call_args_list)
    (stem,) = {each for each in routines if isinstance(each.kernel, Stem)}
    with mock.patch.object(PrefetchQueue, "add", autospec=True) as listing:
        assert "nontemporal" in stem.source("k")
    assert listing.call_count == stem.kernel.scheme.points  # one row of the input for each
