"""Calling ``build`` for every member of a grid that is not finished."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdp.models import MDP
from jaxdp.sweeps.chunks import Piece, chunk_members
from jaxdp.sweeps.collecting import Collection
from jaxdp.sweeps.grid import Grid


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
        for member in members[~collection.finished[members]].reshape(-1, *[1] * len(grid.batched)):
            yield built(np.asarray(member))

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
        for box in _boxes(members, chunk_members(example.mdp)):
            if collection.finished[box].all():
                continue
            if piece := built(box):
                yield piece.only(~collection.finished[box])
            else:  # to find the members at fault
                yield from one_by_one(box)


def _checked(mdp: Any, batched: bool) -> MDP:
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
