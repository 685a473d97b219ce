"""Backups in place, one strongly connected component after another, that prove their own result.

Each state has a lower value l and an upper value u. A backup moves them outwards by its rounding
error, and within a cycle by a small bonus too. Suppose that in one sweep no u rises, and no l
falls, by more than the bonus. The bonus then covers every successor that was read before it
changed, so Tu < u and T_π l > l. The first shows that every loop loses and that v* ≤ u. The second
then shows that the policy π ends and earns at least l.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array
from jaxdp.axes import pytree, static
from jaxdp.chains.components import Graph, Work
from jaxdp.chains.scalar import as_one, at, capacities, loop, padded, put, repeat, run

EPSILON, TINY, HUGE = (float(getattr(np.finfo(float), name)) for name in ("eps", "tiny", "max"))
LARGEST = 1e288  # of a value whose products cannot overflow, even with scaled probabilities
_SLICE = 1 << 24  # entries read in one call: about a tenth of a second
_RUN = 1 << 14  # the most acyclic states between two chances to end a slice
# Policy iteration is quicker than sweeps whose change, after a start, does not fall at this rate.
_START, _RATE = 16, 0.88
_LEAP = 1e-12  # of a capped value beyond what it needs, so that it seldom has to rise again


class Bonus(NamedTuple):
    """Concave in the size of a value, so that a mean's bonus covers the mean of the bonuses."""

    relative: float = 0.0
    absolute: float = 0.0

    def of(self, size: Array, xp: Any = np) -> Array:
        scaled, least = self.relative * size, 16 * EPSILON * size + 1e-300
        return least + xp.where(scaled < self.absolute, scaled, self.absolute)


def rounding(terms: Array, size: Array, visits: Array) -> Array:
    """The error of a lookahead whose terms add up to ``size`` in magnitude, underflow included.

    It allows for weights and rewards that are themselves means of up to so many terms.
    """
    return (3 * terms + 8) * (EPSILON * size + 4 * TINY * (1 + visits))


@pytree
class Rule:
    bonus: Bonus
    must_end: bool  # staying in a free loop is not an option
    cancellation: float = 0.0  # the most that cancelled in forming an expected reward
    sweeps: int = 0  # the most for each component; 0 to halt at one that is slow
    # Where tied actions can dawdle for 1e15 steps, no bonus is small enough. But an action that
    # gains nothing is worth at most its best successor, exactly, which caps what builds up. An
    # upper value then rises only if it must, and the proof is a sweep in which none does.
    capped: bool = static(default=False)


class Buffers(NamedTuple):
    """A `Graph` and an order of its states, padded."""

    state_starts: np.ndarray
    row_starts: np.ndarray
    successors: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    order: np.ndarray
    component_starts: np.ndarray  # states in a row that lie on no cycle count as one component
    cyclic: np.ndarray
    components: int
    unit: float  # probabilities and rewards are multiples of this

    @classmethod
    def of(cls, graph: Graph, order: np.ndarray, starts: np.ndarray) -> "Buffers":
        moves, rewards, unit = graph.moves, graph.rewards, 1.0
        probabilities, sizes = moves.data, abs(rewards)
        if probabilities.min(initial=1) < TINY or ((sizes < TINY) & (sizes > 0)).any():
            unit = 2.0**-64  # XLA reads subnormal numbers as 0
            probabilities, rewards = probabilities / unit, rewards / unit
        states, entries = capacities(graph.size, moves.nnz)
        cyclic, kept = np.diff(starts) > 1, np.ones(len(starts), bool)
        kept[1:-1] = cyclic[1:] | cyclic[:-1]
        kept[::_RUN] = True
        starts, cyclic = starts[kept], cyclic[kept[:-1]]
        return cls(
            padded(graph.starts, states, np.int32),
            padded(moves.indptr, entries, np.int32),
            padded(moves.indices, entries, np.int32),
            padded(probabilities, entries, np.float64),
            padded(rewards, entries, np.float64),
            padded(order, states, np.int32),
            padded(starts, states, np.int32),
            padded(cyclic, states, np.bool_),
            len(starts) - 1,
            unit,
        )


class Cursor(NamedTuple):
    component: Array | int = 0
    sweeps: Array | int = 0  # of that component
    slow: Array | bool = False  # halted there
    lower_holds: Array | bool = True  # in the components before it
    upper_holds: Array | bool = True


def sweep(
    model: Buffers, rule: Rule, bounds: np.ndarray, choices: np.ndarray, component: int = 0
) -> Work[tuple[np.ndarray, np.ndarray, Cursor]]:
    """Improve ``bounds[S, 2]`` from ``component`` on, and the pairs that attain them."""
    size, room, cursor = len(bounds), len(model.order), Cursor(component)
    state = padded(bounds, room, np.float64).ravel(), padded(choices, room, np.int32).ravel()
    while cursor.component < model.components and not cursor.slow:
        if cursor.component > component or cursor.sweeps:
            try:
                yield
            except TimeoutError:  # the values so far are still of use
                cursor = cursor._replace(slow=True, lower_holds=False, upper_holds=False)
                break
        *state, cursor = run(_advance, model, rule, *state, cursor)
    return state[0].reshape(-1, 2)[:size], state[1].reshape(-1, 2)[:size], cursor


def _lookahead(
    model: Buffers, rule: Rule, bounds: jax.Array, state: jax.Array, pair: jax.Array
) -> tuple[jax.Array, ...]:
    """Bounds on what ``pair`` earns if it is repeated until the state changes.

    Also the size of its terms, and an upper bound that needs no rounding, or inf.
    """

    def add(entry: jax.Array, carry: tuple) -> tuple:
        successor, weight = at(model.successors, entry), at(model.probabilities, entry)
        stays = successor == state
        low, high = (jnp.where(stays, 0, at(bounds, 2 * successor + side)) for side in (0, 1))
        away, (*sums, highest) = jnp.where(stays, 0, weight), carry
        terms = away * low, away * high, away * _larger(-low, high), away, weight
        return *map(jnp.add, sums, terms), jnp.where(stays, highest, _larger(high, highest))

    first, last = at(model.row_starts, pair), at(model.row_starts, pair + 1)
    start = *[np.float64(0)] * 5, np.float64(-np.inf)
    low, high, later, away, whole, highest = loop(first, last, add, start)
    paid, visits = at(model.rewards, pair), 1 / away
    reward = paid * (whole * model.unit)
    size = (later + abs(reward) + rule.cancellation * whole) * visits
    margin = rounding(last - first, size, visits)
    low, high = (reward + low) * visits - margin, (reward + high) * visits + margin
    # NaN is never chosen, and so stands for -inf. An overflow must not be taken for that.
    high = jnp.where(~(high > -HUGE / 2) & (later < np.inf), -HUGE / 2, high)
    idle = jnp.where(
        paid > 0, np.inf, jnp.where(paid < 0, -np.inf, jnp.where(rule.must_end, -np.inf, 0))
    )
    cap = jnp.where((paid > -rule.cancellation) | (away == 0), np.inf, highest)
    return (
        jnp.where(away > 0, low, idle),
        jnp.where(away > 0, high, idle),
        jnp.where(size < np.inf, size, 0),
        cap,
    )


def _larger(first: jax.Array, second: jax.Array) -> jax.Array:
    """``second``, unless ``first`` is a larger number."""
    return jnp.where(first > second, first, second)


def _back_up(
    model: Buffers, rule: Rule, cyclic: jax.Array, place: jax.Array, carry: tuple
) -> tuple:
    """One state. Also tracks the largest relative changes that the bonus does not cover."""
    bounds, choices, fall, rise, work = carry

    def read() -> tuple:
        state = at(model.order, place)
        return state, at(bounds, 2 * state), at(bounds, 2 * state + 1)

    def bonus(size: jax.Array) -> jax.Array:
        return jnp.where(cyclic, rule.bonus.of(size, jnp), 0)

    def better(pair: jax.Array, best: tuple) -> tuple:
        low, high, size, cap = _lookahead(model, rule, bounds, state, pair)
        values = [low - bonus(size), high + bonus(size)]
        if rule.capped:
            raised = jnp.minimum(values[1] + _LEAP * abs(values[1]), cap)
            values[1] = jnp.where(jnp.minimum(values[1], cap) > old_high, raised, old_high)
        wins = [value > old for value, old in zip(values, best[:2], strict=True)]
        options = zip(wins * 2, (*values, pair, pair), best, strict=True)
        return tuple(jnp.where(*option) for option in options)

    state, old_low, old_high = as_one(read)
    first, last = at(model.state_starts, state), at(model.state_starts, state + 1)
    low, high, *pairs = loop(first, last, better, (np.float64(-np.inf),) * 2 + (first,) * 2)
    size = _larger(-old_low, old_high) + TINY
    rises = high > old_high if rule.capped else high - old_high > bonus(size)
    fall = _larger(
        jnp.where(cyclic & (old_low - low > bonus(size)), (old_low - low) / size, 0), fall
    )
    rise = _larger(jnp.where(cyclic & rises, (high - old_high) / size + EPSILON, 0), rise)
    rise = jnp.where(high == np.inf, np.inf, rise)  # the graph must confirm that
    for side, value in enumerate((low, high)):
        bounds = put(bounds, 2 * state + side, value)
        choices = put(choices, 2 * state + side, pairs[side])
    work += at(model.row_starts, last) - at(model.row_starts, first)
    return bounds, choices, fall, rise, work


def _advance(
    model: Buffers, rule: Rule, bounds: jax.Array, choices: jax.Array, cursor: Cursor
) -> tuple[jax.Array, jax.Array, Cursor]:
    """One slice of `sweep`."""

    def sweep_once(carry: tuple) -> tuple:
        bounds, choices, cursor, pace, work = carry
        begin, end = (at(model.component_starts, cursor.component + side) for side in (0, 1))
        back_up = functools.partial(_back_up, model, rule, at(model.cyclic, cursor.component))
        start = bounds, choices, np.float64(0), np.float64(0), work
        bounds, choices, fall, rise, work = loop(begin, end, back_up, start)
        change, sweeps = _larger(fall, rise), cursor.sweeps + 1
        done = (change == 0) | (sweeps == rule.sweeps)
        pace = jnp.where(sweeps > _START, pace * _RATE, 1)
        cursor = Cursor(
            cursor.component + done,
            jnp.where(done, 0, sweeps),
            (rule.sweeps == 0) & (sweeps > _START) & (change > pace),
            cursor.lower_holds & (~done | (fall == 0)),
            cursor.upper_holds & (~done | (rise == 0)),
        )
        return bounds, choices, cursor, pace, work

    def unfinished(carry: tuple) -> jax.Array:
        cursor, _, work = carry[2:]
        return (cursor.component < model.components) & ~cursor.slow & (work < _SLICE)

    pace = _RATE ** jnp.maximum(cursor.sweeps - _START, 0).astype(np.float64)
    return repeat(unfinished, sweep_once, (bounds, choices, cursor, pace, np.int32(0)))[:3]
