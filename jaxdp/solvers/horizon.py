"""Backward induction over a finite horizon.

It has no convergence to wait for, so it is not an `Algorithm`, and its only error is rounding.
Once a backup moves all values alike, so does every earlier one, with the same policy (a turnpike).
Those stages are then written down without reading the model.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.bellman.bounds import Outline, backup_rounding, outline, ranges, unit_roundoff
from jaxdp.models.arrays import Array
from jaxdp.models.base import MDP
from jaxdp.models.process import Block, Process, masked_rewards
from jaxdp.models.reductions import as_one_kernel, fused_argmax, gather
from jaxdp.solvers.linear import norm
from jaxdp.solvers.loop import Arguments, tolerance_for
from jaxdp.solvers.solution import Solution, Status


def _stage(process: Process, values: Array, rewards: Array | None) -> tuple[Array, Array]:
    """A greedy backup, with ``rewards[S, A]`` in place of the model's if given."""

    def best(block: Block, rewards: Array | None) -> tuple[Array, Array]:
        if rewards is not None:
            rewards = jnp.where(jnp.isfinite(block.rewards), rewards, block.rewards)
            rewards = masked_rewards(rewards, None, block.terminal)
            block = dataclasses.replace(block, rewards=rewards)
        return fused_argmax(block.lookahead(values, process.constants.discount))

    return process.map_blocks(best, rewards)


def _last_values(process: Process, arguments: Arguments) -> Array:
    zeros = jnp.zeros(process.num_states, process.dtype)
    return process.pinned(arguments.get("terminal_values", zeros))


@dataclasses.dataclass(frozen=True)
class PlainInduction:
    """The values alone, through every stage, in a form that JAX can differentiate."""

    horizon: int
    first_stage_only: bool

    def __call__(self, mdp: MDP, arguments: Arguments) -> Array:
        process = mdp.process()

        # Without the checkpoint, a gradient would store a table's worth of data for every stage.
        @jax.checkpoint
        def earlier(values: Array, rewards: Array | None) -> tuple[Array, Array | None]:
            return _stage(process, values, rewards)[0], None if self.first_stage_only else values

        last, rewards = _last_values(process, arguments), arguments.get("rewards")
        first, later = lax.scan(earlier, last, rewards, self.horizon, reverse=True)
        return first if later is None else jnp.concatenate([first[None], later])


class Stage(NamedTuple):
    time: Array
    values: Array
    policy: Array
    tables: tuple[Array, Array] | None  # values and policies from this time on
    drift: Array  # by which the last backup moved all values
    unevenness: Array  # the most that any value moved otherwise
    rounding: Array  # of the last backup
    error: Array
    worst_error: Array
    scale: Array


def _earlier(process: Process, shape: Outline, rewards: Array | None, later: Stage) -> Stage:
    time = later.time - 1
    rewards = None if rewards is None else gather(rewards, time)
    values, policy = _stage(process, later.values, rewards)
    change, level = ranges(process, shape.closed, values - later.values, values)
    magnitude = level.magnitude + change.magnitude
    rounding = backup_rounding(process, magnitude, 2 * magnitude)
    error = process.constants.discount * later.error + rounding

    def store(table: Array, row: Array) -> Array:
        row = row.astype(table.dtype)
        return lax.dynamic_update_index_in_dim(table, row, time, 0, allow_negative_indices=False)

    return Stage(
        time,
        values,
        policy,
        later.tables and jax.tree.map(store, later.tables, (values, policy)),
        jnp.where(shape.closed, change.middle, 0),
        change.size(shape.closed),
        rounding,
        error,
        jnp.maximum(later.worst_error, error),
        jnp.maximum(later.scale, level.magnitude),
    )


def _discounted_count(process: Process, stages: Array) -> Array:
    """1 + γ + ... + γ^(stages - 1)."""
    complement, count = process.constants.complement, stages.astype(process.dtype)
    geometric = -jnp.expm1(count * jnp.log1p(-complement)) / complement
    return jnp.where((complement == 0) | (stages == 0), count, geometric)


@dataclasses.dataclass(frozen=True)
class BackwardInduction:
    """Solves one member. Takes "tol", and optionally "terminal_values" and "rewards"."""

    horizon: int
    first_stage_only: bool
    widened: bool = False  # work in float64, for an answer in the model's float32

    def __call__(self, mdp: MDP, arguments: Arguments) -> Solution:
        process = (mdp.widened() if self.widened else mdp).process()
        arguments = jax.tree.map(lambda x: x.astype(process.dtype), arguments)
        stage = self._induct(process, arguments, mdp.dtype)

        def moved(stages: Array) -> Array:
            return process.constants.discount * stage.drift * _discounted_count(process, stages)

        values, policy = process.pinned(stage.values + moved(stage.time)), stage.policy
        # Each stage that was skipped repeats the errors of the last backup.
        skipped = (stage.unevenness + 2 * stage.rounding) * _discounted_count(process, stage.time)
        skipped += 32 * unit_roundoff(process.dtype) * abs(moved(stage.time))
        error, scale = stage.worst_error + skipped, jnp.maximum(stage.scale, norm(values))
        if stage.tables is not None:
            ahead = stage.time - jnp.arange(self.horizon + 1, dtype=np.int32)[:, None]
            drifted = process.pinned(stage.values + moved(jnp.maximum(ahead, 0)))
            values = jnp.where(ahead > 0, drifted.astype(mdp.dtype), stage.tables[0])
            policy = jnp.where(ahead[:-1] > 0, policy, stage.tables[1])

        unit = unit_roundoff(mdp.dtype)
        bound = error * (1 + 16 * unit) + 2 * unit * scale
        size = jnp.maximum(scale, process.constants.cancellation)
        tolerance = tolerance_for(arguments, size, bound, mdp.dtype)
        valid = scale <= np.finfo(mdp.dtype).max
        status = jnp.where(bound <= tolerance, np.int32(Status.CONVERGED), np.int32(Status.STALLED))
        status = jnp.where(valid, status, np.int32(Status.INVALID))
        return Solution(
            values=values.astype(mdp.dtype),
            policy=policy,
            error_bound=jnp.where(valid, bound, np.inf).astype(mdp.dtype),
            iterations=self.horizon - stage.time,
            converged=status == Status.CONVERGED,
            status=status,
        )

    def _induct(self, process: Process, arguments: Arguments, dtype: Any) -> Stage:
        """The first stage, or else the one at which the turnpike begins."""
        last, zero = _last_values(process, arguments), jnp.zeros((), process.dtype)
        policy, tables = jnp.zeros(process.num_states, np.int32), None
        if not self.first_stage_only:
            values = jnp.broadcast_to(last.astype(dtype), (self.horizon + 1, len(last)))
            tables = values, jnp.zeros((self.horizon, len(last)), np.int32)
        end = Stage(
            jnp.int32(self.horizon), last, policy, tables, zero, zero, zero, zero, zero, norm(last)
        )
        if not self.horizon:
            return end
        shape, rewards = outline(process), arguments.get("rewards")

        def unfinished(stage: Stage) -> Array:
            even = (stage.unevenness <= stage.rounding / 2) & (stage.time < self.horizon)
            return (stage.time > 0) & ~(even & (rewards is None)) & jnp.isfinite(stage.scale)

        def induct(end: Stage) -> Stage:
            return lax.while_loop(unfinished, lambda s: _earlier(process, shape, rewards, s), end)

        return (as_one_kernel(induct) if process.fits_one_kernel else induct)(end)
