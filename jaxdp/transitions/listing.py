"""Rows as flat NumPy lists: what readers produce, and what any storage can be turned into."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdp.arrays import Array, adopt, empty, in_parallel, on_host, private_copy
from jaxdp.axes import member_axes
from jaxdp.transitions.compressed import GROUP_COST, Compressed
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.interface import Transitions
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.pairs import ListedPairs, Pairs

# A table with no more places than this is not worth compressing.
_SMALL_TABLE = 1 << 16
# Finding a state's best among listed pairs costs about as much as this many entries for each.
_PAIR_COST = 4
# Up to this width, looking up which places a row fills is quicker than computing them.
_NARROW = 64


class Listing(NamedTuple):
    """L rows, of a model or a batch, with E entries in all."""

    shape: tuple[int, ...]  # [..., S, A]
    pairs: np.ndarray  # [L], ascending: each row's flat place in that shape
    lengths: np.ndarray  # [L]
    successors: np.ndarray  # [E], row by row
    probabilities: np.ndarray  # [E]
    rewards: np.ndarray | None = None  # [E]

    @classmethod
    def of_entries(cls, shape: tuple[int, ...], pairs: np.ndarray, *columns: Any) -> "Listing":
        """From the pair, successor, probability and perhaps reward of entries in any order."""
        if (pairs[1:] < pairs[:-1]).any():
            order = np.argsort(pairs, kind="stable")
            pairs, columns = pairs[order], jax.tree.map(lambda x: x[order], columns)
        firsts = np.flatnonzero(np.diff(pairs, prepend=-1))
        return cls(shape, pairs[firsts], np.diff(firsts, append=len(pairs)), *columns)

    def entries(self) -> tuple[Any, ...]:
        """The inverse of `of_entries`."""
        return np.repeat(self.pairs, self.lengths), *self[3:]

    def per_row(self, entries: np.ndarray) -> np.ndarray:
        """``[E] -> [L]``: the sums."""
        filled = slice(None) if self.lengths.all() else self.lengths > 0
        sums, firsts = np.zeros(len(self.pairs)), (np.cumsum(self.lengths) - self.lengths)[filled]
        sums[filled] = np.add.reduceat(entries, firsts, dtype=np.float64) if len(firsts) else 0
        return sums

    def row(self, index: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities and successors of ``(*member, state, action)``, which broadcasts."""
        pair = np.ravel_multi_index(index[-len(self.shape) :], self.shape, mode="wrap")
        own = np.repeat(self.pairs == pair, self.lengths)
        return self.probabilities[own], self.successors[own]


class Stored(NamedTuple):
    """A listing as a storage."""

    transitions: Transitions
    rewards: np.ndarray | None  # in the storage's `entry_shape`
    places: np.ndarray  # [L], ascending: each row's flat place among the batch's pairs

    @property
    def shape(self) -> tuple[int, ...]:
        """The storage's batch axes and pairs."""
        return *self.transitions.batch_shape, *self.transitions.pairs.shape

    def per_pair(self, per_row: np.ndarray, absent: Any) -> np.ndarray:
        """``[L]`` in the storage's `shape`, as a new array that `adopt` need not copy."""
        return _placed(per_row, self.places, self.shape, absent)


def _placed(values: np.ndarray, places: Any, shape: tuple[int, ...], absent: Any) -> np.ndarray:
    """A table with these values at ascending flat places."""
    table = empty(shape, values.dtype)
    if table.size == len(values):
        places = slice(None)
    else:
        table.fill(absent)
    table.reshape(-1)[places] = values
    return table


def store(listing: Listing, all_pairs: bool = False, columns: Any = None) -> Stored:
    """Padded rows, or compressed ones if padding would cost more than that saves.

    It holds ``all_pairs``, or the pairs ``s·A + a`` in ``columns``, or else whichever pay.
    """
    *batch, _, _ = listing.shape
    members = math.prod(batch)
    pairs, places = _layout(listing, all_pairs, columns)
    shape, lengths = (members, math.prod(pairs.shape)), listing.lengths.astype(np.int32, copy=False)
    width, longest = _best_width(lengths, math.prod(shape))
    count, firsts, owners, starts, chain = shape[1], places, None, None, pairs.num_states
    if longest > 1:
        groups = _placed((lengths + (width - 1)) // width, places, shape, 0)
        ends = np.cumsum(groups, 1, np.int32)
        count = int(ends[:, -1].max())
        starts = adopt(np.pad(ends, [(0, 0), (1, 0)]).reshape(*batch, -1))
        firsts = (ends - groups + count * np.c_[:members]).take(places)
        groups[:, -1] += count - ends[:, -1]
        rows = np.tile(np.arange(shape[1], dtype=np.int32), members)
        owners = adopt(np.repeat(rows, groups.ravel()).reshape(*batch, count))
        longest, chain = int(groups.max()), _most_in_a_policy(groups, pairs)

    filled: Any = slice(None)
    has_gaps = members * count * width > len(listing.successors)
    if has_gaps and longest == 1 and width <= _NARROW:
        by_length = np.tri(width + 1, width, -1, bool)
        filled = np.flatnonzero(by_length.take(_placed(lengths, places, shape, 0), 0))
    elif has_gaps:
        shifts = firsts * width + lengths - np.cumsum(lengths)
        filled = np.repeat(shifts, lengths) + np.arange(len(listing.successors))
    rectangular = longest == 1 and not isinstance(pairs, ListedPairs)
    entry_shape = *batch, *(pairs.shape if rectangular else [count]), width

    def spread(entries: np.ndarray | None) -> Any:
        return None if entries is None else _placed(entries, filled, entry_shape, 0)

    successors, probabilities, rewards = in_parallel(spread, listing[3:])
    tables = adopt(successors), adopt(probabilities)
    storage = (
        Padded(*tables)
        if rectangular
        else Compressed(*tables, owners, starts, pairs, longest, chain)
    )
    return Stored(storage, rewards, places)


def _most_in_a_policy(groups: np.ndarray, pairs: Pairs) -> int:
    """The most groups that one row of each state can have in all, given ``groups[members, L]``."""
    if isinstance(pairs, ListedPairs):
        return int(np.maximum.reduceat(groups, np.asarray(pairs.starts)[:-1], 1).sum(1).max())
    by_action = groups.reshape(-1, *pairs.shape).transpose(2, 0, 1)  # NumPy is slow on a short axis
    return int(np.ascontiguousarray(by_action).max(0).sum(1).max())


def _layout(listing: Listing, all_pairs: bool, columns: Any) -> tuple[Pairs, np.ndarray]:
    """The pairs that some member lists, or all; and where the listing's rows lie among them."""
    *batch, states, actions = listing.shape
    size, count = states * actions, math.prod(batch)
    each = 1 + len(listing.successors) / max(1, len(listing.pairs))
    small = count * size * each <= _SMALL_TABLE
    full = small or len(listing.pairs) * (each + _PAIR_COST) >= count * size * each
    if all_pairs or (full if columns is None else len(columns) == size):
        return Pairs(states, actions), listing.pairs
    members, own = np.divmod(listing.pairs, size) if batch else (0, listing.pairs)
    owners = own // actions
    has_pairs = np.zeros(states, bool)
    has_pairs[owners] = True
    listed, places = own, np.arange(len(own))
    if batch or not has_pairs.all() or columns is not None:
        idle = np.flatnonzero(~has_pairs) * actions
        listed = np.union1d(own, np.append(idle, [] if columns is None else columns))
        listed = listed.astype(np.int64)
        owners, places = listed // actions, members * len(listed) + np.searchsorted(listed, own)
    starts = np.flatnonzero(np.r_[True, owners[1:] != owners[:-1], True])
    fields = (private_copy(x, np.int32) for x in (starts, owners, listed - owners * actions))
    return ListedPairs(states, actions, *map(adopt, fields)), places


def _best_width(lengths: np.ndarray, rows: int) -> tuple[int, int]:
    """The width of a group, and the most groups in a row. Beyond ``lengths``, rows are empty."""
    longest = int(lengths.max(initial=1))
    if longest * rows <= _SMALL_TABLE:
        return longest, 1
    counts = np.bincount(lengths)
    found = np.flatnonzero(counts)
    costs = {longest: longest * rows}
    for width in (1, 2, 3, 4, 5, 6, 8, 12, 16):
        groups = -(-found // width) @ counts[found]
        costs.setdefault(width, groups * (width + GROUP_COST) + rows)
    width = min(costs, key=costs.__getitem__)
    return width, -(-longest // width)


def entries_of(
    transitions: Transitions, rewards: Array | None = None, batch: tuple[int, ...] = ()
) -> Listing:
    """The entries of a concrete storage whose probability is positive."""
    pairs, batch = transitions.pairs, np.broadcast_shapes(batch, transitions.batch_shape)
    size = pairs.num_states * pairs.num_actions
    if isinstance(transitions, Compressed):
        tables = transitions.successors, transitions.probabilities
        groups = transitions.entry_shape[0]
        rows = np.arange(groups) if transitions.owners is None else np.asarray(transitions.owners)
        if isinstance(pairs, ListedPairs):
            rows = pairs.flat_places()[rows]
    else:
        tables, rows = all_outcomes(transitions), np.arange(size).reshape(pairs.shape)
    if rewards is not None:
        batch = np.broadcast_shapes(batch, rewards.shape[: -len(transitions.entry_shape)])
    members = np.arange(math.prod(batch)).reshape(*batch, *[1] * (len(transitions.entry_shape) - 1))
    columns = (members * size + rows)[..., None], *tables, *([] if rewards is None else [rewards])
    columns = np.broadcast_arrays(*map(np.asarray, columns))
    possible = columns[2] > 0
    shape = *batch, pairs.num_states, pairs.num_actions
    return Listing.of_entries(shape, *(column[possible] for column in columns))


def all_outcomes(transitions: Transitions) -> tuple[Array, Array]:
    """`Transitions.outcomes` with the batch's axes."""
    if isinstance(transitions, Dense) and isinstance(
        rows := on_host(transitions.probabilities), np.ndarray
    ):
        return np.broadcast_to(np.arange(rows.shape[-1], dtype=np.int32), rows.shape), rows
    if isinstance(transitions, Padded) or not (shape := transitions.batch_shape):
        with jax.enable_x64(True):
            return transitions.outcomes()
    leaves, structure = jax.tree.flatten(transitions)
    named = zip(leaves, member_axes(transitions), strict=True)
    outcomes = lambda *leaves: jax.tree.unflatten(structure, leaves).outcomes()  # noqa: E731
    for _ in shape:
        outcomes = jax.vmap(outcomes)
    with jax.enable_x64(True):
        return outcomes(
            *(jax.numpy.broadcast_to(x, (*shape, *x.shape[x.ndim - len(n) :])) for x, n in named)
        )
