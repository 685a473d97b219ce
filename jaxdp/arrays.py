"""How users' arrays become the library's own, and how they are handed back."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

#: Models are built and checked with NumPy wherever their arrays lie on the host.
type Array = jax.Array | np.ndarray
#: What users may pass for an array: one of those, a number or nested lists.
type ArrayLike = jax.typing.ArrayLike | Sequence[Any]
#: Arrays in any nest of containers that JAX knows.
type PyTree = Any
#: Whatever NumPy takes for a type of number.
type DType = np.dtype | type

# XLA's CPU client adopts a buffer without copying it only at this alignment.
_ALIGNMENT = 64
_CHUNK_ENTRIES = 1 << 18
_remembered: dict[tuple, Any] = {}
# The process in which JAX first started its threads for this library.
_owner: list[int] = []

with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


def tracing() -> bool:
    """Whether a JAX transformation such as ``jit``, ``vmap`` or ``grad`` is in progress."""
    return get_opaque_trace_state() != _NOT_TRACING


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*arrays: Any) -> Any:
    """``jax.numpy`` if any of the arrays is JAX's, else ``numpy``."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def precision_of(dtype: DType) -> Any:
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


def refuse_after_fork() -> None:
    """Threads do not survive a fork, so JAX would wait for them for ever."""
    if not _owner:
        _owner.append(os.getpid())
    elif _owner[0] != os.getpid():
        raise RuntimeError(
            "this process was forked from one that had already used jaxdp, and JAX cannot run in "
            "it; start workers with multiprocessing.get_context('spawn')"
        )


def default_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_cpu() -> bool:
    """Whether what is being traced will run on a CPU. The runtime traces under its device."""
    return default_device().platform == "cpu"


@functools.cache
def _host() -> Any:
    """The CPU, unless ``JAX_PLATFORMS`` leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def on_host(array: Any) -> Any:
    """A NumPy view of a JAX array wherever that costs no transfer; anything else as it is."""
    if array is None or isinstance(array, np.ndarray | np.generic | jax.core.Tracer):
        return array
    return np.asarray(array) if array.sharding.device_set == {_host()} else array


def on_device(array: Any) -> bool:
    """Whether NumPy could see it only after a transfer."""
    return isinstance(on_host(array), jax.Array)


def _is_masked(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and np.ndim(value[0]) > 0 and any(map(_is_masked, value))
    return isinstance(value, np.ndarray) and hasattr(value, "mask") and np.any(value.mask)


def as_array(name: str, value: Any) -> Array:
    """A numeric array, as a NumPy view wherever that costs no transfer."""
    refuse_after_fork()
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
    if array is not value and _is_masked(value):
        raise ValueError(
            f"{name} has masked entries, which could mean several things; say what they are with "
            ".filled(value), such as 0 for a probability or -np.inf for a forbidden action's reward"
        )
    return array


def misalignment(array: np.ndarray) -> int:
    """How many entries lie before the first address from which XLA could adopt the array."""
    return -array.ctypes.data % _ALIGNMENT // array.itemsize


def empty(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """An array that `adopt` can hand to JAX without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = misalignment(memory)
    return memory[start : start + size].view(dtype).reshape(shape)


def private_copy(array: Array, dtype: DType, copy: bool = True) -> Array:
    """A copy that the caller cannot change afterwards, or without ``copy`` the array if it fits."""
    if isinstance(array, jax.Array):
        if array.dtype == dtype and not array.weak_type:
            return array
        with precision_of(array.dtype):
            return array.astype(dtype)
    if not copy and array.dtype == dtype:
        return array
    private = empty(array.shape, dtype)
    if array.size <= _CHUNK_ENTRIES or not array.flags.c_contiguous:
        private[...] = array
    else:
        source, target = array.reshape(-1), private.reshape(-1)
        in_parallel(lambda at: np.copyto(target[at], source[at], "unsafe"), chunks(private.size))
    return private


def adopt(array: Any) -> Any:
    """Give JAX an array that nobody will write to again.

    It stays on the host, as it may exceed an accelerator's memory, but is not committed there:
    JAX moves it to whichever device computes with it.
    """
    if array is None or isinstance(array, jax.Array):
        return array
    refuse_after_fork()
    if not array.shape:
        return _scalar(array.dtype, array.tobytes())
    if array.size > _CHUNK_ENTRIES and misalignment(array):  # JAX would copy it on one core
        array = private_copy(array, array.dtype)
    return _put(array)


@functools.lru_cache(256)
def _scalar(dtype: np.dtype, data: bytes, device: jax.Device | None = None) -> jax.Array:
    """A loop over small models would spend a third of its time handing JAX the same scalars."""
    return _put(np.frombuffer(data, dtype).reshape(()), device)


def _put(array: np.ndarray, device: jax.Device | None = None) -> jax.Array:
    """Committed to ``device``, or else on the host and free to move."""
    with (
        jax.core.eval_context(),
        jax.enable_x64(True),
        jax.default_device(_host() or default_device()),
    ):
        return jax.device_put(array, device, may_alias=True)


def moved[T](tree: T, device: jax.Device) -> T:
    """With every array committed to ``device``. A transfer takes longer than a small sweep."""
    leaves, structure = jax.tree.flatten(tree)
    away = {}
    for place, leaf in enumerate(leaves):
        if getattr(leaf, "committed", False) and leaf.sharding.device_set == {device}:
            continue
        if leaf.shape or on_device(leaf):
            away[place] = leaf
        else:
            leaves[place] = _scalar(leaf.dtype, on_host(leaf).tobytes(), device)
    if away:
        for place, leaf in jax.device_put(away, device, may_alias=True).items():
            leaves[place] = leaf
    return jax.tree.unflatten(structure, leaves)


def for_user(array: Any) -> Any:
    """float64 goes back as NumPy while x64 is off, or JAX would truncate it at the next step."""
    truncated = getattr(array, "dtype", None) == np.float64 and not jax.enable_x64.value
    if truncated and not is_traced(array) and getattr(array, "is_fully_addressable", True):
        return np.asarray(array)
    return array


def as_returned(results: PyTree) -> Any:
    """JAX arrays, unless JAX would truncate float64 at the caller's next step: then NumPy."""
    leaves, structure = jax.tree.flatten(results)
    if is_traced(leaves):
        return results
    wide = [x for x in leaves if x.dtype == np.float64]
    truncated = wide and not jax.enable_x64.value
    to_numpy = truncated and getattr(wide[0], "is_fully_addressable", True)
    return jax.tree.unflatten(structure, map(np.asarray if to_numpy else adopt, leaves))


def remembered[T](derive: Callable[..., T], *sources: Any) -> T:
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


def in_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """``map`` on one thread a core; NumPy and compiled JAX both release the GIL."""
    items = list(items)
    if len(items) <= 1:
        return list(map(function, items))
    # In runs, because threads that take turns wait for each other's fresh pages of memory.
    size = -(-len(items) // (4 * core_count()))
    runs = (items[start : start + size] for start in range(0, len(items), size))
    return [result for run in _pool().map(lambda r: list(map(function, r)), runs) for result in run]
