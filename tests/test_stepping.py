"""Loops that go in rounds give what plain loops give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdp import stepping
from jaxdp.chains.linear import run_if

LIGHT = stepping.Light(backups=True, policy_sweeps=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loop_in_rounds_ends_at_the_same_step_with_every_scalar_intact(dtype):
    large = np.int32(2**31 - 100)  # which float32 would round

    def run(limit):
        def step(carry):
            count, half, odd, vector, key = carry
            return count + 1, half / 2, ~odd, vector + 1, key

        start = large, dtype(1), np.False_, np.zeros(3, dtype), jax.random.key(7)
        with stepping.in_rounds(LIGHT):
            return stepping.while_loop(lambda carry: carry[0] - large < limit, step, start)

    limits = np.array([0, 1, 7, 8, 9, 21])
    with jax.enable_x64(dtype == np.float64):
        count, half, odd, vector, key = jax.jit(jax.vmap(run))(limits)
        assert (key == jax.random.key(7)).all()
    assert (count.dtype, half.dtype, odd.dtype) == (np.int32, dtype, bool)
    np.testing.assert_array_equal(count, large + limits)
    np.testing.assert_array_equal(half, 0.5**limits)
    np.testing.assert_array_equal(odd, limits % 2)
    np.testing.assert_array_equal(vector, np.outer(limits, np.ones(3)))


def test_repeating_takes_exactly_the_steps_asked_for():
    counts = np.arange(20, dtype=np.int32)
    with stepping.in_rounds(LIGHT):
        taken = jax.vmap(lambda n: stepping.repeat(lambda x: x + 1, n, jnp.int32(0)))(counts)
        assert stepping.whole_rounds(counts[[1, 8, 9]]).tolist() == [8, 8, 16]
    np.testing.assert_array_equal(taken, counts)
    assert stepping.whole_rounds(counts[9]) == 9


def test_under_vmap_inner_loops_do_not_run_for_a_member_whose_step_is_discarded():
    steps = []

    def count_to(limit):
        def step(n):
            jax.debug.callback(lambda: steps.append(1))
            return n + 1

        return stepping.while_loop(lambda n: n < limit, step, jnp.int32(0))

    def member(wanted, limit):
        with stepping.in_rounds(LIGHT):
            branch = run_if(wanted, lambda _: count_to(limit), jnp.int32(-1))
            loop = stepping.while_loop(lambda n: wanted & (n < 0), lambda _: count_to(limit), -1)
        return branch, loop

    found = jax.vmap(member)(np.array([True, False]), np.array([3, 1000], np.int32))
    np.testing.assert_array_equal(found, [[3, -1], [3, -1]])
    assert len(steps) == 2 * stepping.ROUND
