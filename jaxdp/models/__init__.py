"""The forms in which an MDP can be given, and the one view that algorithms have of them."""

from jaxdp.models.base import MDP
from jaxdp.models.dense import DenseMDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.grid import StateGrid
from jaxdp.models.kronecker import Kronecker
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.stacking import stack
from jaxdp.models.table import TableMDP

__all__ = [
    "MDP",
    "DenseMDP",
    "FunctionMDP",
    "Kronecker",
    "SparseMDP",
    "StateGrid",
    "TableMDP",
    "stack",
]
