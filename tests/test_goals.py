"""Reaching a goal, dead ends and relative errors, through the public functions."""

import functools
import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg

import jaxdp
from jaxdp import Status, problems
from tests import reference
from tests.test_ordered import earned

STATES, ACTIONS, MEMBERS = 5, 2, 40
# A limit on iterations keeps a small model in the loop that traced models use.
BOTH_PATHS = pytest.mark.parametrize("limit", [None, 10**6])


@functools.cache
def tables():
    """Rows that leak, loops that are free, forbidden actions, and two random masks."""
    rng, shape = np.random.default_rng(5), (MEMBERS, STATES, ACTIONS)
    p, r = reference.random_tables(1, (MEMBERS,), STATES, ACTIONS, rng.integers(1, 3, (*shape, 1)))
    p *= np.where(rng.random(shape) < 0.1, 0.5, 1)[..., None]
    r = -abs(r) * (rng.random(shape) < 0.5)
    r[..., 1][rng.random(shape[:2]) < 0.2] = -np.inf
    return p, r, rng.random(shape[:2]) < 0.25, rng.random(shape[:2]) < 0.15


def assert_optimal(solution, sign, rewards, terminal, ends, must_end):
    """Against every policy in exact fractions. ``ends`` includes a state for leaks."""
    for member, (p, r) in enumerate(zip(tables()[0], rewards, strict=True)):
        model = [[] for _ in range(STATES + 1)]
        for state, action in np.argwhere(np.isfinite(r) & ~terminal[member, :, None]):
            row = {t: Fraction(x) for t, x in enumerate(p[state, action]) if x}
            leak = {STATES: 1 - sum(row.values())} if sum(row.values()) < 0.9 else {}
            model[state].append((r[state, action], row | leak))
        totals = functools.partial(earned, model, ends=ends[member], must_end=must_end)
        policies = itertools.product(*(range(max(1, len(actions))) for actions in model))
        best = np.max([totals(policy)[0][:-1] for policy in policies], 0)
        values, bound = sign * solution.values[member], Fraction(solution.error_bound[member])
        for value, exact, got in zip(
            values, best, totals(solution.policy[member])[0], strict=False
        ):
            if exact == -np.inf:
                assert value == exact
            else:
                assert abs(Fraction(value) - exact) <= bound and exact - got <= 2 * bound


@pytest.mark.slow
@BOTH_PATHS
@pytest.mark.parametrize("sign", [1, -1])
def test_reach_probability_against_exact_fractions(sign, limit):
    p, r, goal, avoid = tables()
    mdp = jaxdp.DenseMDP(p, -r, 0.5, episodic=True, minimize=True)
    solution = jaxdp.reach_probability(mdp, goal, avoid, sign < 0, max_iterations=limit)
    ends = np.pad(sign * goal, [(0, 0), (0, 1)]).tolist()
    assert_optimal(solution, sign, np.where(np.isinf(r), r, 0), goal | avoid, ends, False)


@pytest.mark.slow
@BOTH_PATHS
def test_shortest_path_against_exact_fractions(limit):
    p, r, goal, terminal = tables()
    mdp = jaxdp.DenseMDP(p, -r, 0.5, terminal=terminal, episodic=True, minimize=True)
    solution = jaxdp.shortest_path(mdp, goal, max_iterations=limit)
    assert 0.2 < np.isinf(solution.values).mean() < 0.8
    ends = np.where(np.pad(goal, [(0, 0), (0, 1)]), 0, -np.inf)
    assert_optimal(solution, -1, r, goal | terminal, ends, True)


def walk(size, up):
    """A step down or up, until state 0."""
    xp = jnp if isinstance(up, jax.Array) else np
    successors = (np.arange(size)[:, None, None] + [-1, 1]).clip(0, size - 1)
    chances = xp.broadcast_to(xp.array([1 - up, up]), (size, 1, 2))
    return jaxdp.SparseMDP(successors, chances, [[-1]] * size, 1.0, terminal=np.arange(size) == 0)


def test_rtol_proves_the_digits_of_a_tiny_chance():
    solution = jaxdp.reach_probability(walk(50, 1 / 3), np.arange(50) == 49, rtol=[1e-6, 1e-10])
    exact = (2.0 ** np.arange(50) - 1) / (2.0**49 - 1)
    assert exact[1] < 2e-15
    np.testing.assert_allclose(solution.values[0], exact, rtol=1e-6)
    np.testing.assert_allclose(solution.values[1], exact, rtol=1e-10)


@pytest.mark.parametrize("discount", [0.0, 0.3, 0.999])
def test_rtol_with_a_discount_and_a_stochastic_policy(discount):
    p, r = reference.random_tables(2, (), 6, 3, 2)
    mdp, policy = jaxdp.DenseMDP(p, abs(r), discount), np.full((6, 3), 1 / 3)
    exact = np.linalg.solve(np.eye(6) - discount * p.mean(1), abs(r).mean(1))
    np.testing.assert_allclose(jaxdp.evaluate_policy(mdp, policy, rtol=1e-9).values, exact, 1e-9)
    best = jaxdp.solve(mdp, rtol=1e-9).values
    np.testing.assert_allclose((abs(r) + discount * p @ best).max(1), best, 2e-9)


def test_rtol_is_refused_where_it_cannot_be_proved():
    with pytest.raises(ValueError, match="pass tol instead"):
        jaxdp.value_iteration(problems.forest(), rtol=1e-6)


@pytest.mark.slow
def test_the_derivative_of_a_chance_under_jit():
    def chance(up):
        return jaxdp.reach_probability(walk(3, up), [False, False, True]).values[1]

    value, slope = jax.jit(jax.value_and_grad(chance))(0.3)
    np.testing.assert_allclose([value, slope], [0.3, 1], 1e-4)


@pytest.mark.slow
def test_action_values_and_policies_that_risk_a_dead_end():
    start, goal, trap = [[0, 1, 0], [0, 0.5, 0.5]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2
    mdp = jaxdp.DenseMDP([start, goal, trap], [[-3, -1], [0, 0], [-1, -1]], 1.0)
    np.testing.assert_allclose(jaxdp.q_value_iteration(mdp).q[0], [-3, -np.inf])
    assert jaxdp.evaluate_policy(mdp, [1, 0, 0]).values.tolist() == [-np.inf, 0, -np.inf]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "chance"), [(np.float32, 1e-39), (np.float64, 1e-310)])
def test_a_subnormal_chance_is_a_way_to_the_goal(dtype, chance):
    p, r = np.array([[[1, chance]], [[0, 1]]], dtype), np.array([[[0, 1]], [[0, 0]]], dtype)
    mdp = jaxdp.DenseMDP(p, r, 1.0, terminal=[False, True], reward_per="transition")
    solution = jaxdp.solve(mdp)
    assert abs(solution.values[0] - 1) <= solution.error_bound < 1e-6
    if dtype == np.float64:
        looped = jaxdp.solve(mdp, max_iterations=100, throw=False)
        assert not abs(looped.values[0] - 1) > looped.error_bound


def test_a_time_limit_leaves_a_policy_and_no_false_bound():
    mdp = walk(6000, 0.4)
    with pytest.warns(RuntimeWarning, match="ran out of time"):
        solution = jaxdp.solve(mdp, time_limit=0)
    assert solution.status == Status.TIME_LIMIT and solution.error_bound == np.inf
    assert not solution.policy.any()
    np.testing.assert_allclose(jaxdp.value_iteration(mdp).values[:100], -5 * np.arange(100))


def test_a_goal_must_be_a_mask():
    with pytest.raises(ValueError, match="goal must be a mask"):
        jaxdp.shortest_path(walk(3, 0.5), [2])


def test_a_goal_may_be_named():
    labels = jaxdp.Labels("abc", ["go"], {"top": np.array([False, False, True])})
    mdp = walk(3, 0.25).with_labels(labels)
    for goal in "top", {"c": True}:
        np.testing.assert_allclose(jaxdp.reach_probability(mdp, goal).values, [0, 0.25, 1])
    with pytest.raises(ValueError, match=r"\['top'\]"):
        jaxdp.shortest_path(mdp, "bottom")


def test_only_some_members_of_a_batch_are_undiscounted():
    mdp = walk(40, 0.0).replace(discount=[[0.5], [1.0], [0.9]])
    values = jaxdp.solve(mdp, tol=[1e-8, 1e-9]).values
    exact = [-np.cumsum(np.r_[0, discount ** np.arange(39)]) for discount in (0.5, 1.0, 0.9)]
    np.testing.assert_allclose(values, np.stack([exact, exact], 1), atol=1e-8)


@pytest.mark.slow
def test_a_large_slippery_lake():
    cells = np.where(np.random.default_rng(0).random((60, 60)) < 0.1, "H", ".")
    cells[0, 0], cells[-1, -1] = ".", "G"
    lake = problems.grid_world(cells, slip=2 / 3, discount=1.0, sparse=True)
    goal, solution = np.arange(3600) == 3599, jaxdp.solve(lake)
    assert solution.error_bound <= 1e-6 and solution.values[0] > 0.9
    # The policy's own chances, by a factorisation that shares nothing with the solver.
    taken = np.arange(3600), solution.policy
    chances = lake.probabilities[taken] * (solution.values > 0)[:, None]
    places = np.arange(3600).repeat(chances.shape[1]), lake.successors[taken].ravel()
    moves = sparse.csc_array((chances.ravel(), places), shape=(3600, 3600))
    earns = linalg.spsolve(sparse.eye_array(3600, format="csc") - moves, moves @ goal)
    np.testing.assert_allclose(solution.values, earns, atol=1e-6)


def test_goals_in_continuous_time():
    # State 0 leaves at rate 1 for state 1 and at rate 3 for state 2, and costs 8 a unit of time.
    rates = np.array([[[0.0, 1, 3]], [[0, 0, 0]], [[0, 0, 0]]])
    mdp = jaxdp.from_rates(rates, [[8.0], [0], [0]], 0.5, minimize=True)
    np.testing.assert_allclose(jaxdp.reach_probability(mdp, [0, 1, 0]).values, [0.25, 1, 0])
    np.testing.assert_allclose(jaxdp.shortest_path(mdp, [0, 1, 1]).values, [2, 0, 0])


@pytest.mark.parametrize("minimize", [False, True])
def test_the_values_of_dead_ends_can_be_passed_back(minimize):
    # State 0 can pay 3 to finish, or 1 to risk the trap at state 2, whose action 0 is forbidden.
    moves = np.array([[[0, 0.5, 0.5], [0, 1, 0]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2])
    sign = 1 if minimize else -1
    rewards = sign * np.array([[1, 3], [0, 0], [np.inf, 1]])
    mdp = jaxdp.DenseMDP(moves, rewards, 1.0, minimize=minimize)
    values = sign * np.array([3, 0, np.inf])
    assert np.allclose(jaxdp.solve(mdp, initial_values=values).values, values)
    assert np.array_equal(jaxdp.bellman_backup(mdp, values), values)
    assert np.array_equal(jaxdp.q_values(mdp, values)[0], sign * np.array([np.inf, 3]))
    assert jaxdp.greedy_policy(mdp, values).tolist() == [1, 0, 1]
    assert jax.jit(lambda v: jaxdp.greedy_policy(mdp, v))(values).tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match="dead end"):
        jaxdp.q_values(mdp, -values)


def test_the_derivative_of_a_chance_beside_an_unmarked_absorbing_state():
    def chance(p):
        # Win with p, lose with 0.2, or else try again: p / (p + 0.2).
        moves = jax.numpy.eye(3).at[0].set([0.8 - p, p, 0.2])[:, None]
        mdp = jaxdp.DenseMDP(moves, np.zeros((3, 1)), 1.0)
        return jaxdp.reach_probability(mdp, [False, True, False]).values.sum()

    assert np.isclose(jax.grad(chance)(0.3), 0.2 / 0.5**2, rtol=1e-5)
