"""In-place sweeps, real-time dynamic programming and action values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxdp
from jaxdp import problems
from tests import reference
from tests.test_bounds import STATES, assert_sound, varied_batch


def sweep(p, r, discount, values, order, size=1):
    values = values.copy()
    for start in range(0, len(order), size):
        states = order[start : start + size]
        values[states] = (r[states] + discount * p[states] @ values).max(-1)
    return values


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "mode"),
    [
        (np.float32, {"order": "prioritised"}),
        (np.float64, {"order": "random", "block_size": 3, "theta": 1e-3}),
        (np.float64, {"start": [2, 3]}),
    ],
)
def test_bound_holds_at_every_stage(dtype, mode):
    mdp, exact, optimum = varied_batch(dtype)
    quick = np.flatnonzero(exact[2] <= 0.99)
    mdp, exact, optimum = mdp[quick], [x[quick] for x in exact], optimum[quick]
    for limit in (1, 5, None):
        options = {"max_iterations": limit, "throw": limit is None}
        solution = jaxdp.async_value_iteration(mdp, **mode, **options)
        assert_sound(solution, exact, optimum)
    if "start" in mode:
        earned = reference.policy_values(*exact, solution.policy)
        errors = np.maximum(abs(solution.values - optimum), (optimum - earned) / 2)[:, 2:4]
        assert (errors.max(-1) <= 1e-6 * np.maximum(1, abs(optimum).max(-1) / 1e3)).all()


def test_sweeps_are_exactly_those_of_the_textbook():
    p, r = reference.random_tables(0, (), STATES, 3)
    mdp, orders = jaxdp.DenseMDP(p, r, 0.9), np.array([[3, 0, 6, 1, 5, 2, 4], range(STATES)])
    for size in (1, 3):
        solution = jaxdp.async_value_iteration(mdp, orders, block_size=size, theta=0.1, history=2)
        for member, order in enumerate(orders):
            iterates = [np.zeros(STATES)]
            while len(iterates) < 2 or abs(iterates[-1] - iterates[-2]).max() >= 0.1:
                iterates.append(sweep(p, r, 0.9, iterates[-1], order, size))
            np.testing.assert_allclose(solution.history[member], iterates[:3])
            np.testing.assert_allclose(solution.values[member], iterates[-1])
            assert solution.iterations[member] == len(iterates) - 1


def test_rounding_does_not_keep_a_cycle_oscillating():
    cycle = np.roll(np.eye(5), 1, axis=1)[:, None]
    rewards = 1e6 * np.random.default_rng(0).random((4, 5, 1))
    assert jaxdp.async_value_iteration(jaxdp.DenseMDP(cycle, rewards, 0.999)).converged.all()


def test_a_long_row_sees_the_new_values():
    matrix = scipy.sparse.eye(300, k=1).tolil()
    matrix[150], matrix[299] = 1 / 300, 1 / 300
    rewards = np.random.default_rng(0).random((300, 1))
    mdp = jaxdp.SparseMDP.from_scipy(matrix.tocsr(), rewards, 0.9)
    solution = jaxdp.async_value_iteration(mdp, theta=100)
    expected = sweep(matrix.toarray()[:, None], rewards, 0.9, np.zeros(300), np.arange(300))
    np.testing.assert_allclose(solution.values, expected)


def test_real_time_is_honest_about_states_that_it_never_reached():
    def step(state, action, params):
        # State 0 leads to the costly state 1 once in a million steps; state 2 stands apart.
        successors = jnp.where(state == 0, jnp.arange(2), state)
        return successors, np.array([1 - 1e-6, 1e-6]), jnp.array([1.0, -1000.0, -5.0])[state]

    mdp = jaxdp.FunctionMDP(step, 3, 1, 0.9)
    exact = np.array([(1 - 0.9e-6 * 1e4) / (1 - 0.9 * (1 - 1e-6)), -1e4, -50])
    solve = jax.jit(lambda start: jaxdp.async_value_iteration(mdp, start=start))
    solution = jax.tree.map(np.asarray, solve(0))
    np.testing.assert_allclose(solution.values[:2], exact[:2], rtol=0, atol=1e-6)
    assert 50 < abs(solution.values[2] - exact[2]) <= solution.error_bound
    assert solve(3).status == jaxdp.Status.INVALID


@pytest.mark.slow
@pytest.mark.parametrize("mode", [{}, {"start": 10}])
def test_an_undiscounted_gambler_does_not_stall_on_a_stake_of_nothing(mode):
    mdp = problems.gambler(20, min_stake=0)
    solution = jaxdp.async_value_iteration(mdp, **mode)
    error = abs(solution.values[[5, 10, 15]] - [0.16, 0.4, 0.64]).max()
    assert error <= solution.error_bound <= 1e-6
    assert solution.error_bound > 0 and (solution.policy[1:-1] > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "given"), [(np.float32, False), (np.float64, True)])
def test_action_values_are_within_the_bound(dtype, given):
    mdp, exact, values = varied_batch(dtype)
    (p, r, discount), policy = exact, np.ones(STATES, int) if given else None
    if given:
        values = reference.policy_values(*exact, policy)
    q = r + discount[:, None, None] * (p * values[:, None, None, :]).sum(-1)
    solution = jaxdp.q_value_iteration(mdp, policy)

    found, allowed = np.asarray(solution.q), np.asarray(mdp.feasible)
    np.testing.assert_array_equal(found != -np.inf, allowed)
    q, found = np.where(allowed, q, 0), np.where(allowed, found, 0)
    beyond = np.where(abs(q) > abs(values).max(-1)[:, None, None], np.finfo(dtype).eps * abs(q), 0)
    assert ((abs(found - q) - beyond).max((1, 2)) <= np.asarray(solution.error_bound)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": [0, 0, 1]}, "leaves out state 2"),
        ({"order": [0, 1]}, "must be"),
        ({"order": "backwards"}, "'random' or 'prioritised'"),
        ({"start": 3}, "from 0 to 2"),
        ({"start": [0.5, 0.5, 0]}, "state numbers"),
        ({"start": 0, "theta": 0.1}, "apply to sweeps"),
        ({"block_size": 0}, "block_size"),
        ({"history": -1}, "history"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.async_value_iteration(problems.forest(), **options)


def test_a_constant_error_does_not_have_to_fade_sweep_by_sweep():
    p, r = reference.random_tables(0, (), 40, 3)
    solution = jaxdp.async_value_iteration(jaxdp.DenseMDP(p, r, 0.999))
    error = abs(solution.values - reference.optimal_values(p, r, 0.999)).max()
    assert error <= solution.error_bound <= 1e-6
    assert solution.iterations < 100  # plain sweeps need about 10,000
