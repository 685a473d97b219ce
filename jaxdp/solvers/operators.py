"""The Bellman operators, for users who write their own scheme.

Values at terminal states count as 0, whatever is passed.
"""

from collections.abc import Callable
from typing import Any

from jaxdp.arrays import Array
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import action_values, backup, following, greedy
from jaxdp.models.base import MDP
from jaxdp.runtime.members import map_members
from jaxdp.solvers import arguments
from jaxdp.transitions.process import Process


@pytree
class _Apply:
    values: Array = axes("S")
    policy: Array | None = axes(arguments.policy_axes)
    operator: Callable[[Process, Array], Array] = static()

    def __call__(self, mdp: MDP) -> Array:
        process = mdp.process() if self.policy is None else following(mdp.process(), self.policy)
        return self.operator(process, process.zero_terminal(self.values))


def _apply(operator: Callable, mdp: MDP, values: Any, policy: Any = None) -> Array:
    values = arguments.values(mdp, "values", values)
    policy = None if policy is None else arguments.policy(mdp, "policy", policy)
    return map_members(_Apply(values, policy, operator), mdp)


def _greedy_actions(process: Process, values: Array) -> Array:
    return greedy(process, values)[1]


def q_values(mdp: MDP, values: Any) -> Array:
    """The one-step lookahead r + γ P v.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        values: ``[..., S]``, or a Series or dictionary by state.

    Returns:
        ``[..., S, A]``. Forbidden actions have -inf, or +inf if the model has costs.

    Example:
        >>> q_values(jaxdp.problems.forest(), [0.0, 0.0, 10.0])[1]
        array([8.1, 1. ])
    """
    return arguments.model(mdp).signed(_apply(action_values, mdp, values))


def bellman_backup(mdp: MDP, values: Any, policy: Any = None) -> Array:
    """One backup: max_a (r + γ P v), or r + γ P v under ``policy``.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        values: ``[..., S]``, or a Series or dictionary by state.
        policy: Any form that `evaluate_policy` takes.

    Returns:
        The new values ``[..., S]``.

    Example:
        >>> bellman_backup(jaxdp.problems.forest(), [0.0, 0.0, 0.0])
        array([0., 1., 4.])
    """
    return arguments.model(mdp).signed(_apply(backup, mdp, values, policy))


def greedy_policy(mdp: MDP, values: Any) -> Array:
    """The first action with the best r + γ P v in each state.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        values: ``[..., S]``, or a Series or dictionary by state.

    Returns:
        Integer actions ``[..., S]``.

    Example:
        >>> greedy_policy(jaxdp.problems.forest(), [0.0, 0.0, 0.0]).tolist()
        [0, 1, 0]
    """
    return _apply(_greedy_actions, mdp, values)
