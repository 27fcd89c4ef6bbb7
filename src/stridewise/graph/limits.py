"""Limits, far above what real models need, past which a model is refused at once."""

MAX_NODES = 200_000
MAX_RANK = 16
MAX_NESTING = 32
"""Of branches and functions inside each other."""
MAX_CONSTANT_BYTES = 4 << 30
MAX_ELEMENTS = 1 << 56
"""Of any tensor, so that a byte offset always fits 64 bits."""
MAX_WINDOW = 1 << 24
"""Of a window's size, stride, dilation or padding."""
MAX_SHAPING_ELEMENTS = 4 * MAX_RANK
"""Of a tensor whose contents decide a shape."""
