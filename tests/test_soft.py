"""Entropy-regularised values, against Newton's method in extended precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import problems
from tests import reference
from tests.test_bounds import MEMBERS, varied_batch


def regularised_values(p, r, discount, temperature, terminal, policy):
    policy = policy / policy.sum(-1, keepdims=True)
    surprise = -np.log(np.where(policy > 0, policy, 1)) * ~terminal[..., None]
    return reference.policy_values(p, r + temperature[:, None, None] * surprise, discount, policy)


def soft_optimum(p, r, discount, temperature, terminal, first=None):
    values = np.zeros(r.shape[:-1])
    if first is not None:
        values = regularised_values(p, r, discount, temperature, terminal, first)
    for _ in range(30):
        q = r + discount[:, None, None] * (p * values[:, None, None, :]).sum(-1)
        policy = np.exp((q - q.max(-1, keepdims=True)) / temperature[:, None, None])
        values = regularised_values(p, r, discount, temperature, terminal, policy)
    return values


def assert_action_values(solution, p, r, discount, values, slack):
    q = r + discount[:, None, None] * (p * values[:, None, None, :]).sum(-1)
    found = np.asarray(solution.q)
    allowed = np.isfinite(found)
    assert np.isfinite(solution.log_policy).all() and np.isfinite(q[allowed]).all()
    q, found = np.where(allowed, q, 0), np.where(allowed, found, 0)
    excess = abs(found - q) - 4 * np.finfo(found.dtype).eps * abs(q)
    assert (excess.max((1, 2)) <= np.asarray(solution.error_bound) + slack).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bound_holds_at_every_stage_and_temperature(dtype):
    mdp, exact, _ = varied_batch(dtype)
    temperature = (10.0 ** np.random.default_rng(3).integers(-6, 4, MEMBERS)).astype(dtype)
    problem = (*exact, temperature.astype(reference.WIDE), np.asarray(mdp.terminal))
    optimum = soft_optimum(*problem)
    slack = 1e-18 * abs(optimum).max(-1) / (1 - exact[2])

    for options in ({"max_iterations": 1}, {"max_iterations": 2}, {"tol": 1e-30}, {}):
        solution = jaxdp.soft_value_iteration(mdp, temperature, throw=not options, **options)
        bound, policy = np.asarray(solution.error_bound), np.asarray(solution.policy)
        assert (abs(np.asarray(solution.values) - optimum).max(-1) <= bound + slack).all()
        loss = optimum - regularised_values(*problem, policy.astype(reference.WIDE))
        assert (loss.max(-1) <= 2 * bound + slack).all()
        assert (policy[~np.asarray(mdp.feasible)] == 0).all()
        assert_action_values(solution, *exact, optimum, slack)
        np.testing.assert_allclose(np.exp(solution.log_policy), policy, 1e-4, 1e-30)
    assert solution.values.dtype == dtype
    assert np.max(solution.iterations) < 30


def test_closed_forms():
    stay = np.ones((1, 3, 1))
    rewards = np.array([[[0, 0, 0]], [[-1, -np.inf, -np.inf]], [[0, -np.inf, -np.inf]]])
    solution = jaxdp.soft_value_iteration(jaxdp.DenseMDP(stay, rewards, 0.9), 2.0)
    np.testing.assert_allclose(solution.values[:, 0], [20 * np.log(3), -10, 0], atol=1e-6)
    np.testing.assert_allclose(solution.policy[:, 0], [[1 / 3] * 3, [1, 0, 0], [1, 0, 0]])


def test_a_given_policy_of_a_model_with_costs():
    mdp, exact, _ = varied_batch(np.float64)
    rng = np.random.default_rng(4)
    policy = rng.random(exact[1].shape) ** 4 * np.asarray(mdp.feasible)
    policy, temperature = policy / policy.sum(-1, keepdims=True), 10 ** rng.uniform(-3, 2, MEMBERS)
    expected = regularised_values(*exact, temperature, np.asarray(mdp.terminal), policy)
    costs = mdp.replace(rewards=-np.asarray(mdp.rewards), minimize=True)
    solution = jaxdp.soft_value_iteration(costs, temperature, policy)
    slack = 1e-18 * abs(expected).max(-1) / (1 - exact[2])
    assert (abs(solution.values + expected).max(-1) <= solution.error_bound + slack).all()
    assert_action_values(solution.replace(q=-solution.q), *exact, expected, slack)
    np.testing.assert_allclose(np.exp(solution.log_policy), policy)


@pytest.mark.slow
def test_log_policy_of_rare_and_forbidden_actions():
    """One state: the choice is a logit of the rewards, whatever the discount."""
    counts = np.array([3.0, 2, 0], np.float32)

    def likelihood(rewards, temperature):
        stay, feasible = np.ones((1, 3, 1), np.float32), [[True, True, False]]
        mdp = jaxdp.DenseMDP(stay, rewards[None], 0.9, feasible=feasible)
        return (counts * jaxdp.soft_value_iteration(mdp, temperature).log_policy[0]).sum()

    value, slopes = jax.value_and_grad(likelihood, (0, 1))(jnp.array([0.0, -1e4, 0]), 0.5)
    np.testing.assert_allclose([value, *slopes[0], slopes[1]], [-4e4, -4, 4, 0, 8e4], rtol=1e-6)


def episodes(dtype):
    """Every step costs more than its entropy can earn. Half end by leaks, and half at a goal."""
    rng, states = np.random.default_rng(5), 9
    p, r = reference.random_tables(5, (24,), states, 3, branching=2)
    p[:, :, 0] = 0.3 * p[:, :, 0] + 0.7 * np.eye(states, k=-1)
    p[:, 0, 0] *= 0
    terminal = (np.arange(states) == 0) & (np.arange(24) % 2 == 0)[:, None]
    temperature = (10 ** rng.uniform(-5, 1, 24)).astype(dtype)
    p, r = p.astype(dtype), (-abs(r) - 1.2 * temperature[:, None, None]).astype(dtype)
    mdp = jaxdp.DenseMDP(p, -r, 1.0, terminal=terminal, episodic=True, minimize=True)
    exact = *reference.effective(p, r, terminal, episodic=True), np.ones(24)
    return mdp, (*exact, temperature.astype(reference.WIDE), terminal)


@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=pytest.mark.slow), np.float64])
def test_bound_holds_at_discount_one(dtype):
    mdp, problem = episodes(dtype)
    optimum = soft_optimum(*problem, np.eye(3)[np.zeros((24, 9), int)])
    for options in ({"max_iterations": 2}, {"tol": 0.1}, {"tol": 1e-30}, {}):
        solution = jaxdp.soft_value_iteration(mdp, problem[3].astype(dtype), throw=False, **options)
        bound, policy = np.asarray(solution.error_bound), np.asarray(solution.policy)
        assert (abs(np.asarray(solution.values) + optimum).max(-1) <= bound).all()
        assert_action_values(solution.replace(q=-solution.q), *problem[:3], optimum, 0)
        loss = optimum - regularised_values(*problem, policy.astype(reference.WIDE))
        assert (loss.max(-1) <= 2 * bound).all()
        assert np.max(solution.iterations) < 30
    assert np.all(solution.converged)


def waiting(cost):
    """Wait in two ways at a cost, or leave for nothing: e^v = 1 + 2 e^(v - cost) at τ = 1."""
    rewards = jnp.array([1.0, 1, 0]) * -cost[..., None, None]
    return jaxdp.DenseMDP(np.array([[[1.0], [1], [0]]]), rewards, 1.0, episodic=True)


def test_a_loop_whose_entropy_outweighs_its_cost_is_unbounded():
    with jax.enable_x64(True):
        solution = jaxdp.soft_value_iteration(waiting(np.array([1, 0.7, 0.69])), 1.0, throw=False)
    expected = -np.log1p(-2 * np.exp([-1, -0.7]))
    assert (
        abs(np.asarray(solution.values)[:2, 0] - expected) <= np.asarray(solution.error_bound)[:2]
    ).all()
    assert solution.status.tolist() == [0, 0, jaxdp.Status.UNBOUNDED]


@pytest.mark.slow
def test_derivative_and_evaluation_at_discount_one():
    with jax.enable_x64(True):
        value = jax.grad(lambda cost: jaxdp.soft_value_iteration(waiting(cost), 1.0).values[0])
        assert value(jnp.array(1.0)) == pytest.approx(-2 / (np.e - 2), rel=1e-5)
        policies = [[[0.25, 0.25, 0.5]], [[0.5, 0.5, 0]]]
        solution = jaxdp.soft_value_iteration(waiting(np.array(1.0)), 1.0, policies, throw=False)
    assert solution.values[0, 0] == pytest.approx(3 * np.log(2) - 1, abs=1e-6)
    assert solution.status.tolist() == [0, jaxdp.Status.UNBOUNDED]


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="temperature must be positive"):
        jaxdp.soft_value_iteration(problems.forest(), 0)
    with pytest.raises(ValueError, match="must sum to 1"):
        jaxdp.soft_value_iteration(problems.forest(), 1, np.ones((3, 2)))
