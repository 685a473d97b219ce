"""What follows from which moves are possible, whatever their probabilities."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp import stepping
from jaxdp.arrays import Array, on_cpu
from jaxdp.transitions.process import Block, Process
from jaxdp.transitions.reductions import fused_max, gather
from jaxdp.transitions.stencil import Stencil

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


def allowed_pairs(process: Process) -> Array:
    return process.map_blocks(lambda block: block.rewards != -np.inf)


def used_pairs(process: Process) -> Array:
    """The allowed pairs of the states that are not terminal."""
    return allowed_pairs(process) & ~process.pairs.spread(terminal_states(process))


def terminal_states(process: Process) -> Array:
    return jnp.zeros(process.num_states, bool) if process.terminal is None else process.terminal


def highest_by_label(label: Array, numbers: Array) -> Array:
    """``[S]``: the largest of ``numbers`` among the states with the same `Components` label."""
    return gather(numbers.at[label].max(numbers), label)


def fixed_point[T: Array](function: Callable[[T], T], start: T) -> T:
    """Of a function that spreads along paths, which takes at most S rounds."""

    def step(carry: tuple[T, Array]) -> tuple[T, Array]:
        new = function(carry[0])
        return new, _any(new != carry[0])

    return stepping.while_loop(lambda carry: carry[1], step, (start, jnp.bool_(True)))[0]


def _predecessors(process: Process, actions: Array | None, states: Array) -> Array:
    """``[S]``: who can enter these states, or end the episode, by one of ``actions``."""

    def find(block: Block, actions: Array | None) -> Array:
        enters = _may_enter(block, states)
        return block.pairs.any(enters if actions is None else enters & actions)

    return process.map_blocks(find, actions)


def _stepping_back(process: Process, actions: Array | None) -> Callable[[Array], Array]:
    """`_predecessors` for a search. On a grid its many passes then read a few bytes a state."""
    block = process.stored
    if block is None or not isinstance(rows := block.transitions, Stencil):
        return functools.partial(_predecessors, process, actions)
    taken = block.unless_terminal(True if actions is None else actions, False)
    possible = (rows.probabilities > 0) & jnp.expand_dims(taken, -1)
    moves = rows.successors - process.states()[:, None, None]
    edges = {by: (possible & (moves == by)).any((1, 2)) for by in rows.offsets}
    ends = _predecessors(process, actions, jnp.zeros(process.num_states, bool))

    def shifted(states: Array) -> Array:
        parts = (edge & lax.pad(states, False, [(-by, by, 0)]) for by, edge in edges.items())
        return functools.reduce(jnp.logical_or, parts, ends)

    return shifted


def successors(process: Process, actions: Array | None, states: Array) -> Array:
    """``[S]``: what can follow these states, by one of ``actions``."""

    def expect(values: Array) -> Array:
        return process.map_blocks(lambda block: block.expect(values))

    sources = jnp.broadcast_to(process.pairs.spread(states), process.pairs.shape)
    weights = (sources if actions is None else sources & actions).astype(process.dtype)
    push = jax.vjp(expect, jnp.zeros(process.num_states, process.dtype))[1]
    block = process.stored
    if on_cpu() or block is None or block.transitions.table_shape[2] != process.num_states:
        return push(weights)[0] > 0
    # To multiply one vector from the left, an accelerator would keep a transposed dense table.
    return (jax.vmap(push)(jnp.stack([weights, weights]))[0] > 0).any(0)


def reachable(process: Process, actions: Array | None, sources: Array) -> Array:
    """``[S]``: the ``sources`` and all that can follow them."""
    return fixed_point(lambda found: found | successors(process, actions, found), sources)


def highest_next(process: Process, actions: Array | None, marks: Array, at_end: float) -> Array:
    """``[S]``: the largest mark of each state and its possible successors, or of an ending."""

    def highest(block: Block, actions: Array | None, own: Array) -> Array:
        following = block.highest(marks)
        if block.leaks is not None:
            following = jnp.where(block.leaks, jnp.maximum(following, at_end), following)
        usable = block.rewards != -np.inf if actions is None else actions
        return jnp.maximum(own, block.pairs.max(jnp.where(usable, following, -np.inf)))

    return process.map_blocks(highest, actions, marks)


def highest_reachable(process: Process, actions: Array | None) -> Array:
    """``[S]``: the highest state number that each state can reach."""

    def spread(label: Array) -> Array:
        label = _from_key(highest_next(process, actions, _as_key(label), 0))
        # What my label reaches, I reach: this doubles the distance covered.
        return gather(label, label)

    return fixed_point(spread, process.states())


def distances(
    process: Process, actions: Array | None, goals: Array, via: Array | None = None
) -> Array:
    """``[S]``: the fewest moves that can reach ``goals[S]`` or end the episode, or `NEVER`.

    Only the marked ``actions`` are taken, if given. State ``s`` moves as state ``via[s]`` does.
    """
    step_back = _stepping_back(process, actions)

    def widen(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        known, distance, _ = carry
        found = step_back(known)
        wider = known | (found if via is None else gather(found, via))
        return wider, distance + ~known, (wider != known).any()

    start = goals, jnp.zeros(process.num_states, np.int32), ~goals.all()
    known, distance, _ = stepping.while_loop(lambda carry: carry[2], widen, start)
    return jnp.where(known, distance, NEVER)


def sure_distances(process: Process, actions: Array, goals: Array) -> tuple[Array, Array]:
    """The `distances` by policies that are sure to arrive or end, and the ``actions`` they use.

    Each round gives up the states that cannot arrive, and the actions that risk them.
    """

    def safe(lost: Array) -> Array:
        marks = lost.astype(np.float32)
        return process.map_blocks(lambda block, own: own & ~(block.highest(marks) > 0), actions)

    def shrink(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        lost = fixed_point(lambda x: x | ~(goals | process.pairs.any(safe(x))), carry[0] == NEVER)
        usable = safe(lost)
        distance = distances(process, usable & ~process.pairs.spread(lost), goals)
        return distance, usable, _any((distance == NEVER) != lost)

    start = jnp.zeros(process.num_states, np.int32), actions, jnp.bool_(True)
    return stepping.while_loop(lambda carry: carry[2], shrink, start)[:2]


def approach(process: Process, actions: Array, distance: Array) -> Array:
    """``[S]``: of the marked ``actions`` that can shorten the `distances`, the best on average."""
    distance = jnp.minimum(distance, process.num_states + 1)
    keys = -_as_key(distance)

    def best(block: Block, actions: Array, own: Array) -> Array:
        closer = block.highest(keys) > block.pairs.spread(own)
        closer = actions & (closer if block.leaks is None else closer | block.leaks)
        eligible = jnp.where(block.pairs.spread(block.pairs.any(closer)), closer, actions)
        expected = block.expect(distance.astype(process.dtype))
        return block.pairs.argmax(jnp.where(eligible, -expected, -jnp.inf))[1]

    return process.map_blocks(best, actions, keys)


class Components(NamedTuple):
    """The largest sets of states in which one can go anywhere, and stay for ever, at no reward."""

    label: Array  # [S]: one state of the set; a state outside all of them has its own number
    inside: Array  # for each pair: the actions that do so


def free_components(process: Process, free: Array) -> Components:
    """The maximal end components (de Alfaro, 1997) of the ``free`` pairs.

    Each round finds strongly connected sets and drops the actions that can leave them.
    """
    states = process.states()

    def within(actions: Array, colours: Array) -> Array:
        keys = _as_key(colours)

        def stays(block: Block, actions: Array, own: Array) -> Array:
            own = block.pairs.spread(own)
            return actions & (block.highest(keys) == own) & (block.highest(-keys) == -own)

        return process.map_blocks(stays, actions, keys)

    def refine(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        actions = _without_dead_ends(process, carry[0])
        label = highest_reachable(process, actions)
        kept = within(actions, label)
        kept = within(kept, reachable(process, kept, label == states).astype(np.int32))
        return kept, label, (kept != actions).any()

    # Self-loops are set aside, as they would hide dead ends and so cost a round for each.
    loops = within(free, states)
    moves = free & ~loops
    moves, label, _ = stepping.while_loop(lambda c: c[2], refine, (moves, states, moves.any()))
    return Components(label, moves | loops)


def _without_dead_ends(process: Process, actions: Array) -> Array:
    def safe(dead: Array) -> Array:
        return process.map_blocks(lambda block, own: own & ~_may_enter(block, dead), actions)

    nobody = jnp.zeros(process.num_states, bool)
    return safe(fixed_point(lambda dead: ~process.pairs.any(safe(dead)), nobody))
