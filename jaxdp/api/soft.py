"""The solver for entropy-regularised rewards."""

from typing import Any, Unpack

import numpy as np

from jaxdp.api.arguments import Request
from jaxdp.api.running import run
from jaxdp.execution.options import Options
from jaxdp.models.arrays import is_traced
from jaxdp.models.base import MDP
from jaxdp.solvers.soft import SoftValueIteration
from jaxdp.solvers.solution import Solution


def soft_value_iteration(mdp: MDP, temperature: Any, **options: Unpack[Options]) -> Solution:
    """Solve v = τ log Σ_a exp((r + γ P v) / τ), for γ < 1 and ``temperature[...]`` τ > 0.

    The values ``[..., S]`` count the rewards plus τ times the entropy of each choice. The policy
    ``[..., S, A]`` is the softmax of the action values, and never takes a forbidden action.
    See `Options` for the other keywords.
    """
    request = Request(mdp)
    request.add_positive("temperature", temperature)
    if not is_traced(mdp.discount) and (np.asarray(mdp.exact_discount()) == 1).any():
        raise ValueError("soft_value_iteration needs a discount below 1, but the model's is 1")
    return run(SoftValueIteration(), request, options)
