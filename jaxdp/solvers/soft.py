"""Entropy-regularised values, by soft backups with Newton's steps between them."""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp import stepping
from jaxdp.arrays import Array, ArrayLike
from jaxdp.axes import axes, pytree
from jaxdp.bellman.backup import action_values, checked_policy, finite
from jaxdp.bellman.bounds import Bracket, backup_rounding, bracket, centred, ranges, unit_roundoff
from jaxdp.bellman.soft import choose_softly, soft_backup, soft_policy, soft_rounding
from jaxdp.chains import graph
from jaxdp.chains.correction import newton_step
from jaxdp.chains.linear import run_if
from jaxdp.loop import Algorithm, Context, Progress
from jaxdp.models.base import MDP
from jaxdp.runtime.options import Options
from jaxdp.solution import Policy, Solution, Status
from jaxdp.solvers import arguments
from jaxdp.solvers.run import run
from jaxdp.transitions.process import Block, Process
from jaxdp.transitions.reductions import fused_max, norm

# Newton's steps that one search for an upper bound may take.
_PROOF_STEPS = 16


def soft_value_iteration(
    mdp: MDP, temperature: ArrayLike, policy: Policy | None = None, **options: Unpack[Options]
) -> Solution:
    """Solve v = τ log Σ_a exp(q / τ), where q = r + γ P v.

    The values count the rewards plus τ times the entropy of each choice. At γ = 1, every state
    must be able to end the episode, and every loop must cost more than its entropy earns.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        temperature: τ > 0, one number or an array ``[...]``.
        policy: If given, solve v = Σ_a π (q - τ log π) for this policy π instead. It has any form
            that `evaluate_policy` takes.
        **options: See `Options`.

    Returns:
        ``values[..., S]`` and ``q[..., S, A]`` within ``error_bound[...]``; an entry of q that is
        larger than every value also has its own rounding. ``policy[..., S, A]`` is the softmax of
        q / τ. ``log_policy`` is its logarithm, and stays accurate where the policy underflows. A
        forbidden action has q = -inf and probability 0. Its ``log_policy`` is -3.4e38, so that
        ``(counts * log_policy).sum()`` needs no mask.

    Examples:
        >>> soft_value_iteration(jaxdp.problems.forest(), 0.001).log_policy[0].round()
        array([    0., -2624.])
    """
    temperature = arguments.positive(mdp, "temperature", temperature)
    if policy is not None:
        policy = arguments.probabilities(mdp, arguments.policy(mdp, "policy", policy))
    return run(mdp, SoftValueIteration(temperature, policy), options)


@pytree
class _Soft(Algorithm):
    temperature: Array
    policy: Array | None = axes("SA")

    name = "soft_value_iteration"
    may_pad = False  # a terminal state that allows nothing would share out its policy

    def _checked(self, process: Process) -> tuple[Array, Array | None]:
        """The temperature, and the given policy's weights. Traced ones that are invalid fail."""
        weights, valid = None, self.temperature > 0
        if self.policy is not None:
            weights, is_policy = checked_policy(process, self.policy)
            valid &= is_policy
        return jnp.where(valid, self.temperature, jnp.nan), weights

    def _fields(self, process: Process, values: Array, shift: Array | int = 0) -> dict[str, Array]:
        """The policy is read off before the ``shift``, which would only round it."""
        q = lax.optimization_barrier(action_values(process, values))
        shifts = process.zero_terminal(jnp.full_like(values, shift))
        return {"q": q + shifts[:, None], **soft_policy(q, self.temperature, self.policy)}

    def _scale(self, magnitude: Array) -> Array:
        # Values of 0 still carry the rounding of the logarithm, which grows with the temperature.
        return jnp.maximum(magnitude, self.temperature / 1024)

    def fixed_point_map(self, process: Process, values: Array, policy: Array) -> Array:
        return soft_backup(process, values, *self._checked(process)).values

    def derived(self, process: Process, values: Array) -> dict[str, Array]:
        fields = self._fields(process, values)
        return fields | {"q": finite(fields["q"])}


class Iterate(NamedTuple):
    values: Array
    backed_up: Array
    weights: Array  # for each pair
    proof: Bracket


@pytree
class SoftValueIteration(_Soft):
    def _improve(self, context: Context, values: Array) -> Iterate:
        process = context.process
        temperature, given = self._checked(process)
        backed_up, weights, size = soft_backup(process, values, temperature, given)
        proof = bracket(process, context.summary, backed_up, backed_up - values)
        more = soft_rounding(process, temperature, size) / process.constants.complement
        return Iterate(values, backed_up, weights, proof._replace(rounding=proof.rounding + more))

    def init(self, context: Context) -> Iterate:
        return self._improve(context, context.start())

    def step(self, context: Context, iterate: Iterate, target: Array) -> tuple[Iterate, Progress]:
        process, closed = context.process, context.summary.closed
        complement = process.constants.complement
        goal = jnp.maximum(iterate.proof.change.radius / 30, target * complement / 2)
        chain, change = process.under(iterate.weights), iterate.backed_up - iterate.values
        x, sweeps = newton_step(chain, closed, change, goal)
        values = iterate.values + x
        values = centred(process, closed, values, *ranges(process, closed, values))
        iterate = self._improve(context, values)
        progress = context.progress(iterate.proof, 1 + sweeps)
        return iterate, progress._replace(scale=self._scale(progress.scale))

    def answer(self, context: Context, iterate: Iterate) -> dict[str, Array]:
        process, shift = context.process, iterate.proof.shift
        values = process.zero_terminal(iterate.backed_up + shift)
        return {"values": values, **self._fields(process, iterate.values, shift)}

    def undiscounted(self) -> Algorithm:
        return SoftEpisodes(self.temperature, self.policy)


class Point(NamedTuple):
    """Values h, and what one backup says about them."""

    values: Array
    change: Array  # Th - h
    weights: Array  # for each pair
    rounding: Array


class Course(NamedTuple):
    point: Point
    duration: Array  # a guess at the longest expected episode
    stranded: Array  # whether some state can never end its episode
    gaining: Array  # [S]: proved to gain for ever
    steps: Array


@pytree
class SoftEpisodes(_Soft):
    """Soft policy iteration at γ = 1, from a policy that heads for the end.

    Let ε bound |Th - h|, and let π be the policy of that backup. If Tu ≤ u - 2ε, then every
    policy that never ends loses without limit, and v* ≤ u. As T_π u ≤ Tu, the gap w = u - h also
    has w - P_π w ≥ ε, so π ends and earns at least h - w. Hence w bounds the error of h.
    """

    def _at(self, process: Process, values: Array, weights: Array | None = None) -> Point:
        temperature, given = self._checked(process)
        choice = soft_backup(process, values, temperature, given if weights is None else weights)
        magnitude = jnp.maximum(norm(values), norm(choice.values))
        rounding = backup_rounding(process, magnitude, 2 * magnitude)
        rounding += soft_rounding(process, temperature, choice.size)
        return Point(values, choice.values - values, choice.weights, rounding)

    def _newton(
        self, process: Process, point: Point, bonus: Array | int, goal: Array
    ) -> tuple[Point, Array]:
        """A step towards h = Th + ``bonus``, and its cost in sweeps."""
        # A slight discount keeps the step finite where the policy all but never ends.
        almost = jnp.full_like(goal, 1 - unit_roundoff(process.dtype) ** 0.6)
        chain = process.under(point.weights).with_discount(almost)
        rhs = process.zero_terminal(point.change + bonus)
        x, sweeps = newton_step(chain, np.False_, rhs, goal)
        return self._at(process, process.zero_terminal(point.values + x)), 1 + sweeps

    def init(self, context: Context) -> Course:
        process, (_, weights) = context.process, self._checked(context.process)
        pairs, nowhere = process.pairs, jnp.zeros(process.num_states, bool)
        used = process.map_blocks(lambda block: block.rewards != -np.inf)
        used = used if weights is None else weights > 0
        distance = graph.distances(
            process, used, nowhere if process.terminal is None else process.terminal
        )
        if weights is None and context.settings.start is None:
            actions = graph.approach(process, used, distance)
            weights = (pairs.actions == pairs.spread(actions)).astype(process.dtype)
        point = self._at(process, context.start(centre=False), weights)
        stranded = (distance == graph.NEVER).any()
        return Course(point, jnp.ones((), process.dtype), stranded, nowhere, np.int32(0))

    def step(self, context: Context, course: Course, target: Array) -> tuple[Course, Progress]:
        process, steps = context.process, course.steps + 1
        point, sweeps = self._newton(process, course.point, 0, norm(course.point.change) / 100)
        residual, scale = norm(point.change), self._scale(norm(point.values))
        slack, settled = residual + point.rounding, residual <= point.rounding

        least = 3 * point.rounding * course.duration
        wanted = context.settings.tolerance(scale, least, process.dtype)
        due = settled | (3 * slack * course.duration <= wanted)
        due |= steps >= context.settings.max_iterations
        bound, cost = self._bound(process, point, slack, due & ~course.stranded)
        duration = jnp.where(bound < np.inf, bound / (3 * slack), course.duration)

        gaining = course.gaining
        if self.policy is None:
            suspicious = (steps >= 4) & (steps & (steps - 1) == 0) & (bound == np.inf)
            gaining = run_if(suspicious, lambda _: self._gaining(process, point), gaining)
        unbounded = course.stranded | gaining.any()
        verdict = jnp.where(unbounded, np.int32(Status.UNBOUNDED), np.int32(Status.RUNNING))
        rounding = jnp.where(bound < np.inf, bound * (point.rounding / slack), 0)
        patience = jnp.where(settled, 3, 50 + process.num_states)
        progress = Progress(
            bound - rounding, rounding, scale, residual, patience, sweeps + cost, verdict
        )
        return Course(point, duration, course.stranded, gaining, steps), progress

    def _bound(self, process: Process, point: Point, slack: Array, due: Array) -> tuple[Array, ...]:
        """The largest u - h for the values u of a small bonus a step, or inf; and the cost."""

        def holds(upper: Point) -> Array:
            return fused_max(process.zero_terminal(upper.change + upper.rounding + 2 * slack)) <= 0

        def unfinished(carry: tuple[Point, Array, Array]) -> Array:
            return due & ~holds(carry[0]) & (carry[1] < _PROOF_STEPS)

        def improve(carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
            upper, sweeps = self._newton(process, carry[0], bonus, slack / 4)
            return upper, carry[1] + 1, carry[2] + sweeps

        bonus = 3 * slack + 2 * point.rounding
        upper, _, sweeps = stepping.while_loop(
            unfinished, improve, (point, np.int32(0), np.int32(0))
        )
        return jnp.where(holds(upper), norm(upper.values - point.values), np.inf), sweeps

    def _gaining(self, process: Process, point: Point) -> Array:
        """``[S]``: a set within which one can stay, and gain more than h foresees at every step."""

        def gains(inside: Array) -> Array:
            def staying(block: Block) -> Array:
                leaves = block.highest((~inside).astype(np.float32)) > 0
                leaves = leaves if block.leaks is None else leaves | block.leaks
                q = block.lookahead(point.values, process.constants.discount)
                q = jnp.where(leaves, -np.inf, q)
                return choose_softly(block.pairs, q, self.temperature).values

            return inside & (process.map_blocks(staying) > point.values + 2 * point.rounding)

        return graph.fixed_point(gains, point.change > 2 * point.rounding)

    def answer(self, context: Context, course: Course) -> dict[str, Array]:
        values = course.point.values
        fields = self._fields(context.process, values)
        return {"values": jnp.where(course.gaining, np.inf, values), **fields}
