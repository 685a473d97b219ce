"""Building the members of a grid, and gathering those of one shape into chunks to solve."""

import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from jaxdp.models import MDP, stack
from jaxdp.sweeps.collecting import Collection
from jaxdp.sweeps.grid import Grid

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


def _most_members(mdp: MDP) -> int:
    return min(CHUNK_MEMBERS, max(1, CHUNK_ENTRIES // mdp.sweep_entries))


def pieces(build: Callable[..., MDP], grid: Grid, collection: Collection) -> Iterator[Piece | None]:
    """None stands for a call that failed, so that the caller can watch the time."""

    def built(members: np.ndarray) -> Piece | None:
        try:
            mdp = _checked(build(**grid.arguments(members)), bool(grid.batched))
        except Exception as error:
            if members.size == 1:
                collection.add_error(members.item(), error)
            return None
        if mdp.batch_shape != members.shape:
            raise ValueError(
                f"build got {', '.join(grid.batched)} as arrays that broadcast to {members.shape}, "
                f"but returned the batch shape {mdp.batch_shape}; make each of them a batch axis "
                "of the model, or leave it out of batched"
            )
        return Piece(mdp, members)

    def one_by_one(members: np.ndarray) -> Iterator[Piece | None]:
        left = members[~collection.finished[members]].reshape(-1, *[1] * len(grid.batched))
        return map(built, map(np.asarray, left))

    if not grid.batched:
        yield from one_by_one(np.arange(grid.size))
        return
    for members in grid.slabs():
        # One member tells how many fit in a chunk.
        for example in one_by_one(members):
            if example:
                break
            yield None
        else:
            continue
        for box in _boxes(members, _most_members(example.mdp)):
            if collection.finished[box].all():
                continue
            if piece := built(box):
                yield piece.only(~collection.finished[box])
            else:  # to find the members at fault
                yield from one_by_one(box)


def _checked(mdp: object, batched: bool) -> MDP:
    if not isinstance(mdp, MDP):
        raise TypeError(f"build must return a jaxdp model, not {type(mdp).__name__}")
    if mdp.batch_shape and not batched:
        raise ValueError(
            f"build must return one model, not a batch of shape {mdp.batch_shape}; "
            "give sweep an axis for what varies"
        )
    return mdp


def _boxes(members: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Even blocks of at most ``most`` members, as long as possible along the first axes."""
    spans = []
    for size in members.shape:
        spans.append(np.array_split(np.arange(size), math.ceil(size / most)))
        most //= len(spans[-1][0])
    return (members[np.ix_(*span)] for span in itertools.product(*spans))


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
        if slow or (count + 1) * size > _most_members(piece.mdp):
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
    return sizes, form, mdp.minimize, mdp.discount_per, mdp.labels


def joined(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    return Piece(stack(p.mdp for p in pieces), np.array([p.members for p in pieces]))
