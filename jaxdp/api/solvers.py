"""Solvers for the expected total reward, discounted by γ."""

from typing import Any, Literal, Unpack

from jaxdp.api.arguments import Request
from jaxdp.api.running import run
from jaxdp.api.sweeping import sweeping, with_history
from jaxdp.execution.options import Options
from jaxdp.models.base import MDP
from jaxdp.solvers.adaptive import Adaptive
from jaxdp.solvers.in_place import InPlaceSweep
from jaxdp.solvers.loop import Algorithm
from jaxdp.solvers.policy_iteration import ModifiedPolicyIteration, PolicyIteration
from jaxdp.solvers.solution import Solution
from jaxdp.solvers.undiscounted import Fastest, Modified, Undiscounted, for_any_discount


def _fastest(request: Request) -> Algorithm:
    return for_any_discount(Adaptive(), request.mdp, Fastest())


def _exact(request: Request) -> Algorithm:
    return for_any_discount(PolicyIteration(), request.mdp, Undiscounted())


def solve(mdp: MDP, **options: Unpack[Options]) -> Solution:
    """The optimal values ``[..., S]`` and policy ``[..., S]``, by the fastest route.

    Each member's method follows from how quickly it converges. See `Options` for the keywords.
    """
    request = Request(mdp)
    return run(_fastest(request), request, options)


def value_iteration(
    mdp: MDP, *, theta: Any = None, history: int | None = None, **options: Unpack[Options]
) -> Solution:
    """Repeat v ← max_a (r + γ P v), for values ``[..., S]`` and a policy ``[..., S]``.

    It stops once the error is proved to be within ``tol``. With ``theta`` it follows the textbook
    instead: it stops when no value changes by ``theta`` or more, and returns that plain iterate.
    ``history=k`` adds the plain iterates v₀ to vₖ as ``history[..., k + 1, S]``, and their
    ``residuals[..., k]``. See `Options` for the other keywords.
    """
    request = Request(mdp)
    return run(with_history(sweeping(request, theta, options), request, history), request, options)


def policy_iteration(
    mdp: MDP, *, initial_policy: Any = None, **options: Unpack[Options]
) -> Solution:
    """Evaluate a policy exactly and improve it, for values ``[..., S]`` and a policy ``[..., S]``.

    It starts from the integer ``initial_policy[..., S]``, or else greedily. A tie keeps the
    current action. See `Options` for the other keywords.
    """
    request = Request(mdp)
    if initial_policy is not None:
        request.add_policy("initial_policy", initial_policy)
        if request.ranks["initial_policy"] != 1:
            raise ValueError("initial_policy must hold integer actions, not probabilities")
    return run(_exact(request), request, options)


def modified_policy_iteration(mdp: MDP, sweeps: Any = 20, **options: Unpack[Options]) -> Solution:
    """Policy iteration that evaluates each policy by ``sweeps`` sweeps of its own rows.

    Returns values ``[..., S]`` and a policy ``[..., S]``. See `Options` for the other keywords.
    """
    request = Request(mdp)
    request.add_count("sweeps", sweeps, least=0)
    return run(for_any_discount(ModifiedPolicyIteration(), mdp, Modified()), request, options)


def evaluate_policy(
    mdp: MDP,
    policy: Any,
    *,
    method: Literal["auto", "iterative", "linear"] = "auto",
    theta: Any = None,
    in_place: bool = False,
    history: int | None = None,
    **options: Unpack[Options],
) -> Solution:
    """The values ``[..., S]`` of integer actions ``[..., S]`` or probabilities ``[..., S, A]``.

    ``"iterative"`` repeats v ← r + γ P v, ``"linear"`` solves that equation, and ``"auto"``
    chooses as `solve` does. ``in_place`` sweeps state by state, each seeing the new values before
    it. ``theta`` and ``history`` are as in `value_iteration`. See `Options` for the other keywords.
    """
    request = Request(mdp)
    request.add_policy("policy", policy)
    if method not in ("auto", "iterative", "linear"):
        raise ValueError(f"method must be 'auto', 'iterative' or 'linear', not {method!r}")
    if method == "linear" and (theta is not None or in_place):
        raise ValueError("theta and in_place are rules for iterating; method='linear' solves")
    sweep = InPlaceSweep() if in_place else None
    if method == "iterative" or theta is not None or in_place:
        algorithm = sweeping(request, theta, options, sweep)
    else:
        algorithm = _exact(request) if method == "linear" else _fastest(request)
    return run(with_history(algorithm, request, history, sweep), request, options)
