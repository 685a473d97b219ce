"""Compressed rows: any number of actions for a state, and of outcomes for an action.

The entries lie in groups of equal width, so that most adding is vectorised and only the groups'
sums are scattered. A row is a run of groups, and zeros fill its last one.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, DType, on_cpu
from jaxdp.axes import axes, pytree, static
from jaxdp.transitions.interface import Costs, Operator, Transitions, average, cast
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.pairs import ListedPairs, Pairs
from jaxdp.transitions.reductions import fused_max, fused_sum, gather, is_positive, sparse_product
from jaxdp.transitions.sampling import NOWHERE, Sampler, close, count_up_to

# Scattering a group's sum costs about as much as gathering this many entries.
GROUP_COST = 3


@pytree
class Compressed(Transitions):
    successors: Array = axes("EK")
    probabilities: Array = axes("EK")
    #: The row of each group, and each row's first group ``[L + 1]``. None if row i is group i.
    owners: Array | None = axes("E")
    starts: Array | None = axes("?")
    layout: Pairs
    #: The most groups in one row, and in all the rows of one policy.
    longest: int = static()
    chain_groups: int = static()

    @property
    def pairs(self) -> Pairs:
        return self.layout

    @property
    def table_shape(self) -> tuple[int, ...]:
        return self.layout.num_states, self.layout.num_actions, self.longest * self.entry_shape[1]

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return self.probabilities.shape[-2:]

    @property
    def entry_axes(self) -> str:
        return "EK"

    @property
    def costs(self) -> Costs:
        groups, width = self.entry_shape
        each = width + GROUP_COST * (self.owners is not None)
        return Costs(groups * each, self.chain_groups * each)

    def _by_row(self, per_group: Array, segment: Callable = jax.ops.segment_sum) -> Array:
        if self.starts is not None:
            rows = len(self.starts) - 1
            per_group = segment(per_group, self.owners, rows, mode="promise_in_bounds")
        # Sharding may have added empty groups.
        return per_group[: math.prod(self.layout.shape)].reshape(self.layout.shape)

    def expect(self, values: Array) -> Array:
        return self._by_row(sparse_product(self.probabilities, self.successors, values))

    def highest(self, values: Array) -> Array:
        reached = gather(values, self.successors)
        highest = fused_max(jnp.where(is_positive(self.probabilities), reached, -jnp.inf))
        return self._by_row(highest, jax.ops.segment_max)

    def average(self, per_outcome: Array) -> tuple[Array, Array]:
        return average(self.probabilities, per_outcome, lambda x: self._by_row(fused_sum(x)))

    def matrix(self, num_states: int) -> Array:
        rows = jnp.arange(len(self.successors)) if self.owners is None else self.owners
        dense = jnp.zeros((math.prod(self.layout.shape), num_states), self.probabilities.dtype)
        dense = dense.at[rows[:, None], self.successors].add(self.probabilities)
        return dense.reshape(*self.layout.shape, num_states)

    def span(self, rows: Array) -> tuple[Array, Array]:
        """The first group of each of these rows, and the one after its last."""
        if self.starts is None:
            return rows, rows + 1
        return gather(self.starts, rows), gather(self.starts, rows + 1)

    def outcomes(self) -> tuple[Array, Array]:
        return self.take(jnp.arange(self.layout.num_states, dtype=np.int32)).outcomes()

    def take(self, states: Array) -> Transitions:
        rows = jnp.arange(math.prod(self.layout.shape), dtype=np.int32).reshape(self.layout.shape)
        rows = self.layout.take(rows, states, -1)
        first, last = self.span(jnp.maximum(rows, 0))
        last = jnp.where(rows < 0, first, last)
        return _Spans(self, first, last)

    def restrict(self, actions: Array) -> Transitions:
        pairs, states = self.layout, jnp.arange(len(actions), dtype=np.int32)
        rows = (
            pairs.positions(actions)
            if isinstance(pairs, ListedPairs)
            else pairs.number(states, actions)
        )
        tables = self.successors, self.probabilities
        if self.starts is None:
            return Padded(*(gather(table, rows)[:, None] for table in tables))
        first, last = self.span(jnp.maximum(rows, 0))
        starts = jnp.pad(jnp.cumsum(jnp.where(rows < 0, 0, last - first), dtype=np.int32), (1, 0))
        begun = jnp.zeros(self.chain_groups, np.int32).at[starts[1:-1]].add(1, mode="drop")
        owners = jnp.cumsum(begun, dtype=np.int32)
        groups = jnp.arange(self.chain_groups, dtype=np.int32)
        sources = groups + gather(first - starts[:-1], owners)
        successors, probabilities = (gather(table, sources) for table in tables)
        probabilities = jnp.where((groups < starts[-1])[:, None], probabilities, 0)
        chain = Pairs(len(actions), 1), self.longest, self.chain_groups
        return Compressed(successors, probabilities, owners, starts, *chain)

    def propagator(self, weights: Array, dtype: DType) -> Operator:
        narrow = cast(self, dtype)
        return lambda x: weights.astype(dtype) * narrow.expect(x)[:, 0]

    def sampler(self, leaks: Array | None) -> Sampler:
        groups, width = self.entry_shape
        owners = jnp.arange(groups, dtype=np.int32) if self.owners is None else self.owners
        rows, chances = jnp.repeat(owners, width), self.probabilities.reshape(-1)
        sums = _scan_rows(jnp.add, chances, rows, self.table_shape[2])
        # Rounding must not give an impossible outcome a chance.
        sums = _scan_rows(jnp.maximum, jnp.where(chances > 0, sums, 0), rows, self.table_shape[2])
        totals = self._by_row(fused_max(sums.reshape(groups, width)), jax.ops.segment_max)
        totals = totals if leaks is None else jnp.where(leaks, jnp.inf, totals)
        return _Sampler(self, close(sums, gather(totals.reshape(-1), rows)))

    def entry(self, rows: Array, outcomes: Array) -> Array:
        return self.span(rows)[0] * self.entry_shape[1] + outcomes

    def reweighted(self, weights: Array) -> Transitions:
        return dataclasses.replace(self, probabilities=weights)


@pytree
class _Spans(Transitions):
    """Some rows, left where they lie. On a CPU, reading one costs its own length."""

    source: Compressed
    first: Array = axes("SA")
    last: Array = axes("SA")

    @property
    def table_shape(self) -> tuple[int, ...]:
        return *self.first.shape, self.source.table_shape[2]

    def outcomes(self) -> tuple[Array, Array]:
        groups = self.first[..., None] + jnp.arange(self.source.longest, dtype=np.int32)
        inside = (groups < self.last[..., None])[..., None]
        tables = self.source.successors, self.source.probabilities
        successors, probabilities = (
            jnp.where(inside, gather(table, groups), 0).reshape(self.table_shape)
            for table in tables
        )
        return successors, probabilities

    def expect(self, values: Array) -> Array:
        if not on_cpu():  # where each trip of these loops would wait for the host
            return super().expect(values)
        source = self.source

        def add(group: Array, total: Array) -> Array:
            row = gather(source.probabilities, group), gather(source.successors, group)
            return total + sparse_product(*row, values)

        zero, spans = jnp.zeros((), values.dtype), (self.first.ravel(), self.last.ravel())
        return lax.map(lambda span: lax.fori_loop(span[0], span[1], add, zero), spans).reshape(
            self.first.shape
        )


@pytree
class _Sampler:
    source: Compressed
    thresholds: Array

    def draw(self, rows: Array, uniforms: Array) -> tuple[Array, Array]:
        first, last = (group * self.source.entry_shape[1] for group in self.source.span(rows))

        def threshold(k: Array) -> Array:
            return jnp.where(first + k < last, gather(self.thresholds, first + k), jnp.inf)

        count = count_up_to(threshold, self.source.table_shape[2], uniforms)
        inside = first + count < last
        reached = gather(self.source.successors.reshape(-1), first + count)
        return jnp.where(inside, count, 0), jnp.where(inside, reached, NOWHERE)


def _scan_rows(combine: Callable[..., Array], entries: Array, rows: Array, longest: int) -> Array:
    """A running ``combine`` that starts afresh in each row, and so keeps its precision."""
    places = jnp.arange(entries.size, dtype=np.int32)

    def double(level: Array, entries: Array) -> Array:
        earlier = places - (np.int32(1) << level)
        joined = (earlier >= 0) & (gather(rows, earlier) == rows)
        return jnp.where(joined, combine(entries, gather(entries, earlier)), entries)

    return lax.fori_loop(np.int32(0), np.int32(longest.bit_length()), double, entries)
