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

from jaxdp.analysis.arguments import add_seed, add_start, as_key, is_sound
from jaxdp.analysis.members import batch_of, for_each_member
from jaxdp.analysis.sampling import Sampler, draw_starts, draw_uniforms
from jaxdp.api.arguments import Request
from jaxdp.api.sizes import static_count
from jaxdp.models.arrays import Array, namespace, precision_of
from jaxdp.models.base import MDP
from jaxdp.models.lottery import NOWHERE, lottery
from jaxdp.models.reductions import gather
from jaxdp.models.rows import DenseRows
from jaxdp.models.validation import check_fits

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
    steps: int,
    episodes: int = 1,
    seed: Any = 0,
    record: bool | str | Iterable[str] = False,
) -> Episodes:
    """Run independent episodes, each until it ends or has taken ``steps`` actions.

    Args:
        policy: integer actions ``[..., S]`` or probabilities ``[..., S, A]``.
        start: an integer state ``[...]`` or a distribution of floats ``[..., S]``.
        seed: integers or JAX keys ``[...]``. Members with one seed share their random numbers.
        record: True to keep "states", "actions" and "rewards" at each step, or some of these names.
    """
    steps, episodes = static_count("steps", steps, 0), static_count("episodes", episodes, 1)
    names = HISTORIES if record is True else [record] if isinstance(record, str) else record or ()
    recorded = frozenset(names)
    if unknown := recorded.difference(HISTORIES):
        raise ValueError(f"cannot record {min(unknown)!r}; choose from {', '.join(HISTORIES)}")
    request = Request(mdp)
    request.add_policy("policy", policy)
    add_start(request, start)
    add_seed(request, seed)
    width = sum(mdp.dtype.itemsize if name == "rewards" else 4 for name in recorded)
    check_fits("the episodes", batch_of(request).size * episodes * (32 + (steps + 1) * width))
    simulation = _Simulation(steps, episodes, recorded)
    return for_each_member(simulation, request)


class _Progress(NamedTuple):
    time: Array
    states: Array  # -1 once the episode is over
    returns: Array
    excess: Array | None  # what rounding added to float32 returns (Kahan's summation)
    lengths: Array
    histories: dict[str, Array]


@dataclasses.dataclass(frozen=True)
class _Simulation:
    steps: int
    episodes: int
    recorded: frozenset[str]

    def __call__(self, mdp: MDP, arguments: dict[str, Array]) -> Episodes:
        policy, start = arguments["policy"], arguments["start"]
        sound, stochastic = is_sound(mdp, policy, start), policy.ndim == 2
        policy = policy if stochastic else policy.clip(0, mdp.num_actions - 1)
        sampler = Sampler.of(mdp, None if stochastic else policy)
        choices = lottery(DenseRows(policy[:, None]), None) if stochastic else None
        log_discount = jnp.log1p(-sampler.process.constants.complement)
        start_key, action_key, outcome_key = jax.random.split(as_key(arguments["seed"]), 3)

        def uniforms(key: Array, time: Any) -> Array:
            return draw_uniforms(key, time, (self.episodes,), mdp.dtype)

        def advance(now: _Progress) -> _Progress:
            live, states = now.states != NOWHERE, jnp.maximum(now.states, 0)
            if choices is None:
                actions = gather(policy, states)
            else:
                actions = choices.draw(states, uniforms(action_key, now.time))[1]
            step = sampler.step(states, actions, uniforms(outcome_key, now.time))
            rewards = jnp.where(live, step.rewards, 0)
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
