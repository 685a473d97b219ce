"""The Bellman operators, for users who write their own scheme.

Values at terminal states count as 0, whatever is passed. An action that may lead to a dead end,
whose value is -inf (or +inf for costs), has that value too.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, is_traced
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import following, lookahead_past_dead_ends
from jaxdp.models.base import MDP
from jaxdp.models.labels import ByState
from jaxdp.runtime.members import map_members
from jaxdp.solution import Policy
from jaxdp.solvers import arguments
from jaxdp.transitions.process import Block, Process

Lookahead = Callable[[Block], Array]


@pytree
class _Apply:
    values: Array = axes("S")
    policy: Array | None = axes(arguments.policy_axes)
    operator: Callable[[Process, Lookahead], Array] = static()
    dead_ends: bool = static()

    def __call__(self, mdp: MDP) -> Array:
        process = mdp.process() if self.policy is None else following(mdp.process(), self.policy)
        values = process.zero_terminal(self.values)

        def lookahead(block: Block) -> Array:
            if self.dead_ends:
                return lookahead_past_dead_ends(process, block, values)
            return block.lookahead(values, process.constants.discount)

        return self.operator(process, lookahead)


def _apply(operator: Callable, mdp: MDP, values: ByState, policy: Policy | None = None) -> Array:
    values = arguments.values(mdp, "values", values, dead_ends=True)
    dead_ends = mdp.maybe_undiscounted if is_traced(values) else bool(np.isinf(values).any())
    policy = None if policy is None else arguments.policy(mdp, "policy", policy)
    return map_members(_Apply(values, policy, operator, dead_ends), mdp)


def _action_values(process: Process, lookahead: Lookahead) -> Array:
    return process.pairs.to_table(process.map_blocks(lookahead), -np.inf)


def _backup(process: Process, lookahead: Lookahead) -> Array:
    return lax.optimization_barrier(process.map_blocks(lambda b: b.pairs.max(lookahead(b))))


def _greedy_actions(process: Process, lookahead: Lookahead) -> Array:
    def best(block: Block) -> Array:
        # Where every action is lost, one that is allowed must still win.
        q = jnp.maximum(lookahead(block), np.finfo(process.dtype).min)
        return block.pairs.argmax(jnp.where(block.rewards == -np.inf, -np.inf, q))[1]

    return process.map_blocks(best)


def q_values(mdp: MDP, values: ByState) -> Array:
    """The one-step lookahead r + γ P v.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        values: ``[..., S]``, or a Series or dictionary by state.

    Returns:
        ``[..., S, A]``. Forbidden actions have -inf, or +inf if the model has costs.

    Examples:
        >>> q_values(jaxdp.problems.forest(), [0.0, 0.0, 10.0])[1]
        array([8.1, 1. ])
    """
    return arguments.model(mdp).signed(_apply(_action_values, mdp, values))


def bellman_backup(mdp: MDP, values: ByState, policy: Policy | None = None) -> Array:
    """One backup: max_a (r + γ P v), or r + γ P v under ``policy``.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        values: ``[..., S]``, or a Series or dictionary by state.
        policy: Any form that `evaluate_policy` takes.

    Returns:
        The new values ``[..., S]``.

    Examples:
        >>> bellman_backup(jaxdp.problems.forest(), [0.0, 0.0, 0.0])
        array([0., 1., 4.])
    """
    return arguments.model(mdp).signed(_apply(_backup, mdp, values, policy))


def greedy_policy(mdp: MDP, values: ByState) -> Array:
    """The first action with the best r + γ P v in each state.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        values: ``[..., S]``, or a Series or dictionary by state.

    Returns:
        Integer actions ``[..., S]``.

    Examples:
        >>> greedy_policy(jaxdp.problems.forest(), [0.0, 0.0, 0.0]).tolist()
        [0, 1, 0]
    """
    return _apply(_greedy_actions, mdp, values)
