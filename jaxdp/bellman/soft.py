"""The entropy-regularised backup τ log Σ_a exp((r + γ P v) / τ) (Geist et al., 2019).

Like the plain backup it is monotone, and moves by γc when the values move by c, so the same
bracket holds. So does the backup of a given policy, Σ_a π (r + γ P v - τ log π).
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array
from jaxdp.bellman.bounds import backup_rounding, unit_roundoff
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.process import Block, Process
from jaxdp.transitions.reductions import fused_max

#: Stands for log 0. It is finite in both precisions, so that 0 times it is 0.
IMPOSSIBLE = float(np.finfo(np.float32).min)


class Choice(NamedTuple):
    """How each state chooses at random among its action values."""

    values: Array  # [n]
    weights: Array  # for each pair
    size: Array | None  # [n]: of the terms in a given policy's mean, which may cancel


def choose_softly(
    pairs: Pairs, q: Array, temperature: Array, weights: Array | None = None
) -> Choice:
    """The mean of ``q`` plus τ times the entropy, under ``weights`` or else under the best ones."""
    if weights is None:
        top, _, weights, total = _exponentials(pairs, q, temperature)
        return Choice(top + temperature * jnp.log(total), weights / pairs.spread(total), None)
    # A weight of 0 keeps its finite value, which the derivative in the weights needs.
    paid = jnp.where((weights > 0) | jnp.isfinite(q), q, 0)
    bonus = -temperature * jnp.log(jnp.where(weights > 0, weights, 1))
    size = lax.stop_gradient(pairs.sum(weights * (abs(paid) + bonus)))
    return Choice(pairs.sum(weights * (paid + bonus)), weights, size)


def _exponentials(pairs: Pairs, q: Array, temperature: Array) -> tuple[Array, Array, Array, Array]:
    """Each state's maximum, (q - maximum) / τ, its exponential, and each state's sum of those."""
    allowed = q != -jnp.inf
    top = pairs.max(lax.stop_gradient(q))
    # Masking twice keeps 0 · ∞ out of the derivative in the temperature.
    gaps = jnp.where(allowed, q - pairs.spread(top), 0)
    allowed &= ~(gaps < IMPOSSIBLE * lax.stop_gradient(temperature))
    logits = jnp.where(allowed, jnp.where(allowed, gaps, 0) / temperature, IMPOSSIBLE)
    weights = jnp.exp(logits)
    return top, logits, weights, pairs.sum(weights)


def soft_policy(q: Array, temperature: Array, given: Array | None) -> dict[str, Array]:
    """A solution's ``policy`` and ``log_policy``, from tables ``[..., S, A]``."""
    if given is not None:
        logarithms = jnp.log(jnp.where(given > 0, given, 1))
        return {"policy": given, "log_policy": jnp.where(given > 0, logarithms, IMPOSSIBLE)}
    _, logits, weights, total = _exponentials(Pairs(*q.shape[-2:]), q, temperature)
    total = total[..., None]
    return {"policy": weights / total, "log_policy": logits - jnp.log(total)}


def soft_backup(
    process: Process, values: Array, temperature: Array, weights: Array | None = None
) -> Choice:
    """`choose_softly` among r + γ P v, in every state. Differentiable."""

    def choose(block: Block, weights: Array | None) -> Choice:
        q = block.lookahead(values, process.constants.discount)
        # Without the barrier, each use of q may repeat the expectation, and round it differently.
        return choose_softly(block.pairs, lax.optimization_barrier(q), temperature, weights)

    choice = process.map_blocks(choose, weights)
    return choice._replace(values=process.zero_terminal(choice.values))


def soft_rounding(process: Process, temperature: Array, size: Array | None) -> Array:
    """What the logarithms, and the actions that are not the best, add to `backup_rounding`."""
    actions, unit = process.num_actions, unit_roundoff(process.dtype)
    largest = temperature * math.log(actions) if size is None else fused_max(size)
    rounding = backup_rounding(process, 2 * largest, 4 * largest)
    rounding += unit * temperature * (actions + 8)
    return rounding if size is None else rounding + unit * (2 * actions + 4) * largest
