"""Building and solving a grid of models, with results labelled by parameter."""

from jaxdp.sweeps.result import SweepResult

__all__ = ["SweepResult"]
