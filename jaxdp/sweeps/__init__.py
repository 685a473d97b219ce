"""Building and solving a grid of models, with results labelled by parameter."""

from jaxdp.sweeps.result import SweepResult
from jaxdp.sweeps.resuming import CHECKPOINT_KINDS, results_so_far
from jaxdp.sweeps.sweeping import sweep

__all__ = ["CHECKPOINT_KINDS", "SweepResult", "results_so_far", "sweep"]
