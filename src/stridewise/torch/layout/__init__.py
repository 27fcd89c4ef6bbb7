"""Channels-last for models that stay in PyTorch: where it is lost, and where it pays."""

from stridewise.torch.layout.audit import audit_layout
from stridewise.torch.layout.optimize import explain_layout, optimize_layout
from stridewise.torch.layout.plans import to_layout

__all__ = ["audit_layout", "explain_layout", "optimize_layout", "to_layout"]
