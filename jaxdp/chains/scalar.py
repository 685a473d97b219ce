"""Tools for loops that handle one number at a time, which XLA compiles to one CPU kernel.

The loops' bounds are data and their arrays are padded, so one program serves many models.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxdp import programs
from jaxdp.arrays import empty, in_parallel

_THREAD = 1 << 17  # copying more entries than this is worth a thread


def _inside(array: jax.Array, index: jax.Array) -> jax.Array:
    """Lengths are powers of two, so a mask spares the comparisons by which XLA clamps an index."""
    return index.astype(np.uint32) & np.uint32(len(array) - 1)


def at(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, _inside(array, index), keepdims=False)


def put(array: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(array, value, _inside(array, index), 0)


def as_one(function: Callable, *arguments: Any) -> Any:
    """A call that XLA must take for a single operation.

    XLA copies an array before writing to it, unless the write depends on every earlier read. It
    does if one such call makes the reads and returns the place to write.
    """
    results = jax.jit(function)(*arguments)
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")


def repeat(unfinished: Callable, body: Callable, carry: Any) -> Any:
    """A ``while_loop``. XLA would dispatch the operations of a larger body one by one."""
    return lax.while_loop(unfinished, functools.partial(as_one, body), carry)


def loop(first: jax.Array, last: jax.Array, body: Callable, carry: Any) -> Any:
    """A ``fori_loop`` for scalar work."""
    return repeat(lambda c: c[0] < last, lambda c: (c[0] + 1, body(*c)), (first, carry))[1]


def capacities(num_states: int, num_entries: int) -> tuple[int, int]:
    """Lengths for arrays over states and over entries, with room for a closing pointer."""
    states = max(1 << 16, 1 << num_states.bit_length())
    entries = max(1 << 20, 4 * states)
    while entries <= num_entries:
        entries *= 4
    return states, entries


def padded(length: int, dtype: type, *arrays: np.ndarray) -> list[np.ndarray]:
    """Longer copies. The padding is never touched, so it takes no memory."""

    def copy(array: np.ndarray) -> np.ndarray:
        result = empty((length,), dtype)
        result[: len(array)] = array
        return result

    return in_parallel(copy, arrays) if len(arrays[0]) > _THREAD else list(map(copy, arrays))


def run(program: Callable, *arguments: Any) -> Any:
    """Call ``program`` compiled, on the CPU and in float64, from NumPy to NumPy."""
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        results = programs.call(program, (), *jax.tree.map(np.asarray, arguments))
    return jax.tree.map(np.asarray, results)
