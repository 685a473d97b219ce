import pickle
import types
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from gymnasium.utils.env_checker import check_env

import jaxdp


def reference_values(env, discount):
    """Value iteration straight from the table."""
    table = env.unwrapped.P
    size, count = len(table), len(table[0])
    listed = [(s * count + a, *entry) for s in table for a in table[s] for entry in table[s][a]]
    rows, probabilities, successors, rewards, terminated = map(np.array, zip(*listed, strict=True))
    values = np.zeros(size)
    for _ in range(int(np.log(1e-11) / np.log(discount))):
        returns = rewards + discount * ~terminated * values[successors]
        values = np.bincount(rows, probabilities * returns).reshape(size, count).max(1)
    return values


def with_table(table):
    return types.SimpleNamespace(P=table)


AT_THE_START = [
    ("FrozenLake-v1", 0.99, 0.542025932),
    ("FrozenLake8x8-v1", 0.99, 0.414640362),
    ("CliffWalking-v1", 0.9, -7.458134172),
    ("Taxi-v4", 0.9, -1.263323099),
]


def test_a_mixed_batch_has_the_values_of_each_table_in_every_state():
    names, discounts, starts = zip(*AT_THE_START, strict=True)
    envs = [
        *map(gymnasium.make, names),
        gymnasium.make("FrozenLake-v1", desc=generate_random_map(6, seed=0)),
        gymnasium.make("FrozenLake-v1", is_slippery=False, reward_schedule=(5, -3, -1)),
        gymnasium.make("CliffWalking-v1", is_slippery=True),
        gymnasium.make("Taxi-v4", is_rainy=True),
    ]
    discounts = [*discounts, 0.8, 0.85, 0.9, 0.95]
    solution = jaxdp.value_iteration(jaxdp.from_gymnasium(envs, discounts))
    for number, env in enumerate(envs):
        values = solution.values[number, : env.observation_space.n]
        np.testing.assert_allclose(values, reference_values(env, discounts[number]), atol=2e-6)
        if number < len(starts):
            start = env.unwrapped.initial_state_distrib
            assert start @ values == pytest.approx(starts[number], abs=2e-6)


@pytest.mark.parametrize(("name", "discount", "_"), AT_THE_START)
def test_one_environment_satisfies_its_bellman_equation(name, discount, _):
    env = gymnasium.make(name)
    mdp, values = jaxdp.from_gymnasium(env, discount), reference_values(env, discount)
    assert (mdp.num_states, mdp.num_actions) == (env.observation_space.n, env.action_space.n)
    rewards = mdp.rewards
    if mdp.reward_per == "transition":
        rewards = (rewards * mdp.probabilities).sum(-1)
    q = rewards + discount * (mdp.probabilities * values[np.asarray(mdp.successors)]).sum(-1)
    np.testing.assert_allclose(q.max(1), values, atol=1e-8)


def test_the_chance_of_crossing_the_lake():
    mdp = jaxdp.from_gymnasium(gymnasium.make("FrozenLake-v1"), 1.0)
    assert jaxdp.solve(mdp).values[0] == pytest.approx(14 / 17, abs=1e-6)


def test_frozen_lake_keeps_its_successors_and_rewards():
    mdp = jaxdp.from_gymnasium(gymnasium.make("FrozenLake-v1"), 0.9)
    assert np.flatnonzero(mdp.terminal).tolist() == [5, 7, 11, 12, 15]
    assert not mdp.episodic
    assert mdp.successors[14, 2].tolist() == [14, 15, 10]
    assert mdp.rewards[14, 2].tolist() == [0, 1, 0]
    assert mdp.to_dense().transitions[0, 0, 0] == pytest.approx(2 / 3)  # listed twice


def test_a_start_state_that_endings_lead_to_keeps_its_value():
    table = [[[(1.0, 1, 1.0, False)]], [[(0.5, 0, 4.0, True), (0.5, 1, 0.0, False)]]]
    mdp = jaxdp.from_gymnasium(with_table(table), 0.5)
    assert mdp.terminal is None
    assert mdp.to_dense().transitions[:, 0].tolist() == [[0, 1], [0, 0.5]]
    assert jaxdp.q_values(mdp, np.zeros(2))[:, 0].tolist() == [1, 2]
    assert mdp.ending_rewards[:, 0].tolist() == [0, 4]


def test_long_rows_in_a_batch_stay_with_their_members():
    size = 400

    def with_hub(hub):
        table = [[[(1.0, state, 0.0, False)]] for state in range(size)]
        table[hub] = [[(1 / size, state, state, False) for state in range(size)]]
        return with_table(table)

    batch = jaxdp.from_gymnasium([with_hub(3), with_table([[[(1, 0, 0, 1)]]]), with_hub(0)], 0.5)
    assert batch.sweep_entries < 10 * size
    expected = np.stack([np.eye(size), np.zeros((size, size)), np.eye(size)])
    expected[0, 3] = expected[2, 0] = 1 / size
    np.testing.assert_allclose(batch.to_dense().transitions[::2, :, 0], expected[::2])
    rewards = jaxdp.q_values(batch, np.zeros(size))
    np.testing.assert_allclose(rewards[[0, 2], [3, 0], 0], (size - 1) / 2)


def test_unlisted_actions_are_infeasible():
    table = {0: {1: [(1.0, 1, -1.0, True)]}, 1: {}}
    mdp = jaxdp.from_gymnasium(with_table(table), 0.5)
    assert mdp.feasible[0].tolist() == [False, True]
    assert mdp.terminal.tolist() == [False, True]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({0: {0: [(0.9, 0, 0, True)]}}, r"P\[0\]\[0\] .* sum to 0.9"),
        ({0: {0: [(1.5, 0, 0, False), (-0.5, 0, 0, False)]}}, "negative"),
        ({0: {0: [(1, 1, 0, False)]}}, "states are 0 to 0"),
        ({0: {0: [(1, -1, 0, False)]}}, "states are 0 to 0"),
        ({0: {0: [(1, 0, np.nan, False)]}}, "finite"),
        ({0: {0: [(1, 0, 0)]}}, "must list"),
        ({1: {0: [(1, 1, 0, False)]}}, "no state 0"),
        ({0: {"left": [(1, 0, 0, False)]}}, "action 'left'"),
        ({0: {0: [(1, 1, 0, False)]}, 1: {}}, "next state has no actions"),
        ({0: {0: [(1, 0, -np.inf, False)]}}, "like every action"),
        ({0: 1}, "dictionary or list"),
    ],
)
def test_bad_tables_are_refused(table, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.from_gymnasium(with_table(table), 0.9)


def test_a_bare_table_is_an_environment():
    table = [[[(1.0, 1, 2.0, False)]], [[(1.0, 0, 3.0, False)]]]
    keyed = {state: dict(enumerate(actions)) for state, actions in enumerate(table)}
    for form in (table, keyed, list(keyed.values()), np.array(table)):
        assert jaxdp.from_gymnasium(form, 0.9).rewards.tolist() == [[2], [3]]
        assert jaxdp.from_gymnasium([form, with_table(form)], 0.9).batch_shape == (2,)


def test_rounded_probabilities():
    def first_row(row, **options):
        table = {s: {0: [(p, t, 1, False) for t, p in enumerate(row)]} for s in range(3)}
        return jaxdp.from_gymnasium(table, 0.9, **options).to_dense().transitions[0, 0]

    np.testing.assert_allclose(first_row([0.333] * 3), 1 / 3)
    np.testing.assert_allclose(first_row([0.8, 0.2, 1 - 0.8 - 0.2]), [0.8, 0.2, 0])
    with pytest.raises(ValueError, match="normalize=True"):
        first_row([0.33] * 3)
    np.testing.assert_allclose(first_row([0.33] * 3, normalize=True), 1 / 3)


def test_costs_are_minimised():
    table = {0: [[(1, 0, cost, False)] for cost in (5, 1, np.inf)]}
    solution = jaxdp.value_iteration(jaxdp.from_gymnasium(table, 0.9, minimize=True))
    assert solution.policy[0] == 1 and solution.values[0] == pytest.approx(10, abs=1e-5)


def test_dynamics_outside_the_table_are_refused():
    lake = gymnasium.make("FrozenLake-v1")
    with pytest.raises(ValueError, match="fickle_passenger"):
        jaxdp.from_gymnasium(gymnasium.make("Taxi-v4", fickle_passenger=True), 0.9)
    for wrapped in (wrappers.TransformReward(lake, abs), wrappers.StickyAction(lake, 0.5)):
        with pytest.raises(ValueError, match=f"environment 1: .* {type(wrapped).__name__}"):
            jaxdp.from_gymnasium([lake, wrappers.TimeLimit(wrapped, 5)], 0.9)
    with pytest.raises(TypeError, match="no transition table"):
        jaxdp.from_gymnasium(gymnasium.make("CartPole-v1"), 0.9)
    jaxdp.from_gymnasium(gymnasium.Wrapper(wrappers.RecordEpisodeStatistics(lake)), 0.9)


@pytest.fixture(scope="module")
def leaky():
    transitions = [[[0.25, 0.5], [0, 1]], [[1, 0], [0, 1]]]
    return jaxdp.DenseMDP(transitions, [[1, 2], [-np.inf, -3]], 0.9, episodic=True)


def test_environments_pass_the_checker(leaky):
    lake = jaxdp.from_gymnasium(gymnasium.make("FrozenLake-v1"), 0.9)
    function = jaxdp.FunctionMDP(
        lambda s, a, _: ((s + a + np.arange(2)) % 3, np.full(2, 0.5, np.float32), 1.0), 3, 2, 0.9
    )
    for mdp in (lake, leaky, function):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            check_env(jaxdp.to_gymnasium(mdp))


def test_an_environment_draws_outcomes_with_their_rewards():
    env = jaxdp.to_gymnasium(jaxdp.from_gymnasium(gymnasium.make("FrozenLake-v1"), 0.9), start=14)
    env.reset(seed=0)
    steps = [(env.reset(), env.step(2))[1][:3] for _ in range(900)]
    assert set(steps) == {(14, 0, False), (10, 0, False), (15, 1, True)}
    assert steps.count((15, 1, True)) == pytest.approx(300, abs=50)


def test_missing_probability_ends_an_episode(leaky):
    env = jaxdp.to_gymnasium(leaky, start=[1.0, 0.0])
    env.reset(seed=0)
    ended = [(env.reset(), env.step(0))[1][2] for _ in range(800)]
    assert sum(ended) == pytest.approx(200, abs=45)


def test_a_forbidden_action_gains_nothing(leaky):
    env = jaxdp.to_gymnasium(leaky, start=1)
    assert env.reset(seed=0)[1]["action_mask"].tolist() == [0, 1]
    state, reward, *_, info = env.step(0)
    assert (state, reward, info["action"]) == (1, -3, 1)
    with pytest.raises(ValueError, match="actions are 0 to 1"):
        env.step(2)
    with pytest.raises(ValueError, match="not a batch"):
        jaxdp.to_gymnasium(leaky.replace(discount=[0.5, 0.6]))


def test_a_pickled_environment_continues_in_full_precision(leaky):
    env = jaxdp.to_gymnasium(leaky.replace(rewards=np.full((2, 2), 0.1)), start=1)
    env.reset(seed=0)
    assert pickle.loads(pickle.dumps(env)).step(1)[:3] == (1, 0.1, False)


def test_a_minimised_model_pays_minus_its_cost_from_a_labelled_start():
    def outcomes(state):
        return (
            {"go": [(0.5, "far", 2.0), (0.5, "near", 3.0)]}
            if state == "far"
            else {"go": [(1, "far", 7.0)]}
        )

    mdp = jaxdp.from_successors("far", outcomes, 0.9, minimize=True)
    for start in "near", {"near": 1.0}:
        env = jaxdp.to_gymnasium(mdp, start)
        assert env.reset(seed=0)[0] == 1
        assert {env.step(0)[:2] for _ in range(30)} == {(0, -7), (0, -2), (1, -3)}
    with pytest.raises(ValueError, match="names the state 'neer'"):
        jaxdp.to_gymnasium(mdp, "neer")
