"""Each line is compared with PyTorch: at the example's sizes, and traced free at others."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import graph_tools
import stridewise as sw
from harness import assert_close
from versions import needs_free_sizes

EXAMPLE, OTHER = (1, 4, 10, 12), (3, 4, 13, 9)
aten = torch.ops.aten


def w(*shape):
    return torch.linspace(-1, 2, math.prod(shape)).mul(37).sin().reshape(shape)


W = {shape: w(*shape) for shape in [(4,), (6,), (6, 4), (6, 2, 3, 2), (4, 3, 3, 4), (6, 4, 3)]}
VOLUME_WEIGHT, ROWS = w(2, 1, 2, 3, 3), torch.tensor([3, -1, 0])
RECURRENT = [
    nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=3).requires_grad_(False),
    nn.GRU(4, 3, bidirectional=True).requires_grad_(False),
    nn.RNN(4, 2).requires_grad_(False),
    nn.RNN(4, 3, nonlinearity="relu", bias=False, batch_first=True).requires_grad_(False),
]


def spectrogram(x, **options):
    return torch.stft(x, 16, 3, 12, torch.hann_window(12), return_complex=True, **options)


def assigned(x):
    y = x * 2
    y[:, :2] = 1
    y[:, 3].mul_(x[:, 0])
    y[..., 1:-1] += x[..., 2:]
    return y


def changed_under_a_view(x):
    y = x + 1
    view = y.transpose(2, 3)
    y.relu_()
    return view


def without_gradients(x):
    with torch.no_grad():
        return x.relu() + 1


def padded_to_even(x):
    return F.max_pool2d(F.pad(x, (0, x.shape[3] % 2, 0, -x.shape[2] % 2), value=-math.inf), 2)


def attention(x, **options):
    return F.scaled_dot_product_attention(x, x.flip(2), x.cos(), **options)


CASES = {
    "conv": lambda x: (
        F.conv2d(x, W[6, 2, 3, 2], W[6,], (2, 1), (1, 2), (1, 2), groups=2),
        F.conv2d(x, W[6, 2, 3, 2], padding="same", groups=2),
        F.conv2d(x[0], W[6, 2, 3, 2], padding="valid", groups=2),
        F.conv1d(x[:, :, 0], W[6, 4, 3], stride=2),
        F.conv3d(x[:, None], VOLUME_WEIGHT, padding=1),
    ),
    "transposed conv": lambda x: (
        F.conv_transpose2d(x, W[4, 3, 3, 4], None, (2, 3), (1, 2), (1, 2)),
        F.conv_transpose2d(x, W[4, 3, 3, 4], W[6,], 2, 1, 0, 2, (1, 2)) * W[6,][:, None, None],
    ),
    "pool": lambda x: (
        *F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True),
        F.max_pool1d(x[:, 0], 2),
        F.max_pool3d(x, 3, 3, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 2, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, 3, 1, 1, count_include_pad=False, divisor_override=2),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=-5),
        F.avg_pool2d(x, 1, divisor_override=3),
        F.avg_pool2d(F.adaptive_max_pool2d(x, 2), 2, divisor_override=3),
        F.lp_pool2d(x, 2, 2),
    ),
    "adaptive pool": lambda x: (
        F.adaptive_avg_pool2d(x, (7, 3)),
        F.adaptive_avg_pool2d(x, (1, None)),
        F.adaptive_avg_pool3d(x, 1),
        *F.adaptive_max_pool2d(x, 4, return_indices=True),
    ),
    "norm": lambda x: (
        F.batch_norm(x, W[4,], W[4,].abs(), W[4,] + 2, W[4,]),
        F.batch_norm(x, None, None, W[4,], None, training=True),
        F.instance_norm(x),
        F.instance_norm(x, W[4,], W[4,].abs(), use_input_stats=False),
        F.group_norm(x, 2, W[4,], W[4,] + 1) * 3 + 1,
        F.layer_norm(x.movedim(1, -1), (4,), W[4,], W[4,]),
        F.rms_norm(x.movedim(1, -1), (4,), W[4,]),
        F.local_response_norm(x, 3),
        F.normalize(x),
        x.softmax(1),
        x.log_softmax(-1),
    ),
    "nearest": lambda x: tuple(
        F.interpolate(x, mode=mode, **size)
        for mode in ("nearest", "nearest-exact")
        for size in ({"size": (26, 7)}, {"scale_factor": (1.7, 0.7)}, {"scale_factor": 2})
    ),
    "interpolation": lambda x: tuple(
        F.interpolate(x, mode=mode, **size, **options)
        for mode in ("bilinear", "bicubic")
        for size in ({"size": (1, 17)}, {"scale_factor": (1.7, 0.45)}, {"scale_factor": 1.05})
        for options in ({}, {"align_corners": True}, {"antialias": True})
    ),
    "resize to a computed size": lambda x: (
        F.interpolate(x[:, :, ::2], x.shape[2:], mode="bilinear"),
        F.interpolate(x[None], scale_factor=2, mode="trilinear"),
        F.interpolate(x[0], size=x.shape[2] * 2 - 1, mode="linear"),
        F.interpolate(x, size=3, mode="area"),
    ),
    "products": lambda x: (
        F.linear(x.permute(0, 2, 3, 1), W[6, 4], W[6,]).relu().permute(0, 3, 1, 2),
        F.linear(x.mean((2, 3)), W[6, 4], W[6,]) * W[6,] - 1,
        x @ x.mT,
        x.transpose(1, 3) @ W[4,],
        torch.addmm(W[6,], x.sum((2, 3)), W[6, 4].t(), beta=2, alpha=0.5),
        torch.baddbmm(x[:, 0, :, :1], x[:, 1], x[:, 2].mT),
        torch.einsum("nchw,oc->nohw", x, W[6, 4]),
        torch.einsum("...ij,...kj,...k", x, x, x[..., 0]),
    ),
    "attention": lambda x: (
        attention(x),
        attention(x, is_causal=True, scale=0.3),
        attention(x, attn_mask=x[..., :1] > x[..., 0, None, :1] + x[..., 1].unsqueeze(2)),
    ),
    "activations": lambda x: (
        *(f(x * 3) for f in (F.relu, F.relu6, F.silu, F.mish, F.gelu, F.elu, F.selu, F.hardswish)),
        *(f(x * 3) for f in (F.hardsigmoid, F.softplus, F.softsign, F.logsigmoid, torch.tanh)),
        F.gelu(x, approximate="tanh"),
        F.leaky_relu(x, 0.2),
        F.prelu(x, W[4,]),
        F.celu(x, 2),
        F.softplus(x, 2, 1),
        F.threshold(x, 0.1, 5),
        F.glu(x, 1),
    ),
    "arithmetic": lambda x: (
        1 - x / 3 + torch.sub(x, x.abs().sqrt(), alpha=2),
        (x.abs() + 1) ** 1.5 + x**2 + 2**x + (x * x + 1).rsqrt(),
        x % 0.7 + x.fmod(-0.7) + x // 0.3 + torch.div(x, 0.3, rounding_mode="trunc"),
        x.floor() + x.ceil() * x.round() - x.trunc() * x.sign(),
        x.clamp(-0.5, 1) + x.clamp(min=0) + x.clamp_max(0.2) + torch.max(x, x.flip(1)),
        (x * 1e-6).expm1() + (x.abs() * 1e-6).log1p(),
        x.exp().log() + x.erf() + torch.addcmul(x, x, x.sin(), value=2),
        x / x.shape[2] ** 0.5 + x.shape[3] // 5,
    ),
    "integers and booleans": lambda x: (
        (x * 9).long() // 4 + (x * 9).int() % -4,
        (x * 9).to(torch.int16) / 2,
        (x * 9).long() > 2.5,
        ((x > 0) & ~(x >= 1) | (x != x.round())) ^ x.log().isnan(),
        torch.where(x < 0, 0.5, x).masked_fill(x <= -1, 7),
        (x > 1).any(1),
        (x > 0).sum((2, 3)),
        F.max_pool2d(x.abs().mul(50).to(torch.uint8), 2),
    ),
    "reductions": lambda x: (
        x.sum(), x.mean((0, -1), keepdim=True), x.prod(1), x.amin((1, 2)), x.max(), *x.min(1),
        x.argmax(1), x.argmin(), x.var((2, 3)), x.std(1, correction=0), *torch.var_mean(x, 1),
        x.norm(2, (2, 3), keepdim=True), x.norm(1, 1), x.logsumexp(2), x.cumsum(1),
    ),
    "views": lambda x: (
        x.view(x.size(0), -1), x.flatten(2).transpose(1, 2), x.unflatten(1, (2, -1)),
        x.mean((2, 3), keepdim=True).squeeze((2, 3)), x[:, :1].expand_as(x), x[:, -1, 1:-2, ::3],
        x.narrow(2, -3, 2), x[0, 0].T, *x.chunk(3, 1), *x.split([1, 3], 1), *x.unbind(1),
    ),
    "movement": lambda x: (
        torch.cat((x, x.half(), x[:, :1]), 1), torch.stack((x, -x), -1), x.repeat(2, 1, 2, 1, 1),
        x.repeat_interleave(2, 2), x.roll((1, -3), (2, 3)),
        x[:, ROWS], x[:, :, ROWS[:, None], ROWS],
        F.pixel_unshuffle(F.pixel_shuffle(x, 2) + 1, 2), F.channel_shuffle(x, 2),
    ),
    "indexing": lambda x: (
        *x.topk(3, 2), *x.sort(3, descending=True), x.argsort(1), x.cumsum(2), x.cumprod(3),
        x.gather(1, x.argsort(1)[:, :2, 1:]), x[:, ROWS, :, ROWS], x[:, W[4,] > 0],
        x.scatter(3, x.argsort(3), x.cos()),
        x.scatter_reduce(1, (x > 0).long(), x, "mean", include_self=False),
        x.index_add(1, ROWS.abs() % 3, x[:, :3], alpha=2), x.index_put((x > 0,), W[4,][0]),
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape[2:]),
    ),
    "sampling": lambda x: (
        F.grid_sample(x, x[:, :2].movedim(1, -1), "bicubic", "reflection", align_corners=True),
        F.grid_sample(x[:, None], x[:, None, ..., :3], "bilinear", "border", False),
        F.affine_grid(x[:, 0, :2, :3], (x.shape[0], 4, 5, 6), align_corners=False),
    ),
    "recurrent": lambda x: pytree.tree_leaves([layer(x[..., 0].mT) for layer in RECURRENT]),
    "signals": lambda x: (
        spectrogram(x[:, 0].flatten(1))[..., :-1].abs() ** 2,
        torch.view_as_real(spectrogram(x[0].flatten(1), center=False, normalized=True)),
        torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * torch.fft.rfft2(x.cos()), x.shape[2:]),
        torch.fft.ifft(torch.fft.rfft(x), dim=2).imag,
        x.unfold(2, 3, 2),
    ),
    "pad": lambda x: (
        *(F.pad(x, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x, (1, -2, -1, 3, 1, 0), value=2.5),
        padded_to_even(x),
    ),
    "new tensors": lambda x: (
        x + torch.arange(x.shape[3]) + x.new_ones(x.shape[2], 1) + torch.full((4, 1, 1), 2.0),
        torch.zeros_like(x, dtype=torch.int32),
    ),
    "constants that PyTorch computes": lambda x: (
        x + torch.linspace(1, 2, 4).logcumsumexp(0)[:, None, None],
    ),
    "operators that PyTorch decomposes": lambda x: (
        F.hardshrink(x), torch.lerp(x, x.cos(), 0.3), F.cosine_similarity(x, x.exp()), x.triu(1),
        *x.tensor_split(2, 1), x.swapaxes(1, 2),
    ),
    "inner forms": lambda x: (
        aten._convolution(x, W[6, 2, 3, 2], None, [1], [1], [1], False, [0], 2, *[False] * 4),
        aten._native_batch_norm_legit(x, W[4,], None, True, 0.1, 1e-5)[0],
        aten._native_batch_norm_legit_no_training(x, None, None, W[4,], W[4,].abs(), 0.1, 1e-5)[0],
        aten._weight_norm(x, W[4,][None, :, None, None], 1),
        aten.native_dropout(x, 0.5, False)[0],
    ),
    "assignment": lambda x: (assigned(x), changed_under_a_view(x)),
    "no_grad": lambda x: (without_gradients(x),),
}  # fmt: skip
SLOW_TO_TRACE = ("indexing", "sampling")


class Lines(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.lines = CASES[name]
        self.layers = nn.ModuleList(RECURRENT if name == "recurrent" else [])
        self.eval()

    def forward(self, x):
        return self.lines(x)


def compare(net, run, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for actual, expected in zip(run(x.numpy()), net(x), strict=True):
        assert actual.dtype == expected.numpy().dtype
        assert_close(actual, expected.numpy(), 1e-5)


def test_inner_forms():
    """PyTorch traces some of them only at fixed sizes."""
    imported = graph_tools.prepared(Lines("inner forms"), torch.randn(OTHER))
    compare(Lines("inner forms"), lambda x: graph_tools.run(imported, x), OTHER)


@needs_free_sizes
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.long] * (name in SLOW_TO_TRACE))
        for name in CASES
        if name != "inner forms"
    ],
)
def test_with_free_sizes(name):
    imported = graph_tools.prepared(Lines(name), torch.randn(EXAMPLE), dynamic=True)
    for shape in (EXAMPLE, OTHER):
        compare(Lines(name), lambda x: graph_tools.run(imported, x), shape)


@pytest.mark.long
@pytest.mark.parametrize("form", ["module", "decomposed"])
@pytest.mark.parametrize("name", CASES)
def test_with_fixed_sizes_on_kernels(name, form):
    program = torch.export.export(Lines(name), (torch.randn(OTHER),))
    model = sw.compile(program if form == "module" else program.run_decompositions())
    compare(Lines(name), model, OTHER)
