"""Dynamic programming for finite Markov decision processes, with true error bounds."""

from jaxdp.models import MDP, DenseMDP, SparseMDP, StateGrid

__all__ = ["MDP", "DenseMDP", "SparseMDP", "StateGrid"]
