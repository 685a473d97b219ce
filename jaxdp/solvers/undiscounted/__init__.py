"""The expected total reward with γ = 1."""

from jaxdp.solvers.undiscounted.iteration import Fastest, Modified, Sweeping, Undiscounted
from jaxdp.solvers.undiscounted.measured import Measured

__all__ = ["Fastest", "Measured", "Modified", "Sweeping", "Undiscounted"]
