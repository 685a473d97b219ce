"""One MDP as the algorithms see it, whatever form the user gave it in."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass

from jaxdp.models.arrays import Array
from jaxdp.models.propagators import Operator, costs, propagator, with_diagonals
from jaxdp.models.reductions import choose, fused_max, fused_sum, gather
from jaxdp.models.rows import DenseRows, Rows, SparseRows

T = TypeVar("T")


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """Everything about n of the states."""

    rows: Rows
    rewards: Array  # [n, A]: expected; -inf where forbidden, NaN where the model is invalid
    leaks: Array | None  # [n, A]: the row sums to less than 1
    terminal: Array | None  # [n]

    def unless_terminal(self, per_action: Array, otherwise: float) -> Array:
        if self.terminal is None:
            return per_action
        return jnp.where(self.terminal[:, None], otherwise, per_action)

    def expect(self, values: Array) -> Array:
        """``[S] -> [n, A]``: the expected next value; nothing follows a terminal state."""
        return self.unless_terminal(self.rows.expect(values), 0)

    def highest(self, values: Array) -> Array:
        """``[S] -> [n, A]``: the largest value of a possible successor, -inf if none."""
        return self.unless_terminal(self.rows.highest(values), -jnp.inf)

    def probability_of(self, states: Array) -> Array:
        """``[n] -> [n, A]``: the chance of moving from row ``i`` to ``states[i]``."""
        return self.unless_terminal(self.rows.probability_of(states), 0)

    def matrix(self, num_states: int) -> Array:
        """``[n, A, S]``."""
        dense = self.rows.matrix(num_states)
        return dense if self.terminal is None else dense * ~self.terminal[:, None, None]

    def lookahead(self, values: Array, discount: Array) -> Array:
        """``[S] -> [n, A]``: r + γ P v."""
        return self.rewards + discount * self.expect(values)

    def take(self, indices: Array) -> "Block":
        rest = jax.tree.map(lambda x: gather(x, indices), (self.rewards, self.leaks, self.terminal))
        return Block(self.rows.take(indices), *rest)

    def pairs(self, numbers: Array) -> "Block":
        """The one-action block of the pairs ``s·A + a``, for rows without overflow."""

        def picked(table: Array) -> Array:
            return gather(table.reshape(-1, *table.shape[2:]), numbers)[:, None]

        states = numbers // self.rewards.shape[1]
        terminal = None if self.terminal is None else gather(self.terminal, states)
        rows, rewards, leaks = jax.tree.map(picked, (self.rows, self.rewards, self.leaks))
        return Block(rows, rewards, leaks, terminal)

    def under(self, policy: Array) -> "Block":
        """The one-action block that follows ``policy``: actions ``[n]`` or weights ``[n, A]``."""
        if policy.ndim == 1:
            rewards, leaks = jax.tree.map(lambda x: choose(x, policy), (self.rewards, self.leaks))
            return Block(self.rows.pick(policy), rewards, leaks, self.terminal)
        unused = (policy == 0) & ~jnp.isfinite(self.rewards)
        rewards = fused_sum(policy * jnp.where(unused, 0, self.rewards))[:, None]
        leaks = None if self.leaks is None else (self.leaks & (policy > 0)).any(1, keepdims=True)
        return Block(self.rows.mix(policy), rewards, leaks, self.terminal)


def masked_rewards(rewards: Array, feasible: Array | None, terminal: Array | None) -> Array:
    """``Block.rewards``. A terminal state pays 0, and allows everything if it allows nothing."""
    if feasible is not None:
        rewards = jnp.where(feasible, rewards, -jnp.inf)
    if terminal is None:
        return rewards
    allowed = rewards != -jnp.inf
    at_end = jnp.where(allowed | ~allowed.any(1, keepdims=True), 0, -jnp.inf)
    return jnp.where(terminal[:, None], at_end.astype(rewards.dtype), rewards)


def average_rewards(weights: Array, rewards: Array) -> tuple[Array, Array]:
    """The weighted mean over the last axis, and how much of it cancelled between signs."""
    # Zero weights keep their finite rewards, which the derivative in the weights needs.
    paid = weights * jnp.where(jnp.isfinite(rewards), rewards, 0)
    unpayable = fused_sum(jnp.where((weights > 0) & ~jnp.isfinite(rewards), rewards, 0))
    gains, losses = fused_sum(jnp.maximum(paid, 0)), fused_sum(jnp.maximum(-paid, 0))
    return fused_sum(paid) + unpayable, jax.lax.stop_gradient(2 * jnp.minimum(gains, losses))


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Constants:
    """The scalars of one MDP."""

    discount: Array
    # 1 - γ, rounded once from the γ that the user gave: float32 holds 1 - 0.99999 to only
    # three digits if it subtracts.
    complement: Array
    # The most non-zero terms in one expectation, which sets its rounding error and its cost.
    terms: Array
    # The largest amount that cancelled in an expected reward, whose rounding error remains.
    cancellation: Array
    # Whether rewards are means over outcomes or actions, which round once a term.
    averaged: bool = dataclasses.field(default=False, metadata={"static": True})


class Costs(NamedTuple):
    """Roughly, in gathered entries."""

    backup: Array | float
    propagation: Array | float  # applying one policy's `propagator`


class Process(abc.ABC):
    """One MDP with S states. Its values at terminal states are always 0."""

    constants: Constants

    @property
    @abc.abstractmethod
    def num_states(self) -> int: ...

    @property
    @abc.abstractmethod
    def num_actions(self) -> int: ...

    @property
    @abc.abstractmethod
    def terminal(self) -> Array | None:
        """``[S]``, or None if there is no terminal state."""

    @abc.abstractmethod
    def block(self, states: Array) -> Block:
        """The given states ``[n]``."""

    @abc.abstractmethod
    def map_blocks(self, function: Callable[..., T], *per_state: Any) -> T:
        """``function(block, *per_state)`` over all states, in blocks that suit the storage.

        Arguments and results are pytrees of arrays whose first axis runs over states.
        """

    @abc.abstractmethod
    def _restrict(self, policy: Array, constants: Constants) -> "Process": ...

    @property
    def dtype(self) -> Any:
        return self.constants.discount.dtype

    @property
    def fits_densely(self) -> bool:
        """Whether an ``[S, S]`` matrix is small enough to build and factorise."""
        return self.num_states <= 2048

    def under(self, policy: Array, constants: Constants | None = None) -> "Process":
        """The Markov chain, as a one-action MDP, for actions ``[S]`` or weights ``[S, A]``."""
        constants = constants or self.constants
        if policy.ndim == 2:
            cancelled = self.map_blocks(lambda b, w: average_rewards(w, b.rewards)[1], policy)
            constants = dataclasses.replace(
                constants,
                terms=(constants.terms + 1) * self.num_actions,
                cancellation=constants.cancellation + fused_max(cancelled),
                averaged=True,
            )
        return self._restrict(policy, constants)

    def matrix(self) -> Array:
        """For a chain, P as ``[S, S]``."""
        return self.map_blocks(lambda block: block.matrix(self.num_states)[:, 0])

    def for_many_policies(self) -> "Process":
        """The same process, having done once what each policy's `propagator` would repeat."""
        return self

    def propagator(self, dtype: Any) -> Operator:
        """For a chain, x ↦ γ P x in ``dtype``, set up to be applied many times."""

        def propagate(x: Array) -> Array:
            expected = self.map_blocks(lambda block: block.expect(x.astype(self.dtype))[:, 0])
            return (self.constants.discount * expected).astype(dtype)

        return propagate

    @property
    def costs(self) -> Costs:
        chain = self.num_states * jnp.maximum(self.constants.terms, 1).astype(np.float32)
        return Costs(self.num_actions * chain, chain)

    @property
    def fits_one_kernel(self) -> bool:
        """Whether sweeps are so short that dispatching their operations would dominate."""
        return False

    def pinned(self, values: Array) -> Array:
        """``values`` with 0 at terminal states."""
        return values if self.terminal is None else jnp.where(self.terminal, 0, values)

    def states(self) -> Array:
        return jnp.arange(self.num_states, dtype=jnp.int32)


@register_dataclass
@dataclasses.dataclass(frozen=True)
class TableProcess(Process):
    """A process whose transitions are stored."""

    constants: Constants
    table: Block

    @property
    def num_states(self) -> int:
        return self.table.rewards.shape[0]

    @property
    def num_actions(self) -> int:
        return self.table.rewards.shape[1]

    @property
    def terminal(self) -> Array | None:
        return self.table.terminal

    def block(self, states: Array) -> Block:
        return self.table.take(states)

    def map_blocks(self, function: Callable[..., T], *per_state: Any) -> T:
        return function(self.table, *per_state)

    def _restrict(self, policy: Array, constants: Constants) -> Process:
        return TableProcess(constants, self.table.under(policy))

    def for_many_policies(self) -> Process:
        table = dataclasses.replace(self.table, rows=with_diagonals(self.table.rows))
        return dataclasses.replace(self, table=table)

    def propagator(self, dtype: Any) -> Operator:
        weights = self.pinned(jnp.full(self.num_states, self.constants.discount))
        return propagator(self.table.rows, weights, dtype)

    @property
    def costs(self) -> Costs:
        known = costs(self.table.rows)
        return super().costs if known is None else Costs(*known)

    @property
    def fits_one_kernel(self) -> bool:
        rows = self.table.rows
        if jax.default_backend() != "cpu":
            return False
        if isinstance(rows, SparseRows):
            return rows.overflow is None and rows.successors.size <= 1 << 16
        return isinstance(rows, DenseRows) and self.num_states <= 32
