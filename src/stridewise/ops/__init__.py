"""Single operators with the arguments of `torch.nn.functional`, on NumPy or torch arrays.

Each result keeps its input's layout. On torch tensors, they are differentiable.
"""

from stridewise.ops.convolution import Convolution, TransposedConvolution
from stridewise.ops.normalization import batch_norm, group_norm, instance_norm
from stridewise.ops.pooling import AdaptiveAveragePool, AdaptiveMaxPool, AveragePool, MaxPool
from stridewise.ops.random import normal, uniform

_RANKS = (1, 2, 3)

conv1d, conv2d, conv3d = map(Convolution, _RANKS)
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(TransposedConvolution, _RANKS)
max_pool1d, max_pool2d, max_pool3d = map(MaxPool, _RANKS)
avg_pool1d, avg_pool2d, avg_pool3d = map(AveragePool, _RANKS)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(AdaptiveAveragePool, _RANKS)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(AdaptiveMaxPool, _RANKS)

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d",
    "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "batch_norm",
    "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "group_norm", "instance_norm",
    "max_pool1d", "max_pool2d", "max_pool3d",
    "normal", "uniform",
]  # fmt: skip
