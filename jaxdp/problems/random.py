"""Random models."""

import numpy as np

from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.problems.parameters import Parameter, check_sizes


def garnet(
    num_states: int,
    num_actions: int,
    branching: int,
    *,
    discount: Parameter = 0.99,
    batch_shape: int | tuple[int, ...] = (),
    seed: int = 0,
    sparse: bool = False,
) -> DenseMDP | SparseMDP:
    """A Garnet model: every action leads to `branching` distinct states, drawn uniformly.

    The probabilities are a uniform draw from the simplex and the rewards `[..., S, A]` are uniform
    on [0, 1). `batch_shape` gives a batch of independent draws.

    Args:
        num_states: S.
        num_actions: A.
        branching: the number of successors of each action, at most S.
        discount: ``[...]``, from 0 to 1.
        batch_shape: the batch axes ``...`` of the draws.
        seed: the same seed gives the same model.
        sparse: whether to return a `SparseMDP` instead of a `DenseMDP`.

    Returns:
        A float64 model, or a batch of them.

    Examples:
        >>> garnet(16, 4, 3, batch_shape=100)
        DenseMDP(states=16, actions=4, batch=(100,), float64)
    """
    check_sizes(1, num_states=num_states, num_actions=num_actions, branching=branching)
    if branching > num_states:
        raise ValueError(f"branching ({branching}) cannot exceed num_states ({num_states})")
    rng = np.random.default_rng(seed)
    shape = (*np.broadcast_shapes(batch_shape), num_states, num_actions, branching)

    successors = _distinct(rng, int(np.prod(shape[:-1])), branching, num_states).reshape(shape)
    probabilities = rng.standard_exponential(shape)
    probabilities /= probabilities.sum(-1, keepdims=True)
    mdp = SparseMDP(successors, probabilities, rng.random(shape[:-1]), discount)
    return mdp if sparse else mdp.to_dense()


def _distinct(rng: np.random.Generator, rows: int, count: int, limit: int) -> np.ndarray:
    """`[rows, count]` integers below `limit`, without repeats in a row."""
    if 4 * count > limit:
        everything = np.broadcast_to(np.arange(limit, dtype=np.int32), (rows, limit))
        return np.sort(rng.permuted(everything, axis=1)[:, :count])
    # Redrawing the few repeats costs memory in `count`, where shuffling costs it in `limit`.
    drawn = np.sort(rng.integers(limit, size=(rows, count), dtype=np.int32))
    while (repeated := drawn[:, 1:] == drawn[:, :-1]).any():
        drawn[:, 1:][repeated] = rng.integers(limit, size=repeated.sum())
        drawn.sort()
    return drawn
