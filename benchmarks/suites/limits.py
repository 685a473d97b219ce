"""Budgets and uncertain transitions

HiGHS solves the full linear program over visits, and Storm the same interval model, at γ = 0.9.
Their times leave out building their input, and jaxdp's include checking its own. HiGHS is stopped
after 5 seconds. Its time for a frontier is an estimate: that of the middle budget, from a cold
start, times the number of budgets. Storm runs plain value iteration, until the change is small
enough for an error of 1e-6, which is jaxdp's tolerance.
"""

import importlib.util
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

import jaxdp
from benchmarks.race import Options, race_table
from benchmarks.timing import best_time, timed
from jaxdp import problems

CAP = 5.0
TOL = 1e-6


def random_costs(states: int) -> tuple:
    mdp = problems.garnet(states, 4, 5, sparse=True)
    return mdp, np.random.default_rng(1).random((2, states, 4))


def queue_effort(states: int) -> tuple:
    """The cost counts the servers that run fast."""
    mdp = problems.tandem_queue(round(states**0.5) - 1, fast_cost=0.0, sparse=True)
    return mdp, np.broadcast_to([0.0, 1, 1, 2], (1, mdp.num_states, 4))


def highs(mdp: jaxdp.SparseMDP, costs: np.ndarray, budgets: np.ndarray, values: np.ndarray) -> dict:
    states, actions, width = mdp.probabilities.shape
    pairs = np.arange(states * actions)
    entries = np.ravel(mdp.probabilities), (np.ravel(mdp.successors), pairs.repeat(width))
    inflow = sparse.csc_array(entries, (states, len(pairs)))
    flows = (
        sparse.csc_array((np.ones(len(pairs)), (pairs // actions, pairs)))
        - float(mdp.discount) * inflow
    )
    program = partial(
        linprog,
        -np.ravel(mdp.rewards),
        sparse.csr_array(costs.reshape(len(costs), -1)),
        A_eq=flows,
        b_eq=np.full(states, 1 / states),
    )
    middle, count = len(budgets) // 2, len(budgets)
    found, seconds = timed(program, b_ub=budgets[middle], options={"time_limit": CAP})
    peer = "HiGHS" if count == 1 else f"HiGHS, the middle budget × {count}"
    if found.status == 1:
        return {"peer": peer, "seconds": count * CAP, "capped": True}
    correct = found.success and np.isclose(-found.fun, values[middle], 1e-4, 0)
    return {"peer": peer, "seconds": count * seconds, "correct": correct}


def constrained(label: str, make: Callable, budgets: np.ndarray, options: Options) -> dict:
    mdp, costs = make()
    start = np.full(mdp.num_states, 1 / mdp.num_states)
    jaxdp.solve_constrained(mdp, costs, budgets[:1], start)
    solution, seconds = timed(jaxdp.solve_constrained, mdp, costs, budgets, start)
    peers = [highs(mdp, costs, budgets, solution.value)] if options.peers else []
    visits = jaxdp.occupancy(mdp, solution.policy[-1], start, per_action=True, tol=1e-9)
    correct = np.isclose((visits * mdp.rewards).sum(), solution.value[-1], 1e-6, 0)
    correct &= ((visits * costs).sum((1, 2)) <= budgets[-1] * (1 + 1e-6)).all()
    correct &= all(peer.get("correct", True) for peer in peers)
    label = f"{label}, {mdp.num_states:,} states"
    return {"label": label, "seconds": seconds, "peers": peers, "correct": correct}


def storm(mdp: jaxdp.SparseMDP, lower: np.ndarray, upper: np.ndarray, values: np.ndarray) -> dict:
    """The discount is a fixed chance of reaching one more state, where rewards end."""
    import stormpy
    from stormpy import Interval, datastructures, models

    (states, actions, _), discount = lower.shape, float(mdp.discount)
    order = np.argsort(mdp.successors, -1)
    tables = mdp.successors, discount * lower, discount * upper
    rows = (np.take_along_axis(x, order, -1).reshape(states * actions, -1).tolist() for x in tables)
    matrix = datastructures.SparseMatrixBuilder[Interval](0, 0, 0, False, True)
    for row, entries in enumerate(zip(*rows, strict=True)):
        if row % actions == 0:
            matrix.new_row_group(row)
        merged = {}  # Storm lists a successor once
        for successor, low, high in zip(*entries, strict=True):
            before = merged.get(successor, (0, 0))
            merged[successor] = before[0] + low, before[1] + high
        for successor, limits in (merged | {states: (1 - discount,) * 2}).items():
            if limits[1]:
                matrix.add_next_value(row, successor, Interval(*limits))
    matrix.new_row_group(states * actions)
    matrix.add_next_value(states * actions, states, Interval(1.0))
    labels = models.StateLabeling(states + 1)
    for label, state in ("init", 0), ("end", states):
        labels.add_label(label)
        labels.add_label_to_state(label, state)
    least = min(mdp.rewards.min(), 0)  # Storm's rewards must not be negative
    paid = [*map(Interval, [*np.ravel(mdp.rewards - least).tolist(), 0.0])]
    rewards = {"": models.SparseRewardModel[Interval](None, paid)}
    model = models.SparseMdp[Interval](
        models.SparseModelComponents[Interval](matrix.build(), labels, rewards)
    )
    environment = stormpy.Environment()
    solver = environment.solver().min_max()
    solver.method = stormpy.environments.MinMaxMethod.VALUE_ITERATION
    solver.precision = stormpy.Rational(TOL * (1 - discount))
    solver.relative_termination_criterion = False
    result, seconds = timed(
        stormpy.model_checking,
        model,
        stormpy.parse_property('Rmax=? [F "end"]'),
        uncertainty_resolution_mode=stormpy.UncertaintyResolutionMode.ROBUST,
        environment=environment,
    )
    found = np.array(result.get_finite_value_vector()[:states]) + least / (1 - discount)
    return {"peer": "Storm", "seconds": seconds, "correct": abs(found - values).max() <= 2 * TOL}


def intervals(label: str, make: Callable, options: Options) -> dict:
    mdp = make(discount=0.9, sparse=True)
    lower, upper = 0.8 * mdp.probabilities, 1.2 * mdp.probabilities
    solve = partial(jaxdp.robust_value_iteration, mdp, lower=lower, upper=upper, tol=TOL)
    solution = solve()
    seconds = best_time(solve, options.seconds)
    installed = options.peers and importlib.util.find_spec("stormpy")
    peers = [storm(mdp, lower, upper, solution.values)] if installed else []
    correct = abs(jaxdp.solve(solution.worst_case).values - solution.values).max() <= 4 * TOL
    correct &= all(peer["correct"] for peer in peers)
    label = f"{label}, {mdp.num_states:,} states"
    return {"label": label, "seconds": seconds, "peers": peers, "correct": correct}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    states, side, count = (400, 20, 5) if options.quick else (10_000, 317, 100)
    frontier = np.linspace(5, 100, count)[:, None]
    budgeted = {
        "budgets-random": (
            "two budgets, random model",
            partial(random_costs, states),
            np.full((1, 2), 40.0),
        ),
        "budget-queues": (
            "one budget, two queues",
            partial(queue_effort, states),
            frontier[[count // 2]],
        ),
        "frontier-queues": (
            f"{count} budgets, two queues",
            partial(queue_effort, states),
            frontier,
        ),
    }
    uncertain = {
        "intervals-random": ("intervals, random model", partial(problems.garnet, side**2, 4, 4)),
        "intervals-queues": ("intervals, two queues", partial(problems.tandem_queue, side - 1)),
    }
    return {name: partial(constrained, *given, options) for name, given in budgeted.items()} | {
        name: partial(intervals, *given, options) for name, given in uncertain.items()
    }


def tables(rows: list[dict]) -> dict[str, str]:
    return {"limits": race_table(rows)}
