"""Padding small models to a few common sizes, so that a sweep over sizes seldom compiles.

The new states are copies that nothing leads to, so they change no extreme and need no mask. The new
actions are copies too, and are forbidden.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdp.arrays import Array, PyTree, empty, on_device, on_host
from jaxdp.axes import member_axes
from jaxdp.models.table import TableMDP
from jaxdp.runtime import tuning
from jaxdp.runtime.batch import Batch
from jaxdp.solution import Solution
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.stencil import Stencil


def in_bucket(solve: Callable[[Batch], Solution], batch: Batch) -> Solution:
    """``solve(batch)``, by way of a slightly larger model if that costs little."""
    if (sizes := _sizes(batch)) is None:
        return solve(batch)
    solution = solve(_padded(batch, *sizes))
    lengths = {"S": batch.mdp.num_states, "A": batch.mdp.num_actions}

    def cropped(field: Any, names: str) -> Any:
        if field.shape[-len(names) :] == tuple(lengths[name] for name in names):
            return field
        own = np.asarray(field)[..., *(slice(lengths[name]) for name in names)]
        return jax.device_put(own, field.sharding) if getattr(field, "committed", False) else own

    named = solution.trailing_axes().items()
    fields = {name: cropped(getattr(solution, name), names) for name, names in named}
    return solution.replace(**fields)


def bucket(size: int, steps: int) -> int:
    """``size``, rounded up to one of ``steps`` sizes between each power of two and the next."""
    unit = max(1, (1 << (size - 1).bit_length()) // (2 * steps))
    return -(-size // unit) * unit


def _sizes(batch: Batch) -> tuple[int, ...] | None:
    """(S, A, K). The more work a batch is, the less is added to it."""
    (mdp, problem), storage = batch.operands, batch.mdp.transition_storage
    if not isinstance(mdp, TableMDP) or not isinstance(storage, Dense | Padded):
        return None
    entries = batch.size * math.prod(storage.table_shape)
    # Each grid has offsets of its own, which a small one does as well without.
    most = tuning.PADDED_ENTRIES // (16 if isinstance(storage, Stencil) else 1)
    if entries > most or not problem.algorithm.may_pad:
        return None
    if any(map(on_device, batch.leaves)):
        return None
    steps = 1 if entries <= most // 64 else 2 if entries <= most // 8 else 4
    states, actions, width = storage.table_shape
    states = bucket(max(states, 8), max(1, steps // 2))
    width = states if isinstance(storage, Dense) else bucket(width, steps)
    return states, bucket(actions, steps), width


def _padded(batch: Batch, states: int, actions: int, width: int) -> Batch:
    mdp, problem = batch.operands
    if isinstance(storage := mdp.transition_storage, Stencil):
        mdp = mdp._with(_transitions=Padded(*storage.outcomes()))
    feasible = mdp._feasible
    if feasible is None:  # even if no action is added, so that all have one structure
        feasible = np.ones((mdp.num_states, mdp.num_actions), bool)
    sizes = {"S": states, "T": states, "A": actions, "K": width}

    def grown(tree: PyTree, names: list[str], copied: str) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        pairs = zip(leaves, names, strict=True)
        return jax.tree.unflatten(structure, (_grown(x, own, sizes, copied) for x, own in pairs))

    mdp = mdp._with(_feasible=None)
    mdp = grown(mdp, mdp.member_axes(), "SA")
    mdp = mdp._with(_feasible=_grown(feasible, "SA", sizes, "S"))
    return Batch.of(mdp, grown(problem, member_axes(problem), "S"))


def _grown(leaf: Array, names: str, sizes: dict[str, int], copied: str) -> Array:
    """Along the axes that are ``copied``, new entries repeat the first. Along others they are 0."""
    named = list(zip(names.rjust(leaf.ndim), leaf.shape, strict=True))
    shape = tuple(sizes.get(name, size) for name, size in named)
    if shape == leaf.shape:
        return leaf
    grown = empty(shape, leaf.dtype)
    corner = tuple(map(slice, leaf.shape))
    grown[corner] = on_host(leaf)
    for axis, (name, size) in reversed(list(enumerate(named))):
        if size < shape[axis]:
            before = corner[:axis]
            grown[*before, size:] = grown[*before, :1] if name in copied else 0
    return grown
