"""Which concrete problems are solved along their graph, and which are left to the loop.

Along the graph, scalar loops visit a state only as often as its component needs. The loop visits
all states in every sweep, but with vector instructions. Either way is sound, so the rules here
affect only the time.
"""

import math
from collections.abc import Callable

import jax
import numpy as np

from jaxdp.arrays import _host, adopt, default_device
from jaxdp.loop import Algorithm, Problem
from jaxdp.models.function import FunctionMDP
from jaxdp.models.table import TableMDP
from jaxdp.runtime.batch import Batch, store_rows
from jaxdp.runtime.options import Options
from jaxdp.runtime.placement import Placement, outside_any_mesh, read_devices
from jaxdp.runtime.schedules import like_accelerator
from jaxdp.runtime.watch import Watch
from jaxdp.solution import Solution
from jaxdp.solvers.ordered.members import solve_members
from jaxdp.solvers.ordered.spread import is_deep, is_open_grid, looks_thin, spreads_widely
from jaxdp.solvers.ordered.thin import solve_from_estimate
from jaxdp.solvers.undiscounted import Fastest, Modified, Sweeping, Undiscounted
from jaxdp.solvers.undiscounted.reaching import Reaching
from jaxdp.solvers.wrappers import Following
from jaxdp.transitions.borrowed import Borrowed
from jaxdp.transitions.compressed import Compressed
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.padded import Padded

# Up to this many states, the shape of a model makes little difference to the time.
_SMALL = 1000
# Up to this many, the loop's search of the graph takes a moment even along a corridor.
_MEDIUM = 5000
# Each member costs some milliseconds here, and compiling the loop for all costs some seconds.
_FEW_MEMBERS = 256


def solve_with_graph(
    batch: Batch, options: Options, watch: Watch, loop: Callable[[Batch], Solution]
) -> Solution:
    """By the model's graph where that pays, and else by the ``loop``."""
    mdp, problem = batch.operands
    devices = read_devices(options.get("devices"))
    # The loop can save in the middle of a member, and can run on any device.
    wants_loop = bool(devices or watch.checkpoint)

    if problem.settings.rtol is not None:  # which the loop cannot prove, and will refuse
        if _method(problem).name != "solve" or wants_loop or not _can_list(batch):
            return loop(batch)
        listed = Batch.of(mdp.to_sparse(), problem)
        table = solve_members(listed, np.arange(batch.size), watch)
        return loop(batch) if table is None else _in_shape(table, batch)

    if not mdp.maybe_undiscounted:
        on_cpu = not like_accelerator(default_device().platform)
        if on_cpu and not wants_loop and _is_slow_and_thin(batch, options):
            return solve_from_estimate(batch, _method(problem).name == "solve", watch, loop)
        return loop(batch)

    problem = Problem(problem.algorithm.undiscounted() or problem.algorithm, problem.settings)
    undiscounted = np.broadcast_to(np.asarray(mdp._complement) == 0, batch.shape).ravel()
    if not (undiscounted.any() and _may_choose(batch, problem, options) and _can_list(batch)):
        return loop(batch)
    sparse = mdp.to_sparse()
    if _suits_sweeps(sparse, problem) or (
        wants_loop and not (undiscounted.all() and is_deep(sparse))
    ):
        return loop(batch)
    numbers, others = np.flatnonzero(undiscounted), np.flatnonzero(~undiscounted)
    if (table := solve_members(Batch.of(sparse, problem), numbers, watch)) is None:
        return loop(batch)
    if devices:
        with outside_any_mesh():
            placement = Placement.of(batch, devices)
            return placement.over_states(placement.gathered(table))
    if len(others):
        rest = solve_with_graph(_discounted(batch, others), options, watch, loop)
        table = store_rows(store_rows(None, batch.size, numbers, table), batch.size, others, rest)
    return _in_shape(table, batch)


def _in_shape(table: Solution, batch: Batch) -> Solution:
    return jax.tree.map(lambda x: x.reshape((*batch.shape, *x.shape[1:])), table)


def _discounted(batch: Batch, members: np.ndarray) -> Batch:
    mdp, problem = jax.tree.map(adopt, jax.tree.map(np.asarray, batch).take(members)).operands
    return Batch.of(mdp._with(maybe_undiscounted=False), problem)


def _method(problem: Problem) -> Algorithm:
    algorithm = problem.algorithm
    return algorithm.inner if isinstance(algorithm, Following | Reaching) else algorithm


def _can_list(batch: Batch) -> bool:
    """Whether the host can hold the model as a list of transitions."""
    mdp = batch.mdp
    if _host() is None or any(len(getattr(x, "devices", tuple)()) > 1 for x in batch.leaves):
        return False
    if any(getattr(mdp, name, None) is not None for name in ("then", "discount_per")):
        return False
    if isinstance(mdp, FunctionMDP):  # its table would take about five gigabytes beyond this
        return math.prod(mdp.batch_shape) * mdp.sweep_entries <= 50_000_000
    stored = isinstance(mdp.transition_storage, Dense | Borrowed | Padded | Compressed)
    return stored and mdp.sweep_entries <= 1 << 28  # so that 32 bits can number the padded entries


def _may_choose(batch: Batch, problem: Problem, options: Options) -> bool:
    """Whether an undiscounted problem could go along the graph, whatever the shape of that."""
    mdp, method = batch.mdp, _method(problem)
    if type(method) not in (Fastest, Modified, Sweeping, Undiscounted):
        return False
    pairs = mdp.num_states * mdp.num_actions
    entries = min(mdp.sweep_entries, pairs * int(np.max(np.asarray(getattr(mdp, "_terms", pairs)))))
    if entries > max(64 * pairs, 1 << 20):  # vectors are far quicker over many long rows
        return False
    # Whoever names a method or counts its iterations gets that method, while that is quick.
    unnamed = type(method) is Fastest and options.get("max_iterations") is None
    return mdp.num_states > _MEDIUM or (unnamed and batch.size <= _FEW_MEMBERS)


def _suits_sweeps(mdp: TableMDP, problem: Problem) -> bool:
    """Whether it is one large component, which sweeps of all states solve soonest."""
    if mdp.num_states <= _SMALL:
        return False
    return spreads_widely(mdp) or (
        not isinstance(problem.algorithm, Reaching) and is_open_grid(mdp)
    )


def _is_slow_and_thin(batch: Batch, options: Options) -> bool:
    """Whether a model with a discount near 1 needs many sweeps, but has small LU factors."""
    mdp, problem = batch.operands
    method = _method(problem)
    guides = (
        problem.settings.start,
        options.get("max_iterations"),
        getattr(method, "initial_policy", None),
    )
    if method.name not in ("solve", "policy_iteration") or any(x is not None for x in guides):
        return False
    if mdp.num_states <= _SMALL or batch.size > _FEW_MEMBERS or not _can_list(batch):
        return False
    # Where episodes end, the discount says little about how many sweeps it takes.
    return looks_thin(mdp) and not (
        problem.algorithm.name == "solve" and (mdp.episodic or mdp._terminal is not None)
    )
