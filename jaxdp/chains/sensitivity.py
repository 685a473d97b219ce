"""Solving (I - γP) x = b and its transpose for one policy, to a checked accuracy."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp import stepping
from jaxdp.arrays import Array, DType
from jaxdp.bellman.bounds import summarise, unit_roundoff
from jaxdp.chains.graph import NEVER, distances, fixed_point, highest_next
from jaxdp.chains.linear import run_if, solve_linear, sweep_in_pairs
from jaxdp.transitions.interface import Operator
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import norm

# Beyond this many sweeps and ten a state, the system counts as unsolvable.
_MOST_SWEEPS = 100_000
# Up to this many, float32 sweeps cost no more than BiCGStab does even where it does well.
_MOST_NARROW_SWEEPS = 1000
# Up to this many states, a factorisation costs no more than a dozen sweeps.
_FEW_STATES = 32
# The largest relative error that rounding may excuse.
_LOOSEST = 1e-3


def solve_chain(
    chain: Process,
    rhs: Array,
    accuracy: Array,
    transposed: bool,
    maybe_undiscounted: bool,
    traps_end: bool,
) -> Array:
    """x ``[S]``, 0 at terminal states, and NaN where it does not exist or was not found.

    The residual is at most ``accuracy`` times ``rhs``, or down to rounding, in the norm in which
    γP contracts: the largest entry, or for the transpose the sum. If ``traps_end``, a state from
    which no episode ends counts as terminal.
    """
    live = chain.zero_terminal(jnp.ones(chain.num_states, chain.dtype)) > 0
    endless = jnp.zeros_like(live)
    if traps_end:
        live &= ~_trapped(chain, live)
    elif maybe_undiscounted:
        marks = _trapped(chain, live).astype(np.float32)
        endless = fixed_point(lambda marks: highest_next(chain, None, marks, 0), marks) > 0
    live &= ~endless
    size = norm(jnp.where(live, rhs, 0))
    # Scaled to 1, so that neither tolerances nor inner products notice a tiny cotangent.
    scaled = jnp.where(live, rhs / jnp.where(size > 0, size, 1), 0)
    x = jnp.where(size == 0, 0, size * _solve(chain, live, scaled, accuracy, transposed))
    return jnp.where((endless & (rhs != 0)).any() if transposed else endless, np.nan, x)


def _trapped(chain: Process, live: Array) -> Array:
    """``[S]``: with γ = 1, the states whose episode cannot end."""
    return distances(chain, None, ~live | (chain.constants.complement != 0)) == NEVER


def _solve(chain: Process, live: Array, rhs: Array, accuracy: Array, transposed: bool) -> Array:
    discount, complement = chain.constants.discount, chain.constants.complement
    measure = (lambda x: abs(x).sum()) if transposed else norm
    goal = accuracy * measure(rhs)

    # Where no episode ends, the slowest mode is known: constants for P, and the total for its
    # transpose. Subtracting the mean removes it from the iteration.
    closed = summarise(chain).closed & (complement > 0)
    share = jnp.where(closed, discount / live.sum(), 0)
    horizon = 1 / jnp.where(closed, complement, 1)

    def operator(dtype: DType) -> Operator:
        propagate, part = chain.propagator(dtype), share.astype(dtype)

        def apply(x: Array) -> Array:
            moved = jax.vjp(propagate, x)[1](x)[0] if transposed else propagate(x)
            return jnp.where(live, moved - part * x.sum(), 0)

        return apply

    def slowest_mode(x: Array) -> Array:
        return jnp.where(live, share * horizon * x.sum(), 0)

    def dense() -> Array:
        rows = jnp.where(live[:, None] & live, discount * chain.matrix(), 0)
        return (rows.T if transposed else rows) - share * live[:, None]

    apply, matrix = operator(chain.dtype), dense if chain.fits_densely else None
    # Removing the slowest mode from the transpose may double its residual.
    deflated, factor = (rhs + slowest_mode(rhs), 2) if transposed else (rhs, 1)

    def finish(so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        x, left = so_far
        found = solve_linear(apply, matrix, left, goal / factor, _budget(rhs), measure)
        return x + found.x, left + apply(found.x) - found.x

    if len(rhs) <= _FEW_STATES and chain.fits_densely:
        x, left = finish((jnp.zeros_like(rhs), deflated))
    else:
        half_of_lu = (len(rhs) + 30) ** 3 / 48 / chain.costs.propagation if matrix else np.inf
        most, narrow = jnp.minimum(half_of_lu, _MOST_NARROW_SWEEPS), operator(np.float32)
        x, left = _sweep_narrowly(apply, narrow, deflated, goal / factor, measure, most)
        x, left = run_if(~(measure(left) <= goal / factor), finish, (x, left))
    x = x if transposed else x + slowest_mode(x)
    return _checked(x, factor * measure(left), rhs, goal, measure)


def _sweep_narrowly(
    apply: Operator, narrow: Operator, rhs: Array, goal: Array, measure: Callable, most: Array
) -> tuple[Array, Array]:
    """x and its residual, after rounds of float32 sweeps that each correct the last one's."""

    def unfinished(carry: tuple[Array, ...]) -> Array:
        return (measure(carry[1]) > goal) & (carry[3] < most)

    def correct(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, left, pairs, spent = carry
        before = measure(left)
        scaled = (left / norm(left)).astype(np.float32)
        x += norm(left) * sweep_in_pairs(narrow, scaled, pairs)[0]
        left = rhs + apply(x) - x
        after, spent = measure(left), spent + 2 * pairs
        needed = jnp.ceil(pairs * jnp.log(goal / after) / jnp.log(after / before)) + 1
        pairs = jnp.where(needed > 0, jnp.minimum(needed, spent / 2), spent / 2).clip(1, 64)
        return x, left, pairs.astype(np.int32), spent

    start: tuple[Array, ...] = jnp.zeros_like(rhs), rhs, np.int32(6), np.int32(0)
    x, left, *_ = stepping.while_loop(unfinished, correct, start)
    return x, left


def solve_balance(
    apply: Operator,
    matrix: Callable[[], Array] | None,
    rhs: Array,
    accuracy: Array,
    transposed: bool,
) -> Array:
    """x = b + M x or its transpose, for an M that moves weight between states; else NaN."""
    size = norm(rhs)
    rhs = rhs / jnp.where(size > 0, size, 1) / 2
    measure = norm if transposed else (lambda x: abs(x).sum())

    # Half steps have the same solution, and converge on a periodic chain too.
    def halfway(x: Array) -> Array:
        return (x + (jax.vjp(apply, x)[1](x)[0] if transposed else apply(x))) / 2

    def dense() -> Array:
        return (jnp.eye(len(rhs)) + (matrix().T if transposed else matrix())) / 2  # type: ignore[misc]

    goal = accuracy * measure(rhs)
    found = solve_linear(halfway, matrix and dense, rhs, goal, _budget(rhs), measure)
    return jnp.where(size == 0, 0, size * _checked(found.x, found.residual, rhs, goal, measure))


def _budget(rhs: Array) -> int:
    return min(_MOST_SWEEPS + 10 * len(rhs), np.iinfo(np.int32).max // 8)


def _checked(x: Array, residual: Array, rhs: Array, goal: Array, measure: Callable) -> Array:
    rounding = unit_roundoff(x.dtype) * measure(x)
    met = residual <= jnp.maximum(goal, 4096 * rounding)
    return jnp.where(met & (residual + 4 * rounding <= _LOOSEST * measure(rhs)), x, np.nan)
