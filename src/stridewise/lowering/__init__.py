"""For given input shapes: pick kernels, assign layouts, pack weights and place buffers."""

from stridewise.lowering.compiler import Compiler

__all__ = ["Compiler"]
