"""Refusing the models that a solver cannot honour."""

import numpy as np

from jaxdp.arrays import is_traced
from jaxdp.models.base import MDP
from jaxdp.solvers import arguments


def plainly_discounted(mdp: MDP, solver: str) -> None:
    """Require one discount below 1 for each member, and successors that are states."""
    if getattr(arguments.model(mdp), "then", None) is not None:
        raise ValueError(f"{solver} does not take a model with then=; pass mdp.to_dense()")
    if getattr(mdp, "discount_per", None) is not None:
        raise ValueError(f"{solver} needs one discount for each model, and not discount_per")
    if not is_traced(mdp.discount) and (np.asarray(mdp.exact_discount()) == 1).any():
        raise ValueError(f"{solver} needs a discount below 1, but the model's is 1")
