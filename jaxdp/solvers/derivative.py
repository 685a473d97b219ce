"""The maps of one MDP whose derivatives make up the implicit rule (I - γP) dv = dT.

At a fixed point v = T(v), the best action stays best under a small change, so the backup T of the
returned policy has the derivative of the optimal one. The soft backup is smooth as it is.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.bellman.backup import action_values, following
from jaxdp.bellman.soft import soft_greedy
from jaxdp.models.arrays import Array
from jaxdp.models.base import MDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.generated import generate
from jaxdp.models.process import Block, Process
from jaxdp.models.reductions import choose, fused_argmax, fused_sum, gather
from jaxdp.solvers.loop import Arguments
from jaxdp.solvers.sensitivity import solve_chain


def fixed_point_map(mdp: MDP, arguments: Arguments, values: Array, policy: Array) -> Array:
    """``[S]``: T(v)."""
    process = _process(mdp)
    if "temperature" in arguments:
        return soft_greedy(process, values, arguments["temperature"])[0]

    def backup(block: Block, policy: Array) -> Array:
        return _under(policy, _finite(block.lookahead(values, process.constants.discount)))

    return process.pinned(process.map_blocks(backup, policy))


def system(mdp: MDP, policy: Array, x: Array) -> Array:
    """``[S]``: (I - γP) x, over the states that are not terminal."""
    process = _process(mdp)
    x = process.pinned(x)
    expected = process.map_blocks(lambda block, policy: _under(policy, block.expect(x)), policy)
    return x - process.constants.discount * expected


@dataclasses.dataclass(frozen=True)
class Inverse:
    """Undoes `system` or its transpose. It is never differentiated itself."""

    transposed: bool

    def __call__(self, mdp: MDP, policy: Array, rhs: Array, accuracy: Array, sound: Array) -> Array:
        # The system is as ill-conditioned as 1 / (1 - γ), which float32 could not bear.
        with jax.enable_x64(True):
            policy = policy.astype(np.float64) if policy.ndim == 2 else policy
            chain = following(mdp.widened().process(), policy)
            wide = jnp.where(sound, rhs, 0).astype(np.float64)
            x = solve_chain(chain, wide, accuracy, self.transposed, mdp.maybe_undiscounted)
            # A failed member that the caller leaves out must not spoil shared parameters.
            unused = (rhs == 0).all() if self.transposed else False
            return jnp.where(sound, x, jnp.where(unused, 0, np.nan)).astype(rhs.dtype)


def soft_policy(mdp: MDP, arguments: Arguments, values: Array) -> Array:
    return soft_greedy(_process(mdp), values, arguments["temperature"])[1]


def finite_q(mdp: MDP, arguments: Arguments, values: Array) -> Array:
    return _finite(action_values(_process(mdp), values))


def _finite(per_action: Array) -> Array:
    return jnp.where(jnp.isfinite(per_action), per_action, 0)


def _under(policy: Array, per_action: Array) -> Array:
    if policy.ndim == 1:
        return choose(per_action, policy)[:, 0]
    return fused_sum(policy * per_action)


def _process(mdp: MDP) -> Process:
    """`MDP.process`, but ``step`` never sees a forbidden action or a terminal state.

    Its derivative there may be infinite, as for the log of no consumption, and 0 · ∞ is NaN.
    """
    if not isinstance(mdp, FunctionMDP):
        return mdp.process()
    rule, fixed = mdp._rule, lax.stop_gradient(mdp).process()
    allowed = fixed.map_blocks(lambda block: block.rewards != -np.inf)
    used = allowed if fixed.terminal is None else allowed & ~fixed.terminal[:, None]
    any_used, action_of = fused_argmax(used.astype(np.float32))
    _, spare = fused_argmax(any_used)
    state_of = jnp.where(any_used > 0, fixed.states(), spare)

    def step(state: Array, action: Array, params: tuple) -> tuple:
        own, _, used, state_of, action_of = params
        stand_in = gather(state_of, state)
        action = jnp.where(used[state, action], action, gather(action_of, stand_in))
        return rule.step(stand_in, action, own)

    ends = rule.terminal
    guarded = dataclasses.replace(
        rule,
        step=step,
        feasible=lambda state, action, params: params[1][state, action],
        terminal=None if ends is None else lambda state, params: ends(state, params[0]),
    )
    params = mdp._params, allowed, used, state_of, action_of
    return generate(guarded, params, mdp._discount, mdp._complement)
