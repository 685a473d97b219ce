"""The process of a model whose rows are computed, a block of states at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdp.arrays import Array, on_cpu
from jaxdp.axes import pytree, static
from jaxdp.transitions.hoisting import hoisted
from jaxdp.transitions.interface import Costs
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.process import Block, Constants, Process, TableProcess
from jaxdp.transitions.product import Shocks, followed_by, picked
from jaxdp.transitions.reductions import choose, gather

T = TypeVar("T")

# Enough work to share among threads, yet few enough temporaries if `step` does not fuse.
BLOCK_ENTRIES = 1 << 19
# An accelerator pays for each launch, and has the memory.
ACCELERATOR_BLOCK_ENTRIES = 1 << 26
# What one stored table may take. Reading a table beats a cheap `step` only while it is in cache.
_CACHE_BYTES = 1 << 24
_TABLE_BYTES = 1 << 28


class Rule(Protocol):
    """What computes the rows of any states. `jaxdp.models.rule.Rule` describes each member."""

    @property
    def num_states(self) -> int: ...
    @property
    def num_actions(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def distinct(self) -> int: ...
    @property
    def costly(self) -> bool: ...

    def ends(self, params: Any, states: Array) -> Array | None: ...

    def rows(self, params: Any, states: Array, actions: Any, dtype: Any, merge: bool) -> Padded: ...

    def payoffs(self, params: Any, states: Array, actions: Any, dtype: Any) -> tuple[Any, ...]: ...


def block_starts(rule: Rule, entries_each: int) -> tuple[Array, int]:
    """The first state of each block, and the blocks' common size."""
    num_states = rule.num_states
    most = BLOCK_ENTRIES if on_cpu() else ACCELERATOR_BLOCK_ENTRIES
    count = -(-num_states // max(1, most // entries_each))
    size = -(-num_states // count)
    return jnp.arange(-(-num_states // size), dtype=jnp.int32) * size, size


def block_states(start: Array, size: int, num_states: int) -> Array:
    """The last block repeats the last state until it is full."""
    return start + jnp.minimum(jnp.arange(size, dtype=jnp.int32), num_states - 1 - start)


def map_states(
    function: Callable[[Array], T], rule: Rule, entries_each: int, hoist: bool = False
) -> T:
    """``function(arange(S))``, with only one block's temporaries alive at a time."""
    num_states, (starts, size) = rule.num_states, block_starts(rule, entries_each)
    if size == num_states:
        return function(jnp.arange(size, dtype=jnp.int32))
    if hoist:
        function = hoisted(function, jnp.arange(size, dtype=jnp.int32))

    # Without the checkpoint, a gradient would store every block.
    @jax.checkpoint
    def one(start: Array) -> T:
        # XLA would otherwise fuse the work into storing the results, which runs on one thread.
        results = function(block_states(start, size, num_states))
        return jax.tree.map(lax.optimization_barrier, results)

    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:num_states], lax.map(one, starts))


@pytree
class GeneratedProcess(Process):
    constants: Constants
    params: Any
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

    def map_blocks(self, function: Callable[..., T], *per_state: Any) -> T:
        return self._map_choices(lambda block, *own: function(self._whole(block), *own), *per_state)

    def _map_choices(self, function: Callable[..., T], *per_state: Any) -> T:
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


def _rows_of(arrays: T, states: Array) -> Any:
    return jax.tree.map(lambda array: gather(jnp.asarray(array), states), arrays)


def _table_bytes(rows: int, width: int, dtype: Any) -> int:
    return rows * (width * (4 + dtype.itemsize) + dtype.itemsize)


def generate(
    rule: Rule, params: Any, shocks: Shocks | None, discount: Array, complement: Array
) -> Process:
    """One member's process, which stores as much as fits and pays."""
    dtype, pairs = discount.dtype, rule.num_states * rule.num_actions
    tabulate = _table_bytes(pairs, rule.width, dtype) <= (
        _TABLE_BYTES if rule.costly else _CACHE_BYTES
    )
    # A single outcome's reward is cheaper to compute again than to write out.
    worth_storing = tabulate or rule.costly or rule.width > 1
    store_payoffs = worth_storing and _table_bytes(pairs, 0, dtype) <= _TABLE_BYTES

    def stored(states: Array) -> tuple[Array | None, Padded | None, Any, Array | None]:
        *payoffs, cancelled = rule.payoffs(params, states, None, dtype)
        rows = rule.rows(params, states, None, dtype, merge=False) if tabulate else None
        return rule.ends(params, states), rows, tuple(payoffs) if store_payoffs else None, cancelled

    ends, rows, payoffs, cancelled = map_states(stored, rule, rule.num_actions * rule.width)
    cancellation = jnp.zeros((), dtype) if cancelled is None else cancelled.max()
    constants = Constants(
        discount, complement, jnp.int32(rule.width), cancellation, cancelled is not None
    ).followed_by(shocks)
    if rows is not None:
        return TableProcess(
            constants, Block(followed_by(rows, shocks), payoffs[0], payoffs[1], ends)
        )
    return GeneratedProcess(constants, params, shocks, ends, payoffs, None, rule)
