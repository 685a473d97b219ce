"""Backward induction, against the recursion in extended precision."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import problems
from tests import reference
from tests.test_bounds import ACTIONS, STATES, varied_batch


def induct(p, rewards, discount, last, policy=None):
    values = [np.asarray(last, reference.WIDE)]
    for time in reversed(range(len(rewards))):
        expected = (p * values[0][..., None, None, :]).sum(-1)
        q = rewards[time] + np.asarray(discount)[..., None, None] * expected
        chosen = q.argmax(-1) if policy is None else policy[..., time, :]
        values.insert(0, np.take_along_axis(q, chosen[..., None], -1)[..., 0])
    return np.stack(values, -2)


def test_forest():
    solution = jaxdp.backward_induction(problems.forest(), 3)
    np.testing.assert_allclose(solution.values[[0, 3]], [[2.6973, 5.9373, 9.9373], [0, 0, 0]])
    np.testing.assert_array_equal(solution.policy, [[0, 0, 0], [0, 0, 0], [0, 1, 0]])
    first = jaxdp.backward_induction(problems.forest(), 3, first_stage_only=True)
    np.testing.assert_array_equal(first.values, solution.values[0])
    np.testing.assert_array_equal(first.policy, solution.policy[0])
    nothing = jaxdp.backward_induction(problems.forest(), 0, terminal_values=[1, 2, 3])
    assert nothing.values.tolist() == [[1, 2, 3]] and nothing.policy.shape == (0, 3)


@pytest.mark.parametrize(("dtype", "staged"), [(np.float32, False), (np.float64, True)])
def test_bound_holds_at_every_stage(dtype, staged):
    mdp, (p, r, discount), _ = varied_batch(dtype)
    discount = np.where(discount == 0.5, 1, discount)
    rng, horizon, terminal = np.random.default_rng(0), 60, np.asarray(mdp.terminal)
    last, rewards, given = rng.normal(size=STATES).astype(dtype), [r] * horizon, None
    if staged:
        given = rng.normal(size=(horizon, STATES, ACTIONS))
        given[::2, :, 0] = -np.inf
        rewards = np.where(terminal[..., None] | (r == -np.inf), r, given[:, None])
    mdp = mdp.replace(discount=discount)
    solution = jaxdp.backward_induction(mdp, horizon, terminal_values=last, rewards=given)

    problem = p, rewards, discount, last * ~terminal
    best, bound = induct(*problem), np.asarray(solution.error_bound)
    assert solution.values.dtype == dtype
    assert staged or np.median(solution.iterations) < horizon
    assert (abs(np.asarray(solution.values) - best).max((1, 2)) <= bound).all()
    assert ((best - induct(*problem, np.asarray(solution.policy))).max((1, 2)) <= 2 * bound).all()


def test_a_turnpike_makes_a_billion_stages_cheap():
    mdp = problems.forest(discount=[0.9, 1])
    solution = jaxdp.backward_induction(mdp, 10**9, first_stage_only=True)
    assert (solution.iterations < 10).all()
    expected = [[26.244, 29.484, 33.484], 3.24e9 + np.array([-6.39, -2.79, 1.21])]
    assert (abs(solution.values - expected).max(-1) <= solution.error_bound).all()
    assert (solution.error_bound < [1e-10, 1e-3]).all()


@pytest.mark.filterwarnings("error")
def test_long_float32_horizons_stay_accurate_and_differentiable():
    def total(reward):
        # Two states that never meet, so that no turnpike shortens the recursion.
        stay = np.eye(2, dtype=np.float32)[:, None].repeat(2, axis=1)
        mdp = jaxdp.DenseMDP(stay, reward, 1.0, reward_per="action")
        return jaxdp.backward_induction(mdp, 100_000, first_stage_only=True).values[0]

    rewards = np.array([[[0.1, -np.inf], [0, 0]], [[0.1, 0.3], [0, 0]]], np.float32)
    np.testing.assert_allclose(total(rewards[0]), 1e4, rtol=1e-6)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(rewards)
    np.testing.assert_allclose(values, [1e4, 3e4], rtol=1e-6)
    np.testing.assert_array_equal(slopes, [[[1e5, 0], [0, 0]], [[0, 1e5], [0, 0]]])


def test_derivatives_of_a_batch_match_differences():
    def total(x):
        mdp = problems.forest(fire=x[:2], discount=x[2])
        return jaxdp.backward_induction(mdp, 4, terminal_values=x[3:]).values.sum()

    def expected(x):
        mdp = problems.forest(fire=x[:2], discount=x[2])
        return induct(mdp.transitions, [mdp.rewards] * 4, x[2], np.tile(x[3:], (2, 1))).sum()

    x = np.array([0.1, 0.6, 0.9, 1.0, 2.3, 0.5])
    differences = [(expected(x + step) - expected(x - step)) / 2e-6 for step in 1e-6 * np.eye(6)]
    with jax.enable_x64(True):
        slopes = np.asarray(jax.jit(jax.grad(total))(x))
    np.testing.assert_allclose(slopes, np.array(differences, float), rtol=1e-6)


def test_failure_is_loud():
    with pytest.raises(jaxdp.ConvergenceError, match="overflow"):
        jaxdp.backward_induction(problems.forest(wait_reward=1e308), 3)
    with pytest.raises(jaxdp.ConvergenceError, match="stalled"):
        jaxdp.backward_induction(problems.forest(), 3, tol=1e-30)


@pytest.mark.parametrize(
    ("horizon", "options", "message"),
    [
        (-1, {}, "horizon must be an integer from 0"),
        (2.5, {}, "horizon must be one integer"),
        (0, {"first_stage_only": True}, "from 1"),
        (2, {"rewards": np.zeros((3, 2))}, r"\[..., horizon, S, A\]"),
        (2, {"rewards": np.full((2, 3, 2), np.nan)}, "stage 0, state 0"),
        (2, {"terminal_values": [0, np.inf, 0]}, "at state 1"),
        (2**31 - 2, {"terminal_values": np.zeros((10_000, 3))}, "first_stage_only"),
    ],
)
def test_bad_input_is_refused(horizon, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxdp.backward_induction(problems.forest(), horizon, **options)
