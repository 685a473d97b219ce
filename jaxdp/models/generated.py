"""The process of a model whose rows are computed, a block of states at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, DType, PyTree, on_cpu
from jaxdp.axes import pytree, static
from jaxdp.models.rule import Payoffs, Rule
from jaxdp.transitions.hoisting import hoisted
from jaxdp.transitions.interface import Costs
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.process import Block, Constants, Process, TableProcess
from jaxdp.transitions.product import Shocks, followed_by, picked
from jaxdp.transitions.reductions import choose, gather

# Enough work to share among threads, yet few enough temporaries if `step` does not fuse.
BLOCK_ENTRIES = 1 << 19
# An accelerator pays for each launch, and has the memory.
ACCELERATOR_BLOCK_ENTRIES = 1 << 26
# What one stored table may take. Reading a table beats a cheap `step` only while it is in cache.
_CACHE_BYTES = 1 << 24
_TABLE_BYTES = 1 << 28


def map_states[T](
    function: Callable[[Array], T], rule: Rule, entries_each: int | None = None, hoist: bool = False
) -> T:
    """``function(arange(S))``, with only one block's temporaries alive at a time."""
    num_states, most = rule.num_states, BLOCK_ENTRIES if on_cpu() else ACCELERATOR_BLOCK_ENTRIES
    entries_each = entries_each or rule.num_actions * rule.width
    count = -(-num_states // max(1, most // entries_each))
    size = -(-num_states // count)
    offsets = jnp.arange(size, dtype=jnp.int32)
    if count == 1:
        return function(offsets)
    if hoist:
        function = hoisted(function, offsets)

    # Without the checkpoint, a gradient would store every block.
    @jax.checkpoint
    def one(start: Array) -> T:
        # The last block repeats the last state until it is full.
        results = function(start + jnp.minimum(offsets, num_states - 1 - start))
        # XLA would otherwise fuse the work into storing the results, which runs on one thread.
        return jax.tree.map(lax.optimization_barrier, results)

    blocks = lax.map(one, jnp.arange(count, dtype=jnp.int32) * size)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:num_states], blocks)


@pytree
class GeneratedProcess(Process):
    constants: Constants
    params: PyTree
    shocks: Shocks | None
    ends: Array | None  # [S]
    payoffs: tuple[Array, Array | None] | None  # `Block.rewards` and `Block.leaks`, if stored
    policy: Array | None  # actions [S] or weights [S, A], if this is a Markov chain
    rule: Rule = static()
    factors: Array | None = None  # [S, 1] or [S, A], for `Block.discounted`

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.rule.num_states, self.rule.num_actions if self.policy is None else 1)

    @property
    def terminal(self) -> Array | None:
        return self.ends

    @property
    def _follows_actions(self) -> bool:
        return self.policy is not None and self.policy.ndim == 1

    @property
    def picks_actions(self) -> bool:
        return True

    @property
    def costs(self) -> Costs:
        chain = self.num_states * self.rule.distinct
        backup = chain * (1 if self._follows_actions else self.rule.num_actions)
        own = Costs(backup, chain if self.policy is None else backup)
        return own if self.shocks is None else self.shocks.added_to(own)

    def block(self, states: Array) -> Block:
        return self._whole(self._choices(states, merge=False), picked)

    def discounted(self, factors: Array, constants: Constants) -> Process:
        return dataclasses.replace(self, constants=constants, factors=factors)

    def _whole(self, choices: Block, join: Callable = followed_by) -> Block:
        return dataclasses.replace(choices, transitions=join(choices.transitions, self.shocks))

    def _choices(self, states: Array, merge: bool) -> Block:
        """The block without the shocks."""
        policy, ends, payoffs = _rows_of((self.policy, self.ends, self.payoffs), states)
        actions = policy[:, None] if self._follows_actions else None
        rows = self.rule.rows(self.params, states, actions, self.dtype, merge)
        if payoffs is None:
            payoffs = self.rule.payoffs(self.params, states, actions, self.dtype)[:2]
        block = Block(rows, payoffs[0], payoffs[1], ends)
        if self.factors is not None:
            block = block.discounted(gather(self.factors, states))
        return block if policy is None or self._follows_actions else block.under(policy)

    def map_blocks[T](self, function: Callable[..., T], *per_state: PyTree) -> T:
        return self._map_choices(lambda block, *own: function(self._whole(block), *own), *per_state)

    def _map_choices[T](self, function: Callable[..., T], *per_state: PyTree) -> T:
        def one(states: Array) -> T:
            return function(self._choices(states, merge=True), *_rows_of(per_state, states))

        actions = 1 if self._follows_actions else self.rule.num_actions
        width = self.rule.width if self.payoffs is None else self.rule.distinct
        return map_states(one, self.rule, actions * width, hoist=self.shocks is not None)

    def _restrict(self, policy: Array, constants: Constants) -> Process:
        if self.policy is not None:
            return self
        chain = dataclasses.replace(self, constants=constants, policy=policy)
        if policy.ndim == 2:
            return chain
        payoffs, factors = jax.tree.map(lambda x: choose(x, policy), (self.payoffs, self.factors))
        chain = dataclasses.replace(chain, payoffs=payoffs, factors=factors)
        if _table_bytes(self.num_states, self.rule.distinct, self.dtype) > _TABLE_BYTES:
            return chain
        return TableProcess(constants, self._whole(chain._map_choices(lambda block: block)))


def _rows_of[T](arrays: T, states: Array) -> Any:
    return jax.tree.map(lambda array: gather(jnp.asarray(array), states), arrays)


def _table_bytes(rows: int, width: int, dtype: np.dtype) -> int:
    return rows * (width * (4 + dtype.itemsize) + dtype.itemsize)


def stores_payoffs(rule: Rule, dtype: DType, most_bytes: int) -> bool:
    """A cheap reward for a single outcome is quicker to compute again than to write out."""
    fits = _table_bytes(rule.num_states * rule.num_actions, 0, dtype) <= most_bytes
    return fits and (rule.costly or rule.width > 1)


def _stores_rows(rule: Rule, params: PyTree, shocks: Shocks | None, dtype: DType) -> bool:
    """A table cannot merge outcomes, because sampling reads it too."""
    size = _table_bytes(rule.num_states * rule.num_actions, rule.width, dtype)
    if rule.costly_rows:
        return size <= _TABLE_BYTES
    quicker_computed = 2 * rule.distinct <= rule.width or (rule.width == 1 and shocks is not None)
    # A `step` that looks its rows up in tables of its own leaves the cache anyway.
    looks_up = size <= 2 * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(params))
    return not quicker_computed and size <= _CACHE_BYTES * (16 if looks_up else 1)


def generate(
    rule: Rule,
    params: PyTree,
    shocks: Shocks | None,
    constants: Constants,
    known: Payoffs | None = None,
) -> Process:
    """One member's process, which stores as much as fits and pays."""
    dtype = constants.discount.dtype
    tabulate = _stores_rows(rule, params, shocks, dtype)
    keep = tabulate or stores_payoffs(rule, dtype, _TABLE_BYTES)

    def stored(states: Array) -> tuple[Array | None, Padded | None, Any]:
        rows = rule.rows(params, states, None, dtype, merge=False) if tabulate else None
        found = None if known else rule.payoffs(params, states, None, dtype)
        if found and not keep:
            found = found._replace(rewards=None, leaks=None)
        return rule.ends(params, states), rows, found

    ends, rows, found = map_states(stored, rule)
    rewards, leaks, cancelled = known or found
    if cancelled is not None:
        constants = dataclasses.replace(constants, cancellation=cancelled.max(), averaged=True)
    constants = constants.followed_by(shocks)
    if rows is not None:
        return TableProcess(constants, Block(followed_by(rows, shocks), rewards, leaks, ends))
    payoffs = (rewards, leaks) if keep else None
    return GeneratedProcess(constants, params, shocks, ends, payoffs, None, rule)
