"""Value iteration that reads only the rows of actions that could still be best.

When the values move by δ, each lookahead moves by between γ min δ and γ max δ. An action that
trailed its state's best by more than the difference still trails, so an upper bound on it will do.
The backup is the same as if every row had been read.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.bellman.backup import action_values
from jaxdp.bellman.bounds import centred, ranges
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process, TableProcess
from jaxdp.models.reductions import fused_argmax, fused_max
from jaxdp.models.rows import DenseRows, SparseRows
from jaxdp.solvers.discounted import Context
from jaxdp.solvers.loop import tolerance_for
from jaxdp.solvers.policy_iteration import Improvement

# A row costs about this many times more when it is picked out than in a pass over all.
_PICKING_COST = 3
_BLOCK_ENTRIES = 1 << 18


def _row_length(process: Process) -> int:
    """0 unless the rows are stored, each in one piece and for this member alone."""
    rows = process.table.rows if type(process) is TableProcess else None
    if isinstance(rows, DenseRows) or (isinstance(rows, SparseRows) and rows.overflow is None):
        return rows.probabilities.shape[-1]
    return 0


def may_pay(process: Process) -> bool:
    """Short rows cost less to read than to find, and small tables less than to compile for."""
    length, num_actions = _row_length(process), process.num_actions
    large = length >= 128 and process.num_states * num_actions * length >= 1 << 21
    return large and num_actions >= _PICKING_COST and jax.default_backend() == "cpu"


def eliminate(context: Context, start: Improvement) -> tuple[Improvement, Array, Array]:
    """Back up until the tolerance is met, or until that stops shrinking the residual fourfold.

    Also returns the last rate, and the cost in full backups.
    """
    process, closed = context.process, context.outline.closed
    assert isinstance(process, TableProcess)

    def promising(carry: tuple) -> Array:
        current, _, rate, _ = carry
        proof = current.proof
        goal = tolerance_for(context.arguments, proof.scale, proof.rounding, process.dtype)
        return (rate == 0) | (rate < 0.25) & (proof.error + proof.rounding > 0.9 * goal)

    def back_up(carry: tuple) -> tuple:
        old, q, _, spent = carry
        values = centred(process, closed, old.backed_up, old.proof.level)
        (moved,) = ranges(process, closed, values - old.values)
        # Ample for the rounding of the old lookaheads, the new ones and these sums.
        margin = 8 * old.proof.rounding * process.constants.complement
        ceilings = q + (process.constants.discount * moved.high + margin)
        floors = fused_max(q) + (process.constants.discount * moved.low - margin)
        q, cost = _refreshed(process, values, ceilings, ceilings >= floors[:, None])
        new = Improvement.of(context, values, *fused_argmax(q))
        rate = jnp.float32(new.residual(context) / old.residual(context))
        return new, q, jnp.nan_to_num(rate, nan=1).clip(0.01, 0.9), spent + cost

    # All actions start tied, so the first backup reads them all.
    tied, zero = jnp.zeros((process.num_states, process.num_actions), process.dtype), np.float32(0)
    current, _, rate, spent = lax.while_loop(promising, back_up, (start, tied, zero, zero))
    return current, rate, spent


def _refreshed(
    process: TableProcess, values: Array, q: Array, contends: Array
) -> tuple[Array, Array]:
    """``q[S, A]`` with at least the contenders' true lookaheads, and the cost in passes."""
    rank = jnp.cumsum(contends.ravel(), dtype=np.int32)
    count, size = rank[-1], min(process.num_states, 1 + _BLOCK_ENTRIES // _row_length(process))

    def read_block(number: Array, q: Array) -> Array:
        wanted = jnp.minimum(number * size + jnp.arange(1, size + 1, dtype=np.int32), count)
        pairs = jnp.searchsorted(rank, wanted)
        block = process.table.pairs(pairs)
        return q.at[pairs].set(block.lookahead(values, process.constants.discount)[:, 0])

    def read_contenders() -> Array:
        return lax.fori_loop(np.int32(0), -(-count // size), read_block, q.ravel()).reshape(q.shape)

    cost = jnp.minimum(count * np.float32(_PICKING_COST / q.size), 1)
    return lax.cond(cost < 1, read_contenders, lambda: action_values(process, values)), cost
