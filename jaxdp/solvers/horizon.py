"""Backward induction over a finite horizon.

It has no convergence to wait for, so it is a scan, which JAX differentiates, and not an
`Algorithm`. Its only error is rounding.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.bellman.bounds import backup_rounding, unit_roundoff
from jaxdp.models.arrays import Array
from jaxdp.models.base import MDP
from jaxdp.models.process import Block, Process, masked_rewards
from jaxdp.models.reductions import fused_argmax
from jaxdp.solvers.linear import norm
from jaxdp.solvers.loop import Arguments, default_tolerance
from jaxdp.solvers.solution import Solution, Status


def _stage(process: Process, values: Array, rewards: Array | None) -> tuple[Array, Array]:
    """A differentiable greedy backup, with ``rewards[S, A]`` in place of the model's if given."""

    def best(block: Block, rewards: Array | None) -> tuple[Array, Array]:
        if rewards is not None:
            rewards = jnp.where(jnp.isfinite(block.rewards), rewards, block.rewards)
            block = dataclasses.replace(
                block, rewards=masked_rewards(rewards, None, block.terminal)
            )
        return fused_argmax(block.lookahead(values, process.constants.discount))

    return process.map_blocks(best, rewards)


@dataclasses.dataclass(frozen=True)
class BackwardInduction:
    """Solves one member. Takes "tol", and optionally "terminal_values" and "rewards"."""

    horizon: int
    first_stage_only: bool
    widened: bool = False  # work in float64, for an answer in the model's float32

    def __call__(self, mdp: MDP, arguments: Arguments) -> Solution:
        if not self.widened:
            return self._solve(mdp.process(), arguments, mdp.dtype)
        arguments = jax.tree.map(lambda x: x.astype(np.float64), arguments)
        return self._solve(mdp.widened().process(), arguments, mdp.dtype)

    def _solve(self, process: Process, arguments: Arguments, dtype: Any) -> Solution:
        fixed = lax.stop_gradient(process)
        discount, unit = fixed.constants.discount, unit_roundoff(dtype)
        zero = jnp.zeros((), process.dtype)
        last = arguments.get("terminal_values", jnp.zeros(process.num_states, process.dtype))
        last = process.pinned(last)

        # Without the checkpoint, a gradient would store a table's worth of data for every stage.
        stage = jax.checkpoint(_stage, prevent_cse=False)

        def earlier(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
            (values, stored, size, error, worst, scale), (time, rewards) = carry, inputs
            values, policy = stage(process, values, rewards)
            before, size = size, norm(lax.stop_gradient(values))
            magnitude = jnp.maximum(size, discount * before)
            error = discount * error + backup_rounding(fixed, magnitude, 2 * magnitude)
            row = (values.astype(dtype), policy)
            stored = row if self.first_stage_only else _store(stored, row, time)
            worst, scale = jnp.maximum(worst, error), jnp.maximum(scale, size)
            return (values, stored, size, error, worst, scale), None

        stored = (last.astype(dtype), jnp.zeros(process.num_states, np.int32))
        if not self.first_stage_only:
            stored = (
                jnp.tile(stored[0], (self.horizon + 1, 1)),
                jnp.tile(stored[1], (self.horizon, 1)),
            )
        size = norm(lax.stop_gradient(last))
        carry = (last, stored, size, zero, zero, size)
        if self.horizon:
            inputs = (jnp.arange(self.horizon, dtype=np.int32), arguments.get("rewards"))
            carry = lax.scan(earlier, carry, inputs, reverse=True)[0]
        _, (values, policy), _, _, worst, scale = carry

        bound = worst * (1 + 16 * unit) + 2 * unit * scale
        default = default_tolerance(jnp.maximum(scale, fixed.constants.cancellation), bound, dtype)
        tolerance = jnp.where(jnp.isnan(arguments["tol"]), default, arguments["tol"])
        status = jnp.where(bound <= tolerance, np.int32(Status.CONVERGED), np.int32(Status.STALLED))
        valid = scale <= np.finfo(dtype).max
        status = jnp.where(valid, status, np.int32(Status.INVALID))
        return Solution(
            values=values,
            policy=policy,
            error_bound=jnp.where(valid, bound, np.inf).astype(dtype),
            iterations=jnp.int32(self.horizon),
            converged=status == Status.CONVERGED,
            status=status,
        )


def _store(tables: tuple, rows: tuple, time: Array) -> tuple:
    return jax.tree.map(
        lambda x, row: lax.dynamic_update_index_in_dim(x, row, time, 0), tables, rows
    )
