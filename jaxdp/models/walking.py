"""Expectations for a few states at a time, at the cost of their own entries only."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.models.arrays import Array
from jaxdp.models.process import Block
from jaxdp.models.reductions import as_one_kernel, gather
from jaxdp.models.rows import Overflow, SparseRows


def _walk(extra: Overflow, values: Array) -> Array:
    """``[n, A]``: each row's share of the overflow's expectation."""

    def add(entry: Array, total: Array) -> Array:
        successor = gather(extra.successors, entry)
        return total + gather(extra.probabilities, entry) * gather(values, successor)

    def walk_row(segment: Array) -> Array:
        def entries(_: None) -> Array:
            start, stop = (jnp.searchsorted(extra.segments, segment + step) for step in (0, 1))
            return lax.fori_loop(start, stop, add, nothing)

        nothing = jnp.zeros((), values.dtype)
        return lax.cond(segment > 0, entries, lambda _: nothing, None)

    rows = extra.segment_of_row
    return lax.map(walk_row, rows.ravel().astype(np.int32)).reshape(rows.shape)


class _WalkedRows(SparseRows):
    def expect(self, values: Array) -> Array:
        padded = SparseRows(self.successors, self.probabilities).expect(values)
        return padded + as_one_kernel(_walk)(self.overflow, values)


def few_lookahead(block: Block, values: Array, discount: Array) -> Array:
    """`Block.lookahead` for a small block, which would otherwise read every long row."""

    def has_long_rows(node: Any) -> bool:
        return isinstance(node, SparseRows) and node.overflow is not None

    def walked(node: Any) -> Any:
        if not has_long_rows(node):
            return node
        return _WalkedRows(node.successors, node.probabilities, node.overflow)

    rows = jax.tree.map(walked, block.rows, is_leaf=has_long_rows)
    return dataclasses.replace(block, rows=rows).lookahead(values, discount)
