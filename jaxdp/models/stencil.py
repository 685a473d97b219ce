"""Finding the few fixed offsets by which the states of a grid or a queue move."""

import numpy as np

from jaxdp.models.arrays import Array, chunks, in_parallel

# Below this many states, or above this many offsets, shifting no longer beats gathering.
_FEWEST_STATES = 32
_MOST_OFFSETS = 9


def find_offsets(successors: Array, probabilities: Array) -> tuple[int, ...] | None:
    """The values of successor - state over all possible transitions, if they are few."""
    successors, probabilities = np.asarray(successors), np.asarray(probabilities)
    size, num_actions, width = successors.shape[-3:]
    if size < _FEWEST_STATES:
        return None
    if probabilities.shape != successors.shape:
        any_member = probabilities.reshape(-1, size, num_actions, width).max(0)
        probabilities = np.broadcast_to(any_member, successors.shape)
    targets, chances = (x.reshape(-1, num_actions * width) for x in (successors, probabilities))
    found: list[int] = []

    def others(part: slice) -> set[int]:
        states = np.arange(part.start, part.stop, part.step) % size
        moves, left = targets[part] - states.astype(np.int32)[:, None], chances[part] > 0
        for offset in found:
            left &= moves != offset
        return set(np.unique(moves[left])[: _MOST_OFFSETS + 1].tolist())

    sample = [slice(0, len(targets), 1 + len(targets) // 61)]
    for parts in sample, chunks(*targets.shape):
        found = sorted(set(found).union(*in_parallel(others, parts)))
        if len(found) > min(2 * width + 1, _MOST_OFFSETS):
            return None
    return tuple(found) or None
