"""The Bellman operators, for users who write their own scheme.

Values at terminal states count as 0, whatever is passed.
"""

from collections.abc import Callable
from typing import Any

from jaxdp.api.arguments import Request
from jaxdp.bellman.backup import action_values, backup, following, greedy
from jaxdp.execution import map_members
from jaxdp.models.arrays import Array
from jaxdp.models.base import MDP


def _apply(operator: Callable, mdp: MDP, values: Any, policy: Any = None) -> Array:
    request = Request(mdp)
    request.add_values("values", values)
    if policy is not None:
        request.add_policy("policy", policy)
    arguments, ranks = request.arguments.values(), request.ranks.values()
    return map_members(operator, mdp, list(arguments), list(ranks))


def _q_values(mdp: MDP, values: Array) -> Array:
    process = mdp.process()
    return action_values(process, process.pinned(values))


def _backup(mdp: MDP, values: Array, policy: Array | None = None) -> Array:
    process = mdp.process() if policy is None else following(mdp.process(), policy)
    return backup(process, process.pinned(values))


def _greedy(mdp: MDP, values: Array) -> Array:
    process = mdp.process()
    return greedy(process, process.pinned(values))[1]


def q_values(mdp: MDP, values: Any) -> Array:
    """``[..., S] -> [..., S, A]``: r + γ P v, and -inf for forbidden actions."""
    return _apply(_q_values, mdp, values)


def bellman_backup(mdp: MDP, values: Any, policy: Any = None) -> Array:
    """``[..., S] -> [..., S]``: max_a (r + γ P v), or r + γ P v under ``policy``.

    A policy is integer actions ``[..., S]`` or probabilities ``[..., S, A]``.
    """
    return _apply(_backup, mdp, values, policy)


def greedy_policy(mdp: MDP, values: Any) -> Array:
    """``[..., S] -> [..., S]``: the first action with the highest r + γ P v."""
    return _apply(_greedy, mdp, values)
