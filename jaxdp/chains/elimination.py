"""Expected visits in a small chain, by elimination that never subtracts.

This is the idea of Grassmann, Taksar and Heyman: a pivot 1 - Q[k, k] is the sum of the ways out
of k. Every entry of the result then has a small relative error, however slowly the chain mixes.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array
from jaxdp.transitions.reductions import contract

_BLOCK = 64


def expected_visits(moves: Array, exits: Array) -> Array:
    """``(I - moves)⁻¹`` for ``moves[n, n]`` whose rows fall short of 1 by ``exits[n]``."""
    count = exits.size
    if count == 1:
        return 1 / exits[:, None]
    size = _BLOCK if count > _BLOCK else 1
    padding = -count % size
    states = jnp.arange(count + padding, dtype=np.int32)

    def eliminate(number: Array, system: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, exits = system
        at = number.astype(np.int32) * size  # int64 cannot be vmapped inside a float32 `jit`
        rows = lax.dynamic_slice_in_dim(matrix, at, size, 0)
        columns = lax.dynamic_slice_in_dim(matrix, at, size, 1)
        own_exits = lax.dynamic_slice_in_dim(exits, at, size)
        onward = jnp.where(states >= at + size, rows, 0).sum(1)
        within = expected_visits(lax.dynamic_slice_in_dim(rows, at, size, 1), own_exits + onward)
        arrivals = contract("ij,jk->ik", columns, within)
        arrivals = lax.dynamic_update_slice_in_dim(arrivals, within, at, 0)
        kept = jnp.where((states // size == number)[:, None], 0, matrix)
        matrix = kept + contract("ij,jk->ik", arrivals, rows)
        exits += contract("ij,j->i", arrivals, own_exits)
        return lax.dynamic_update_slice_in_dim(matrix, arrivals, at, 1), exits

    system = jnp.pad(moves, (0, padding)), jnp.pad(exits, (0, padding), constant_values=1)
    visits, _ = lax.fori_loop(np.int32(0), np.int32(states.size // size), eliminate, system)
    return visits[:count, :count]
