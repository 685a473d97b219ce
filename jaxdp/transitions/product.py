"""Rows that lead to post-decision states, followed by shocks that many rows share.

P is the product of the rows and some factors, each of the form I ⊗ M ⊗ I. An expectation applies
them from right to left, so it costs their sum.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, DType
from jaxdp.axes import member_axes, pytree, static
from jaxdp.transitions.dense import GATHER_COST, Dense
from jaxdp.transitions.interface import Costs, Operator, Scaled, Transitions, cast
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.reductions import (
    SHORT_AXIS,
    contract,
    fused_max,
    fused_sum,
    gather,
    is_positive,
    sparse_product,
    sum_in_parts,
)
from jaxdp.transitions.sampling import NOWHERE, Sampler

# A gathered entry costs about as much as this many terms of a product of two matrices.
_MATRIX_COST = 32
# Entries that may be listed when there is no other way, and when that only saves time.
_MOST_OUTCOMES, _MOST_MULTIPLIED = 1 << 28, 1 << 24


@pytree
class Factor:
    """I ⊗ M ⊗ I, where the identities have sizes ``before`` and ``after``."""

    matrix: Transitions  # M, as states with one action each; all NaN if it is invalid
    columns: int = static()
    before: int = static()
    after: int = static()

    def member_axes(self) -> list[str]:
        """None of them runs over the model's states."""
        return ["?" * len(names) for names in member_axes(self.matrix)]

    @property
    def rows(self) -> int:
        return self.matrix.table_shape[0]

    @property
    def width(self) -> int:
        return self.matrix.table_shape[2]

    @property
    def cost(self) -> float:
        copies = self.before * self.after
        is_product = isinstance(self.matrix, Dense) and min(copies, self.columns) > SHORT_AXIS
        return copies * self.matrix.costs.backup * (GATHER_COST / _MATRIX_COST if is_product else 1)

    def expect(self, values: Array) -> Array:
        if not isinstance(self.matrix, Dense):
            return self._along_axis(self.matrix.expect, values)
        table, cube = self.matrix.probabilities[:, 0], self._cube(values)
        if self.before == 1:  # the general form would transpose the result
            return contract("ij,ja->ia", table, cube[0]).reshape(-1)
        return contract("ij,bja->bia", table, cube).reshape(-1)

    def highest(self, values: Array) -> Array:
        if not isinstance(self.matrix, Dense):
            return self._along_axis(self.matrix.highest, values)
        reached = self._cube(values).swapaxes(1, 2)[:, None]
        return fused_max(
            jnp.where(is_positive(self.matrix.probabilities), reached, -np.inf)
        ).ravel()

    def outcomes(self, sources: Array) -> tuple[Array, Array]:
        """``[...]`` to successors and probabilities ``[..., width]``."""
        outer, row, inner = self.split(sources[..., None])
        tables = self.matrix.take(row.reshape(-1)).outcomes()
        columns, chances = (table.reshape(*sources.shape, -1) for table in tables)
        return self.join(outer, columns, inner), chances

    def from_sources(self, sources: Array, weights: Array) -> Operator:
        """x ↦ the weighted sum of `expect` at each row of ``sources[n, K]``, and nowhere else."""
        successors, chances = self.outcomes(sources)
        weights = weights[..., None] * chances
        if not isinstance(self.matrix, Dense):
            tables = (table.reshape(len(sources), -1) for table in (weights, successors))
            return functools.partial(sparse_product, *tables)
        outer, _, inner = self.split(sources)

        def apply(values: Array) -> Array:
            # Whole lines are read faster than scattered entries.
            lines = lax.optimization_barrier(self._cube(values).swapaxes(1, 2))
            lines, places = lines.reshape(-1, self.columns), outer * self.after + inner

            def terms(part: slice) -> Array:
                return weights[..., part] * gather(lines[:, part], places)

            return fused_sum(sum_in_parts(terms, self.columns))

        return apply

    def split(self, sources: Array) -> tuple[Array, Array, Array]:
        rest, inner = jnp.divmod(jnp.maximum(sources, 0), self.after)
        return *jnp.divmod(rest, self.rows), inner

    def join(self, outer: Array, column: Array, inner: Array) -> Array:
        return (outer * self.columns + jnp.maximum(column, 0)) * self.after + inner

    def widened(self) -> "Factor":
        """With rows that sum to 1 in float64."""
        mass = lax.stop_gradient(self.matrix.mass(np.float64))
        if isinstance(self.matrix, Dense):
            return dataclasses.replace(
                self, matrix=Dense(self.matrix.probabilities / mass[..., None])
            )
        return dataclasses.replace(self, matrix=Scaled(self.matrix, 1 / mass))

    def _cube(self, values: Array) -> Array:
        return values.reshape(self.before, self.columns, self.after)

    def _along_axis(self, apply: Operator, values: Array) -> Array:
        if self.before * self.after == 1:
            return apply(values).reshape(-1)
        return jax.vmap(jax.vmap(apply, -1, -1))(self._cube(values)).reshape(-1)


@pytree
class Shocks:
    """From post-decision states to states, through each factor in turn."""

    factors: tuple[Factor, ...]

    @property
    def shape(self) -> tuple[int, int]:
        first, last = self.factors[0], self.factors[-1]
        return first.before * first.rows * first.after, last.before * last.columns * last.after

    @property
    def width(self) -> int:
        """The most outcomes of one post-decision state."""
        return math.prod(factor.width for factor in self.factors)

    @property
    def terms(self) -> int:
        """What the factors add to `Constants.terms`: each one's sum rounds apart."""
        return sum(factor.width + 2 for factor in self.factors)

    @property
    def cost(self) -> float:
        return sum(factor.cost for factor in self.factors)

    def worth_multiplying(self, entries: float) -> int:
        """How many of the first factors to multiply into a chain of so many entries."""
        widths = np.cumprod([1, *(factor.width for factor in self.factors)], dtype=float)
        costs = [entries * n + Shocks(self.factors[i:]).cost for i, n in enumerate(widths)]
        return int(np.argmin(np.where(entries * widths <= _MOST_MULTIPLIED, costs, np.inf)))

    def added_to(self, choices: Costs) -> Costs:
        count = self.worth_multiplying(choices.propagation)
        first, rest = Shocks(self.factors[:count]), Shocks(self.factors[count:])
        return Costs(choices.backup + self.cost, choices.propagation * first.width + rest.cost)

    def is_valid(self) -> Array:
        """False if a traced factor, which could not be refused, is not stochastic."""
        dense = [x.matrix.probabilities for x in self.factors if isinstance(x.matrix, Dense)]
        return ~jnp.isnan(sum(table[0, 0, 0] for table in dense))

    def expect(self, values: Array) -> Array:
        """``[S]`` to the expected value of each post-decision state."""
        return self._backwards(Factor.expect, values)

    def highest(self, values: Array) -> Array:
        return self._backwards(Factor.highest, values)

    def widened(self) -> "Shocks":
        return Shocks(tuple(factor.widened() for factor in self.factors))

    def _backwards(self, apply: Callable[[Factor, Array], Array], values: Array) -> Array:
        for factor in reversed(self.factors):
            # The barrier stops XLA from repeating this for each reader, and marks it for `hoisted`.
            values = lax.optimization_barrier(apply(factor, values))
        return values


@pytree
class Product(Transitions):
    """Entries, such as rewards by outcome, are those of the ``choices``."""

    choices: Transitions  # whose successors are post-decision states
    shocks: Shocks
    #: These are so few rows that following each outcome costs less than applying all the shocks.
    few: bool = static(default=False)

    @property
    def table_shape(self) -> tuple[int, ...]:
        states, actions, width = self.choices.table_shape
        return states, actions, width * self.shocks.width

    @property
    def pairs(self) -> Pairs:
        return self.choices.pairs

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return self.choices.entry_shape

    @property
    def entry_axes(self) -> str:
        return self.choices.entry_axes

    @property
    def costs(self) -> Costs:
        return self.shocks.added_to(self.choices.costs)

    def outcomes(self) -> tuple[Array, Array]:
        if (count := math.prod(self.table_shape)) > _MOST_OUTCOMES:
            raise ValueError(
                f"this needs every transition listed, and with `then` multiplied out the model has "
                f"{count:,}; the limit is {_MOST_OUTCOMES:,}"
            )
        successors, probabilities = self.choices.outcomes()
        shape = *successors.shape[:2], -1
        for factor in self.shocks.factors:
            successors, chances = factor.outcomes(successors)
            successors = successors.reshape(shape)
            probabilities = (probabilities[..., None] * chances).reshape(shape)
        return successors, probabilities

    def expect(self, values: Array) -> Array:
        if not self.few:
            return self.choices.expect(self.shocks.expect(values))
        successors, *chances = self.choices.outcomes()
        for factor in self.shocks.factors:
            successors, own = factor.outcomes(successors)
            chances.append(own)
        # One factor at a time, so that it rounds no more than a sweep does.
        reached = gather(values, successors)
        return functools.reduce(lambda x, own: fused_sum(own * x), reversed(chances), reached)

    def highest(self, values: Array) -> Array:
        return self.choices.highest(self.shocks.highest(values))

    def mass(self, dtype: DType) -> Array:
        return self.choices.mass(dtype)

    def average(self, per_outcome: Array) -> tuple[Array, Array]:
        return self.choices.average(per_outcome)

    def matrix(self, num_states: int) -> Array:
        dtype = jnp.result_type(*jax.tree.leaves(self.shocks), 0.0)
        return jax.vmap(self.expect, 0, -1)(jnp.eye(num_states, dtype=dtype))

    def take(self, states: Array) -> Transitions:
        return picked(self.choices.take(states), self.shocks)

    def restrict(self, actions: Array) -> Transitions:
        return dataclasses.replace(self, choices=self.choices.restrict(actions))

    def mix(self, weights: Array) -> Transitions:
        return dataclasses.replace(self, choices=self.choices.mix(weights))

    def propagator(self, weights: Array, dtype: DType) -> Operator:
        choices, factors = self.choices, cast(self.shocks, dtype).factors
        while isinstance(choices, Scaled):
            weights = weights * choices.factors[:, 0]
            choices = choices.parts
        # One policy may reach only a few of the post-decision states.
        count = (
            self.shocks.worth_multiplying(choices.costs.backup)
            if isinstance(choices, Padded)
            else 0
        )
        if count:
            sources, chances = Product(choices, Shocks(factors[: count - 1])).outcomes()
            chances = (weights[:, None] * chances[:, 0]).astype(dtype)
            choose = factors[count - 1].from_sources(sources[:, 0], chances)
        else:
            choose = choices.propagator(weights, dtype)
        return lambda x: choose(Shocks(factors[count:]).expect(x))

    def sampler(self, leaks: Array | None) -> Sampler:
        factors = self.shocks.factors
        return _Sampler(
            self.choices.sampler(leaks), factors, [x.matrix.sampler(None) for x in factors]
        )

    def entry(self, rows: Array, outcomes: Array) -> Array:
        return self.choices.entry(rows, outcomes)

    def reweighted(self, weights: Array) -> Transitions:
        return dataclasses.replace(self, choices=self.choices.reweighted(weights))


def followed_by(choices: Transitions, shocks: Shocks | None) -> Transitions:
    return choices if shocks is None else Product(choices, shocks)


def picked(choices: Transitions, shocks: Shocks | None) -> Transitions:
    """`followed_by` for rows that are read by themselves, and not as part of a sweep."""
    if shocks is None:
        return choices
    return Product(choices, shocks, math.prod(choices.table_shape) * shocks.width < shocks.cost)


@pytree
class _Sampler:
    choices: Sampler
    factors: tuple[Factor, ...]
    shocks: list[Sampler]

    def draw(self, rows: Array, uniforms: Array) -> tuple[Array, Array]:
        outcomes, first = self.choices.draw(rows, uniforms)
        reached, further = first, _derived_uniforms(uniforms, len(self.factors))
        for factor, sampler, draws in zip(self.factors, self.shocks, further, strict=True):
            outer, row, inner = factor.split(reached)
            reached = factor.join(outer, sampler.draw(row, draws)[1], inner)
        return outcomes, jnp.where(first == NOWHERE, NOWHERE, reached)


def _derived_uniforms(uniforms: Array, count: int) -> Array:
    """``[m] -> [count, m]``: each number seeds one more for each factor."""
    seeds = (uniforms * 2.0**32).astype(np.uint32)
    key = jax.random.wrap_key_data(np.zeros(2, np.uint32), impl="threefry2x32")
    draw = lambda seed: jax.random.bits(jax.random.fold_in(key, seed), (count,), np.uint32)  # noqa: E731
    kept = min(32, np.finfo(uniforms.dtype).nmant + 1)
    return (jax.vmap(draw, 0, 1)(seeds) >> np.uint32(32 - kept)).astype(uniforms.dtype) * 2.0**-kept
