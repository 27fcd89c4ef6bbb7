"""Trains a small U-Net for half a minute to find grey and white matter, for `stridewise segment`.

    pip install ".[torch,volumes]" nilearn
    python examples/train_brain_unet.py

The scan is the MNI ICBM152 2009a T1 template, which nilearn ships with its tissue maps. This
writes t1.nii.gz, truth.nii.gz and brain.safetensors to the current folder.
"""

import nibabel
import numpy as np
import torch
from nilearn import datasets
from torch import Tensor, nn

import stridewise as sw

STEPS, BATCH, CROP, PATCH = 200, 4, 24, 64


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm3d(outputs), nn.LeakyReLU())


class UNet(nn.Module):
    def __init__(self, width: int = 8, classes: int = 3) -> None:
        super().__init__()
        self.fine = block(1, width)
        self.coarse = nn.Sequential(
            block(width, 2 * width, stride=2),
            block(2 * width, 2 * width),
            nn.ConvTranspose3d(2 * width, width, 2, 2),
        )
        self.merge = nn.Sequential(block(2 * width, width), nn.Conv3d(width, classes, 1))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        return self.merge(torch.cat([fine, self.coarse(fine)], dim=1))


def train(image: Tensor, truth: Tensor) -> nn.Module:
    net = UNet().to(memory_format=torch.channels_last_3d)
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS)
    tissue, last_corner = truth.nonzero(), torch.tensor(image.shape) - CROP
    for step in range(1, STEPS + 1):
        corners = tissue[torch.randint(len(tissue), (BATCH,))] - CROP // 2
        corners[0] = torch.rand(3) * last_corner  # one crop from anywhere, to learn the background
        corners = corners.clamp(min=0).minimum(last_corner).tolist()
        crops = [tuple(slice(start, start + CROP) for start in corner) for corner in corners]
        x, y = (torch.stack([volume[crop] for crop in crops]) for volume in (image, truth))
        loss = nn.functional.cross_entropy(net(x[:, None]), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    return net.eval()


def main() -> None:
    torch.manual_seed(0)
    t1 = datasets.load_mni152_template(resolution=1)
    grey = datasets.load_mni152_gm_template(resolution=1).get_fdata()
    white = datasets.load_mni152_wm_template(resolution=1).get_fdata()
    truth = np.argmax([1 - grey - white, grey, white], axis=0)
    t1.to_filename("t1.nii.gz")
    nibabel.Nifti1Image(truth.astype(np.uint8), t1.affine).to_filename("truth.nii.gz")

    image = t1.get_fdata(dtype=np.float32)
    net = train(torch.from_numpy((image - image.mean()) / image.std()), torch.from_numpy(truth))
    sw.compile(net, torch.zeros(1, 1, PATCH, PATCH, PATCH)).save("brain.safetensors")


if __name__ == "__main__":
    main()
