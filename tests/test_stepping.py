"""Loops that go in rounds give what plain loops give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdp import stepping


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loop_in_rounds_ends_at_the_same_step_with_every_scalar_intact(dtype):
    large = np.int32(2**31 - 100)  # which float32 would round

    def run(limit):
        def step(carry):
            count, half, odd, vector, key = carry
            return count + 1, half / 2, ~odd, vector + 1, key

        start = large, dtype(1), np.False_, np.zeros(3, dtype), jax.random.key(7)
        with stepping.launch_bound(True):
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
    with stepping.launch_bound(True):
        taken = jax.vmap(lambda n: stepping.repeat(lambda x: x + 1, n, jnp.int32(0)))(counts)
        assert stepping.whole_rounds(counts[[1, 8, 9]]).tolist() == [8, 8, 16]
    np.testing.assert_array_equal(taken, counts)
    assert stepping.whole_rounds(counts[9]) == 9
