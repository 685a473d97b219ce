"""The transition probabilities of a block of n states, as a linear map in three storages."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import register_dataclass

from jaxdp.models.arrays import Array
from jaxdp.models.reductions import choose, contract, fused_max, fused_sum, gather, sparse_product


class Rows(Protocol):
    """P(t | s, a) for n states, A actions and S successors."""

    def expect(self, values: Array) -> Array:
        """``[S] -> [n, A]``: the expected next value."""

    def highest(self, values: Array) -> Array:
        """``[S] -> [n, A]``: the largest value of a possible successor, -inf if none."""

    def probability_of(self, states: Array) -> Array:
        """``[n] -> [n, A]``: the chance of moving from row ``i`` to ``states[i]``."""

    def matrix(self, num_states: int) -> Array:
        """``[n, A, S]``."""

    def take(self, indices: Array) -> "Rows":
        """Some of the states."""

    def pick(self, actions: Array) -> "Rows":
        """One action in each state."""

    def mix(self, weights: Array) -> "Rows":
        """One action that draws from the others with ``weights[n, A]``."""


@register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseRows:
    probabilities: Array  # [n, A, S]

    def expect(self, values: Array) -> Array:
        return contract("sat,t->sa", self.probabilities, values)

    def highest(self, values: Array) -> Array:
        return fused_max(jnp.where(self.probabilities > 0, values, -jnp.inf))

    def probability_of(self, states: Array) -> Array:
        return jnp.take_along_axis(self.probabilities, states[:, None, None], axis=2)[..., 0]

    def matrix(self, num_states: int) -> Array:
        return self.probabilities

    def take(self, indices: Array) -> Rows:
        return DenseRows(gather(self.probabilities, indices))

    def pick(self, actions: Array) -> Rows:
        return DenseRows(choose(self.probabilities, actions))

    def mix(self, weights: Array) -> Rows:
        mixed = contract("sa,sat->st", weights, self.probabilities)
        return DenseRows(mixed[:, None])


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Overflow:
    """The entries of a few long rows that do not fit the padded table.

    Long rows are numbered from 1; segment 0 is empty and serves all other rows.
    """

    segment_of_row: Array  # [n, A]
    segments: Array  # [E], ascending
    successors: Array  # [E]
    probabilities: Array  # [E]
    num_segments: int = dataclasses.field(metadata={"static": True})
    # Every segment's length is a multiple of this, so that most adding needs no slow scatter.
    group: int = dataclasses.field(default=1, metadata={"static": True})

    def total(self, entries: Array) -> Array:
        return self._add_groups(fused_sum(entries.reshape(-1, self.group)))

    def expect(self, values: Array) -> Array:
        weights, indices = (
            x.reshape(-1, self.group) for x in (self.probabilities, self.successors)
        )
        return self._add_groups(sparse_product(weights, indices, values))

    def _add_groups(self, groups: Array) -> Array:
        segments = self.segments[:: self.group]
        sums = jax.ops.segment_sum(
            groups, segments, self.num_segments, True, mode="promise_in_bounds"
        )
        return gather(sums, self.segment_of_row)

    def largest(self, entries: Array) -> Array:
        maxima = jax.ops.segment_max(entries, self.segments, self.num_segments, True)
        return gather(maxima, self.segment_of_row)

    def for_rows(self, segment_of_row: Array) -> "Overflow":
        return dataclasses.replace(self, segment_of_row=segment_of_row)


@register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseRows:
    successors: Array  # [n, A, K]
    probabilities: Array  # [n, A, K]
    overflow: Overflow | None = None
    # The few values that successor - state takes, if known.
    offsets: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    # For each offset, its probability ``[A, n]`` in float32, if worked out already.
    diagonals: list[Array] | None = None

    def expect(self, values: Array) -> Array:
        expected = sparse_product(self.probabilities, self.successors, values)
        return expected if self.overflow is None else expected + self.overflow.expect(values)

    def highest(self, values: Array) -> Array:
        def possible(rows: "SparseRows | Overflow") -> Array:
            return jnp.where(rows.probabilities > 0, gather(values, rows.successors), -jnp.inf)

        highest = fused_max(possible(self))
        if (extra := self.overflow) is not None:
            highest = jnp.maximum(highest, extra.largest(possible(extra)))
        return highest

    def probability_of(self, states: Array) -> Array:
        hit = self.successors == states[:, None, None]
        chance = fused_sum(jnp.where(hit, self.probabilities, 0))
        if (extra := self.overflow) is not None:
            rows = extra.segment_of_row
            wanted = jnp.zeros(extra.num_segments, states.dtype)
            wanted = wanted.at[rows].set(jnp.broadcast_to(states[:, None], rows.shape))
            hit = extra.successors == wanted[extra.segments]
            chance += extra.total(jnp.where(hit, extra.probabilities, 0))
        return chance

    def matrix(self, num_states: int) -> Array:
        states, actions, _ = self.successors.shape
        dense = jnp.zeros((states, actions, num_states), self.probabilities.dtype)
        s, a = jnp.arange(states)[:, None, None], jnp.arange(actions)[:, None]
        dense = dense.at[s, a, self.successors].add(self.probabilities)
        if (extra := self.overflow) is not None:
            tails = jnp.zeros((extra.num_segments, num_states), dense.dtype)
            tails = tails.at[extra.segments, extra.successors].add(extra.probabilities)
            dense += tails[extra.segment_of_row]
        return dense

    def take(self, indices: Array) -> Rows:
        return self._select(gather, indices)

    def pick(self, actions: Array) -> Rows:
        diagonals = jax.tree.map(lambda each: lax.select_n(actions, *each)[None], self.diagonals)
        picked = self._select(choose, actions)
        return dataclasses.replace(picked, offsets=self.offsets, diagonals=diagonals)

    def mix(self, weights: Array) -> Rows:
        return MixedRows(self, weights)

    def _select(self, select: Callable[[Array, Array], Array], which: Array) -> "SparseRows":
        extra = self.overflow
        return SparseRows(
            select(self.successors, which),
            select(self.probabilities, which),
            None if extra is None else extra.for_rows(select(extra.segment_of_row, which)),
        )


@register_dataclass
@dataclasses.dataclass(frozen=True)
class MixedRows:
    """Rows under a stochastic policy, kept apart because merging them would copy the table."""

    parts: Rows
    weights: Array  # [n, A]

    def _average(self, per_action: Array) -> Array:
        return fused_sum(self.weights * per_action)[:, None]

    def expect(self, values: Array) -> Array:
        return self._average(self.parts.expect(values))

    def highest(self, values: Array) -> Array:
        return fused_max(jnp.where(self.weights > 0, self.parts.highest(values), -jnp.inf))[:, None]

    def probability_of(self, states: Array) -> Array:
        return self._average(self.parts.probability_of(states))

    def matrix(self, num_states: int) -> Array:
        return DenseRows(self.parts.matrix(num_states)).mix(self.weights).matrix(num_states)

    def take(self, indices: Array) -> Rows:
        return MixedRows(self.parts.take(indices), gather(self.weights, indices))

    def pick(self, actions: Array) -> Rows:
        return self

    def mix(self, weights: Array) -> Rows:
        return self
