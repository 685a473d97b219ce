"""Policy iteration at γ = 1, and the methods that sweep first and fall back on it.

Sweeps may need as many passes as an episode has steps, and never show that a value is unbounded.
Policy iteration has neither fault, so it takes over once the sweeps have had a fair chance.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array
from jaxdp.axes import axes, pytree
from jaxdp.bellman.bounds import backup_rounding
from jaxdp.chains.linear import run_if
from jaxdp.loop import Algorithm, Progress, Settings, default_tolerance
from jaxdp.solution import Status
from jaxdp.solvers.undiscounted.certificate import Residual, Rewards, certify
from jaxdp.solvers.undiscounted.quotient import Backup, Plan, Quotient, Structure, analyse
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import fused_max, norm


class Prepared(NamedTuple):
    process: Process
    rewards: Rewards
    settings: Settings


class PlanIterate(NamedTuple):
    structure: Structure
    values: Array
    backup: Backup
    residual: Residual
    proper: Plan  # the last plan that is known to end
    exact: Array  # the values are that plan's, to rounding
    gains: Array  # [S]: known to gain for ever
    loses: Array  # the doomed states are known to lose for ever
    duration: Array  # the bound that a residual of 1 is expected to give
    futile: Array  # evaluations in a row that failed to solve their equation
    steps: Array
    sweeps: Array


@pytree
class Undiscounted(Algorithm):
    """Policy iteration on the quotient. Subclasses give it a `sweep` to try first."""

    initial_policy: Array | None = axes("S", default=None)
    #: Terminal states. If given, only the policies that are sure to reach one of them count.
    goal: Array | None = axes("S", default=None)

    name = "policy_iteration"

    def allowance(self, context: Prepared, depth: Array) -> Array | None:
        """How many sweeps come first, if the farthest state is ``depth`` moves from the end."""
        return None

    def sweep(self, context: Prepared, iterate: PlanIterate) -> tuple[Array, Array | int]:
        """Better values, by any rule at all, and how many sweeps that took."""
        return iterate.backup.best, 1

    def prepare(self, process: Process, settings: Settings) -> Prepared:
        return Prepared(process, Rewards.of(process), settings)

    def init(self, context: Prepared) -> PlanIterate:
        process, start = context.process, context.settings.start
        structure, proper = analyse(process, self.goal)
        quotient, zero = Quotient(process, structure), jnp.zeros((), process.dtype)
        values = jnp.zeros(process.num_states) if start is None else start
        values = quotient.level(values.astype(process.dtype))
        plan, slack = proper, None
        if self.initial_policy is not None:
            plan, slack = quotient.adopt(self.initial_policy, proper), zero + np.inf
        backup, residual = _examine(context, quotient, values, plan, slack)
        return PlanIterate(
            structure,
            values,
            backup,
            residual,
            proper,
            exact=jnp.bool_(False),
            gains=jnp.zeros(process.num_states, bool),
            # Loops that pay nothing positive lose, and with a goal they do not matter.
            loses=~(structure.doomed & (context.rewards.highest > 0)).any()
            | (self.goal is not None),
            duration=zero + 1,
            futile=jnp.int32(0),
            steps=jnp.int32(0),
            sweeps=zero,
        )

    def step(
        self, context: Prepared, iterate: PlanIterate, target: Array
    ) -> tuple[PlanIterate, Progress]:
        process, before = context.process, iterate
        quotient = Quotient(process, iterate.structure)
        allowance = self.allowance(context, iterate.structure.depth.astype(process.dtype))

        def sweep_once(iterate: PlanIterate) -> PlanIterate:
            values, sweeps = self.sweep(context, iterate)
            return iterate._replace(values=values, sweeps=iterate.sweeps + sweeps)

        evaluate = functools.partial(_evaluate, context, quotient)
        if allowance is None:
            sweeping, iterate = jnp.bool_(False), evaluate(iterate)
        else:
            sweeping = iterate.sweeps < allowance
            iterate = run_if(~sweeping, evaluate, run_if(sweeping, sweep_once, iterate))
        # A start that is right to rounding can only get worse.
        values = jnp.where(before.residual.settled, before.values, quotient.level(iterate.values))
        backup, residual = _examine(context, quotient, values, iterate.backup.plan)
        exact = ~sweeping & (norm(backup.previous - values) <= residual.rounding)
        iterate = iterate._replace(
            values=values, backup=backup, residual=residual, exact=exact, steps=iterate.steps + 1
        )
        iterate, progress = _conclude(context, quotient, iterate, target)
        return iterate, progress._replace(sweeps=1 + iterate.sweeps - before.sweeps)

    def answer(self, context: Prepared, iterate: PlanIterate) -> dict[str, Array]:
        values = jnp.where(iterate.structure.doomed & iterate.loses, -np.inf, iterate.values)
        values = jnp.where(iterate.gains, np.inf, values)
        policy = Quotient(context.process, iterate.structure).policy(iterate.backup.plan)
        return {"values": values, "policy": policy}


def _examine(
    context: Prepared, quotient: Quotient, values: Array, plan: Plan, slack: Array | None = None
) -> tuple[Backup, Residual]:
    def rounding(magnitude: Array) -> Array:
        return backup_rounding(context.process, magnitude, context.rewards.largest)

    scale = norm(values)
    backup = quotient.backup(values, plan, rounding(scale) / 2 if slack is None else slack)
    size = fused_max(jnp.maximum(backup.best - values, values - backup.planned))
    return backup, Residual(size, rounding(scale + size))


def _evaluate(context: Prepared, quotient: Quotient, iterate: PlanIterate) -> PlanIterate:
    """Solve for the values of the greedy plan, or of the last proper one where it never ends."""
    backup, residual = iterate.backup, iterate.residual
    stranded = quotient.chain(backup.plan).stranded()
    # A strict improvement on exact values can close a loop only if that loop gains.
    gains = iterate.exact & (stranded & (context.rewards.highest > 0)).any()
    plan = iterate.proper.where(stranded, backup.plan)
    chain = quotient.chain(plan)
    change = chain.backup(iterate.values) - iterate.values
    goal = jnp.maximum(residual.rounding / 4, jnp.where(stranded.any(), 0, residual.size / 1000))
    total, left = chain.total(change, goal)
    return iterate._replace(
        values=iterate.values + total,
        futile=jnp.where(left > jnp.maximum(4 * goal, 0.9 * norm(change)), iterate.futile + 1, 0),
        backup=backup._replace(plan=plan),
        proper=plan,
        gains=gains & stranded,
        sweeps=iterate.sweeps + 100 + chain.depth,
    )


def _conclude(
    context: Prepared, quotient: Quotient, iterate: PlanIterate, target: Array
) -> tuple[PlanIterate, Progress]:
    """Seek a bound if it promises to be small enough, or if no better chance will come."""
    process, rewards, settings = context
    values, residual = iterate.values, iterate.residual
    scale = norm(values)
    # The loop's target follows the proved scale, which is 0 until there is a bound.
    underflow = backup_rounding(process, 0 * scale, 0 * scale) * 1e8
    default = jnp.maximum(target, default_tolerance(scale, underflow, process.dtype))
    aim = 0.9 * jnp.where(jnp.isnan(settings.tol), default, settings.tol)
    duration = jnp.fmax(iterate.duration, scale / rewards.largest)
    due = residual.settled | (residual.bonus * duration <= aim)
    due |= iterate.steps >= settings.max_iterations

    def seek(_: tuple) -> tuple[Array, Array]:
        return certify(quotient, rewards, values, iterate.backup.plan, residual, aim)

    bound, steps = run_if(due, seek, (jnp.full_like(scale, np.inf), jnp.int32(0)))
    proved = jnp.isfinite(bound)
    longer = jnp.where(proved, jnp.fmax(bound / residual.bonus, 2 * duration), 4096 * duration)

    unbounded = iterate.gains.any()
    bound = jnp.where(unbounded, np.inf, bound)
    stalled = residual.settled | (iterate.futile >= 4)
    share = residual._replace(size=0).bonus / residual.bonus
    rounding = jnp.where(jnp.isfinite(bound) & (bound > 0), bound * share, 0)
    iterate = iterate._replace(
        loses=iterate.loses | proved,  # a bound shows that every loop loses
        duration=jnp.where(due, longer, iterate.duration),
        sweeps=iterate.sweeps + jnp.maximum(steps - 1, 0) * (100 + iterate.structure.depth),
    )
    return iterate, Progress(
        error=bound - rounding,
        rounding=rounding,
        scale=scale,
        residual=residual.size + 0 * residual.rounding,  # which is NaN if any reward is
        patience=jnp.where(stalled, -1, 2000 + 10 * jnp.float32(process.num_states)),
        verdict=jnp.where(unbounded, np.int32(Status.UNBOUNDED), np.int32(Status.RUNNING)),
    )


@pytree
class Sweeping(Undiscounted):
    """Value iteration."""

    name = "value_iteration"

    def allowance(self, context: Prepared, depth: Array) -> Array | None:
        # Without gains no value runs away upwards, so patience delays no error.
        return 1000 + depth * jnp.where(fused_max(context.rewards.highest) > 0, 8, 32)


@pytree
class Modified(Sweeping):
    """Modified policy iteration, with the caller's number of sweeps if there is one."""

    sweeps: Array | None = None

    name = "modified_policy_iteration"

    def sweep(self, context: Prepared, iterate: PlanIterate) -> tuple[Array, Array | int]:
        count = jnp.int32(32) if self.sweeps is None else self.sweeps
        chain = Quotient(context.process, iterate.structure).chain(iterate.backup.plan)
        change = chain.sweep(iterate.backup.planned - iterate.values, count)
        return iterate.values + change, 1.0 + count


@pytree
class Fastest(Modified):
    """Policy iteration from the start where a factorisation costs little."""

    name = "solve"

    def allowance(self, context: Prepared, depth: Array) -> Array | None:
        return None if context.process.num_states <= 512 else super().allowance(context, depth)
