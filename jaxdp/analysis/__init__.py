"""What a policy does: simulated episodes, occupancy and stationary distributions."""

from jaxdp.analysis.distributions import occupancy, stationary_distribution
from jaxdp.analysis.matrices import successor_representation, transition_matrix
from jaxdp.analysis.simulation import Episodes, simulate

__all__ = [
    "Episodes",
    "occupancy",
    "simulate",
    "stationary_distribution",
    "successor_representation",
    "transition_matrix",
]
