"""Words for the solvers' refusals, and the models that they cannot honour."""

import numpy as np

from jaxdp.arrays import is_traced
from jaxdp.models.base import MDP
from jaxdp.solvers import arguments


def plainly_discounted(mdp: MDP, solver: str) -> None:
    """Require one discount for each member, below 1."""
    arguments.model(mdp).require_one_discount(solver)
    if not is_traced(mdp.discount) and (np.asarray(mdp.exact_discount()) == 1).any():
        raise ValueError(f"{solver} needs a discount below 1, but the model's is 1")


def describe_pair(mdp: MDP, state: int, action: int) -> str:
    """By the model's labels, if it has any."""
    names = (
        (mdp.labels.states[state], mdp.labels.actions[action]) if mdp.labels else (state, action)
    )
    return "at state {!r}, action {!r}".format(*names)
