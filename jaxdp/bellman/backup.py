"""The one-step lookahead r + γ P v, and what is read off it."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxdp.arrays import Array
from jaxdp.models.validation import INVALID, classify_rows
from jaxdp.transitions.process import Block, Process, is_stochastic


def backup(process: Process, values: Array | None) -> Array:
    """``[S] -> [S]``: max_a (r + γ P v). None stands for zeros, and reads no transitions."""
    best = process.map_blocks(lambda block: block.pairs.max(_lookahead(process, block, values)))
    return lax.optimization_barrier(best)  # or XLA repeats the sweep for each use


def _lookahead(process: Process, block: Block, values: Array | None) -> Array:
    return block.rewards if values is None else block.lookahead(values, process.constants.discount)


def greedy(
    process: Process, values: Array | None, preferred: Array | None = None
) -> tuple[Array, Array]:
    """`backup` and the actions that attain it: ``preferred[S]`` if they do, else the first."""

    def best(block: Block, preferred: Array | None) -> tuple[Array, Array]:
        return block.pairs.argmax(_lookahead(process, block, values), preferred)

    return process.map_blocks(best, preferred)


def action_values(process: Process, values: Array) -> Array:
    """``[S] -> [S, A]``: r + γ P v, and -inf for forbidden actions."""
    q = process.map_blocks(lambda block: _lookahead(process, block, values))
    return process.pairs.to_table(q, -jnp.inf)


def lookahead_past_dead_ends(process: Process, block: Block, values: Array) -> Array:
    """r + γ P v for each pair, where v may be -inf. A pair that risks such a state has that too."""
    lost = values == -jnp.inf  # which a probability of 0 would turn into NaN
    risky = block.highest(lost.astype(jnp.float32)) > 0
    return jnp.where(risky, -jnp.inf, _lookahead(process, block, jnp.where(lost, 0, values)))


def under_policy(process: Process, per_pair: Callable[[Block], Array], policy: Array) -> Array:
    """``[S]``: what ``per_pair(block)`` gives the policy's actions."""

    def chosen(block: Block, policy: Array) -> Array:
        found = per_pair(block)
        if is_stochastic(policy):
            return block.pairs.sum(policy * found)
        return block.pairs.choose(found, policy)

    own = process.pairs.from_table(policy) if is_stochastic(policy) else policy
    return process.zero_terminal(process.map_blocks(chosen, own))


def policy_backup(process: Process, values: Array, policy: Array) -> Array:
    """``[S]``: r + γ P v under actions ``[S]`` or probabilities ``[S, A]``, for differentiating."""
    return under_policy(process, lambda block: finite(_lookahead(process, block, values)), policy)


def finite(per_pair: Array) -> Array:
    return jnp.where(jnp.isfinite(per_pair), per_pair, 0)


def checked_policy(process: Process, policy: Array) -> tuple[Array, Array]:
    """A caller's policy as `Process.under` takes it, and whether it is valid.

    A traced one could not be refused. What it says at a terminal state does not matter.
    """
    pairs = process.pairs
    if is_stochastic(policy):
        policy = pairs.from_table(policy)
        mass, sound = lax.stop_gradient(pairs.sum(policy)), ~pairs.any(~(policy >= 0))
        valid = classify_rows(mass, sound, pairs.num_actions, False, policy.dtype) != INVALID
        policy = jnp.where(pairs.spread(valid), policy / pairs.spread(jnp.where(valid, mass, 1)), 0)
    else:
        valid = (policy >= 0) & (policy < pairs.num_actions)
        policy = jnp.where(valid, policy, 0)
    return policy, (valid if process.terminal is None else valid | process.terminal).all()


def following(process: Process, policy: Array) -> Process:
    """The chain of a caller's policy. An invalid one makes the discount NaN, and so fails."""
    policy, valid = checked_policy(process, policy)
    discount = jnp.where(valid, process.constants.discount, jnp.nan)
    return process.under(policy, dataclasses.replace(process.constants, discount=discount))
