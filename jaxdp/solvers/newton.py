"""Newton's step for a Bellman equation: x = residual + γ P x under the greedy policy."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.bellman.bounds import centred, ranges
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
from jaxdp.models.reductions import fused_argmax
from jaxdp.solvers.linear import norm, solve_directly, solve_linear, when

_FACTORISED_STATES = 512


def first_live_state(process: Process) -> Array:
    if process.terminal is None:
        return jnp.int32(0)
    return fused_argmax((~process.terminal).astype(np.float32))[1]


def newton_step(
    chain: Process, closed: Array, discount: Array, residual: Array, goal: Array, budget: Array
) -> tuple[Array, Array]:
    """x, up to a constant if ``closed``, and the sweeps of ``chain`` that it cost.

    Plain sweeps go first, and a linear solve takes over only if they converge slowly. It aims
    for an equation that holds within ``goal``, and gives up after ``budget`` sweeps.
    """
    size, anchor = chain.num_states, first_live_state(chain)
    rhs = centred(chain, closed, residual, *ranges(chain, closed, residual))
    # The constant part of x is the slowest to converge, and of no use in a closed process.
    deflation = closed.astype(chain.dtype)

    def apply(x: Array) -> Array:
        expected = chain.map_blocks(lambda block: block.expect(x)[:, 0])
        return chain.pinned(discount * (expected - deflation * x[anchor]))

    def promising(carry: tuple) -> Array:
        _, change, count = carry
        return (change > goal) & (count < 24)

    def sweep(carry: tuple) -> tuple:
        x, _, count = carry
        following = rhs + apply(x)
        return following, norm(following - x), count + 1

    def accelerate(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, count = carry
        if size > _FACTORISED_STATES:
            estimate = solve_linear(apply, rhs, goal, budget, x)
            return estimate.x, count + estimate.products
        matrix = chain.map_blocks(lambda block: block.matrix(size)[:, 0])
        matrix -= chain.pinned(jnp.full(size, deflation))[:, None] * (chain.states() == anchor)
        return solve_directly(discount * matrix, rhs), count + size

    x, change, count = lax.while_loop(promising, sweep, (rhs, norm(rhs), jnp.int32(0)))
    return when(change > 4 * goal, accelerate, (x, count))
