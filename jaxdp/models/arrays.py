"""How users' arrays become the library's own, and how they are handed back."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

# A NumPy array, a JAX array or a tracer.
Array = Any
T = TypeVar("T")
R = TypeVar("R")

# XLA's CPU client adopts a buffer without copying it only at this alignment.
_ALIGNMENT = 64
_CHUNK_ENTRIES = 1 << 18
_remembered: dict[tuple, Any] = {}

with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


def tracing() -> bool:
    """Whether a JAX transformation such as ``jit``, ``vmap`` or ``grad`` is in progress."""
    return get_opaque_trace_state() != _NOT_TRACING


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*arrays: Array) -> Any:
    """``jax.numpy`` if any of the arrays is JAX's, else ``numpy``."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def precision_of(dtype: Any) -> Any:
    """A context in which JAX computes in ``dtype`` whatever its global flag says."""
    return jax.enable_x64(jax.enable_x64.value or dtype == np.float64)


def float_dtype(*fields: Any) -> np.dtype:
    """float32 if every floating-point array is that narrow, else float64.

    Lists and integers have no say. A traced float32 field settles the matter while JAX's x64
    flag is off, because the caller's transformation could not carry float64.
    """
    fields = tuple(
        jnp.asarray(x) if isinstance(x, list | tuple) and tracing() and is_traced(x) else x
        for x in fields
    )
    floats = [x for x in fields if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)]
    narrow = [x for x in floats if x.dtype.itemsize <= 4]
    if floats and len(narrow) == len(floats):
        return np.dtype(np.float32)
    if is_traced(narrow) and not jax.enable_x64.value:
        return np.dtype(np.float32)
    return np.dtype(np.float64)


def on_host(array: Array) -> Array:
    """A NumPy view of a JAX array wherever that costs no transfer; anything else as it is."""
    if array is None or isinstance(array, np.ndarray | np.generic | jax.core.Tracer):
        return array
    return np.asarray(array) if array.sharding.device_set == {_host()} else array


@functools.cache
def _host() -> Any:
    return jax.local_devices(backend="cpu")[0]


def as_array(name: str, value: Any) -> Array:
    """A numeric array, as a NumPy view wherever that costs no transfer."""
    if isinstance(value, jax.Array):
        value = on_host(value)
        if isinstance(value, jax.Array):
            return value
    elif isinstance(value, list | tuple) and is_traced(value):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        kind = type(value).__name__ if array.ndim == 0 else f"dtype {array.dtype}"
        raise ValueError(f"{name} must be an array of real numbers, not {kind}")
    return array


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array that `adopt` can hand to JAX without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def private_copy(array: Array, dtype: Any) -> Array:
    """A copy that the caller cannot change afterwards."""
    if isinstance(array, jax.Array):
        with precision_of(array.dtype):
            return array.astype(dtype)
    copy = empty(array.shape, dtype)
    if array.size <= _CHUNK_ENTRIES or not array.flags.c_contiguous:
        copy[...] = array
    else:
        source, target = array.reshape(-1), copy.reshape(-1)
        in_parallel(lambda part: np.copyto(target[part], source[part], "unsafe"), chunks(copy.size))
    return copy


def adopt(array: Array) -> Array:
    """Give JAX an array that nobody will write to again."""
    if array is None or isinstance(array, jax.Array):
        return array
    with jax.core.eval_context(), jax.enable_x64(True):
        if jax.default_backend() != "cpu":
            # It may exceed the accelerator's memory: execution moves what it needs.
            return jax.device_put(array, _host(), may_alias=True)
        return jax.device_put(array, may_alias=True)


def for_user(array: Array) -> Array:
    """float64 goes back as NumPy while x64 is off, or JAX would truncate it at the next step."""
    truncated = getattr(array, "dtype", None) == np.float64 and not jax.enable_x64.value
    if truncated and not is_traced(array) and getattr(array, "is_fully_addressable", True):
        return np.asarray(array)
    return array


def remembered(derive: Callable[..., T], *sources: Any) -> T:
    """``derive(*sources)``, kept for as long as these immutable arrays all live.

    Models that share a table then share the work, however they came by it.
    """
    if not all(isinstance(source, jax.Array) for source in sources):
        return derive(*sources)
    key = derive, *map(id, sources)
    if key not in _remembered:
        _remembered[key] = derive(*sources)
        for source in sources:
            weakref.finalize(source, _remembered.pop, key, None)
    return _remembered[key]


def chunks(count: int, entries_each: int = 1) -> list[slice]:
    """Slices of ``range(count)`` whose temporaries stay in cache."""
    size = max(1, _CHUNK_ENTRIES // max(1, entries_each))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), thread_name_prefix="jaxdp")


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """``map`` on one thread a core; NumPy and compiled JAX both release the GIL."""
    items = list(items)
    if len(items) <= 1:
        return list(map(function, items))
    # In runs, because threads that take turns wait for each other's fresh pages of memory.
    size = -(-len(items) // (4 * core_count()))
    runs = (items[start : start + size] for start in range(0, len(items), size))
    return [result for run in _pool().map(lambda r: list(map(function, r)), runs) for result in run]
