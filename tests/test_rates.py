"""Continuous time, against closed forms and exact fractions."""

import itertools
import pickle
from fractions import Fraction

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxdp

MEMBERS, STATES, ACTIONS = 24, 4, 2


def exact(array):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(array, np.float64))


def solved(matrix, rhs):
    rows = np.column_stack([matrix, rhs])
    for i in range(len(rows)):
        pivot = i + np.flatnonzero(rows[i:, i])[0]
        rows[[i, pivot]] = rows[[pivot, i]]
        scaled = rows[i] / rows[i, i]
        rows -= rows[:, i, None] * scaled
        rows[i] = scaled
    return rows[:, -1]


def values_of(rates, rewards, alpha, policy):
    """(α - Q)⁻¹ c."""
    rates, rewards = (x[np.arange(STATES), policy] for x in (rates, rewards))
    return solved(np.diag(alpha + rates.sum(1)) - rates, rewards)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "minimize"),
    [pytest.param(np.float32, False, marks=pytest.mark.slow), (np.float64, True)],
)
def test_bound_holds_for_rates_a_million_apart(dtype, minimize):
    rng, shape = np.random.default_rng(0), (MEMBERS, STATES, ACTIONS, STATES)
    rates = rng.random(shape) * (rng.random(shape) < 0.4) * rng.choice([1, 1, 1e6], shape)
    lumps = rng.normal(size=shape) / np.maximum(rates, 1)
    rewards, alphas = rng.normal(size=shape[:-1]), rng.choice([0.1, 1, 1e7], MEMBERS)
    rates, lumps, rewards, alphas = (x.astype(dtype) for x in (rates, lumps, rewards, alphas))
    sign = -1 if minimize else 1
    mdp = jaxdp.from_rates(
        rates, sign * rewards, alphas, lump_rewards=sign * lumps, minimize=minimize
    )
    discounted, average = jaxdp.solve(mdp), jaxdp.relative_value_iteration(mdp)
    assert discounted.values.dtype == average.gains.dtype == dtype
    assert max(discounted.iterations.max(), average.iterations.max()) < 100
    assert 0 < np.isnan(average.gain).sum() < MEMBERS

    rates, paid = exact(rates), exact(rewards) + (exact(rates) * exact(lumps)).sum(-1)
    policies = list(itertools.product(range(ACTIONS), repeat=STATES))
    tiny = Fraction(1, 10**40)  # the gain is the limit of α v
    for i in range(MEMBERS):
        for solution, found, alpha, factor in (
            (discounted, discounted.values, exact(alphas)[i], 1),
            (average, average.gains, tiny, tiny),
        ):
            each = {x: factor * values_of(rates[i], paid[i], alpha, list(x)) for x in policies}
            best, bound = np.max(list(each.values()), 0), float(solution.error_bound[i])
            assert abs(sign * exact(found[i]) - best).max() <= bound
            assert (best - each[tuple(solution.policy[i].tolist())]).max() <= 2 * bound


@pytest.mark.slow
def test_admission_to_an_mm1_queue():
    """Naor (1969): under a threshold n, the queue's length is geometric on 0, ..., n."""
    size, arrival, service, price, holding = 5000, 0.9, 1.0, 20.0, 1.0
    up = scipy.sparse.eye_array(size, k=1, format="csr")
    rates = [service * up.T, service * up.T + arrival * up]
    costs = np.repeat(holding * np.arange(size)[:, None], 2, 1)
    mdp = jaxdp.from_rates(rates, -costs, lump_rewards=[0 * up, price * up])

    def gain(threshold):
        weights = (arrival / service) ** np.arange(threshold + 1)
        shares = weights / weights.sum()
        return arrival * price * (1 - shares[-1]) - holding * shares @ np.arange(threshold + 1)

    gains = np.array([gain(n) for n in range(30)])
    best = jaxdp.relative_value_iteration(mdp)
    assert abs(best.gain - gains.max()) <= best.error_bound <= 1e-6
    np.testing.assert_array_equal(best.policy, np.arange(size) < gains.argmax())
    assert best.iterations < 20
    thresholds = jaxdp.relative_value_iteration(mdp, policy=np.tri(30, size, k=-1, dtype=int))
    assert (abs(thresholds.gain - gains) <= thresholds.error_bound + 1e-14).all()


@pytest.mark.slow
def test_a_long_queue_whose_arrivals_come_and_go_a_million_times_as_fast():
    """Customers arrive at rate 1 for half of the time, so the server is busy half of the time."""
    size, eye = 1501, scipy.sparse.eye_array
    switching = scipy.sparse.kron(eye(size), [[0, 1e6], [1e6, 0]])
    arrivals = scipy.sparse.kron(eye(size, k=1), [[0, 0], [0, 1.0]])
    rates = switching + arrivals + scipy.sparse.kron(eye(size, k=-1), eye(2))
    busy = (np.arange(2 * size) >= 2)[:, None]
    solution = jaxdp.relative_value_iteration(jaxdp.from_rates(rates, busy), tol=1e-4)
    assert abs(solution.gain - 0.5) <= solution.error_bound
    assert solution.iterations < 20


MACHINE = np.array([[[-0.1, 0.1]], [[0.4, -0.4]]])
EARNINGS = np.array([[10.0], [0.0]])


def machine_values(alpha):
    return 10 * np.array([alpha + 0.4, 0.4]) / (alpha * (alpha + 0.5))


@pytest.mark.slow
def test_a_generator_in_every_form():
    dense = jaxdp.from_rates(MACHINE, EARNINGS, 0.05)
    sparse = jaxdp.from_rates(scipy.sparse.csr_array(MACHINE[:, 0]), EARNINGS, 0.05)
    rebuilt = [jaxdp.from_rates(**mdp.arguments()) for mdp in (dense, sparse)]
    for mdp in dense, sparse, pickle.loads(pickle.dumps(dense)), *rebuilt, dense.uniformised():
        np.testing.assert_allclose(jaxdp.solve(mdp).values, machine_values(0.05), atol=1e-6)
    batch = dense.replace(discount_rate=[0.05, 2])
    np.testing.assert_allclose(jaxdp.solve(batch[1]).values, machine_values(2), atol=1e-6)
    assert repr(dense) == "RateMDP(states=2, actions=1, float64)"


@pytest.mark.slow
def test_rate_zero_gives_the_total_until_the_end():
    mdp = jaxdp.from_rates(MACHINE, EARNINGS, terminal=[False, True])
    for model in mdp, mdp.replace(discount_rate=3).with_one_discount():
        np.testing.assert_allclose(jaxdp.solve(model).values, [100, 0], atol=1e-6)
    with pytest.raises(ValueError, match="needs a model in discrete time"):
        mdp.to_sparse()


def test_shares_of_time():
    mdp = jaxdp.from_rates(MACHINE, EARNINGS, 0.05)
    np.testing.assert_allclose(jaxdp.stationary_distribution(mdp, [0, 0]), [0.8, 0.2], atol=1e-6)


def test_a_checkpoint_knows_its_rates(tmp_path):
    mdp, path = jaxdp.from_rates(MACHINE, EARNINGS, 0.05), tmp_path / "checkpoint"
    np.testing.assert_allclose(jaxdp.solve(mdp, checkpoint=path).values, machine_values(0.05))
    with pytest.raises(ValueError, match="another model"):
        jaxdp.solve(jaxdp.from_rates(2 * MACHINE, EARNINGS, 0.05), checkpoint=path)


@pytest.mark.slow
def test_derivative_in_the_rates():
    def value(repair):
        rates = jax.numpy.array([[[0, 0.1]], [[repair, 0]]])
        return jaxdp.solve(jaxdp.from_rates(rates, EARNINGS, 0.5)).values[0]

    np.testing.assert_allclose(jax.grad(value)(0.4), 10 * 0.1 / 0.5, rtol=1e-4)


@pytest.mark.parametrize("form", [np.array, lambda rates: scipy.sparse.csr_array(rates[:, 0])])
def test_bad_rates(form):
    for row, cause in ([-0.4, 0], "only the diagonal"), ([0.4, -0.5], "minus the sum"):
        rates = form(np.array([[[0, 0.1]], [row]]))
        with pytest.raises(ValueError, match=f"state 1, action 0.*{cause}"):
            jaxdp.from_rates(rates, EARNINGS)
        assert jaxdp.from_rates(rates, EARNINGS, terminal=[False, True]).num_states == 2
    with pytest.raises(ValueError, match="discount_rate is -1"):
        jaxdp.from_rates(form(MACHINE), EARNINGS, -1)
    with pytest.raises(ValueError, match="lump_rewards"):
        jaxdp.from_rates(form(MACHINE), EARNINGS, lump_rewards=EARNINGS)
    with pytest.raises(ValueError, match="leave out durations"):
        jaxdp.relative_value_iteration(jaxdp.from_rates(form(MACHINE), EARNINGS), durations=1)
