"""nnU-Net's predictor on Stridewise, for one's own code and for code that makes its own."""

from stridewise.volumes.extras import imported

imported("nnunetv2")  # so that its absence gets a message with the remedy

from stridewise.nnunet.accelerating import accelerated  # noqa: E402
from stridewise.nnunet.predictor import Predictor  # noqa: E402

__all__ = ["Predictor", "accelerated"]
