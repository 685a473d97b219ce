"""Expected visits and long-run frequencies of one chain, each with a bound on its total error."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array
from jaxdp.chains.chain import Chain, Classes
from jaxdp.chains.elimination import expected_visits
from jaxdp.chains.linear import run_if, solve_iteratively
from jaxdp.transitions.interface import Operator
from jaxdp.transitions.reductions import contract, gather

_ROUNDING = 4 * np.finfo(np.float64).eps
# A chance of stopping so small that the discounted visits are the long-run frequencies.
_ALMOST_NEVER = 1e-280
_FIRST_ATTEMPT_SWEEPS = 1000


def discounted_visits(
    chain: Chain, start: Array, counted: Array, tol: Array, limit: Array
) -> tuple[Array, Array]:
    """Visits ``[S]`` before the chain first leaves the ``counted`` states, and their error."""
    discount, complement = chain.process.constants.discount, chain.process.constants.complement
    start = jnp.where(counted, start, 0)
    if chain.process.fits_densely:
        matrix = chain.matrix()
        leaving = chain.lost + jnp.where(counted, 0, matrix).sum(1)
        moves = jnp.where(counted[:, None] & counted, discount * matrix, 0)
        exits = jnp.where(counted, complement + discount * leaving, 1)
        visits = contract("s,st->t", start, expected_visits(moves, exits))
        return visits, 0 * visits.sum()

    def forward(visits: Array) -> Array:
        return jnp.where(counted, discount * chain.push(visits), 0)

    def backward(durations: Array) -> Array:
        return jnp.where(counted, discount * chain.pull(durations), 0)

    visits = solve_iteratively(forward, start, tol * complement / chain.size / 2, limit).x
    misplaced = abs(start + forward(visits) - visits) + _ROUNDING * abs(visits)

    # What is misplaced in a state stays in the count for as long as an episode from there lasts.
    def by_duration(_: Array) -> Array:
        durations, residual, _ = solve_iteratively(
            backward, counted.astype(np.float64), 0.25, limit
        )
        return jnp.where(residual < 1, (misplaced * durations).sum() / (1 - residual), np.inf)

    error = misplaced.sum() / complement
    error = run_if(~(error <= tol * jnp.maximum(1, visits.sum())), by_duration, error)
    return jnp.maximum(visits, 0), error


def long_run(
    chain: Chain, classes: Classes, start: Array, tol: Array, limit: Array
) -> tuple[Array, Array]:
    """The limit ``[S]`` of the average distribution from ``start``, and its error."""
    if chain.process.fits_densely:
        return _long_run_directly(chain, classes, start)
    recurrent = classes.recurrent

    def among_transients(visits: Array) -> Array:
        return jnp.where(recurrent, 0, chain.push(visits))

    def absorb(state: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting = jnp.where(recurrent, 0, start)
        visits = solve_iteratively(among_transients, waiting, tol / chain.size / 4, limit).x
        arrivals = start + chain.push(visits)
        return arrivals, jnp.where(recurrent, 0, abs(arrivals - visits)).sum()

    arrivals, misplaced = run_if((start > 0).any(where=~recurrent), absorb, (start, jnp.zeros(())))
    shares, error = _within_classes(chain, classes, tol / 2, limit)
    weights = _per_class(classes, jnp.maximum(arrivals, 0))
    return weights * shares, misplaced + (weights * error).sum()


def _long_run_directly(chain: Chain, classes: Classes, start: Array) -> tuple[Array, Array]:
    limits = _ALMOST_NEVER * expected_visits(chain.matrix(), chain.lost + _ALMOST_NEVER)
    # Unless the chain needs longer than that to mix, all of a class's states agree.
    disagreement = abs(limits - gather(limits, classes.names)).sum(1)
    shares = contract("s,st->t", start, limits)
    error = jnp.where(classes.recurrent, disagreement, 0).max()
    error += jnp.where(classes.recurrent, 0, shares).sum()
    return jnp.where(classes.recurrent, shares, 0), error


def _per_class(classes: Classes, weights: Array) -> Array:
    """``[S] -> [S]``: the total of each recurrent state's class, and 0 elsewhere."""
    recurrent, names = classes
    totals = jax.ops.segment_sum(jnp.where(recurrent, weights, 0), names, len(names))
    return jnp.where(recurrent, gather(totals, names), 0)


def _normalised(classes: Classes, weights: Array) -> Array:
    weights = jnp.maximum(weights, 0)
    return jnp.where(classes.recurrent, weights / _per_class(classes, weights), 0)


def _homes(classes: Classes, shares: Array) -> Array:
    """``[S] -> [S]``: the likeliest state of each recurrent state's class."""
    recurrent, names = classes

    def largest(entries: Array) -> Array:
        return gather(
            jax.ops.segment_max(jnp.where(recurrent, entries, 0), names, len(names)), names
        )

    return largest(jnp.where(shares == largest(shares), jnp.arange(len(names), dtype=np.int32), 0))


def _within_classes(
    chain: Chain, classes: Classes, tol: Array, limit: Array
) -> tuple[Array, Array]:
    """Each class's stationary distribution ``[S]``, and each state's part of its error.

    Two systems have this solution. The chain that stays put half the time is not periodic, and
    converges as fast as it mixes. The visits between two returns to a home state converge as fast
    as the chain comes home, which is far sooner on a long cycle.
    """
    recurrent, states = classes.recurrent, chain.process.states()

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shares, _, number = carry
        by_returns = number == 1
        sweeps = jnp.where(number == 0, jnp.minimum(limit, _FIRST_ATTEMPT_SWEEPS), limit)

        def solve(step: Operator, away: Array, rhs: Array, goal: float, initial: Array) -> Array:
            def apply(x: Array) -> Array:
                moved = step(x)
                return jnp.where(by_returns, away * moved, recurrent * (x + moved) / 2)

            return solve_iteratively(apply, rhs, goal, sweeps, initial).x

        away = recurrent & (_homes(classes, shares) != states)
        at_home = jnp.where(by_returns & ~away, shares, 0)
        shares = _normalised(classes, solve(chain.push, away, at_home, 0.0, shares))
        misplaced = abs(chain.push(shares) - shares) + _ROUNDING * shares

        # A small residual proves nothing if the chain mixes slowly. The error is at most twice
        # the residual weighted by the time to reach home.
        homes = _homes(classes, shares)
        away = recurrent & (homes != states)
        costs = jnp.where(away, 0.5, jnp.where(by_returns | ~recurrent, 0, 0.5 - 0.5 / shares))
        times = solve(chain.pull, away, costs, 0.125, costs)
        times = jnp.where(away, times - gather(times, homes), 0)
        slowest = jnp.where(away, times - chain.pull(times), 1).min()
        return shares, jnp.where(slowest > 0, 2 * misplaced * times / slowest, np.inf), number + 1

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        return ~(_per_class(classes, carry[1]).max() <= tol) & (carry[2] < 3)

    start = _normalised(classes, jnp.ones(chain.size)), jnp.full(chain.size, np.inf), np.int32(0)
    shares, error, _ = lax.while_loop(unfinished, attempt, start)
    return shares, error
