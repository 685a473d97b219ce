"""Real-time dynamic programming (Barto, Bradtke and Singh, 1995), with a proof.

Greedy trajectories from the start states back up the states that they visit. With d = Tv - v,
v* ≤ v + max d / (1 - γ) everywhere, so values that start high stay upper bounds untouched. On a set
that the greedy policy never leaves, that policy earns at least v + min d / (1 - γ), with the
minimum over that set alone. The set is grown and backed up between trajectories, because chance
could take for ever to reach its rarest states.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, PyTree
from jaxdp.axes import axes, pytree
from jaxdp.bellman.backup import backup, greedy
from jaxdp.bellman.bounds import backup_rounding, ranges
from jaxdp.chains.graph import successors
from jaxdp.loop import Algorithm, Context, Progress
from jaxdp.solvers.in_place import random_key
from jaxdp.solvers.undiscounted import Sweeping
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import fused_argmax, gather, norm
from jaxdp.transitions.sampling import NOWHERE

# The moves of each trajectory in one iteration.
_MOVES = 32


class Walk(NamedTuple):
    values: Array
    visited: Array  # [S]
    positions: Array  # of trajectories that run side by side


def _begin(process: Process, plan: "RealTime", values: Array) -> Walk:
    # Enough trajectories that they cost about as much as the backup that checks them.
    starts = plan.start.clip(0, process.num_states - 1)
    positions = jnp.resize(starts, (min(1024, 1 + process.num_states // (4 * _MOVES)),))
    return Walk(values, jnp.zeros(process.num_states, bool).at[starts].set(True), positions)


def _simulate(process: Process, plan: "RealTime", walk: Walk, count: Array) -> Walk:
    discount, starts = process.constants.discount, plan.start
    rows = jnp.arange(len(walk.positions), dtype=np.int32)

    def move(walk: Walk, uniforms: Array) -> tuple[Walk, None]:
        values, visited, positions = walk
        block = process.block(positions)
        best, actions = fused_argmax(block.lookahead(values, discount))
        chosen = block.under(actions)
        following = chosen.transitions.sampler(chosen.leaks).draw(rows, uniforms[0])[1]
        # Discounting is a chance of ending at each step.
        ended = (following == NOWHERE) | (uniforms[1] >= discount)
        if block.terminal is not None:
            ended |= block.terminal
        fresh = gather(
            starts, (uniforms[2] * len(starts)).astype(np.int32).clip(0, len(starts) - 1)
        )
        following = jnp.where(ended, fresh, following).clip(0, process.num_states - 1)
        return Walk(
            values.at[positions].set(best), visited.at[positions].set(True), following
        ), None

    uniforms = jax.random.uniform(random_key(plan.seed, count), (_MOVES, 3, len(rows)), np.float32)
    return lax.scan(move, walk, uniforms.astype(process.dtype))[0]


def _checked(process: Process, plan: "RealTime", progress: Progress) -> Progress:
    """A traced start is unchecked; NaN fails this member."""
    valid = ((plan.start >= 0) & (plan.start < process.num_states)).all()
    return progress._replace(residual=jnp.where(valid, progress.residual, np.nan))


class Search(NamedTuple):
    walk: Walk
    proved: Array  # the values that the latest backup examined
    number: Array  # of steps so far
    noisy_steps: Array  # spent at the level of rounding, since a state was last reached


@pytree
class RealTime(Algorithm):
    """Converges on what the policy can reach from ``start``, but reports a bound for all."""

    start: Array = axes("?")
    seed: Array

    name = "async_value_iteration"
    may_pad = False
    lacks_derivative = "values that are solved only from start have no derivative; leave out start"

    def undiscounted(self) -> Algorithm:
        return UndiscountedRealTime(plan=self)

    def init(self, context: Context) -> Search:
        process, values = context.process, context.start(centre=False)
        if context.settings.start is None:
            best = ranges(process, context.summary.closed, backup(process, None))[0].high
            values = process.zero_terminal(
                jnp.full(process.num_states, best / process.constants.complement)
            )
        return Search(_begin(process, self, values), values, jnp.int32(0), jnp.int32(0))

    def step(self, context: Context, iterate: Search, target: Array) -> tuple[Search, Progress]:
        process, complement = context.process, context.process.constants.complement
        walk = _simulate(process, self, iterate.walk, iterate.number)
        values, visited = walk.values, walk.visited
        backed_up, policy = greedy(process, values)
        change = backed_up - values
        # A value that its backup raises was no upper bound, and is mended wherever it is.
        matters = visited | (change > 0)
        residual = norm(jnp.where(matters, change, 0 * change))
        largest, rounding = _rounding(context, values, backed_up)
        reached = visited | successors(process.under(policy), None, visited)

        enclosed, horizon = (reached == visited).all(), 1 / complement
        # Each newly reached state can undo all progress, so the loop's test for a stall is no use.
        noisy = residual <= 2 * rounding * horizon
        noisy_steps = jnp.where(enclosed, iterate.noisy_steps + noisy, 0)
        stalled = noisy_steps > 40 + 4 * horizon * (2 + jnp.log(horizon))
        progress = Progress(
            error=jnp.where(enclosed, residual, norm(change)) * horizon,
            rounding=rounding * horizon,
            # A start that is worth nothing is no reason to ask for more digits than there are.
            scale=jnp.maximum(norm(jnp.where(visited, values, 0)), largest / 1024),
            residual=residual,
            patience=jnp.where(stalled, -1, np.inf),
            sweeps=4.0,
        )
        # Half steps damp the oscillation that rounding sustains on a periodic chain.
        following = jnp.where(noisy, values + change / 2, backed_up)
        walk = Walk(jnp.where(matters, following, values), reached, walk.positions)
        iterate = Search(walk, values, iterate.number + 1, noisy_steps)
        return iterate, _checked(process, self, progress)

    def answer(self, context: Context, iterate: Search) -> dict[str, Array]:
        process, values = context.process, iterate.proved
        backed_up, policy = greedy(process, values)
        residual = norm(backed_up - values) + _rounding(context, values, backed_up)[1]
        bound = residual / process.constants.complement
        return {"values": values, "policy": policy, "error_bound": bound}


def _rounding(context: Context, values: Array, backed_up: Array) -> tuple[Array, Array]:
    """The size of a backup's input and output, and its rounding error."""
    magnitude = jnp.maximum(norm(values), norm(backed_up))
    return magnitude, backup_rounding(context.process, magnitude, context.summary.largest_reward)


@pytree
class UndiscountedRealTime(Sweeping):
    """At γ = 1 the proof needs every state, so all are backed up between trajectories."""

    plan: RealTime = dataclasses.field(kw_only=True)

    may_pad = False
    lacks_derivative = RealTime.lacks_derivative

    def sweep(self, context: Any, iterate: PyTree) -> tuple[Array, Array | int]:
        process = context.process
        walk = _begin(process, self.plan, iterate.backup.best)
        return _simulate(process, self.plan, walk, iterate.steps).values, 1

    def step(self, context: Any, iterate: PyTree, target: Array) -> tuple[Any, Progress]:
        iterate, progress = super().step(context, iterate, target)
        return iterate, _checked(context.process, self.plan, progress)

    def answer(self, context: Any, iterate: PyTree) -> dict[str, Array]:
        # The loop's bound already covers every state.
        return {
            **super().answer(context, iterate),
            "error_bound": jnp.zeros_like(iterate.values[0]),
        }
