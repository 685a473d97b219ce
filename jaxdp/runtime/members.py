"""Running a function of one MDP over a batch, from any context that users call from."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.custom_batching import custom_vmap

from jaxdp.arrays import Array, adopt, in_parallel, is_traced, precision_of, tracing
from jaxdp.models.base import MDP
from jaxdp.runtime.batch import Batch, store_rows
from jaxdp.runtime.placement import Placement, outside_any_mesh
from jaxdp.runtime.schedules import Schedule
from jaxdp.runtime.traced import in_one_program


def map_members(task: Callable[[MDP], Any], mdp: MDP, differentiable: bool = True) -> Any:
    """``task(member)`` for each member; results gain the batch's axes.

    ``task`` is a `pytree`, whose batch axes broadcast with the model's. Unless it must be
    ``differentiable``, a caller's ``vmap`` is absorbed, which could not batch float64 steps while
    JAX's x64 flag is off.
    """
    with precision_of(mdp.dtype):
        run, batch = functools.partial(over_batch, apply), Batch.of(mdp, task)
        results = run(batch) if differentiable else absorbing_vmap(run, batch)
    return as_returned(results)


def apply(mdp: MDP, task: Callable[[MDP], Any]) -> Any:
    return task(mdp)


def is_concrete(batch: Batch) -> bool:
    return not (tracing() or is_traced(batch.leaves))


def over_batch(function: Callable, batch: Batch) -> Any:
    if not is_concrete(batch):
        return in_one_program(function, batch)
    with outside_any_mesh():
        return _from_host(function, batch)


def _from_host(function: Callable, batch: Batch) -> Any:
    placement = Placement.of(batch)
    if not batch.shape:
        return placement.over_states(placement.schedules[0].run(function, np.zeros(1, int)))

    def run(task: tuple[Schedule, np.ndarray]) -> tuple[np.ndarray, Any]:
        schedule, members = task
        results = schedule.rows(schedule.run(function, members), slice(len(members)))
        return schedule.numbers[members], results

    tasks = [(schedule, chunk) for schedule in placement.schedules for chunk in schedule.chunks()]
    threaded = any(schedule.workers > 1 for schedule in placement.schedules)
    table = None
    for numbers, results in in_parallel(run, tasks) if threaded else map(run, tasks):
        table = store_rows(table, batch.size, numbers, results)
    return placement.over_states(placement.gathered(table))


def absorbing_vmap(run: Callable[[Batch], Any], batch: Batch) -> Any:
    """``run(batch)``, where a caller's ``vmap`` becomes one more batch axis and gets its schedule.

    It has no reverse-mode derivative.
    """
    if is_concrete(batch):
        return run(batch)
    mapped = custom_vmap(lambda leaves: run(batch.with_leaves(leaves)))

    @mapped.def_vmap
    def _(size: int, has_axis: list[list[bool]], leaves: list[Array]) -> tuple[Any, Any]:
        def axis_first(leaf: Array, has: bool, own: tuple[int, ...]) -> Array:
            padding = (1,) * (len(batch.shape) - len(own))
            return leaf.reshape(size, *padding, *leaf.shape[1:]) if has else leaf

        wider = batch.with_leaves(list(map(axis_first, leaves, has_axis[0], batch.own_shapes)))
        with precision_of(wider.mdp.dtype):
            results = jax.tree.map(adopt, absorbing_vmap(run, wider))
        return results, jax.tree.map(lambda _: True, results)

    return mapped(batch.leaves)


def as_returned(results: Any) -> Any:
    """JAX arrays, unless JAX would truncate float64 at the caller's next step: then NumPy."""
    leaves, structure = jax.tree.flatten(results)
    if is_traced(leaves):
        return results
    wide = [x for x in leaves if x.dtype == np.float64]
    truncated = wide and not jax.enable_x64.value
    to_numpy = truncated and getattr(wide[0], "is_fully_addressable", True)
    return jax.tree.unflatten(structure, map(np.asarray if to_numpy else adopt, leaves))
