"""Cases that need `second_as_gpu`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import arrays, programs
from jaxdp.runtime import driver, schedules, tuning
from tests import reference
from tests.test_batches import assert_within_bound

HOST, GPU = jax.devices()
P, R = (x.astype(np.float32) for x in reference.random_tables(0, (4,), 12, 3))
OPTIMUM = reference.optimal_values(*reference.effective(P, R), np.full(4, 0.9))


def test_a_model_waits_on_the_host_and_is_solved_on_the_default_device():
    mdp = jaxdp.DenseMDP(P, R, 0.9)
    assert mdp.transitions.devices() == {HOST}
    for solve in jaxdp.value_iteration, jax.jit(jaxdp.value_iteration):
        assert_within_bound(solution := solve(mdp), OPTIMUM)
        assert solution.values.devices() == {GPU}


def test_arrays_on_the_device_meet_a_model_on_the_host():
    mdp, rewards = jaxdp.DenseMDP(P, R, 0.9), jax.device_put(R, GPU)

    def total(rewards):
        return jaxdp.solve(mdp.replace(rewards=rewards)).values.sum()

    for gradient in jax.grad(total), jax.jit(jax.grad(total)):
        assert (visits := gradient(rewards)).devices() == {GPU}
        assert visits.sum() == pytest.approx(4 * 12 / 0.1, 1e-4)


def test_a_table_from_the_device_has_the_bound_of_one_from_the_host():
    terms = [jaxdp.DenseMDP(table, R, 0.9)._terms for table in (P, jnp.asarray(P))]
    np.testing.assert_array_equal(*terms)


def test_a_batch_on_the_device_is_neither_copied_nor_fetched(monkeypatch):
    tables = reference.random_tables(1, (19,), 12, 3)
    discount = np.array([[0.5], [0.99]])
    mdp = jaxdp.DenseMDP(*(jnp.asarray(x, np.float32) for x in tables), discount)
    seen, run = [], programs.call

    def spy(function, static, *arguments, **options):
        if function is schedules.together:
            seen.append({leaf.unsafe_buffer_pointer() for leaf in arguments[0].leaves})
        return run(function, static, *arguments, **options)

    monkeypatch.setattr(programs, "call", spy)
    monkeypatch.setattr(tuning, "MOST_SWEEPS", 4.0)
    monkeypatch.delattr(driver, "store_rows")  # which gathers results on the host
    solution = jaxdp.value_iteration(mdp, tol=0.01)
    assert len(seen) > 1
    assert all(mdp.transitions.unsafe_buffer_pointer() in buffers for buffers in seen)
    assert solution.values.devices() == {GPU}
    rounded = reference.effective(*(x.astype(np.float32) for x in tables))
    assert_within_bound(solution, reference.optimal_values(*rounded, discount))


def test_a_machine_without_a_cpu_back_end(monkeypatch):
    monkeypatch.setattr(arrays, "_host", lambda: None)
    mdp = jaxdp.DenseMDP(P, R, 0.9)
    assert mdp.transitions.devices() == {GPU}
    assert_within_bound(jaxdp.value_iteration(mdp), OPTIMUM)
    assert jaxdp.solve(jaxdp.problems.forest().to_sparse()).values[0] == pytest.approx(26.244)
