"""A host's cores and its last-level cache change no kernel, no packed weight and no result."""

from dataclasses import replace
from unittest import mock

import pytest
from test_plan_snapshots import NETS

from harness import build, channels_last, noise, run_graph
from planning import TARGETS, conv, graph_of, ones, plan
from stridewise.codegen import default_target
from stridewise.codegen.target import MIB
from stridewise.graph import Conv, GroupNorm
from stridewise.lowering import compiler

HOSTS = [(1, 4 * MIB), (2, 32 * MIB), (16, 16 * MIB), (64, 256 * MIB)]


def hosts(target):
    return [replace(target, cores=cores, l3_bytes=l3_bytes) for cores, l3_bytes in HOSTS]


def cached_by(graph, target, precision):
    """All that compiling would put in the cache: the routines, and the forms of the weights."""
    with mock.patch.object(compiler.Compiler, "_pack") as pack:
        plan(graph, target, precision=precision)
    context = pack.call_args.args[0]
    routines = [each.encode(target)[0] for call in context.calls for each in call.launches]
    return routines, [order.key for order, _ in context.packing.values()]


def bottleneck(b, x):
    return conv(b, conv(b, conv(b, conv(b, x, 64), 64, 3), 256), 256, 3, stride=2)


@pytest.mark.parametrize("isa", ["amx", "avx512", "avx2", "neon"])
@pytest.mark.parametrize("net", [*NETS, "bottleneck"])
def test_every_host_needs_the_same_cache(net, isa):
    graph = NETS[net]() if net in NETS else graph_of(bottleneck, (1, 256, 56, 56))
    precision = "bfloat16" if isa == "amx" else "float32"
    first, *others = (cached_by(graph, host, precision) for host in hosts(TARGETS[isa]))
    assert first[0] and all(other == first for other in others)


@pytest.mark.parametrize(("kernel", "normalizes"), [(1, False), (3, False), (1, True)])
def test_more_cores_get_more_tasks_and_the_same_bits(kernel, normalizes):
    def net(b, x):
        pads = (kernel // 2,) * 2
        weights = b.constant(noise(200, 160, kernel, kernel))
        y = b.add(Conv((1, 1), (1, 1), pads, pads), x, weights)
        return b.add(GroupNorm(200, 1e-5), y, ones(b, 200), ones(b, 200)) if normalizes else y

    x = channels_last(noise(1, 160, 13, 15))
    graph = build(net, [x])
    runs = [run_graph(graph, [x], target=host, winograd=False) for host in hosts(default_target())]
    assert len({outputs[0].tobytes() for outputs, _ in runs}) == 1
    tasks = [max(program.calls, key=lambda call: call.flops).tasks for _, program in runs]
    assert tasks[0] == tasks[1] <= tasks[-1]
    assert normalizes or tasks[-1] > tasks[0]


def test_winograd_leaves_tasks_for_many_cores():
    graph = graph_of(lambda b, x: conv(b, x, 128, 3), (1, 128, 64, 64))
    program = plan(graph, TARGETS["avx512"])
    heaviest = max(program.calls, key=lambda call: call.flops)
    assert heaviest.kernel == "winograd" and heaviest.tasks >= 64
