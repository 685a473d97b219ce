"""Expected visits and long-run frequencies of one chain, each with a bound on its total error.

A small chain is solved by elimination. A larger one is iterated for about as long as that would
take, and eliminated only if the bound is still too large. All of it needs float64.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp import stepping
from jaxdp.arrays import Array
from jaxdp.chains.chain import Chain, Classes
from jaxdp.chains.elimination import expected_visits
from jaxdp.chains.linear import SMALL_STATES, run_if, solve_iteratively
from jaxdp.transitions.interface import Operator
from jaxdp.transitions.reductions import contract, gather

_ROUNDING = 4 * np.finfo(np.float64).eps
# A chance of stopping so small that the discounted visits are the long-run frequencies.
_ALMOST_NEVER = 1e-280
_FIRST_ATTEMPT_SWEEPS = 2000


def _total(weights: Array) -> Array:
    return abs(weights).sum()


def always_eliminates(chain: Chain) -> bool:
    return chain.size <= SMALL_STATES and chain.process.fits_densely


def _worthwhile(chain: Chain, limit: Array) -> Array:
    """The sweeps to spend on one linear system: at most half the cost of elimination."""
    if not chain.process.fits_densely:
        return limit
    sweep = chain.process.costs.propagation + 4 * chain.size + 2000
    return jnp.minimum(limit, jnp.int32(chain.size**3 / 20 / sweep))


def all_visits(chain: Chain) -> Array:
    """``[S, S]``: (I - γP)⁻¹, where nothing follows a terminal state; inf for endless visits."""
    discount, complement = chain.process.constants.discount, chain.process.constants.complement
    moves = jnp.where(chain.terminal[:, None], 0, discount * chain.matrix())
    exits = jnp.where(chain.terminal, 1, complement + discount * chain.lost)
    visits = expected_visits(moves, exits + _ALMOST_NEVER)
    return jnp.where(visits > _ALMOST_NEVER**-0.5, np.inf, visits)


def visits_by_elimination(chain: Chain, start: Array, counted: Array) -> tuple[Array, Array]:
    """Visits ``[S]`` before the chain first leaves the ``counted`` states, and their error."""
    discount, complement = chain.process.constants.discount, chain.process.constants.complement
    matrix = chain.matrix()
    leaving = chain.lost + jnp.where(counted, 0, matrix).sum(1)
    moves = jnp.where(counted[:, None] & counted, discount * matrix, 0)
    exits = jnp.where(counted, complement + discount * leaving, 1)
    visits = contract("s,st->t", jnp.where(counted, start, 0), expected_visits(moves, exits))
    return visits, 0 * visits.sum()


def visits_by_iteration(
    chain: Chain, start: Array, counted: Array, tol: Array, limit: Array
) -> tuple[Array, Array]:
    """As `visits_by_elimination`. The error is a share of all visits."""
    discount, complement = chain.process.constants.discount, chain.process.constants.complement
    start, limit = jnp.where(counted, start, 0), _worthwhile(chain, limit)

    def forward(visits: Array) -> Array:
        return jnp.where(counted, discount * chain.push(visits), 0)

    def backward(durations: Array) -> Array:
        return jnp.where(counted, discount * chain.pull(durations), 0)

    # Where no episode ends the total is known, and sweeps from it converge as the chain mixes.
    closed = counted.all() & ~chain.leaks.any() & (complement > 0)
    least = jnp.where(closed, 1 / complement, 1)
    goal = tol * least * complement / 2
    visits = solve_iteratively(forward, start, goal, limit, least * start, _total).x
    visits = jnp.maximum(visits, 0)
    misplaced = abs(start + forward(visits) - visits) + _ROUNDING * visits
    misplaced /= jnp.maximum(1, visits.sum())

    # What is misplaced in a state stays in the count for as long as an episode from there lasts.
    def by_duration(_: Array) -> Array:
        durations, residual, _ = solve_iteratively(
            backward, counted.astype(np.float64), 0.25, limit
        )
        return jnp.where(residual < 1, (misplaced * durations).sum() / (1 - residual), np.inf)

    error = misplaced.sum() / complement
    return visits, run_if(~(error <= tol), by_duration, error)


class LongRun(NamedTuple):
    #: ``[S]``: the limit of the average distribution, or at a transient state its expected visits.
    weights: Array
    error: Array  # of the limit


def long_run_if_unique(chain: Chain, tol: Array, limit: Array) -> LongRun:
    """The stationary distribution, with no search for classes.

    Its bound proves that every state reaches one home state, and is inf otherwise.
    """
    everywhere, closed = Classes(jnp.ones(chain.size, bool), None), ~chain.leaks.any()
    sweeps = closed * jnp.minimum(_worthwhile(chain, limit), _FIRST_ATTEMPT_SWEEPS)
    uniform = jnp.full(chain.size, 1 / chain.size)
    # The time to reach home is seldom much above the number of states.
    goal = tol / (8 * chain.size + 1e4)
    shares, errors = _attempt(chain, everywhere, uniform, np.False_, goal, sweeps)
    error = jnp.where(closed, errors.sum(), np.inf)
    # A share above the error is truly positive. What it cannot reach is transient, and gets 0.
    recurrent = chain.reachable_from((shares > error) | ~(shares.max() > error))
    # What is taken from the transient states was all error, so it can do no worse elsewhere.
    return LongRun(_normalised(Classes(recurrent, None), shares), error)


def long_run(chain: Chain, classes: Classes, start: Array, tol: Array, limit: Array) -> LongRun:
    """For any chain, from the distribution ``start``."""
    if chain.process.fits_densely:
        return _long_run_by_elimination(chain, classes, start)
    recurrent = classes.recurrent

    def among_transients(visits: Array) -> Array:
        return jnp.where(recurrent, 0, chain.push(visits))

    def absorb(_: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting = jnp.where(recurrent, 0, start)
        visits = solve_iteratively(among_transients, waiting, tol / chain.size / 4, limit).x
        arrivals = start + chain.push(visits)
        return arrivals, jnp.where(recurrent, 0, abs(arrivals - visits)).sum()

    arrivals, misplaced = run_if((start > 0).any(where=~recurrent), absorb, (start, jnp.zeros(())))
    shares, error = _within_classes(chain, classes, tol / 2, limit)
    weights = classes.total(jnp.maximum(arrivals, 0))
    error = misplaced + (weights * error).sum()
    return LongRun(jnp.where(recurrent, weights * shares, arrivals), error)


def _long_run_by_elimination(chain: Chain, classes: Classes, start: Array) -> LongRun:
    limits = _ALMOST_NEVER * expected_visits(chain.matrix(), chain.lost + _ALMOST_NEVER)
    # Unless the chain needs longer than that to mix, all of a class's states agree.
    disagreement = abs(limits - gather(limits, classes.names)).sum(1)
    shares = contract("s,st->t", start, limits)
    error = jnp.where(classes.recurrent, disagreement, 0).max()
    error += jnp.where(classes.recurrent, 0, shares).sum()
    return LongRun(jnp.where(classes.recurrent, shares, shares / _ALMOST_NEVER), error)


def _normalised(classes: Classes, weights: Array) -> Array:
    weights = jnp.maximum(weights, 0)
    return jnp.where(classes.recurrent, weights / classes.total(weights), 0)


def _homes(classes: Classes, shares: Array) -> Array:
    """``[S] -> [S]``: the likeliest state of each recurrent state's class."""
    states = jnp.arange(len(shares), dtype=np.int32)
    return classes.largest(jnp.where(shares == classes.largest(shares), states, 0))


def _attempt(
    chain: Chain, classes: Classes, shares: Array, by_returns: Array, goal: Array, sweeps: Array
) -> tuple[Array, Array]:
    """Better ``shares`` within each class, and each state's part of their error.

    Two systems have this solution. The chain that sometimes stays put is not periodic, and
    converges as fast as it mixes. The visits between two returns to a home state converge as fast
    as the chain comes home, which is far sooner on a long cycle.
    """
    recurrent, states = classes.recurrent, chain.process.states()

    def system(step: Operator, away: Array) -> Operator:
        def apply(x: Array) -> Array:
            moved = step(x)
            return jnp.where(by_returns, away * moved, recurrent * (x + 3 * moved) / 4)

        return apply

    away = recurrent & (_homes(classes, shares) != states)
    at_home = jnp.where(by_returns & ~away, shares, 0)
    found = solve_iteratively(system(chain.push, away), at_home, goal, sweeps, shares, _total)
    shares = _normalised(classes, found.x)
    misplaced = abs(chain.push(shares) - shares) + _ROUNDING * shares

    # A small residual proves nothing if the chain mixes slowly. The error is at most twice the
    # residual weighted by the time to reach home.
    homes = _homes(classes, shares)
    away = recurrent & (homes != states)
    costs = jnp.where(away, 1, jnp.where(by_returns | ~recurrent, 0, 1 - 1 / shares))
    times = solve_iteratively(system(chain.pull, away), costs, 0.25, sweeps, costs).x
    times = jnp.where(away, times - gather(times, homes), 0)
    rounding = _ROUNDING * (chain.process.constants.terms + 1) * abs(times)
    slowest = jnp.where(away, times - chain.pull(times) - rounding, 2).min()
    return shares, jnp.where(slowest > 0, 2 * misplaced * times / slowest, np.inf)


def _within_classes(
    chain: Chain, classes: Classes, tol: Array, limit: Array
) -> tuple[Array, Array]:
    """Each class's stationary distribution ``[S]``, and each state's part of its error."""

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shares, _, number = carry
        sweeps = jnp.where(number == 0, jnp.minimum(limit, _FIRST_ATTEMPT_SWEEPS), limit)
        return *_attempt(chain, classes, shares, number == 1, 0 * tol, sweeps), number + 1

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        return ~(classes.total(carry[1]).max() <= tol) & (carry[2] < 3)

    start = _normalised(classes, jnp.ones(chain.size)), jnp.full(chain.size, np.inf), np.int32(0)
    shares, error, _ = stepping.while_loop(unfinished, attempt, start)
    return shares, error
