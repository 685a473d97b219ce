"""Solving (I - γP) x = b and its transpose for one policy, to a checked accuracy."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.bellman.bounds import outline, unit_roundoff
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
from jaxdp.solvers.linear import Operator, norm, solve_directly, solve_linear

_FACTORISED_STATES = 256
# Beyond this many sweeps and ten a state, the system counts as unsolvable.
_MOST_SWEEPS = 100_000
# The largest relative error that rounding may excuse.
_LOOSEST = 1e-3


def solve_chain(
    chain: Process, rhs: Array, accuracy: Array, transposed: bool, maybe_undiscounted: bool
) -> Array:
    """x ``[S]``, 0 at terminal states, and NaN where it does not exist or was not found.

    The residual is at most ``accuracy`` times ``rhs``, or down to rounding, in the norm in which
    γP contracts: the largest entry, or for the transpose the sum.
    """
    live = chain.pinned(jnp.ones(chain.num_states, chain.dtype)) > 0
    endless = _may_not_end(chain, live) if maybe_undiscounted else jnp.zeros_like(live)
    live &= ~endless
    size = norm(jnp.where(live, rhs, 0))
    # Scaled to 1, so that neither tolerances nor inner products notice a tiny cotangent.
    scaled = jnp.where(live, rhs / jnp.where(size > 0, size, 1), 0)
    x = jnp.where(size == 0, 0, size * _solve(chain, live, scaled, accuracy, transposed))
    return jnp.where((endless & (rhs != 0)).any() if transposed else endless, np.nan, x)


def _may_not_end(chain: Process, live: Array) -> Array:
    """``[S]``: with γ = 1, the states whose episode can last for ever."""
    ends = ~live | (chain.constants.complement != 0)
    leaks = chain.map_blocks(lambda block: block.leaks)
    return _can_reach(chain, ~_can_reach(chain, ends if leaks is None else ends | leaks[:, 0]))


def _can_reach(chain: Process, goals: Array) -> Array:
    def widen(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        marks = carry[0].astype(np.float32)
        found = chain.map_blocks(lambda block: block.highest(marks)[:, 0] > 0) & ~carry[0]
        return carry[0] | found, found.any()

    return lax.while_loop(lambda carry: carry[1], widen, (goals, goals.any() & ~goals.all()))[0]


def _solve(chain: Process, live: Array, rhs: Array, accuracy: Array, transposed: bool) -> Array:
    discount, complement = chain.constants.discount, chain.constants.complement
    measure = (lambda x: abs(x).sum()) if transposed else norm
    goal = accuracy * measure(rhs)

    if chain.fits_densely and chain.num_states <= _FACTORISED_STATES:
        matrix = chain.map_blocks(lambda block: block.matrix(chain.num_states)[:, 0])
        matrix = jnp.where(live[:, None] & live, discount * matrix, 0)
        matrix = matrix.T if transposed else matrix
        x = solve_directly(matrix, rhs)
        return _checked(x, measure(rhs + (matrix * x).sum(1) - x), rhs, goal, measure)

    propagate = chain.propagator(chain.dtype)

    # Where no episode ends, the slowest mode is known: constants for P, and the total for its
    # transpose. Subtracting the mean removes it from the iteration.
    closed = outline(chain).closed & (complement > 0)
    share = jnp.where(closed, discount / live.sum(), 0)
    horizon = 1 / jnp.where(closed, complement, 1)

    def apply(x: Array) -> Array:
        moved = jax.vjp(propagate, x)[1](x)[0] if transposed else propagate(x)
        return jnp.where(live, moved - share * x.sum(), 0)

    def slowest_mode(x: Array) -> Array:
        return jnp.where(live, share * horizon * x.sum(), 0)

    if transposed:
        x, residual = _iterate(apply, rhs + slowest_mode(rhs), goal / 2, measure)
        return _checked(x, 2 * residual, rhs, goal, measure)
    x, residual = _iterate(apply, rhs, goal, measure)
    return _checked(x + slowest_mode(x), residual, rhs, goal, measure)


def _checked(x: Array, residual: Array, rhs: Array, goal: Array, measure: Callable) -> Array:
    rounding = unit_roundoff(x.dtype) * measure(x)
    met = residual <= jnp.maximum(goal, 4096 * rounding)
    return jnp.where(met & (residual + 4 * rounding <= _LOOSEST * measure(rhs)), x, np.nan)


def _iterate(apply: Operator, rhs: Array, goal: Array, measure: Callable) -> tuple[Array, Array]:
    """x = rhs + apply(x), and its residual: by sweeps while they gain fast, then `solve_linear`."""
    budget = min(_MOST_SWEEPS + 10 * len(rhs), np.iinfo(np.int32).max // 4)

    def gaining(carry: tuple[Array, ...]) -> Array:
        _, _, residual, expected = carry
        return (residual > goal) & (residual < expected)

    def sweep(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        _, x, _, expected = carry
        following = rhs + apply(x)
        return x, following, measure(following - x), 0.7 * expected

    start = jnp.zeros_like(rhs), rhs, measure(rhs), 4 * measure(rhs)
    x, following, residual, _ = lax.while_loop(gaining, sweep, start)

    def unfinished(carry: tuple[Array, ...]) -> Array:
        _, change, before = carry
        return (measure(change) > goal) & (measure(change) < before / 2)

    def accelerate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, change, _ = carry
        # `solve_linear` watches the largest entry, so ask that to shrink as the norm must.
        aim = norm(change) * goal / measure(change) / 2
        estimate = solve_linear(apply, rhs, aim, budget, x)
        before = jnp.where(estimate.products < budget, measure(change), 0)
        return estimate.x, rhs + apply(estimate.x) - estimate.x, before

    infinity = jnp.full_like(residual, np.inf)
    x, change, _ = lax.while_loop(unfinished, accelerate, (x, following - x, infinity))
    return x, measure(change)
