"""Calling ``build`` for every member of a grid: a box of members at a time, where that is safe."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxdp.models.base import MDP
from jaxdp.sweeps.grid import Grid
from jaxdp.sweeps.vectorising import Vectoriser, agree, validated

# What is built and solved at once: about a second of work, and at most a few hundred megabytes.
CHUNK_ENTRIES = 1 << 24
CHUNK_MEMBERS = 1 << 13
# Below these sizes, a sweep does not repay compiling, and a box does not repay its checks.
_LEAST_SWEEP = 128
_LEAST_BOX = 16


class Piece(NamedTuple):
    """A model, and the numbers of its members in its batch's shape. Some may repeat."""

    mdp: MDP
    members: np.ndarray


def chunk_members(mdp: MDP) -> int:
    return min(CHUNK_MEMBERS, max(1, CHUNK_ENTRIES // mdp.sweep_entries))


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts of ``count`` that are no larger than ``most``."""
    return -(-count // -(-count // max(1, most)))


class Builder:
    """``built(number, model or exception)`` hears of every plain call of ``build``."""

    def __init__(
        self, build: Callable[..., MDP], grid: Grid, built: Callable[[int, MDP | Exception], None]
    ) -> None:
        self._build, self._grid, self._built = build, grid, built
        self._recent: dict[int, MDP | None] = {}
        self._trusted = True

    def plain(self, number: int) -> MDP | None:
        """One member, or None if it cannot be built."""
        if number not in self._recent:
            if len(self._recent) >= 4:
                del self._recent[next(iter(self._recent))]
            try:
                mdp = _checked(self._build(**self._grid.parameters(number)))
            except Exception as error:
                self._recent[number] = None
                self._built(number, error)
            else:
                self._recent[number] = mdp
                self._built(number, mdp)
        return self._recent[number]

    def pieces(self, finished: np.ndarray) -> Iterator[Piece | None]:
        """Every member not yet ``finished``, with None for each that cannot be built."""
        grid, example = self._grid, None
        for number in map(int, np.flatnonzero(~finished)):
            if (example := self.plain(number)) is not None:
                break
            yield None
        if example is None:
            return
        numbers, vectoriser = np.arange(grid.size).reshape(grid.shape), None
        if grid.size >= _LEAST_SWEEP and chunk_members(example) >= _LEAST_BOX:
            vectoriser = Vectoriser(self._build, grid, number, example)
        if vectoriser is None or math.prod(grid.shape[a] for a in vectoriser.axes) < _LEAST_BOX:
            yield from self._one_by_one(numbers, finished)
            return
        rank = len(vectoriser.axes)
        numbers = np.moveaxis(numbers, vectoriser.axes, range(-rank, 0))
        for others in np.ndindex(numbers.shape[:-rank]):
            yield from self._in_boxes(vectoriser, numbers[others], finished)

    def _one_by_one(self, numbers: np.ndarray, finished: np.ndarray) -> Iterator[Piece | None]:
        for number in map(int, np.unique(numbers)):
            if not finished[number]:
                mdp = self.plain(number)
                yield None if mdp is None else Piece(mdp, np.array(number))

    def _in_boxes(
        self, vectoriser: Vectoriser, numbers: np.ndarray, finished: np.ndarray
    ) -> Iterator[Piece | None]:
        """The members that differ only along the vectorised axes."""
        example = None
        for number in map(int, numbers[~finished[numbers]]):
            if (example := self.plain(number)) is not None:
                break
            yield None
        if example is None:
            return
        for box in _boxes(numbers, chunk_members(example)):
            if finished[box].all():
                continue
            piece = None
            if self._trusted and box.size >= _LEAST_BOX:
                piece = self._vectorised(vectoriser, box, example)
            if piece is not None:
                yield piece
                box = np.setdiff1d(box, piece.members)
            yield from self._one_by_one(box, finished)

    def _vectorised(self, vectoriser: Vectoriser, box: np.ndarray, example: MDP) -> Piece | None:
        """The sound members of a box, if plain calls confirm them.

        A traced ``build`` skips its own checks, draws its random numbers once and may round
        differently. Plain calls at the ends of each axis and in the middle expose that.
        """
        try:
            piece = Piece(*validated(*vectoriser.build(box, example.dtype), box))
        except Exception:  # plain calls find the members at fault, and the right words
            return None
        for place in vectoriser.probes(piece.members):
            plain = self.plain(int(piece.members[place]))
            if plain is None:
                return None
            if not agree(piece.mdp[place], plain):
                self._trusted = False
                return None
        return piece


def _checked(mdp: object) -> MDP:
    if not isinstance(mdp, MDP):
        raise TypeError(f"build must return a jaxdp model, not {type(mdp).__name__}")
    if mdp.batch_shape:
        raise ValueError(
            f"build must return one model, not a batch of shape {mdp.batch_shape}; "
            "give sweep an axis for what varies"
        )
    return mdp


def _boxes(numbers: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Boxes of one shape that cover ``numbers``, as long as possible along the first axes."""
    spans = []
    for size in numbers.shape:
        length = even_share(size, most)
        most //= length
        spans.append([np.arange(a, a + length).clip(max=size - 1) for a in range(0, size, length)])
    return (numbers[np.ix_(*span)] for span in itertools.product(*spans))
