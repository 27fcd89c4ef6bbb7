"""Runs one convolution, named in the benchmarks' notation, against PyTorch in float64."""

import math

import numpy as np
import torch

from harness import assert_close, build, kernels_of, laid_out, noise, run_graph
from patterns import pattern
from stridewise.graph import Conv, ConvTranspose
from workloads.notation import Layer

WINOGRAD_TOLERANCE = 2e-5
SUM_TOLERANCE = 1e-6


def small_integers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(np.float32)


def weight_shape(layer):
    channels = (layer.shape[1], layer.channels)[:: 1 if layer.transposed else -1]
    return (channels[0], channels[1] // layer.groups, *layer.kernel)


def operator(layer):
    if not layer.transposed:
        return Conv(layer.stride, layer.dilation, layer.padding, layer.padding, layer.groups)
    ends = tuple(p - extra for p, extra in zip(layer.padding, layer.output_padding, strict=True))
    return ConvTranspose(layer.stride, layer.dilation, layer.padding, ends, layer.groups)


def in_torch(layer, *arrays):
    x, weight, *bias = (torch.from_numpy(each.astype(np.float64).copy()) for each in arrays)
    function = getattr(torch, f"conv{'_transpose' if layer.transposed else ''}{layer.rank}d")
    extra = {"output_padding": layer.output_padding} if layer.transposed else {}
    geometry = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
    return function(x, weight, *bias, groups=layer.groups, **geometry, **extra).numpy()


def check_conv(
    text,
    kernel=None,
    *,
    order="channels_last",
    dtype="float32",
    weights_as_input=False,
    data=None,
    **options,
):
    """On small integers every kernel but Winograd's must be exact. `data` names a pattern."""
    layer = Layer.parse(text) if isinstance(text, str) else text
    make = small_integers if dtype == "float32" else lambda *shape: noise(*shape, dtype=dtype)
    terms = [make(*weight_shape(layer)), make(layer.channels)][: 1 + layer.bias]
    x = laid_out(pattern(data, *layer.shape) if data else make(*layer.shape), order)
    inputs = [x, *terms] if weights_as_input else [x]

    def convolve(builder, x, *given):
        return builder.add(operator(layer), x, *(given or map(builder.constant, terms)))

    options.setdefault("output_order", order)
    (actual,), program = run_graph(build(convolve, inputs), inputs, **options)
    expected = in_torch(layer, x, *terms)
    tolerance = WINOGRAD_TOLERANCE if "winograd" in kernels_of(program) else 0
    if data or dtype != "float32":
        # Rounding follows the size of the terms, which on smooth data may cancel.
        sizes = in_torch(layer, *map(np.abs, (x, *terms)))
        # After a spike, each of n additions may err by half a last place, in a random walk.
        walk = max(1, math.sqrt(terms[0].size / layer.channels) / 8)
        tolerance += SUM_TOLERANCE * walk * sizes.max() / max(np.abs(expected).max(), 1e-300)
    assert_close(actual, expected, tolerance)
    assert kernel is None or kernel in kernels_of(program)
    if options["output_order"] == "own":
        as_expected = actual if x.flags.c_contiguous else np.moveaxis(actual, 1, -1)
        assert as_expected.flags.c_contiguous, "the output is not laid out as the input is"
        may_convert = x.flags.c_contiguous or layer.transposed  # which may be cropped afterwards
        assert may_convert or "convert" not in kernels_of(program)
    return program
