"""Solving x = b + γ P x directly for a long chain that moves only a few states at a time.

Any iteration needs as many sweeps as it takes steps to cross such a chain, as in a long queue.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.chains.linear import SMALL_STATES
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import contract
from jaxdp.transitions.stencil import Stencil

# Smaller blocks only add overhead, and the work for each state grows as the square of a block.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 8, 32
# States times block size. Each takes about five numbers of memory.
_MOST_ENTRIES = 1 << 24


def block_size(chain: Process) -> int | None:
    """A size of blocks in which the chain's matrix is tridiagonal, if that pays."""
    rows: object = chain.stored and chain.stored.transitions
    while hasattr(rows, "parts"):  # scaling and mixing add no moves
        rows = rows.parts
    if not isinstance(rows, Stencil) or chain.num_states <= SMALL_STATES:
        return None
    reach = max(map(abs, rows.offsets))
    size = 1 if reach <= 1 else max(_SMALLEST_BLOCK, reach)
    return size if size <= _LARGEST_BLOCK and size * chain.num_states <= _MOST_ENTRIES else None


def solve_banded(chain: Process, size: int, rhs: Array) -> Array:
    """By block elimination, which needs no pivoting between blocks as γ P is substochastic."""
    assert chain.stored is not None
    successors, chances = (table[:, 0] for table in chain.stored.transitions.outcomes())
    chances = chain.zero_terminal(chain.constants.discount * chances.T).T
    states, count = chain.states()[:, None], -(-len(rhs) // size)
    columns = successors - (states // size - 1) * size
    band = (
        jnp.zeros((count * size, 3 * size), rhs.dtype).at[states, columns].add(chances, mode="drop")
    )
    if size == 1:  # a birth-death chain
        diagonals = -band[:, 0], 1 - band[:, 1], -band[:, 2]
        return lax.linalg.tridiagonal_solve(*diagonals, rhs[:, None])[:, 0]
    parts = jnp.pad(rhs, (0, count * size - len(rhs))).reshape(count, size, 1)

    def eliminate(before: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        """``[M | c]`` such that this block's x is M times the next block's, plus c."""
        (back, within, onward), part = jnp.split(own[0], 3, 1), own[1]
        returning = contract("st,tu->su", back, before)
        system = np.eye(size, dtype=rhs.dtype) - within - returning[:, :-1]
        solved = jnp.linalg.solve(system, jnp.hstack([onward, part + returning[:, -1:]]))
        return solved, solved

    def substitute(after: Array, solved: Array) -> tuple[Array, Array]:
        x = contract("st,t->s", solved[:, :-1], after) + solved[:, -1]
        return x, x

    first = jnp.zeros((size, size + 1), rhs.dtype)
    solved = lax.scan(eliminate, first, (band.reshape(count, size, -1), parts))[1]
    return lax.scan(substitute, first[:, 0], solved, reverse=True)[1].reshape(-1)[: len(rhs)]
