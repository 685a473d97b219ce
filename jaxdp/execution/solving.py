"""Running an algorithm on a batch: the fastest storage, enough precision, and loud failure."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxdp.execution.batch import Batch
from jaxdp.execution.failure import mask_failures, raise_on_failure
from jaxdp.execution.members import absorbing_vmap, as_returned, is_concrete, over_batch
from jaxdp.execution.options import Options
from jaxdp.execution.schedules import from_host
from jaxdp.models.arrays import is_traced, precision_of
from jaxdp.models.base import MDP
from jaxdp.solvers.linear import when
from jaxdp.solvers.loop import Algorithm, Arguments, run_to_end
from jaxdp.solvers.solution import Solution, Status


@dataclasses.dataclass(frozen=True)
class SolveMember:
    algorithm: Algorithm

    def __call__(self, mdp: MDP, arguments: Arguments) -> Solution:
        return run_to_end(self.algorithm, mdp.process(), arguments, mdp.dtype)


@dataclasses.dataclass(frozen=True)
class SolveWidened:
    """Solve a float32 member in float64, whose rounding is small enough to prove the bound."""

    algorithm: Algorithm

    def __call__(self, mdp: MDP, arguments: Arguments) -> Solution:
        def widen(x: Any) -> Any:
            return x.astype(np.float64) if x.dtype == np.float32 else x

        with jax.enable_x64(True):
            process, arguments = mdp.widened().process(), jax.tree.map(widen, arguments)
            return run_to_end(self.algorithm, process, arguments, mdp.dtype)


@dataclasses.dataclass(frozen=True)
class WidenIfStalled:
    algorithm: Algorithm

    def __call__(self, mdp: MDP, arguments: Arguments) -> Solution:
        solution = SolveMember(self.algorithm)(mdp, arguments)
        widened = SolveWidened(self.algorithm)
        return when(solution.status == Status.STALLED, lambda _: widened(mdp, arguments), solution)


def _solve_batch(algorithm: Algorithm, batch: Batch) -> Solution:
    may_widen = batch.mdp.dtype == np.float32 and algorithm.stops_on_tolerance
    if not is_concrete(batch):
        return over_batch((WidenIfStalled if may_widen else SolveMember)(algorithm), batch)

    solution = over_batch(SolveMember(algorithm), batch)
    if not may_widen or not (stalled := np.flatnonzero(solution.status == Status.STALLED)).size:
        return solution
    # Apart from the first program, so that most float32 solves never compile this one.
    with jax.enable_x64(True):
        if not batch.shape:
            return over_batch(SolveWidened(algorithm), batch)
        again = from_host(SolveWidened(algorithm), batch, stalled)

    def merge(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        old[np.unravel_index(stalled, batch.shape)] = new
        return old

    return jax.tree.map(merge, solution, again)


def execute(
    algorithm: Algorithm, mdp: MDP, arguments: Arguments, ranks: dict[str, int], options: Options
) -> Solution:
    """Solve every member. ``ranks`` gives the trailing axes of each argument."""
    labels, throw = mdp.labels, options.get("throw", True)
    with precision_of(mdp.dtype):
        if not is_traced(mdp) and jax.default_backend() == "cpu":
            mdp = mdp.fastest_form()
        batch = Batch.of(mdp, [arguments], [ranks])
        solution = absorbing_vmap(functools.partial(_solve_batch, algorithm), batch)
        if throw and is_traced(solution.status):
            solution = mask_failures(solution)
    solution = as_returned(solution)
    if labels is not None:
        solution = solution.replace(labels=labels)
    if throw and not is_traced(solution.status):
        raise_on_failure(solution)
    return solution
