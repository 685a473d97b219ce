"""Where the pairs of a state and an action lie in an array, and reductions over each state's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, namespace, on_host
from jaxdp.axes import axes, pytree, static
from jaxdp.transitions.reductions import (
    SHORT_AXIS,
    choose,
    fused_argmax,
    fused_max,
    fused_sum,
    gather,
)


@pytree
class Pairs:
    """Every state has every action, so a number for each pair is an array ``[n, A]``."""

    num_states: int = static()
    num_actions: int = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.num_states, self.num_actions

    @property
    def names(self) -> str:
        return "SA"

    @property
    def actions(self) -> Array:
        """The action of each pair; it broadcasts."""
        return jnp.arange(self.num_actions, dtype=np.int32)

    def spread(self, per_state: Array) -> Array:
        """``[..., n]``, to broadcast against the pairs."""
        return per_state[..., None]

    def max(self, per_pair: Array) -> Array:
        return fused_max(per_pair)

    def sum(self, per_pair: Array) -> Array:
        return fused_sum(per_pair)

    def any(self, flags: Array) -> Array:
        if isinstance(flags, np.ndarray):
            if flags.shape[-1] > SHORT_AXIS:
                return flags.any(-1)
            return functools.reduce(np.logical_or, np.moveaxis(flags, -1, 0))  # many times quicker
        return self.max(flags.astype(np.float32)) > 0

    def argmax(self, per_pair: Array, preferred: Array | None = None) -> tuple[Array, Array]:
        """Each state's maximum and the action that attains it: ``preferred``, or else the first."""
        # A choice among few actions is often mispredicted, which would stall the gathers around it.
        few = per_pair.shape[-1] <= SHORT_AXIS
        return fused_argmax(lax.optimization_barrier(per_pair) if few else per_pair, preferred)

    def choose(self, per_pair: Array, actions: Array, absent: Any = 0) -> Array:
        """``[n]``: the entry of each state's action, or ``absent`` if there is no such pair."""
        return choose(per_pair, actions)[:, 0]

    def take(self, per_pair: Array, states: Array, absent: Any) -> Array:
        """``[m, A]``: the entries of some of the states."""
        return gather(per_pair, states)

    def number(self, states: Array, actions: Array) -> Array:
        """The places of these pairs in a flattened array."""
        return states * self.num_actions + actions

    def flat_places(self) -> np.ndarray:
        """``s·A + a`` of every pair, on the host."""
        return np.arange(self.num_states * self.num_actions)

    def place(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """``(*member, state, action)`` for an index into an array of pairs."""
        return index

    def to_table(self, per_pair: Array, absent: Any) -> Array:
        """``[..., n, A]``."""
        return per_pair

    def from_table(self, table: Array) -> Array:
        return table


@pytree
class ListedPairs(Pairs):
    """States have different actions, so a number for each pair is a vector ``[L]``.

    Pairs are in order of state and action, and each state has at least one. A batch shares them.
    """

    starts: Array = axes("?")  # [S + 1]: each state's first pair
    states: Array = axes("L")
    listed_actions: Array = axes("L")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.states.shape

    @property
    def names(self) -> str:
        return "L"

    @property
    def actions(self) -> Array:
        return self.listed_actions

    def spread(self, per_state: Array) -> Array:
        if isinstance(per_state, np.ndarray) or per_state.ndim > 1:
            return per_state[..., on_host(self.states)]
        return gather(per_state, self.states)

    def _reduce(self, segment: Any, per_pair: Array) -> Array:
        return segment(per_pair, self.states, self.num_states, True, mode="promise_in_bounds")

    def max(self, per_pair: Array) -> Array:
        return self._reduce(jax.ops.segment_max, per_pair)

    def sum(self, per_pair: Array) -> Array:
        return self._reduce(jax.ops.segment_sum, per_pair)

    def any(self, flags: Array) -> Array:
        if isinstance(flags, np.ndarray):
            return np.logical_or.reduceat(flags, np.asarray(self.starts)[:-1], -1)
        return super().any(flags) if flags.ndim == 1 else jax.vmap(self.any)(flags)

    def argmax(self, per_pair: Array, preferred: Array | None = None) -> tuple[Array, Array]:
        fixed = lax.optimization_barrier(lax.stop_gradient(per_pair))
        top, ranks = self.max(fixed), self.actions
        if preferred is not None:
            ranks = jnp.where(ranks == self.spread(preferred), ~ranks, ranks)
        # Negated, so that a state whose maximum is NaN still gets one of its own actions.
        ranks = jnp.where(~(fixed < self.spread(top)), ranks, self.num_actions)
        actions = self._reduce(jax.ops.segment_min, ranks)
        actions = lax.max(actions, ~actions)
        return _moving_as_chosen(self, top, per_pair, actions), actions

    def positions(self, actions: Array) -> Array:
        """``[n]``: the pair of each state's action, or -1."""
        numbers = jnp.arange(len(self.states), dtype=np.int32)
        return self.max(jnp.where(self.actions == self.spread(actions), numbers, -1))

    def choose(self, per_pair: Array, actions: Array, absent: Any = 0) -> Array:
        positions = self.positions(actions)
        return jnp.where(positions < 0, absent, gather(per_pair, positions))

    def take(self, per_pair: Array, states: Array, absent: Any) -> Array:
        states, actions = jnp.broadcast_arrays(states[:, None], super().actions)
        rows = self.number(states, actions)
        return jnp.where(gather(self.actions, rows) == actions, gather(per_pair, rows), absent)

    def number(self, states: Array, actions: Array) -> Array:
        low, high = gather(self.starts, states), gather(self.starts, states + 1) - 1

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bounds[0] + bounds[1] + 1) // 2
            beyond = gather(self.actions, middle) > actions
            high = jnp.where(beyond, jnp.maximum(middle - 1, bounds[0]), bounds[1])
            return jnp.where(beyond, bounds[0], middle), high

        return lax.fori_loop(0, self.num_actions.bit_length(), halve, (low, high))[0]

    def flat_places(self) -> np.ndarray:
        return np.asarray(self.states, np.int64) * self.num_actions + np.asarray(self.actions)

    def place(self, index: tuple[int, ...]) -> tuple[int, ...]:
        states, actions = np.asarray(self.states), np.asarray(self.actions)
        return *index[:-1], int(states[index[-1]]), int(actions[index[-1]])

    def to_table(self, per_pair: Array, absent: Any) -> Array:
        at = ..., on_host(self.states), on_host(self.actions)
        xp, shape = namespace(per_pair, *at), (*per_pair.shape[:-1], *super().shape)
        table = xp.full(shape, absent, per_pair.dtype)
        if xp is jnp:
            return table.at[at].set(per_pair)
        table[at] = per_pair
        return table

    def from_table(self, table: Array) -> Array:
        at = on_host(self.states), on_host(self.actions)
        return namespace(table, *at).asarray(table)[..., *at]


@jax.custom_jvp
def _moving_as_chosen(pairs: Pairs, top: Array, per_pair: Array, actions: Array) -> Array:
    """``top``, with the derivative of the chosen pairs and not an average over ties."""
    return top


@_moving_as_chosen.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    pairs, top, _, actions = primals
    return top, pairs.choose(tangents[2], actions)
