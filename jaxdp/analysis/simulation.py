"""Monte Carlo episodes under a policy."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import register_dataclass

from jaxdp.analysis.arguments import as_key, is_sound, read_seed, read_start, start_axes
from jaxdp.analysis.sampling import Simulator, draw_starts, draw_uniforms
from jaxdp.arrays import Array, ArrayLike, namespace, precision_of
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import checked_policy
from jaxdp.models.base import MDP
from jaxdp.models.labels import Start
from jaxdp.models.validation import check_fits
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.members import map_members
from jaxdp.solution import Policy
from jaxdp.solvers import arguments
from jaxdp.solvers.stages import Plan, Stages, read_stages, row_at
from jaxdp.transitions.process import is_stochastic
from jaxdp.transitions.reductions import gather
from jaxdp.transitions.sampling import NOWHERE, table_sampler

HISTORIES = ("states", "actions", "rewards")


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Episodes:
    """The result of `simulate`. Histories are None unless they were recorded."""

    returns: Array  #: ``[..., episodes]``: the discounted sum of rewards
    lengths: Array  #: ``[..., episodes]``: the number of actions taken
    ended: Array  #: ``[..., episodes]``: False if the episode was cut off at ``steps``
    states: Array | None = None  #: ``[..., steps + 1, episodes]``; -1 after the end
    actions: Array | None = None  #: ``[..., steps, episodes]``; -1 after the end
    rewards: Array | None = None  #: ``[..., steps, episodes]``; 0 after the end

    @property
    def mean_return(self) -> Array:
        """``[...]``: the estimate of the policy's value at the start."""
        with precision_of(self.returns.dtype):
            return self.returns.mean(-1)

    @property
    def standard_error(self) -> Array:
        """``[...]``: of `mean_return`; infinite for a single episode."""
        count = self.returns.shape[-1]
        with precision_of(self.returns.dtype):
            if count == 1:
                return namespace(self.returns).full_like(self.returns[..., 0], np.inf)
            return self.returns.std(-1) / math.sqrt(count - 1)


def simulate(
    mdp: MDP | Sequence[MDP],
    policy: Policy,
    start: Start,
    *,
    steps: int | None = None,
    episodes: int = 1,
    seed: ArrayLike = 0,
    record: bool | str | Iterable[str] = False,
    by_stage: bool | None = None,
) -> Episodes:
    """Run independent episodes, each until it ends or has taken ``steps`` actions.

    Args:
        mdp: A model, or a list with one for each stage. Either may have batch axes ``...``.
        policy: Any form that `evaluate_policy` takes, or the `Solution` of a finite horizon.
        start: A state ``[...]`` or its label, or a distribution of floats ``[..., S]``.
        steps: The most actions in an episode; by default the number of stages, if there are any.
        episodes: How many to run for each member.
        seed: integers or JAX keys ``[...]``. Members with one seed share their random numbers.
        record: True to keep "states", "actions" and "rewards" at each step, or some of these names.
        by_stage: True if the policy's axis in front of the states is time, and False if it is a
            batch axis. It must be given where the shapes allow both.

    Returns:
        Each episode's discounted return, length and ending, and what was recorded.

    Examples:
        >>> simulate(jaxdp.problems.forest(), [1, 1, 1], start=2, steps=5).returns
        array([2.])
    """
    mdp, stages = read_stages(mdp)
    steps = None if steps is None else arguments.static_count("steps", steps, 0)
    plan = arguments.plan(mdp, stages, policy, by_stage, steps=steps or 0)
    if steps is None and not plan.by_stage:
        raise TypeError("simulate needs steps, the most actions in an episode")
    steps = plan.length if steps is None else steps
    if stages and steps > stages.length:
        raise ValueError(f"steps is {steps}, but the list has only {stages.length} models")
    start, seed = read_start(mdp, start), read_seed(seed)
    episodes = arguments.static_count("episodes", episodes, 1)
    names = HISTORIES if record is True else [record] if isinstance(record, str) else record or ()
    recorded = frozenset(names)
    if unknown := recorded.difference(HISTORIES):
        raise ValueError(f"cannot record {min(unknown)!r}; choose from {', '.join(HISTORIES)}")
    width = sum(mdp.dtype.itemsize if name == "rewards" else 4 for name in recorded)
    simulation = _Simulation(stages, plan, start, seed, steps, episodes, recorded)
    check_fits(
        "the episodes", Batch.of(mdp, simulation).size * episodes * (32 + (steps + 1) * width)
    )
    return map_members(simulation, mdp, differentiable=False)


class _Progress(NamedTuple):
    time: Array
    states: Array  # -1 once the episode is over
    returns: Array
    excess: Array | None  # what rounding added to float32 returns (Kahan's summation)
    lengths: Array
    histories: dict[str, Array]


@pytree
class _Simulation:
    stages: Stages | None
    plan: Plan
    start: Array = axes(start_axes)
    seed: Array = axes("?")
    steps: int = static()
    episodes: int = static()
    recorded: frozenset[str] = static()

    def __call__(self, mdp: MDP) -> Episodes:
        stages, start, by_stage = self.stages, self.start, self.plan.by_stage
        policies = self.plan.policy if by_stage else self.plan.policy[None]
        stochastic, process = is_stochastic(policies), mdp.process()

        def is_valid(time: Array) -> Array:
            own = stages.at(time) if stages else mdp
            valid = checked_policy(own.process() if stages else process, row_at(policies, time))[1]
            return valid & is_sound(own, None)

        times = jnp.arange(len(policies), dtype=np.int32)
        sound = is_sound(mdp, start) & (lax.map(is_valid, times).all() if self.steps else True)
        policies = policies if stochastic else policies.clip(0, mdp.num_actions - 1)
        shared = Simulator.of(mdp, None if stochastic or by_stage else policies[0])
        choices = table_sampler(policies, None, None) if stochastic and self.steps else None

        def is_terminal(time: Array | int, states: Array) -> Array:
            own = (
                Simulator.of(stages.at(jnp.minimum(time, stages.length - 1))) if stages else shared
            )
            return own.is_terminal(states)

        def log_weight(time: Array) -> Array:
            if stages is None:
                return time * jnp.log1p(-process.constants.complement)
            return row_at(jnp.cumsum(jnp.log1p(-stages.map(lambda x: x._complement))), time - 1)

        start_key, action_key, outcome_key = jax.random.split(as_key(self.seed), 3)

        def uniforms(key: Array, time: Array | int) -> Array:
            return draw_uniforms(key, time, (self.episodes,), mdp.dtype)

        def advance(now: _Progress) -> _Progress:
            live, states = now.states != NOWHERE, jnp.maximum(now.states, 0)
            rows = states + now.time * mdp.num_states if by_stage else states
            if choices is None:
                actions = gather(policies.reshape(-1), rows)
            else:
                actions = choices.draw(rows, uniforms(action_key, now.time))[1]
            sampler = Simulator.of(stages.at(now.time)) if stages else shared
            step = sampler.step(states, actions, uniforms(outcome_key, now.time))
            ended = is_terminal(now.time + 1, jnp.maximum(step.next_states, 0))
            rewards = jnp.where(live, mdp.signed(step.rewards), 0)
            latest = {
                "states": (now.time + 1, jnp.where(live, step.next_states, NOWHERE)),
                "actions": (now.time, jnp.where(live, actions, NOWHERE)),
                "rewards": (now.time, rewards),
            }
            weight = jnp.where(now.time == 0, 1, jnp.exp(log_weight(now.time)))
            gain = weight * rewards if now.excess is None else weight * rewards - now.excess
            returns = now.returns + gain
            return _Progress(
                now.time + 1,
                jnp.where(live & ~ended, step.next_states, NOWHERE),
                returns,
                None if now.excess is None else (returns - now.returns) - gain,
                now.lengths + live,
                {
                    name: lax.dynamic_update_index_in_dim(rows, latest[name][1], latest[name][0], 0)
                    for name, rows in now.histories.items()
                },
            )

        first = draw_starts(start, uniforms(start_key, 0)).clip(0, mdp.num_states - 1)
        shape, unpaid = (self.steps, self.episodes), jnp.zeros(self.episodes, mdp.dtype)
        histories = {
            "states": jnp.full((self.steps + 1, self.episodes), NOWHERE).at[0].set(first),
            "actions": jnp.full(shape, NOWHERE),
            "rewards": jnp.zeros(shape, mdp.dtype),
        }
        last = _Progress(
            np.int32(0),
            jnp.where(is_terminal(0, first) | ~sound, NOWHERE, first),
            unpaid,
            unpaid if mdp.dtype == np.float32 else None,
            jnp.zeros(self.episodes, np.int32),
            {name: histories[name] for name in self.recorded},
        )
        if self.steps:
            last = lax.while_loop(
                lambda now: (now.time < self.steps) & (now.states != NOWHERE).any(), advance, last
            )
        returns = jnp.where(sound & jnp.isfinite(last.returns), last.returns, jnp.nan)
        return Episodes(returns, last.lengths, sound & (last.states == NOWHERE), **last.histories)
