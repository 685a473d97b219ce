"""The solver for the long-run average reward."""

from typing import Unpack

from jaxdp.api.arguments import Request
from jaxdp.api.running import run
from jaxdp.execution.options import Options
from jaxdp.models.base import MDP
from jaxdp.solvers.relative import RelativeValueIteration
from jaxdp.solvers.solution import Solution


def relative_value_iteration(mdp: MDP, **options: Unpack[Options]) -> Solution:
    """The best long-run reward per step, ``gain[...]``, and a policy ``[..., S]`` that earns it.

    The model's discount is ignored. ``tol`` and ``error_bound`` apply to the gain, from every
    state. ``values[..., S]`` is the bias h less that of the first non-terminal state, and solves
    g + h = max_a (r + P h) to within the bound. The end of an episode earns 0 for ever; where it
    can be reached, h is measured from there. If states have different gains, the solve fails with
    `Status.MULTICHAIN`. See `Options` for the keywords.
    """
    return run(RelativeValueIteration(), Request(mdp), options)
