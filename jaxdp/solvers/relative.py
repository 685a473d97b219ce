"""The long-run average reward g and relative values h, which solve g + h = max_a (r + P h).

For any h, every state's optimal gain and that of the greedy policy lie within the range of
d = Th - h (Odoni, 1969). Plain iteration never narrows that range on a periodic chain, and Newton's
equation is singular under a policy with two closed classes. So h takes implicit steps,
h = origin + horizon · (Th - h). Each is a discounted problem, which has neither fault, and the
horizon grows until the steps pay.
"""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array
from jaxdp.axes import pytree
from jaxdp.bellman.backup import backup, greedy
from jaxdp.bellman.bounds import Range, backup_rounding, centred, ranges, unit_roundoff
from jaxdp.chains.correction import newton_step
from jaxdp.chains.graph import highest_next
from jaxdp.chains.linear import run_if
from jaxdp.loop import Algorithm, Context, Progress, Settings
from jaxdp.models.base import MDP
from jaxdp.runtime.options import Options
from jaxdp.solution import Solution, Status
from jaxdp.solvers.run import run
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import norm


def relative_value_iteration(mdp: MDP, **options: Unpack[Options]) -> Solution:
    """Solve g + h = max_a (r + P h) for the best long-run reward per step, g.

    The model's discount is ignored. The end of an episode earns 0 for ever. If states have
    different gains, the solve fails with `Status.MULTICHAIN`.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        **options: See `Options`. ``tol`` applies to the gain.

    Returns:
        ``gain[...]`` within ``error_bound[...]`` of every state's best, and a ``policy[..., S]``
        that earns it. ``values[..., S]`` is the bias h less that of the first non-terminal state,
        or measured from the end of the episode where that can be reached.

    Example:
        >>> print(relative_value_iteration(jaxdp.problems.forest()).gain.round(4))
        3.24
    """
    return run(mdp, RelativeValueIteration(), options)


class Evidence(NamedTuple):
    """What one backup of ``values`` shows."""

    values: Array
    change: Array
    policy: Array
    gain: Range
    rounding: Array


class ImplicitStep(NamedTuple):
    latest: Evidence
    origin: Array  # the values from which this implicit step set out
    origin_radius: Array  # how uncertain the gain was there
    horizon: Array
    reward_scale: Array


def _examine(context: Context, values: Array) -> Evidence:
    process, shape = context.process, context.summary
    backed_up, policy = greedy(process, values)
    change = backed_up - values
    gain, level = ranges(process, shape.closed, change, backed_up)
    rounding = backup_rounding(process, level.magnitude + gain.magnitude, shape.largest_reward)
    return Evidence(values, change, policy, gain, rounding)


def _spread_back(process: Process, marks: Array) -> Array:
    """The largest mark of each state and of its possible successors; the end is marked 0."""
    return process.zero_terminal(highest_next(process, None, marks, at_end=0))


def _gains_differ(context: Context, latest: Evidence, budget: Array) -> Array:
    """Whether it can be proved, in ``budget`` sweeps, that two states have different gains.

    A state's gain is at most the largest d that it can reach by any means, and at least the
    smallest that it can reach under the greedy policy.
    """
    process, chain = context.process, context.process.under(latest.policy)

    def apart(upper: Array, lower: Array) -> Array:
        uppers, lowers = ranges(process, context.summary.closed, upper, lower)
        return uppers.low + 4 * latest.rounding < lowers.high

    def undecided(carry: tuple) -> Array:
        upper, lower, moving, count = carry
        return moving & apart(upper, lower) & (count < budget)

    def spread(carry: tuple) -> tuple:
        upper, lower, _, count = carry
        higher, deeper = _spread_back(process, upper), -_spread_back(chain, -lower)
        return higher, deeper, ((higher > upper) | (deeper < lower)).any(), count + 1

    start = (latest.change, latest.change, jnp.bool_(True), jnp.int32(0))
    upper, lower, moving, _ = lax.while_loop(undecided, spread, start)
    return ~moving & apart(upper, lower)


@pytree
class RelativeValueIteration(Algorithm):
    """The bound is on the gain. The model's discount plays no part."""

    name = "relative_value_iteration"
    lacks_derivative = "relative_value_iteration has no derivative; use a discount near 1"

    def prepare(self, process: Process, settings: Settings) -> Context:
        # A NaN discount marks an invalid model, and must survive.
        return super().prepare(process.with_discount(process.constants.discount * 0 + 1), settings)

    def init(self, context: Context) -> ImplicitStep:
        process, values = context.process, context.start()
        latest, horizon = _examine(context, values), jnp.full((), 1024, process.dtype)
        return ImplicitStep(
            latest, values, latest.gain.radius, horizon, norm(backup(process, None))
        )

    def step(
        self, context: Context, iterate: ImplicitStep, target: Array
    ) -> tuple[ImplicitStep, Progress]:
        process, closed = context.process, context.summary.closed
        latest, origin, origin_radius, horizon, reward_scale = iterate

        def defect(evidence: Evidence) -> tuple[Array, Array]:
            residual = evidence.change - (evidence.values - origin) / horizon
            return residual, ranges(process, closed, residual)[0].radius

        residual, radius = defect(latest)
        goal = jnp.maximum(radius / 30, jnp.minimum(target, origin_radius / 16) / 4)
        discount = horizon / (1 + horizon)
        chain = process.with_discount(discount).under(latest.policy)
        x, sweeps = newton_step(chain, closed, discount * residual, goal)
        values = latest.values + x
        values = centred(process, closed, values, *ranges(process, closed, values))
        latest = _examine(context, values)

        error = latest.gain.radius
        arrived = defect(latest)[1] <= jnp.maximum(origin_radius / 16, latest.rounding)
        slow = arrived & (error > origin_radius / 4)
        # Gains that differ by less than the tolerance are as good as one.
        suspect = slow & (target > 0) & (error > target)
        multichain = run_if(suspect, lambda _: _gains_differ(context, latest, horizon), suspect)
        longest = 1 / (256 * unit_roundoff(process.dtype))
        iterate = ImplicitStep(
            latest,
            jnp.where(arrived, values, origin),
            jnp.where(arrived, error, origin_radius),
            jnp.where(slow, jnp.minimum(8 * horizon, longest), horizon),
            reward_scale,
        )
        return iterate, Progress(
            error,
            latest.rounding,
            # A gain near 0 is no reason to ask for more digits than the rewards have.
            scale=jnp.maximum(abs(latest.gain.middle), reward_scale),
            residual=error,
            # A better action may have to be passed from state to state, one step for each.
            patience=jnp.where(error > 8 * latest.rounding, 200.0 + 4 * process.num_states, 20),
            sweeps=1 + sweeps / process.num_actions,
            verdict=jnp.where(multichain, np.int32(Status.MULTICHAIN), np.int32(Status.RUNNING)),
        )

    def answer(self, context: Context, iterate: ImplicitStep) -> dict[str, Array]:
        process, latest = context.process, iterate.latest
        reference = jnp.where(context.summary.closed, latest.values[context.summary.anchor], 0)
        values = process.zero_terminal(latest.values - reference)
        return {"values": values, "policy": latest.policy, "gain": latest.gain.middle}
