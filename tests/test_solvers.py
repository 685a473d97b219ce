"""Discounted problems with known answers, through every solver."""

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxdp
from jaxdp import DenseMDP, Status
from tests import reference
from tests.test_bounds import SOLVERS

STAY = np.eye(2)[:, None].repeat(2, 1)
PUTERMAN = np.array([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]]), np.array([[5.0, 10], [-1, -1]])

# Two states and two actions each, so that they make one batch: model, γ, terminal, v*.
SMALL = {
    "Puterman": (*PUTERMAN, 0.95, [0, 0], [-60 / 7, -20]),
    "span 0 after one sweep": (STAY, np.ones((2, 2)), 0.99, [0, 0], [100, 100]),
    "no rewards": (STAY, np.zeros((2, 2)), 0.9, [0, 0], [0, 0]),
    "no future": (*PUTERMAN, 0.0, [0, 0], [10, -1]),
    "forbidden": (STAY, [[-np.inf, -1]] * 2, 0.9, [0, 0], [-10, -10]),
    "terminal row pays": (STAY, np.ones((2, 2)), 0.9, [1, 0], [0, 10]),
    "all terminal": (STAY, np.ones((2, 2)), 0.9, [1, 1], [0, 0]),
    "huge penalty": (STAY, [[-1e10, 1], [2, -1e10]], 0.9, [0, 0], [10, 20]),
    "tiny": (PUTERMAN[0], PUTERMAN[1] * 1e-9, 0.95, [0, 0], [-60e-9 / 7, -20e-9]),
    "huge": (PUTERMAN[0], PUTERMAN[1] * 1e9, 0.95, [0, 0], [-60e9 / 7, -20e9]),
    "long horizon": (STAY, np.ones((2, 2)), 0.99999, [0, 0], [1e5, 1e5]),
}


def small_batch(dtype=np.float64):
    p, r, discount, terminal, values = map(np.array, zip(*SMALL.values(), strict=True))
    terminal = terminal.astype(bool)
    return DenseMDP(p.astype(dtype), r.astype(dtype), discount, terminal=terminal), values


@pytest.mark.parametrize("solver", SOLVERS)
def test_small_cases(solver):
    mdp, expected = small_batch()
    solution = solver(mdp)
    np.testing.assert_allclose(solution.values, expected, rtol=3e-6)
    policies = dict(zip(SMALL, solution.policy.tolist(), strict=True))
    assert policies["tiny"][0] == policies["huge"][0] == policies["Puterman"][0] == 0
    assert policies["huge penalty"] == [1, 0]
    assert policies["forbidden"] == [1, 1]


@pytest.mark.parametrize("discount", [0.999, 0.99999])
def test_one_state_in_float32(discount):
    mdp = DenseMDP(np.ones((1, 1, 1), np.float32), np.ones((1, 1), np.float32), discount)
    exact = 1 / (1 - discount)
    solution = jaxdp.value_iteration(mdp)
    assert abs(float(solution.values[0]) - exact) <= solution.error_bound <= 1e-4 * exact
    stalled_short = jaxdp.value_iteration(mdp, theta=1e-10)
    assert 0 < abs(float(stalled_short.values[0]) - exact) <= stalled_short.error_bound


def test_theta_is_the_textbook_rule():
    p, r = PUTERMAN
    values, count, delta = np.zeros(2), 0, np.inf
    while delta >= 0.01:
        new = (r + 0.95 * p @ values).max(1)
        values, count, delta = new, count + 1, abs(new - values).max()
    solution = jaxdp.value_iteration(DenseMDP(p, r, 0.95), theta=0.01)
    assert solution.iterations == count
    np.testing.assert_allclose(solution.values, values, rtol=1e-13)


def test_missed_tolerance_raises_with_the_result():
    mdp, _ = small_batch()
    with pytest.raises(jaxdp.ConvergenceError, match=r"members \(0, .*max_iterations") as caught:
        jaxdp.value_iteration(mdp, max_iterations=1)
    solution = caught.value.solution
    assert (solution.iterations == 1).all()
    assert solution.status[:2].tolist() == [Status.MAX_ITERATIONS, Status.CONVERGED]


def test_unreachable_tolerance_stalls_promptly():
    with pytest.raises(jaxdp.ConvergenceError, match="rounding") as caught:
        jaxdp.value_iteration(DenseMDP(*PUTERMAN, 0.95), tol=1e-20)
    assert caught.value.solution.iterations < 100


@pytest.mark.parametrize("solver", [jaxdp.solve, jaxdp.value_iteration])
def test_starting_at_the_answer_ends_at_once(solver):
    start = np.array([-60 / 7, -20])
    assert solver(DenseMDP(*PUTERMAN, 0.95), initial_values=start).iterations == 1
    assert start.tolist() == [-60 / 7, -20]


def test_policy_iteration_keeps_tied_actions():
    mdp = DenseMDP(STAY, [[1, 1], [np.nextafter(1, 2), 1]], 0.9)
    assert jaxdp.policy_iteration(mdp, initial_policy=[1, 1]).policy.tolist() == [1, 1]


@pytest.mark.slow
def test_large_slowly_mixing_models():
    """Too large for LU: a ring to walk around, with one paying state."""
    size, discount = 3000, 0.999
    states = np.arange(size)
    successors = ((states[:, None] + [-1, 1]) % size)[..., None]
    rewards = np.repeat((states == 0)[:, None], 2, 1) * 1.0
    mdp = jaxdp.SparseMDP(successors, np.ones((size, 2, 1)), rewards, discount)
    expected = discount ** np.minimum(states, size - states) / (1 - discount**2)
    for solver in (jaxdp.solve, jaxdp.policy_iteration):
        solution = solver(mdp)
        assert abs(solution.values - expected).max() <= solution.error_bound <= 1e-6


def test_operators():
    p, r = reference.random_tables(0, (4,), 5, 3)
    mdp, values = DenseMDP(p, r, 0.9), np.arange(5.0)
    q = r + 0.9 * p @ values
    np.testing.assert_allclose(jaxdp.q_values(mdp, values), q)
    np.testing.assert_allclose(jaxdp.bellman_backup(mdp, values), q.max(-1))
    np.testing.assert_array_equal(jaxdp.greedy_policy(mdp, values), q.argmax(-1))
    np.testing.assert_allclose(jaxdp.bellman_backup(mdp, values, [2] * 5), q[..., 2])
    np.testing.assert_allclose(jaxdp.bellman_backup(mdp, values, np.ones((5, 3)) / 3), q.mean(-1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: jaxdp.solve(m, tol=0), "tol must be positive"),
        (lambda m: jaxdp.solve(m, tolerance=1), "unexpected keyword 'tolerance'"),
        (lambda m: jaxdp.solve([m, m]), "jaxdp.stack"),
        (lambda m: jaxdp.solve(m, max_iterations=0), "at least 1"),
        (lambda m: jaxdp.solve(m, initial_values=[0, np.nan]), "at state 1 is nan"),
        (lambda m: jaxdp.solve(m, initial_values=[0, 0, 0]), r"must be \[\.\.\., S\]"),
        (lambda m: jaxdp.value_iteration(m, tol=1, theta=1), "not both"),
        (lambda m: jaxdp.evaluate_policy(m, [1, 2]), "at state 1 is 2"),
        (lambda m: jaxdp.evaluate_policy(m, [0.0, 1.0]), "integer actions"),
        (lambda m: jaxdp.evaluate_policy(m, [[0, 1.0], [0.5, 0.4]]), "at state 1.*sum to 1"),
        (lambda m: jaxdp.evaluate_policy(m, [0, 1]), "action 0 at state 0, where it is not"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(DenseMDP(STAY, [[-np.inf, 1], [1, 1]], 0.9))


def test_invalid_traced_policy_gives_nan():
    mdp = DenseMDP(*PUTERMAN, 0.95)
    values = jax.vmap(lambda policy: jaxdp.evaluate_policy(mdp, policy).values)
    result = np.asarray(values(np.array([[0, 0], [0, 2]])))
    np.testing.assert_allclose(result[0], [-60 / 7, -20], atol=1e-6)
    assert np.isnan(result[1]).all()


def test_a_few_very_long_rows():
    p, r = reference.random_tables(3, (), 300, 2, branching=2)
    p[::37, 0] = np.random.default_rng(0).dirichlet(np.ones(300), 9)
    matrix = scipy.sparse.csr_array(p.reshape(600, 300))
    mdp = jaxdp.SparseMDP.from_scipy(matrix, r + 2 * (p > 0).all(-1), 0.95)
    assert mdp.overflow is not None
    solution = jaxdp.solve(mdp)
    expected = reference.optimal_values(p, np.asarray(mdp.rewards), 0.95)
    assert abs(solution.values - expected).max() <= solution.error_bound <= 1e-6


def test_rounding_does_not_keep_a_periodic_chain_swinging():
    mdp = DenseMDP(STAY[::-1], [[1.0, 1.0], [-0.7, -0.7]], 0.999)
    expected = np.array([1 - 0.7 * 0.999, 0.999 - 0.7]) / (1 - 0.999**2)
    solution = jaxdp.value_iteration(mdp, tol=2e-11)
    assert abs(solution.values - expected).max() <= solution.error_bound


def test_a_maze_whose_moves_are_a_few_offsets():
    mdp = jaxdp.problems.maze(18, 18, discount=0.999)
    assert mdp.fastest_form() is not mdp
    dense = mdp.to_dense()
    p, r = reference.effective(dense.transitions, dense.rewards, np.asarray(dense.terminal))
    solution = jaxdp.solve(mdp)
    own = reference.policy_values(p, r, 0.999, solution.policy)
    assert abs(solution.values - own).max() <= solution.error_bound <= 1e-6
    assert ((r + 0.999 * p @ own).max(-1) - own).max() < 2e-6
