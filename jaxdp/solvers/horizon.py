"""Backward induction over a finite horizon. Its only error is rounding.

Once a backup moves all values alike, so does every earlier one, with the same policy (a turnpike).
Those stages are then written down without reading the model. A solve that is stopped early does
the same, and its bound counts how unevenly the values still moved.
"""

import dataclasses
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, ArrayLike, as_array, is_traced, precision_of
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.bounds import backup_rounding, ranges, unit_roundoff
from jaxdp.loop import Algorithm, Context, Progress
from jaxdp.models.base import MDP
from jaxdp.models.validation import batch_axes, describe_member, first
from jaxdp.runtime.members import map_members
from jaxdp.runtime.options import Options
from jaxdp.solution import Solution, Status
from jaxdp.solvers import arguments
from jaxdp.solvers.run import run
from jaxdp.transitions.process import Block, Process, masked_rewards
from jaxdp.transitions.reductions import gather, norm


def backward_induction(
    mdp: MDP,
    horizon: int,
    *,
    terminal_values: Any = None,
    rewards: ArrayLike | None = None,
    first_stage_only: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """The best play over ``horizon`` decisions, for any discount up to 1. Differentiable.

    Returns ``values[..., horizon + 1, S]`` and ``policy[..., horizon, S]``, stage 0 first. The
    error bound is the rounding error, and covers every stage. ``iterations`` counts the backups,
    which stop early once they move all values alike.

    Args:
        mdp: The model.
        horizon: The number of decisions, static under ``jit``.
        terminal_values: ``[..., S]``, the worth of each state after the last decision; 0 by
            default, and always 0 at terminal states.
        rewards: ``[..., horizon, S, A]``, in place of the model's. -inf forbids an action at one
            stage. What the model forbids stays forbidden.
        first_stage_only: Return only stage 0, as ``values[..., S]`` and ``policy[..., S]``, in
            memory that does not grow with the horizon.
        **options: See `Options`; ``initial_values`` does not apply.

    Example:
        >>> backward_induction(jaxdp.problems.forest(), 3).values[0].round(4)
        array([2.6973, 5.9373, 9.9373])
    """
    horizon = arguments.static_count("horizon", horizon, least=int(first_stage_only))
    if options.get("initial_values") is not None:
        raise TypeError("backward_induction starts from terminal_values, not initial_values")
    if terminal_values is not None:
        terminal_values = arguments.values(mdp, "terminal_values", terminal_values)
    if rewards is not None:
        rewards = _stage_rewards(arguments.model(mdp), rewards, horizon)
    narrow = arguments.model(mdp).dtype == np.float32
    induction = BackwardInduction(terminal_values, rewards, horizon, bool(first_stage_only), narrow)
    if not first_stage_only:
        what = "keeping every stage, without first_stage_only=True,"
        arguments.check_rows_fit(what, mdp, induction, horizon + 1, mdp.dtype.itemsize + 4)
    options = {**options, "max_iterations": options.get("max_iterations", 2**31 - 1)}
    if not is_traced(mdp, induction):
        return run(mdp, induction, options)
    with precision_of(mdp.dtype):
        fixed, constant = lax.stop_gradient((mdp, induction))
        solution = run(fixed.with_labels(mdp.labels), constant, options)
        # The compiler drops the plain recursion unless a derivative needs it.
        plain = mdp.signed(map_members(induction, mdp))
        return solution.replace(values=_moving_with(solution.values, plain))


def _stage_rewards(mdp: MDP, given: ArrayLike, horizon: int) -> Array:
    rewards = mdp.signed(arguments.typed(as_array("rewards", given), mdp.dtype))
    batch_axes("rewards", rewards, "horizon, S, A", (horizon, mdp.num_states, mdp.num_actions))
    if not is_traced(rewards) and (index := first(~np.isfinite(rewards.max(-1)))):
        raise ValueError(
            f"rewards{describe_member(index[:-2])} at stage {index[-2]}, state {index[-1]} is "
            f"{mdp.signed(rewards[index])}; each must be finite or {'+' if mdp.minimize else '-'}"
            "inf, and at least one finite"
        )
    return rewards


@jax.custom_jvp
def _moving_with(value: Array, equal: Array) -> Array:
    """``value``, with the derivative of another way to compute it."""
    return value


_moving_with.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


class Stage(NamedTuple):
    time: Array
    values: Array
    policy: Array
    tables: tuple[Array, Array] | None  # values and policies from this time on
    drift: Array  # by which the last backup moved all values
    error: Array
    worst_error: Array
    scale: Array


@pytree
class BackwardInduction(Algorithm):
    terminal_values: Array | None = axes("S")
    rewards: Array | None = axes("?SA")
    horizon: int = static()
    first_stage_only: bool = static()
    #: Whether the answer is float32, although the work may be done in float64.
    narrow: bool = static()

    name = "backward_induction"
    stops_on_tolerance = False
    fits_kernel = True
    may_widen = True  # rounding grows with the square of the horizon

    def __call__(self, mdp: MDP) -> Array:
        """The values alone, through every stage, in a form that JAX can differentiate."""
        process = mdp.process()

        # Without the checkpoint, a gradient would store a table's worth of data for every stage.
        @jax.checkpoint
        def earlier(values: Array, rewards: Array | None) -> tuple[Array, Array | None]:
            return _backup(process, values, rewards)[0], None if self.first_stage_only else values

        first, later = lax.scan(earlier, self._last(process), self.rewards, self.horizon, True)
        return first if later is None else jnp.concatenate([first[None], later])

    def _last(self, process: Process) -> Array:
        if self.terminal_values is None:
            return jnp.zeros(process.num_states, process.dtype)
        return process.zero_terminal(self.terminal_values)

    @property
    def _dtype(self) -> Any:
        return np.float32 if self.narrow else np.float64

    def init(self, context: Context) -> Stage:
        last, zero = self._last(context.process), jnp.zeros((), context.process.dtype)
        policy, tables = jnp.zeros(len(last), np.int32), None
        if not self.first_stage_only:
            values = jnp.broadcast_to(last.astype(self._dtype), (self.horizon + 1, len(last)))
            tables = values, jnp.zeros((self.horizon, len(last)), np.int32)
        return Stage(jnp.int32(self.horizon), last, policy, tables, zero, zero, zero, norm(last))

    def step(self, context: Context, later: Stage, target: Array) -> tuple[Stage, Progress]:
        process, zero = context.process, jnp.zeros_like(later.error)
        stage, unevenness, rounding = (
            self._earlier(context, later) if self.horizon else (later, zero, zero)
        )
        # Each stage that is skipped repeats the errors of the last backup.
        repeats, moved = (
            _discounted_count(process, stage.time),
            abs(_moved(process, stage, stage.time)),
        )
        error = stage.worst_error + (unevenness + 2 * rounding) * repeats
        error += 32 * unit_roundoff(process.dtype) * moved
        done, scale = unevenness <= rounding / 2, stage.scale + moved
        if self.rewards is not None:  # nothing is known of the stages to come
            done, error = np.False_, jnp.where(stage.time > 0, np.inf, error)

        unit = unit_roundoff(self._dtype)
        bound = error * (1 + 32 * unit) + 3 * unit * scale + 8 * float(np.finfo(self._dtype).tiny)
        size = jnp.maximum(scale, process.constants.cancellation)
        met = bound <= context.settings.tolerance(size, bound, self._dtype)
        verdict = jnp.where(met, np.int32(Status.CONVERGED), np.int32(Status.STALLED))
        verdict = jnp.where(done | (stage.time == 0), verdict, np.int32(Status.RUNNING))
        return stage, Progress(error, zero, scale, scale, np.float32(np.inf), 1.0, verdict)

    def _earlier(self, context: Context, later: Stage) -> tuple[Stage, Array, Array]:
        """Also the most that any value moved otherwise than all, and the backup's rounding."""
        process, closed, time = context.process, context.summary.closed, later.time - 1
        rewards = None if self.rewards is None else gather(self.rewards, time)
        values, policy = _backup(process, later.values, rewards)
        change, level = ranges(process, closed, values - later.values, values)
        magnitude = level.magnitude + change.magnitude
        rounding = backup_rounding(process, magnitude, 2 * magnitude)
        error = process.constants.discount * later.error + rounding

        def store(table: Array, row: Array) -> Array:
            row = row.astype(table.dtype)
            return lax.dynamic_update_index_in_dim(
                table, row, time, 0, allow_negative_indices=False
            )

        tables = later.tables and jax.tree.map(store, later.tables, (values, policy))
        worst, scale = (
            jnp.maximum(later.worst_error, error),
            jnp.maximum(later.scale, level.magnitude),
        )
        drift = jnp.where(closed, change.middle, 0)
        stage = Stage(time, values, policy, tables, drift, error, worst, scale)
        return stage, change.size(closed), rounding

    def answer(self, context: Context, stage: Stage) -> dict[str, Array]:
        process, policy = context.process, stage.policy
        if stage.tables is None:
            values = process.zero_terminal(stage.values + _moved(process, stage, stage.time))
        else:
            ahead = stage.time - jnp.arange(self.horizon + 1, dtype=np.int32)[:, None]
            drifted = stage.values + _moved(process, stage, jnp.maximum(ahead, 0))
            drifted = process.zero_terminal(drifted).astype(self._dtype)
            values = jnp.where(ahead > 0, drifted, stage.tables[0])
            policy = jnp.where(ahead[:-1] > 0, policy, stage.tables[1])
        return {"values": values, "policy": policy, "iterations": self.horizon - stage.time}


def _backup(process: Process, values: Array, rewards: Array | None) -> tuple[Array, Array]:
    """A greedy backup, with ``rewards[S, A]`` in place of the model's if given."""

    def best(block: Block, rewards: Array | None) -> tuple[Array, Array]:
        if rewards is not None:
            rewards = jnp.where(jnp.isfinite(block.rewards), rewards, block.rewards)
            rewards = masked_rewards(rewards, None, block.terminal, block.pairs)
            block = dataclasses.replace(block, rewards=rewards)
        return block.pairs.argmax(block.lookahead(values, process.constants.discount))

    return process.map_blocks(best, None if rewards is None else process.pairs.from_table(rewards))


def _moved(process: Process, stage: Stage, stages: Array) -> Array:
    """How far all values drift over that many more stages."""
    return process.constants.discount * stage.drift * _discounted_count(process, stages)


def _discounted_count(process: Process, stages: Array) -> Array:
    """1 + γ + ... + γ^(stages - 1)."""
    complement, count = process.constants.complement, stages.astype(process.dtype)
    geometric = -jnp.expm1(count * jnp.log1p(-complement)) / complement
    return jnp.where((complement == 0) | (stages == 0), count, geometric)
