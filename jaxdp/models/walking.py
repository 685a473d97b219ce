"""Visiting a few states at a time, each for the cost of its own entries."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxdp.models.arrays import Array
from jaxdp.models.process import Block, Process, TableProcess
from jaxdp.models.reductions import as_one_kernel, gather
from jaxdp.models.rows import Overflow, SparseRows


def _walk(extra: Overflow, values: Array) -> Array:
    """``[n, A]``: each row's share of the overflow's expectation."""
    nothing = jnp.zeros((), values.dtype)

    def add(entry: Array, total: Array) -> Array:
        successor = gather(extra.successors, entry)
        return total + gather(extra.probabilities, entry) * gather(values, successor)

    def entries(segment: Array) -> Array:
        start, stop = (jnp.searchsorted(extra.segments, segment + step) for step in (0, 1))
        return lax.fori_loop(start, stop, add, nothing)

    rows = extra.segment_of_row
    totals = lax.map(lambda row: lax.cond(row > 0, entries, lambda _: nothing, row), rows.ravel())
    return totals.reshape(rows.shape)


@dataclasses.dataclass(frozen=True)
class _WalkedRows(SparseRows):
    """`SparseRows.expect` reads every long row of the model, however few states it serves."""

    def expect(self, values: Array) -> Array:
        assert self.overflow is not None
        padded = SparseRows(self.successors, self.probabilities).expect(values)
        return padded + _walk(self.overflow, values)


def _small_block(process: Process, states: Array) -> Block:
    def is_ragged(node: Any) -> bool:
        return isinstance(node, SparseRows) and node.overflow is not None

    def walked(node: Any) -> Any:
        return _WalkedRows(**vars(node)) if is_ragged(node) else node

    return jax.tree.map(walked, process.block(states), is_leaf=is_ragged)


def update_in_turn(
    process: Process, rule: Callable[[Block, Array, Array], Array], values: Array, blocks: Array
) -> Array:
    """For each row of states in ``blocks[count, n]``, store ``rule(block, values, discount)``."""
    singly = blocks.shape[1] == 1

    def update_all(process: Process, values: Array, blocks: Array) -> Array:
        def update(number: Array, values: Array) -> Array:
            states = lax.dynamic_index_in_dim(
                blocks, number, 0, False, allow_negative_indices=False
            )
            new = rule(_small_block(process, states), values, process.constants.discount)
            if singly:
                return lax.dynamic_update_slice(values, new, states, allow_negative_indices=False)
            return values.at[states].set(new, mode="promise_in_bounds")

        return lax.fori_loop(0, len(blocks), update, values)

    # A model's own function may hold operations that one kernel cannot.
    if singly and isinstance(process, TableProcess) and jax.default_backend() == "cpu":
        # Vectorising would bring in scatters, which it cannot hold either.
        return sequential_vmap(as_one_kernel(update_all))(process, values, blocks)
    return update_all(process, values, blocks)
