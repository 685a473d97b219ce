"""A function of one member, applied to each member of a batch in turn."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxdp.arrays import PyTree


def member_at(tree: PyTree, ranks: tuple[int, ...], index: tuple[Any, ...]) -> Any:
    """``ranks`` holds, for each leaf, how many trailing axes belong to one member."""
    leaves, structure = jax.tree.flatten(tree)
    owns = (leaf.shape[: leaf.ndim - rank] for leaf, rank in zip(leaves, ranks, strict=True))
    return jax.tree.unflatten(
        structure,
        [
            leaf[
                tuple(i % size for i, size in zip(index[len(index) - len(own) :], own, strict=True))
            ]
            for leaf, own in zip(leaves, owns, strict=True)
        ],
    )


def each_member[T](function: Callable[[Any], T], tree: PyTree, ranks: tuple[int, ...]) -> T:
    leaves = zip(jax.tree.leaves(tree), ranks, strict=True)
    shape = np.broadcast_shapes(*(leaf.shape[: leaf.ndim - rank] for leaf, rank in leaves))
    if not shape:
        return function(tree)
    members = tuple(np.indices(shape, np.int32).reshape(len(shape), -1))
    results = lax.map(lambda index: function(member_at(tree, ranks, index)), members)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), results)
