"""How quickly a model's moves spread, judged from a small part of its graph."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxdp.chains.components import runs
from jaxdp.models.base import MDP
from jaxdp.models.table import REWARD_RANKS, TableMDP
from jaxdp.transitions.compressed import Compressed
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.pairs import ListedPairs
from jaxdp.transitions.stencil import Stencil

_MOVES, _WIDTH = 16, 16  # a thin model gains no more states than this with each of so many moves


def spreads_widely(mdp: MDP) -> bool:
    """Whether a few moves lead nearly everywhere, as in a random model."""
    size, found = mdp.num_states, 0
    for frontier in itertools.islice(_frontiers(mdp, size // 2), 2 * size.bit_length()):
        if (found := found + len(frontier)) > 0.75 * size:
            return True
    return False


def is_deep(mdp: MDP) -> bool:
    """Whether the loop, which reads all entries for each move, would take long to search it."""
    return _lies_beyond(mdp, 200_000_000 // mdp.sweep_entries)


def is_open_grid(mdp: TableMDP) -> bool:
    """Whether it is a large grid in which every step costs, which shifted vectors sweep quickly."""
    # A smaller one is solved before the loop is compiled.
    if mdp.num_states <= 20_000 or not isinstance(mdp._transitions, Padded) or looks_thin(mdp):
        return False
    costly = mdp.signed(np.asarray(mdp._rewards)) < 0
    for _ in range(REWARD_RANKS[mdp.reward_per] - 1):
        costly = costly.all(-1)
    return (
        (costly | (False if mdp._terminal is None else np.asarray(mdp._terminal))).all()
        and isinstance(mdp.fastest_form().transition_storage, Stencil)
        # On a grid, the loop's search reads only the states for each move.
        and not _lies_beyond(mdp, 4_000_000_000 // mdp.num_states)
    )


def _lies_beyond(mdp: MDP, moves: int) -> bool:
    """Whether some state is so many moves from a sampled one."""
    farthest = itertools.islice(_frontiers(mdp, mdp.num_states // 2), moves, None)
    return moves < mdp.num_states and next(farthest, None) is not None


def looks_thin(mdp: MDP) -> bool:
    """Whether two sampled states have few others nearby, and none in common, as on a line."""
    near: list[np.ndarray] = []
    for source in mdp.num_states // 3, 2 * mdp.num_states // 3:
        frontiers = itertools.islice(_frontiers(mdp, source), _MOVES)
        near += itertools.takewhile(lambda frontier: len(frontier) <= _WIDTH, frontiers)
        if not near or len(near) % _MOVES:
            return False
    states = np.concatenate(near)
    return len(near) == 2 * _MOVES and len(np.unique(states)) == len(states)


def _frontiers(mdp: MDP, source: int) -> Iterator[np.ndarray]:
    """The states that are 0, 1, ... moves from ``source``, in the first member's short rows."""
    storage = mdp.transition_storage
    if not isinstance(storage, Padded | Compressed):
        return
    successors, chances = (
        _first(x, len(storage.entry_shape)) for x in (storage.successors, storage.probabilities)
    )
    frontier, marks = np.array([source]), np.zeros(mdp.num_states, np.int32)
    marks[source] = 1
    while len(frontier):
        yield frontier
        ends, pairs = np.stack([frontier, frontier + 1]), storage.pairs
        if isinstance(pairs, ListedPairs):
            ends = np.asarray(pairs.starts).take(ends)
        else:
            ends = ends * mdp.num_actions
        if isinstance(storage, Compressed) and storage.starts is not None:
            ends = _first(storage.starts, 1).take(ends)
        entries = runs(*ends * storage.entry_shape[-1])[0]
        found = successors.take(entries)[chances.take(entries) > 0]
        found = found[marks.take(found) == 0]
        marks[found] = numbers = np.arange(1, len(found) + 1)  # one of a state's repeats wins
        frontier = found[marks.take(found) == numbers]


def _first(array: np.ndarray, own_axes: int) -> np.ndarray:
    return np.asarray(array)[(0,) * (array.ndim - own_axes)].reshape(-1)
