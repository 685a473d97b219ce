"""Expected visits and long-run frequencies of one chain, each with a bound on its total error."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.analysis.chain import Chain, Classes
from jaxdp.analysis.elimination import expected_visits
from jaxdp.models.arrays import Array
from jaxdp.models.reductions import gather
from jaxdp.models.rows import FULL
from jaxdp.solvers.linear import solve_linear, when

_ROUNDING = 4 * np.finfo(np.float64).eps
# A chance of stopping so small that the discounted visits are the long-run frequencies.
_ALMOST_NEVER = 1e-280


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
        visits = jnp.dot(start, expected_visits(moves, exits), precision=FULL)
        return visits, 0 * visits.sum()

    def forward(visits: Array) -> Array:
        return jnp.where(counted, discount * chain.push(visits), 0)

    def backward(durations: Array) -> Array:
        return jnp.where(counted, discount * chain.pull(durations), 0)

    visits = solve_linear(forward, start, tol * complement / chain.size / 2, limit).x
    misplaced = abs(start + forward(visits) - visits) + _ROUNDING * abs(visits)

    # What is misplaced in a state stays in the count for as long as an episode from there lasts.
    def by_duration(_: Array) -> Array:
        durations, residual, _ = solve_linear(backward, counted.astype(np.float64), 0.25, limit)
        return jnp.where(residual < 1, (misplaced * durations).sum() / (1 - residual), np.inf)

    error = misplaced.sum() / complement
    error = when(~(error <= tol * jnp.maximum(1, visits.sum())), by_duration, error)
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
        visits = solve_linear(among_transients, waiting, tol / chain.size / 4, limit).x
        arrivals = start + chain.push(visits)
        return arrivals, jnp.where(recurrent, 0, abs(arrivals - visits)).sum()

    arrivals, misplaced = when((start > 0).any(where=~recurrent), absorb, (start, jnp.zeros(())))
    shares, error = _within_classes(chain, classes, limit)
    weights = _per_class(classes, jnp.maximum(arrivals, 0))
    return weights * shares, misplaced + (weights * error).sum()


def _long_run_directly(chain: Chain, classes: Classes, start: Array) -> tuple[Array, Array]:
    limits = _ALMOST_NEVER * expected_visits(chain.matrix(), chain.lost + _ALMOST_NEVER)
    # Unless the chain needs longer than that to mix, all of a class's states agree.
    disagreement = abs(limits - gather(limits, classes.names)).sum(1)
    shares = jnp.dot(start, limits, precision=FULL)
    error = jnp.where(classes.recurrent, disagreement, 0).max()
    error += jnp.where(classes.recurrent, 0, shares).sum()
    return jnp.where(classes.recurrent, shares, 0), error


def _per_class(classes: Classes, weights: Array) -> Array:
    """``[S] -> [S]``: the total of each recurrent state's class, and 0 elsewhere."""
    recurrent, names = classes
    totals = jax.ops.segment_sum(jnp.where(recurrent, weights, 0), names, len(names))
    return jnp.where(recurrent, gather(totals, names), 0)


def _within_classes(chain: Chain, classes: Classes, limit: Array) -> tuple[Array, Array]:
    """Each class's stationary distribution ``[S]``, and each state's part of its error."""
    recurrent, names = classes

    def normalised(weights: Array) -> Array:
        return jnp.where(recurrent, weights / _per_class(classes, weights), 0)

    # Staying put half the time removes periodicity and changes no stationary distribution.
    def forward(shares: Array) -> Array:
        return (shares + chain.push(shares)) / 2

    def backward(times: Array) -> Array:
        return jnp.where(recurrent, (times + chain.pull(times)) / 2, 0)

    even = normalised(jnp.ones(chain.size))
    shares = normalised(jnp.maximum(solve_linear(forward, 0 * even, 0.0, limit, even).x, 0))
    misplaced = abs(chain.push(shares) - shares) + _ROUNDING * shares

    # A small residual proves nothing if the chain mixes slowly. The error is at most twice the
    # residual weighted by the time to reach any one state, so choose each class's likeliest.
    likeliest = shares == gather(jax.ops.segment_max(shares, names, chain.size), names)
    states = chain.process.states()
    candidates = jnp.where(recurrent & likeliest, states, 0)
    homes = gather(jax.ops.segment_max(candidates, names, chain.size), names)
    away = recurrent & (homes != states)
    costs = jnp.where(recurrent, jnp.where(away, 1, 1 - 1 / shares), 0)
    times = solve_linear(backward, costs / 2, 0.125, limit).x
    times = jnp.where(away, times - gather(times, homes), 0)
    slowest = jnp.where(away, times - chain.pull(times), 1).min()
    return shares, jnp.where(slowest > 0, 2 * misplaced * times / slowest, np.inf)
