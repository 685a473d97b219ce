"""Rows of probabilities and of successors, checked and copied in one pass."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models.arrays import Array, chunks, empty, in_parallel, is_traced
from jaxdp.models.reductions import fused_sum
from jaxdp.models.validation import COMPLETE, INVALID, classify_rows


class Normalised(NamedTuple):
    probabilities: Array  # [..., S, A, K]: complete rows sum to 1, invalid ones are zero
    kinds: Array | None  # [..., S, A], or None if all are known to be complete and must be so
    terms: Array  # [...]: the most non-zero entries in a row


def normalise(rows: Array, dtype: Any, episodic: bool) -> Normalised:
    """A private copy of ``rows[..., S, A, K]``, with what each row is."""
    if isinstance(rows, jax.Array):
        probabilities, kinds = _normalise_on_device(rows, dtype, episodic, rows.dtype)
        kinds = kinds if episodic else unless_zero(kinds)
        return Normalised(probabilities, kinds, np.int32(rows.shape[-1]))

    width = rows.shape[-1]
    copy = empty(rows.shape, dtype)
    target = copy.reshape(-1, width)
    if rows.flags.c_contiguous or rows.dtype.itemsize > copy.itemsize:
        source = rows.reshape(-1, width)
    else:
        copy[...] = rows
        source = target
    kinds = empty(target.shape[:1], np.int8)
    terms = np.empty(len(target), np.min_scalar_type(width))

    def work(part: slice) -> None:
        with np.errstate(all="ignore"):
            block = target[part]
            block[...] = source[part]
            exact = source[part] if source.dtype.itemsize > block.itemsize else block
            lowest = exact.min()
            terms[part] = count = width if lowest > 0 else row_sums(exact > 0, terms.dtype)
            mass = row_sums(exact)
            if lowest >= 0 and exact is block and not _off(mass, block).any():
                kinds[part] = COMPLETE
                return
            sound = np.True_ if lowest >= 0 else (exact >= 0).all(-1)
            kinds[part] = kind = classify_rows(mass, sound, count * 1.0, episodic, rows.dtype)
            block[kind == INVALID] = 0
            _rescale(block, mass, kind == COMPLETE)

    in_parallel(work, chunks(len(target), width))
    most = terms.reshape(*rows.shape[:-3], -1).max(-1).astype(np.int32)
    kinds = kinds.reshape(rows.shape[:-1])
    return Normalised(copy, kinds if episodic else unless_zero(kinds), most)


def unless_zero(flags: Array) -> Array | None:
    """None if the flags are known to be all zero, which spares their memory and their checks."""
    found = flags.any()
    return flags if is_traced(found) or found else None


def row_sums(block: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
    if block.dtype == bool:
        block = block.view(np.uint8)
    # ``sum`` adds pairwise, which long rows need, but is slow to start on each short one.
    if block.shape[-1] > 128:
        return block.sum(-1, dtype=dtype)
    return np.einsum("ij->i", block, dtype=dtype, casting="unsafe")


def _off(mass: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Whether dividing by the mass would do more than round the row in another way."""
    roundings = min(block.shape[-1] - 1, 2 if block.dtype == np.float64 else 1)
    return ~(abs(mass - 1) <= roundings * float(np.finfo(block.dtype).eps))


def _rescale(block: np.ndarray, mass: np.ndarray, complete: np.ndarray) -> None:
    """Stop only at a fixed point, so that rebuilding a model from its arrays changes no bit."""
    for _ in range(4):
        off = np.flatnonzero(complete & _off(mass, block))
        if not off.size:
            return
        block[off] = scaled = block[off] / mass[off, None]
        mass[off] = row_sums(scaled.astype(block.dtype, copy=False))


def normalise_in_jax(rows: Array, dtype: Any, episodic: bool, source: Any) -> tuple[Array, Array]:
    """The probabilities and kinds of `normalise`, for ``rows[..., K]`` once of type ``source``."""
    if source == np.float64:
        source = dtype
    rows = rows.astype(dtype)
    fixed = jax.lax.stop_gradient(rows)
    if rows.shape[-1] <= 32:
        mass, sound = fused_sum(jnp.where(fixed >= 0, fixed, jnp.nan)), True
    else:  # added pairwise, or the rounding would exceed what is forgiven
        mass, sound = fixed.sum(-1), fixed.min(-1) >= 0
    # Counting costs a pass, and matters only in telling a tiny leak from rounding.
    terms = fused_sum((fixed > 0).astype(dtype)) if episodic else rows.shape[-1]
    kinds = classify_rows(mass, sound, terms, episodic, source)
    scaled = rows / jnp.where(kinds == COMPLETE, mass, 1)[..., None]
    return jnp.where((kinds == INVALID)[..., None], 0, scaled), kinds


_normalise_on_device = jax.jit(normalise_in_jax, static_argnums=(1, 2, 3))


def is_state(numbers: Array, num_states: int) -> Array:
    known = (numbers >= 0) & (numbers <= _last_state(numbers.dtype, num_states))
    return known if numbers.dtype.kind in "iub" else known & (numbers == numbers.round())


def _last_state(dtype: np.dtype, num_states: int) -> int:
    """JAX wraps a constant round to a narrow integer type before it compares."""
    return min(num_states - 1, np.iinfo(dtype).max) if dtype.kind in "iu" else num_states - 1


def clamp_successors(successors: Array, num_states: int) -> tuple[Array, Array | None]:
    """A private int32 copy in which all that is no state became 0, and a mask of those places."""
    if isinstance(successors, jax.Array):
        known = is_state(successors, num_states)
        return jnp.where(known, successors, 0).astype(np.int32), unless_zero(~known)

    copy = empty(successors.shape, np.int32)
    source, target = successors.reshape(-1), copy.reshape(-1)
    unknown = np.zeros(source.shape, bool)  # takes no memory until it is written

    def work(part: slice) -> bool:
        block = source[part]
        if block.dtype.kind in "iub" and block.min() >= 0 and block.max() < num_states:
            target[part] = block
            return False
        with np.errstate(invalid="ignore"):
            known = is_state(block, num_states)
        target[part], unknown[part] = np.where(known, block, 0), ~known
        return not known.all()

    found = any(in_parallel(work, chunks(source.size)))
    return copy, unknown.reshape(copy.shape) if found else None
