"""One stored model as a `Graph` at γ = 1, with one more state in which episodes end."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdp.chains.components import Graph, owners_of, pointers, sparse
from jaxdp.models.table import TableMDP
from jaxdp.models.validation import INVALID, LEAKING
from jaxdp.solvers.ordered.sweeps import TINY
from jaxdp.transitions.compressed import Compressed
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.pairs import ListedPairs
from jaxdp.transitions.process import is_stochastic

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Reading(NamedTuple):
    graph: Graph
    cancellation: float
    pairs: np.ndarray  # [L]: the model's number for each of the graph's pairs
    idle: np.ndarray  # the model's allowed pairs at terminal states


def read(mdp: TableMDP, policy: np.ndarray | None, paid: bool) -> Reading | None:
    """For a model with padded or compressed rows and no batch axes, and perhaps one policy of it.

    Rewards only forbid actions unless they are ``paid``. The result is None if the model has a
    fault, which is possible only if it was never checked.
    """
    storage, size, layout = mdp._transitions, mdp.num_states, mdp._transitions.pairs
    assert isinstance(storage, Padded | Compressed)
    count, width = math.prod(layout.shape), storage.entry_shape[-1]
    groups = storage.starts if isinstance(storage, Compressed) else None
    groups = np.arange(count + 1, dtype=np.int32) if groups is None else groups
    chances = np.asarray(storage.probabilities, np.float64).reshape(-1)
    table = sparse(chances, np.reshape(storage.successors, -1), groups * width, size + 1)
    starts = (
        layout.starts if isinstance(layout, ListedPairs) else np.arange(size + 1) * mdp.num_actions
    )
    owners = layout.states if isinstance(layout, ListedPairs) else owners_of(starts)
    kinds = np.zeros(count, np.int8) if mdp._kinds is None else np.reshape(mdp._kinds, -1)
    terminal = np.zeros(size, bool) if mdp._terminal is None else mdp._terminal

    rewards, cancelled = _rewards(mdp, table, owners, kinds == LEAKING)
    allowed = (rewards != -np.inf) & (True if mdp._feasible is None else mdp._feasible.reshape(-1))
    ended = terminal.take(owners)
    used = allowed & ~ended
    if policy is not None and is_stochastic(policy):
        weights = np.asarray(layout.from_table(policy), np.float64).reshape(-1)
        used &= weights > 0
    elif policy is not None:
        used &= (layout.spread(policy) == actions_of(mdp)).reshape(-1)
    pairs = np.flatnonzero(used)
    starts = pointers(used).take(np.append(starts, np.int64(count)))
    rewards, kinds = rewards.take(pairs), kinds.take(pairs)
    stuck = (starts[1:-1] == starts[:-2]) != terminal
    if stuck.any() or (kinds == INVALID).any() or not np.isfinite(rewards).all():
        return None

    moves = table[pairs]
    moves.eliminate_zeros()
    moves = _with_endings(moves, kinds == LEAKING, mdp)
    graph = Graph(starts, moves, rewards if paid else np.zeros(len(pairs)))
    cancellation = np.max(cancelled, initial=0, where=used) if paid and np.ndim(cancelled) else 0.0
    if policy is not None and is_stochastic(policy):
        graph, more = _mixed(graph, weights.take(pairs))
        cancellation += more
    if not 0 < graph.moves.data.min(initial=1) <= graph.moves.data.max(initial=1) < np.inf:
        return None
    return Reading(graph, float(cancellation), pairs, np.flatnonzero(allowed & ended))


def actions_of(mdp: TableMDP) -> np.ndarray:
    """The action of each pair; it broadcasts."""
    layout = mdp._transitions.pairs
    return layout.actions if isinstance(layout, ListedPairs) else np.arange(mdp.num_actions)


def _row_sums(table: csr_array, entries: np.ndarray) -> np.ndarray:
    zeros = np.zeros(len(entries), np.int32)
    return sparse(entries, zeros, table.indptr, 1) @ np.ones(1)


def _rewards(
    mdp: TableMDP, table: csr_array, owners: np.ndarray, leaks: np.ndarray
) -> tuple[np.ndarray, np.ndarray | float]:
    """Each pair's expected reward, to be maximised, and how much cancelled in it."""
    rewards = np.asarray(mdp._rewards, np.float64).reshape(-1)
    rewards = 0 - rewards if mdp.minimize else rewards
    if mdp.reward_per != "transition":
        return rewards.take(owners) if mdp.reward_per == "state" else rewards, 0.0
    terms = np.where(table.data > 0, table.data * rewards[: table.nnz], 0)
    mass = np.where(leaks, 1, _row_sums(table, table.data))
    gains, losses = (_row_sums(table, np.maximum(x, 0)) for x in (terms, -terms))
    underflows = ((abs(terms) < TINY) & (table.data > 0) & (rewards[: table.nnz] != 0)).any()
    return (gains - losses) / mass, 2 * np.minimum(gains, losses) + TINY * underflows


def _with_endings(moves: csr_array, leaks: np.ndarray, mdp: TableMDP) -> csr_array:
    """What a row lacks, and the discount's share, as a move to the last state."""
    discount, complement = float(mdp._discount), float(mdp._complement)
    if not (complement or leaks.any()):
        return moves
    # Multiples of 2⁻⁵² add up exactly, so a small remainder keeps its digits.
    coarse = (moves.data + 1) - 1
    remainder = (1 - _row_sums(moves, coarse)) - _row_sums(moves, moves.data - coarse)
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
