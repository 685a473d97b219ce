"""Model-based learning against a jaxdp model, as one compiled program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.analysis.arguments import as_key, is_sound, read_seed, read_start, start_axes
from jaxdp.analysis.sampling import Simulator, draw_starts, draw_uniforms
from jaxdp.arrays import Array, ArrayLike, as_array, is_traced
from jaxdp.axes import axes, pytree, static
from jaxdp.learning.estimated import EstimatedMDP
from jaxdp.learning.experience import Experience, checked_smoothing
from jaxdp.learning.exploration import EpsilonGreedy, Exploration, as_one_rule
from jaxdp.learning.slots import Slots
from jaxdp.models.base import MDP
from jaxdp.models.labels import Start
from jaxdp.models.validation import check_fits, describe_member, first
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.failure import CAUSES, UnconvergedResult
from jaxdp.runtime.members import map_members
from jaxdp.solution import Solution, Status
from jaxdp.solvers import arguments
from jaxdp.solvers.adaptive import solve
from jaxdp.transitions.reductions import fused_argmax
from jaxdp.transitions.sampling import NOWHERE, draw_once

Planner = Callable[..., Solution]

_STARTS_AT_END = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Learned:
    """Learning curves with one entry for each of R rounds, and the final plan.

    Attributes:
        steps: ``[..., R]``, the steps taken by the end of each round.
        mean_rewards: ``[..., R]``, the reward per step in each round, without any bonus.
        episodes: ``[..., R]``, the episodes that finished or were cut off in each round.
        policy: ``[..., S]``, optimal in the final estimate, without any bonus.
        values: ``[..., S]``, its values in that estimate.
        visits: ``[..., S, A]``, how often each pair was tried.
        experience: the counts, from `learn_live`.
    """

    steps: Array
    mean_rewards: Array
    episodes: Array
    policy: Array
    values: Array
    visits: Array
    experience: Experience | None = dataclasses.field(default=None, metadata={"static": True})


def learn(
    mdp: MDP,
    start: Start,
    *,
    steps: int,
    exploration: Exploration | Sequence[Exploration] = EpsilonGreedy(),  # noqa: B008
    replan_every: int = 100,
    planner: Planner = solve,
    smoothing: float = 0.0,
    episode_steps: int | None = None,
    seed: ArrayLike = 0,
) -> Learned:
    """Act in ``mdp``, update an estimate of it, solve that from the last values, and repeat.

    The learner is told only the sizes, the discount and the feasible actions. The model, ``start``,
    ``seed`` and the exploration parameters may all have batch axes.

    Args:
        start: where each episode begins: an integer state ``[...]`` or floats ``[..., S]``.
        steps: the number of actions in all, over as many episodes as that makes.
        exploration: a rule, or a list of rules, which is the last batch axis.
        replan_every: the number of steps in a round. A plan follows each round.
        planner: called as ``planner(estimate, initial_values=values)``; any discounted solver.
        smoothing: as in `Experience.to_mdp`.
        episode_steps: cut an episode off after this many steps, which the estimate does not count
            as an ending.
        seed: integers or JAX keys ``[...]``, such as ``np.arange(1000)``.

    Returns:
        A `Learned`, with the reward per step in each round and the final estimate's policy.

    Examples:
        >>> learn(jaxdp.problems.forest(), start=0, steps=300, seed=[0, 1]).mean_rewards.shape
        (2, 3)
    """
    arguments.model(mdp).require_one_discount("learn")
    steps = arguments.static_count("steps", steps, 1)
    interval = min(steps, arguments.static_count("replan_every", replan_every, 1))
    run = _Learning(
        read_start(mdp, start),
        read_seed(seed),
        np.array(checked_smoothing(smoothing), mdp.dtype),
        arguments.count("episode_steps", steps if episode_steps is None else episode_steps, 1),
        jax.tree.map(
            lambda x: arguments.typed(as_array("exploration", x), mdp.dtype),
            as_one_rule(exploration),
        ),
        steps,
        interval,
        planner,
    )
    each = 16 * (steps // interval + mdp.num_states * (1 + mdp.num_actions))
    check_fits("the learning curves and visits", Batch.of(mdp, run).size * each)
    learned, status = map_members(run, mdp, differentiable=False)
    if not is_traced(status) and (index := first(np.asarray(status) != 0)) is not None:
        raise _failure(learned, index, int(status[index]))
    return learned


def _failure(learned: Learned, index: tuple[int, ...], status: int) -> Exception:
    if status == _STARTS_AT_END:
        return ValueError(
            f"start{describe_member(index)} includes a terminal state, where no action can be taken"
        )
    return UnconvergedResult(
        learned,
        f"planning failed: the estimate{describe_member(index)} {CAUSES[Status(status)]}. "
        "The result is in .solution, with NaN from that round on.",
    )


class _Tally(NamedTuple):
    """What the learner has seen, and where it is."""

    state: Array  # -1 between episodes
    age: Array
    counts: Array  # [slots]
    visits: Array  # [S, A]
    endings: Array  # [S, A]
    rewards: Array  # [S, A]: means


class _Plan(NamedTuple):
    q_values: Array
    values: Array
    policy: Array
    status: Array  # of the first failure


@pytree
class _Learning:
    start: Array = axes(start_axes)
    seed: Array = axes("?")
    smoothing: Array
    episode_steps: Array
    exploration: Exploration
    steps: int = static()
    interval: int = static()
    planner: Planner = static()

    def __call__(self, mdp: MDP) -> tuple[Learned, Array]:
        """The learner maximises; only what it reports is turned back into costs."""
        start, dtype, key, exploration = self.start, mdp.dtype, as_key(self.seed), self.exploration
        sampler = Simulator.of(mdp)
        slots = Slots.of(sampler.process)
        feasible = sampler.process.map_blocks(lambda block: block.rewards != -np.inf)
        feasible = sampler.process.pairs.to_table(feasible, False)

        def act(tally: _Tally, q_values: Array, time: Array, fresh: Array, uniforms: Array) -> Any:
            state = jnp.where(tally.state == NOWHERE, fresh, tally.state)
            action = draw_once(exploration.probabilities(q_values[state], time), uniforms[0])
            step = jax.tree.map(jnp.squeeze, sampler.step(state[None], action[None], uniforms[1:]))
            pair, over = (state, action), step.ended | (tally.age + 1 >= self.episode_steps)
            surprise = (step.rewards - tally.rewards[pair]) / (tally.visits[pair] + 1)
            tally = _Tally(
                jnp.where(over, NOWHERE, step.next_states),
                jnp.where(over, 0, tally.age + 1),
                tally.counts.at[slots.number(state, action, step)].add(~step.ended),
                tally.visits.at[pair].add(1),
                tally.endings.at[pair].add(step.ended),
                tally.rewards.at[pair].add(surprise),
            )
            return tally, step.rewards, over

        def replan(tally: _Tally, plan: _Plan, final: Array) -> _Plan:
            bonus = jnp.where(final, 0, exploration.bonus(tally.visits.astype(dtype)))
            estimate = EstimatedMDP._from_counts(
                slots.rows(tally.counts.astype(dtype)),
                slots.longest_row,
                tally.visits,
                tally.endings,
                jnp.where(feasible, tally.rewards + bonus, -np.inf),
                mdp._discount,
                self.smoothing,
            )._with_discount_of(mdp)
            solution = self.planner(estimate, initial_values=plan.values)
            failed = (plan.status == 0) & ~jnp.isfinite(solution.values).all()
            cause = jnp.where(solution.status == 0, np.int32(Status.INVALID), solution.status)
            return _Plan(
                estimate.process().map_blocks(
                    lambda x: x.lookahead(solution.values, mdp._discount)
                ),
                solution.values,
                solution.policy if solution.policy.ndim == 1 else fused_argmax(solution.policy)[1],
                jnp.where(failed, cause, plan.status).astype(np.int32),
            )

        def play_round(carry: tuple[_Tally, _Plan], begin: Array) -> tuple[Any, Any]:
            tally, plan = carry
            length = jnp.minimum(self.interval, self.steps - begin)
            uniforms = draw_uniforms(key, begin, (self.interval, 3), dtype)
            fresh = draw_starts(start, uniforms[:, 2]).clip(0, mdp.num_states - 1)

            def advance(i: Array, carry: tuple[_Tally, Array, Array]) -> Any:
                tally, reward, over = act(
                    carry[0], plan.q_values, (begin + i).astype(dtype), fresh[i], uniforms[i, :2]
                )
                return tally, carry[1] + reward, carry[2] + over

            totals = (tally, jnp.zeros((), dtype), np.int32(0))
            tally, earned, episodes = lax.fori_loop(np.int32(0), length, advance, totals)
            mean = jnp.where(plan.status == 0, earned / length, np.nan)
            plan = replan(tally, plan, begin + length == self.steps)
            return (tally, plan), (begin + length, mean, episodes)

        starts = start > 0 if start.ndim else start == sampler.process.states()
        at_end = (starts & sampler.is_terminal(sampler.process.states())).any()
        sound = is_sound(mdp, start)
        for parameter in jax.tree.leaves(exploration):
            sound &= ~jnp.isnan(parameter)
        status = jnp.where(sound, 0, int(Status.INVALID))
        status = jnp.where(at_end, _STARTS_AT_END, status).astype(np.int32)

        nothing, unpaid = jnp.zeros(feasible.shape, np.int32), jnp.zeros(feasible.shape, dtype)
        counts = jnp.zeros(slots.size, np.int32)
        tally = _Tally(NOWHERE, np.int32(0), counts, nothing, nothing, unpaid)
        plan = _Plan(jnp.where(feasible, unpaid, -np.inf), unpaid[:, 0], nothing[:, 0], status)
        beginnings = jnp.arange(0, self.steps, self.interval, dtype=np.int32)
        (tally, plan), (ends, means, episodes) = lax.scan(play_round, (tally, plan), beginnings)
        values = jnp.where(plan.status == 0, plan.values, np.nan)
        return Learned(
            ends, mdp.signed(means), episodes, plan.policy, mdp.signed(values), tally.visits
        ), plan.status
