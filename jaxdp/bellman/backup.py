"""The one-step lookahead and what is read off it."""

import dataclasses

import jax.numpy as jnp
from jax import lax

from jaxdp.models.arrays import Array
from jaxdp.models.process import Block, Process
from jaxdp.models.reductions import SHORT_AXIS, fused_argmax, fused_max, fused_sum
from jaxdp.models.validation import INVALID, classify_rows


def _lookahead(process: Process, block: Block, values: Array | None) -> Array:
    return block.rewards if values is None else block.lookahead(values, process.constants.discount)


def action_values(process: Process, values: Array) -> Array:
    """``[S] -> [S, A]``: r + γ P v, and -inf for forbidden actions."""
    return process.map_blocks(lambda block: _lookahead(process, block, values))


def backup(process: Process, values: Array | None) -> Array:
    """``[S] -> [S]``: max_a (r + γ P v). None stands for zeros, and reads no transitions."""
    best = process.map_blocks(lambda block: fused_max(_lookahead(process, block, values)))
    return lax.optimization_barrier(best)  # or XLA repeats the sweep for each use


def greedy(
    process: Process, values: Array | None, preferred: Array | None = None
) -> tuple[Array, Array]:
    """`backup` and the actions that attain it: ``preferred[S]`` if they do, else the first."""

    def best(block: Block, preferred: Array | None) -> tuple[Array, Array]:
        q = _lookahead(process, block, values)
        # A choice among few actions is often mispredicted, which would stall the gathers around it.
        few = q.shape[1] <= SHORT_AXIS
        return fused_argmax(lax.optimization_barrier(q) if few else q, preferred)

    return process.map_blocks(best, preferred)


def following(process: Process, policy: Array) -> Process:
    """`Process.under` for a caller's policy, which may be traced and so unchecked.

    An invalid policy makes the discount NaN, which fails this member.
    """
    if policy.ndim == 1:
        valid = (policy >= 0) & (policy < process.num_actions)
        policy = jnp.where(valid, policy, 0)
    else:
        mass = lax.stop_gradient(fused_sum(policy))
        kinds = classify_rows(mass, (policy >= 0).all(1), process.num_actions, False, policy.dtype)
        valid, policy = kinds != INVALID, policy / mass[:, None]
    constants = process.constants
    discount = jnp.where(valid.all(), constants.discount, jnp.nan)
    return process.under(policy, dataclasses.replace(constants, discount=discount))
