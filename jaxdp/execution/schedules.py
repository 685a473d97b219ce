"""The orders in which a function of one member can be run over a batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.execution.batch import Batch
from jaxdp.models.arrays import Array, core_count, in_parallel, precision_of

# About ten milliseconds of solving: enough to hide a dispatch, and little to wait for at the end.
_CHUNK_ENTRIES = 1 << 21

_jit = functools.partial(jax.jit, static_argnums=0)


@_jit
def alone(function: Callable, batch: Batch) -> Any:
    """A batch without batch axes."""
    return function(*batch.operands)


@_jit
def together(function: Callable, batch: Batch, members: Array) -> Any:
    """``vmap``: all members take each step at once, until the slowest has ended."""
    return jax.vmap(lambda number: function(*batch.member(number)))(members)


@_jit
def in_turn(function: Callable, batch: Batch, members: Array, count: Array) -> Any:
    """The first ``count`` members one after another, so that each stays in cache until it ends."""
    solve = jax.jit(lambda number: function(*batch.member(number)))

    def store(slot: Array, results: Any) -> Any:
        write = functools.partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return jax.tree.map(write, results, solve(members[slot]))

    shapes = jax.eval_shape(solve, members[0])
    blank = jax.tree.map(lambda x: jnp.zeros((len(members), *x.shape), x.dtype), shapes)
    return lax.fori_loop(np.int32(0), count, store, blank)


def vectorises(batch: Batch) -> bool:
    return jax.default_backend() != "cpu" or batch.mdp.shares_dense_dynamics


def in_one_program(function: Callable, batch: Batch) -> Any:
    """All members, inside the caller's transformation."""
    members = jnp.arange(batch.size, dtype=np.int32)
    if vectorises(batch):
        return together(function, batch, members)
    return in_turn(function, batch, members, np.int32(batch.size))


def from_host(function: Callable, batch: Batch, members: np.ndarray) -> Any:
    """Some members of a concrete batch, as NumPy arrays, in chunks on every core."""
    mdp, vectorised = batch.mdp, vectorises(batch)
    if vectorised:
        size = batch.size
    else:
        size = min(-(-batch.size // (4 * core_count())), 1 + _CHUNK_ENTRIES // mdp.sweep_entries)
    x64 = jax.config.jax_enable_x64

    def run(start: int) -> Any:
        chunk = members[start : start + size]
        padded = np.resize(chunk, size).astype(np.int32)
        # JAX's settings belong to the thread.
        with jax.enable_x64(x64), precision_of(mdp.dtype):
            if vectorised:
                results = together(function, batch, padded)
            else:
                results = in_turn(function, batch, padded, np.int32(len(chunk)))
        return jax.tree.map(lambda x: np.asarray(x)[: len(chunk)], results)

    parts = in_parallel(run, range(0, len(members), size))
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)
