"""Gathering pieces into batches, so that each shape of model compiles once."""

import dataclasses
import math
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
    """A model, and the numbers of its members in its batch's shape. Some may repeat."""

    mdp: MDP
    members: np.ndarray


def chunk_members(mdp: MDP) -> int:
    return min(CHUNK_MEMBERS, max(1, CHUNK_ENTRIES // mdp.sweep_entries))


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts of ``count`` that are no larger than ``most``."""
    return math.ceil(count / math.ceil(count / max(1, most)))


@dataclasses.dataclass
class _Queue:
    """Pieces of one shape. The first chunk settles ``length``, and later ones are padded to it."""

    length: int
    settled: bool = False
    seconds: float = 0.0
    entries: int = 0
    pieces: list[Piece] = dataclasses.field(default_factory=list)


class Chunker:
    """Keeps a queue for each shape of model, in a sweep with so many ``members`` left."""

    def __init__(self, members: int) -> None:
        self._members, self._entries = members, 0
        self._queues: dict[Hashable, _Queue] = {}
        self._last = time.monotonic()

    def add(self, piece: Piece) -> Iterator[list[Piece]]:
        """The chunks that are ready now."""
        key, size = _shape(piece.mdp), piece.members.size
        if (queue := self._queues.get(key)) is None:
            length = even_share(math.ceil(self._members / size), chunk_members(piece.mdp) // size)
            queue = self._queues[key] = _Queue(length)
        else:  # a shape's first piece pays for compiling
            queue.seconds += time.monotonic() - self._last
        queue.pieces.append(piece)
        queue.entries += (entries := size * piece.mdp.sweep_entries)
        self._entries += entries
        count = len(queue.pieces)
        # Only at a power of two, so that the next sweep is likely to find its program compiled.
        slow = not queue.settled and queue.seconds > _BUILD_SECONDS and count.bit_count() == 1
        if slow or count == queue.length:
            yield self._take(queue)
        while self._entries > _WAITING_ENTRIES:
            yield self._take(max(self._queues.values(), key=lambda queue: queue.entries))
        self._last = time.monotonic()

    def rest(self) -> Iterator[list[Piece]]:
        return (self._take(queue) for queue in self._queues.values() if queue.pieces)

    def _take(self, queue: _Queue) -> list[Piece]:
        pieces = queue.pieces
        if not queue.settled:
            queue.length, queue.settled = len(pieces), True
        self._entries -= queue.entries
        queue.pieces, queue.entries = [], 0
        return [pieces[number % len(pieces)] for number in range(queue.length)]


def _shape(mdp: MDP) -> Hashable:
    """Models with one key can be stacked without changing their form, precision or labels."""
    sizes = mdp.batch_shape, mdp.num_states, mdp.num_actions, mdp.sweep_entries.bit_length()
    form = type(mdp), mdp.dtype, getattr(mdp, "reward_per", None), mdp.maybe_undiscounted
    return sizes, form, mdp.labels


def joined(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    return Piece(stack(p.mdp for p in pieces), np.array([p.members for p in pieces]))
