"""Reductions and gathers in the forms that XLA fuses.

XLA's CPU back end hands a plain ``sum`` or ``max`` to a library call, which first writes out
its whole operand. It leaves a reduction with any other combiner fused with its producer.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxdp.arrays import Array, on_cpu

# Axes up to this long are unrolled, so that the compiler vectorises across states.
SHORT_AXIS = 8
# XLA makes a longer reduction into a tree, and writes out its operand.
_FUSED_AXIS = 32
FULL = lax.Precision.HIGHEST


def gather(array: Array, indices: Array) -> Array:
    """``array[indices]``. An index out of range reads the nearest entry."""
    indices = jnp.asarray(indices)
    rest = tuple(range(indices.ndim, indices.ndim + array.ndim - 1))
    numbers = lax.GatherDimensionNumbers(rest, (0,), (0,))
    sizes = (1, *array.shape[1:])
    return lax.gather(array, indices[..., None], numbers, sizes, mode="promise_in_bounds")


def _fold(combine: Callable[[Array, Array], Array], identity: float, array: Array) -> Array:
    if array.shape[-1] <= SHORT_AXIS:
        return functools.reduce(combine, [array[..., k] for k in range(array.shape[-1])])
    start, axes = np.array(identity, array.dtype), (array.ndim - 1,)
    if array.shape[-1] <= _FUSED_AXIS or array.ndim == 1 or array.size <= 1 << 20:
        return lax.reduce(array, start, combine, axes)
    # The tree is quick only while its operand stays in cache. A second operand prevents it.
    operands = (array, jnp.full_like(array, identity))
    return combine(
        *lax.reduce(operands, (start, start), lambda a, b: tuple(map(combine, a, b)), axes)
    )


@jax.custom_jvp
def fused_sum(array: Array) -> Array:
    """The sum over the last axis."""
    return _fold(lambda a, b: a - (-b), 0, array)


# JAX cannot transpose a reduction with its own combiner.
fused_sum.defjvps(lambda tangent, *_: tangent.sum(-1))


def sum_in_parts(terms: Callable[[slice], Array], width: int) -> Array:
    """`fused_sum` of ``terms(slice(width))``, where ``terms`` slices its operands' last axis.

    A CPU adds the parts of a row entry by entry, which vectorises and writes nothing out. The
    operands must be stored: computing them part by part is several times slower.
    """
    if not _FUSED_AXIS < width <= SHORT_AXIS * _FUSED_AXIS or not on_cpu():
        return fused_sum(terms(slice(width)))
    whole = width - width % _FUSED_AXIS
    parts = [terms(slice(k, k + _FUSED_AXIS)) for k in range(0, whole, _FUSED_AXIS)]
    total = fused_sum(functools.reduce(jnp.add, parts))
    return total if whole == width else total + fused_sum(terms(slice(whole, width)))


@jax.custom_jvp
def fused_max(array: Array) -> Array:
    """The maximum over the last axis; NaN wins."""
    return _fold(lambda a, b: -lax.min(-a, -b), -np.inf, array)


@jax.custom_jvp
def fused_argmax(array: Array, preferred: Array | None = None) -> tuple[Array, Array]:
    """The maximum over the last axis, NaN if there is one, and its ``preferred`` or first position.

    ``jnp.argmax`` cannot be lowered for float64 inside a caller's float32 ``jit``.
    """

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        second = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1]))
        return lax.max(a[0], b[0]), lax.select(second, b[1], a[1])

    axis = array.ndim - 1
    positions = lax.broadcasted_iota(np.int32, array.shape, axis)
    if preferred is not None:
        positions = jnp.where(positions == preferred[..., None], ~positions, positions)
    start = (np.array(-np.inf, array.dtype), np.int32(array.shape[-1] - 1))
    top, position = lax.reduce((array, positions), start, better, (axis,))
    return top, position if preferred is None else lax.max(position, ~position)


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


@jax.custom_jvp
def sparse_product(weights: Array, indices: Array, vector: Array) -> Array:
    """The sum of ``weights * vector[indices]`` over the last axis."""
    if weights.ndim == 3 and len(weights) == 1:
        # Unrolled, one state's row is many tiny operations, and up to 40 times slower. A plain
        # sum could become a library call, which one kernel cannot hold.
        terms = weights * gather(vector, indices)
        return lax.reduce(terms, np.zeros((), terms.dtype), lambda a, b: a - (-b), (2,))
    if weights.ndim == 2 and weights.shape[1] > _FUSED_AXIS:  # the stored rows of one policy
        width = weights.shape[1]
        return sum_in_parts(lambda k: weights[:, k] * gather(vector, indices[:, k]), width)
    # An accelerator would launch a kernel for each slice of a table that members share.
    if weights.shape[-1] > 2 * SHORT_AXIS or not on_cpu():
        return fused_sum(weights * gather(vector, indices))
    # Slicing the operands, and not the product, keeps XLA from writing the product out.
    terms = (weights[..., k] * gather(vector, indices[..., k]) for k in range(weights.shape[-1]))
    return functools.reduce(jnp.add, terms)


@functools.partial(sparse_product.defjvp, symbolic_zeros=True)
def _not_unrolled(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """So that the transpose is one scatter, which reads the weights once."""
    weights, indices, vector = primals
    factors = (tangents[0], vector), (weights, tangents[2])
    moving = (pair for pair in factors if not any(isinstance(x, SymbolicZero) for x in pair))
    return sparse_product(*primals), sum((w * gather(v, indices)).sum(-1) for w, v in moving)


def contract(subscripts: str, *operands: Array) -> Array:
    """``einsum`` at full precision.

    An accelerator must be asked for it. A CPU always has it, and asking stops JAX 0.12 from
    vectorising.
    """
    einsum = functools.partial(jnp.einsum, subscripts)
    return lax.platform_dependent(
        *operands,
        cpu=functools.partial(einsum, precision=lax.Precision.DEFAULT),
        default=functools.partial(einsum, precision=FULL),
    )


def choose(array: Array, actions: Array) -> Array:
    """``array[i, actions[i]]`` for each ``i``, keeping an action axis of length 1."""
    if array.shape[1] == 1:
        return array
    states, num_actions, *rest = array.shape
    rows = jnp.arange(states, dtype=np.int64 if states * num_actions >= 2**31 else np.int32)
    return gather(array.reshape(-1, *rest), rows * num_actions + actions)[:, None]


def is_positive(probabilities: Array) -> Array:
    """Also for subnormal numbers, which XLA's comparisons take for 0."""
    bits = np.int64 if probabilities.dtype == np.float64 else np.int32
    return lax.bitcast_convert_type(probabilities, bits) > 0


def norm(vector: Array) -> Array:
    return fused_max(abs(vector))
