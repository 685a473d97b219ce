"""Solving x = b + M x, where M is a discounted Markov chain or its transpose.

Every method reports the true residual max|b + M x - x|, and none can make it worse than plain
sweeps would.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.bellman.bounds import unit_roundoff
from jaxdp.models.arrays import Array
from jaxdp.models.reductions import contract, fused_max

T = TypeVar("T")
Operator = Callable[[Array], Array]


class Estimate(NamedTuple):
    x: Array
    residual: Array
    products: Array  # applications of M so far


def when(condition: Array, function: Callable[[T], T], operand: T) -> T:
    """``function(operand) if condition else operand``.

    Under ``vmap``, ``lax.cond`` always runs the branch; a loop skips it if no member needs it.
    """
    return lax.while_loop(lambda c: c[0], lambda c: (False, function(c[1])), (condition, operand))[
        1
    ]


def norm(vector: Array) -> Array:
    return fused_max(abs(vector))


def sweep(apply: Operator, rhs: Array, x: Array, count: Array) -> tuple[Array, Array]:
    """``count`` times x ← b + M x; returns x and the one before."""
    return lax.fori_loop(np.int32(0), count, lambda _, c: (rhs + apply(c[0]), c[0]), (x, x))


def sweep_in_pairs(apply: Operator, rhs: Array, pairs: Array) -> tuple[Array, Array]:
    """`sweep` from x = b. Two buffers take turns, which saves a copy in every sweep."""

    def pair(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # Without the barrier, XLA recomputes the first sweep for each entry of the second.
        between = lax.optimization_barrier(rhs + apply(carry[0]))
        return rhs + apply(between), between

    return lax.fori_loop(np.int32(0), pairs, pair, (rhs, rhs))


def solve_directly(matrix: Array, rhs: Array) -> Array:
    """By LU factorisation, given M as ``[S, S]``."""
    system = jnp.eye(len(rhs), dtype=matrix.dtype) - matrix
    return jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(system), rhs)


def bicgstab(
    apply: Operator, residual: Array, goal: Array, steps: Array | int
) -> tuple[Array, Array]:
    """The best correction that BiCGStab (van der Vorst, 1992) finds, and the steps it took."""

    def dot(a: Array, b: Array) -> Array:
        return contract("s,s->", a, b)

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
    *_, best, _, _, taken = lax.while_loop(unfinished, step, carry)
    return best * size, taken


def solve_linear(
    apply: Operator,
    rhs: Array,
    goal: Array | float = 0.0,
    max_products: Array | int = 1_000_000,
    initial: Array | None = None,
) -> Estimate:
    """Iterate until the residual is at most ``goal``, or as small as rounding lets it be.

    Rounds of BiCGStab, kept only if the true residual fell, alternate with plain sweeps, which
    always converge. The rounds double in length. The caller must check ``residual``.
    """
    unit = unit_roundoff(rhs.dtype)

    def enough(x: Array) -> Array:
        return jnp.maximum(goal, 8 * unit * norm(x))

    def unfinished(carry: tuple[Estimate, Array, Array]) -> Array:
        (x, residual, products), _, stuck = carry
        return (residual > enough(x)) & (products < max_products) & ~stuck

    def improve(carry: tuple[Estimate, Array, Array]) -> tuple[Estimate, Array, Array]:
        (x, before, products), length, _ = carry
        length = jnp.minimum(length, (max_products - products) // 3 + 1).astype(np.int32)
        residual = rhs + apply(x) - x
        correction, steps = bicgstab(apply, residual, enough(x), length)
        candidate = x + correction
        after = norm(rhs + apply(candidate) - candidate)
        x = jnp.where(after < norm(residual), candidate, x)
        count = jnp.where(after < before / 4, 1, length)
        _, x = pair = sweep(apply, rhs, x, count)
        after = norm(pair[0] - x)
        stuck = (after > before / 2) & (after <= 1024 * unit * norm(x))
        return Estimate(x, after, products + 2 * steps + count + 2), 2 * length, stuck

    x = rhs if initial is None else initial
    start = Estimate(x, jnp.full((), np.inf, rhs.dtype), jnp.int32(0))
    return lax.while_loop(unfinished, improve, (start, jnp.int32(64), jnp.bool_(False)))[0]
