"""Padding small models to a few common sizes, so that a sweep over sizes seldom compiles.

The new states are terminal and out of reach, and the new actions are forbidden.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdp.arrays import on_device
from jaxdp.axes import member_axes
from jaxdp.loop import Problem
from jaxdp.models.stacking import padded
from jaxdp.models.table import TableMDP
from jaxdp.runtime import tuning
from jaxdp.runtime.batch import Batch
from jaxdp.solution import Solution
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.stencil import Stencil


def in_bucket(solve: Callable[[Batch], Solution], batch: Batch) -> Solution:
    """``solve(batch)``, by way of a slightly larger model if that costs little."""
    mdp, problem = batch.operands
    if (sizes := _bucket(batch)) is None:
        return solve(batch)
    solution = solve(Batch.of(padded(mdp, sizes), _grown(problem, *sizes[:2])))
    lengths = {"S": mdp.num_states, "A": mdp.num_actions}

    def cropped(field: Any, names: str) -> Any:
        own = np.asarray(field)[..., *(slice(lengths[name]) for name in names)]
        return jax.device_put(own, field.sharding) if getattr(field, "committed", False) else own

    named = solution.trailing_axes().items()
    fields = {name: cropped(getattr(solution, name), names) for name, names in named}
    return solution.replace(**fields)


def _bucket(batch: Batch) -> tuple[int, ...] | None:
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
    states = tuning.bucket(max(states, 8), max(1, steps // 2))
    width = states if isinstance(storage, Dense) else tuning.bucket(width, steps)
    return states, tuning.bucket(actions, steps), width


def _grown(problem: Problem, states: int, actions: int) -> Problem:
    def grow(leaf: np.ndarray, names: str) -> np.ndarray:
        if "S" not in names:
            return leaf
        sizes = zip(names.rjust(leaf.ndim), leaf.shape, strict=True)
        return np.pad(leaf, [(0, {"S": states, "A": actions}.get(x, n) - n) for x, n in sizes])

    leaves, structure = jax.tree.flatten(problem)
    return jax.tree.unflatten(structure, map(grow, leaves, member_axes(problem)))
