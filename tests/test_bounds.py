"""The error bound is never below the true error, and the policy loses at most twice as much."""

import functools

import numpy as np
import pytest

import jaxdp
from jaxdp.solvers import elimination
from tests import reference

SOLVERS = [
    jaxdp.solve,
    jaxdp.value_iteration,
    jaxdp.policy_iteration,
    jaxdp.modified_policy_iteration,
]
MEMBERS, STATES, ACTIONS = 240, 7, 3


@functools.cache
def varied_batch(dtype):
    rng = np.random.default_rng(1)
    branching = rng.integers(1, STATES + 1, (MEMBERS, 1, 1, 1))
    p, r = reference.random_tables(0, (MEMBERS,), STATES, ACTIONS, branching)

    def in_some_members(*shape):
        return (rng.random((MEMBERS, *shape)) < 0.25) & (rng.random(MEMBERS) < 0.4).reshape(
            -1, *[1] * len(shape)
        )

    p *= np.where(in_some_members(STATES, ACTIONS, 1), 0.7, 1)
    r += rng.choice([0, 0, 5, -5], (MEMBERS, 1, 1))
    r *= 10.0 ** rng.integers(-9, 10, (MEMBERS, 1, 1))
    feasible = ~in_some_members(STATES, ACTIONS) | (np.arange(ACTIONS) == 1)
    masks = {"terminal": in_some_members(STATES), "feasible": feasible, "episodic": True}
    discount = rng.choice([0, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999], MEMBERS)
    p, r = p.astype(dtype), r.astype(dtype)
    exact = (*reference.effective(p, r, **masks), discount)
    return jaxdp.DenseMDP(p, r, discount, **masks), exact, reference.optimal_values(*exact)


def assert_sound(solution, exact, optimum):
    bound = np.asarray(solution.error_bound, float)
    # The reference itself is good to about 1e-19 / (1 - γ).
    slack = 1e-18 * abs(optimum).max(-1) / (1 - exact[2])
    assert (abs(np.asarray(solution.values) - optimum).max(-1) <= bound + slack).all()
    loss = optimum - reference.policy_values(*exact, solution.policy)
    assert (loss.max(-1) <= 2 * bound + slack).all()


@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=pytest.mark.slow), np.float64])
@pytest.mark.parametrize("solver", SOLVERS)
def test_bound_holds_at_every_stage(solver, dtype):
    mdp, exact, optimum = varied_batch(dtype)
    for limit in (1, 2, 5, 30):
        assert_sound(solver(mdp, max_iterations=limit, throw=False), exact, optimum)
    assert_sound(solver(mdp, tol=1e-30, throw=False), exact, optimum)

    solution = solver(mdp)
    assert_sound(solution, exact, optimum)
    assert solution.values.dtype == dtype
    largest = abs(optimum).max(-1).astype(float)
    assert (solution.error_bound <= (1e-4 if dtype == np.float32 else 1e-6) * largest).all()
    if dtype == np.float64:
        assert (solution.error_bound[largest < 1e3] <= 1e-6).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bound_holds_under_the_textbook_rule(dtype):
    mdp, exact, optimum = varied_batch(dtype)
    for theta in (1e-2, 1e-12):
        solution = jaxdp.value_iteration(mdp, theta=theta, max_iterations=3000, throw=False)
        assert_sound(solution, exact, optimum)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "stochastic", "dtype"),
    [("auto", True, np.float32), ("iterative", True, np.float64), ("linear", False, np.float64)],
)
def test_bound_holds_for_a_given_policy(method, stochastic, dtype):
    mdp, exact, _ = varied_batch(dtype)
    weights = np.random.default_rng(2).random(mdp.feasible.shape) * np.asarray(mdp.feasible)
    policy = (weights / weights.sum(-1, keepdims=True)).astype(dtype)
    policy = policy if stochastic else policy.argmax(-1)
    solution = jaxdp.evaluate_policy(mdp, policy, method=method)
    assert_sound(solution, exact, reference.policy_values(*exact, policy))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "form"), [(np.float64, "to_dense"), (np.float32, "to_sparse")])
def test_bound_holds_when_actions_are_eliminated(dtype, form, monkeypatch):
    monkeypatch.setattr(elimination, "may_pay", lambda process: True)
    rng, members, states = np.random.default_rng(3), 8, 128
    p = rng.random((states, 12, states)) ** 4
    p /= p.sum(-1, keepdims=True)
    p[:5, 0] /= 2
    # Gaps between actions from far wider than a backup's change down to none at all.
    r = rng.random((members, states, 12)) * np.tile([1e9, 1, 1e-2, 0], 2)[:, None, None]
    r += rng.random((members, states, 1))
    ending = (np.arange(members) >= 4)[:, None]
    feasible = (rng.random(r.shape) < 0.9) & (ending[..., None] | (np.arange(12) > 0))
    terminal = ending & (rng.random((members, states)) < 0.03)
    masks = {"terminal": terminal, "feasible": feasible, "episodic": True}
    p, r = np.broadcast_to(p, (members, *p.shape)).astype(dtype), r.astype(dtype)
    mdp = getattr(jaxdp.DenseMDP(p, r, 0.9, **masks), form)()
    exact = (*reference.effective(p, r, **masks), np.full(members, 0.9))
    optimum = reference.optimal_values(*exact)
    first = jaxdp.solve(mdp, max_iterations=1, throw=False)
    assert_sound(first, exact, optimum)
    assert first.converged[:4].all()  # only elimination ends in one step
    assert_sound(jaxdp.solve(mdp), exact, optimum)
