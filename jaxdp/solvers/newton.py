"""Newton's step for a Bellman equation: x = residual + γ P x under the greedy policy."""

import jax.numpy as jnp
from jax import lax

from jaxdp.bellman.bounds import centred, first_live_state, ranges
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
from jaxdp.solvers.linear import norm, solve_linear, when
from jaxdp.solvers.policy_iteration import Correction

_FACTORISED_STATES = 512


def newton_step(chain: Process, closed: Array, residual: Array, goal: Array) -> tuple[Array, Array]:
    """x, up to a constant if ``closed``, and the sweeps of ``chain`` that it cost.

    Plain sweeps go first, and a linear solve takes over only if they converge slowly. It aims
    for an equation that holds within ``goal``, but returns after a few hundred sweeps.
    """
    rhs = centred(chain, closed, residual, *ranges(chain, closed, residual))
    deflation = jnp.where(closed, chain.constants.discount, 0)
    equation = Correction(chain, rhs, first_live_state(chain), deflation)
    apply = equation.operator(chain.dtype)

    def promising(carry: tuple) -> Array:
        _, change, count = carry
        return (change > goal) & (count < 24)

    def sweep(carry: tuple) -> tuple:
        x, _, count = carry
        following = rhs + apply(x)
        return following, norm(following - x), count + 1

    def accelerate(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, count = carry
        if chain.fits_densely and chain.num_states <= _FACTORISED_STATES:
            return equation.solve_directly(), count + chain.num_states
        estimate = solve_linear(apply, rhs, goal, 400, x)
        return estimate.x, count + estimate.products

    x, change, count = lax.while_loop(promising, sweep, (rhs, norm(rhs), jnp.int32(0)))
    return when(change > 4 * goal, accelerate, (x, count))
