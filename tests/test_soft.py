"""Entropy-regularised values, against Newton's method in extended precision."""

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


def soft_optimum(p, r, discount, temperature, terminal):
    values = np.zeros(r.shape[:-1])
    for _ in range(30):
        q = r + discount[:, None, None] * (p * values[:, None, None, :]).sum(-1)
        policy = np.exp((q - q.max(-1, keepdims=True)) / temperature[:, None, None])
        values = regularised_values(p, r, discount, temperature, terminal, policy)
    return values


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
    assert solution.values.dtype == dtype
    assert np.max(solution.iterations) < 30


def test_closed_forms():
    stay = np.ones((1, 3, 1))
    rewards = np.array([[[0, 0, 0]], [[-1, -np.inf, -np.inf]], [[0, -np.inf, -np.inf]]])
    solution = jaxdp.soft_value_iteration(jaxdp.DenseMDP(stay, rewards, 0.9), 2.0)
    np.testing.assert_allclose(solution.values[:, 0], [20 * np.log(3), -10, 0], atol=1e-6)
    np.testing.assert_allclose(solution.policy[:, 0], [[1 / 3] * 3, [1, 0, 0], [1, 0, 0]])


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="temperature must be positive"):
        jaxdp.soft_value_iteration(problems.forest(), 0)
    with pytest.raises(ValueError, match="discount below 1"):
        jaxdp.soft_value_iteration(problems.corridor(), 1)
