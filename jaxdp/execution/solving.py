"""Running an algorithm on a batch: the fastest storage, enough precision, and loud failure."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxdp.execution.batch import Batch
from jaxdp.execution.deadline import Deadline
from jaxdp.execution.failure import mask_failures, raise_on_failure
from jaxdp.execution.job import Job
from jaxdp.execution.members import absorbing_vmap, as_returned, is_concrete
from jaxdp.execution.options import Options
from jaxdp.execution.placement import (
    Placement,
    default_device,
    outside_any_mesh,
    read_devices,
    stays_on_cpu,
)
from jaxdp.execution.programs import OneKernel, alone
from jaxdp.execution.schedules import (
    LARGE_ENTRIES,
    LAUNCH_ENTRIES,
    like_accelerator,
    sweeps_per_second,
)
from jaxdp.execution.slices import Attempt, Layout, Pace, Slice, Solve, Start
from jaxdp.execution.traced import in_one_program
from jaxdp.models.arrays import is_traced, precision_of
from jaxdp.models.base import MDP
from jaxdp.solvers.linear import when
from jaxdp.solvers.loop import Algorithm, Arguments
from jaxdp.solvers.solution import Solution, Status

_HOST_OPTIONS = "progress", "time_limit", "checkpoint", "devices"


@dataclasses.dataclass(frozen=True)
class WidenIfStalled:
    solve: Solve

    def __call__(self, mdp: MDP, arguments: Arguments) -> Solution:
        solution = self.solve(mdp, arguments)
        widened = dataclasses.replace(self.solve, widened=True)
        return when(solution.status == Status.STALLED, lambda _: widened(mdp, arguments), solution)


def _solve_batch(algorithm: Algorithm, options: Options, batch: Batch) -> Solution:
    asked = [name for name in _HOST_OPTIONS if options.get(name) is not None]
    if options.get("progress") is False:
        asked.remove("progress")
    if not is_concrete(batch):
        if asked:
            raise ValueError(
                f"{asked[0]} does not work under jit or vmap, where the host cannot step in; "
                "pass the model, or the whole batch, to the solver directly"
            )
        return _solve_traced(algorithm, batch)
    state = None
    small = not batch.shape and batch.mdp.sweep_entries < LARGE_ENTRIES
    if small and not asked and stays_on_cpu(batch) and not like_accelerator("cpu"):
        state, solution = _first_slice(algorithm, batch)
        if np.asarray(solution.status).item() not in (Status.RUNNING, Status.STALLED):
            return solution
    deadline = Deadline(options.get("time_limit"))
    with outside_any_mesh():
        placement = Placement.of(batch, read_devices(options.get("devices")))
        return Job(algorithm, batch, placement).run(options, deadline, state)


def _first_slice(algorithm: Algorithm, batch: Batch) -> tuple[Any, Solution]:
    """Most small models end within it, and sooner than a `Job` could be set up."""
    mdp = batch.mdp
    pace = Pace(sweeps_per_second(mdp.sweep_entries, "cpu"), mdp.num_states)
    sweeps = np.float32(pace.sweeps(1, np.inf))
    if (attempt := Attempt(algorithm)).suits(batch):
        return None, alone(OneKernel(attempt), batch, (), (sweeps,))
    solve = Solve(algorithm)
    layout = Layout.of(Start(solve), batch, jax.enable_x64.value)
    return alone(Slice(solve, layout), batch, (layout.blank(()),), (-sweeps,))


def _solve_traced(algorithm: Algorithm, batch: Batch) -> Solution:
    light = batch.size * batch.mdp.sweep_entries <= LAUNCH_ENTRIES
    solve = Solve(algorithm, launch_bound=light and like_accelerator(jax.default_backend()))
    if batch.mdp.dtype != np.float32 or not algorithm.stops_on_tolerance:
        return in_one_program(solve, batch)
    # Around the schedule too: `vmap` traces a loop again after the function has returned.
    with jax.enable_x64(True):
        return in_one_program(WidenIfStalled(solve), batch)


def _runs_on_cpu(options: Options) -> bool:
    devices = read_devices(options.get("devices")) or [default_device()]
    return not like_accelerator(devices[0].platform)


def execute(
    algorithm: Algorithm, mdp: MDP, arguments: Arguments, ranks: dict[str, int], options: Options
) -> Solution:
    """Solve every member. ``ranks`` gives the trailing axes of each argument."""
    labels, throw = mdp.labels, options.get("throw", True)
    with precision_of(mdp.dtype):
        on_cpu, traced = _runs_on_cpu(options), is_traced(mdp)

        def in_fastest_form(mdp: MDP, arguments: Arguments) -> Batch:
            return Batch.of(mdp.fastest_form() if on_cpu else mdp, [arguments], [ranks])

        def solve(batch: Batch) -> Solution:
            if traced and is_concrete(batch):  # a caller's eager `vmap` has handed back its arrays
                batch = in_fastest_form(*batch.operands)
            return _solve_batch(algorithm, options, batch)

        solution = absorbing_vmap(solve, in_fastest_form(mdp, arguments))
        if throw and is_traced(solution.status):
            solution = mask_failures(solution)
    solution = as_returned(solution)
    if labels is not None:
        solution = solution.replace(labels=labels)
    if throw and not is_traced(solution.status):
        raise_on_failure(solution)
    return solution
