"""Rows as flat NumPy lists: what readers produce, and what any storage can be turned into."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdp.arrays import Array, adopt, empty, in_parallel, on_host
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
        filled, sums = self.lengths > 0, np.zeros(len(self.pairs))
        firsts = (np.cumsum(self.lengths) - self.lengths)[filled]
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
    places: np.ndarray  # [L]: each row's flat place among the batch's pairs

    @property
    def shape(self) -> tuple[int, ...]:
        """The storage's batch axes and pairs."""
        return *self.transitions.batch_shape, *self.transitions.pairs.shape

    def per_pair(self, per_row: Array, absent: Any) -> np.ndarray:
        spread = np.full(self.shape, absent, np.asarray(per_row).dtype)
        spread.reshape(-1)[self.places] = per_row
        return spread


def store(listing: Listing, all_pairs: bool = False, columns: Any = None) -> Stored:
    """Padded rows, or compressed ones if padding would cost more than that saves.

    It holds ``all_pairs``, or the pairs ``s·A + a`` in ``columns``, or else whichever pay.
    """
    *batch, _, _ = listing.shape
    members = math.prod(batch)
    pairs, places = _layout(listing, all_pairs, columns)
    lengths = np.zeros((members, math.prod(pairs.shape)), np.int32)
    lengths.reshape(-1)[places] = listing.lengths
    width = _best_width(lengths.ravel())
    single = width >= lengths.max()
    groups = np.broadcast_to(1, lengths.shape) if single else (lengths + (width - 1)) // width
    count, filled = lengths.shape[1], slice(None)
    if not single:
        ends = np.cumsum(groups, 1)
        count = int(ends[:, -1].max())
    if has_gaps := members * count * width > len(listing.successors):
        firsts = places if single else (ends - groups + count * np.c_[:members]).take(places)
        shifts = firsts * width + listing.lengths - np.cumsum(listing.lengths)
        filled = np.repeat(shifts, listing.lengths) + np.arange(len(listing.successors))
    rectangular = single and not isinstance(pairs, ListedPairs)

    def spread(entries: np.ndarray | None) -> Any:
        if entries is None:
            return None
        table = empty((members * count * width,), entries.dtype)
        if has_gaps:
            table[:] = 0
        table[filled] = entries
        return table.reshape(*batch, *(pairs.shape if rectangular else [count]), width)

    successors, probabilities, rewards = in_parallel(spread, listing[3:])
    tables = adopt(successors), adopt(probabilities)
    if rectangular:
        return Stored(Padded(*tables), rewards, places)
    owners = starts = None
    if not single:
        starts = np.pad(ends, [(0, 0), (1, 0)]).astype(np.int32).reshape(*batch, -1)
        groups[:, -1] += count - ends[:, -1]
        rows = np.tile(np.arange(lengths.shape[1], dtype=np.int32), members)
        owners = np.repeat(rows, groups.ravel()).reshape(*batch, count)
    firsts = np.asarray(getattr(pairs, "starts", np.arange(0, groups.size + 1, pairs.num_actions)))
    chain = np.maximum.reduceat(groups, firsts[: pairs.num_states], 1).sum(1).max()
    sizes = int(groups.max()), int(chain)
    return Stored(Compressed(*tables, adopt(owners), adopt(starts), pairs, *sizes), rewards, places)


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
    idle = np.flatnonzero(np.bincount(own // actions, minlength=states) == 0)
    listed, places = own, np.arange(len(own))
    if batch or len(idle) or columns is not None:
        listed = np.union1d(own, np.append(idle * actions, [] if columns is None else columns))
        listed = listed.astype(np.int64)
        places = members * len(listed) + np.searchsorted(listed, own)
    owners, numbers = np.divmod(listed, actions)
    starts = np.pad(np.cumsum(np.bincount(owners, minlength=states)), (1, 0))
    fields = (adopt(array.astype(np.int32)) for array in (starts, owners, numbers))
    return ListedPairs(states, actions, *fields), places


def _best_width(lengths: np.ndarray) -> int:
    longest = max(1, int(lengths.max()))
    if longest * lengths.size <= _SMALL_TABLE:
        return longest
    counts = np.bincount(lengths)
    found = np.flatnonzero(counts)
    costs = {longest: longest * lengths.size}
    for width in (1, 2, 3, 4, 5, 6, 8, 12, 16):
        groups = -(-found // width) @ counts[found]
        costs.setdefault(width, groups * (width + GROUP_COST) + lengths.size)
    return min(costs, key=costs.__getitem__)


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
