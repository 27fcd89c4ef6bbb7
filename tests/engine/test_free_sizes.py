"""Shapes that are filled in from a size class, against the references and against fresh models."""

import random
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest

import planning
from free_graphs import free_graph
from harness import Guarded, PoisoningExecutor, assert_close, kernels_of, laid_out, noise
from planning import conv
from stridewise import InputError, ModelError, graph, passes
from stridewise.codegen import host_targets
from stridewise.engine import classes
from stridewise.engine.programs import ArrayExecutable
from stridewise.formats.imported import Imported, Port
from stridewise.graph import FREE, Builder, evaluate
from stridewise.kernels.conv.multiply import PAIRS
from stridewise.lowering import Compiler
from stridewise.lowering.convolution.strips import Strips
from stridewise.lowering.rules import chains
from workloads.plans import multiplying_in, on_amx


def executable_of(net, **options):
    net = passes.simplify(net)
    ports = tuple(Port.of(x.name, x) for x in net.inputs)
    compiler = Compiler(dynamic=True, persist=False, **options)
    return ArrayExecutable(Imported(net, ports, (), None), compiler, PoisoningExecutor(2))


def net_of(make, *types):
    builder = Builder()
    typed = (each if isinstance(each[0], str) else ("float32", each) for each in types)
    inputs = [builder.input(f"x{n}", *each) for n, each in enumerate(typed)]
    return builder.finish(make(builder, *inputs))


def run(executable, *arrays):
    """The first output and the program, with every array against unreadable pages."""
    inputs = [Guarded.copy_of(array) for array in arrays]
    (program, (spec,), executor), addresses, _ = executable.bind([x.array for x in inputs])
    output = Guarded(spec.shape, spec.dtype, [n * spec.dtype.itemsize for n in spec.strides])
    executor.run(program, [*addresses, output.array.ctypes.data])
    return output.take(), program


def check(executable, *arrays, tolerance=2e-5):
    y, program = run(executable, *arrays)
    assert_close(y, evaluate(executable.graph, arrays)[0], tolerance)
    assert program.notes == ()
    return y, program


@contextmanager
def in_strips(*sizes):
    with mock.patch.object(chains, "best_strips", lambda _, layers, __: Strips(len(layers), sizes)):
        yield


def check_random_graph(seed, moves, count):
    net, draw, targets = free_graph(seed, moves), random.Random(seed), host_targets()
    options = {"target": targets[seed % len(targets)]}
    shared, rank = executable_of(net, **options), net.inputs[0].rank - 2
    low, high = draw.choice([(9, 33), (2, 9), (1, 35)] if rank < 3 else [(5, 9), (1, 10)])
    order, batches = draw.choice((None, "channels_last")), draw.choice(((1,), (1,), (2, 3, 5)))
    with in_strips(draw.choice((1, 2, 3, 5)), draw.choice((2, 4))) if seed % 2 else nullcontext():
        for _ in range(count):
            sizes = (draw.randrange(low, high) for _ in range(rank))
            x = laid_out(noise(draw.choice(batches), net.inputs[0].shape[1], *sizes), order)
            try:
                (expected,) = evaluate(net, [x])
            except ModelError:
                with pytest.raises(InputError, match="do not fit this model"):
                    run(shared, x)
                continue
            y, _ = run(shared, x)
            # The reference's norm of a constant is rounding noise, where the true result is 0.
            assert_close(y, np.where(abs(expected) < 1e-15, 0, expected), 1e-3)
            assert y.tobytes() == run(executable_of(net, **options), x)[0].tobytes()
    return shared


@pytest.mark.parametrize("seed", range(4))
def test_a_random_graph_gives_each_shape_the_bits_of_a_fresh_model(seed):
    check_random_graph(seed, 3, 4)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4, 400))
def test_many_random_graphs(seed):
    check_random_graph(seed, 3 + seed % 4, 8)


def test_a_quantised_net_gets_the_same_kernels_as_with_fixed_sizes():
    def layer(b, x, *shape, groups=1):
        grid = b.constant(np.float32(1)), b.constant(np.uint8(100))
        x = b.add(graph.Dequantize(), b.add(graph.Quantize(), x, *grid), *grid)
        codes = b.constant(np.sign(noise(*shape)).astype(np.int8))
        weight = b.add(graph.Dequantize(), codes, grid[0], b.constant(np.int8(0)))
        pads = (shape[-1] // 2,) * 2
        return b.add(graph.Conv((1, 1), (1, 1), pads, pads, groups), x, weight)

    def net(b, x):
        x = layer(b, layer(b, x, 32, 3, 5, 5), 16, 32, 3, 3)
        return layer(b, layer(b, x, 48, 16, 1, 1), 48, 1, 3, 3, groups=48)

    free = executable_of(net_of(net, (FREE, 3, FREE, FREE)), winograd=False)
    for shape in ((2, 3, 21, 30), (3, 3, 32, 19)):
        _, program = check(free, noise(*shape) * 9, tolerance=0)
    assert free.classes.lowerings == 1
    fixed = planning.plan(net_of(net, shape), host_targets()[0], winograd=False)
    assert kernels_of(program) == kernels_of(fixed)


def test_one_lowering_serves_a_class_and_no_more():
    model = executable_of(net_of(lambda b, x: conv(b, x, 8, 3, 2), (1, 3, 5, FREE)))
    for width in range(33, 129):
        check(model, noise(1, 3, 5, width))
    assert model.classes.lowerings == 1
    for width, lowerings in ((32, 2), (129, 3), (100, 3), (9, 3)):
        check(model, noise(1, 3, 5, width))
        assert model.classes.lowerings == lowerings


def test_the_arena_is_as_large_as_each_shape_needs():
    model = executable_of(net_of(lambda b, x: conv(b, conv(b, x, 16), 16, 1, 2), (1, 16, 8, FREE)))
    for width in (40, 128, 64):
        x = laid_out(noise(1, 16, 8, width), "channels_last")
        assert x.nbytes <= check(model, x)[1].arena_bytes <= x.nbytes + 8192


@pytest.mark.parametrize("rank", [2, 3])
def test_an_expanded_depthwise_layer_serves_a_size_class(rank):
    def block(b, x):
        y = conv(b, conv(b, conv(b, x, 16, 1), 40, 1), 40, 3, 2, groups=40)
        return b.add(graph.Reduce("mean", tuple(range(2, 2 + rank))), y)

    model = executable_of(net_of(block, (FREE, 16, *[FREE] * rank)))
    with mock.patch.object(chains, "cycles_apart", return_value=1e12):
        for sizes in ((9, 10, 33), (11, 15, 64), (14, 13, 50)):
            _, program = check(model, laid_out(noise(2, 16, *sizes[-rank:]), "channels_last"))
            assert "expanded depthwise" in kernels_of(program)
    assert model.classes.lowerings == 1


@pytest.mark.parametrize("stride", [1, 2])
def test_strips_repeat_along_free_axes(stride):
    def block(b, x):
        y = conv(b, conv(b, x, 16), 16, 3, stride, groups=16)
        return b.add(graph.Elementwise("subtract"), y, b.add(graph.Reduce("mean", (2, 3)), y))

    model = executable_of(net_of(block, (FREE, 16, FREE, 6)))
    with in_strips(4, 1):
        for batch, height in ((2, 13), (3, 14), (2, 20), (5, 23), (2, 32)):
            _, program = check(model, laid_out(noise(batch, 16, height, 6), "channels_last"))
            assert kernels_of(program)[0] == "strips"
            assert program.calls[0].tasks == batch * ((-(-height // stride) - 2) // 4 + 1)
    assert model.classes.lowerings == 1


@pytest.mark.long
@pytest.mark.parametrize("plan", ["direct", "fused", "staged"])
def test_scaled_pairs_serve_a_whole_size_class(plan):
    op, weight = graph.Conv(*[(1, 1)] * 4), noise(24, 21, 3, 3)
    net = net_of(lambda b, x: b.add(op, x, b.constant(weight)), (FREE, 21, FREE, FREE))
    with multiplying_in(PAIRS, plan):
        model = executable_of(net, precision="reduced")
        for shape in ((2, 21, 17, 30), (3, 21, 29, 19), (2, 21, 23, 23)):
            check(model, noise(*shape), tolerance=2e-3)
    assert model.classes.lowerings == 1


@pytest.mark.parametrize("strips", [False, True])
def test_amx_serves_a_whole_size_class(strips):
    def block(b, x):
        return conv(b, conv(b, conv(b, x, 32), 32, 3, groups=32 if strips else 1), 24)

    net = net_of(block, (FREE, 16, FREE, FREE))
    with (
        on_amx(everywhere=False),
        mock.patch.object(chains, "expanded_plan", return_value=None),
        in_strips(4, 1) if strips else nullcontext(),
    ):
        model = executable_of(net, precision="bfloat16")
        for shape in ((2, 16, 17, 30), (3, 16, 29, 19), (2, 16, 23, 23)):
            _, program = check(model, laid_out(noise(*shape), "channels_last"), tolerance=2e-2)
    assert ("strips" in kernels_of(program)) == strips
    assert model.classes.lowerings == 1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_product_takes_all_its_sizes_as_it_runs(precision):
    net = net_of(lambda b, x, y: b.add(graph.MatMul(), x, y), (FREE, FREE), (FREE, FREE))
    model = executable_of(net, precision=precision)
    codes = set()
    for rows, depth, columns in ((9, 33, 128), (32, 128, 33), (17, 64, 64), (11, 67, 95)):
        arrays = noise(rows, depth).round(), noise(depth, columns).round()
        codes.add(check(model, *arrays, tolerance=0)[1].calls[-1].code)
    assert len(codes) == model.classes.lowerings == 1


def test_counts_and_integer_inputs_share_one_class():
    def first_rows(b, x, count):
        op = graph.Slice((0,), (0,), (0,), (1,))
        return b.add(graph.Elementwise("abs"), *b.add_node(op, x, symbolic={"ends": count}))

    model = executable_of(net_of(first_rows, (FREE, 4), ("int64", (1,))))
    for rows, count in ((37, 5), (1000, 999), (3, 2), (400, 37)):
        check(model, noise(rows, 4), np.array([count]))
    assert model.classes.lowerings == 1
    for rows, count in ((0, 0), (5, 0), (0, 5), (1, 1), (5, 9), (5, -1)):
        check(model, noise(rows, 4), np.array([count]))


def test_a_branch_on_a_size_is_taken_anew_for_each_shape():
    def by_parity(b, x):
        two, zero = (b.constant(np.array([n])) for n in (2, 0))
        rest = b.add(graph.Elementwise("modulo"), b.add(graph.ShapeOf(), x), two)
        is_even = b.add(graph.Elementwise("equal"), rest, zero)
        return b.add(
            graph.If(), is_even, *(b.add(graph.Elementwise(f), x) for f in ("abs", "negate"))
        )

    model = executable_of(net_of(by_parity, (FREE,)))
    for size in range(2, 12):
        check(model, noise(size))
    assert model.classes.lowerings == 2


def test_crops_and_flips_have_free_strides():
    model = executable_of(net_of(lambda b, x: b.add(graph.Elementwise("abs"), x), (FREE, FREE)))
    for size in range(9, 14):
        check(model, noise(size + 3, 2 * size)[:size, :size])
        check(model, noise(size + 3, 2 * size)[::-1, ::2])
    assert model.classes.lowerings <= 3


def test_a_misfit_is_refused_in_a_class_that_is_ready():
    model = executable_of(net_of(lambda b, x: b.add(graph.Reshape((-1, 4)), x), (FREE,)))
    check(model, noise(40))
    for size in (41, 42):
        with pytest.raises(InputError, match=rf"cannot reshape \[{size}\]"):
            run(model, noise(size))
    check(model, noise(44))


def test_a_pinned_size_is_reported_and_its_lowerings_are_bounded(monkeypatch):
    def wrapped(b, x):  # The indices of a pad that wraps round several times are a constant.
        return b.add(graph.Pad((40,), (0,), "wrap"), x, layer="ring")

    monkeypatch.setattr(classes, "TRACES_KEPT", 3)
    model = executable_of(net_of(wrapped, (FREE,)))
    for size in range(2, 9):
        y, program = run(model, x := noise(size))
        assert np.array_equal(y, np.pad(x, (40, 0), "wrap"))
        assert "needs the exact value of a free size" in program.notes[0]
    assert len(model.classes) == 3
