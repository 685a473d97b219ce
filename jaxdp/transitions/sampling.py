"""Drawing from rows of probabilities, by inverting their cumulative sums."""

import functools
import itertools
from collections.abc import Callable
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array
from jaxdp.axes import pytree, static
from jaxdp.transitions.reductions import SHORT_AXIS, fused_sum, gather

#: The successor of a step on which the row's missing probability ended the episode.
NOWHERE = np.int32(-1)


class Sampler(Protocol):
    """Rows made ready for drawing. They are numbered as `Pairs.number` says."""

    def draw(self, rows: Array, uniforms: Array) -> tuple[Array, Array]:
        """``[m], [m] -> [m], [m]``: each outcome's position in its row, and its successor."""


def running_sum(probabilities: Array) -> Array:
    """Cumulative sums along the last axis that never rise at a zero."""
    if probabilities.shape[-1] <= SHORT_AXIS:
        return jnp.stack(list(itertools.accumulate(jnp.unstack(probabilities, axis=-1))), -1)
    # cumsum adds in tree order, whose rounding could give an impossible outcome a chance.
    sums = jnp.where(probabilities > 0, jnp.cumsum(probabilities, -1), 0)
    return lax.cummax(sums, sums.ndim - 1)


def close(sums: Array, limit: Array) -> Array:
    """Give the last possible outcome whatever rounding left between the total and 1."""
    return jnp.where(sums >= limit, jnp.inf, sums)


def draw_once(probabilities: Array, uniforms: Array) -> Array:
    """``[..., K], [...] -> [...]``: draw from rows that are used only once."""
    sums = running_sum(probabilities)
    return fused_sum((close(sums, sums[..., -1:]) <= uniforms[..., None]).astype(np.int32))


def count_up_to(entry: Callable[[Array], Array], size: int, uniforms: Array) -> Array:
    """How many of the ascending ``entry(0), ..., entry(size - 1)`` do not exceed each draw."""
    if size <= SHORT_AXIS:
        return sum((entry(np.int32(k)) <= uniforms).astype(np.int32) for k in range(size))
    halvings = size.bit_length()

    def halve(level: Array, count: Array) -> Array:
        trial = count + (np.int32(1 << (halvings - 1)) >> level)
        passed = (trial <= size) & (entry(jnp.minimum(trial, size) - 1) <= uniforms)
        return jnp.where(passed, trial, count)

    return lax.fori_loop(np.int32(0), np.int32(halvings), halve, jnp.zeros_like(uniforms, np.int32))


def entry_of(table: Array, rows: Array, columns: Array) -> Array:
    """``table[rows, columns]``, where a row's number runs over all axes but the last."""
    if table.size >= 2**31:
        return table.reshape(-1, table.shape[-1])[rows, columns]
    return gather(table.reshape(-1), rows * np.int32(table.shape[-1]) + columns)


@pytree
class _Table:
    thresholds: Array  # [n, A, K]
    successors: Array | None  # [n, A, K]; None if outcome k leads to state k
    # Whether a draw can lie beyond a row's last threshold.
    open_ended: bool = static()

    def draw(self, rows: Array, uniforms: Array) -> tuple[Array, Array]:
        size = self.thresholds.shape[-1]
        searched = size if self.open_ended else max(1, size - 1)
        count = count_up_to(functools.partial(entry_of, self.thresholds, rows), searched, uniforms)
        outcomes = jnp.minimum(count, size - 1)
        reached = outcomes if self.successors is None else entry_of(self.successors, rows, outcomes)
        return outcomes, jnp.where(count < size, reached, NOWHERE) if self.open_ended else reached


def table_sampler(probabilities: Array, successors: Array | None, leaks: Array | None) -> Sampler:
    """For rows ``[..., K]``, of which those marked in ``leaks`` may end the episode."""
    sums = running_sum(probabilities)
    totals = sums[..., -1] if leaks is None else jnp.where(leaks, jnp.inf, sums[..., -1])
    return _Table(close(sums, totals[..., None]), successors, leaks is not None)
