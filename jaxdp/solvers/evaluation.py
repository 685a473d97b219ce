"""The values of a given policy."""

from typing import Literal, Unpack

from jaxdp.arrays import ArrayLike
from jaxdp.loop import Algorithm
from jaxdp.models.base import MDP
from jaxdp.runtime.options import Options
from jaxdp.solution import Policy, Solution
from jaxdp.solvers import arguments
from jaxdp.solvers.adaptive import Adaptive
from jaxdp.solvers.in_place import InPlaceIteration, InPlaceSweep
from jaxdp.solvers.policy_iteration import PolicyIteration
from jaxdp.solvers.run import run
from jaxdp.solvers.value_iteration import sweeping
from jaxdp.solvers.wrappers import Following, with_history


def evaluate_policy(
    mdp: MDP,
    policy: Policy,
    *,
    method: Literal["auto", "iterative", "linear"] = "auto",
    theta: ArrayLike | None = None,
    in_place: bool = False,
    history: int | None = None,
    **options: Unpack[Options],
) -> Solution:
    """Solve v = r + γ P v for the rewards and transitions of one policy.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        policy: Integer actions ``[..., S]``, probabilities ``[..., S, A]``, a `Solution`, or a
            pandas Series or dictionary by label. What it says at a terminal state is ignored.
        method: ``"iterative"`` repeats the equation, ``"linear"`` solves it, and ``"auto"``
            chooses as `solve` does.
        theta: The textbook's stopping rule, as in `value_iteration`.
        in_place: Sweep state by state, so that each sees the new values of those before it.
        history: Keep this many iterates, as in `value_iteration`.
        **options: See `Options`.

    Returns:
        ``values[..., S]`` within ``error_bound[...]`` of the policy's true values.

    Examples:
        >>> evaluate_policy(jaxdp.problems.forest(), [1, 1, 1]).values.round(3)[1:]
        array([1., 2.])
    """
    policy = arguments.policy(mdp, "policy", policy)
    if method not in ("auto", "iterative", "linear"):
        raise ValueError(f"method must be 'auto', 'iterative' or 'linear', not {method!r}")
    if method == "linear" and (theta is not None or in_place):
        raise ValueError("theta and in_place are rules for iterating; method='linear' solves")
    algorithm: Algorithm
    if sweep := InPlaceSweep() if in_place else None:
        algorithm = InPlaceIteration(sweep, arguments.theta(mdp, theta, options))
    elif method == "iterative" or theta is not None:
        algorithm = sweeping(mdp, theta, options)
    else:
        algorithm = PolicyIteration() if method == "linear" else Adaptive()
    if history is not None:
        algorithm = with_history(mdp, algorithm, history, sweep)
    return run(mdp, Following(algorithm, policy), options)
