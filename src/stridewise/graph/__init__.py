"""The one intermediate representation: operators with shape rules and NumPy references."""

from stridewise.graph.builder import Builder
from stridewise.graph.convolution import Conv, ConvTranspose
from stridewise.graph.core import FREE, Graph, Node, Operator, Shape, TensorType, Value
from stridewise.graph.elementwise import FUNCTIONS, Cast, Elementwise
from stridewise.graph.matmul import MatMul
from stridewise.graph.movement import END, Concat, Expand, Gather, Pad, Slice, Transpose
from stridewise.graph.normalization import GroupNorm, LayerNorm, Softmax
from stridewise.graph.pooling import AdaptivePool, Pool
from stridewise.graph.printer import describe
from stridewise.graph.random import Random
from stridewise.graph.reduction import Reduce
from stridewise.graph.reference import evaluate, replay
from stridewise.graph.reshaping import Flatten, Reshape, Reshaping, Squeeze, Unsqueeze
from stridewise.graph.resize import OutsideCrop, Resize
from stridewise.graph.sizes import Guard, If, Range, ShapeOf
from stridewise.graph.verifier import verify

__all__ = [
    "END", "FREE", "FUNCTIONS", "AdaptivePool", "Builder", "Cast", "Concat", "Conv",
    "ConvTranspose", "Elementwise", "Expand", "Flatten", "Gather", "Graph", "GroupNorm", "Guard",
    "If", "LayerNorm", "MatMul", "Node", "Operator", "OutsideCrop", "Pad", "Pool", "Random",
    "Range", "Reduce", "Reshape", "Reshaping", "Resize", "Shape", "ShapeOf", "Slice", "Softmax",
    "Squeeze", "TensorType", "Transpose", "Unsqueeze", "Value", "describe", "evaluate", "replay",
    "verify",
]  # fmt: skip
