"""Value iteration that reads only the rows of actions that could still be best.

When the values move by δ, each lookahead moves by between γ min δ and γ max δ. An action that
trailed its state's best by more than the difference still trails, so an upper bound on it will do.
The backup is the same as if every row had been read.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, on_cpu
from jaxdp.bellman.backup import action_values
from jaxdp.bellman.bounds import centred, ranges
from jaxdp.loop import Context
from jaxdp.solvers.policy_iteration import Improvement
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import fused_argmax, fused_max, gather

# A row costs about this many times more when it is picked out than in a pass over all.
_PICKING_COST = 3
_BLOCK_ENTRIES = 1 << 18


def _row_length(process: Process) -> int:
    """0 unless the rows are stored, each in one piece and for this member alone."""
    stored = process.stored
    return stored.transitions.table_shape[2] if stored and stored.transitions.picks_rows else 0


def may_pay(process: Process) -> bool:
    """Short rows cost less to read than to find, and small tables less than to compile for."""
    length, num_actions = _row_length(process), process.num_actions
    large = length >= 128 and process.num_states * num_actions * length >= 1 << 21
    return large and num_actions >= _PICKING_COST and on_cpu()


def eliminate(context: Context, start: Improvement) -> tuple[Improvement, Array, Array]:
    """Back up until the tolerance is met, or until that stops shrinking the residual fourfold.

    Also returns the last rate, and the cost in full backups.
    """
    process, closed = context.process, context.summary.closed

    def promising(carry: tuple) -> Array:
        current, _, rate, _ = carry
        proof = current.proof
        goal = context.settings.tolerance(proof.scale, proof.rounding, process.dtype)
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


def _refreshed(process: Process, values: Array, q: Array, contends: Array) -> tuple[Array, Array]:
    """``q[S, A]`` with at least the contenders' true lookaheads, and the cost in passes."""
    table = process.stored
    assert table is not None
    rank = jnp.cumsum(contends.ravel(), dtype=np.int32)
    count, size = rank[-1], min(process.num_states, 1 + _BLOCK_ENTRIES // _row_length(process))

    def read_block(number: Array, q: Array) -> Array:
        wanted = jnp.minimum(number * size + jnp.arange(1, size + 1, dtype=np.int32), count)
        pairs = jnp.searchsorted(rank, wanted)
        expected = table.transitions.rows(pairs).expect(values)[:, 0]
        if table.terminal is not None:
            expected = jnp.where(gather(table.terminal, pairs // process.num_actions), 0, expected)
        rewards = gather(table.rewards.ravel(), pairs)
        return q.at[pairs].set(rewards + process.constants.discount * expected)

    def read_contenders() -> Array:
        return lax.fori_loop(np.int32(0), -(-count // size), read_block, q.ravel()).reshape(q.shape)

    cost = jnp.minimum(count * np.float32(_PICKING_COST / q.size), 1)
    return lax.cond(cost < 1, read_contenders, lambda: action_values(process, values)), cost
