"""Discounts by state or action, against NumPy's policy iteration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from jaxdp import DenseMDP, FunctionMDP, SparseMDP
from jaxdp.models import generated
from tests.test_product import A, Case, S, assert_proved, optimum

slow = pytest.mark.slow


def drawn(seed, per):
    """A case, its discounts, of which some exceed 1, and its rows times those."""
    case, rng = Case(seed), np.random.default_rng(seed)
    discounts = rng.uniform(0.6, 0.9, (S, A))
    discounts[seed % S], discounts[seed % S - 1, 0] = 1.3, 0
    if per == "state":
        discounts = discounts[:, :1]
    return case, discounts.squeeze(), discounts[..., None] * case.rows()


@pytest.mark.parametrize(("per", "minimize"), [("state", False), ("action", True)])
def test_the_bound_holds(per, minimize):
    sign = -1 if minimize else 1
    for seed in range(8):
        case, discounts, rows = drawn(seed, per)
        # Rewards of one sign make the first bounds nearly tight.
        rewards = case.rewards * (seed % 2) + 1
        mdp = DenseMDP(case.rows(), rewards, discounts, discount_per=per, minimize=minimize)
        for tol in 10.0, 1e-2, 1e-10:
            assert_proved(
                jaxdp.value_iteration(mdp, tol=tol), sign * optimum(rows, sign * rewards, 1)
            )


@pytest.mark.parametrize(
    "solver",
    [
        "solve",
        pytest.param("policy_iteration", marks=slow),
        pytest.param("modified_policy_iteration", marks=slow),
        pytest.param("q_value_iteration", marks=slow),
        pytest.param("async_value_iteration", marks=slow),
    ],
)
@pytest.mark.parametrize("form", [pytest.param(Case.table, marks=slow), Case.function])
def test_solvers(solver, form, monkeypatch):
    monkeypatch.setattr(generated, "_CACHE_BYTES", 0)
    case, discounts, rows = drawn(0, "action")
    mdp = form(case).replace(discount=discounts, discount_per="action")
    assert_proved(getattr(jaxdp, solver)(mdp), optimum(rows, case.rewards, 1))


def test_a_discount_far_above_one_on_the_way_to_the_end():
    moves, terminal = np.eye(3, k=1)[:, None], [False, False, True]
    mdp = DenseMDP(moves, np.ones((3, 1)), [50, 7, 9], terminal=terminal, discount_per="state")
    assert_proved(jaxdp.value_iteration(mdp), [51, 1, 0])


@slow
def test_other_questions():
    case, discounts, rows = drawn(1, "action")
    mdp = DenseMDP(case.rows(), case.rewards, discounts, discount_per="action")
    plain, uniform = DenseMDP(case.rows(), case.rewards, 0.5), np.full((S, A), 1 / A)
    visits = np.linalg.inv(np.eye(S) - rows.mean(1))
    assert_proved(jaxdp.evaluate_policy(mdp, uniform), visits @ case.rewards.mean(1))

    assert_allclose(jaxdp.occupancy(mdp, uniform, 0), visits[0], atol=1e-6)
    assert_allclose(jaxdp.successor_representation(mdp, uniform), visits, atol=1e-12)

    values, soft = np.zeros(S), np.zeros(S)
    for _ in range(5):
        values = (case.rewards + rows @ values).max(1)
    plan = jaxdp.backward_induction(mdp, 5)
    assert_allclose(plan.values[0], values)
    for _ in range(500):
        soft = np.log(np.exp(case.rewards + rows @ soft).sum(1))
    assert_proved(jaxdp.soft_value_iteration(mdp, 1.0), soft)
    for ask in (
        lambda m: jaxdp.relative_value_iteration(m).gain,
        lambda m: jaxdp.stationary_distribution(m, uniform),
    ):
        assert_allclose(ask(mdp), ask(plain), atol=3e-6)


@slow
def test_the_gradient_in_the_discounts():
    case, discounts, rows = drawn(2, "state")

    def value(discounts):
        return jaxdp.solve(DenseMDP(case.rows(), case.rewards, discounts, discount_per="state"))

    with jax.enable_x64(True):
        slope = jax.jit(jax.grad(lambda x: value(x).values[0]))(jnp.array(discounts))
    values = optimum(rows, case.rewards, 1)
    chosen = np.arange(S), (case.rewards + rows @ values).argmax(1)
    visits = np.linalg.inv(np.eye(S) - rows[chosen])[0]
    assert_allclose(slope, visits * (case.rows()[chosen] @ values), atol=1e-5)


def test_batches_stacks_and_files(tmp_path):
    cases = [drawn(seed, "action") for seed in range(2)]
    models = [DenseMDP(c.rows(), c.rewards, x, discount_per="action") for c, x, _ in cases]
    jaxdp.save(tmp_path / "models.npz", jaxdp.stack(models))
    loaded = jaxdp.load(tmp_path / "models.npz")
    assert_array_equal(loaded[1].discount, cases[1][1])
    expected = [optimum(rows, case.rewards, 1) for case, _, rows in cases]
    assert_proved(jaxdp.value_iteration(loaded), np.array(expected))
    with pytest.raises(ValueError, match="discount_per=None, but model 0 has 'action'"):
        jaxdp.stack([models[0], models[1].replace(discount=0.5, discount_per=None)])


@slow
def test_listed_pairs(tmp_path):
    """State s has only action s % 50, and stays where it is."""
    size = 1000
    states, discounts = np.arange(size), np.random.default_rng(0).uniform(0, 0.9, (size, 50))
    listed = {"states": states, "actions": states % 50, "discount_per": "action"}
    mdp = SparseMDP.from_scipy(scipy.sparse.eye_array(size), np.ones(size), discounts, **listed)
    jaxdp.save(tmp_path / "model.npz", mdp)
    expected = 1 / (1 - discounts[states, states % 50])
    assert_proved(jaxdp.value_iteration(jaxdp.load(tmp_path / "model.npz")), expected)


@pytest.mark.parametrize(
    ("discounts", "message"),
    [
        ([1.0, 1.0, 0.5], "no weights were found .* never shrinks"),
        ([2.0, 0.6, 0.5], "no weights were found .* from state 0 on"),
        ([0.5, -0.1, 0.5], "discount at state 1 is -0.1"),
        (0.5, r"must be \[..., S\] = \[..., 3\]; .* pass discount_per=None"),
    ],
)
def test_bad_discounts_are_refused(discounts, message):
    swap = np.eye(3)[[1, 0, 2], None]
    with pytest.raises(ValueError, match=message):
        DenseMDP(swap, np.ones((3, 1)), discounts, discount_per="state")


@slow
def test_traced_discounts_without_weights_fail_alone():
    def status(discounts):
        step = lambda state, action, params: (1 - state, 1.0, 1.0)  # noqa: E731
        mdp = FunctionMDP(step, 2, 1, discounts, discount_per="state")
        return jaxdp.value_iteration(mdp, throw=False).status

    found = jax.vmap(status)(jnp.array([[1.5, 0.5], [1.5, 0.7]]))
    assert_array_equal(found, [jaxdp.Status.CONVERGED, jaxdp.Status.INVALID])


def test_simulation_refuses_and_its_advice_works():
    case, discounts, _ = drawn(0, "state")
    mdp = DenseMDP(case.rows(), np.ones((S, A)), discounts, discount_per="state")
    with pytest.raises(ValueError, match=r"replace\(discount=0.95, discount_per=None\)"):
        jaxdp.simulate(mdp, np.zeros(S, int), 0, steps=2)
    mdp = mdp.replace(discount=0.95, discount_per=None)
    assert_allclose(jaxdp.simulate(mdp, np.zeros(S, int), 0, steps=2).returns, 1.95)
