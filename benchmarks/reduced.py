"""How many voxels a trained segmentation net labels differently in reduced precision.

python -m benchmarks.reduced ct.nii.gz --labels ct_labels.nii.gz --nets folder
python -m benchmarks.reduced t1.nii.gz --deepbet site-packages/data/models/bbox_model.pt

The first trains a fold of `benchmarks.settled` on the scan, unless the folder holds it already.
The second takes a brain extraction net from the deepbet package, for a T1-weighted MRI.
Small nets stay mostly in float32, so each also runs with 16-bit pairs forced on every layer.
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

import stridewise as sw
from benchmarks import settled
from stridewise.kernels.conv.multiply import PAIRS
from workloads.arrays import relative_error
from workloads.plans import multiplying_in

MOST_CHANGED, LEAST_FORCED_SHARE = 1e-3, 0.9
NARROW_MULTIPLY = r"(?<!stores) (int|b?float)16"
DEEPBET_SHAPE = (128, 128, 128)
RUNS = {
    "reduced": ("reduced", nullcontext),
    "pairs in every layer": ("reduced", partial(multiplying_in, PAIRS, everywhere=False)),
    "bfloat16": ("bfloat16", nullcontext),
}


def organs(scan: Path, labels: Path, nets: Path | None) -> tuple[nn.Module, Tensor]:
    volume, truth = settled.read(scan, labels)
    with tempfile.TemporaryDirectory() as temporary:
        net = next(settled.trained_folds(nets or Path(temporary), volume, truth))
    whole_strides = [slice(size - size % 8) for size in truth.shape]
    return net, torch.from_numpy(volume[None, :, *whole_strides].copy())


def brain(scan: Path, model: Path) -> tuple[nn.Module, Tensor]:
    """The net, and the scan as deepbet prepares it."""
    image = nibabel.as_closest_canonical(nibabel.load(scan)).get_fdata(dtype=np.float32)
    x = interpolate(torch.from_numpy(image.copy())[None, None], DEEPBET_SHAPE, mode="nearest-exact")
    x = x.clamp(x.quantile(0.005), x.quantile(0.995))
    return torch.jit.load(model, "cpu").eval(), 0.226 * (x - x.mean()) / x.std() + 0.449


def narrow_share(report: sw.Report) -> float:
    """The share of the multiplications that are made in 16 bits."""
    narrow = (call for call in report.calls if re.search(NARROW_MULTIPLY, call.detail))
    return sum(call.flops for call in narrow) / report.flops


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--labels", type=Path, help="the scan's organs, to train on")
    source.add_argument("--deepbet", type=Path, help="one of that package's TorchScript files")
    parser.add_argument("--nets", type=Path, help="a folder that keeps the trained weights")
    options = parser.parse_args()
    if options.labels:
        net, x = organs(options.scan, options.labels, options.nets)
    else:
        net, x = brain(options.scan, options.deepbet)
    exact = sw.compile(net, x)(x.numpy())
    labelled = np.count_nonzero(exact.argmax(1))
    print(f"In float32, {labelled:,} voxels get a label other than the background.\n")
    print("| precision | multiplied in 16 bits | error | voxels changed | per 1,000 labelled |")
    print("|---|--:|--:|--:|--:|")
    passes = {}
    for name, (precision, forcing) in RUNS.items():
        with forcing():
            model = sw.compile(net, x, precision=precision)
            scores, share = model(x.numpy()), narrow_share(model.explain(x.numpy()))
        changed = np.count_nonzero(scores.argmax(1) != exact.argmax(1))
        print(
            f"| {name} | {share:.0%} | {relative_error(scores, exact):.1e} | {changed} "
            f"| {1000 * changed / labelled:.3f} |"
        )
        passes[name] = changed < MOST_CHANGED * labelled
        passes[name] &= forcing is nullcontext or share >= LEAST_FORCED_SHARE
    return 0 if passes["reduced"] and passes["pairs in every layer"] else 1


if __name__ == "__main__":
    sys.exit(main())
