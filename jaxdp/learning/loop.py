"""Model-based learning against a jaxdp model, as one compiled program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.analysis.arguments import add_seed, add_start, as_key, is_sound
from jaxdp.analysis.failure import UnconvergedResult
from jaxdp.analysis.members import batch_of, for_each_member
from jaxdp.analysis.sampling import Sampler, draw_starts, draw_uniforms
from jaxdp.api.arguments import Request
from jaxdp.api.sizes import static_count
from jaxdp.api.solvers import solve
from jaxdp.execution.failure import CAUSES
from jaxdp.learning.estimated import EstimatedMDP
from jaxdp.learning.experience import checked_smoothing
from jaxdp.learning.exploration import EpsilonGreedy, Exploration, as_one_rule
from jaxdp.learning.history import Learned
from jaxdp.learning.slots import Slots
from jaxdp.models.arrays import Array, as_array, is_traced
from jaxdp.models.base import MDP
from jaxdp.models.lottery import NOWHERE, draw_once
from jaxdp.models.reductions import fused_argmax
from jaxdp.models.validation import check_fits, describe_member, first
from jaxdp.solvers.solution import Solution, Status

Planner = Callable[..., Solution]


def learn(
    mdp: MDP,
    start: Any,
    *,
    steps: int,
    exploration: Exploration | Sequence[Exploration] = EpsilonGreedy(),  # noqa: B008
    replan_every: int = 100,
    planner: Planner = solve,
    smoothing: float = 0.0,
    episode_steps: int | None = None,
    seed: Any = 0,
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
    """
    steps = static_count("steps", steps, 1)
    interval = min(steps, static_count("replan_every", replan_every, 1))
    request = Request(mdp)
    add_start(request, start)
    add_seed(request, seed)
    request.add("smoothing", np.array(checked_smoothing(smoothing)), 0, mdp.dtype)
    request.add_count("episode_steps", steps if episode_steps is None else episode_steps, least=1)
    parameters, rule = jax.tree.flatten(as_one_rule(exploration))
    names = tuple(f"exploration parameter {number}" for number in range(len(parameters)))
    for name, parameter in zip(names, parameters, strict=True):
        request.add(name, as_array(name, parameter), 0, mdp.dtype)
    each = 16 * (steps // interval + mdp.num_states * (1 + mdp.num_actions))
    check_fits("the learning curves and visits", batch_of(request).size * each)

    run = _Learning(steps, interval, planner, rule, names)
    learned, status = for_each_member(run, request)
    if not is_traced(status) and (index := first(np.asarray(status) != 0)) is not None:
        raise _failure(learned, index, int(status[index]))
    return learned


_STARTS_AT_END = -1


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


@dataclasses.dataclass(frozen=True)
class _Learning:
    steps: int
    interval: int
    planner: Planner
    rule: Any  # the exploration rule's tree structure
    names: tuple[str, ...]  # of the arguments that are its leaves

    def __call__(self, mdp: MDP, arguments: dict[str, Array]) -> tuple[Learned, Array]:
        start, dtype, key = arguments["start"], mdp.dtype, as_key(arguments["seed"])
        exploration = self.rule.unflatten([arguments[name] for name in self.names])
        sampler = Sampler.of(mdp)
        slots = Slots.of(sampler.process)
        feasible = sampler.process.map_blocks(lambda block: block.rewards != -np.inf)

        def act(tally: _Tally, q_values: Array, time: Array, fresh: Array, uniforms: Array) -> Any:
            state = jnp.where(tally.state == NOWHERE, fresh, tally.state)
            action = draw_once(exploration.probabilities(q_values[state], time), uniforms[0])
            step = jax.tree.map(jnp.squeeze, sampler.step(state[None], action[None], uniforms[1:]))
            pair, over = (state, action), step.ended | (tally.age + 1 >= arguments["episode_steps"])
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
                tally.visits,
                tally.endings,
                tally.rewards + bonus,
                feasible,
                None,
                arguments["smoothing"],
                slots.longest_row,
            )
            estimate._adopt_discount(mdp)
            solution = self.planner(estimate, initial_values=plan.values)
            failed = (plan.status == 0) & ~jnp.isfinite(solution.values).all()
            cause = jnp.where(solution.status == 0, np.int32(Status.INVALID), solution.status)
            return _Plan(
                estimate._table.lookahead(solution.values, estimate._discount),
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
        sound = is_sound(mdp, None, start)
        for name in self.names:
            sound &= ~jnp.isnan(arguments[name])
        status = jnp.where(sound, 0, int(Status.INVALID))
        status = jnp.where(at_end, _STARTS_AT_END, status).astype(np.int32)

        nothing, unpaid = jnp.zeros(feasible.shape, np.int32), jnp.zeros(feasible.shape, dtype)
        counts = jnp.zeros(slots.size, np.int32)
        tally = _Tally(NOWHERE, np.int32(0), counts, nothing, nothing, unpaid)
        plan = _Plan(jnp.where(feasible, unpaid, -np.inf), unpaid[:, 0], nothing[:, 0], status)
        beginnings = jnp.arange(0, self.steps, self.interval, dtype=np.int32)
        (tally, plan), (ends, means, episodes) = lax.scan(play_round, (tally, plan), beginnings)
        values = jnp.where(plan.status == 0, plan.values, np.nan)
        return Learned(ends, means, episodes, plan.policy, values, tally.visits), plan.status
