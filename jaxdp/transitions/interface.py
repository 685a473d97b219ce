"""The one interface through which solvers, simulation, sharding and files see transitions."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, DType, PyTree, float_dtype, precision_of
from jaxdp.axes import axes, axis_sizes, batch_part, member_axes, pytree
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.reductions import (
    choose,
    contract,
    fused_max,
    fused_sum,
    gather,
    is_positive,
    sparse_product,
)
from jaxdp.transitions.sampling import Sampler, table_sampler

Operator = Callable[[Array], Array]


class Costs(NamedTuple):
    """Roughly, in gathered entries."""

    backup: Any  # a number, which a process may know only when it runs
    propagation: Any  # applying one policy's `Transitions.propagator`


class Transitions(abc.ABC):
    """P(t | s, a) for n states and their actions, as a `pytree` whose fields name their `axes`.

    A new storage defines `outcomes`. Everything else follows from that, and is overridden only
    for speed. The sizes allow batch axes; the other methods are called on one member. Results
    "for each pair" are laid out as `pairs` says, which is ``[n, A]`` unless it is overridden.
    The transpose of `expect` comes from ``jax.vjp``.
    """

    @abc.abstractmethod
    def outcomes(self) -> tuple[Array, Array]:
        """Successors and probabilities, both ``[n, A, K]``."""

    @property
    def table_shape(self) -> tuple[int, ...]:
        """(n, A, K), where K is the most outcomes that a row can have."""
        sizes = axis_sizes(self)
        if sizes.keys() >= set("SAK"):
            return sizes["S"], sizes["A"], sizes["K"]
        leaves, structure = jax.tree.flatten(self)
        member = jax.tree.unflatten(
            structure,
            [
                jax.ShapeDtypeStruct(leaf.shape[leaf.ndim - len(names) :], leaf.dtype)
                for leaf, names in zip(leaves, member_axes(self), strict=True)
            ],
        )
        with precision_of(float_dtype(*leaves)):
            return jax.eval_shape(type(self).outcomes, member)[1].shape

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*map(batch_part, jax.tree.leaves(self), member_axes(self)))

    @property
    def pairs(self) -> Pairs:
        return Pairs(*self.table_shape[:2])

    @property
    def entry_shape(self) -> tuple[int, ...]:
        """Of an array with a number for each stored outcome, such as its reward."""
        return self.table_shape

    @property
    def entry_axes(self) -> str:
        return "SAK"

    @property
    def costs(self) -> Costs:
        states, _, width = self.table_shape
        return Costs(math.prod(self.table_shape), states * width)

    @property
    def fits_kernel(self) -> bool:
        """Whether a sweep is short, and free of scatters, sorts and library calls."""
        return False

    @property
    def picks_rows(self) -> bool:
        """Whether `rows` costs only as much as the rows that it is asked for."""
        return False

    @property
    def may_copy(self) -> bool:
        """False if a member must not make a matrix of its own from these rows."""
        return True

    def expect(self, values: Array) -> Array:
        """``[S]`` to the expected next value of each pair."""
        successors, probabilities = self.outcomes()
        return sparse_product(probabilities, successors, values)

    def mass(self, dtype: DType) -> Array:
        """Each pair's total probability, added up in ``dtype``."""
        # XLA would spend seconds adding up a constant table while it compiles.
        one = lax.optimization_barrier(jnp.ones((), dtype))
        return self.average(jnp.broadcast_to(one, self.entry_shape))[0]

    def highest(self, values: Array) -> Array:
        """``[S]`` to the largest value of a possible successor of each pair; -inf if none."""
        successors, probabilities = self.outcomes()
        possible = is_positive(probabilities)
        return fused_max(jnp.where(possible, gather(values, successors), -jnp.inf))

    def average(self, per_outcome: Array) -> tuple[Array, Array]:
        """Each pair's mean of a number for each outcome, and how much cancelled between signs."""
        return average(self.outcomes()[1], per_outcome, fused_sum)

    def matrix(self, num_states: int) -> Array:
        """Each pair's full row of S probabilities."""
        successors, probabilities = self.outcomes()
        rows = (index[..., None] for index in np.indices(successors.shape[:2], np.int32, True))
        dense = jnp.zeros((*successors.shape[:2], num_states), probabilities.dtype)
        return dense.at[*rows, successors].add(probabilities)

    def take(self, states: Array) -> "Transitions":
        """The rows of some of the states."""
        from jaxdp.transitions.padded import Padded  # which builds on this class

        return Padded(*(gather(table, states) for table in self.outcomes()))

    def rows(self, numbers: Array) -> "Transitions":
        """The rows of the pairs ``s·A + a``, as states with one action each."""
        return self.take(numbers // self.table_shape[1]).restrict(numbers % self.table_shape[1])

    def restrict(self, actions: Array) -> "Transitions":
        """The Markov chain that takes ``actions[n]``, as states with one action each."""
        from jaxdp.transitions.padded import Padded

        return Padded(*(choose(table, actions) for table in self.outcomes()))

    def mix(self, weights: Array) -> "Transitions":
        """The Markov chain that takes each pair with its weight."""
        return Mixed(self, weights)

    def for_many_policies(self) -> "Transitions":
        """The same rows, having done once what each policy's `propagator` would repeat."""
        return self

    def propagator(self, weights: Array, dtype: DType) -> Operator:
        """For a chain, x ↦ weights · P x in ``dtype``, set up to be applied many times.

        It only steers a solver and never enters a proof, so it may be narrower than the model.
        """
        return lambda x: (weights * self.expect(x.astype(weights.dtype))[:, 0]).astype(dtype)

    def sampler(self, leaks: Array | None) -> Sampler:
        """Ready for drawing. The pairs marked in ``leaks`` may end the episode."""
        successors, probabilities = self.outcomes()
        return table_sampler(probabilities, successors, leaks)

    def entry(self, rows: Array, outcomes: Array) -> Array:
        """Where the outcomes that a `sampler` drew lie in a flattened `entry_shape`."""
        return rows * self.table_shape[2] + outcomes

    def reweighted(self, weights: Array) -> "Transitions":
        """The same outcomes with other probabilities, in `entry_shape`."""
        from jaxdp.transitions.padded import Padded

        return Padded(self.outcomes()[0], weights)

    def fastest(self) -> "Transitions":
        """An equal concrete storage with the same pairs, which a CPU sweeps fastest."""
        return self


def average(weights: Array, rewards: Array, total: Operator) -> tuple[Array, Array]:
    """The weighted mean, and how much of it cancelled between signs. ``total`` adds a row."""
    # Zero weights keep their finite rewards, which the derivative in the weights needs.
    paid = weights * jnp.where(jnp.isfinite(rewards), rewards, 0)
    unpayable = total(jnp.where((weights > 0) & ~jnp.isfinite(rewards), rewards, 0))
    gains, losses = total(jnp.maximum(paid, 0)), total(jnp.maximum(-paid, 0))
    return total(paid) + unpayable, lax.stop_gradient(2 * jnp.minimum(gains, losses))


@pytree
class Mixed(Transitions):
    """The chain of a stochastic policy. Merging its rows would copy the table."""

    parts: Transitions
    weights: Array = axes("SA")

    def outcomes(self) -> tuple[Array, Array]:
        successors, probabilities = self.parts.outcomes()
        weights = self.parts.pairs.to_table(self.weights, 0)[..., None]
        shape = len(successors), 1, -1
        return successors.reshape(shape), (weights * probabilities).reshape(shape)

    @property
    def table_shape(self) -> tuple[int, ...]:
        states, actions, width = self.parts.table_shape
        return states, 1, actions * width

    @property
    def costs(self) -> Costs:
        return Costs(*[self.parts.costs.backup] * 2)

    @property
    def may_copy(self) -> bool:
        return self.parts.may_copy

    def expect(self, values: Array) -> Array:
        return self.parts.pairs.sum(self.weights * self.parts.expect(values))[:, None]

    def highest(self, values: Array) -> Array:
        used = jnp.where(self.weights > 0, self.parts.highest(values), -jnp.inf)
        return self.parts.pairs.max(used)[:, None]

    def matrix(self, num_states: int) -> Array:
        pairs, rows = self.parts.pairs, self.parts.matrix(num_states)
        if rows.ndim == 3:
            return contract("sa,sat->st", self.weights, rows)[:, None]
        return pairs.sum(self.weights[:, None] * rows)[:, None]

    def take(self, states: Array) -> Transitions:
        return Mixed(self.parts.take(states), self.parts.pairs.take(self.weights, states, 0))

    def restrict(self, actions: Array) -> Transitions:
        return self

    def mix(self, weights: Array) -> Transitions:
        return self


@pytree
class Scaled(Transitions):
    """Rows that are each multiplied by a positive factor, whose precision they take."""

    parts: Transitions
    factors: Array = axes("SA")

    def outcomes(self) -> tuple[Array, Array]:
        successors, probabilities = self.parts.outcomes()
        return successors, self.pairs.to_table(self.factors, 0)[..., None] * probabilities

    @property
    def table_shape(self) -> tuple[int, ...]:
        return self.parts.table_shape

    @property
    def pairs(self) -> Pairs:
        return self.parts.pairs

    @property
    def costs(self) -> Costs:
        return self.parts.costs

    @property
    def picks_rows(self) -> bool:
        return self.parts.picks_rows

    @property
    def may_copy(self) -> bool:
        return self.parts.may_copy

    def expect(self, values: Array) -> Array:
        return self.factors * self.parts.expect(values.astype(self.factors.dtype))

    def highest(self, values: Array) -> Array:
        return self.parts.highest(values)

    def average(self, per_outcome: Array) -> tuple[Array, Array]:
        mean, cancelled = self.parts.average(per_outcome)
        return self.factors * mean, self.factors * cancelled

    def matrix(self, num_states: int) -> Array:
        # Repeated successors must not be added up in the narrower precision.
        return self.factors[..., None] * cast(self.parts, self.factors.dtype).matrix(num_states)

    def take(self, states: Array) -> Transitions:
        return type(self)(self.parts.take(states), self.pairs.take(self.factors, states, 1))

    def rows(self, numbers: Array) -> Transitions:
        return type(self)(self.parts.rows(numbers), gather(self.factors.reshape(-1, 1), numbers))

    def restrict(self, actions: Array) -> Transitions:
        factors = self.pairs.choose(self.factors, actions, 1)[:, None]
        return type(self)(self.parts.restrict(actions), factors)

    def for_many_policies(self) -> Transitions:
        return dataclasses.replace(self, parts=self.parts.for_many_policies())

    def propagator(self, weights: Array, dtype: DType) -> Operator:
        return self.parts.propagator(weights * self.factors[:, 0], dtype)


@pytree
class Discounted(Scaled):
    """Rows times γ(s, a) / β, where β is the discount of their process.

    They can sum to more than 1, so nothing can be drawn from them.
    """

    @property
    def picks_rows(self) -> bool:
        return False

    def sampler(self, leaks: Array | None) -> Sampler:
        raise ValueError(needs_one_discount("drawing episodes"))


def needs_one_discount(name: str) -> str:
    return (
        f"{name} needs one discount for all states, but this model has discount_per; choose one "
        "with mdp.replace(discount=0.95, discount_per=None)"
    )


def cast(tree: PyTree, dtype: DType) -> Any:
    """With all floating-point leaves in ``dtype``."""

    def convert(leaf: Array) -> Array:
        if leaf.dtype == dtype or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        with jax.enable_x64(True):
            return leaf.astype(dtype)

    return jax.tree.map(convert, tree)
