"""What follows from which moves a concrete model can make, whatever their probabilities.

Functions that take several passes over the model are generators. They yield between passes, so
that their caller can be stopped, and return their result.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Generator
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.chains.scalar import as_one, at, capacities, loop, padded, put, repeat, run

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Work[T] = Generator[None, None, T]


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

    @functools.cached_property
    def padded(self) -> list[np.ndarray]:
        """``starts``, then the row starts and the successors of ``moves``, for scalar loops."""
        states, entries = capacities(self.size, self.moves.nnz)
        rows = padded(entries, np.int32, self.moves.indptr, self.moves.indices)
        return padded(states, np.int32, self.starts) + rows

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


class Components(NamedTuple):
    """Strongly connected components, each after all those that it leads to."""

    #: Their states. Within a component, most moves lead to an earlier state too.
    order: np.ndarray
    opens: np.ndarray  # whether each of those states is the first of its component

    def labels(self, size: int) -> np.ndarray:
        """``[S]``: each component's number, in order, after one number for each other state."""
        labels, others = np.full(size, -1, np.int32), size - len(self.order)
        labels[self.order] = np.cumsum(self.opens) + (others - 1)
        labels[labels < 0] = np.arange(others)
        return labels


def strong_components(graph: Graph, targets: np.ndarray | None = None) -> Components:
    """Of the states that are not terminal; with the mask ``targets``, of those that can reach it.

    SciPy's search would not give the order within a component, which sweeps depend on.
    """
    targets = np.ones(graph.size, bool) if targets is None else targets
    masks = padded(len(graph.padded[0]), np.bool_, graph.terminal, targets)
    order, opens, count = run(_search, *graph.padded, *masks, np.int32(graph.size))
    return Components(order[:count], opens[:count])


def grouped(labels: np.ndarray, members: np.ndarray) -> np.ndarray:
    """``members`` stably sorted by their labels. A counting sort."""
    own, places = labels.take(members), np.arange(len(members) + 1, dtype=np.int32)
    return sparse(members, own, places, 1 + own.max(initial=0)).tocsc().data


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
    no other has if it lies in no such set, and the mask of the pairs that stay inside one.
    """
    labels, inside = np.arange(graph.size, dtype=np.int32), usable & graph.loops
    # Loops are set aside, as they would hide dead ends and so cost a round for each.
    pairs = np.flatnonzero(usable & ~graph.loops)
    while len(pairs):
        pairs = pairs[_safe(graph.only(pairs), np.zeros(graph.size, bool))]
        yield
        part = graph.only(pairs)
        found = strong_components(part).labels(graph.size)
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
    owners = run(
        _eliminate,
        *padded(states, np.int32, incoming.indptr, dead, np.diff(graph.starts) + havens),
        *padded(entries, np.int32, incoming.indices),
        *padded(entries // 4, np.int32, graph.owners),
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


# Marks of states whose component is complete, and which can or cannot reach a target.
_FRUITFUL, _BARREN = np.int32(2**31 - 1), np.int32(2**31 - 3)


class _Search(NamedTuple):
    #: 0 until a state is found. Then twice its number among the open states, or an odd mark once
    #: it is known to reach an earlier one of them.
    marks: jax.Array
    path: jax.Array  # the entries that led here
    waiting: jax.Array  # open states that the path has left
    order: jax.Array
    opens: jax.Array
    placed: jax.Array  # in `order`
    depth: jax.Array
    opened: jax.Array  # how many states are open: found, but with no component yet
    latest: jax.Array  # what `opened` was when a target was last seen
    entry: jax.Array  # where the last state of the path goes on; -1 if it is new


def _search(
    starts: jax.Array,
    row_starts: jax.Array,
    successors: jax.Array,
    terminal: jax.Array,
    targets: jax.Array,
    size: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Tarjan's depth-first search, with one mark a state (Pearce, 2016)."""

    def step(root: jax.Array, now: _Search) -> _Search:
        def scan() -> tuple:
            """Up to the next successor that is not found yet."""
            state = jnp.where(now.depth > 0, at(successors, at(now.path, now.depth - 1)), root)
            first, end = (at(row_starts, at(starts, state + side)) for side in (0, 1))
            new = now.entry < 0
            opened = now.opened + new

            def look(carry: tuple) -> tuple:
                entry, low, seen, _ = carry
                successor = at(successors, entry)
                mark = jnp.where(successor == state, low, at(now.marks, successor))
                low = jnp.where(mark > 0, jnp.minimum(low, mark | 1), low)
                return entry + (mark > 0), low, seen | (mark == _FRUITFUL), mark > 0

            low = jnp.where(new, 2 * opened, at(now.marks, state))
            start = jnp.maximum(now.entry, first), low, at(targets, state), np.True_
            entry, low, seen, done = repeat(lambda c: c[3] & (c[0] < end), look, start)
            onward = jnp.where(done, at(now.path, now.depth - 1), -1)
            return state, entry, low, opened, jnp.where(seen, opened, now.latest), done, onward

        state, entry, low, opened, latest, done, onward = as_one(scan)
        marks, path = put(now.marks, state, low), put(now.path, now.depth, entry)
        top = opened - now.depth
        waiting = put(now.waiting, top - 1, state)
        members = jnp.where(done & (low & 1 == 0), opened - (low >> 1) + 1, 0)
        fruitful = latest > opened - members

        def close(k: jax.Array, carry: tuple) -> tuple:
            member, place = at(waiting, top - members + k), now.placed + k
            values = jnp.where(fruitful, _FRUITFUL, _BARREN), member, k == 0
            return tuple(map(put, carry, (member, place, place), values))

        marks, order, opens = loop(np.int32(0), members, close, (marks, now.order, now.opens))
        placed, opened = now.placed + jnp.where(fruitful, members, 0), opened - members
        depth, latest = jnp.where(done, now.depth - 1, now.depth + 1), jnp.minimum(latest, opened)
        return _Search(marks, path, waiting, order, opens, placed, depth, opened, latest, onward)

    # Models are mostly numbered outwards from their start. From the last state back, components
    # then come nearly in the order in which they lie in memory.
    def begin(number: jax.Array, now: _Search) -> _Search:
        root = size - 1 - number
        depth = as_one(lambda: jnp.where(at(now.marks, root) > 0, -1, 0).astype(np.int32))
        now = now._replace(depth=depth, entry=np.int32(-1))
        return repeat(lambda now: now.depth >= 0, functools.partial(step, root), now)

    marks = jnp.where(terminal, jnp.where(targets, _FRUITFUL, _BARREN), 0)
    arrays = marks, *[jnp.zeros_like(marks)] * 3, jnp.zeros_like(terminal)
    end = loop(np.int32(0), size, begin, _Search(*arrays, *[np.int32(0)] * 5))
    return end.order, end.opens, end.placed
