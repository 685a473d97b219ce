"""A policy's chain as full matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.analysis.arguments import is_sound, without_discounts
from jaxdp.arrays import Array, as_returned
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import finite
from jaxdp.chains.chain import Chain
from jaxdp.chains.visits import all_visits
from jaxdp.models.base import MDP
from jaxdp.runtime.members import map_members
from jaxdp.solution import Policy
from jaxdp.solvers import arguments
from jaxdp.solvers.derivatives import Perturbation, each_member, with_rule
from jaxdp.solvers.stages import policy_axes
from jaxdp.transitions.interface import cast
from jaxdp.transitions.reductions import contract


def transition_matrix(mdp: MDP, policy: Policy) -> Array:
    """P^π, the chance of each next state under a policy. Differentiable.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        policy: Any form that `evaluate_policy` takes.

    Returns:
        ``[..., S, S]``, with a row for each present state. Nothing follows a terminal state, so its
        row is 0.

    Examples:
        >>> transition_matrix(jaxdp.problems.forest(), [0, 1, 0])
        array([[0.1, 0.9, 0. ],
               [1. , 0. , 0. ],
               [0.1, 0. , 0.9]])
    """
    task = _Moves(arguments.policy(mdp, "policy", policy), discounted=False)
    arguments.check_rows_fit("the matrix", mdp, task, mdp.num_states, mdp.dtype.itemsize)
    return map_members(task, without_discounts(mdp))


def successor_representation(mdp: MDP, policy: Policy) -> Array:
    """(I - γP^π)⁻¹, the expected discounted visits to each state from each state. Differentiable.

    It takes time in proportion to S³. For one row of a large model, use `occupancy`.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        policy: Any form that `evaluate_policy` takes.

    Returns:
        ``[..., S, S]``, each entry accurate to rounding. Its product with the policy's rewards is
        the policy's values. Arriving at a terminal state counts as one visit, and at γ = 1 a state
        that can be visited for ever counts ``inf``.

    Examples:
        >>> successor_representation(jaxdp.problems.forest(), [0, 0, 0])[0].round(2)
        array([1.9 , 1.54, 6.56])
    """
    task = _Visits(arguments.policy(mdp, "policy", policy))
    # Elimination holds about three matrices of float64.
    arguments.check_rows_fit("inverting the matrix", mdp, task, mdp.num_states, 24)
    return as_returned(with_rule(_invert, _tangents, mdp, task).matrix)


@pytree
class _Moves:
    policy: Array = axes(policy_axes)
    discounted: bool = static()

    def __call__(self, mdp: MDP) -> Array:
        chain = Chain(mdp.differentiable_process(), self.policy)
        factor = chain.process.constants.discount if self.discounted else 1
        matrix = jnp.where(chain.terminal[:, None], 0, factor * chain.matrix())
        return jnp.where(chain.sound & is_sound(mdp, None), matrix, np.nan)


@pytree
class _Inverse:
    matrix: Array


@pytree
class _Visits:
    policy: Array = axes(policy_axes)

    def __call__(self, mdp: MDP) -> _Inverse:
        with jax.enable_x64(True):
            chain = Chain(mdp.widened().process(), cast(self.policy, np.float64))
            matrix = jnp.where(chain.sound & is_sound(mdp, None), all_visits(chain), np.nan)
            return _Inverse(matrix.astype(mdp.dtype))


def _invert(mdp: MDP, task: _Visits) -> _Inverse:
    return map_members(task, mdp, differentiable=False)


def _tangents(change: Perturbation, inverse: _Inverse) -> dict[str, Array]:
    """dM = M d(γP) M."""
    moved = change.tangent_of(
        lambda mdp, task: each_member(_Moves(task.policy, discounted=True), mdp)
    )
    matrix, product = finite(inverse.matrix), functools.partial(contract, "...ij,...jk->...ik")
    return {"matrix": product(product(matrix, moved), matrix)}
