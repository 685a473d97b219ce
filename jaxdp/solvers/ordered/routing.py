"""Which concrete problems are solved along their graph, and solving their members in turn."""

import math
from collections.abc import Callable

import jax
import numpy as np

from jaxdp.arrays import _host
from jaxdp.loop import Algorithm, Problem
from jaxdp.models.base import MDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.table import TableMDP
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.options import Options
from jaxdp.runtime.progress import Deadline, ProgressBar
from jaxdp.solution import Solution, Status
from jaxdp.solvers.ordered.reading import actions_of, read
from jaxdp.solvers.ordered.solving import Tolerance, solve
from jaxdp.solvers.undiscounted import Fastest, Modified, Sweeping, Undiscounted
from jaxdp.solvers.undiscounted.reaching import Reaching
from jaxdp.solvers.wrappers import Following
from jaxdp.transitions.compressed import Compressed
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.padded import Padded

# Below this many states, the loop's search of the graph takes a moment even along a corridor.
_FEW_STATES = 5000
# Each member costs some milliseconds here, and compiling the loop for all costs some seconds.
_FEW_MEMBERS = 256
# Vectorised sweeps are far quicker over many rows that are longer than this.
_LONG_ROW, _FEW_ENTRIES = 64, 1 << 20
# A function model's table would take about five gigabytes beyond this.
_MOST_ENTRIES = 50_000_000


def solve_along_graph(batch: Batch, options: Options) -> Solution | None:
    """None if the loop should solve this batch."""
    mdp, problem = batch.operands
    if not (_can_list(mdp, options) and _pays(batch, options)):
        return None
    deadline, table = Deadline(options.get("time_limit")), mdp.to_sparse()
    if not isinstance(table.transition_storage, Padded | Compressed):
        return None
    batch = jax.tree.map(np.asarray, Batch.of(table, problem))
    solutions: list[Solution] = []
    with ProgressBar(options.get("progress"), "members", batch.size) as bar:

        def out_of_time() -> bool:
            bar.show(len(solutions))
            return deadline.passed

        for number in range(batch.size):
            if (found := _solve_member(*batch.take(number).operands, out_of_time)) is None:
                return None
            solutions.append(found)
        bar.show(batch.size)
    return jax.tree.map(lambda *x: np.reshape(x, (*batch.shape, *x[0].shape)), *solutions)


def _unwrapped(algorithm: Algorithm) -> Algorithm:
    return algorithm.inner if isinstance(algorithm, Following | Reaching) else algorithm


def _can_list(mdp: MDP, options: Options) -> bool:
    if _host() is None or any(options.get(x) is not None for x in ("checkpoint", "devices")):
        return False
    if not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(mdp)):
        return False
    if any(getattr(mdp, name, None) is not None for name in ("then", "discount_per")):
        return False
    if isinstance(mdp, FunctionMDP):
        return math.prod(mdp.batch_shape) * mdp.sweep_entries <= _MOST_ENTRIES
    return isinstance(mdp.transition_storage, Dense | Padded | Compressed)


def _pays(batch: Batch, options: Options) -> bool:
    mdp, problem = batch.operands
    method = _unwrapped(problem.algorithm)
    if problem.settings.rtol is not None:
        return method.name == "solve"
    if type(method) not in (Fastest, Modified, Sweeping, Undiscounted):
        return False
    pairs = mdp.num_states * mdp.num_actions
    entries = min(mdp.sweep_entries, pairs * int(np.max(np.asarray(getattr(mdp, "_terms", pairs)))))
    if entries > max(_LONG_ROW * pairs, _FEW_ENTRIES):
        return False
    # Whoever names a method or counts its iterations gets that method, while that is quick.
    unnamed = type(method) is Fastest and options.get("max_iterations") is None
    return mdp.num_states > _FEW_STATES or (unnamed and batch.size <= _FEW_MEMBERS)


@np.errstate(all="ignore")
def _solve_member(
    mdp: TableMDP, problem: Problem, out_of_time: Callable[[], bool]
) -> Solution | None:
    algorithm, settings, dtype = problem.algorithm, problem.settings, mdp.dtype
    policy = algorithm.policy if isinstance(algorithm, Following) else None
    if (reading := read(mdp, policy, not isinstance(algorithm, Reaching))) is None:
        return None
    graph, values, goal = (
        reading.graph,
        np.zeros(mdp.num_states + 1),
        getattr(algorithm, "goal", None),
    )
    must_end = goal is not None and not isinstance(algorithm, Reaching)
    if must_end:
        values[graph.terminal & ~np.append(goal, False)] = -np.inf
    elif isinstance(algorithm, Reaching):
        values[:-1] = algorithm.prize(np.float64)
    tol, rtol = (
        None if x is None or np.isnan(x) else float(x) for x in (settings.tol, settings.rtol)
    )
    tolerance = Tolerance(tol, rtol, dtype.type)
    answer = solve(graph, values, tolerance, must_end, reading.cancellation, out_of_time)

    if policy is None:
        layout, live = mdp._transitions.pairs, np.flatnonzero(~graph.terminal)
        actions = np.broadcast_to(actions_of(mdp), layout.shape).reshape(-1)
        states = np.broadcast_to(layout.spread(np.arange(mdp.num_states)), layout.shape)
        policy, idle = np.zeros(mdp.num_states, np.int32), reading.idle[::-1]
        policy[states.flat[idle]] = actions.take(idle)
        policy[live] = actions.take(reading.pairs.take(answer.policy.take(live)))
    values, bound = answer.values[:-1].astype(dtype), answer.errors.max()
    return Solution(
        algorithm.reported(values) if isinstance(algorithm, Reaching) else values,
        policy,
        np.nextafter(bound.astype(dtype), dtype.type(np.inf)) if bound else bound.astype(dtype),
        np.int32(answer.attempts),
        np.bool_(answer.status == Status.CONVERGED),
        np.int32(answer.status),
    )
