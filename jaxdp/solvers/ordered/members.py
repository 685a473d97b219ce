"""Solving the members of a batch along their graphs, one after another."""

from collections.abc import Callable

import jax
import numpy as np

from jaxdp.loop import Problem
from jaxdp.models.table import TableMDP
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.watch import Watch
from jaxdp.solution import Solution, Status
from jaxdp.solvers.ordered.reading import read
from jaxdp.solvers.ordered.solving import Tolerance, solve
from jaxdp.solvers.undiscounted.reaching import Reaching
from jaxdp.solvers.wrappers import Following

_FIELDS = "values", "policy", "error_bound", "iterations", "converged", "status"


class _Solved(list[Solution]):
    """The members so far, as a `Watch` sees them."""

    def progress(self) -> tuple[int, None]:
        return len(self), None

    def saved(self) -> dict[str, np.ndarray]:
        return {name: np.stack([getattr(x, name) for x in self]) for name in _FIELDS if self}


def solve_members(batch: Batch, numbers: np.ndarray, watch: Watch) -> Solution | None:
    """A row for each of these members of a sparse model; None if the loop must take over.

    It must if the checkpoint is its own, or if a member has a fault, which it then reports.
    """
    batch, checkpoint = jax.tree.map(np.asarray, batch), watch.checkpoint
    saved = checkpoint.resume("along the graph") if checkpoint else {}
    if checkpoint and checkpoint.saved and not saved:
        return None
    resumed = [*saved.get("status", []), Status.TIME_LIMIT].index(Status.TIME_LIMIT)
    solved = _Solved(Solution(**{x: saved[x][i] for x in _FIELDS}) for i in range(resumed))

    with watch.over(solved, "members", len(numbers)) as attend:

        def out_of_time() -> bool:
            attend()
            # A checkpoint keeps only whole members, so a resumed run must finish one to get on.
            return watch.deadline.passed and not (saved and len(solved) == resumed)

        for number in numbers[resumed:].tolist():
            if (found := _solve_member(*batch.take(number).operands, out_of_time)) is None:
                return None
            solved.append(found)
            attend()
    return Solution(**solved.saved())


@np.errstate(all="ignore")
def _solve_member(
    mdp: TableMDP, problem: Problem, out_of_time: Callable[[], bool]
) -> Solution | None:
    algorithm, settings, dtype = problem.algorithm, problem.settings, mdp.dtype
    policy = algorithm.policy if isinstance(algorithm, Following) else None
    if (reading := read(mdp, policy, paid=not isinstance(algorithm, Reaching))) is None:
        return None
    ends, must_end = np.zeros(mdp.num_states + 1), False
    if isinstance(algorithm, Reaching):
        ends[:-1] = algorithm.prize(np.float64)
    elif (goal := getattr(algorithm, "goal", None)) is not None:
        ends[reading.graph.terminal & ~np.append(goal, False)], must_end = -np.inf, True
    tol, rtol = (
        None if x is None or np.isnan(x) else float(x) for x in (settings.tol, settings.rtol)
    )
    tolerance = Tolerance(tol, rtol, dtype.type)
    answer = solve(reading.graph, ends, tolerance, must_end, reading.cancellation, out_of_time)

    values, bound = answer.values[:-1].astype(dtype, copy=False), answer.errors.max()
    return Solution(
        algorithm.reported(values) if isinstance(algorithm, Reaching) else values,
        reading.actions(answer.policy) if policy is None else policy,
        np.nextafter(bound.astype(dtype), dtype.type(np.inf)) if bound else bound.astype(dtype),
        np.int32(answer.attempts),
        np.bool_(answer.status == Status.CONVERGED),
        np.int32(answer.status),
    )
