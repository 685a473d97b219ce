"""Running a function of one MDP over a batch, from any context that users call from."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdp import stepping
from jaxdp.arrays import as_returned, in_parallel, on_cpu, precision_of
from jaxdp.models.base import MDP
from jaxdp.runtime import tuning
from jaxdp.runtime.batch import Batch, store_rows
from jaxdp.runtime.placement import Placement, outside_any_mesh
from jaxdp.runtime.schedules import Schedule
from jaxdp.runtime.traced import absorbing_vmap, in_one_program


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
    light = stepping.Light() if on_cpu() else tuning.light(mdp.sweep_entries, mdp.num_actions)
    with stepping.in_rounds(light):
        return task(mdp)


def over_batch(function: Callable, batch: Batch) -> Any:
    if not batch.is_concrete:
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
