"""The gain g and relative values h of a process that has one gain, or one in each closed class.

Where a step takes the time τ, they solve g = max_a (r + P h - h) / τ. Call the right side d. For
any h, every state's optimal gain and that of the greedy policy lie within the range of d (Odoni,
1969; Hastings, 1971). Plain iteration never narrows that range on a periodic chain, and Newton's
equation is singular under a policy with two closed classes. So h takes implicit steps,
h = origin + horizon · d. Each is a discounted problem, which has neither fault, and the horizon
grows until the steps pay.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.axes import pytree
from jaxdp.bellman.backup import backup, greedy
from jaxdp.bellman.bounds import Range, backup_rounding, ranges, summarise, unit_roundoff
from jaxdp.chains.banded import block_size, solve_banded
from jaxdp.chains.correction import newton_step
from jaxdp.chains.graph import highest_by_label, used_pairs
from jaxdp.loop import Algorithm, Context, Progress, Settings
from jaxdp.transitions.altered import Changes, altered
from jaxdp.transitions.process import Block, Process, is_stochastic
from jaxdp.transitions.reductions import fused_max, norm


class Clock(NamedTuple):
    """How long steps take."""

    durations: Array | None = None  # for each pair; None if all take 1
    shortest: Array | float = 1.0
    longest: Array | float = 1.0

    @classmethod
    def of(cls, process: Process, durations: Array | None) -> "Clock":
        """Only the pairs that can be taken count. A bad duration there makes ``shortest`` NaN."""
        if durations is None:
            return cls()
        used = used_pairs(process)
        longest = jnp.where(used, durations, 0).max()
        durations = jnp.where(used, durations, jnp.where(used.any(), longest, 1))
        valid = ((durations > 0) & (durations < np.inf)).all()
        return cls(durations, jnp.where(valid, durations.min(), np.nan), durations.max())

    def under(self, process: Process, policy: Array) -> Array:
        """``[S]``, or one number: the mean duration of the policy's steps."""
        if self.durations is None:
            return jnp.ones((), process.dtype)
        if is_stochastic(policy):
            return process.pairs.sum(policy * self.durations)
        return process.pairs.choose(self.durations, policy, 1)


class Evidence(NamedTuple):
    """What one backup of ``values`` shows."""

    values: Array
    change: Array  # d
    policy: Array
    gain: Range  # of all states, or [S] of each one's class
    rounding: Array


class ImplicitStep(NamedTuple):
    latest: Evidence
    origin: Array  # the values from which this implicit step set out
    origin_radius: Array  # how uncertain the gain was there
    horizon: Array
    slow: Array  # whether the last implicit step did little for the gain
    reward_scale: Array


@pytree
class ImplicitSteps(Algorithm):
    """For a process whose discount is 1. The bound is on the gains."""

    clock: Clock
    #: ``[S]``: one state of each state's class, if no action leads from one class to another.
    label: Array | None = None

    name = "relative_value_iteration"

    def prepare(self, process: Process, settings: Settings) -> Context:
        summary, (durations, shortest, _) = summarise(process), self.clock
        if durations is not None:  # rounding is counted for the shortest step

            def largest(block: Block, durations: Array) -> Array:
                rates = jnp.where(block.rewards == -np.inf, 0, abs(block.rewards) / durations)
                return block.pairs.max(rates)

            largest_rate = fused_max(process.map_blocks(largest, durations))
            summary = summary._replace(largest_reward=largest_rate * shortest)
        return Context(process, summary, settings)

    def _range(self, context: Context, vector: Array) -> Range:
        if (label := self.label) is None:
            return ranges(context.process, context.summary.closed, vector)[0]
        return Range(-highest_by_label(label, -vector), highest_by_label(label, vector))

    def _centred(self, context: Context, vector: Array) -> Array:
        middle = jnp.where(context.summary.closed, self._range(context, vector).middle, 0)
        return context.process.zero_terminal(vector - middle)

    def _examine(self, context: Context, values: Array, zeros: bool = False) -> Evidence:
        process, (durations, shortest, _) = context.process, self.clock

        def best(block: Block, own: Array, durations: Array) -> tuple[Array, Array]:
            q = block.lookahead(values, process.constants.discount)
            return block.pairs.argmax((q - block.pairs.spread(own)) / durations)

        if durations is None:
            backed_up, policy = greedy(process, None if zeros else values)
            change = backed_up - values
        else:
            change, policy = process.map_blocks(best, values, durations)
        gain = self._range(context, change)
        magnitude = norm(values) + shortest * gain.magnitude.max()
        rounding = backup_rounding(process, magnitude, context.summary.largest_reward) / shortest
        return Evidence(values, change, policy, gain, rounding)

    def _farthest(self, process: Process) -> Array | float:
        """The longest horizon that still discounts every step after rounding."""
        return self.clock.shortest / (256 * unit_roundoff(process.dtype))

    def init(self, context: Context) -> ImplicitStep:
        process, longest = context.process, self.clock.longest
        values = self._centred(context, context.start(centre=False))
        latest = self._examine(context, values, zeros=context.settings.start is None)
        horizon = jnp.minimum(1024 * longest, self._farthest(process)).astype(process.dtype)
        scale = norm(backup(process, None)) / longest
        radius = latest.gain.radius.max()
        return ImplicitStep(latest, latest.values, radius, horizon, jnp.bool_(False), scale)

    def _newton_step(
        self, context: Context, policy: Array, horizon: Array, residual: Array, goal: Array
    ) -> tuple[Array, Array]:
        process, clock = context.process, self.clock
        durations, most = clock.under(process, policy), horizon / (horizon + clock.shortest)
        discounts = horizon / (horizon + durations)
        chain = process.with_discount(most).under(policy)
        if clock.durations is not None:
            chain = altered(chain, Changes(factors=(discounts / most)[:, None]))
        # The low end is near the policy's gain, so the values drift little over the horizon.
        drift = jnp.where(context.summary.closed, self._range(context, residual).low, 0)
        rhs = discounts * durations * process.zero_terminal(residual - drift)
        if size := block_size(chain):
            return solve_banded(chain, size, rhs), jnp.int32(64 * size)
        # Only with one discount and one class is the slowest part of the solution a constant.
        deflate = context.summary.closed & (clock.durations is None and self.label is None)
        return newton_step(chain, deflate, rhs, goal * clock.shortest)

    def step(
        self, context: Context, iterate: ImplicitStep, target: Array
    ) -> tuple[ImplicitStep, Progress]:
        process = context.process
        latest, origin, origin_radius, horizon, _, reward_scale = iterate

        def defect(evidence: Evidence) -> tuple[Array, Array]:
            residual = evidence.change - (evidence.values - origin) / horizon
            return residual, self._range(context, residual).radius.max()

        residual, radius = defect(latest)
        goal = jnp.maximum(radius / 30, jnp.minimum(target, origin_radius / 16) / 4)
        x, sweeps = self._newton_step(context, latest.policy, horizon, residual, goal)
        values = self._centred(context, latest.values + x)
        latest = self._examine(context, values)

        error = latest.gain.radius.max()
        arrived = defect(latest)[1] <= jnp.maximum(origin_radius / 16, latest.rounding)
        slow = arrived & (error > origin_radius / 4)
        iterate = ImplicitStep(
            latest,
            jnp.where(arrived, values, origin),
            jnp.where(arrived, error, origin_radius),
            jnp.where(slow, jnp.minimum(8 * horizon, self._farthest(process)), horizon),
            slow,
            reward_scale,
        )
        return iterate, Progress(
            error,
            latest.rounding,
            # A gain near 0 is no reason to ask for more digits than the rewards have.
            scale=jnp.maximum(abs(latest.gain.middle).max(), reward_scale),
            residual=error + 0 * latest.rounding,  # which is NaN if a duration is invalid
            # A better action may have to be passed from state to state, one step for each.
            patience=jnp.where(error > 8 * latest.rounding, 200.0 + 4 * process.num_states, 20),
            sweeps=1 + sweeps / process.num_actions,
        )

    def answer(self, context: Context, iterate: ImplicitStep) -> dict[str, Array]:
        process, (values, _, policy, gain, _) = context.process, iterate.latest
        anchor = context.summary.anchor
        if self.label is not None:  # the first state of each class
            anchor = -highest_by_label(self.label, -process.states())
        reference = jnp.where(context.summary.closed, values[anchor], 0)
        return {
            "values": process.zero_terminal(values - reference),
            "policy": policy,
            "gains": process.zero_terminal(jnp.broadcast_to(gain.middle, values.shape)),
        }
