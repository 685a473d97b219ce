"""The storage interface: a new storage, compressed rows, and costs in place of rewards."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from jaxdp import DenseMDP, SparseMDP
from jaxdp.axes import axes, pytree
from jaxdp.transitions import listing
from jaxdp.transitions.compressed import Compressed
from tests import reference


@pytree
class Ring(jaxdp.Transitions):
    """Each action moves to its own target, or else slips back to state 0."""

    targets: jax.Array = axes("SA")
    slip: jax.Array = axes("S")

    def outcomes(self):
        slip = jnp.broadcast_to(self.slip[:, None], self.targets.shape)
        return jnp.stack([self.targets, 0 * self.targets], -1), jnp.stack([1 - slip, slip], -1)


TARGETS = ((np.arange(12)[:, None] + [1, 5]) % 12).astype(np.int32)
SLIPS = np.random.default_rng(0).uniform(0.1, 0.4, (3, 12))
PAY = np.random.default_rng(1).random((12, 2))


def ring_table(slip):
    slip = slip[..., None, None]
    return (1 - slip) * np.eye(12)[TARGETS] + slip * np.eye(12)[0]


def test_a_new_storage_is_solved_batched_simulated_and_saved(tmp_path):
    batch = jaxdp.TableMDP(Ring(TARGETS, SLIPS), PAY, 0.9)
    exact = reference.optimal_values(ring_table(SLIPS), np.broadcast_to(PAY, (3, 12, 2)), [0.9] * 3)
    solution = jaxdp.solve(batch)
    assert (abs(solution.values - exact).max(-1) <= solution.error_bound).all()
    run = jaxdp.simulate(batch[1], solution[1], 4, steps=150, episodes=4000)
    assert abs(run.mean_return - exact[1, 4]) < 4 * run.standard_error
    jaxdp.save(tmp_path / "ring.npz", batch)
    assert_allclose(jaxdp.load(tmp_path / "ring.npz").to_dense().transitions, ring_table(SLIPS))
    with pytest.raises(ValueError, match="state 0, action 0 gives successor 1 the probability -1"):
        jaxdp.TableMDP(Ring(TARGETS, np.full(12, 2.0)), PAY, 0.9)


def test_a_new_storage_is_differentiated():
    def value(slip):
        return jaxdp.solve(jaxdp.TableMDP(Ring(TARGETS, slip), PAY, 0.9), tol=1e-10).values[3]

    ends = [reference.optimal_values(ring_table(SLIPS[0] + h), PAY, 0.9)[3] for h in (-1e-6, 1e-6)]
    with jax.enable_x64(True):
        assert jax.grad(value)(SLIPS[0]).sum() == pytest.approx((ends[1] - ends[0]) / 2e-6, 1e-5)


S, A = 14, 9


@functools.cache
def uneven(kind):
    """Pairs, their full rows and their rewards. One state has every action; others have gaps."""
    rng = np.random.default_rng(2)
    listed = rng.random((S, A)) < 0.15
    listed[3], listed[np.arange(S), rng.integers(A, size=S)] = True, True
    listed[0] = False
    lengths = rng.integers(1, 4, (S, A, 1)) if kind == "rows" else np.full((S, A, 1), 2)
    lengths[3, 4] = S if kind == "rows" else 2
    order = rng.random((S, A, S))
    order[..., 0] -= rng.random((S, A)) < 0.6  # episodes end often enough for γ = 1
    order[3, 4, 0] = -1
    rows = rng.random((S, A, S)) * (order.argsort(-1).argsort(-1) < lengths)
    return listed, rows / rows.sum(-1, keepdims=True), -rng.random((S, A))


@pytest.fixture(params=["actions", "rows"])
def forms(request, monkeypatch):
    """One model in compressed rows, and as a dense table."""
    monkeypatch.setattr(listing, "_SMALL_TABLE", 0)
    listed, rows, rewards = uneven(request.param)
    states, actions = np.nonzero(listed)
    end, matrix = np.arange(S) == 0, scipy.sparse.csr_array(rows[listed])
    pairs = {"states": states, "actions": actions, "terminal": end}
    compressed = SparseMDP.from_scipy(matrix, rewards[listed], 0.9, **pairs)
    storage = compressed.transition_storage
    assert isinstance(storage, Compressed) and storage.pairs.names == "L"
    assert (storage.owners is None) == (request.param == "actions")
    return compressed, DenseMDP(rows, rewards, 0.9, terminal=end, feasible=listed)


def uniform(mdp):
    feasible = np.asarray(mdp.feasible)
    return feasible / np.maximum(feasible.sum(1, keepdims=True), 1)


CALLS = {
    "solve": lambda mdp: jaxdp.solve(mdp).values,
    "q": lambda mdp: jaxdp.q_value_iteration(mdp).q[1:],
    "evaluate": lambda mdp: jaxdp.evaluate_policy(mdp, uniform(mdp)).values,
    "in place": lambda mdp: jaxdp.async_value_iteration(mdp).values,
    "soft": lambda mdp: jaxdp.soft_value_iteration(mdp, 0.5).policy[1:],
    "horizon": lambda mdp: jaxdp.backward_induction(mdp, 3).policy[:, 1:],
    "undiscounted": lambda mdp: jaxdp.solve(mdp.replace(discount=1.0)).values,
    "occupancy": lambda mdp: jaxdp.occupancy(mdp, uniform(mdp), 3, per_action=True),
    "gradient": lambda mdp: jax.grad(lambda r: jaxdp.solve(mdp.replace(rewards=r)).values[3])(
        np.float32(mdp.rewards)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        x if x in ("solve", "q", "evaluate") else pytest.param(x, marks=pytest.mark.slow)
        for x in CALLS
    ],
)
def test_compressed_rows_give_what_a_table_does(forms, name):
    assert_allclose(*map(CALLS[name], forms), atol=1e-5)


def test_compressed_rows_hold_the_bound_in_a_stack(forms):
    compressed, dense = forms
    batch = jaxdp.stack([compressed, dense.replace(discount=0.99), jaxdp.problems.forest()])
    assert isinstance(batch.transition_storage, Compressed)
    tables = reference.effective(
        dense.transitions,
        dense.rewards,
        np.asarray(dense.terminal),
        np.asarray(dense.terminal[:, None] | dense.feasible),
    )
    exact = [reference.optimal_values(*tables, discount) for discount in (0.9, 0.99)]
    exact.append(np.pad([26.244, 29.484, 33.484], (0, S - 3)))
    for limit in 1, 3, 1000:
        solution = jaxdp.value_iteration(batch, max_iterations=limit, throw=False)
        assert (abs(solution.values - np.array(exact)).max(-1) <= solution.error_bound).all()


@pytest.mark.slow
def test_compressed_rows_are_simulated_converted_and_saved(forms, tmp_path):
    compressed, dense = forms
    solution = jaxdp.solve(compressed)
    run = jaxdp.simulate(compressed, uniform(dense), 3, steps=100, episodes=4000)
    assert abs(run.mean_return - CALLS["evaluate"](dense)[3]) < 4 * run.standard_error
    jaxdp.save(tmp_path / "model.npz", compressed)
    loaded = jaxdp.load(tmp_path / "model.npz")
    assert_array_equal(jaxdp.solve(loaded).values, solution.values)
    listed = np.asarray(dense.feasible)
    for other in loaded, SparseMDP(**compressed.arguments()), compressed.to_dense():
        assert_array_equal(other.feasible, listed)
        assert_allclose(other.to_dense().transitions[listed], dense.transitions[listed])
    with pytest.raises(ValueError, match="where it is not feasible"):
        jaxdp.evaluate_policy(compressed, np.full(S, A - 1))


def test_one_state_with_many_actions_pads_no_other():
    size, many = 150_000, 300
    states = np.append(np.repeat(np.arange(size), 3), np.zeros(many - 3, int))
    actions = np.append(np.tile(np.arange(3), size), np.arange(3, many))
    matrix = scipy.sparse.csr_array((np.ones(len(states)), states, np.arange(len(states) + 1)))
    mdp = SparseMDP.from_scipy(matrix, 1.0 * actions, 0.5, states=states, actions=actions)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 40 * len(states)
    assert_allclose(jaxdp.solve(mdp).values[:2], [2 * (many - 1), 4], atol=1e-5)


def test_sparse_rewards_are_paid_by_transition():
    matrix = scipy.sparse.csr_array([[0.25, 0.75], [0.0, 1.0]])
    mdp = SparseMDP.from_scipy(matrix, scipy.sparse.csr_array([[0.0, 4.0], [9.0, 0.0]]), 0.0)
    assert_allclose(jaxdp.solve(mdp).values, [3, 0], atol=1e-12)


P, R = reference.random_tables(3, (), 6, 3)
COSTS = np.where(np.eye(6, 3, dtype=bool), np.inf, R)
MIRRORED = {
    "solve": lambda mdp, sign: jaxdp.solve(mdp, initial_values=sign * np.arange(6)).values,
    "history": lambda mdp, sign: jaxdp.value_iteration(mdp, history=2).history,
    "q": lambda mdp, sign: jaxdp.q_value_iteration(mdp).q,
    "gain": lambda mdp, sign: jaxdp.relative_value_iteration(mdp).gain,
    "soft": lambda mdp, sign: jaxdp.soft_value_iteration(mdp, 0.5).values,
    "horizon": lambda mdp, sign: (
        jaxdp.backward_induction(
            mdp, 2, terminal_values=sign * np.arange(6), rewards=sign * np.stack([R, 2 * R])
        ).values
    ),
    "lookahead": lambda mdp, sign: jaxdp.q_values(mdp, sign * np.arange(6)),
    "returns": lambda mdp, sign: jaxdp.simulate(mdp, jaxdp.solve(mdp), 0, steps=9).returns,
    "converted": lambda mdp, sign: jaxdp.solve(jaxdp.stack([mdp.to_sparse(), mdp])).values,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIRRORED)
def test_costs_mirror_rewards(name):
    costs = MIRRORED[name](DenseMDP(P, COSTS, 0.9, minimize=True), 1)
    assert_allclose(costs, -MIRRORED[name](DenseMDP(P, -COSTS, 0.9), -1), atol=1e-12)


@pytest.mark.slow
def test_the_cheaper_action_is_taken():
    stay = jaxdp.FunctionMDP(lambda s, a, p: (s, 1.0, 5.0 - 4 * a), 1, 2, 0.9, minimize=True)
    for mdp in stay, stay.to_dense():
        solution = jaxdp.solve(mdp)
        assert (solution.policy[0], solution.values[0]) == (1, pytest.approx(10))
    cost = jax.grad(lambda c: jaxdp.solve(stay.to_dense().replace(rewards=c)).values[0])
    assert_allclose(cost(np.float32([[5, 1]])), [[0, 10]], rtol=1e-5)
    with pytest.raises(ValueError, match=r"is -inf; costs must be finite, or \+inf"):
        DenseMDP(P, -COSTS, 0.9, minimize=True)
    with pytest.raises(ValueError, match="differ in minimize"):
        jaxdp.stack([DenseMDP(P, R, 0.9), DenseMDP(P, R, 0.9, minimize=True)])
