"""Monte Carlo episodes under a policy."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import register_dataclass

from jaxdp.analysis.arguments import as_key, is_sound, read_seed, read_start, start_axes
from jaxdp.analysis.sampling import Simulator, draw_starts, draw_uniforms
from jaxdp.arrays import Array, namespace, precision_of
from jaxdp.axes import pytree, static
from jaxdp.bellman.backup import checked_policy
from jaxdp.models.base import MDP
from jaxdp.models.validation import check_fits
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.members import map_members
from jaxdp.solution import Solution
from jaxdp.solvers import arguments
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
    mdp: MDP,
    policy: Any,
    start: Any,
    *,
    steps: int | None = None,
    episodes: int = 1,
    seed: Any = 0,
    record: bool | str | Iterable[str] = False,
    by_stage: bool | None = None,
) -> Episodes:
    """Run independent episodes, each until it ends or has taken ``steps`` actions.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        policy: Any form that `evaluate_policy` takes, or the `Solution` of a finite horizon.
        start: A state ``[...]`` or its label, or a distribution of floats ``[..., S]``.
        steps: The most actions in an episode; by default the stages of a policy that has them.
        episodes: How many to run for each member.
        seed: integers or JAX keys ``[...]``. Members with one seed share their random numbers.
        record: True to keep "states", "actions" and "rewards" at each step, or some of these names.
        by_stage: True if the policy's axis in front of the states is time, and False if it is a
            batch axis. It must be given where the shapes allow both.

    Returns:
        Each episode's discounted return, length and ending, and what was recorded.

    Example:
        >>> simulate(jaxdp.problems.forest(), [1, 1, 1], start=2, steps=5).returns
        array([2.])
    """
    if by_stage is None and isinstance(policy, Solution):
        by_stage = policy.has_stages
    policy, start = arguments.policy(mdp, "policy", policy, bool(by_stage)), read_start(mdp, start)
    seed, leading = read_seed(seed), policy.shape[: -len(arguments.policy_axes(policy))]
    if by_stage and (
        not leading or (steps := leading[-1] if steps is None else steps) > leading[-1]
    ):
        raise ValueError(
            f"by_stage needs a policy for each of {steps} steps, not shape {policy.shape}"
        )
    if steps is None:
        raise TypeError("simulate needs steps, the most actions in an episode")
    others = Batch.of(mdp, _Simulation(None, start, seed, 0, 0, frozenset(), False)).shape
    # With a batch of policies, its last axis is seldom both new and long enough for every step.
    if (
        by_stage is None
        and len(leading) > len(mdp.batch_shape)
        and leading[-1] >= max(steps, 2)
        and (others[-1:] != leading[-1:])
    ):
        raise ValueError(
            f"policy has shape {policy.shape}, which could be a batch of {leading[-1]} policies or "
            f"one for each of {leading[-1]} stages; pass by_stage=False or by_stage=True"
        )
    steps, episodes = (
        arguments.static_count("steps", steps, 0),
        arguments.static_count("episodes", episodes, 1),
    )
    names = HISTORIES if record is True else [record] if isinstance(record, str) else record or ()
    recorded = frozenset(names)
    if unknown := recorded.difference(HISTORIES):
        raise ValueError(f"cannot record {min(unknown)!r}; choose from {', '.join(HISTORIES)}")
    width = sum(mdp.dtype.itemsize if name == "rewards" else 4 for name in recorded)
    simulation = _Simulation(policy, start, seed, steps, episodes, recorded, bool(by_stage))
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
    policy: Any
    start: Array
    seed: Array
    steps: int = static()
    episodes: int = static()
    recorded: frozenset[str] = static()
    by_stage: bool = static()

    def member_axes(self) -> list[str]:
        own = (
            []
            if self.policy is None
            else ["?" * self.by_stage + arguments.policy_axes(self.policy)]
        )
        return [*own, start_axes(self.start), "?"]

    def __call__(self, mdp: MDP) -> Episodes:
        policy, start, stochastic = self.policy, self.start, is_stochastic(self.policy)
        stages, process = policy if self.by_stage else policy[None], mdp.process()
        sound = (
            is_sound(mdp, start) & jax.vmap(lambda x: checked_policy(process, x)[1])(stages).all()
        )
        stages = stages if stochastic else stages.clip(0, mdp.num_actions - 1)
        sampler = Simulator.of(mdp, None if stochastic or self.by_stage else stages[0])
        choices = table_sampler(stages, None, None) if stochastic else None
        log_discount = jnp.log1p(-sampler.process.constants.complement)
        start_key, action_key, outcome_key = jax.random.split(as_key(self.seed), 3)

        def uniforms(key: Array, time: Any) -> Array:
            return draw_uniforms(key, time, (self.episodes,), mdp.dtype)

        def advance(now: _Progress) -> _Progress:
            live, states = now.states != NOWHERE, jnp.maximum(now.states, 0)
            rows = states + now.time * mdp.num_states if self.by_stage else states
            if choices is None:
                actions = gather(stages.reshape(-1), rows)
            else:
                actions = choices.draw(rows, uniforms(action_key, now.time))[1]
            step = sampler.step(states, actions, uniforms(outcome_key, now.time))
            rewards = jnp.where(live, mdp.signed(step.rewards), 0)
            latest = {
                "states": (now.time + 1, jnp.where(live, step.next_states, NOWHERE)),
                "actions": (now.time, jnp.where(live, actions, NOWHERE)),
                "rewards": (now.time, rewards),
            }
            weight = jnp.where(now.time == 0, 1, jnp.exp(now.time * log_discount))
            gain = weight * rewards if now.excess is None else weight * rewards - now.excess
            returns = now.returns + gain
            return _Progress(
                now.time + 1,
                jnp.where(live & ~step.ended, step.next_states, NOWHERE),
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
            jnp.where(sampler.is_terminal(first) | ~sound, NOWHERE, first),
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
