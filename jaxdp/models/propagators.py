"""A Markov chain's rows, laid out once to be applied many times.

The result only steers a solver towards the answer and never enters a proof, so it may be narrower
than the model.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.models.arrays import Array
from jaxdp.models.reductions import fused_sum, gather
from jaxdp.models.rows import FULL, DenseRows, Rows, SparseRows

Operator = Callable[[Array], Array]


def propagator(rows: Rows, weights: Array, dtype: Any) -> Operator:
    """x ↦ weights · P x in ``dtype``, for rows of all S states and one action."""
    if isinstance(rows, DenseRows):
        matrix = (weights[:, None] * rows.probabilities[:, 0]).astype(dtype)
        return lambda x: jnp.dot(matrix, x, precision=FULL)
    if not isinstance(rows, SparseRows) or rows.overflow is not None:
        return lambda x: (weights * rows.expect(x.astype(weights.dtype))[:, 0]).astype(dtype)

    successors = rows.successors[:, 0]
    scaled = (weights[:, None] * rows.probabilities[:, 0]).astype(dtype)
    if rows.offsets is None:
        return lambda x: fused_sum(scaled * gather(x, successors))

    # Grids and queues move by a few fixed offsets, and shifting is far cheaper than gathering.
    moves = successors - jnp.arange(len(successors), dtype=np.int32)[:, None]
    diagonals = {by: fused_sum(jnp.where(moves == by, scaled, 0)) for by in rows.offsets}
    zero = np.zeros((), dtype)
    return lambda x: sum(d * lax.pad(x, zero, [(-by, by, 0)]) for by, d in diagonals.items())


def contiguous_cost(rows: Rows) -> float | None:
    """What a `propagator` costs, in gathered entries, if it needs no gather."""
    if isinstance(rows, DenseRows):
        return len(rows.probabilities) ** 2 / 8
    if isinstance(rows, SparseRows) and rows.offsets is not None:
        return len(rows.successors) * len(rows.offsets) / 8
    return None
