"""Solving x = b + M x, where M is a discounted Markov chain or its transpose.

Every method reports the true residual b + M x - x, and none can make it worse than plain sweeps
would.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp import stepping
from jaxdp.arrays import Array
from jaxdp.bellman.bounds import unit_roundoff
from jaxdp.transitions.interface import Operator
from jaxdp.transitions.reductions import norm

#: Up to this many states, an LU factorisation costs less than a run of BiCGStab.
SMALL_STATES = 256
# Up to this many, it costs less than sweeps would.
_TINY_STATES = 64
# A step of BiCGStab costs about this many sweeps.
_STEP_COST = 4


class Estimate(NamedTuple):
    x: Array
    residual: Array
    products: Array  # applications of M so far


def run_if[T](condition: Array, function: Callable[[T], T], operand: T) -> T:
    """``function(operand) if condition else operand``.

    Under ``vmap``, ``lax.cond`` always runs the branch; a loop skips it if no member needs it.
    """
    with stepping.only_if(condition):
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(operand)

    def once(carry: tuple[Array, T]) -> tuple[bool, T]:
        # XLA would move whatever ignores the carry out of the loop, and so always run it.
        constants, (_, operand) = lax.optimization_barrier((traced.consts, carry))
        results = jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves(operand))
        return False, jax.tree.unflatten(jax.tree.structure(shapes), results)

    with jax.named_scope("run_if"):  # tells it from a real loop in profiles and launch counts
        return lax.while_loop(lambda carry: carry[0], once, (condition, operand))[1]


def sweep(apply: Operator, rhs: Array, x: Array, count: Array) -> tuple[Array, Array]:
    """``count`` times x ← b + M x; returns x and the one before."""
    return stepping.repeat(lambda carry: (rhs + apply(carry[0]), carry[0]), count, (x, x))


def sweep_in_pairs(apply: Operator, rhs: Array, pairs: Array) -> tuple[Array, Array]:
    """`sweep` from x = b. Two buffers take turns, which saves a copy in every sweep."""

    def pair(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # Without the barrier, XLA recomputes the first sweep for each entry of the second.
        between = lax.optimization_barrier(rhs + apply(carry[0]))
        return rhs + apply(between), between

    return stepping.repeat(pair, pairs, (rhs, rhs))


def solve_directly(matrix: Array, rhs: Array) -> Array:
    """By LU factorisation, given M as ``[S, S]``."""
    system = jnp.eye(len(rhs), dtype=matrix.dtype) - matrix
    return jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(system), rhs)


def bicgstab(
    apply: Operator, residual: Array, goal: Array, steps: Array | int
) -> tuple[Array, Array]:
    """The best correction that BiCGStab (van der Vorst, 1992) finds, and the steps it took."""

    def dot(a: Array, b: Array) -> Array:
        return (a * b).sum()

    # Scaled to 1, so that tiny right-hand sides do not underflow in the inner products.
    size = jnp.maximum(norm(residual), np.finfo(residual.dtype).tiny)
    start = residual / size
    # The residual itself is the usual shadow, but breaks down at once if it is sparse.
    shadow = start + jnp.sin(jnp.arange(len(start), dtype=start.dtype) * 12.9898) / 2

    def unfinished(carry: tuple) -> Array:
        *_, latest, lowest, taken = carry
        return (lowest * size > goal) & (latest < 1e6) & (taken < steps)

    def step(carry: tuple) -> tuple:
        x, r, direction, rho, best, _, lowest, taken = carry
        v = direction - apply(direction)
        alpha = rho / dot(shadow, v)
        s = r - alpha * v
        t = s - apply(s)
        omega = dot(t, s) / jnp.maximum(dot(t, t), np.finfo(t.dtype).tiny)
        x, r = x + alpha * direction + omega * s, s - omega * t
        latest, next_rho = norm(r), dot(shadow, r)
        direction = r + (next_rho / rho) * (alpha / omega) * (direction - omega * v)
        best, lowest = jnp.where(latest < lowest, x, best), jnp.fmin(latest, lowest)
        return x, r, direction, next_rho, best, latest, lowest, taken + 1

    zero, one = jnp.zeros_like(start), jnp.ones((), start.dtype)
    carry = (zero, start, start, dot(shadow, start), zero, one, one, jnp.int32(0))
    *_, best, _, _, taken = stepping.while_loop(unfinished, step, carry)
    return best * size, taken


def sweep_while_quick(
    apply: Operator,
    rhs: Array,
    x: Array,
    goal: Array | float,
    max_products: Array | int,
    measure: Callable = norm,
) -> Estimate:
    """Sweeps from ``x`` to a residual of ``goal``, unless they are too slow to beat a solver."""

    def quick(carry: tuple) -> Array:
        (_, residual, count), _, first = carry
        on_course = residual < 4 * first * 0.7 ** count.astype(first.dtype)
        return (residual > goal) & on_course & (count < max_products)

    def step(carry: tuple) -> tuple:
        estimate, x, first = carry
        following = rhs + apply(x)
        residual = measure(following - x)
        first = jnp.where(estimate.products == 0, residual, first)
        return Estimate(x, residual, estimate.products + 1), following, first

    huge = jnp.full((), np.finfo(rhs.dtype).max / 8, rhs.dtype)
    return stepping.while_loop(quick, step, (Estimate(x, huge, jnp.int32(0)), x, huge))[0]


def solve_iteratively(
    apply: Operator,
    rhs: Array,
    goal: Array | float = 0.0,
    max_products: Array | int = 1_000_000,
    initial: Array | None = None,
    measure: Callable = norm,
) -> Estimate:
    """Iterate until the residual's ``measure`` is at most ``goal``, or as small as rounding allows.

    If plain sweeps are slow, rounds of BiCGStab follow, each twice as long as the last and kept
    only if the true residual fell. After a poor round, sweeps get as much time, as they always
    converge. The caller must check ``residual``.
    """
    unit = unit_roundoff(rhs.dtype)

    def enough(x: Array) -> Array:
        return jnp.maximum(goal, 8 * unit * measure(x))

    def unfinished(carry: tuple[Estimate, Array, Array]) -> Array:
        (x, residual, products), _, stuck = carry
        return (residual > enough(x)) & (products < max_products) & ~stuck

    def improve(carry: tuple[Estimate, Array, Array]) -> tuple[Estimate, Array, Array]:
        (x, before, products), length, _ = carry
        length = jnp.minimum(length, (max_products - products) // (2 + _STEP_COST) + 1)
        residual = rhs + apply(x) - x
        # BiCGStab watches the largest entry, so ask that to shrink as the measure must.
        aim = norm(residual) * enough(x) / before / 2
        correction, steps = bicgstab(apply, residual, aim, length.astype(np.int32))
        candidate = x + correction
        after = measure(rhs + apply(candidate) - candidate)
        x = jnp.where(after < before, candidate, x)
        count = jnp.where(after < before / 4, 1, _STEP_COST * length).astype(np.int32)
        following, x = sweep(apply, rhs, x, count)
        after = measure(following - x)
        stuck = (after > before / 2) & (after <= 1024 * unit * measure(x))
        estimate = Estimate(x, after, products + 2 * steps + count + 2)
        return estimate, 2 * length.astype(np.int32), stuck

    x = rhs if initial is None else initial
    start = sweep_while_quick(apply, rhs, x, goal, max_products, measure)
    return stepping.while_loop(unfinished, improve, (start, jnp.int32(64), jnp.bool_(False)))[0]


def solve_linear(
    apply: Operator,
    matrix: Callable[[], Array] | None,
    rhs: Array,
    goal: Array | float,
    max_products: Array | int,
    measure: Callable = norm,
) -> Estimate:
    """By whichever method costs least. ``matrix()`` is M, if that may be built and factorised.

    Iterating comes first, for about as long as a factorisation would take.
    """
    size = len(rhs)
    if matrix is None:
        return solve_iteratively(apply, rhs, goal, max_products, measure=measure)

    def factorise(tried: Estimate) -> Estimate:
        x = solve_directly(matrix(), rhs)
        return Estimate(x, measure(rhs + apply(x) - x), tried.products + size)

    if size <= _TINY_STATES:
        return factorise(Estimate(rhs, rhs[0], jnp.int32(0)))
    if size <= 2 * SMALL_STATES:
        tried = sweep_while_quick(apply, rhs, rhs, goal, size, measure)
    else:
        tried = solve_iteratively(apply, rhs, goal, size // 4, measure=measure)
    return run_if(~(tried.residual <= goal), factorise, tried)
