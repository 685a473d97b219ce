"""Backups in place, one strongly connected component after another, that prove their own result.

Each state has a lower value l and an upper value u. A backup moves them outwards by its rounding
error, and within a cycle by a small bonus too. Suppose that in one sweep no u rises, and no l
falls, by more than the bonus. The bonus then covers every successor that was read before it
changed, so Tu < u and T_π l > l. The first shows that every loop loses and that v* ≤ u. The second
then shows that the policy π ends and earns at least l.

Neither side reads the other, so each has a core to itself.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, in_parallel
from jaxdp.axes import pytree, static
from jaxdp.chains.components import Components, Graph, Work
from jaxdp.chains.scalar import as_one, at, loop, padded, put, repeat, run

EPSILON, TINY, HUGE = (float(getattr(np.finfo(float), name)) for name in ("eps", "tiny", "max"))
LARGEST = 1e288  # of a value whose products cannot overflow, even with scaled probabilities
LOWER, UPPER = 0, 1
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
    """How to sweep."""

    bonus: Bonus
    must_end: bool  # staying in a free loop is not an option
    cancellation: float = 0.0  # the most that cancelled in forming an expected reward
    sweeps: int = 0  # the most for each component; 0 to halt at one that is slow
    # Where tied actions can dawdle for 1e15 steps, no bonus is small enough. But an action that
    # gains nothing is worth at most its best successor, exactly, which caps what builds up. An
    # upper value then rises only if it must, and the proof is a sweep in which none does.
    capped: bool = static(default=False)

    def plain(self, sweeps: int = 0) -> "Rule":
        return dataclasses.replace(self, sweeps=sweeps, capped=False)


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
    slice_states: int  # how many backups read about `_SLICE` entries

    @classmethod
    def of(cls, graph: Graph, components: Components) -> "Buffers":
        probabilities, rewards, unit = graph.moves.data, graph.rewards, 1.0
        subnormal = (rewards > -TINY) & (rewards < TINY) & (rewards != 0)
        if probabilities.min(initial=1) < TINY or subnormal.any():
            unit = 2.0**-64  # XLA reads subnormal numbers as 0
            probabilities, rewards = probabilities / unit, rewards / unit
        opens = np.append(components.opens, True)
        cyclic, joined = ~(opens[:-1] & opens[1:]), np.zeros_like(opens)
        joined[1:-1] = ~(cyclic[:-1] | cyclic[1:])
        joined[::_RUN] = False
        starts, (states, entries, _) = np.flatnonzero(opens & ~joined), map(len, graph.padded)
        numbers = padded(entries, np.float64, probabilities, rewards)
        order = padded(states, np.int32, components.order, starts)
        arrays: Any = (
            *graph.padded,
            *numbers,
            *order,
            *padded(states, np.bool_, cyclic[starts[:-1]]),
        )
        slice_states = 1 + _SLICE * graph.size // max(graph.size, len(probabilities))
        return cls._make((*arrays, len(starts) - 1, unit, slice_states))


class Cursor(NamedTuple):
    """How far one side has come."""

    component: Array | int = 0
    sweeps: Array | int = 0  # of that component
    slow: Array | bool = False  # halted there
    holds: Array | bool = True  # whether its last sweep of each component before it was a proof


class Swept(NamedTuple):
    """Each field but the last has the lower side's result, and then the upper side's."""

    bounds: Any  # [S] each, not stacked, which would copy them
    choices: list[np.ndarray]  # [S]: the pairs that attain them
    holds: list[bool]
    component: int  # the first that was too slow, or the number of components


def sweep(
    model: Buffers, rule: Rule, bounds: Any, policy: np.ndarray, component: int = 0
) -> Work[Swept]:
    """Improve ``bounds[2, S]`` from ``component`` on. Other states keep the pairs of ``policy``."""
    size, room = len(policy), len(model.order)
    # There is nothing to cap on the lower side, which needs no more than a few sweeps.
    rules = rule.plain(_START) if rule.capped else rule, rule
    values, choices = padded(room, np.float64, *bounds), padded(room, np.int32, policy) * 2
    cursors, end = [Cursor(component)] * 2, model.components

    def advance(side: int) -> None:
        given = rules[side], 2.0 * side - 1, values[side], choices[side], cursors[side]
        values[side], choices[side], cursors[side] = run(_advance, model, *given)

    def unfinished() -> list[int]:
        return [side for side in (LOWER, UPPER) if cursors[side].component < end]

    while unfinished():
        in_parallel(advance, unfinished())
        end = min([end, *(int(cursor.component) for cursor in cursors if cursor.slow)])
        try:
            if unfinished():
                yield
        except TimeoutError:  # the values so far are still of use
            end = min(int(cursor.component) for cursor in cursors)
    holds = [bool(cursor.holds) and end == model.components for cursor in cursors]
    return Swept([x[:size] for x in values], [x[:size] for x in choices], holds, end)


def _larger(first: jax.Array, second: jax.Array | float) -> jax.Array:
    """``second``, unless ``first`` is a larger number."""
    return jnp.where(first > second, first, second)


class _Side(NamedTuple):
    """What stays the same throughout one sweep of a component."""

    model: Buffers
    rule: Rule
    sign: jax.Array  # outwards: -1 for lower values, and 1 for upper ones
    cyclic: jax.Array

    def lookahead(self, values: jax.Array, state: jax.Array, pair: jax.Array) -> tuple:
        """A bound on what ``pair`` earns if it is repeated until the state changes.

        Also an upper bound that needs no rounding, or inf.
        """
        model, rule, sign, cyclic = self

        def add(entry: jax.Array, carry: tuple) -> tuple:
            successor, weight = at(model.successors, entry), at(model.probabilities, entry)
            stays, (*sums, highest) = successor == state, carry
            value, away = jnp.where(stays, 0, at(values, successor)), jnp.where(stays, 0, weight)
            terms = weight * value, weight * abs(value), away, weight
            return *map(jnp.add, sums, terms), jnp.where(stays, highest, _larger(value, highest))

        first, last = at(model.row_starts, pair), at(model.row_starts, pair + 1)
        start = *[np.float64(0)] * 4, np.float64(-np.inf)
        total, later, away, whole, highest = loop(first, last, add, start)
        paid, visits = at(model.rewards, pair), 1 / away
        reward = paid * (whole * model.unit)
        size = (later + abs(reward) + rule.cancellation * whole) * visits
        bonus = cyclic * rule.bonus.of(jnp.where(size < np.inf, size, 0), jnp)
        value = (reward + total) * visits + sign * (rounding(last - first, size, visits) + bonus)
        # NaN is never chosen, and so stands for -inf. An overflow must not be taken for that.
        value = jnp.where((sign > 0) & (later < np.inf), _larger(value, -HUGE / 2), value)
        free = jnp.where(rule.must_end, -np.inf, 0)
        idle = jnp.where(paid > 0, np.inf, jnp.where(paid < 0, -np.inf, free))
        cap = jnp.where((paid > -rule.cancellation) | (away == 0), np.inf, highest)
        return jnp.where(away > 0, value, idle), cap

    def back_up(self, place: jax.Array, carry: tuple) -> tuple:
        """One state. Also tracks the relative changes that the bonus does not cover."""
        (model, rule, sign, _), (values, choices, change, holds) = self, carry

        def better(pair: jax.Array, best: tuple) -> tuple:
            value, cap = self.lookahead(values, state, pair)
            if rule.capped:
                raised = jnp.minimum(value + _LEAP * abs(value), cap)
                value = jnp.where(jnp.minimum(value, cap) > old, raised, old)
            return _larger(value, best[0]), jnp.where(value > best[0], pair, best[1])

        state, old = as_one(lambda: (state := at(model.order, place), at(values, state)))
        first, last = at(model.state_starts, state), at(model.state_starts, state + 1)
        new, pair = loop(first, last, better, (np.float64(-np.inf), first))
        size, step = abs(old) + TINY, new - old
        moved = new > old if rule.capped else abs(step) > rule.bonus.of(size, jnp)
        change = _larger(jnp.where(moved, abs(step) / size + EPSILON, 0), change)
        holds &= ~moved | (sign * step < 0)
        change = jnp.where(new == np.inf, np.nan, change)  # the graph must confirm that
        return put(values, state, new), put(choices, state, pair), change, holds


def _advance(
    model: Buffers,
    rule: Rule,
    sign: jax.Array,
    values: jax.Array,
    choices: jax.Array,
    cursor: Cursor,
) -> tuple[jax.Array, jax.Array, Cursor]:
    """One slice of one side of `sweep`."""

    def sweep_once(carry: tuple) -> tuple:
        values, choices, cursor, pace, work = carry
        begin, end = (at(model.component_starts, cursor.component + x) for x in (0, 1))
        cyclic = at(model.cyclic, cursor.component)
        back_up = _Side(model, rule, sign, cyclic.astype(np.float64)).back_up
        start = values, choices, np.float64(0), np.True_
        values, choices, change, holds = loop(begin, end, back_up, start)
        endless, sweeps = jnp.isnan(change), cursor.sweeps + 1
        done = (change == 0) | ~(cyclic | endless) | (sweeps == rule.sweeps)
        pace = jnp.where(sweeps > _START, pace * _RATE, 1)
        cursor = Cursor(
            cursor.component + done,
            jnp.where(done, 0, sweeps),
            ~done & (rule.sweeps == 0) & (sweeps > _START) & ~(change <= pace),
            cursor.holds & (~done | ((holds | ~cyclic) & ~endless)),
        )
        return values, choices, cursor, pace, work + (end - begin)

    def unfinished(carry: tuple) -> jax.Array:
        cursor, _, work = carry[2:]
        return (cursor.component < model.components) & ~cursor.slow & (work < model.slice_states)

    pace = _RATE ** jnp.maximum(cursor.sweeps - _START, 0).astype(np.float64)
    return repeat(unfinished, sweep_once, (values, choices, cursor, pace, np.int32(0)))[:3]
