"""PyTorch's own samples of each operator that we import. A sample is right, or is refused."""

import functools
import itertools
import math
import re
import warnings
from collections import defaultdict
from typing import NamedTuple

import aten_samples
import pytest
import torch
from aten_samples import on_kernels, on_references
from pins import pinned

import stridewise as sw
from stridewise.formats.from_torch import converters  # noqa: F401  (it fills the table)
from stridewise.formats.from_torch.call import CONVERTERS

pytestmark = pytest.mark.long

LARGEST_SAMPLE = 50_000
NOT_REACHED = {
    "It is Python's arithmetic on free sizes, which no sample has": (
        "floordiv mod sym_float sym_int sym_max sym_min sym_not sym_numel sym_size sym_sum truediv"
    ),
    "Only export gives these names, to Python's operators and to literals": (
        "and invert lift_fresh_copy or xor"
    ),
    "No OpInfo calls it for its first result alone. test_torch_operators.py does": (
        "_convolution _native_batch_norm_legit _native_batch_norm_legit_no_training "
        "_upsample_bicubic2d_aa _weight_norm native_dropout"
    ),
    "It takes a complex tensor, which no sample may pass in. test_torch_operators.py calls it": (
        "_fft_c2c _fft_c2r imag"
    ),
    "It has no OpInfo that gives a tensor. test_torch_stages.py calls it": "torchvision::nms",
    "It has no OpInfo. test_torch_operators.py and test_torchvision_operators.py call it": (
        "affine_grid_generator gru lstm rnn_relu rnn_tanh stridewise::gru stridewise::lstm "
        "stridewise::rnn_relu stridewise::rnn_tanh torchvision::deform_conv2d "
        "torchvision::roi_align"
    ),
}
LEFT_OUT = [
    # (sweeps, OpInfos, why)
    (".*", ".*flash_attention_for_cpu", "PyTorch's decomposition gives another second result"),
    ("u?int.*", "linspace.*", "PyTorch's decomposition rounds otherwise than its kernel"),
    ("gradients.*", "masked.norm", "its samples hold NaNs, whose gradients we do not take as zero"),
    ("gradients.*", ".*multi_head.*", "its softmax saturates, which leaves only rounding errors"),
    ("ties|extremes|float16|u?int.*|bool", "topk|(arg)?sort", "PyTorch leaves ties in any order"),
    ("extremes", ".*grid_sample.*", "PyTorch's kernels for 2-D and 3-D differ at such coordinates"),
    ("extremes", "fft.*|stft", "where an infinity turns into NaN depends on the algorithm"),
    ("extremes", "byte|char|short|int|long", "PyTorch leaves the cast of NaN undefined"),
    ("extremes", ".*gelu", "PyTorch gives NaN at an infinity, where the kernel gives the limit"),
    (
        "extremes",
        r".*(conv.*d|interpolate.*(linear|cubic)|upsample_bilinear.*|prelu|attention.*)",
        "whether an infinity meets a weight of zero depends on the kernel",
    ),
]


def as_drawn(x):
    return x


def with_ties(x):
    """Whole numbers, which are often equal, and lie on the kinks of activations."""
    return (x * 0.7).round() if x.is_floating_point() else x


def with_extremes(x):
    """Zeros, infinities and NaNs among the values."""
    if not x.is_floating_point():
        return x
    extremes = torch.tensor([0, math.inf, -math.inf, math.nan], dtype=x.dtype)
    places = torch.randint(12, x.shape)
    return torch.where(places < 4, extremes[places % 4], x)


class Sweep(NamedTuple):
    dtype: torch.dtype = torch.float32
    data: object = as_drawn
    backward: bool = False
    core: bool = False


SWEEPS = {
    "float32": Sweep(),
    "core": Sweep(core=True),
    "ties": Sweep(data=with_ties),
    "extremes": Sweep(data=with_extremes),
    "gradients": Sweep(backward=True),
    "gradients_at_ties": Sweep(data=with_ties, backward=True),
    "float16": Sweep(torch.float16),
    "int64": Sweep(torch.int64),
    "uint8": Sweep(torch.uint8),
    "bool": Sweep(torch.bool),
}


def assert_same(actual, expected, op, sweep):
    if "empty" in op.name:
        actual, expected = actual.new_zeros(actual.shape), expected.new_zeros(expected.shape)
    if not expected.is_floating_point():  # PyTorch interpolates bytes in fixed point
        steps = int(bool(re.search("bilinear|bicubic", op.full_name)))
        return torch.testing.assert_close(actual, expected, rtol=0, atol=steps)
    if sweep.data is with_extremes and re.search("_mean|_norm|backward", op.name):
        # The order of the arithmetic decides between an infinity and NaN.
        actual, expected = (y.where(y.isfinite(), math.nan) for y in (actual, expected))
    finite = expected[expected.isfinite()].abs().double()
    rtol = 4e-3 if expected.dtype == torch.float16 else 5e-5
    atol = rtol * max(finite.median().item() if finite.numel() else 1, 1)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def slopes_for(function, tensors):
    """A gradient for each result that has one."""
    results = function(*(x.clone().requires_grad_(x.is_floating_point()) for x in tensors))
    return [torch.randn(y.shape, dtype=y.dtype) if y.requires_grad else None for y in results]


def doubled(tensors):
    return tensors and [
        x.double() if x is not None and x.is_floating_point() else x for x in tensors
    ]


def check(op, callee, sample, sweep, run):
    """Compares one sample with PyTorch, and gives the ATen operators that it reached."""
    function, tensors = aten_samples.as_function(callee, sample)
    if any(x.numel() > LARGEST_SAMPLE or x.layout != torch.strided for x in tensors):
        return set()
    tensors = list(map(sweep.data, tensors))
    try:
        trace = aten_samples.traced(function, tensors, not sweep.backward, sweep.core)
        slopes = slopes_for(function, tensors) if sweep.backward else None
        if sweep.backward and all(slope is None for slope in slopes):
            return set()
        expected = aten_samples.by_autograd(function, [x.clone() for x in tensors], slopes)
    except (RuntimeError, ValueError, AssertionError):  # PyTorch takes no such data
        return set()
    read = aten_samples.for_training if sweep.backward else aten_samples.for_inference
    actual = run(read(trace, tensors), tensors, slopes)
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        try:
            assert_same(ours, theirs, op, sweep)
        except AssertionError:  # it may be PyTorch that has lost the digits
            if not theirs.is_floating_point():
                raise
            exact = aten_samples.by_autograd(function, doubled(tensors), doubled(slopes))
            ours_lost, theirs_lost = ((y - exact[number]).abs().max() for y in (ours, theirs))
            if not ours_lost <= 3 * theirs_lost < math.inf:
                assert_same(ours, exact[number].to(theirs.dtype), op, sweep)
    return trace.operators


def outcomes(op, name, run):
    """For each sample, the operators that it reached, or else what it raised."""
    sweep = SWEEPS[name]
    is_left_out = any(
        re.fullmatch(a, name) and re.fullmatch(b, op.full_name) for a, b, _ in LEFT_OUT
    )
    if is_left_out or sweep.dtype not in op.dtypes or (sweep.backward and not op.supports_autograd):
        return
    for number, sample in enumerate(op.sample_inputs("cpu", sweep.dtype)):
        for callee in (op, *(op.aliases if number < 2 else ())):
            try:
                yield sample, check(op, callee, sample, sweep, run)
            except aten_samples.NotImported:
                if not number and callee is op:
                    return
            except Exception as error:
                yield sample, error


class Findings(NamedTuple):
    faults: list
    reached: set
    summary: list


@functools.cache
def findings(name, run):
    from torch.testing._internal.common_methods_invocations import op_db  # it takes 10 s

    faults, reached, refused, compared = [], set(), defaultdict(set), 0
    with warnings.catch_warnings(action="ignore"):
        for op in op_db:
            for sample, outcome in outcomes(op, name, run):
                if isinstance(outcome, set):
                    reached |= outcome
                    compared += bool(outcome)
                elif isinstance(outcome, sw.UnsupportedError):
                    reason = re.sub(r'^.*\(node "[^:]*: |\)?\.$', "", str(outcome))
                    refused[reason or "it has no converter"].add(op.full_name)
                else:
                    faults.append(f"{op.full_name} on {sample.summary()}: {outcome!r}")
                    compared += 1
    refusals = [f"{reason}: {' '.join(sorted(refused[reason]))}" for reason in sorted(refused)]
    return Findings(faults, reached, [f"{compared} samples run. These are refused:", *refusals])


@pytest.mark.parametrize("run", [on_references, on_kernels])
@pytest.mark.parametrize("name", SWEEPS)
def test_samples_are_right_or_refused(name, run):
    faults, _, summary = findings(name, run)
    expected = pinned(f"opinfo_{name}", summary)
    assert not faults, "\n".join(faults)
    assert summary == expected


def test_every_operator_is_reached_or_has_a_reason():
    reached = itertools.chain(*(findings(name, on_references).reached for name in SWEEPS))
    assert CONVERTERS.keys() - reached == set(" ".join(NOT_REACHED.values()).split())
