"""The NumPy references are the kernels' oracle, so they are held to PyTorch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import stridewise as sw
from harness import noise
from stridewise.graph import (
    FREE,
    AdaptivePool,
    Builder,
    Conv,
    ConvTranspose,
    Elementwise,
    Graph,
    GroupNorm,
    Pool,
    Reshape,
    Resize,
    Value,
    describe,
    verify,
)


def agrees(op, function, *arrays):
    expected = function(*map(torch.from_numpy, arrays)).numpy()
    assert op.infer(*map(Value.constant, arrays)) == (expected.dtype.name, expected.shape)
    np.testing.assert_allclose(op.evaluate(*arrays), expected, rtol=1e-9, atol=1e-9)


def draws(seed):
    generator = np.random.default_rng(seed)
    rank = seed % 3 + 1
    return (
        rank,
        generator,
        lambda low, high: tuple(generator.integers(low, high + 1, rank).tolist()),
    )


@pytest.mark.parametrize("seed", range(30))
def test_convolutions(seed):
    rank, generator, each = draws(seed)
    kernel, strides, dilations, pads = each(1, 3), each(1, 3), each(1, 2), each(0, 2)
    groups, fan_in, fan_out = generator.integers(1, 4, 3).tolist()
    x, bias = (
        generator.random((2, groups * fan_in, *each(5, 8))),
        generator.random(groups * fan_out),
    )
    conv, transposed = (getattr(F, f"{name}{rank}d") for name in ("conv", "conv_transpose"))
    agrees(
        Conv(strides, dilations, pads, pads, groups),
        lambda *inputs: conv(*inputs, strides, pads, dilations, groups),
        *(x, generator.random((groups * fan_out, fan_in, *kernel)), bias),
    )
    extra = tuple(stride - 1 for stride in strides)
    agrees(
        ConvTranspose(strides, dilations, pads, tuple(np.subtract(pads, extra).tolist()), groups),
        lambda *inputs: transposed(*inputs, strides, pads, extra, groups, dilations),
        *(x, generator.random((groups * fan_in, fan_out, *kernel)), bias),
    )


@pytest.mark.parametrize("seed", range(30))
def test_pools(seed):
    rank, generator, each = draws(seed)
    kernel, strides, dilations, pads = each(2, 3), each(1, 3), each(1, 2), each(0, 1)
    ceil, counted = (generator.random(2) < 0.5).tolist()
    x, sizes = generator.standard_normal((2, 3, *each(5, 9))).round(1), each(1, 11)

    def torch_pool(name):
        return getattr(F, f"{name}_pool{rank}d")

    for i, kind in enumerate(("max", "argmax")):
        arguments = kernel, strides, pads, dilations, ceil
        op = Pool(kind, kernel, strides, dilations, pads, pads, ceil)
        agrees(op, lambda x, i=i, a=arguments: torch_pool("max")(x, *a, return_indices=True)[i], x)
        agrees(
            AdaptivePool(kind, sizes),
            lambda x, i=i: torch_pool("adaptive_max")(x, sizes, True)[i],
            x,
        )
    op = Pool("average", kernel, strides, (1,) * rank, pads, pads, ceil, counted)
    agrees(op, lambda x: torch_pool("avg")(x, kernel, strides, pads, ceil, counted), x)
    agrees(AdaptivePool("average", sizes), lambda x: torch_pool("adaptive_avg")(x, sizes), x)


def test_a_norm_survives_a_large_mean():
    x, ones = noise(1, 3, 50, 50, dtype="float64") * 0.01 + 100, np.ones(3)
    agrees(GroupNorm(0, 1e-5), lambda x, a, b: F.group_norm(x, 3, a, b), x, ones, ones)


@pytest.mark.parametrize(
    ("mode", "rule"), [("nearest", "asymmetric"), ("nearest-exact", "tf_half_pixel_for_nn")]
)
def test_nearest_breaks_ties_as_pytorch_does(mode, rule):
    for size in range(1, 42, 5):
        x = torch.arange(float(size)).reshape(1, 1, 1, size)
        for length in range(1, 90):
            op = Resize((3,), (length,), coordinates=rule, like_torch=True, rounding="floor")
            expected = F.interpolate(x, (1, length), mode=mode)
            np.testing.assert_array_equal(op.evaluate(x.numpy()), expected)


def test_empty_adaptive_pools():
    assert AdaptivePool("average", (0, 2)).evaluate(noise(1, 2, 3, 4)).shape == (1, 2, 0, 2)
    with pytest.raises(sw.ModelError, match="empty"):
        AdaptivePool("average", (2, 2)).infer(Value.constant(noise(1, 2, 0, 4)))


def test_a_reshape_finds_the_rest_beside_a_free_size():
    x = Value("x", "float32", (FREE, 4, 3))
    assert Reshape((0, -1), copy_zeros=True).infer(x).shape == (FREE, 12)


def test_the_builder_folds_constants_and_names_the_layer():
    builder = Builder()
    x, two = builder.input("x", "float32", (FREE, 3)), builder.constant(np.float32(2))
    four = builder.add(Elementwise("add"), two, two)
    graph = builder.finish(builder.add(Elementwise("multiply"), x, four, layer="scale"))
    assert "Elementwise(%0, 4.0, function='multiply')  # \"scale\"" in describe(graph)
    with pytest.raises(sw.ModelError, match='layer "sum": the shapes'):
        builder.add(Elementwise("add"), x, builder.constant(noise(2)), layer="sum")


def test_the_verifier_finds_a_use_before_its_making():
    builder = Builder()
    x = builder.input("x", "float32", (3,))
    graph = builder.finish(builder.add(Elementwise("exp"), builder.add(Elementwise("sin"), x)))
    verify(graph)
    with pytest.raises(sw.ModelError, match="before it is made"):
        verify(Graph(graph.inputs, graph.outputs, graph.nodes[::-1]))
