"""Gathering models of one shape into chunks that are solved as a batch."""

import collections
import dataclasses
import time
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from jaxdp.models import MDP, stack

# What is built and solved at once: about a second of work, and at most a few hundred megabytes.
CHUNK_ENTRIES = 1 << 24
CHUNK_MEMBERS = 1 << 13
# A slow `build` gets smaller chunks, so that little is lost by a kill or a time limit.
_BUILD_SECONDS = 0.5
_WAITING_ENTRIES = 4 * CHUNK_ENTRIES


class Piece(NamedTuple):
    """A model, and the numbers of its members in its batch's shape."""

    mdp: MDP
    members: np.ndarray

    def only(self, chosen: np.ndarray) -> "Piece":
        return self if chosen.all() else Piece(self.mdp[chosen], self.members[chosen])


def chunk_members(mdp: MDP) -> int:
    return min(CHUNK_MEMBERS, max(1, CHUNK_ENTRIES // mdp.sweep_entries))


@dataclasses.dataclass
class _Queue:
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    entries: int = 0
    seconds: float = 0.0


class Chunker:
    """Keeps a queue for each shape of model."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, _Queue] = collections.defaultdict(_Queue)
        self._entries, self._last = 0, time.monotonic()

    def add(self, piece: Piece) -> Iterator[list[Piece]]:
        """The chunks that are ready now."""
        key, size = _shape(piece.mdp), piece.members.size
        queue = self._queues[key]
        if queue.pieces:  # the first may have paid for compiling
            queue.seconds += time.monotonic() - self._last
        queue.pieces.append(piece)
        queue.entries += (entries := size * piece.mdp.sweep_entries)
        self._entries += entries
        count = len(queue.pieces)
        # Only at a power of two, so that the next chunk is likely to find its program compiled.
        slow = queue.seconds > _BUILD_SECONDS and count.bit_count() == 1
        if slow or (count + 1) * size > chunk_members(piece.mdp):
            yield self._take(key)
        while self._entries > _WAITING_ENTRIES:
            yield self._take(max(self._queues, key=lambda key: self._queues[key].entries))
        self._last = time.monotonic()

    def rest(self) -> Iterator[list[Piece]]:
        return map(self._take, list(self._queues))

    def _take(self, key: Hashable) -> list[Piece]:
        queue = self._queues.pop(key)
        self._entries -= queue.entries
        return queue.pieces


def _shape(mdp: MDP) -> Hashable:
    """Models with one key can be stacked without changing their form, precision or labels."""
    sizes = mdp.batch_shape, mdp.num_states, mdp.num_actions, mdp.sweep_entries.bit_length()
    form = type(mdp), mdp.dtype, getattr(mdp, "reward_per", None), mdp.maybe_undiscounted
    return sizes, form, getattr(mdp, "minimize", False), mdp.labels


def joined(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    return Piece(stack(p.mdp for p in pieces), np.array([p.members for p in pieces]))
