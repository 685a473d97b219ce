"""Seeking one gain for all states, and one for each state once that is proved to be needed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import checked_policy, following
from jaxdp.bellman.bounds import ranges
from jaxdp.chains.linear import run_if
from jaxdp.loop import Algorithm, Context, Progress, Settings
from jaxdp.models.rates import holding_times
from jaxdp.solution import Status
from jaxdp.solvers.arguments import policy_axes
from jaxdp.solvers.relative.implicit import Clock, ImplicitStep, ImplicitSteps
from jaxdp.solvers.relative.multichain import Gains, gains_differ, solve_by_classes
from jaxdp.transitions.process import Process


class GainIterate(NamedTuple):
    common: ImplicitStep
    wanted: Array  # whether the gains must now be found class by class
    budget: Array  # sweeps for the next attempt to prove that gains differ
    separate: Gains
    separated: Array  # whether ``separate`` has been found


Prepared = tuple[ImplicitSteps, Context]


@pytree
class RelativeValueIteration(Algorithm):
    """The bound is on the gains. The model's discount plays no part."""

    policy: Array | None = axes(policy_axes, default=None)
    durations: Array | None = axes("SA", default=None)
    #: Whether the model is made of rates, which set the durations.
    continuous: bool = static(default=False)

    name = "relative_value_iteration"
    lacks_derivative = "relative_value_iteration has no derivative; use a discount near 1"

    def prepare(self, process: Process, settings: Settings) -> Prepared:
        durations = holding_times(process) if self.continuous else None
        if self.durations is not None:
            durations = process.pairs.from_table(jnp.asarray(self.durations, process.dtype))
        clock = Clock.of(process, durations)
        # A NaN discount marks an invalid model, and must survive.
        process = process.with_discount(process.constants.discount * clock.shortest * 0 + 1)
        if self.policy is not None:
            policy = checked_policy(process, self.policy)[0]
            durations = None if durations is None else clock.under(process, policy)[:, None]
            process = following(process, self.policy)
            clock = Clock.of(process, durations)
        steps = ImplicitSteps(clock)
        return steps, steps.prepare(process, settings)

    def init(self, prepared: Prepared) -> GainIterate:
        steps, context = prepared
        common, no = steps.init(context), jnp.bool_(False)
        values, change, policy, _, rounding = common.latest
        return GainIterate(
            common, no, jnp.float32(64), Gains(values, policy, change, rounding, no), no
        )

    def step(
        self, prepared: Prepared, iterate: GainIterate, target: Array
    ) -> tuple[GainIterate, Progress]:
        steps, context = prepared
        common, progress = steps.step(context, iterate.common, target)
        error, rounding = progress.error, progress.rounding
        # Gains that differ by less than the tolerance are as good as one.
        suspect = common.slow & (target > 0) & (error > target) & ~iterate.separated
        budget = iterate.budget
        wanted = run_if(suspect, lambda _: gains_differ(context, common.latest, budget), suspect)
        if (dtype := context.process.dtype) == np.float64:  # float32 is widened first
            # Rounding may stem from the huge h of states that are left very seldom.
            tolerance = context.settings.tolerance(progress.scale, rounding, dtype)
            stuck = (error <= 8 * rounding) & (rounding >= tolerance) & ~iterate.separated
            wanted, error = wanted | stuck, jnp.where(stuck, jnp.maximum(error, rounding), error)

        separate, done = iterate.separate, iterate.separated
        bound = _one_gain(context, separate)[1]
        scale = jnp.fmax(abs(separate.gains).max(), common.reward_scale)
        budget = jnp.where(suspect, 2 * budget, budget)
        # No further step can lower that bound, which is what `Progress` calls rounding.
        return iterate._replace(common=common, wanted=wanted, budget=budget), progress._replace(
            error=jnp.where(done, 0, error),
            rounding=jnp.where(done, bound, rounding),
            scale=jnp.where(done, scale, progress.scale),
            patience=jnp.where(done, -1, progress.patience),
            verdict=jnp.where(
                separate.cut_short, np.int32(Status.MAX_ITERATIONS), np.int32(Status.RUNNING)
            ),
        )

    def needs_fallback(self, iterate: GainIterate) -> Array:
        return iterate.wanted

    def fallback(self, prepared: Prepared, iterate: GainIterate) -> tuple[GainIterate, Array]:
        steps, (process, _, settings) = prepared
        scale = iterate.common.reward_scale
        # Two parts share the tolerance, and `_one_gain` may double their bound.
        tol = settings.tolerance(scale, 0 * scale, process.dtype) / 5
        # Under vmap, the members that do not want this run it too.
        parts = Settings(tol, jnp.where(iterate.wanted, settings.max_iterations, 1))

        def solve(_: Gains) -> Gains:
            return solve_by_classes(process, steps.clock, parts)

        separate = run_if(iterate.wanted, solve, iterate.separate)
        done = iterate.separated | iterate.wanted
        iterate = iterate._replace(wanted=jnp.bool_(False), separate=separate, separated=done)
        return iterate, jnp.float32(0)

    def answer(self, prepared: Prepared, iterate: GainIterate) -> dict[str, Array]:
        (steps, context), separate = prepared, iterate.separate
        common = steps.answer(context, iterate.common) | {"gain": iterate.common.latest.gain.middle}
        own = {name: getattr(separate, name) for name in ("values", "policy", "gains")}
        own["gain"] = _one_gain(context, separate)[0]
        fields = jax.tree.map(lambda a, b: jnp.where(iterate.separated, a, b), own, common)
        return fields if self.policy is None else fields | {"policy": self.policy}


def _one_gain(context: Context, separate: Gains) -> tuple[Array, Array]:
    """The gain of all non-terminal states or NaN, and a bound that covers it.

    They can agree although the end of an episode, with its gain of 0, does not.
    """
    (gains,), bound = ranges(context.process, jnp.bool_(True), separate.gains), separate.error_bound
    agree = gains.radius <= bound
    return jnp.where(agree, gains.middle, np.nan), bound + jnp.where(agree, gains.radius, 0)
