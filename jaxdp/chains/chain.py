"""The Markov chain of a policy, in both directions, and its closed classes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array
from jaxdp.bellman.backup import checked_policy
from jaxdp.chains import graph
from jaxdp.transitions.process import Process, is_stochastic
from jaxdp.transitions.reductions import gather


class Classes(NamedTuple):
    """The sets of states that the chain, once inside, keeps visiting for ever."""

    recurrent: Array  # [S]: whether the state is in one
    #: ``[S]``: for a recurrent state, the highest state of its class. None if there is only one.
    names: Array | None

    def total(self, weights: Array) -> Array:
        """``[S] -> [S]``: the sum over each recurrent state's class, and 0 elsewhere."""
        own = jnp.where(self.recurrent, weights, 0)
        sums = own.sum() if self.names is None else self._reduce(jax.ops.segment_sum, own)
        return jnp.where(self.recurrent, sums, 0)

    def largest(self, weights: Array) -> Array:
        """``[S] -> [S]``: the maximum over each recurrent state's class, if none is negative."""
        own = jnp.where(self.recurrent, weights, 0)
        if self.names is None:
            return jnp.full_like(own, own.max())
        return self._reduce(jax.ops.segment_max, own)

    def _reduce(self, segment: Callable, weights: Array) -> Array:
        return gather(segment(weights, self.names, len(weights)), self.names)


class Chain:
    """One member under one policy. A terminal state keeps whatever reaches it."""

    def __init__(self, whole: Process, policy: Array) -> None:
        #: Actions ``[S]``, or a weight for each of ``whole``'s pairs.
        self.policy, valid = checked_policy(whole, policy)
        self.pairs, self.process = whole.pairs, whole.under(self.policy)
        process = self.process
        self.size = process.num_states
        never = jnp.zeros(self.size, bool)
        self.terminal = never if process.terminal is None else process.terminal
        rewards, leaks = process.map_blocks(lambda block: (block.rewards, block.leaks))
        #: False if a traced model or policy, which could not be refused, is invalid.
        self.sound = valid & jnp.isfinite(rewards[:, 0]).all(where=~self.terminal)
        mass = lax.stop_gradient(process.expect(jnp.ones(self.size, process.dtype)))
        self.leaks = never if leaks is None else leaks[:, 0] & ~self.terminal
        #: Negative where a discount that varies has lifted a row's sum above 1.
        self.lost = jnp.where(self.leaks, 1 - mass, 0)
        # Rows within rounding of 1 count as exactly 1.
        self._scale = 1 / jnp.where(self.leaks | self.terminal, 1, mass)

    def pull(self, values: Array) -> Array:
        """P v."""
        return jnp.where(self.terminal, values, self._scale * self.process.expect(values))

    def push(self, weights: Array) -> Array:
        """Pᵀ w: where the weights are one step later."""
        return jax.vjp(self.pull, jnp.zeros_like(weights))[1](weights)[0]

    def matrix(self) -> Array:
        """``[S, S]``."""
        rows = self.process.matrix()
        return self._scale[:, None] * rows + jnp.diag(self.terminal.astype(rows.dtype))

    def per_action(self, weights: Array) -> Array:
        """``[S] -> [S, A]``: each state's weight, shared out as the policy chooses."""
        if is_stochastic(self.policy):
            chances = self.pairs.to_table(self.policy, 0)
        else:
            chances = self.policy[:, None] == np.arange(self.pairs.num_actions, dtype=np.int32)
        unused = self.terminal[:, None] | ((chances == 0) & jnp.isinf(weights)[:, None])
        return chances * jnp.where(unused, 0, weights[:, None])

    def reachable_from(self, marked: Array) -> Array:
        """``[S] -> [S]``: the marked states and all that can follow them."""
        return graph.reachable(self.process, None, marked)

    def classes(self) -> Classes:
        # A state heads a closed class if it is the highest that it can reach, and the highest
        # that anything ahead of it can reach, and no leak lies ahead.
        states = self.process.states()
        names = graph.highest_reachable(self.process, None)
        look_further = functools.partial(graph.highest_next, self.process, None, at_end=1)
        lowest = -graph.fixed_point(look_further, -names.astype(self.process.dtype))
        return Classes(self.reachable_from((names == states) & (lowest == states)), names)
