"""Building and solving a grid of models, with results labelled by parameter."""

from jaxdp.sweeps.result import SweepResult
from jaxdp.sweeps.sweeping import sweep

__all__ = ["SweepResult", "sweep"]
