"""Which concrete problems are solved along their graph, and solving their members in turn."""

import math
from collections.abc import Callable

import jax
import numpy as np

from jaxdp.arrays import _host, adopt
from jaxdp.loop import Algorithm, Problem
from jaxdp.models.base import MDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.table import TableMDP
from jaxdp.runtime.batch import Batch, store_rows
from jaxdp.runtime.options import Options
from jaxdp.runtime.progress import Deadline, ProgressBar
from jaxdp.solution import Solution, Status
from jaxdp.solvers.ordered.reading import actions_of, read
from jaxdp.solvers.ordered.solving import Tolerance, solve
from jaxdp.solvers.undiscounted import Fastest, Modified, Sweeping, Undiscounted
from jaxdp.solvers.undiscounted.reaching import Reaching
from jaxdp.solvers.wrappers import Following
from jaxdp.transitions.borrowed import Borrowed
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
_MOST_STORED = 1 << 28  # so that 32 bits can number the padded entries


def solve_along_graph(
    batch: Batch, options: Options, otherwise: Callable[[Batch, Options], Solution]
) -> Solution | None:
    """None if the loop should solve this batch. ``otherwise`` solves its discounted members."""
    mdp, problem = batch.operands
    if any(len(getattr(x, "devices", tuple)()) > 1 for x in batch.leaves):
        return None
    if problem.settings.rtol is not None:
        chosen, pays = np.ones(batch.size, bool), _unwrapped(problem.algorithm).name == "solve"
    elif pays := mdp.maybe_undiscounted:
        problem = Problem(problem.algorithm.undiscounted() or problem.algorithm, problem.settings)
        chosen = np.broadcast_to(np.asarray(mdp._complement) == 0, batch.shape).ravel()
        pays = chosen.any() and _pays(mdp, problem, batch.size, options)
    if not (pays and _can_list(mdp, options)):
        return None
    deadline = Deadline(options.get("time_limit"))
    listed = jax.tree.map(np.asarray, Batch.of(mdp.to_sparse(), problem))
    solutions: list[Solution] = []
    with ProgressBar(options.get("progress"), "members", int(chosen.sum())) as bar:

        def out_of_time() -> bool:
            bar.show(len(solutions))
            return deadline.passed

        for number in np.flatnonzero(chosen).tolist():
            if (found := _solve_member(*listed.take(number).operands, out_of_time)) is None:
                return None
            solutions.append(found)
        bar.show(len(solutions))
    table = jax.tree.map(lambda *members: np.stack(members), *solutions)
    if len(others := np.flatnonzero(~chosen)):
        mdp, problem = jax.tree.map(adopt, jax.tree.map(np.asarray, batch).take(others)).operands
        left = None if options.get("time_limit") is None else deadline.remaining
        rest = otherwise(
            Batch.of(mdp._with(maybe_undiscounted=False), problem), options | {"time_limit": left}
        )
        table = store_rows(None, batch.size, np.flatnonzero(chosen), table)
        table = store_rows(table, batch.size, others, rest)
    return jax.tree.map(lambda x: x.reshape((*batch.shape, *x.shape[1:])), table)


def _unwrapped(algorithm: Algorithm) -> Algorithm:
    return algorithm.inner if isinstance(algorithm, Following | Reaching) else algorithm


def _can_list(mdp: MDP, options: Options) -> bool:
    if _host() is None or any(options.get(x) is not None for x in ("checkpoint", "devices")):
        return False
    if any(getattr(mdp, name, None) is not None for name in ("then", "discount_per")):
        return False
    if isinstance(mdp, FunctionMDP):
        return math.prod(mdp.batch_shape) * mdp.sweep_entries <= _MOST_ENTRIES
    stored = isinstance(mdp.transition_storage, Dense | Borrowed | Padded | Compressed)
    return stored and mdp.sweep_entries <= _MOST_STORED


def _pays(mdp: MDP, problem: Problem, members: int, options: Options) -> bool:
    method = _unwrapped(problem.algorithm)
    if type(method) not in (Fastest, Modified, Sweeping, Undiscounted):
        return False
    pairs = mdp.num_states * mdp.num_actions
    entries = min(mdp.sweep_entries, pairs * int(np.max(np.asarray(getattr(mdp, "_terms", pairs)))))
    if entries > max(_LONG_ROW * pairs, _FEW_ENTRIES):
        return False
    # Whoever names a method or counts its iterations gets that method, while that is quick.
    unnamed = type(method) is Fastest and options.get("max_iterations") is None
    return mdp.num_states > _FEW_STATES or (unnamed and members <= _FEW_MEMBERS)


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
