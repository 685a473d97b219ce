"""The few rows that are too long for a sparse model's tables.

Users list their further outcomes as entries ``[..., E, 4]``: state, action, successor, probability.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models.arrays import Array, as_array, empty, float_dtype, is_traced, private_copy
from jaxdp.models.normalise import Normalised, is_state
from jaxdp.models.packing import places_in_rows
from jaxdp.models.rows import Overflow, SparseRows
from jaxdp.models.validation import COMPLETE, INVALID, classify_rows, common_batch_shape, first

# An entry outside the table costs a sweep about as much as this many inside it.
_OVERFLOW_COST = 4
_GROUP = 8
# A table with no more places than this is not worth splitting.
_SMALL_TABLE = 1 << 16


def tabulate(
    lengths: np.ndarray,
    successors: np.ndarray,
    probabilities: np.ndarray,
    rewards: np.ndarray | None = None,
) -> dict[str, Any]:
    """`SparseMDP`'s arguments for entries ``[E]``, listed row by row with ``lengths[S, A]``.

    The entries' rewards are kept if all rows fit the table, and else averaged over each row.
    """
    width = _best_width(lengths.ravel())
    inside = np.arange(width) < lengths[..., None]
    arguments: dict[str, Any] = {"overflow": None}
    kept: Any = slice(None)
    if lengths.max() > width:
        rows = np.repeat(np.arange(lengths.size), lengths.ravel())
        kept = places_in_rows(rows, lengths.size) < width
        pairs = np.unravel_index(rows[~kept], lengths.shape)
        arguments["overflow"] = np.stack([*pairs, successors[~kept], probabilities[~kept]], -1)
        if rewards is not None:
            paid = np.bincount(
                rows, probabilities * np.where(probabilities > 0, rewards, 0), lengths.size
            )
            mean = paid.reshape(lengths.shape).astype(float_dtype(probabilities, rewards))
            arguments.update(rewards=mean, reward_per="action")

    def padded(entries: np.ndarray) -> np.ndarray:
        if len(entries := entries[kept]) == inside.size:
            return entries.reshape(inside.shape)
        table = np.zeros(inside.shape, entries.dtype)
        table[inside] = entries
        return table

    if rewards is not None and "rewards" not in arguments:
        arguments.update(rewards=padded(rewards), reward_per="transition")
    return {"successors": padded(successors), "probabilities": padded(probabilities), **arguments}


def _best_width(lengths: np.ndarray) -> int:
    longest = max(1, int(lengths.max()))
    if longest * lengths.size <= _SMALL_TABLE:
        return longest
    longer = lengths.size - np.cumsum(np.bincount(lengths, minlength=2))
    left_over = np.cumsum(longer[::-1])[::-1]
    # Any overflow at all costs a look-up in each row.
    costs = (np.arange(longest + 1) + (left_over > 0)) * lengths.size + _OVERFLOW_COST * left_over
    return int(costs[1:].argmin()) + 1


def read_entries(entries: Any, table: tuple[int, ...]) -> np.ndarray | None:
    """Check the entries' shape and rows; None if there are none."""
    entries = as_array("overflow", entries)
    if is_traced(entries):
        raise ValueError("overflow must be concrete: it decides the shapes of the model")
    entries = np.asarray(entries, np.float64)
    if entries.ndim < 2 or entries.shape[-1] != 4:
        raise ValueError(f"overflow has shape {entries.shape}, but must be [..., E, 4]")
    common_batch_shape({"overflow": entries.shape[:-2], "probabilities": table[:-3]})
    known = is_state(entries[..., 0], table[-3]) & is_state(entries[..., 1], table[-2])
    if at := first(~known):
        state, action = entries[at][:2]
        raise ValueError(
            f"overflow lists state {state:g}, action {action:g}, which the model lacks"
        )
    return entries if entries.size else None


def normalise(
    table: Array, entries: np.ndarray, dtype: Any, episodic: bool
) -> tuple[Normalised, Overflow]:
    """As `normalise.normalise`, for rows that lie partly in the table and partly in entries."""
    if is_traced(table):
        raise ValueError("a model with overflow needs concrete probabilities")
    *_, size, num_actions, width = table.shape
    batch = np.broadcast_shapes(table.shape[:-3], entries.shape[:-2])
    shape, source = (*batch, size, num_actions), table.dtype
    table = private_copy(np.broadcast_to(np.asarray(table), (*shape, width)), dtype)
    entries = np.broadcast_to(entries, (*batch, *entries.shape[-2:]))

    local = (entries[..., 0] * num_actions + entries[..., 1]).astype(np.int64)
    order = np.argsort(local, axis=-1, kind="stable")
    local, targets, tails = (
        np.take_along_axis(x, order, -1) for x in (local, entries[..., 2], entries[..., 3])
    )
    members = np.arange(local.size // local.shape[-1]).reshape(*batch, 1)
    rows = (local + members * size * num_actions).ravel()
    starts = np.flatnonzero(np.diff(rows, prepend=-1))

    def per_row(values: np.ndarray) -> np.ndarray:
        totals = np.zeros(shape)
        totals.flat[rows[starts]] = np.add.reduceat(values.ravel(), starts, dtype=np.float64)
        return totals

    with np.errstate(all="ignore"):
        known = is_state(targets, size)
        mass = table.sum(-1, dtype=np.float64) + per_row(tails)
        terms = (table > 0).sum(-1) + per_row(tails > 0)
        sound = (table >= 0).all(-1) & (per_row(~((tails == 0) | (tails > 0) & known)) == 0)
        kinds = classify_rows(mass, sound, terms, episodic, source)
        off = (kinds == COMPLETE) & (abs(mass - 1) > 2 * np.finfo(dtype).eps)
        divisor = np.where(off, mass, 1)
        table /= divisor[..., None]
        table[kinds == INVALID] = 0
        tails = np.where(kinds.flat[rows] == INVALID, 0, tails.ravel() / divisor.flat[rows])

    segments = np.cumsum(np.diff(local, prepend=-1) > 0, -1, dtype=np.int32)
    segment_of_row = np.zeros(shape, np.int32)
    segment_of_row.flat[rows] = segments.ravel()
    overflow = Overflow(
        segment_of_row,
        segments,
        np.where(known, targets, 0).astype(np.int32),
        tails.reshape(local.shape).astype(dtype),
        int(segments.max()) + 1,
    )
    most = terms.max((-2, -1)).astype(np.int32)
    return Normalised(table, kinds if episodic or kinds.any() else None, most), overflow


def in_groups(overflow: Overflow) -> Overflow:
    """One model's entries, with each row's padded by zeros to a multiple of the group."""
    segments = np.asarray(overflow.segments)
    lengths = np.bincount(segments, minlength=overflow.num_segments)
    padding = -lengths % _GROUP
    places = np.arange(len(segments)) + (np.cumsum(padding) - padding)[segments]

    def padded(entries: Array) -> np.ndarray:
        spread = empty((len(segments) + int(padding.sum()),), entries.dtype)
        spread[:], spread[places] = 0, np.asarray(entries)
        return spread

    return dataclasses.replace(
        overflow,
        segments=np.repeat(np.arange(len(lengths), dtype=np.int32), lengths + padding),
        successors=padded(overflow.successors),
        probabilities=padded(overflow.probabilities),
        group=_GROUP,
    )


def as_entries(overflow: Overflow) -> np.ndarray:
    """The inverse of `normalise`."""
    segment_of_row, segments = np.asarray(overflow.segment_of_row), np.asarray(overflow.segments)
    *members, states, actions = places = np.nonzero(segment_of_row)
    pairs = np.zeros((*segments.shape[:-1], overflow.num_segments, 2))
    pairs[*members, segment_of_row[places]] = np.stack([states, actions], -1)
    outcomes = np.stack([np.asarray(overflow.successors), np.asarray(overflow.probabilities)], -1)
    return np.concatenate([np.take_along_axis(pairs, segments[..., None], -2), outcomes], -1)


def add_to_dense(transitions: Array, overflow: Overflow) -> Array:
    """Add the entries to full rows, in place if those are NumPy's."""
    if isinstance(transitions, jax.Array) or is_traced(overflow):
        nothing = jnp.zeros((*overflow.segment_of_row.shape, 1), np.int32)
        rows = SparseRows(nothing, nothing.astype(transitions.dtype), overflow)

        def matrix(rows: SparseRows) -> Array:
            if rows.successors.ndim > 3:
                return jax.vmap(matrix)(rows)
            return rows.matrix(transitions.shape[-1])

        return transitions + matrix(rows)
    entries = as_entries(overflow)
    batch = transitions.shape[:-3]
    entries = np.broadcast_to(entries, (*batch, *entries.shape[-2:]))
    members = [index[..., None] for index in np.indices(batch, sparse=True)]
    places = np.moveaxis(entries[..., :3].astype(np.int64), -1, 0)
    np.add.at(transitions, (*members, *places), entries[..., 3])
    return transitions
