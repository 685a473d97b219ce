"""The expected total reward with γ = 1."""

from jaxdp.solvers.undiscounted.choice import for_any_discount
from jaxdp.solvers.undiscounted.iteration import Fastest, Modified, Sweeping, Undiscounted

__all__ = ["Fastest", "Modified", "Sweeping", "Undiscounted", "for_any_discount"]
