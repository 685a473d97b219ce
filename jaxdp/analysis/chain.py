"""The Markov chain of a policy, in both directions, and its closed classes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.models.arrays import Array
from jaxdp.models.base import MDP


class Classes(NamedTuple):
    """The sets of states that the chain, once inside, keeps visiting for ever."""

    recurrent: Array  # [S]: whether the state is in one
    names: Array  # [S]: for a recurrent state, the highest state of its class


class Chain:
    """One member under one policy, in float64. A terminal state keeps whatever reaches it.

    Make and use it with x64 enabled.
    """

    def __init__(self, mdp: MDP, policy: Array) -> None:
        if policy.ndim == 2:
            policy = policy.astype(np.float64)
            policy /= policy.sum(-1, keepdims=True)
        self.policy = policy
        self.process = process = mdp.widened().process().under(policy)
        self.size = process.num_states
        never = jnp.zeros(self.size, bool)
        self.terminal = never if process.terminal is None else process.terminal
        rewards, leaks = process.map_blocks(lambda block: (block.rewards, block.leaks))
        #: False if a traced model or policy, which could not be refused, is invalid.
        self.sound = jnp.isfinite(rewards[:, 0]).all(where=~self.terminal)
        mass = self._expect(jnp.ones(self.size))
        self.leaks = never if leaks is None else leaks[:, 0] & ~self.terminal
        self.lost = jnp.where(self.leaks, jnp.maximum(1 - mass, 0), 0)
        # Rows within rounding of 1 count as exactly 1.
        self._scale = 1 / jnp.where(self.leaks | self.terminal, 1, mass)

    def _expect(self, values: Array) -> Array:
        return self.process.map_blocks(lambda block: block.expect(values)[:, 0])

    def pull(self, values: Array) -> Array:
        """P v."""
        return jnp.where(self.terminal, values, self._scale * self._expect(values))

    def push(self, weights: Array) -> Array:
        """Pᵀ w: where the weights are one step later."""
        return jax.vjp(self.pull, jnp.zeros_like(weights))[1](weights)[0]

    def matrix(self) -> Array:
        """``[S, S]``."""
        rows = self.process.matrix()
        return self._scale[:, None] * rows + jnp.diag(self.terminal.astype(rows.dtype))

    def reachable_from(self, marked: Array) -> Array:
        """``[S] -> [S]``: the marked states and all that can follow them."""
        return _until_unchanged(lambda now: now | (self.push(now.astype(np.float64)) > 0), marked)

    def _highest_ahead(self, numbers: Array) -> Array:
        def look_further(now: Array) -> Array:
            values = now.astype(np.float64)
            ahead = self.process.map_blocks(lambda block: block.highest(values)[:, 0])
            return jnp.maximum(values, ahead).astype(np.int32)

        return _until_unchanged(look_further, numbers)

    def classes(self) -> Classes:
        # A state heads a closed class if it is the highest that it can reach, and the highest
        # that anything ahead of it can reach, and no leak lies ahead.
        states = self.process.states()
        names = self._highest_ahead(states)
        lowest = -self._highest_ahead(jnp.where(self.leaks, 1, -names))
        return Classes(self.reachable_from((names == states) & (lowest == states)), names)


def _until_unchanged(function: Callable[[Array], Array], start: Array) -> Array:
    """The fixed point of a function that spreads along paths, which takes at most S rounds."""

    def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        after = function(carry[0])
        return after, (after != carry[0]).any()

    return lax.while_loop(lambda carry: carry[1], advance, (start, np.True_))[0]
