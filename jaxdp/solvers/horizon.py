"""Backward induction over a finite horizon. Its only error is rounding.

Once a backup moves all values alike, so does every earlier one, with the same policy (a turnpike).
Those stages are then written down without reading the model. A solve that is stopped early does
the same, and its bound counts how unevenly the values still moved.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, ArrayLike, as_array, is_traced, precision_of
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import checked_policy, finite
from jaxdp.bellman.bounds import backup_rounding, ranges, unit_roundoff
from jaxdp.bellman.soft import choose_softly, soft_policy, soft_rounding
from jaxdp.loop import Algorithm, Context, Progress
from jaxdp.models.base import MDP
from jaxdp.models.validation import batch_axes, describe_member, first
from jaxdp.runtime.members import map_members
from jaxdp.runtime.options import Options
from jaxdp.solution import Policy, Solution, Status
from jaxdp.solvers import arguments
from jaxdp.solvers.run import run
from jaxdp.solvers.stages import Plan, Stages, read_stages, row_at
from jaxdp.transitions.interface import cast
from jaxdp.transitions.process import Block, Process, is_stochastic, masked_rewards
from jaxdp.transitions.reductions import norm


def backward_induction(
    mdp: MDP | Sequence[MDP],
    horizon: int | None = None,
    *,
    temperature: ArrayLike | None = None,
    policy: Policy | None = None,
    by_stage: bool | None = None,
    terminal_values: Any = None,
    rewards: ArrayLike | None = None,
    first_stage_only: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """Work back through vₜ = max_a (rₜ + γₜ Pₜ vₜ₊₁), for any discount up to 1. Differentiable.

    Args:
        mdp: A model, or a list with one for each stage. Either may have batch axes ``...``.
        horizon: The number of decisions, static under ``jit``. A list of models needs none.
        temperature: τ > 0 makes each backup soft, as in `soft_value_iteration`.
        policy: Evaluate this policy instead. It has any form that `evaluate_policy` takes, or
            has an axis for the stages in front of its states, or is the `Solution` of a horizon.
        by_stage: Whether the policy's axis in front of its states is time. By default it is, if
            the policy has more leading axes than the model has batch axes.
        terminal_values: ``[..., S]``, the worth of each state after the last decision; 0 by
            default, and always 0 at terminal states.
        rewards: ``[..., horizon, S, A]``, in place of the model's. -inf forbids an action at one
            stage. What the model forbids stays forbidden.
        first_stage_only: Return only stage 0, without an axis for the stages, in memory that does
            not grow with the horizon.
        **options: See `Options`; ``initial_values`` does not apply.

    Returns:
        ``values[..., horizon + 1, S]`` and ``policy[..., horizon, S]``, stage 0 first. With a
        temperature, ``policy``, ``log_policy`` and ``q`` are ``[..., horizon, S, A]``. The error
        bound is the rounding error, and covers every stage. ``iterations`` counts the backups,
        which stop early once they move all values alike.

    Examples:
        >>> backward_induction(jaxdp.problems.forest(), 3).values[0].round(4)
        array([2.6973, 5.9373, 9.9373])
    """
    mdp, stages = read_stages(mdp)
    if stages and horizon not in (None, stages.length):
        raise ValueError(
            f"horizon is {horizon}, but the list has {stages.length} models, one for each stage; "
            "leave horizon out, or make a batch of the models with jaxdp.stack"
        )
    horizon = stages.length if stages else horizon
    horizon = arguments.static_count("horizon", horizon, least=int(first_stage_only))
    if options.get("initial_values") is not None:
        raise TypeError("backward_induction starts from terminal_values, not initial_values")
    plan = None if policy is None else arguments.plan(mdp, stages, policy, by_stage, horizon)
    if temperature is not None:
        temperature = arguments.positive(mdp, "temperature", temperature)
        plan = plan and Plan(arguments.probabilities(mdp, plan.policy), plan.by_stage)
    if terminal_values is not None:
        terminal_values = arguments.values(mdp, "terminal_values", terminal_values)
    if rewards is not None:
        rewards = _stage_rewards(mdp, rewards, horizon)
    induction = BackwardInduction(
        *(stages, temperature, plan, terminal_values, rewards),
        *(horizon, bool(first_stage_only), mdp.dtype == np.float32),
    )
    if not first_stage_only:
        tables = 4 if temperature is not None else bool(plan and is_stochastic(plan.policy))
        width = mdp.dtype.itemsize * (1 + tables * mdp.num_actions) + 4
        what = "keeping every stage, without first_stage_only=True,"
        arguments.check_rows_fit(what, mdp, induction, horizon + 1, width)
    options = {**options, "max_iterations": options.get("max_iterations", 2**31 - 1)}
    if not is_traced(mdp, induction):
        return run(mdp, induction, options)
    with precision_of(mdp.dtype):
        fixed, constant = lax.stop_gradient((mdp, induction))
        solution = run(fixed.with_labels(mdp.labels), constant, options)
        # The compiler drops the plain recursion unless a derivative needs it.
        plain = map_members(induction, mdp)
        return solution.replace(**_moving_with({x: getattr(solution, x) for x in plain}, plain))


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
def _moving_with(value: dict[str, Array], equal: dict[str, Array]) -> dict[str, Array]:
    """``value``, with the derivative of another way to compute it."""
    return value


_moving_with.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


class Backup(NamedTuple):
    values: Array
    #: The best actions ``[S]``, or with a temperature q - v, which rounds less than q.
    choice: Array | None
    size: Array | None  # as in `Choice`


class Stage(NamedTuple):
    time: Array
    values: Array
    choice: Array | None
    tables: tuple[Array, Array | None] | None  # values and choices from this time on
    drift: Array  # by which the last backup moved all values
    error: Array
    worst_error: Array
    scale: Array


@pytree
class BackwardInduction(Algorithm):
    stages: Stages | None
    temperature: Array | None
    plan: Plan | None
    terminal_values: Array | None = axes("S")
    rewards: Array | None = axes("?SA")
    horizon: int = static()
    first_stage_only: bool = static()
    #: Whether the answer is float32, although the work may be done in float64.
    narrow: bool = static()

    name = "backward_induction"
    stops_on_tolerance = False
    may_widen = True  # rounding grows with the square of the horizon

    @property
    def fits_kernel(self) -> bool:
        return self.stages is None and self.temperature is None and self.plan is None

    may_pad = fits_kernel

    @property
    def _varies(self) -> bool:
        """Whether one backup says nothing about the others."""
        return bool(self.stages or self.rewards is not None or (self.plan and self.plan.by_stage))

    def __call__(self, mdp: MDP) -> dict[str, Array]:
        """The fields that have a derivative, through every stage, in a form that JAX can follow."""
        shared = mdp.differentiable_process()

        # Without the checkpoint, a gradient would store a table's worth of data for every stage.
        @jax.checkpoint
        def back_up(values: Array, time: Array) -> tuple[Array, Array | None]:
            process = self.stages.at(time).differentiable_process() if self.stages else shared
            values, choice, _ = self._backup(process, values, time)
            return values, None if self.temperature is None else choice

        def earlier(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Any]:
            values, choice = back_up(*carry)
            return (values, carry[1] - 1), None if self.first_stage_only else (values, choice)

        last = self._last(shared)
        if not self.horizon:
            return {"values": mdp.signed(last[None])}
        count, start = self.horizon - self.first_stage_only, (last, np.int32(self.horizon - 1))
        carry, tables = lax.scan(earlier, start, None, count, reverse=True)
        if tables is None:
            values, choices = back_up(*carry)
        else:
            values, choices = jnp.concatenate([tables[0], last[None]]), tables[1]
        fields = self._fields(shared, values, choices)
        fields |= {x: mdp.signed(finite(fields[x])) for x in ("values", "q") if x in fields}
        return {name: x for name, x in fields.items() if x is not None and is_stochastic(x)}

    def _backup(self, process: Process, values: Array, time: Array) -> Backup:
        """An invalid temperature or policy that was traced gives NaN."""
        soft, discount = self.temperature is not None, process.constants.discount
        temperature = jnp.zeros_like(discount) if self.temperature is None else self.temperature
        policy, valid, rewards = None, temperature > 0 if soft else np.True_, None
        if self.plan:
            policy, is_policy = checked_policy(process, self.plan.at(time))
            valid &= is_policy
        if self.rewards is not None:
            rewards = process.pairs.from_table(row_at(self.rewards, time))

        def back_up(block: Block, rewards: Array | None, policy: Array | None) -> Backup:
            pairs = block.pairs
            if rewards is not None:
                rewards = jnp.where(jnp.isfinite(block.rewards), rewards, block.rewards)
                rewards = masked_rewards(rewards, None, block.terminal, pairs)
                block = dataclasses.replace(block, rewards=rewards)
            if policy is not None and not is_stochastic(policy):
                return Backup(block.under(policy).lookahead(values, discount)[:, 0], None, None)
            q = block.lookahead(values, discount)
            if policy is None and not soft:
                return Backup(*pairs.argmax(q), None)
            q = lax.optimization_barrier(q)
            worth, _, size = choose_softly(pairs, q, temperature, policy)
            worth = worth if block.terminal is None else jnp.where(block.terminal, 0, worth)
            return Backup(worth, q - pairs.spread(worth) if soft else None, size)

        found = process.map_blocks(back_up, rewards, policy)
        return found._replace(values=jnp.where(valid, found.values, np.nan))

    def _fields(self, process: Process, values: Array, choices: Any) -> dict[str, Any]:
        given = None
        if self.plan and self.first_stage_only:
            given = self.plan.at(0)
        elif self.plan:
            shape = self.plan.policy.shape[self.plan.by_stage :]
            given = jnp.broadcast_to(self.plan.policy, (self.horizon, *shape))
        if self.temperature is None:
            return {"values": values, "policy": choices if given is None else given}
        gaps = process.pairs.to_table(choices, -np.inf)
        q = gaps + (values if self.first_stage_only else values[:-1])[..., None]
        return {"values": values, "q": q, **soft_policy(gaps, self.temperature, given)}

    def _last(self, process: Process) -> Array:
        if self.terminal_values is None:
            return jnp.zeros(process.num_states, process.dtype)
        return process.zero_terminal(self.terminal_values)

    @property
    def _dtype(self) -> Any:
        return np.float32 if self.narrow else np.float64

    def init(self, context: Context) -> Stage:
        process = context.process
        last, zero = self._last(process), jnp.zeros((), process.dtype)
        choice, tables = None if self.plan else jnp.zeros(len(last), np.int32), None
        if self.temperature is not None:
            choice = jnp.zeros(process.pairs.shape, self._dtype)
        if not self.first_stage_only:
            values = jnp.broadcast_to(last.astype(self._dtype), (self.horizon + 1, len(last)))
            choices = jax.tree.map(lambda x: jnp.zeros((self.horizon, *x.shape), x.dtype), choice)
            tables = values, choices
        return Stage(jnp.int32(self.horizon), last, choice, tables, zero, zero, zero, norm(last))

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
        error = (
            stage.worst_error
            + (unevenness * process.constants.amplification + 2 * rounding) * repeats
        )
        error += 32 * unit_roundoff(process.dtype) * moved
        done, scale = unevenness <= rounding / 2, stage.scale + moved
        if self._varies:
            done, error = np.False_, jnp.where(stage.time > 0, np.inf, error)

        unit = unit_roundoff(self._dtype)
        bound = error * (1 + 32 * unit) + 3 * unit * scale + 8 * float(np.finfo(self._dtype).tiny)
        size = jnp.maximum(scale, process.constants.cancellation)
        if self.temperature is not None:  # values of 0 still carry the logarithm's rounding
            size = jnp.maximum(size, self.temperature / 1024)
        met = bound <= context.settings.tolerance(size, bound, self._dtype)
        verdict = jnp.where(met, np.int32(Status.CONVERGED), np.int32(Status.STALLED))
        verdict = jnp.where(done | (stage.time == 0), verdict, np.int32(Status.RUNNING))
        return stage, Progress(error, zero, scale, scale, np.float32(np.inf), 1.0, verdict)

    def _earlier(self, context: Context, later: Stage) -> tuple[Stage, Array, Array]:
        """Also the most that any value moved otherwise than all, and the backup's rounding."""
        process, closed, time = context.process, context.summary.closed, later.time - 1
        if self.stages:
            process, closed = self.stages.at(time, process.dtype).process(), np.False_
        values, choice, size = self._backup(process, later.values, time)
        choice = cast(choice, self._dtype)
        change, level = ranges(process, closed, values - later.values, values)
        magnitude = level.magnitude + change.magnitude
        if self.stages:  # a state that is terminal now need not be so later
            magnitude = jnp.maximum(magnitude, norm(later.values))
        rounding = backup_rounding(process, magnitude, 2 * magnitude)
        if self.temperature is not None or size is not None:
            temperature = 0 * rounding if self.temperature is None else self.temperature
            rounding += soft_rounding(process, temperature, size)
        growth = _growth(process) if self.stages else process.constants.discount
        error = growth * later.error + rounding

        def store(table: Array, row: Array) -> Array:
            row = row.astype(table.dtype)
            return lax.dynamic_update_index_in_dim(
                table, row, time, 0, allow_negative_indices=False
            )

        tables = later.tables and jax.tree.map(store, later.tables, (values, choice))
        worst, scale = (
            jnp.maximum(later.worst_error, error),
            jnp.maximum(later.scale, level.magnitude),
        )
        drift = jnp.where(closed, change.middle, 0)
        stage = Stage(time, values, choice, tables, drift, error, worst, scale)
        return stage, change.size(closed), rounding

    def answer(self, context: Context, stage: Stage) -> dict[str, Array]:
        process, choices = context.process, stage.choice
        if stage.tables is None:
            values = process.zero_terminal(stage.values + _moved(process, stage, stage.time))
        else:
            ahead = stage.time - jnp.arange(self.horizon + 1, dtype=np.int32)[:, None]
            drifted = stage.values + _moved(process, stage, jnp.maximum(ahead, 0))
            drifted = process.zero_terminal(drifted).astype(self._dtype)
            values = jnp.where(ahead > 0, drifted, stage.tables[0])
            if choices is not None:
                skipped = (ahead[:-1] > 0).reshape(-1, *[1] * choices.ndim)
                choices = jnp.where(skipped, choices, stage.tables[1])
        return {**self._fields(process, values, choices), "iterations": self.horizon - stage.time}


def _growth(process: Process) -> Array:
    """The most that one backup magnifies an error, which a discount by state can put above 1."""
    constants, ones = process.constants, jnp.ones(process.num_states, process.dtype)
    if not constants.varying:
        return constants.discount
    masses = process.map_blocks(lambda block: block.pairs.max(finite(block.expect(ones))))
    return constants.discount * (norm(masses) + backup_rounding(process, ones[0], 0 * ones[0]))


def _moved(process: Process, stage: Stage, stages: Array) -> Array:
    """How far all values drift over that many more stages."""
    return process.constants.discount * stage.drift * _discounted_count(process, stages)


def _discounted_count(process: Process, stages: Array) -> Array:
    """1 + γ + ... + γ^(stages - 1)."""
    complement, count = process.constants.complement, stages.astype(process.dtype)
    geometric = -jnp.expm1(count * jnp.log1p(-complement)) / complement
    return jnp.where((complement == 0) | (stages == 0), count, geometric)
