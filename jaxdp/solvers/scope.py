"""Refusing the models that a solver cannot honour."""

import numpy as np

from jaxdp.arrays import is_traced
from jaxdp.models.base import MDP
from jaxdp.solvers import arguments


def plainly_discounted(mdp: MDP, solver: str) -> None:
    """Require one discount for each member, below 1."""
    arguments.model(mdp).require_one_discount(solver)
    if not is_traced(mdp.discount) and (np.asarray(mdp.exact_discount()) == 1).any():
        raise ValueError(f"{solver} needs a discount below 1, but the model's is 1")
