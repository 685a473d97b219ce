"""Batches, precision and JAX's transformations."""

import contextlib
import gc
import weakref

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import DenseMDP, Status
from jaxdp.transitions import dense
from tests import reference

P, R = reference.random_tables(0, (6,), 8, 3)
OPTIMUM = reference.optimal_values(P, R, 0.95)


def assert_within_bound(solution, expected):
    error = abs(np.asarray(solution.values) - expected).max(-1)
    assert (error <= np.asarray(solution.error_bound)).all()
    assert np.asarray(solution.converged).all()


@contextlib.contextmanager
def counting_compilations():
    events = []

    def listener(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


def test_forty_thousand_members_agree_with_numpy():
    p, r = reference.random_tables(1, (40_003,), 4, 2, branching=2)
    assert_within_bound(
        jaxdp.value_iteration(DenseMDP(p, r, 0.9)), reference.optimal_values(p, r, 0.9)
    )


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jaxdp.solve, jaxdp.value_iteration])
def test_members_do_not_depend_on_their_batch(solver):
    discount = np.array([0.5, 0.9, 0.95, 0.99, 0.999, 0.9999])
    together = solver(DenseMDP(P, R, discount))
    for i in (0, 3):
        alone = solver(DenseMDP(P[i], R[i], discount[i]))
        assert alone.iterations == together.iterations[i]
        np.testing.assert_allclose(alone.values, together.values[i], rtol=1e-12)


def test_batch_axes_broadcast():
    discount = np.array([0.5, 0.9])[:, None, None]
    solution = jaxdp.solve(DenseMDP(P[:3, None], R[:4], discount), tol=[1e-3, 1e-5, 1e-7, 1e-9])
    assert solution.values.shape == (2, 3, 4, 8)
    assert (solution.error_bound <= [1e-3, 1e-5, 1e-7, 1e-9]).all()
    assert_within_bound(solution, reference.optimal_values(P[:3, None], R[:4], discount))


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jaxdp.solve, jaxdp.value_iteration, jaxdp.policy_iteration])
def test_shared_dynamics(solver):
    assert_within_bound(solver(DenseMDP(P[0], R, 0.95)), reference.optimal_values(P[0], R, 0.95))


def test_new_numbers_do_not_recompile():
    p, r = reference.random_tables(2, (5,), 9, 2)
    with counting_compilations() as first:
        jaxdp.value_iteration(DenseMDP(p, r, 0.9))
    with counting_compilations() as second:
        jaxdp.value_iteration(DenseMDP(p[::-1], 2 * r, np.linspace(0.5, 0.99, 5)), tol=1e-3)
        jaxdp.value_iteration(DenseMDP(p, r, 0.3), max_iterations=500, throw=False)
    assert (len(first), len(second)) == (1, 0)


def test_precision_follows_the_input():
    wide = jaxdp.value_iteration(DenseMDP(P, R, 0.95), tol=1e-11)
    assert isinstance(wide.values, np.ndarray)
    assert_within_bound(wide, OPTIMUM)
    narrow = jaxdp.value_iteration(DenseMDP(P.astype("f4"), R.astype("f4"), 0.95))
    assert isinstance(narrow.values, jax.Array)
    assert narrow.values.dtype == np.float32
    assert not jax.config.jax_enable_x64
    with jax.enable_x64(True):
        assert isinstance(jaxdp.value_iteration(DenseMDP(P, R, 0.95)).values, jax.Array)


@pytest.mark.parametrize(
    "transform", [jax.jit, jax.vmap, lambda f: jax.jit(jax.vmap(f)), lambda f: jax.vmap(jax.jit(f))]
)
def test_inside_the_callers_transformations(transform):
    assert_within_bound(transform(jaxdp.solve)(DenseMDP(P, R, 0.95)), OPTIMUM)


@pytest.mark.slow
def test_nested_vmap_over_a_model_built_inside():
    def values(rewards, discount):
        return jaxdp.value_iteration(DenseMDP(P[0].astype("f4"), rewards, discount)).values

    discount = np.array([0.5, 0.9], "f4")
    result = jax.vmap(jax.vmap(values, (0, None)), (None, 0))(R.astype("f4"), discount)
    expected = reference.optimal_values(P[0], R, discount[:, None])
    np.testing.assert_allclose(result, expected.astype(float), atol=1e-3)


def test_one_bad_member_fails_alone_under_jit():
    rewards = R.astype("f4")
    rewards[2, 1, 0] = np.nan
    solution = jax.jit(lambda r: jaxdp.value_iteration(DenseMDP(P.astype("f4"), r, 0.95)))(rewards)
    good = np.arange(6) != 2
    assert solution.status[2] == Status.INVALID
    assert np.isnan(solution.values[2]).all()
    np.testing.assert_allclose(solution.values[good], OPTIMUM[good].astype(float), atol=2e-3)


def test_operators_on_a_batch_have_a_reverse_mode():
    p, r, values = P.astype("f4"), R.astype("f4"), np.arange(8, dtype="f4")
    discount = np.array([0.5, 0.9])[:, None]

    def total(rewards, values):
        return jaxdp.q_values(DenseMDP(p, rewards, discount), values).sum()

    by_reward, by_value = jax.grad(total, (0, 1))(r, values)
    np.testing.assert_allclose(by_reward, 2)
    np.testing.assert_allclose(by_value, 1.4 * P.sum((0, 1, 2)), rtol=1e-5)


def test_failures_name_the_member_and_the_states():
    status = np.array([Status.CONVERGED, Status.UNBOUNDED])
    values = np.array([[0, 0, 0], [0, np.inf, -np.inf]])
    solution = jaxdp.Solution(
        values, 0, np.array([0, np.inf]), np.ones(2, int), status == 0, status
    )
    message = str(jaxdp.ConvergenceError(solution))
    assert "1 of 2 members (1)" in message
    assert "In member 1, state 1 can add up to +inf" in message
    assert "state 2 can add up to -inf" in message


def test_a_table_is_packed_once_and_forgotten_with_its_model(monkeypatch):
    packings, pack = [], dense.pack
    monkeypatch.setattr(dense, "pack", lambda *table: packings.append(1) or pack(*table))
    batch = DenseMDP(*reference.random_tables(0, (3,), 12, 2), 0.9)
    packed = weakref.ref(batch.fastest_form().to_sparse().successors)
    jax.tree.map(lambda leaf: leaf, batch).replace(discount=0.5).fastest_form()
    assert len(packings) == 1
    del batch
    gc.collect()
    assert packed() is None


@pytest.mark.slow
@pytest.mark.parametrize("members", [1, 3])
def test_a_few_small_members_take_several_slices(monkeypatch, members):
    monkeypatch.setattr("jaxdp.runtime.tuning.MOST_SWEEPS", 10)
    p, r = reference.random_tables(0, (members,), 12, 3)
    solution = jaxdp.value_iteration(DenseMDP(p, r, 0.9), devices="cpu")
    assert_within_bound(solution, reference.optimal_values(p, r, 0.9))
