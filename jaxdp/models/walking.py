"""Visiting a few states at a time, each for the cost of its own entries."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxdp.models.arrays import Array
from jaxdp.models.process import Block, Process, TableProcess
from jaxdp.models.reductions import as_one_kernel, fused_max, gather, sparse_product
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
class _FewRows(SparseRows):
    """`SparseRows.expect` suits whole sweeps: it reads every long row, and unrolls short ones."""

    def expect(self, values: Array) -> Array:
        if len(self.successors) > 1:
            expected = sparse_product(self.probabilities, self.successors, values)
        else:
            # Unrolled, one state's row is many tiny operations, and up to 40 times slower. A plain
            # sum could become a library call, which one kernel cannot hold.
            terms = self.probabilities * gather(values, self.successors)
            expected = lax.reduce(terms, np.zeros((), terms.dtype), lambda a, b: a - (-b), (2,))
        return expected if self.overflow is None else expected + _walk(self.overflow, values)


def _small_block(process: Process, states: Array) -> Block:
    return jax.tree.map(
        lambda node: _FewRows(**vars(node)) if isinstance(node, SparseRows) else node,
        process.block(states),
        is_leaf=lambda node: isinstance(node, SparseRows),
    )


def back_up_in_turn(process: Process, values: Array, blocks: Array) -> Array:
    """Replace the values of each row of states in ``blocks[count, n]`` by their best lookahead."""
    singly = blocks.shape[1] == 1

    def update_all(process: Process, values: Array, blocks: Array) -> Array:
        def update(number: Array, values: Array) -> Array:
            states = lax.dynamic_index_in_dim(
                blocks, number, 0, False, allow_negative_indices=False
            )
            block = _small_block(process, states)
            new = fused_max(block.lookahead(values, process.constants.discount))
            if singly:
                return lax.dynamic_update_slice(values, new, states, allow_negative_indices=False)
            return values.at[states].set(new, mode="promise_in_bounds")

        return lax.fori_loop(0, len(blocks), update, values)

    # A model's own function may hold operations that one kernel cannot.
    if singly and isinstance(process, TableProcess) and jax.default_backend() == "cpu":
        # Vectorising would bring in scatters, which it cannot hold either.
        return sequential_vmap(as_one_kernel(update_all))(process, values, blocks)
    return update_all(process, values, blocks)
