"""Policies within budgets, against the full linear program."""

import re

import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxdp
from jaxdp import solve_constrained
from tests.reference import effective, policy_values, random_tables

S, A, DISCOUNT = 12, 3, 0.95
START = np.full(S, 1 / S)


def full_program(p, r, costs, budgets, start, discount=DISCOUNT):
    """The optimum over expected visits and its multipliers, or None if there is none."""
    p, r, limited = p.astype(float), r.astype(float), np.isfinite(budgets)
    flows = np.repeat(np.eye(len(p)), r.shape[1], 0) - discount * p.reshape(r.size, -1)
    bounds = [(0, None if allowed else 0) for allowed in np.isfinite(r).ravel()]
    spent = costs[limited].reshape(-1, r.size), budgets[limited]
    found = linprog(-np.nan_to_num(r, neginf=0).ravel(), *spent, flows.T, start, bounds)
    return (-found.fun, -found.ineqlin.marginals) if found.success else None


def problem(seed, count, minimize=False, dtype=np.float64):
    """A model with everything that a model can have, its plain arrays, and costs."""
    rng, (p, r) = np.random.default_rng(seed), random_tables(seed, (), S, A)
    p, r = (p * np.where(rng.random((S, A, 1)) < 0.2, 0.8, 1)).astype(dtype), r.astype(dtype)
    masks = {"terminal": np.arange(S) == 4, "feasible": np.arange(S * A).reshape(S, A) % 7 != 0}
    mdp = jaxdp.DenseMDP(
        p, -r if minimize else r, DISCOUNT, episodic=True, minimize=minimize, **masks
    )
    costs = rng.random((count, S, A)) * ~masks["terminal"][:, None]
    return mdp, *effective(p, r, episodic=True, **masks), costs


def check(solution, p, r, costs, budgets, start, sign=1, discount=DISCOUNT):
    for i, budget in enumerate(budgets):
        truth = full_program(p, r, costs, budget, start, discount)
        assert solution.feasible[i] == solution.converged[i] == (truth is not None)
        value, *spent = (
            start @ policy_values(p, x, discount, solution.policy[i]) for x in (r, *costs)
        )
        assert np.allclose(spent, solution.costs[i], 0, 1e-6)
        if truth is not None:
            assert abs(sign * solution.value[i] - value) <= solution.error_bound[i]
            assert abs(sign * solution.value[i] - truth[0]) <= solution.error_bound[i] + 1e-11
            assert (spent <= budget + solution.excess[i]).all()


@pytest.mark.slow
@pytest.mark.parametrize(("minimize", "tol"), [(False, None), (False, 0.2), (True, None)])
def test_the_bound_holds_against_the_full_program(minimize, tol):
    outcomes = set()
    for seed in range(3):
        mdp, p, r, costs = problem(seed, 2, minimize)
        budgets = np.random.default_rng(seed).uniform(0.5, 5, (8, 2))
        budgets[0], budgets[1, 0] = np.inf, np.inf
        ignored = np.where(np.isfinite(r) & (np.arange(S) != 4)[:, None], costs, np.nan)
        solution = solve_constrained(mdp, ignored, budgets, START, tol=tol, throw=False)
        check(solution, p, r, costs, budgets, START, -1 if minimize else 1)
        assert not solution.excess[solution.feasible].any()
        outcomes |= set(solution.feasible)
        for i in np.flatnonzero(solution.feasible & (tol is None)):
            prices = full_program(p, r, costs, budgets[i], START)[1]
            assert np.allclose(solution.multipliers[i, np.isfinite(budgets[i])], prices, 0, 1e-4)
    assert outcomes == {True, False}


def test_budgets_that_cannot_be_met_name_ones_that_can():
    mdp, p, r, costs = problem(5, 2)
    for budgets in [0.0, np.inf], [0.1, 0.2]:
        with pytest.raises(ValueError, match="no policy meets") as caught:
            solve_constrained(mdp, costs, budgets, START)
        least = np.array(re.findall(r"\[(.*?)\]", str(caught.value))[1].split(","), float)
        assert full_program(p, r, costs, least - 1e-4, START) is None
        solution = solve_constrained(mdp, costs, least, START)
        assert solution.excess.max() < 1e-8
        assert np.isclose(
            solution.value, full_program(p, r, costs, least + 1e-10, START)[0], 0, 1e-5
        )


def test_a_budget_of_zero_rules_out_an_action():
    mdp, p, r, costs = problem(1, 2)
    costs = costs * (np.arange(A) == 2) * [[[1]], [[0]]]
    solution = solve_constrained(mdp, costs, np.zeros((1, 2)), 0)
    check(solution, p, r, costs, np.zeros((1, 2)), np.eye(S)[0])


def test_the_units_do_not_matter():
    mdp, p, r, costs = problem(0, 2)
    budgets = np.array([2.5, 3.0])
    truth = full_program(p, r, costs, budgets, START)[0]
    for money, units in (1e-9, [1e9, 1e-9]), (1e9, [1e-12, 1]):
        scaled = mdp.replace(rewards=money * mdp.rewards), (costs.T * units).T, budgets * units
        assert np.isclose(solve_constrained(*scaled, START).value / money, truth, 1e-6, 0)


def test_models_costs_starts_and_budgets_broadcast():
    mdp, p, r, costs = problem(0, 4)
    costs, discounts = costs.reshape(2, 2, S, A), np.array([[0.9], [0.95]])
    solution = solve_constrained(mdp.replace(discount=discounts), costs, [3.5, 4.0], [0, 1])
    for i, j in np.ndindex(2, 2):
        truth = full_program(p, r, costs[j], np.array([3.5, 4.0]), np.eye(S)[j], discounts[i, 0])
        assert abs(solution.value[i, j] - truth[0]) <= solution.error_bound[i, j] + 1e-11


@pytest.mark.slow
def test_float32_and_sparse_models_get_the_same_proof():
    mdp, p, r, costs = problem(2, 1, dtype=np.float32)
    budgets = np.array([[2.5], [3.0]])
    check(solve_constrained(mdp, costs, budgets, START, throw=False), p, r, costs, budgets, START)
    queue = jaxdp.problems.tandem_queue(24, fast_cost=0.0, sparse=True)
    fast = np.broadcast_to([0.0, 1, 1, 2], (1, 625, 4))
    solution = solve_constrained(queue, fast, [30.0], 0)
    arrays = queue.to_dense().transitions, queue.rewards, fast, np.array([30.0]), np.eye(625)[0]
    assert abs(solution.value - full_program(*arrays, 0.99)[0]) <= 1e-5


def test_failure_and_bad_input_are_loud():
    mdp, *_, costs = problem(0, 2)
    with pytest.raises(jaxdp.ConvergenceError, match="raise max_iterations"):
        solve_constrained(mdp, costs, [2.5, 3.0], START, max_iterations=2)
    with pytest.raises(jaxdp.ConvergenceError, match="loosen tol"):
        solve_constrained(mdp, costs, [2.5, 3.0], START, tol=1e-18)
    for given, message in [
        ((mdp, costs[0], [1.0]), r"pass costs\[None\]"),
        ((mdp, costs, [1.0]), r"must be \[..., C\]"),
        ((mdp, costs, [1.0, np.nan]), "holds nan"),
        ((mdp, costs + np.inf, [1.0, 1.0]), "cost 0 at state 0, action 1 is inf"),
        ((mdp.replace(discount=START, discount_per="state"), costs, [1.0, 1.0]), "discount"),
        ((mdp.replace(discount=1.0), costs, [1.0, 1.0]), "below 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            solve_constrained(*given, 0)
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(lambda budgets: solve_constrained(mdp, costs, budgets, 0).value)(np.ones(2))
