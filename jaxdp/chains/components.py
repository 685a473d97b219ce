"""What follows from which moves a concrete model can make, whatever their probabilities.

Functions that take several passes over the model are generators. They yield between passes, so
that their caller can be stopped, and return their result.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Generator
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.chains.scalar import as_one, at, capacities, loop, padded, put, repeat, run

if TYPE_CHECKING:
    from scipy.sparse import csr_array

T = TypeVar("T")
Work = Generator[None, None, T]


def sparse(data: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int) -> csr_array:
    from scipy.sparse import csr_array

    indices = (x.astype(np.int32, copy=False) for x in (columns, starts))
    return csr_array((data, *indices), shape=(len(starts) - 1, width))


def pointers(counts: np.ndarray) -> np.ndarray:
    """Where each of several runs of these lengths starts, and where the last one ends."""
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=starts[1:])
    return starts


def runs(firsts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges from ``firsts`` up to ``ends`` in one array, and its `pointers`."""
    starts = pointers(ends - firsts)
    return np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], ends - firsts), starts


def owners_of(starts: np.ndarray) -> np.ndarray:
    """The run that each element belongs to."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))


@dataclasses.dataclass(frozen=True)
class Graph:
    """A model as a list of its L allowed state-action pairs. A terminal state has none."""

    starts: np.ndarray  # [S + 1]: the first pair of each state
    moves: csr_array  # [L, S]: positive, with no empty row; a row may name a successor twice
    rewards: np.ndarray  # [L]

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    @functools.cached_property
    def terminal(self) -> np.ndarray:
        return self.starts[1:] == self.starts[:-1]

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """``[L]``: the state of each pair."""
        return owners_of(self.starts)

    @functools.cached_property
    def loops(self) -> np.ndarray:
        """``[L]``: the pairs that never leave their state."""
        return self.within(np.arange(self.size, dtype=np.int32))

    @functools.cached_property
    def pairs_of_entries(self) -> np.ndarray:
        return owners_of(self.moves.indptr)

    def any_entry(self, flags: np.ndarray) -> np.ndarray:
        """``[E] -> [L]``."""
        found = np.zeros(len(self.rewards), bool)
        found[self.pairs_of_entries[flags]] = True
        return found

    def any_pair(self, flags: np.ndarray) -> np.ndarray:
        """``[L] -> [S]``."""
        found = np.zeros(self.size, bool)
        found[self.owners[flags]] = True
        return found

    def within(self, labels: np.ndarray) -> np.ndarray:
        """``[S] -> [L]``: the pairs whose successors all have the label of their own state."""
        own = np.repeat(labels, np.diff(self.moves.indptr[self.starts]))
        return ~self.any_entry(labels.take(self.moves.indices) != own)

    def only(self, pairs: np.ndarray) -> Graph:
        """The same states, with the pairs whose increasing numbers are given."""
        if len(pairs) == len(self.rewards):
            return self
        starts = pointers(np.bincount(self.owners[pairs], minlength=self.size))
        return Graph(starts, self.moves[pairs], self.rewards[pairs])

    def pairs_of(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pairs of these states in turn, and where each state's begin among them."""
        return runs(self.starts.take(states), self.starts.take(states + 1))

    def adjacency(self) -> csr_array:
        """``[S, S]``, sharing this graph's arrays."""
        moves = self.moves
        return sparse(moves.data, moves.indices, moves.indptr[self.starts], self.size)


def strong_components(graph: Graph) -> np.ndarray:
    """``[S]``: each state's strongly connected component. No move leads to a higher number."""
    from scipy.sparse.csgraph import connected_components

    # Models are mostly numbered outwards from their start. A search from the last state back then
    # finds components nearly in the order in which they lie in memory.
    moves, size = graph.moves, graph.size
    starts = moves.nnz - moves.indptr.take(graph.starts[::-1])
    adjacency = sparse(np.ones(moves.nnz), size - 1 - moves.indices[::-1], starts, size)
    adjacency.sum_duplicates()  # older versions of SciPy never return otherwise
    labels = connected_components(adjacency, connection="strong")[1]
    # Tarjan's algorithm finds them in this order, but SciPy does not promise to keep it.
    if (labels.take(adjacency.indices) > np.repeat(labels, np.diff(adjacency.indptr))).any():
        raise RuntimeError("This version of SciPy does not number components successors first.")
    return labels[::-1].copy()


def grouped(labels: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``members`` stably sorted by their labels, and where each label's begin. A counting sort."""
    own, places = labels.take(members), np.arange(len(members) + 1, dtype=np.int32)
    table = sparse(members, own, places, 1 + own.max(initial=0)).tocsc()
    return table.data, table.indptr[np.r_[True, table.indptr[1:] > table.indptr[:-1]]]


def reaching(graph: Graph, targets: np.ndarray) -> np.ndarray:
    """The states from which the mask ``targets`` can be reached, nearest first."""
    from scipy.sparse.csgraph import breadth_first_order

    reverse, sources = graph.adjacency().tocsc(), np.flatnonzero(targets)
    columns = np.concatenate([reverse.indices, sources], dtype=np.int32)
    starts = np.append(reverse.indptr, np.int64(len(columns)))
    rooted = sparse(np.ones(len(columns)), columns, starts, graph.size + 1)
    return breadth_first_order(rooted, graph.size, return_predecessors=False)[1:]


def approach(graph: Graph, order: np.ndarray) -> np.ndarray:
    """``[S]``: pairs that can lead to an earlier state of ``order``, and do so most on average.

    A state that has no such pair gets -1.
    """
    rank = np.full(graph.size, graph.size, np.int32)
    rank[order] = np.arange(len(order))
    own = rank.take(graph.owners)
    closer = graph.any_entry(rank.take(graph.moves.indices) < own.take(graph.pairs_of_entries))
    expected, least = np.where(closer, graph.moves @ rank, np.inf), np.full(graph.size, np.inf)
    np.minimum.at(least, graph.owners, expected)
    best = np.flatnonzero(closer & (expected == least.take(graph.owners)))[::-1]
    pairs = np.full(graph.size, -1)
    pairs[graph.owners[best]] = best
    return pairs


def end_components(graph: Graph, usable: np.ndarray) -> Work[tuple[np.ndarray, np.ndarray]]:
    """The largest sets in which the pairs ``usable[L]`` can go anywhere and stay for ever.

    These are the maximal end components (de Alfaro, 1997). Returns a label for each state, which
    is its own if it lies in no such set, and the mask of the pairs that stay inside one.
    """
    labels, inside = np.arange(graph.size, dtype=np.int32), usable & graph.loops
    # Loops are set aside, as they would hide dead ends and so cost a round for each.
    pairs = np.flatnonzero(usable & ~graph.loops)
    while len(pairs):
        pairs = pairs[_safe(graph.only(pairs), np.zeros(graph.size, bool))]
        yield
        part = graph.only(pairs)
        found = strong_components(part)
        stays = part.within(found)
        if stays.all():
            labels = found
            break
        pairs = pairs[stays]
        yield
    inside[pairs] = True
    return labels, inside


def reaching_surely(graph: Graph, targets: np.ndarray) -> Work[np.ndarray]:
    """The states from which some policy reaches ``targets`` with probability 1, nearest first."""
    part = graph
    while True:
        order = reaching(part, targets)
        found = np.zeros(graph.size, bool)
        found[order] = True
        yield
        if found.take(part.moves.indices).all():
            return order
        part = part.only(np.flatnonzero(found.take(part.owners) & ~part.loops))
        part = part.only(np.flatnonzero(_safe(part, targets)))
        yield


def _safe(graph: Graph, havens: np.ndarray) -> np.ndarray:
    """``[L]``: the pairs after which one can go on for ever, or arrive in ``havens[S]``."""
    dead, count = np.flatnonzero(graph.terminal & ~havens), len(graph.rewards)
    incoming = graph.moves.tocsc()
    states, entries = capacities(graph.size, max(incoming.nnz, 4 * count))
    by_state = incoming.indptr, dead, np.diff(graph.starts) + havens
    owners = run(
        _eliminate,
        *(padded(x, states, np.int32) for x in by_state),
        padded(incoming.indices, entries, np.int32),
        padded(graph.owners, entries // 4, np.int32),
        np.int32(len(dead)),
    )
    return owners[:count] >= 0


def _eliminate(
    starts: jax.Array,
    stack: jax.Array,
    options: jax.Array,
    incoming: jax.Array,
    owners: jax.Array,
    height: jax.Array,
) -> jax.Array:
    """Strike out the pairs that lead to a state on the stack, and stack states left with none."""

    def strike(entry: jax.Array, carry: tuple) -> tuple:
        stack, options, owners, height = carry

        def read() -> tuple:
            pair = at(incoming, entry)
            owner = at(owners, pair)
            fresh, state = owner >= 0, jnp.maximum(owner, 0)
            left = at(options, state) - fresh
            return pair, state, left, height + (fresh & (left == 0))

        pair, state, left, higher = as_one(read)
        struck = put(owners, pair, jnp.int32(-1))
        return put(stack, height, state), put(options, state, left), struck, higher

    def pop(carry: tuple) -> tuple:
        stack, *arrays, height = carry
        first, last = as_one(lambda: [at(starts, at(stack, height - 1) + end) for end in (0, 1)])
        return loop(first, last, strike, (stack, *arrays, height - 1))

    return repeat(lambda carry: carry[3] > 0, pop, (stack, options, owners, height))[2]
