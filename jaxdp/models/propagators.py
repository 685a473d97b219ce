"""A Markov chain's rows, laid out once to be applied many times.

The result only steers a solver towards the answer and never enters a proof, so it may be narrower
than the model.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.models.arrays import Array
from jaxdp.models.reductions import SHORT_AXIS, contract, fused_sum, sparse_product
from jaxdp.models.rows import DenseRows, Rows, SparseRows

Operator = Callable[[Array], Array]

# XLA makes a loop of sweeps that each touch this many entries into one kernel, where padding is
# not vectorised. Copying into a vector with margins is then four times as fast.
_UNVECTORISED = range(16_000, 400_000)


def _diagonals(rows: SparseRows, dtype: Any) -> list[Array]:
    moves = rows.successors - jnp.arange(len(rows.successors), dtype=np.int32)[:, None, None]
    chances = (jnp.where(moves == by, rows.probabilities, 0) for by in rows.offsets or ())
    return [fused_sum(chance).astype(dtype).T for chance in chances]


def with_diagonals(rows: Rows) -> Rows:
    """The same rows, from which float32 propagators for many policies are quicker to make."""
    if not isinstance(rows, SparseRows) or rows.offsets is None:
        return rows
    if not 1 < rows.successors.shape[1] <= SHORT_AXIS:
        return rows
    return dataclasses.replace(rows, diagonals=_diagonals(rows, np.float32))


def propagator(rows: Rows, weights: Array, dtype: Any) -> Operator:
    """x ↦ weights · P x in ``dtype``, for rows of all S states and one action."""
    if isinstance(rows, DenseRows):
        matrix = (weights[:, None] * rows.probabilities[:, 0]).astype(dtype)
        return functools.partial(contract, "st,t->s", matrix)
    if isinstance(rows, SparseRows) and rows.overflow is not None:
        narrow = jax.tree.map(lambda x: x.astype(dtype) if x.dtype == weights.dtype else x, rows)
        return lambda x: weights.astype(dtype) * narrow.expect(x)[:, 0]
    if not isinstance(rows, SparseRows):
        return lambda x: (weights * rows.expect(x.astype(weights.dtype))[:, 0]).astype(dtype)
    if rows.offsets is None:
        scaled = (weights[:, None] * rows.probabilities[:, 0]).astype(dtype)
        return functools.partial(sparse_product, scaled, rows.successors[:, 0])

    # Grids and queues move by a few fixed offsets, and shifting is far cheaper than gathering.
    ready = rows.diagonals if dtype == np.float32 else None
    diagonals = [weights.astype(dtype) * d[0] for d in ready or _diagonals(rows, dtype)]
    return lambda x: sum(map(jnp.multiply, diagonals, _shifted(x, rows.offsets)))


def _shifted(x: Array, offsets: Any) -> list[Array]:
    """For each of the ascending offsets, ``x[s + offset]``, and 0 beyond the ends."""
    if len(x) * (len(offsets) + 3) not in _UNVECTORISED:
        return [lax.pad(x, np.zeros((), x.dtype), [(-by, by, 0)]) for by in offsets]
    before, after = max(-offsets[0], 0), max(offsets[-1], 0)
    parts = [jnp.zeros(before, x.dtype), x, jnp.zeros(after, x.dtype)]
    wide = lax.optimization_barrier(jnp.concatenate(parts))
    return [wide[before + by : before + by + len(x)] for by in offsets]


def costs(rows: Rows) -> tuple[float, float] | None:
    """Of one backup and of one `propagator`, in gathered entries, where row lengths mislead."""
    if isinstance(rows, DenseRows):
        return rows.probabilities.size / 4, len(rows.probabilities) ** 2 / 8
    if not isinstance(rows, SparseRows):
        return None
    states, _, width = rows.successors.shape
    if rows.overflow is not None:
        extra = 2 * rows.overflow.segments.size
        return rows.successors.size + extra, states * width + extra
    return None if rows.offsets is None else (rows.successors.size, states * len(rows.offsets) / 8)
