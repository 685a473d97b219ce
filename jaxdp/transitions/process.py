"""One MDP as the algorithms see it, whatever form the user gave it in."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, DType, PyTree
from jaxdp.axes import pytree, static
from jaxdp.transitions.interface import (
    Costs,
    Discounted,
    Operator,
    Transitions,
    average,
    needs_one_discount,
)
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.product import Shocks
from jaxdp.transitions.reductions import fused_max, gather


def is_stochastic(policy: Array) -> bool:
    """Whether it holds probabilities, and not actions."""
    return jnp.issubdtype(policy.dtype, jnp.floating)


@pytree
class Block:
    """Everything about n of the states. Arrays "for each pair" are laid out as `pairs` says."""

    transitions: Transitions
    rewards: Array  # for each pair: expected; -inf where forbidden, NaN where the model is invalid
    leaks: Array | None  # for each pair: the row sums to less than 1
    terminal: Array | None  # [n]

    @property
    def pairs(self) -> Pairs:
        return self.transitions.pairs

    def lookahead(self, values: Array, discount: Array) -> Array:
        """r + γ P v, for each pair."""
        return self.rewards + discount * self.expect(values)

    def expect(self, values: Array) -> Array:
        """The expected next value; nothing follows a terminal state."""
        return self.unless_terminal(self.transitions.expect(values), 0)

    def highest(self, values: Array) -> Array:
        """The largest value of a possible successor, -inf if none."""
        return self.unless_terminal(self.transitions.highest(values), -jnp.inf)

    def unless_terminal(self, per_pair: Array, otherwise: float) -> Array:
        if self.terminal is None:
            return per_pair
        return jnp.where(self.pairs.spread(self.terminal), otherwise, per_pair)

    def take(self, states: Array) -> "Block":
        """Some of the states, with all A actions."""
        rewards = self.pairs.take(self.rewards, states, -np.inf)
        leaks = None if self.leaks is None else self.pairs.take(self.leaks, states, False)
        terminal = None if self.terminal is None else gather(self.terminal, states)
        return Block(self.transitions.take(states), rewards, leaks, terminal)

    def discounted(self, factors: Array) -> "Block":
        """With each row multiplied by its factor, so that none is known to sum to 1."""
        rows = Discounted(self.transitions, jnp.broadcast_to(factors, self.pairs.shape))
        return dataclasses.replace(self, transitions=rows, leaks=jnp.ones(self.pairs.shape, bool))

    def under(self, policy: Array) -> "Block":
        """The one-action block that follows actions ``[n]``, or a weight for each pair."""
        pairs, leaks = self.pairs, self.leaks
        if is_stochastic(policy):
            unused = (policy == 0) & ~jnp.isfinite(self.rewards)
            rewards = pairs.sum(policy * jnp.where(unused, 0, self.rewards))
            leaks = None if leaks is None else pairs.any(leaks & (policy > 0))[:, None]
            chain = self.transitions.mix(policy)
        else:
            rewards = pairs.choose(self.rewards, policy, -np.inf)
            leaks = None if leaks is None else pairs.choose(leaks, policy, False)[:, None]
            chain = self.transitions.restrict(policy)
        if self.terminal is not None:  # nothing is chosen there, so any action will do
            rewards = jnp.where(self.terminal, 0, rewards)
        return Block(chain, rewards[:, None], leaks, self.terminal)


def masked_rewards(
    rewards: Array, feasible: Array | None, terminal: Array | None, pairs: Pairs | None = None
) -> Array:
    """``Block.rewards``. A terminal state pays 0, and allows everything if it allows nothing."""
    if feasible is not None:
        rewards = jnp.where(feasible, rewards, -jnp.inf)
    if terminal is None:
        return rewards
    pairs, allowed = pairs or Pairs(*rewards.shape), rewards != -jnp.inf
    at_end = jnp.where(allowed | ~pairs.spread(pairs.any(allowed)), 0, -jnp.inf)
    return jnp.where(pairs.spread(terminal), at_end.astype(rewards.dtype), rewards)


@pytree
class Constants:
    """The scalars of one MDP."""

    discount: Array
    # 1 - γ, rounded once from the γ that the user gave: float32 holds 1 - 0.99999 to only
    # three digits if it subtracts.
    complement: Array
    # The most non-zero terms in one expectation, which sets its rounding error.
    terms: Array
    # The largest amount that cancelled in an expected reward, whose rounding error remains.
    cancellation: Array
    # Whether rewards are means over outcomes or actions, which round once a term.
    averaged: bool = static(default=False)
    # How much more than γⁿ an error can grow in n backups, which is 1 unless the discount varies.
    amplification: Any = np.float32(1)
    # Whether the rows are `Discounted`.
    varying: bool = static(default=False)

    def followed_by(self, shocks: Shocks | None) -> "Constants":
        """With their rounding. Invalid ones make the discount NaN, and so fail."""
        if shocks is None:
            return self
        discount, complement = (
            jnp.where(shocks.is_valid(), x, np.nan) for x in (self.discount, self.complement)
        )
        terms = self.terms + shocks.terms
        return dataclasses.replace(self, discount=discount, complement=complement, terms=terms)


class Process(abc.ABC):
    """One MDP with S states, whose rewards are maximised. Terminal states are always worth 0."""

    constants: Constants

    @property
    @abc.abstractmethod
    def pairs(self) -> Pairs:
        """The layout of the arrays with a number for each pair that `map_blocks` handles."""

    @property
    @abc.abstractmethod
    def terminal(self) -> Array | None:
        """``[S]``, or None if there is no terminal state."""

    @abc.abstractmethod
    def block(self, states: Array) -> Block:
        """The given states ``[n]``."""

    @abc.abstractmethod
    def map_blocks[T](self, function: Callable[..., T], *per_state: PyTree) -> T:
        """``function(block, *per_state)`` over all states, in blocks that suit the storage.

        Arguments and results are pytrees of arrays with an entry for each state or each pair.
        """

    @abc.abstractmethod
    def _restrict(self, policy: Array, constants: Constants) -> "Process": ...

    def discounted(self, factors: Array, constants: Constants) -> "Process":
        """With `Block.discounted` rows, given factors that broadcast against the pairs."""
        raise NotImplementedError

    @property
    def stored(self) -> Block | None:
        """All states as one block, if that is held in memory on one device."""
        return None

    @property
    def num_states(self) -> int:
        return self.pairs.num_states

    @property
    def num_actions(self) -> int:
        return self.pairs.num_actions

    @property
    def dtype(self) -> Any:
        return self.constants.discount.dtype

    @property
    def fits_densely(self) -> bool:
        """Whether an ``[S, S]`` matrix is small enough to build and factorise."""
        return self.num_states <= 2048

    @property
    def picks_actions(self) -> bool:
        """Whether `under` and `block` cost only as much as the rows that they give."""
        return False

    @property
    def costs(self) -> Costs:
        chain = self.num_states * jnp.maximum(self.constants.terms, 1).astype(np.float32)
        return Costs(self.num_actions * chain, chain)

    def under(self, policy: Array, constants: Constants | None = None) -> "Process":
        """The Markov chain, as a one-action MDP, for actions ``[S]`` or a weight for each pair."""
        constants = constants or self.constants
        if is_stochastic(policy):
            cancelled = self.map_blocks(lambda b, w: average(w, b.rewards, b.pairs.sum)[1], policy)
            constants = dataclasses.replace(
                constants,
                terms=(constants.terms + 1) * self.num_actions,
                cancellation=constants.cancellation + fused_max(cancelled),
                averaged=True,
            )
        return self._restrict(policy, constants)

    def with_discount(self, discount: Array) -> Self:
        if self.constants.varying:
            raise ValueError(needs_one_discount("this function"))
        constants = dataclasses.replace(self.constants, discount=discount, complement=1 - discount)
        return dataclasses.replace(self, constants=constants)  # type: ignore[type-var]

    def expect(self, values: Array) -> Array:
        """For a chain, P v."""
        return self.map_blocks(lambda block: block.expect(values)[:, 0])

    def matrix(self) -> Array:
        """For a chain, P as ``[S, S]``."""
        rows = self.map_blocks(lambda block: block.transitions.matrix(self.num_states)[:, 0])
        return rows if self.terminal is None else rows * ~self.terminal[:, None]

    def for_many_policies(self) -> "Process":
        """See `Transitions.for_many_policies`."""
        return self

    def propagator(self, dtype: DType) -> Operator:
        """For a chain, x ↦ γ P x in ``dtype``, set up to be applied many times."""
        discount = self.constants.discount
        return lambda x: (discount * self.expect(x.astype(self.dtype))).astype(dtype)

    def zero_terminal(self, values: Array) -> Array:
        return values if self.terminal is None else jnp.where(self.terminal, 0, values)

    def states(self) -> Array:
        return jnp.arange(self.num_states, dtype=jnp.int32)


@pytree
class TableProcess(Process):
    """A process whose transitions are stored."""

    constants: Constants
    table: Block

    def map_blocks[T](self, function: Callable[..., T], *per_state: PyTree) -> T:
        return function(self.table, *per_state)

    @property
    def pairs(self) -> Pairs:
        return self.table.pairs

    @property
    def terminal(self) -> Array | None:
        return self.table.terminal

    @property
    def stored(self) -> Block:
        return self.table

    @property
    def costs(self) -> Costs:
        return self.table.transitions.costs

    @property
    def fits_densely(self) -> bool:
        return super().fits_densely and self.table.transitions.may_copy

    @property
    def picks_actions(self) -> bool:
        return self.pairs.names == "SA" and self.table.transitions.may_copy

    def block(self, states: Array) -> Block:
        return self.table.take(states)

    def _restrict(self, policy: Array, constants: Constants) -> Process:
        return TableProcess(constants, self.table.under(policy))

    def discounted(self, factors: Array, constants: Constants) -> Process:
        return TableProcess(constants, self.table.discounted(factors))

    def for_many_policies(self) -> Process:
        transitions = self.table.transitions.for_many_policies()
        return TableProcess(
            self.constants, dataclasses.replace(self.table, transitions=transitions)
        )

    def propagator(self, dtype: DType) -> Operator:
        weights = self.zero_terminal(jnp.full(self.num_states, self.constants.discount))
        return self.table.transitions.propagator(weights, dtype)
