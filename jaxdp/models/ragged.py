"""The few rows that are too long for a sparse model's tables.

Users list their further outcomes as entries ``[..., E, 4]``: state, action, successor, probability.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models.arrays import (
    Array,
    adopt,
    as_array,
    empty,
    float_dtype,
    in_parallel,
    is_traced,
    private_copy,
    remembered,
)
from jaxdp.models.normalise import Normalised, clamp_successors, is_state, row_sums
from jaxdp.models.packing import places_in_rows
from jaxdp.models.rows import Overflow, SparseRows
from jaxdp.models.validation import COMPLETE, INVALID, classify_rows, common_batch_shape, first

# An entry outside the table costs a sweep about as much as this many inside it.
_OVERFLOW_COST = 4
_GROUP = 8
# A table with no more places than this is not worth splitting.
_SMALL_TABLE = 1 << 16


class Tails(NamedTuple):
    """Entries as they were given, sorted by row. Every member of a batch has equally many."""

    shape: tuple[int, ...]  # [..., S, A]
    rows: np.ndarray  # [L]: the flat places in that shape of the rows that have any
    lengths: np.ndarray  # [L]
    successors: np.ndarray  # [E]
    probabilities: np.ndarray  # [E]

    def per_row(self, entries: np.ndarray) -> np.ndarray:
        """``[E] -> [L]``: the sums."""
        return np.add.reduceat(entries, np.cumsum(self.lengths) - self.lengths, dtype=np.float64)

    def of_row(self, at: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The successors and probabilities of ``(*member, state, action)``, which broadcasts."""
        row = np.ravel_multi_index(at[-len(self.shape) :], self.shape, mode="wrap")
        own = np.repeat(self.rows == row, self.lengths)
        return self.successors[own], self.probabilities[own]

    def entries(self) -> np.ndarray:
        """``[E, 4]``, for a single model."""
        pairs = np.unravel_index(np.repeat(self.rows, self.lengths), self.shape)
        return np.stack([*pairs, self.successors, self.probabilities], -1)


def tabulate(
    lengths: np.ndarray,
    successors: np.ndarray,
    probabilities: np.ndarray,
    rewards: np.ndarray | None = None,
) -> dict[str, Any]:
    """`SparseMDP`'s arguments for entries ``[E]``, listed row by row with ``lengths[S, A]``.

    The entries' rewards are kept if all rows fit the table, and else averaged over each row.
    """
    shape, lengths = lengths.shape, lengths.ravel()
    width = _best_width(lengths)
    long = np.flatnonzero(lengths > width)
    heads = lengths.clip(max=width)
    kept: Any = _runs(heads, lengths - heads) if len(long) else slice(None)
    filled = _runs(heads, width - heads) if heads.min() < width else None

    def split(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        head = entries[kept] if filled is None else _spread(entries[kept], filled)
        return head.reshape(*shape, width), entries[~kept] if len(long) else entries[:0]

    tables, tails = zip(*in_parallel(split, (successors, probabilities)), strict=True)
    overflow = Tails(shape, long, lengths[long] - width, *tails) if len(long) else None
    arguments = {"successors": tables[0], "probabilities": tables[1], "overflow": overflow}
    if rewards is None:
        return arguments
    if overflow is None:
        return {**arguments, "rewards": split(rewards)[0], "reward_per": "transition"}
    rows = np.repeat(np.arange(len(lengths)), lengths)
    paid = probabilities * np.where(probabilities > 0, rewards, 0)
    mean = np.bincount(rows, paid, len(lengths)).astype(float_dtype(probabilities, rewards))
    return {**arguments, "rewards": mean.reshape(shape), "reward_per": "action"}


def _runs(true: np.ndarray, false: np.ndarray) -> Any:
    """A mask of ``true[0]`` times True, ``false[0]`` times False, ``true[1]`` times True, ..."""
    return np.repeat(np.tile([True, False], len(true)), np.stack([true, false], -1).ravel())


def _spread(entries: Array, filled: np.ndarray) -> np.ndarray:
    """The entries where ``filled`` is true, and zeros between them."""
    spread = empty(filled.shape, entries.dtype)
    spread[:], spread[filled] = 0, np.asarray(entries)
    return spread


def _best_width(lengths: np.ndarray) -> int:
    longest = max(1, int(lengths.max()))
    if longest * lengths.size <= _SMALL_TABLE:
        return longest
    longer = lengths.size - np.cumsum(np.bincount(lengths, minlength=2))
    left_over = np.cumsum(longer[::-1])[::-1]
    # Any overflow at all costs a look-up in each row.
    costs = (np.arange(longest + 1) + (left_over > 0)) * lengths.size + _OVERFLOW_COST * left_over
    return int(costs[1:].argmin()) + 1


def read_entries(entries: Any, table: tuple[int, ...]) -> Tails | None:
    """Check the entries' shape and rows; None if there are none."""
    if entries is None or isinstance(entries, Tails):
        return entries
    entries = as_array("overflow", entries)
    if is_traced(entries):
        raise ValueError("overflow must be concrete: it decides the shapes of the model")
    entries = np.asarray(entries, np.float64)
    if entries.ndim < 2 or entries.shape[-1] != 4:
        raise ValueError(f"overflow has shape {entries.shape}, but must be [..., E, 4]")
    batch = common_batch_shape({"overflow": entries.shape[:-2], "probabilities": table[:-3]})
    size, num_actions = table[-3:-1]
    known = is_state(entries[..., 0], size) & is_state(entries[..., 1], num_actions)
    if at := first(~known):
        state, action = entries[at][:2]
        raise ValueError(
            f"overflow lists state {state:g}, action {action:g}, which the model lacks"
        )
    if not entries.size:
        return None
    entries = np.broadcast_to(entries, (*batch, *entries.shape[-2:]))
    members = np.arange(math.prod(batch)).reshape(*batch, 1)
    rows = ((members * size + entries[..., 0]) * num_actions + entries[..., 1]).astype(np.int64)
    order = np.argsort(rows.ravel(), kind="stable")
    columns = (entries[..., column].ravel()[order] for column in (2, 3))
    return Tails((*batch, size, num_actions), *np.unique(rows, return_counts=True), *columns)


def normalise(
    table: Array, tails: Tails, dtype: Any, episodic: bool
) -> tuple[Normalised, Overflow]:
    """As `normalise.normalise`, for rows that lie partly in the table and partly in tails."""
    if is_traced(table):
        raise ValueError("a model with overflow needs concrete probabilities")
    (*batch, size, num_actions), rows, lengths, _, chances = tails
    shape, source = (*tails.shape, table.shape[-1]), table.dtype
    table = private_copy(np.broadcast_to(np.asarray(table), shape), dtype)
    heads = table.reshape(-1, shape[-1])
    successors, unknown = clamp_successors(tails.successors, size)

    with np.errstate(all="ignore"):
        mass, terms = heads.sum(-1, dtype=np.float64), row_sums(heads > 0)
        sound = np.full(len(heads), True) if heads.min() >= 0 else (heads >= 0).all(-1)
        mass[rows] += tails.per_row(chances)
        if unknown is None and chances.min() > 0:
            terms[rows] += lengths
        else:
            terms[rows] += tails.per_row(chances > 0)
            possible = chances > 0 if unknown is None else (chances > 0) & ~unknown
            sound[rows] &= tails.per_row(~(possible | (chances == 0))) == 0
        kinds = classify_rows(mass, sound, terms, episodic, source)
        off = (kinds == COMPLETE) & (abs(mass - 1) > 2 * np.finfo(dtype).eps)
        divisor = np.where(off, mass, 1)
        heads[off] /= mass[off, None]
        scaled = empty(chances.shape, dtype)
        np.divide(chances, np.repeat(divisor[rows], lengths), out=scaled, casting="unsafe")
    if (invalid := kinds == INVALID).any():
        heads[invalid] = scaled[np.repeat(invalid[rows], lengths)] = 0

    members = rows // (size * num_actions)
    numbers = (1 + places_in_rows(members, math.prod(batch))).astype(np.int32)
    segment_of_row = np.zeros(tails.shape, np.int32)
    segment_of_row.reshape(-1)[rows] = numbers
    entries = [x.reshape(*batch, -1) for x in (np.repeat(numbers, lengths), successors, scaled)]
    overflow = Overflow(segment_of_row, entries[0], entries[1], entries[2], int(numbers.max()) + 1)
    most, kinds = terms.reshape(*batch, -1).max(-1).astype(np.int32), kinds.reshape(tails.shape)
    return Normalised(table, kinds if episodic or kinds.any() else None, most), overflow


def in_groups(overflow: Overflow) -> Overflow:
    """One model's entries, with each row's padded by zeros to a multiple of the group."""
    entries = overflow.segments, overflow.successors, overflow.probabilities
    return dataclasses.replace(overflow, **remembered(_grouped, *entries), group=_GROUP)


def _grouped(segments: Array, successors: Array, probabilities: Array) -> dict[str, Array]:
    segments = np.asarray(segments)
    numbers = np.arange(segments[-1] + 2, dtype=np.int32)
    lengths = np.diff(np.searchsorted(segments, numbers))
    padding = -lengths % _GROUP
    spread = functools.partial(_spread, filled=_runs(lengths, padding))
    successors, probabilities = map(adopt, in_parallel(spread, (successors, probabilities)))
    segments = adopt(np.repeat(numbers[:-1], lengths + padding))
    return {"segments": segments, "successors": successors, "probabilities": probabilities}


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
