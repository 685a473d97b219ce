"""Drawing from rows of probabilities, by inverting their cumulative sums."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import register_dataclass

from jaxdp.models.arrays import Array
from jaxdp.models.reductions import SHORT_AXIS, fused_sum, gather
from jaxdp.models.rows import DenseRows, SparseRows

#: The successor of a step on which the row's missing probability ended the episode.
NOWHERE = np.int32(-1)


class Lottery(Protocol):
    """Rows ``[n, A]`` made ready for drawing. Row ``(i, a)`` has the number ``i·A + a``."""

    def draw(self, rows: Array, uniforms: Array) -> tuple[Array, Array]:
        """``[m], [m] -> [m], [m]``: each outcome's position in the storage, and its successor."""


@functools.singledispatch
def lottery(rows: Any, leaks: Array | None) -> Lottery:
    """Prepare ``rows``, of which those marked in ``leaks[n, A]`` may end the episode."""
    raise TypeError(f"cannot draw from {type(rows).__name__}")


def running_sum(probabilities: Array) -> Array:
    """Cumulative sums along the last axis that never rise at a zero."""
    if probabilities.shape[-1] <= SHORT_AXIS:
        return jnp.stack(list(itertools.accumulate(jnp.unstack(probabilities, axis=-1))), -1)
    # cumsum adds in tree order, whose rounding could give an impossible outcome a chance.
    sums = jnp.where(probabilities > 0, jnp.cumsum(probabilities, -1), 0)
    return lax.cummax(sums, sums.ndim - 1)


def _close(sums: Array, limit: Array) -> Array:
    """Give the last possible outcome whatever rounding left between the total and 1."""
    return jnp.where(sums >= limit, jnp.inf, sums)


def _limit(totals: Array, leaks: Array | None) -> Array:
    return totals if leaks is None else jnp.where(leaks, jnp.inf, totals)


def draw_once(probabilities: Array, uniforms: Array) -> Array:
    """``[..., K], [...] -> [...]``: draw from rows that are used only once."""
    sums = running_sum(probabilities)
    return fused_sum((_close(sums, sums[..., -1:]) <= uniforms[..., None]).astype(np.int32))


def _count_up_to(entry: Callable[[Array], Array], size: int, uniforms: Array) -> Array:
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


@register_dataclass
@dataclasses.dataclass(frozen=True)
class _Table:
    thresholds: Array  # [n, A, K]
    successors: Array | None  # [n, A, K]; None if outcome k leads to state k
    # Whether a draw can lie beyond a row's last threshold.
    open_ended: bool = dataclasses.field(metadata={"static": True})

    def draw(self, rows: Array, uniforms: Array) -> tuple[Array, Array]:
        size = self.thresholds.shape[-1]
        searched = size if self.open_ended else max(1, size - 1)
        count = _count_up_to(functools.partial(entry_of, self.thresholds, rows), searched, uniforms)
        outcomes = jnp.minimum(count, size - 1)
        reached = outcomes if self.successors is None else entry_of(self.successors, rows, outcomes)
        return outcomes, jnp.where(count < size, reached, NOWHERE) if self.open_ended else reached


@register_dataclass
@dataclasses.dataclass(frozen=True)
class _RaggedTable:
    head: _Table
    first: Array  # [n·A]: where the row's overflow begins
    length: Array  # [n·A]
    thresholds: Array  # [E]
    successors: Array  # [E]

    def draw(self, rows: Array, uniforms: Array) -> tuple[Array, Array]:
        outcomes, reached = self.head.draw(rows, uniforms)
        first, length = gather(self.first, rows), gather(self.length, rows)

        def threshold(k: Array) -> Array:
            return jnp.where(k < length, self.thresholds.at[first + k].get(mode="clip"), jnp.inf)

        count = _count_up_to(threshold, self.thresholds.size, uniforms)
        in_tail = (reached == NOWHERE) & (count < length)
        place = jnp.where(in_tail, first + count, 0)
        return (
            jnp.where(in_tail, self.head.thresholds.shape[-1] + place, outcomes),
            jnp.where(in_tail, gather(self.successors, place), reached),
        )


def _table(probabilities: Array, successors: Array | None, leaks: Array | None) -> _Table:
    sums = running_sum(probabilities)
    thresholds = _close(sums, _limit(sums[..., -1], leaks)[..., None])
    return _Table(thresholds, successors, leaks is not None)


def _scan_segments(combine: Callable[..., Array], entries: Array, segments: Array) -> Array:
    """A running ``combine`` that starts afresh in each segment, and so keeps its precision."""
    places = jnp.arange(entries.size, dtype=np.int32)

    def double(level: Array, entries: Array) -> Array:
        earlier = places - (np.int32(1) << level)
        joined = (earlier >= 0) & (segments[earlier] == segments)
        return jnp.where(joined, combine(entries, entries[earlier]), entries)

    return lax.fori_loop(np.int32(0), np.int32(entries.size.bit_length()), double, entries)


@lottery.register
def _dense_lottery(rows: DenseRows, leaks: Array | None) -> Lottery:
    return _table(rows.probabilities, None, leaks)


@lottery.register
def _sparse_lottery(rows: SparseRows, leaks: Array | None) -> Lottery:
    extra = rows.overflow
    if extra is None:
        return _table(rows.probabilities, rows.successors, leaks)
    segments, segment_of_row = extra.segments, extra.segment_of_row.reshape(-1)

    def per_entry(per_row: Array) -> Array:
        per_segment = jnp.zeros(extra.num_segments, per_row.dtype)
        return gather(per_segment.at[segment_of_row].set(per_row.reshape(-1)), segments)

    head = running_sum(rows.probabilities)
    tail = per_entry(head[..., -1]) + _scan_segments(jnp.add, extra.probabilities, segments)
    tail = _scan_segments(jnp.maximum, jnp.where(extra.probabilities > 0, tail, 0), segments)
    limit = _limit(jnp.maximum(head[..., -1], extra.largest(tail)), leaks)
    lengths = jnp.zeros(extra.num_segments, np.int32).at[segments].add(1)
    return _RaggedTable(
        _Table(_close(head, limit[..., None]), rows.successors, True),
        gather(jnp.cumsum(lengths, dtype=np.int32) - lengths, segment_of_row),
        gather(lengths.at[0].set(0), segment_of_row),
        _close(tail, per_entry(limit)),
        extra.successors,
    )
