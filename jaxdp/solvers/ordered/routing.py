"""Which concrete problems are solved along their graph, and solving their members in turn."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np

from jaxdp.arrays import _host, adopt, default_device
from jaxdp.loop import Algorithm, Problem
from jaxdp.models.base import MDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.table import TableMDP
from jaxdp.runtime.batch import Batch, store_rows
from jaxdp.runtime.checkpoint import Checkpoint, fingerprint
from jaxdp.runtime.options import Options
from jaxdp.runtime.placement import Placement, outside_any_mesh, read_devices
from jaxdp.runtime.schedules import like_accelerator
from jaxdp.runtime.watch import Deadline, ProgressBar, Watch
from jaxdp.solution import Solution, Status
from jaxdp.solvers.ordered.banded import estimate
from jaxdp.solvers.ordered.members import in_turn
from jaxdp.solvers.ordered.reading import actions_of, read
from jaxdp.solvers.ordered.solving import Tolerance, solve
from jaxdp.solvers.ordered.spread import is_deep, looks_thin, spreads_widely
from jaxdp.solvers.undiscounted import Fastest, Modified, Sweeping, Undiscounted
from jaxdp.solvers.undiscounted.reaching import Reaching
from jaxdp.solvers.wrappers import Following
from jaxdp.transitions.borrowed import Borrowed
from jaxdp.transitions.compressed import Compressed
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.stencil import Stencil

# Below this many states, the loop's search of the graph takes a moment even along a corridor.
_FEW_STATES = 5000
# Each member costs some milliseconds here, and compiling the loop for all costs some seconds.
_FEW_MEMBERS = 256
# Vectorised sweeps are far quicker over many rows that are longer than this.
_LONG_ROW, _FEW_ENTRIES = 64, 1 << 20
# A function model's table would take about five gigabytes beyond this.
_MOST_ENTRIES = 50_000_000
_MOST_STORED = 1 << 28  # so that 32 bits can number the padded entries
# With fewer states, or fewer steps in an episode, the loop takes a few milliseconds in any case.
_SMALL, _SHORT = 1000, 500
# The loop searches the graph in one piece of work, with a pass over all entries for each move.
_LONG_SEARCH = 200_000_000
# On a grid a pass reads only the states. A small one is solved before the loop is compiled.
_LONG_GRID_SEARCH, _LARGE_GRID = 4_000_000_000, 20_000


def solve_with_graph(
    batch: Batch, options: Options, watch: Watch, loop: Callable[[Batch], Solution]
) -> Solution:
    """By the model's graph where that pays, and else by the ``loop``."""

    def otherwise(batch: Batch, options: Options) -> Solution:
        device = (read_devices(options.get("devices")) or [default_device()])[0]
        if like_accelerator(device.platform):
            return loop(batch)
        return solve_banded(batch, options, lambda batch, _: loop(batch)) or loop(batch)

    return solve_along_graph(batch, options, otherwise) or otherwise(batch, options)


def solve_along_graph(
    batch: Batch, options: Options, otherwise: Callable[[Batch, Options], Solution]
) -> Solution | None:
    """None if the loop should solve this batch. ``otherwise`` solves its discounted members."""
    mdp, problem = batch.operands
    if problem.settings.rtol is not None:
        chosen, pays = np.ones(batch.size, bool), _unwrapped(problem.algorithm).name == "solve"
    elif pays := mdp.maybe_undiscounted:
        problem = Problem(problem.algorithm.undiscounted() or problem.algorithm, problem.settings)
        chosen = np.broadcast_to(np.asarray(mdp._complement) == 0, batch.shape).ravel()
        pays = chosen.any() and _pays(mdp, problem, batch.size, options)
    if not (pays and _can_list(batch)):
        return None
    deadline, sparse = Deadline(options.get("time_limit")), mdp.to_sparse()
    asked_for = problem.settings.rtol is not None
    # Such a model is one component, which vectorised sweeps solve in a few passes.
    if not asked_for and mdp.num_states > _SMALL and spreads_widely(sparse):
        return None
    if not asked_for and _is_open_grid(sparse, problem):
        return None
    if _wants_driver(options) and (
        asked_for or not chosen.all() or not is_deep(sparse, _LONG_SEARCH // sparse.sweep_entries)
    ):
        return None
    listed = jax.tree.map(np.asarray, Batch.of(sparse, problem))
    path, numbers = options.get("checkpoint"), np.flatnonzero(chosen)
    checkpoint = None if path is None else Checkpoint(path, ("solver checkpoint",))
    job = fingerprint(*batch.operands) if checkpoint else ""

    def solve_member(number: int, out_of_time: Callable[[], bool]) -> Solution | None:
        return _solve_member(*listed.take(number).operands, out_of_time)

    with ProgressBar(options.get("progress"), "members", len(numbers)) as bar:
        if (table := in_turn(solve_member, numbers, bar, deadline, checkpoint, job)) is None:
            return None
    if devices := read_devices(options.get("devices")):
        with outside_any_mesh():
            placement = Placement.of(batch, devices)
            return placement.over_states(placement.gathered(table))
    if len(others := np.flatnonzero(~chosen)):
        mdp, problem = jax.tree.map(adopt, jax.tree.map(np.asarray, batch).take(others)).operands
        discounted = Batch.of(mdp._with(maybe_undiscounted=False), problem)
        rest = otherwise(discounted, _with_rest(options, deadline))
        table = store_rows(None, batch.size, numbers, table)
        table = store_rows(table, batch.size, others, rest)
    return jax.tree.map(lambda x: x.reshape((*batch.shape, *x.shape[1:])), table)


def solve_banded(
    batch: Batch, options: Options, loop: Callable[[Batch, Options], Solution]
) -> Solution | None:
    """For a discounted model that sweeps would be slow on: the ``loop``, from nearly its answer."""
    mdp, problem = batch.operands
    method, settings = _unwrapped(problem.algorithm), problem.settings
    if mdp.num_states <= _SMALL or batch.size > _FEW_MEMBERS or mdp.maybe_undiscounted:
        return None
    guides = settings.start, options.get("max_iterations"), getattr(method, "initial_policy", None)
    if method.name not in ("solve", "policy_iteration") or any(x is not None for x in guides):
        return None
    if np.max(np.asarray(mdp._complement)) * _SHORT > 1 or _wants_driver(options):
        return None
    if not (_can_list(batch) and looks_thin(mdp)):
        return None
    # Where episodes end, the discount says little about how many sweeps it takes.
    if problem.algorithm.name == "solve" and (mdp.episodic or mdp._terminal is not None):
        return None
    deadline, found = Deadline(options.get("time_limit")), []
    listed = jax.tree.map(np.asarray, Batch.of(mdp.to_sparse(), problem))
    for number in range(batch.size):
        member, asked = listed.take(number).operands
        reading = read(member, getattr(asked.algorithm, "policy", None), True)
        with np.errstate(all="ignore"):
            # Sweeps may need many times as long as an episode lasts.
            patience = 0.15 / member._complement if method.name == "solve" else None
            found.append(reading and estimate(reading.graph, patience, lambda: deadline.passed))
        if found[-1] is None or deadline.passed:
            break
    options = _with_rest(options, deadline)
    if None in found or len(found) < batch.size:
        return loop(batch, options)
    values, counts = (np.reshape(x, (*batch.shape, -1)) for x in zip(*found, strict=True))
    settings = dataclasses.replace(settings, initial_values=values[..., :-1].astype(mdp.dtype))
    solution = loop(Batch.of(mdp, Problem(problem.algorithm, settings)), options)
    # The loop's first iteration repeats the last one here.
    counts = np.asarray(solution.iterations) + counts[..., 0].astype(np.int32) - 1
    return solution.replace(iterations=counts)


def _with_rest(options: Options, deadline: Deadline) -> Options:
    left = None if options.get("time_limit") is None else deadline.remaining
    return options | {"time_limit": left}


def _unwrapped(algorithm: Algorithm) -> Algorithm:
    return algorithm.inner if isinstance(algorithm, Following | Reaching) else algorithm


def _is_open_grid(mdp: TableMDP, problem: Problem) -> bool:
    """Whether it is a large grid in which every step costs, which shifted vectors sweep quickly."""
    if mdp.num_states <= _LARGE_GRID or isinstance(problem.algorithm, Reaching):
        return False
    if not isinstance(mdp._transitions, Padded) or looks_thin(mdp):
        return False
    costly = mdp.signed(np.asarray(mdp._rewards)) < 0
    for _ in range(("state", "action", "transition").index(mdp.reward_per)):
        costly = costly.all(-1)
    return (
        (costly | (False if mdp._terminal is None else np.asarray(mdp._terminal))).all()
        and isinstance(mdp.fastest_form().transition_storage, Stencil)
        and not is_deep(mdp, _LONG_GRID_SEARCH // mdp.num_states)
    )


def _wants_driver(options: Options) -> bool:
    return any(options.get(x) is not None for x in ("checkpoint", "devices"))


def _can_list(batch: Batch) -> bool:
    mdp = batch.mdp
    if any(len(getattr(x, "devices", tuple)()) > 1 for x in batch.leaves):
        return False
    if _host() is None:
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
