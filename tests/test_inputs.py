"""Ordinary input that is a little off, and numbers at the edge of a precision."""

import multiprocessing
import sys
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxdp
from jaxdp import DenseMDP, FunctionMDP, SparseMDP
from jaxdp.arrays import empty

PAY = np.ones((3, 1))
BUILDERS = {
    "dense": lambda row, **more: DenseMDP([[row]] * 3, PAY, 0.99, **more),
    "sparse": lambda row, **more: SparseMDP([[[0, 1, 2]]] * 3, [[row]] * 3, PAY, 0.99, **more),
    "scipy": lambda row, **more: SparseMDP.from_scipy(
        scipy.sparse.csr_array([row] * 3), PAY, 0.99, **more
    ),
    "function": lambda row, **more: FunctionMDP(
        lambda s, a, p: (jnp.arange(3), p, 1.0), 3, 1, 0.99, np.array(row), **more
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", BUILDERS)
def test_rows_that_were_rounded_when_written_are_rescaled(form):
    build = BUILDERS[form]
    for row in [0.333] * 3, [0.1667, 0.1667, 0.6667], [0.8, 0.2, 1 - 0.8 - 0.2]:
        assert_allclose(jaxdp.solve(build(row).to_sparse()).values, 100)
    for row in [0.33] * 3, [0.5, 0.499, 0.0]:
        with pytest.raises(ValueError, match="pass normalize=True"):
            build(row)
    assert_allclose(jaxdp.solve(build([2.0, 1.0, 1.0], normalize=True)).values, 100)
    leaking = jaxdp.solve(build([0.333] * 3, episodic=True).to_sparse())
    assert_allclose(leaking.values, 1 / (1 - 0.99 * 0.999))


def test_many_coarse_entries_do_not_explain_a_large_gap():
    with pytest.raises(ValueError, match=r"sums to 0\.9,"):
        DenseMDP(np.full((900, 1, 900), 0.001), np.ones((900, 1)), 0.9)


@pytest.mark.slow
def test_a_rounded_policy_is_rescaled_and_its_terminal_rows_are_ignored():
    mdp = DenseMDP(np.eye(2)[[[1] * 3] * 2], [[1, 2, 3], [0, 0, 0]], 0.9, terminal=[False, True])
    for last in [0, 0, 0], [np.nan, -1, 7]:
        assert jaxdp.evaluate_policy(mdp, [[0.333] * 3, last]).values[0] == pytest.approx(2)
    assert jaxdp.evaluate_policy(mdp, [2, -1]).values[0] == pytest.approx(3)


def test_masked_entries_are_refused_with_working_advice():
    rewards = np.ma.masked_array([[9.0, 1.0]], [[True, False]])
    for given in rewards, list(rewards):
        with pytest.raises(ValueError, match=r"masked entries.*filled"):
            DenseMDP(np.ones((1, 2, 1)), given, 0.5)
    mdp = DenseMDP(np.ones((1, 2, 1)), rewards.filled(-np.inf), 0.5)
    assert jaxdp.solve(mdp).values[0] == pytest.approx(2)


@pytest.mark.parametrize(
    "rewards", [np.float64([1e-300, 1e-309, 0]), np.float32([1e-33, 1e-39, 0])]
)
def test_the_bound_allows_for_underflow(rewards):
    solution = jaxdp.solve(
        DenseMDP(
            np.ones((1, 1, 1), rewards.dtype), rewards[:, None, None], 0.99, reward_per="action"
        )
    )
    for reward, value, bound in zip(
        rewards, solution.values[:, 0], solution.error_bound, strict=True
    ):
        exact = Fraction(float(reward)) / (1 - Fraction(0.99))
        assert abs(Fraction(float(value)) - exact) <= Fraction(float(bound)) < 1e-28


@pytest.mark.slow
def test_tracing_the_discount_keeps_the_bound_true_for_a_float64_model():
    discount, rewards = 1 - 2.0**-13, np.array([-10000.1, 10000.2])
    exact = (rewards + discount * rewards[::-1]) / (1 - discount**2)
    function = FunctionMDP(lambda s, a, p: (1 - s, 1.0, p[s]), 2, 1, 0.5, rewards)
    for mdp in DenseMDP(np.eye(2)[::-1, None], rewards[:, None], 0.5), function:
        solution = jax.jit(lambda g, mdp=mdp: jaxdp.solve(mdp.replace(discount=g)))(discount)
        assert abs(np.asarray(solution.values) - exact).max() <= solution.error_bound < 1


def test_float32_near_a_discount_of_one_is_finished_in_float64():
    mdp = jaxdp.problems.garnet(8, 2, 3)
    narrow = DenseMDP(np.float32(mdp.transitions), np.float32(mdp.rewards), 1 - 1e-9)
    gain = jaxdp.relative_value_iteration(mdp).gain
    assert_allclose(jaxdp.solve(narrow).values, gain * 1e9, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 6])
def test_a_large_table_is_borrowed_unless_it_needs_a_change(lost):
    rng = np.random.default_rng(0)
    table = empty((730 * 4 * 730 + 8,), np.float64)[8 - lost :][: 730 * 4 * 730].reshape(
        730, 4, 730
    )
    table[...], rewards = rng.dirichlet(np.ones(730), (730, 4)), rng.random((730, 4))
    rewards[-1, -1] = 2
    mdp = DenseMDP(table, rewards, 0.9, copy=False)
    assert any(np.shares_memory(np.asarray(leaf), table) for leaf in jax.tree.leaves(mdp))
    solution = jaxdp.solve(mdp)
    assert_allclose((rewards + 0.9 * table @ solution.values).max(1), solution.values, atol=1e-6)
    assert (mdp.transitions == table).all()
    before = (off := table * (1 + 1e-9)).copy()
    assert_allclose(DenseMDP(off, rewards, 0.9, copy=False).transitions, table, rtol=1e-13)
    assert (off == before).all()


def build_in_child(errors):
    try:
        jaxdp.problems.forest()
    except RuntimeError as error:
        errors.put(str(error))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_told_to_use_spawn():
    jaxdp.problems.forest()
    context = multiprocessing.get_context("fork")
    errors = context.SimpleQueue()
    child = context.Process(target=build_in_child, args=(errors,))
    child.start()
    child.join(30)
    child.kill()
    assert not errors.empty() and "get_context('spawn')" in errors.get()
