"""The solver for action values."""

from typing import Any, Unpack

from jaxdp.api.arguments import Request
from jaxdp.api.running import run
from jaxdp.api.sweeping import sweeping
from jaxdp.execution.options import Options
from jaxdp.models.base import MDP
from jaxdp.solvers.solution import Solution
from jaxdp.solvers.wrappers import WithActionValues


def q_value_iteration(mdp: MDP, policy: Any = None, **options: Unpack[Options]) -> Solution:
    """Repeat q ← r + γ P max_a q, for ``q[..., S, A]`` beside the values and the policy.

    Given a ``policy``, integer ``[..., S]`` or float ``[..., S, A]``, q is instead the value of
    taking each action once and following that policy afterwards. Forbidden actions have -inf.
    The error bound covers q too, except for the rounding of entries larger than every value.
    See `Options` for the other keywords.
    """
    request = Request(mdp)
    if policy is not None:
        request.add_policy("policy", policy)
    # Each q is one lookahead from the previous max_a q, so only that maximum has to be stored.
    return run(WithActionValues(sweeping(request, None, options)), request, options)
