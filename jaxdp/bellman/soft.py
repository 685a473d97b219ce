"""The entropy-regularised backup τ log Σ_a exp((r + γ P v) / τ) (Geist et al., 2019).

Like the plain backup it is monotone, and moves by γc when the values move by c, so the same
bracket holds.
"""

import math

import jax.numpy as jnp
from jax import lax

from jaxdp.arrays import Array
from jaxdp.bellman.bounds import Bracket, Summary, backup_rounding, bracket, unit_roundoff
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.process import Block, Process


def soft_maximum(pairs: Pairs, q: Array, temperature: Array) -> tuple[Array, Array]:
    """Each state's smooth maximum, and each pair's weight in it, which is 0 where ``q`` is -inf."""
    allowed = q != -jnp.inf
    top = pairs.max(lax.stop_gradient(q))
    # Masking twice keeps 0 · ∞ out of the derivative in the temperature.
    gaps = jnp.where(allowed, q - pairs.spread(top), 0)
    weights = jnp.where(allowed, jnp.exp(gaps / temperature), 0)
    total = pairs.sum(weights)
    return top + temperature * jnp.log(total), weights / pairs.spread(total)


def soft_greedy(process: Process, values: Array, temperature: Array) -> tuple[Array, Array]:
    """The soft backup ``[S]``, and each pair's weight in the policy. Differentiable."""

    def best(block: Block) -> tuple[Array, Array]:
        q = block.lookahead(values, process.constants.discount)
        # Without the barrier, each use of q may repeat the expectation, and round it differently.
        return soft_maximum(block.pairs, lax.optimization_barrier(q), temperature)

    backed_up, policy = process.map_blocks(best)
    return process.zero_terminal(backed_up), policy


def soft_bracket(
    process: Process, shape: Summary, backed_up: Array, change: Array, temperature: Array
) -> Bracket:
    """`bracket`, with the rounding of the exponentials and of every action that has weight."""
    proof, actions = bracket(process, shape, backed_up, change), process.num_actions
    entropy = temperature * math.log(actions)
    rounding = backup_rounding(process, 2 * entropy, 4 * entropy)
    rounding += unit_roundoff(process.dtype) * temperature * (actions + 8)
    return proof._replace(rounding=proof.rounding + rounding / process.constants.complement)
