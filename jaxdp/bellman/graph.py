"""What follows from which moves are possible, whatever their probabilities."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.models.arrays import Array
from jaxdp.models.process import Block, Process, TableProcess
from jaxdp.models.reductions import fused_argmax, fused_max, gather
from jaxdp.models.rows import SparseRows

NEVER = np.iinfo(np.int32).max
_SMALLEST_NORMAL = np.int32(1 << 23)


def _as_key(numbers: Array) -> Array:
    """Floats in the order of these integers, which a cast would merge beyond 2²⁴."""
    return lax.bitcast_convert_type(numbers + _SMALLEST_NORMAL, np.float32)


def _from_key(keys: Array) -> Array:
    return lax.bitcast_convert_type(keys, np.int32) - _SMALLEST_NORMAL


def _any(flags: Array) -> Array:
    return fused_max(flags.astype(np.float32)) > 0


def _may_enter(block: Block, states: Array) -> Array:
    """``[S] -> [n, A]``: whether an action can lead to these states, or end the episode."""
    enters = block.highest(states.astype(np.float32)) > 0
    return enters if block.leaks is None else enters | block.leaks


def _predecessors(process: Process, actions: Array | None) -> Callable[[Array], Array]:
    """``[S] -> [S]``: who can enter the given states, or end the episode, by one of ``actions``."""

    def by_some(possible: Callable[[Block], Array]) -> Array:
        def find(block: Block, actions: Array | None) -> Array:
            return _any(possible(block) if actions is None else possible(block) & actions)

        return process.map_blocks(find, actions)

    rows = process.table.rows if isinstance(process, TableProcess) else None
    if not isinstance(rows, SparseRows) or rows.offsets is None:
        return lambda states: by_some(lambda block: _may_enter(block, states))

    # On a grid a search takes thousands of passes, which need then read only a few bytes a state.
    def moves(by: int) -> Array:
        return by_some(lambda block: block.probability_of(process.states() + by) > 0)

    edges = {by: moves(by) for by in rows.offsets if by}
    ends = by_some(lambda block: _may_enter(block, jnp.zeros(process.num_states, bool)))

    def shifted(states: Array) -> Array:
        parts = (edge & lax.pad(states, False, [(-by, by, 0)]) for by, edge in edges.items())
        return functools.reduce(operator.or_, parts, ends)

    return shifted


def distances(
    process: Process, actions: Array | None, goals: Array, via: Array | None = None
) -> Array:
    """``[S]``: the fewest moves that can reach ``goals[S]`` or end the episode, or `NEVER`.

    Only ``actions[S, A]`` are taken, if given. State ``s`` moves as state ``via[s]`` does.
    """
    predecessors = _predecessors(process, actions)

    def widen(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        known, distance, _ = carry
        found = predecessors(known)
        wider = known | (found if via is None else gather(found, via))
        return wider, distance + ~known, (wider != known).any()

    start = goals, jnp.zeros(process.num_states, np.int32), ~goals.all()
    known, distance, _ = lax.while_loop(lambda carry: carry[2], widen, start)
    return jnp.where(known, distance, NEVER)


def approach(process: Process, actions: Array, distance: Array) -> Array:
    """``[S]``: of the ``actions[S, A]`` that can shorten the `distances`, the best on average."""
    distance = jnp.minimum(distance, process.num_states + 1)
    keys = -_as_key(distance)

    def best(block: Block, actions: Array, own: Array) -> Array:
        closer = block.highest(keys) > own[:, None]
        closer = actions & (closer if block.leaks is None else closer | block.leaks)
        eligible = jnp.where(_any(closer)[:, None], closer, actions)
        expected = block.expect(distance.astype(process.dtype))
        return fused_argmax(jnp.where(eligible, -expected, -jnp.inf))[1]

    return process.map_blocks(best, actions, keys)


class Components(NamedTuple):
    """The largest sets of states in which one can go anywhere, and stay for ever, at no reward."""

    label: Array  # [S]: one state of the set; a state outside all of them has its own number
    inside: Array  # [S, A]: the actions that do so


def free_components(process: Process, free: Array) -> Components:
    """The maximal end components (de Alfaro, 1997) of the actions ``free[S, A]``.

    Each round finds strongly connected sets and drops the actions that can leave them.
    """
    states = process.states()

    def within(actions: Array, colours: Array) -> Array:
        keys = _as_key(colours)

        def stays(block: Block, actions: Array, own: Array) -> Array:
            own = own[:, None]
            return actions & (block.highest(keys) == own) & (block.highest(-keys) == -own)

        return process.map_blocks(stays, actions, keys)

    def refine(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        actions = _without_dead_ends(process, carry[0])
        label = _highest_reachable(process, actions)
        kept = within(actions, label)
        kept = within(kept, _reachable(process, kept, label == states).astype(np.int32))
        return kept, label, (kept != actions).any()

    # Self-loops are set aside, as they would hide dead ends and so cost a round for each.
    loops = within(free, states)
    moves = free & ~loops
    moves, label, _ = lax.while_loop(lambda c: c[2], refine, (moves, states, moves.any()))
    return Components(label, moves | loops)


def _fixed_point(function: Callable[[Array], Array], start: Array) -> Array:
    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        new = function(carry[0])
        return new, _any(new != carry[0])

    return lax.while_loop(lambda carry: carry[1], step, (start, jnp.bool_(True)))[0]


def _without_dead_ends(process: Process, actions: Array) -> Array:
    def safe(dead: Array) -> Array:
        return process.map_blocks(lambda block, own: own & ~_may_enter(block, dead), actions)

    return safe(_fixed_point(lambda dead: ~_any(safe(dead)), jnp.zeros(len(actions), bool)))


def _highest_reachable(process: Process, actions: Array) -> Array:
    def spread(label: Array) -> Array:
        keys = _as_key(label)

        def highest(block: Block, actions: Array, own: Array) -> Array:
            return jnp.maximum(own, fused_max(jnp.where(actions, block.highest(keys), 0)))

        label = _from_key(process.map_blocks(highest, actions, keys))
        # What my label reaches, I reach: this doubles the distance covered.
        return gather(label, label)

    return _fixed_point(spread, process.states())


def _reachable(process: Process, actions: Array, sources: Array) -> Array:
    def expect(values: Array) -> Array:
        return process.map_blocks(lambda block: block.expect(values))

    def spread(found: Array) -> Array:
        push = jax.vjp(expect, jnp.zeros(process.num_states, process.dtype))[1]
        return found | (push((actions & found[:, None]).astype(process.dtype))[0] > 0)

    return _fixed_point(spread, sources)
