"""Reductions and gathers in the forms that XLA fuses.

XLA's CPU back end hands a plain ``sum`` or ``max`` to a library call, which first writes out
its whole operand. It leaves a reduction with any other combiner fused with its producer.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxdp.models.arrays import Array

T = TypeVar("T")

# Axes up to this long are unrolled, so that the compiler vectorises across states.
SHORT_AXIS = 8


def gather(array: Array, indices: Array) -> Array:
    """``array[indices]`` for indices known to be in range."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _fold(combine: Callable[[Array, Array], Array], identity: float, array: Array) -> Array:
    if array.shape[-1] <= SHORT_AXIS:
        return functools.reduce(combine, [array[..., k] for k in range(array.shape[-1])])
    return lax.reduce(array, np.array(identity, array.dtype), combine, (array.ndim - 1,))


@jax.custom_jvp
def fused_sum(array: Array) -> Array:
    """The sum over the last axis."""
    return _fold(lambda a, b: a - (-b), 0, array)


# JAX cannot transpose a reduction with its own combiner.
fused_sum.defjvps(lambda tangent, *_: tangent.sum(-1))


@jax.custom_jvp
def fused_max(array: Array) -> Array:
    """The maximum over the last axis; NaN wins."""
    return _fold(lambda a, b: -lax.min(-a, -b), -np.inf, array)


@jax.custom_jvp
def fused_argmax(array: Array, by: Array | None = None) -> tuple[Array, Array]:
    """The maximum over the last axis, NaN if there is one, and its first position.

    With ``by``, the position is that of its maximum instead. ``jnp.argmax`` cannot be lowered for
    float64 inside a caller's float32 ``jit``.
    """

    def better(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        second = (b[-1] > a[-1]) | ((b[-1] == a[-1]) & (b[0] < a[0]))
        return lax.select(second, b[0], a[0]), *map(lax.max, a[1:], b[1:])

    axis, arrays = array.ndim - 1, (array,) if by is None else (array, by)
    positions = lax.broadcasted_iota(np.int32, array.shape, axis)
    start = (np.int32(array.shape[-1] - 1), *(np.array(-np.inf, x.dtype) for x in arrays))
    position, top, *_ = lax.reduce((positions, *arrays), start, better, (axis,))
    return top, position


@fused_argmax.defjvp
def _follow_chosen(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    top, position = fused_argmax(*primals)
    chosen = position[..., None] == jnp.arange(primals[0].shape[-1], dtype=np.int32)
    moved = jnp.where(chosen, tangents[0], 0).sum(-1)
    return (top, position), (moved, np.zeros(position.shape, jax.dtypes.float0))


fused_max.defjvp(lambda *at: tuple(pair[0] for pair in _follow_chosen(*at)))


def extremes(*arrays: Array) -> tuple[Array, ...]:
    """The maximum of each of several vectors, in one pass; NaN wins."""
    start = tuple(np.array(-np.inf, array.dtype) for array in arrays)
    return lax.reduce(arrays, start, lambda a, b: tuple(map(lax.max, a, b)), (0,))


def choose(array: Array, actions: Array) -> Array:
    """``array[i, actions[i]]`` for each ``i``, keeping an action axis of length 1."""
    if array.shape[1] == 1:
        return array
    states, num_actions, *rest = array.shape
    rows = jnp.arange(states, dtype=np.int64 if states * num_actions >= 2**31 else np.int32)
    return gather(array.reshape(-1, *rest), rows * num_actions + actions)[:, None]


def as_one_kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Have XLA compile ``function``, loops included, into one single-threaded CPU kernel.

    Otherwise each operation of each trip is dispatched apart, which dwarfs a few nanoseconds of
    work. It cannot hold a scatter, a sort or a LAPACK call.
    """

    def marked(*operands: Any) -> T:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)

        @jax.jit
        def kernel(constants: list[Array], inputs: list[Array]) -> tuple[list[Array], list[Array]]:
            # XLA aborts the process if such a kernel has an operand that nothing reads.
            touched = [x.ravel()[:1] for x in constants + inputs]
            return jax.core.eval_jaxpr(traced.jaxpr, constants, *inputs), touched

        results = kernel(list(traced.consts), jax.tree.leaves(operands))
        results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.structure(shapes).unflatten(lax.optimization_barrier(results)[0])

    return marked if jax.default_backend() == "cpu" else function
