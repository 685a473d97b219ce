"""The entropy-regularised backup τ log Σ_a exp((r + γ P v) / τ) (Geist et al., 2019).

Like the plain backup it is monotone, and moves by γc when the values move by c, so the same
bracket holds.
"""

import math

import jax.numpy as jnp
from jax import lax

from jaxdp.bellman.bounds import Bracket, Outline, backup_rounding, bracket, unit_roundoff
from jaxdp.models.arrays import Array
from jaxdp.models.process import Block, Process
from jaxdp.models.reductions import fused_max, fused_sum


def soft_maximum(q: Array, temperature: Array) -> tuple[Array, Array]:
    """``[n, A] -> [n], [n, A]``: the smooth maximum and its weights, 0 where ``q`` is -inf."""
    allowed = q != -jnp.inf
    top = fused_max(lax.stop_gradient(q))
    # Masking twice keeps 0 · ∞ out of the derivative in the temperature.
    gaps = jnp.where(allowed, q - top[:, None], 0)
    weights = jnp.where(allowed, jnp.exp(gaps / temperature), 0)
    total = fused_sum(weights)
    return top + temperature * jnp.log(total), weights / total[:, None]


def soft_greedy(process: Process, values: Array, temperature: Array) -> tuple[Array, Array]:
    """``[S] -> [S], [S, A]``: the soft backup, and the policy that attains it. Differentiable."""

    def best(block: Block) -> tuple[Array, Array]:
        q = block.lookahead(values, process.constants.discount)
        # Without the barrier, each use of q may repeat the expectation, and round it differently.
        return soft_maximum(lax.optimization_barrier(q), temperature)

    backed_up, policy = process.map_blocks(best)
    return process.pinned(backed_up), policy


def soft_bracket(
    process: Process, shape: Outline, backed_up: Array, change: Array, temperature: Array
) -> Bracket:
    """`bracket`, with the rounding of the exponentials and of every action that has weight."""
    proof, actions = bracket(process, shape, backed_up, change), process.num_actions
    entropy = temperature * math.log(actions)
    rounding = backup_rounding(process, 2 * entropy, 4 * entropy)
    rounding += unit_roundoff(process.dtype) * temperature * (actions + 8)
    return proof._replace(rounding=proof.rounding + rounding / process.constants.complement)
