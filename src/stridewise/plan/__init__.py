"""Work that runs in order or side by side, and stops as a whole when any of it fails."""

from stridewise.plan.queue import Closed, Queue
from stridewise.plan.running import run
from stridewise.plan.steps import Reporter, Step

__all__ = ["Closed", "Queue", "Reporter", "Step", "run"]
