"""One stored model as a `Graph` at γ = 1, with one more state in which episodes end."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdp.arrays import in_parallel
from jaxdp.chains.components import Graph, pointers, runs, sparse
from jaxdp.models.table import TableMDP
from jaxdp.models.validation import INVALID, LEAKING
from jaxdp.solvers.ordered.sweeps import TINY
from jaxdp.transitions.compressed import Compressed
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.pairs import ListedPairs, Pairs
from jaxdp.transitions.process import is_stochastic

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Reading(NamedTuple):
    graph: Graph
    cancellation: float  # the most that cancelled in forming an expected reward
    layout: Pairs  # the model's pairs, to which the next two fields refer
    pairs: np.ndarray  # [L]: the graph's pairs
    idle: np.ndarray  # the allowed pairs of terminal states

    def actions(self, policy: np.ndarray) -> np.ndarray:
        """``[S]``: the model's actions, from one of the graph's pairs for each state."""
        starts, idle = _starts(self.layout), self.idle[::-1]
        chosen = starts[:-1].copy()
        if len(self.pairs):
            chosen = np.where(
                self.graph.terminal[:-1], chosen, self.pairs.take(policy[:-1], mode="clip")
            )
        chosen[np.searchsorted(starts, idle, "right") - 1] = idle
        if isinstance(self.layout, ListedPairs):
            return self.layout.actions.take(chosen)
        return (chosen - starts[:-1]).astype(np.int32)


def read(mdp: TableMDP, policy: np.ndarray | None, paid: bool) -> Reading | None:
    """For a model with padded or compressed rows and no batch axes, and perhaps one policy of it.

    Rewards only forbid actions unless they are ``paid``. The result is None if the model has a
    fault, which is possible only if it was never checked.
    """
    size, layout, table = mdp.num_states, mdp._transitions.pairs, _table(mdp)
    kinds = np.zeros(table.shape[0], np.int8) if mdp._kinds is None else mdp._kinds.reshape(-1)
    terminal = np.zeros(size, bool) if mdp._terminal is None else mdp._terminal
    rewards, cancelled = _rewards(mdp, table, kinds == LEAKING)

    used = rewards != (np.inf if mdp.minimize else -np.inf)
    if mdp._feasible is not None:
        used &= mdp._feasible.reshape(-1)
    starts, ends = _starts(layout), np.flatnonzero(terminal)
    idle = runs(starts.take(ends), starts.take(ends + 1))[0]
    idle = idle[used.take(idle)]
    used[idle] = False
    if policy is not None and is_stochastic(policy):
        weights = np.asarray(layout.from_table(policy), np.float64).reshape(-1)
        used &= weights > 0
    elif policy is not None:
        actions = layout.actions if isinstance(layout, ListedPairs) else np.arange(mdp.num_actions)
        used &= (layout.spread(policy) == actions).reshape(-1)
    pairs = np.flatnonzero(used)

    def besides_moves() -> tuple:
        faulty = (used & ((kinds == INVALID) | ~np.isfinite(rewards))).any()
        earned = mdp.signed(rewards.take(pairs)) if paid else np.zeros(len(pairs))
        return faulty, pointers(used).take(np.r_[starts, starts[-1]]), earned, kinds.take(pairs)

    tasks: list[Callable] = [functools.partial(_rows_in_use, table, used, pairs), besides_moves]
    moves, (faulty, firsts, earned, own_kinds) = in_parallel(lambda task: task(), tasks)
    if faulty or ((firsts[1:-1] == firsts[:-2]) != terminal).any():
        return None
    graph = Graph(firsts, _with_endings(moves, own_kinds == LEAKING, mdp), earned)
    cancellation = np.max(cancelled, initial=0, where=used) if paid and np.ndim(cancelled) else 0.0
    if policy is not None and is_stochastic(policy):
        graph, more = _mixed(graph, weights.take(pairs))
        cancellation += more
    if not 0 < graph.moves.data.min(initial=1) <= graph.moves.data.max(initial=1) < np.inf:
        return None
    return Reading(graph, float(cancellation), layout, pairs, idle)


def _starts(layout: Pairs) -> np.ndarray:
    """``[S + 1]``: each state's first pair."""
    if isinstance(layout, ListedPairs):
        return np.asarray(layout.starts)
    return np.arange(0, math.prod(layout.shape) + 1, layout.num_actions)


def _table(mdp: TableMDP) -> csr_array:
    """A view of the stored rows, with their padding."""
    storage = mdp._transitions
    assert isinstance(storage, Padded | Compressed)
    count, width = math.prod(storage.pairs.shape), storage.entry_shape[-1]
    if isinstance(storage, Compressed) and storage.starts is not None:
        starts = storage.starts * width
    else:
        starts = np.arange(0, (count + 1) * width, width, dtype=np.int32)
    chances = np.asarray(storage.probabilities, np.float64).reshape(-1)
    return sparse(chances, np.reshape(storage.successors, -1), starts, mdp.num_states + 1)


def _rows_in_use(table: csr_array, used: np.ndarray, pairs: np.ndarray) -> csr_array:
    """``table[pairs]`` without zeros. Emptying the other rows is quicker than taking these."""
    moves = table.copy()
    moves.eliminate_zeros()
    if len(unused := np.flatnonzero(~used & (moves.indptr[1:] > moves.indptr[:-1]))):
        moves.data[runs(moves.indptr.take(unused), moves.indptr.take(unused + 1))[0]] = 0
        moves.eliminate_zeros()
    return sparse(moves.data, moves.indices, moves.indptr.take(np.r_[pairs, -1]), table.shape[1])


def _row_sums(table: csr_array, entries: np.ndarray) -> np.ndarray:
    zeros = np.zeros(len(entries), np.int32)
    return sparse(entries, zeros, table.indptr, 1) @ np.ones(1)


def _rewards(
    mdp: TableMDP, table: csr_array, leaks: np.ndarray
) -> tuple[np.ndarray, np.ndarray | float]:
    """Each pair's expected reward or cost, and how much cancelled in it."""
    rewards = np.asarray(mdp._rewards, np.float64).reshape(-1)
    if mdp.reward_per == "state":
        return np.repeat(rewards, np.diff(_starts(mdp._transitions.pairs))), 0.0
    if mdp.reward_per == "action":
        return rewards, 0.0
    terms = np.where(table.data > 0, table.data * rewards[: table.nnz], 0)
    mass = np.where(leaks, 1, _row_sums(table, table.data))
    gains, losses = (_row_sums(table, np.maximum(x, 0)) for x in (terms, -terms))
    underflows = ((abs(terms) < TINY) & (table.data > 0) & (rewards[: table.nnz] != 0)).any()
    if mdp._ending_rewards is not None:
        paid = np.where(leaks, np.asarray(mdp._ending_rewards, np.float64).reshape(-1), 0)
        paid *= _remainders(table)
        gains, losses = gains + np.maximum(paid, 0), losses + np.maximum(-paid, 0)
    return (gains - losses) / mass, 2 * np.minimum(gains, losses) + TINY * underflows


def _remainders(moves: csr_array) -> np.ndarray:
    """What each row lacks."""
    # Multiples of 2⁻⁵² add up exactly, so a small remainder keeps its digits.
    coarse = (moves.data + 1) - 1
    return (1 - _row_sums(moves, coarse)) - _row_sums(moves, moves.data - coarse)


def _with_endings(moves: csr_array, leaks: np.ndarray, mdp: TableMDP) -> csr_array:
    """What a row lacks, and the discount's share, as a move to the last state."""
    discount, complement = float(mdp._discount), float(mdp._complement)
    if not (complement or leaks.any()):
        return moves
    remainder = _remainders(moves)
    remainder = np.where(leaks, np.maximum(remainder, 0), 0)
    odds = complement / (1 - complement) if discount > 0.5 else (1 - discount) / max(discount, TINY)
    weights = remainder + odds * (_row_sums(moves, moves.data) + remainder)
    places = moves.indptr[1:][weights > 0]
    return sparse(
        np.insert(moves.data, places, weights[weights > 0]),
        np.insert(moves.indices, places, mdp.num_states),
        moves.indptr + pointers(weights > 0),
        moves.shape[1],
    )


def _mixed(graph: Graph, weights: np.ndarray) -> tuple[Graph, float]:
    """The chain that takes each pair with its weight, and the most that cancelled in a reward."""
    moves, live = graph.moves, ~graph.terminal
    weights = weights / np.bincount(graph.owners, weights).take(graph.owners)
    data = moves.data * (weights / _row_sums(moves, moves.data)).take(graph.pairs_of_entries)
    rows = np.append(moves.indptr[graph.starts[:-1][live]], np.int64(moves.nnz))
    gains, losses = (
        np.bincount(graph.owners, weights * np.maximum(x, 0), graph.size)[live]
        for x in (graph.rewards, -graph.rewards)
    )
    chain = Graph(pointers(live), sparse(data, moves.indices, rows, graph.size), gains - losses)
    return chain, 2 * np.minimum(gains, losses).max(initial=0)
