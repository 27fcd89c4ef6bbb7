"""Rewrites from graph to graph.

None of them changes a `Value` or an array, and a constant that is kept keeps its identity.
"""

from stridewise.passes.canonical import canonicalize
from stridewise.passes.shaping import shaping_inputs
from stridewise.passes.simplifying import simplify
from stridewise.passes.specializing import specialize

__all__ = ["canonicalize", "shaping_inputs", "simplify", "specialize"]
