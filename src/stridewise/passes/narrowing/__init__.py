"""The passes of reduced precision that keep large activations in float16.

That halves their traffic to memory. float16 ends at 65,504 and there is no calibration, so a
tensor is narrowed only if the weights and a norm before it prove how large it can get.
"""

from stridewise.passes.narrowing.storage import drop_cancelled_bias, store_in_float16

__all__ = ["drop_cancelled_bias", "store_in_float16"]
