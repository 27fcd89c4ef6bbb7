"""Channels-last depthwise convolution on CUDA. Triton is imported only when a kernel is to run."""

from stridewise.torch.depthwise.geometry import Geometry, Tile, tiles
from stridewise.torch.depthwise.layer import DepthwiseForward
from stridewise.torch.depthwise.tuning import tune

__all__ = ["DepthwiseForward", "Geometry", "Tile", "tiles", "tune"]
