"""Estimating a model, exploring, and the loop that joins them."""

import pickle

import gymnasium
import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import learning, problems
from jaxdp.learning import (
    Boltzmann,
    CountBonus,
    EpsilonGreedy,
    Experience,
    Greedy,
    estimate_mdp,
    learn,
    learn_live,
)
from tests.reference import policy_values

RECORDS = {
    "states": [0, 0, 0, 0, 1],
    "actions": [0, 0, 0, 0, 1],
    "rewards": [1.0, 2.0, 3.0, 6.0, -1.0],
    "next_states": [1, 1, 2, -1, 1],
    "ended": [False, False, False, True, False],
}
SIZES = {"num_states": 3, "num_actions": 2, "discount": 0.9}


def test_the_estimate_is_the_frequencies():
    expected = np.full((3, 2, 3), 1 / 3)
    expected[0, 0], expected[1, 1] = [0, 2 / 4, 1 / 4], [0, 1, 0]
    plain = estimate_mdp(**RECORDS, **SIZES, untried="uniform").to_dense()
    np.testing.assert_allclose(plain.transitions, expected)
    np.testing.assert_allclose(plain.rewards, [[3, 0], [0, -1], [0, 0]])
    expected[0, 0], expected[1, 1] = [1 / 7, 3 / 7, 2 / 7], [1 / 4, 2 / 4, 1 / 4]
    smoothed = estimate_mdp(**RECORDS, **SIZES, smoothing=1, untried="uniform")
    np.testing.assert_allclose(smoothed.to_dense().transitions, expected)

    run = jaxdp.simulate(smoothed, [0, 0, 0], 0, steps=1, episodes=20_000, record="states")
    np.testing.assert_allclose(np.bincount(run.states[1] + 1) / 20_000 * 7, [1, 1, 3, 2], atol=0.1)


def test_untried_actions_are_forbidden_where_another_was_tried():
    never = -np.inf
    assert estimate_mdp(**RECORDS, **SIZES).rewards.tolist() == [[3, never], [never, -1], [0, 0]]
    masked = estimate_mdp(**RECORDS, **SIZES, feasible=[[0, 1], [1, 1], [1, 0]])
    assert masked.rewards.tolist() == [[never, 0], [never, -1], [0, never]]
    solution = jaxdp.solve(estimate_mdp(**RECORDS, **SIZES))
    assert solution.policy[1] == 1 and solution.values[1] == pytest.approx(-10, abs=1e-5)
    with pytest.raises(ValueError, match="'forbid' or 'uniform'"):
        estimate_mdp(**RECORDS, **SIZES, untried="allow")


def test_an_estimate_is_a_table_like_any_other(tmp_path):
    estimate = estimate_mdp(**RECORDS, **SIZES, terminal=[0, 0, 1]).replace(discount=0.5)
    # A terminal state needs no entry in a policy. v(1) = -1 / (1 - γ), and v(0) = 3 + γ v(1) / 2.
    values = jaxdp.evaluate_policy(estimate, {0: 0, 1: 1}, method="iterative").values
    np.testing.assert_allclose(values, [2.5, -2, 0], atol=1e-6)
    with pytest.raises(TypeError, match="to_sparse"):
        jaxdp.save(tmp_path / "file", estimate)


def test_a_bonus_lowers_a_cost():
    counts = Experience(1, 3, minimize=True).add(0, [0, 1], [5.0, 2.0], 0)
    solution = jaxdp.solve(counts.to_mdp(0.9, bonus=1.0))
    assert solution.policy[0] == 1 and solution.values[0] == pytest.approx(10, abs=1e-5)


def test_costs_and_rewards_do_not_mix():
    with pytest.raises(ValueError, match="rewards with one of costs"):
        Experience(3, 2) + Experience(3, 2, minimize=True)
    with pytest.raises(ValueError, match="holds costs"):
        costs = Experience(16, 4, minimize=True)
        learn_live(gymnasium.make("FrozenLake-v1"), 0.9, steps=1, experience=costs)


def test_counts_add_up():
    empty = one_by_one = Experience(3, 2)
    for record in zip(*RECORDS.values(), strict=True):
        one_by_one = one_by_one.add(*record)
    pooled = pickle.loads(pickle.dumps(one_by_one)) + empty.add(**RECORDS).add([], [], [], [])
    assert not empty.visits.any()
    assert pooled.visits.tolist() == [[8, 0], [0, 2], [0, 0]]
    assert pooled.endings[0, 0] == 2 and pooled.transitions[0, 1] == 4
    assert pooled.to_mdp(0.9).rewards[0, 0] == 3


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("states", 3),
        ("states", 0.5),
        ("actions", -1),
        ("rewards", np.inf),
        ("next_states", -1),
        ("next_states", np.nan),
        ("ended", 2),
    ],
)
def test_a_bad_record_is_named(field, value):
    column = list(RECORDS[field])
    column[2] = value
    with pytest.raises(ValueError, match=f"record 2 has .*{value}"):
        estimate_mdp(**RECORDS | {field: column}, **SIZES)


def test_a_large_smoothed_estimate_stays_sparse_and_solves():
    size, smoothing, generator = 100_000, 1e-5, np.random.default_rng(0)
    # One pair has thousands of successors, and most have none.
    states = np.concatenate([generator.integers(size, size=50_000), np.zeros(5000, int)])
    actions, reached = generator.integers(2, size=55_000), generator.integers(size, size=55_000)
    rewards = generator.normal(size=55_000)
    mdp = (
        Experience(size, 2)
        .add(states, actions, rewards, reached)
        .to_mdp(0.9, smoothing=smoothing, untried="uniform")
    )
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 15e6

    values = jaxdp.solve(mdp).values
    pairs = 2 * states + actions
    visits = np.bincount(pairs, minlength=2 * size)
    ahead = np.bincount(pairs, values[reached], 2 * size) + smoothing * values.sum()
    q = np.bincount(pairs, rewards, 2 * size) / np.maximum(visits, 1)
    q += 0.9 * ahead / (visits + smoothing * size)
    np.testing.assert_allclose(q.reshape(size, 2).max(1), values, atol=2e-6)


def test_exploration_probabilities():
    q, feasible = np.array([1.0, 9.0, 1.0, 0.0]), [True, False, True, True]
    weights = np.exp([0.5, -np.inf, 0.5, 0])
    for rule, expected in [
        (Greedy(), [0.5, 0, 0.5, 0]),
        (CountBonus(2), [0.5, 0, 0.5, 0]),
        (EpsilonGreedy(0.3), [0.45, 0, 0.45, 0.1]),
        (EpsilonGreedy(0.9, half_life=10, final=0.1), [0.45, 0, 0.45, 0.1]),
        (Boltzmann(2), weights / weights.sum()),
        (Boltzmann(1e-9), [0.5, 0, 0.5, 0]),
        (Boltzmann([np.inf, 1e-9]), [[1 / 3, 0, 1 / 3, 1 / 3], [0.5, 0, 0.5, 0]]),
    ]:
        np.testing.assert_allclose(rule.probabilities(q, 20, feasible), expected)
    np.testing.assert_allclose(CountBonus(2).bonus(np.array([[0, 3]])), [[2, 1]])
    with pytest.raises(ValueError, match="no action is feasible"):
        Greedy().probabilities(q, feasible=[False] * 4)
    for rule, value in [(EpsilonGreedy, 1.5), (Boltzmann, 0), (CountBonus, np.nan)]:
        with pytest.raises(ValueError, match=f"is {value}"):
            rule(value)


@pytest.mark.slow
def test_only_explorers_find_the_far_reward():
    rewards = {"hole_reward": 1, "goal_reward": 10, "step_reward": -0.02}
    mdp = problems.grid_world(["HS....", ".###..", "...#.G"], discount=0.95, **rewards)
    rules = [Greedy(), EpsilonGreedy(1.0, half_life=2000), Boltzmann(1.0), CountBonus(1.0)]
    seeds = np.arange(60)[:, None]
    learned = learn(mdp, 1, steps=2000, exploration=rules, replan_every=10, seed=seeds)
    values = learned.values[..., 1]
    assert np.isclose(values[:, 0], 0.98).mean() > 0.65
    best = 10 * 0.95**5 - 0.02 * (0.95 ** np.arange(6)).sum()
    assert (np.isclose(values[:, 1:], best).mean(0) > 0.9).all()


def test_the_loop_learns_a_ragged_model_and_respects_feasible():
    # Action 0 pays 1 and scatters; action 1 pays 100 but is allowed only in state 2.
    overflow = [[0, 0, 1, 0.3], [0, 0, 2, 0.2]]
    chances = np.array([[0.5, 1], [0.75, 1], [1, 1]])[..., None]
    feasible = np.array([[1, 0], [1, 0], [1, 1]], bool)
    mdp = jaxdp.SparseMDP(
        np.zeros((3, 2, 1), int),
        chances,
        [[1, 100]] * 3,
        0.5,
        overflow=overflow,
        feasible=feasible,
        episodic=True,
    )
    options = {"steps": 40_500, "replan_every": 10_000, "planner": jaxdp.value_iteration}
    learned = learn(mdp, 0, episode_steps=3, **options)
    chain = np.array([[0.5, 0.3, 0.2], [0.75, 0, 0], [1, 0, 0]])
    exact = np.linalg.solve(np.eye(3) - 0.5 * chain, [1, 1, 100])
    np.testing.assert_allclose(learned.values, exact, rtol=0.05)
    assert learned.policy.tolist() == [0, 0, 1] and not learned.visits[~feasible].any()
    assert learned.steps.tolist() == [10_000, 20_000, 30_000, 40_000, 40_500]
    assert learned.visits.sum() == 40_500 and learned.episodes.sum() >= 40_500 // 3
    earned = learned.mean_rewards @ np.diff(learned.steps, prepend=0)
    assert earned == pytest.approx((learned.visits * [1, 100]).sum())

    with pytest.raises(jaxdp.ConvergenceError, match="planning failed"):
        learn(mdp.replace(rewards=[[1e308, 1e308]] * 3), 0, episode_steps=3, **options)


def test_a_live_environment():
    env = gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=20)
    learned = learn_live(env, 0.9, steps=1500, exploration=CountBonus(0.5), replan_every=20)
    assert learned.values[0] == pytest.approx(0.9**5, abs=1e-5)
    assert learned.experience.endings[0].sum() == 0  # being cut off is no ending
    with pytest.raises(ValueError, match="observation space must be Discrete"):
        learn_live(gymnasium.make("CartPole-v1"), 0.9, steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, pytest.param(-1, marks=pytest.mark.slow)])
def test_a_log_gives_a_guarantee_that_its_estimate_does_not(sign):
    # In state 0, action 0 pays more but may fall into state 1. Action 2 is never tried.
    p = np.zeros((2, 3, 2))
    p[0], p[1, :, 1] = [[0.98, 0.02], [1, 0], [0, 1]], 1
    r, rng = np.array([[0.65, 0.6, 0], [0, 0, 0]]), np.random.default_rng(0)
    hopeful = 0
    for count in [20] * 20 + [500_000]:
        actions = rng.integers(2, size=count)
        reached = (rng.random(count) < p[0, actions, 1]).astype(int)
        paid = sign * (rng.random(count) < r[0, actions]).astype(float)
        log = learning.Experience(2, 3, minimize=sign < 0).add(0, actions, paid, reached)
        safe = learning.solve_with_confidence(log, 0.9, reward_range=sorted([0, sign]))
        truth = policy_values(p, r, 0.9, safe.policy)
        assert (sign * safe.values <= truth + 2 * safe.error_bound).all()
        hopeful += sign * jaxdp.solve(log.to_mdp(0.9)).values[0] > 6.1
    assert hopeful > 5
    assert safe.policy[0] == 1 and sign * safe.values[0] > 0.9 * truth[0]


def test_radii_follow_the_published_bound():
    log = learning.Experience(3, 1).add(0, 0, 0.0, [1] * 60 + [2] * 39).add(0, 0, 0.0, -1, True)
    for most, given in (4, None), (3, 3):
        radius, *untried = log.l1_radii(0.9, max_outcomes=given).ravel()
        assert np.isclose(2**most * np.exp(-100 * radius**2 / 2), 0.1 / 3 / (100 * 101))
        assert untried == [2, 2]
    for given, message in [
        ({"max_outcomes": 2}, "a pair with 3 outcomes"),
        ({"confidence": 95}, "between 0 and 1"),
        ({"reward_range": (1, 2)}, "outside reward_range"),
        ({"reward_range": (1, 0)}, "least, most"),
        ({"episodic": False}, "ended an episode"),
    ]:
        with pytest.raises(ValueError, match=message):
            learning.solve_with_confidence(log, 0.9, **{"reward_range": (0, 1)} | given)
