"""Calling ``build`` for every member of a grid: a box of members at a time, where that is safe."""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator

import numpy as np

from jaxdp.models.base import MDP
from jaxdp.sweeps.checking import agree, validated
from jaxdp.sweeps.chunks import Piece, chunk_members, even_share
from jaxdp.sweeps.grid import Grid
from jaxdp.sweeps.vectorising import Vectoriser

# Below these sizes, a sweep does not repay compiling, and a box does not repay its checks.
_LEAST_SWEEP = 128
_LEAST_BOX = 16

# Hears of every plain call of `build`: the member's number, and its model or exception.
Listener = Callable[[int, MDP | Exception], None]


class Builder:
    """Builds the members that are not ``finished``, a mask that others update meanwhile."""

    def __init__(
        self, build: Callable[..., MDP], grid: Grid, finished: np.ndarray, built: Listener
    ) -> None:
        self._build, self._grid, self._finished = build, grid, finished
        # One member often serves as an example, then as a probe or a piece.
        self._plain = functools.lru_cache(maxsize=4)(functools.partial(_plain, build, grid, built))
        self._trusts_tracing = True

    def pieces(self) -> Iterator[Piece | None]:
        """None stands for a member that cannot be built, so that the caller can watch the time."""
        grid = self._grid
        numbers = np.arange(grid.size).reshape(grid.shape)
        if not (first := (yield from self._first_model(numbers))):
            return
        if grid.size >= _LEAST_SWEEP and chunk_members(first.mdp) >= _LEAST_BOX:
            vectoriser = Vectoriser(self._build, grid, int(first.members), first.mdp)
            if math.prod(grid.shape[axis] for axis in vectoriser.axes) >= _LEAST_BOX:
                rank = len(vectoriser.axes)
                numbers = np.moveaxis(numbers, vectoriser.axes, range(-rank, 0))
                for others in np.ndindex(numbers.shape[:-rank]):
                    yield from self._in_boxes(vectoriser, numbers[others])
                return
        yield from self._one_by_one(numbers)

    def _one_by_one(self, numbers: np.ndarray) -> Iterator[Piece | None]:
        for number in map(int, numbers.flat):
            if not self._finished[number]:
                mdp = self._plain(number)
                yield None if mdp is None else Piece(mdp, np.array(number))

    def _first_model(self, numbers: np.ndarray) -> Generator[None, None, Piece | None]:
        for piece in self._one_by_one(numbers):
            if piece:
                return piece
            yield None
        return None

    def _in_boxes(self, vectoriser: Vectoriser, numbers: np.ndarray) -> Iterator[Piece | None]:
        """The members that differ only along the vectorised axes."""
        if not (first := (yield from self._first_model(numbers))):
            return
        for box in _boxes(numbers, chunk_members(first.mdp)):
            if self._finished[box].all():
                continue
            worthwhile = self._trusts_tracing and box.size >= _LEAST_BOX
            if worthwhile and (piece := self._vectorised(vectoriser, box, first.mdp)):
                yield piece
                box = box[~np.isin(box, piece.members)]
            yield from self._one_by_one(np.unique(box))

    def _vectorised(self, vectoriser: Vectoriser, box: np.ndarray, example: MDP) -> Piece | None:
        """The sound members of a box, if plain calls confirm them.

        A traced ``build`` skips its own checks, draws its random numbers once and may round
        differently. Plain calls at the ends of each axis and in the middle expose that.
        """
        try:
            piece = validated(*vectoriser.build(box, example.dtype), box)
        except Exception:  # plain calls find the members at fault, and the right words
            return None
        for place in vectoriser.probes(piece.members):
            if (plain := self._plain(int(piece.members[place]))) is None:
                return None
            if not agree(piece.mdp[place], plain):
                self._trusts_tracing = False
                return None
        return piece


def _plain(build: Callable[..., MDP], grid: Grid, built: Listener, number: int) -> MDP | None:
    """One member, or None if it cannot be built."""
    try:
        mdp = _one_model(build(**grid.parameters(number)))
    except Exception as error:
        built(number, error)
        return None
    built(number, mdp)
    return mdp


def _one_model(mdp: object) -> MDP:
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
