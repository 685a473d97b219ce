"""Simulation, occupancy and stationary distributions, against NumPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxdp
from jaxdp import DenseMDP, FunctionMDP, SparseMDP, occupancy, simulate, stationary_distribution

S, A, K, DISCOUNT = 12, 3, 4, 0.9
random = np.random.default_rng(0)
SUCCESSORS = random.permuted(np.tile(np.arange(S), (S, A, 1)), axis=-1)[..., :K]
CHANCES = random.dirichlet(np.ones(K), (S, A)) * random.choice([1, 1, 0.8], (S, A, 1))
PAYMENTS = random.normal(size=(S, A, K))
TERMINAL = np.arange(S) == 5
START = random.dirichlet(np.ones(S))
MIXED = random.dirichlet(np.ones(A), S)
ACTIONS = random.integers(A, size=S)


def spread(entries):
    dense = np.zeros((S, A, S))
    np.put_along_axis(dense, SUCCESSORS, entries, -1)
    return dense


def step(state, action, params):
    return tuple(table[state, action] for table in params)


def model(form):
    if form == "function":
        tables = (SUCCESSORS, CHANCES, PAYMENTS)
        return FunctionMDP(
            step, S, A, DISCOUNT, tables, terminal=lambda s, _: s == 5, episodic=True
        )
    options = dict(terminal=TERMINAL, episodic=True, reward_per="transition")
    if form == "dense":
        return DenseMDP(spread(CHANCES), spread(PAYMENTS), DISCOUNT, **options)
    return SparseMDP(SUCCESSORS, CHANCES, PAYMENTS, DISCOUNT, **options)


def exact_occupancy(policy):
    weights = (policy if policy.ndim == 2 else np.eye(A)[policy]) * ~TERMINAL[:, None]
    chain = np.einsum("sa,sat->st", weights, spread(CHANCES))
    return np.linalg.solve(np.eye(S) - DISCOUNT * chain.T, START)[:, None] * weights


def chain_model(matrix, discount=1.0, **options):
    matrix = np.asarray(matrix)
    return DenseMDP(matrix[..., None, :], np.zeros((matrix.shape[-1], 1)), discount, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "policy"), [("dense", ACTIONS), ("sparse", MIXED), ("function", MIXED)]
)
def test_episodes_and_occupancy_agree_with_the_exact_answer(form, policy):
    mdp, visits = model(form), exact_occupancy(policy)
    np.testing.assert_allclose(occupancy(mdp, policy, START, per_action=True), visits, atol=1e-12)
    value = (visits * (CHANCES * PAYMENTS).sum(-1)).sum()
    run = simulate(mdp, policy, START, steps=150, episodes=10_000, seed=1, record=True)
    assert abs(run.mean_return - value) < 4 * run.standard_error < 0.1
    if form == "sparse":
        assert jaxdp.evaluate_policy(mdp, policy).values @ START == pytest.approx(value, abs=1e-6)

    # Each step is one that the model allows, and pays its own reward, not the row's mean.
    acted = run.actions >= 0
    s, a, t = run.states[:-1][acted], run.actions[acted], run.states[1:][acted]
    assert (spread(CHANCES)[s, a, t][t >= 0] > 0).all() and not TERMINAL[s].any()
    assert (CHANCES.sum(-1)[s, a][t < 0] < 0.9).all()
    assert (run.rewards[acted] == np.where(t >= 0, spread(PAYMENTS)[s, a, t], 0)).all()
    assert (run.lengths == acted.sum(0)).all() and run.ended.all()
    np.testing.assert_allclose(run.returns, DISCOUNT ** np.arange(150) @ run.rewards, atol=1e-12)


def test_long_rows_are_drawn_from_in_full_and_seeds_are_a_batch_axis():
    overflow = [[0, 0, 2, 0.1], [0, 0, 3, 0.0], [0, 0, 4, 0.3], [1, 0, 3, 0.25], [1, 0, 4, 0.25]]
    chances = np.array([0.6, 0.25, 1, 1, 1]).reshape(5, 1, 1)
    mdp = SparseMDP(
        np.ones((5, 1, 1), int), chances, np.ones((5, 1)), 0.5, overflow=overflow, episodic=True
    )
    start, seeds = np.array([[0], [1]]), [3, 4, 3]
    run = simulate(mdp, [0] * 5, start, steps=1, episodes=20_000, seed=seeds, record="states")
    assert run.actions is None and run.states.shape == (2, 3, 2, 20_000)
    shares = (run.states[:, 0, 1, :, None] == np.arange(-1, 5)).mean(1)
    expected = np.array([[0, 0, 0.6, 0.1, 0, 0.3], [0.25, 0, 0.25, 0, 0.25, 0.25]])
    np.testing.assert_allclose(shares, expected, atol=0.015)
    assert (shares[expected == 0] == 0).all()
    assert (run.ended == (run.states[:, :, 1] == -1)).all()
    assert (run.states[:, 0] == run.states[:, 2]).all()
    assert (run.states[:, 0] != run.states[:, 1]).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_under_jit_an_invalid_member_alone_is_nan(dtype):
    mdp = DenseMDP(np.full((2, 1, 2), 0.5, dtype), np.ones((2, 1), dtype), 0.9999)

    def run(policy):
        episodes = simulate(mdp, policy, 0, steps=200_000, seed=jax.random.key(0))
        return episodes.mean_return, occupancy(mdp, policy, 0)

    returns, visits = jax.jit(jax.vmap(run))(jnp.array([[0, 0], [0, 1]]))
    assert visits.dtype == dtype
    np.testing.assert_allclose(returns, [10_000, np.nan], rtol=1e-6)
    np.testing.assert_allclose(visits, [[5000.5, 4999.5], [np.nan, np.nan]], rtol=1e-6)


def test_stationary_distributions_of_small_chains():
    cycle = np.roll(np.eye(4), 1, 1)
    with_transient = [[0, 1, 0, 0], [0, 0.5, 0.5, 0], [0, 1, 0, 0], [0.5, 0, 0, 0.5]]
    weak = 1e-40  # far below the rounding of 1 - P[s, s]
    barrier = [[0, 1, 0, 0], [1, 0, weak, 0], [0, 3 * weak, 0, 1], [0, 0, 1, 0]]
    chains = np.array([cycle, with_transient, barrier], float)
    expected = [[0.25] * 4, [0, 2 / 3, 1 / 3, 0], [3 / 8, 3 / 8, 1 / 8, 1 / 8]]
    shares = stationary_distribution(chain_model(chains), [0] * 4)
    np.testing.assert_allclose(shares, expected, rtol=1e-12)
    chains[1] = np.eye(4)[[0, 2, 1, 0]]
    with pytest.raises(ValueError, match=r"member 1 has 2 closed classes.*states 0 and 2.*start"):
        stationary_distribution(chain_model(chains), [0] * 4)


def test_a_reducible_chain_from_a_start():
    # State 0 stays, enters the cycle 1-2, reaches the terminal state 3, or leaks. 4 is apart.
    matrix = np.eye(5)[[0, 2, 1, 0, 4]]
    matrix[0] = [0.5, 0.2, 0, 0.25, 0]
    mdp = chain_model(matrix, terminal=np.arange(5) == 3, episodic=True)
    np.testing.assert_allclose(stationary_distribution(mdp, [0] * 5, 0), [0, 0.2, 0.2, 0.5, 0])
    np.testing.assert_allclose(occupancy(mdp, [0] * 5, 0), [2, np.inf, np.inf, 0, 0])


def test_elimination_in_blocks_keeps_tiny_probabilities():
    size, states = 150, np.arange(150)
    matrix = 0.2 * np.eye(size)[np.minimum(states + 1, size - 1)]
    matrix += 0.8 * np.eye(size)[np.maximum(states - 1, 0)]
    shares = stationary_distribution(chain_model(matrix), [0] * size)
    np.testing.assert_allclose(shares, 0.75 * 0.25**states, rtol=1e-11)


@pytest.mark.slow
def test_large_chains_are_solved_iteratively_and_never_silently_wrong():
    # Two periodic classes of 1,500 states, random walks on bipartite graphs, fed by state 3,000.
    size, generator = 1500, np.random.default_rng(1)
    pairings = [generator.permutation(size // 2) for _ in range(4)]
    one = np.concatenate([np.stack(pairings, 1) + size // 2, np.argsort(pairings, 1).T])
    successors = np.concatenate([one, one + size, [[0, size, size, 2 * size]]])[:, None]
    weights = generator.uniform(1, 3, (size // 2, 4))
    edges = np.concatenate([weights, np.take_along_axis(weights, one[size // 2 :], 0)])
    degrees = edges.sum(1)
    chances = np.concatenate([edges / degrees[:, None]] * 2 + [np.full((1, 4), 0.25)])[:, None]
    mdp = SparseMDP(successors, chances, np.zeros((2 * size + 1, 1)), 0.9)
    policy = np.zeros(2 * size + 1, int)

    expected = np.concatenate([degrees / 3, 2 * degrees / 3, [0]]) / degrees.sum()
    assert abs(stationary_distribution(mdp, policy, 2 * size) - expected).sum() < 1e-6
    with pytest.raises(jaxdp.ConvergenceError, match="max_iterations"):
        stationary_distribution(mdp, policy, 2 * size, max_iterations=3)

    # A cycle through all states mixes as slowly as a chain can.
    order = generator.permutation(2 * size + 1)
    cycle = np.roll(order, 1)[np.argsort(order), None, None] * np.ones(4, int)
    shares = stationary_distribution(mdp.replace(successors=cycle), policy, 2 * size)
    np.testing.assert_allclose(shares, 1 / len(order))

    now, expected = 1.0 * (np.arange(2 * size + 1) == 0), 0
    for _ in range(250):
        expected += now
        now = 0.9 * np.bincount(successors.ravel(), (now[:, None, None] * chances).ravel())
    assert abs(occupancy(mdp, policy, 0) - expected).sum() < 1e-5
    with pytest.raises(jaxdp.ConvergenceError, match="max_iterations"):
        occupancy(mdp, policy, 0, max_iterations=3)


def walk(size, up):
    """Up or down a line of states, in proportion to (up / (1 - up))ˢ; the last is transient."""
    states = np.arange(size)
    successors = np.stack([states + 1, states - 1], -1).clip(0, size - 2)[:, None]
    chances = np.broadcast_to(np.array([up, 1 - up]), successors.shape)
    shares = (up / (1 - up)) ** (states - (size - 2) * (up > 0.5)) * (states < size - 1)
    return SparseMDP(successors, chances, np.zeros((size, 1)), 0.99), shares / shares.sum()


@pytest.mark.slow
def test_a_middling_chain_is_iterated_or_eliminated_within_its_tolerance():
    mdps, expected = zip(*(walk(300, up) for up in (0.1, 0.45, 0.5, 0.8)), strict=True)
    batch, policy = jaxdp.stack(mdps), np.zeros(300, int)
    matrix = jaxdp.transition_matrix(batch, policy)
    visits = np.linalg.inv(np.eye(300) - 0.99 * matrix)[:, 7]
    for tol in 1e-2, 1e-6, 1e-15:
        shares = stationary_distribution(batch, policy, tol=tol)
        assert (abs(shares - expected).sum(1) <= max(tol, 1e-13)).all() and not shares[:, -1].any()
        found = occupancy(batch, policy, 7, tol=tol)
        assert (abs(found - visits).sum(1) <= 100 * max(tol, 1e-13)).all()
    # No iteration can prove so small a tolerance, and elimination keeps even the rarest state.
    np.testing.assert_allclose(shares, expected, rtol=1e-10, atol=1e-270)


def test_matrices_of_a_policy():
    mdp, weights = model("sparse"), MIXED * ~TERMINAL[:, None]
    matrix = np.einsum("sa,sat->st", weights, spread(CHANCES))
    np.testing.assert_allclose(jaxdp.transition_matrix(mdp, MIXED), matrix, atol=1e-15)
    inverse = np.linalg.inv(np.eye(S) - DISCOUNT * matrix)
    np.testing.assert_allclose(jaxdp.successor_representation(mdp, MIXED), inverse, atol=1e-13)
    endless = chain_model([[0.5, 0.5, 0], [0, 1, 0], [0, 0, 1]], terminal=[False, False, True])
    expected = [[2, np.inf, 0], [0, np.inf, 0], [0, 0, 1]]
    np.testing.assert_allclose(jaxdp.successor_representation(endless, [0] * 3), expected)
    with pytest.raises(ValueError, match="would take"):
        jaxdp.transition_matrix(walk(10**6, 0.5)[0], np.zeros(10**6, int))


def test_a_step_in_continuous_time_is_one_event():
    mdp = jaxdp.from_rates(np.array([[[0, 1.0]], [[4, 0]]]), np.zeros((2, 1)), 0.0)
    np.testing.assert_allclose(jaxdp.transition_matrix(mdp, [0, 0]), [[0, 1], [1, 0]])
    np.testing.assert_allclose(occupancy(mdp, [[0, 0]], 0, by_stage=True), np.eye(2))
    np.testing.assert_allclose(stationary_distribution(mdp, [0, 0]), [0.8, 0.2])


@pytest.mark.slow
def test_policies_and_starts_by_label():
    """Labels that are also positions, tuples as labels, and a terminal state with no choice."""
    columns = ["state", "action", "next_state", "probability", "reward"]
    rows = [(s, a, s, 1.0, s if a == 1 else -1.0) for s in (1, 2) for a in (1, 2)]
    mdp = jaxdp.from_table(pd.DataFrame(rows, columns=columns), 0.9)
    best = jaxdp.solve(mdp)
    for policy in best, best.to_pandas()["action"], {2: 1, 1: {1: 1.0}}:
        np.testing.assert_allclose(occupancy(mdp, policy, {2: 1.0}, per_action=True)[1], [10, 0])
    with pytest.raises(ValueError, match="could be the state labelled 1"):
        occupancy(mdp, best, 1)

    cells = [(0, 0), (0, 1), (1, 0)]
    rows = [(cell, "go", cells[at - 1], 1.0, at + 1.0) for at, cell in enumerate(cells)]
    mdp = jaxdp.from_table(pd.DataFrame(rows, columns=columns), 0.9)
    assert simulate(mdp, dict.fromkeys(cells, "go"), (1, 0), steps=1).returns.tolist() == [3]

    mdp = DenseMDP([[[0, 1]] * 2, [[0, 0]] * 2], [[1, 3], [0, 0]], 0.9, terminal=[False, True])
    for policy in [[0.5, 0.5], [0.0, 0.0]], {0: {0: 0.5, 1: 0.5}}:
        assert jaxdp.evaluate_policy(mdp, policy).values[0] == pytest.approx(2)
        assert occupancy(mdp, policy, 0, per_action=True).tolist() == [[0.5, 0.5], [0, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"policy": ACTIONS + 1}, "actions are the integers from 0 to 2"),
        ({"policy": MIXED / 2}, "must sum to 1"),
        ({"start": S}, "start is 12"),
        ({"start": [0, -1]}, "start of batch member 1 is -1"),
        ({"start": START / 2}, "start sums to 0.5"),
        ({"start": np.full(S, np.nan)}, "state 0 the probability nan"),
        ({"start": 1.0}, "must be an integer state"),
        ({"start": np.eye(S, dtype=int)[3]}, "a distribution or a batch"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"start": [0, 1], "seed": [0, 1, 2]}, "do not broadcast"),
        ({"episodes": 0}, "episodes must be an integer from 1"),
        ({"record": "values"}, "cannot record 'values'"),
        ({"steps": 10**9, "episodes": 10**6, "record": True}, "would take"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        simulate(model("dense"), **{"policy": ACTIONS, "start": 0, "steps": 5} | change)


def test_simulating_a_batch_that_shares_large_dense_rows():
    size, scales = 70, np.arange(1.0, 5)
    stay_or_advance = np.stack([np.eye(size), np.roll(np.eye(size), 1, 1)], 1)
    rewards = scales[:, None, None] * np.arange(size)[:, None] * np.ones(2)
    episodes = simulate(DenseMDP(stay_or_advance, rewards, 0.5), np.ones(size, int), 0, steps=3)
    np.testing.assert_allclose(episodes.returns[:, 0], scales * (0 + 0.5 * 1 + 0.25 * 2))
