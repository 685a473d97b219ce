"""Rows of probabilities and of successors, checked and copied in one pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, DType, chunks, empty, in_parallel, is_traced
from jaxdp.models.rounding import remainder_error, written_error
from jaxdp.models.validation import COMPLETE, INVALID, classify_rows
from jaxdp.transitions.listing import Listing
from jaxdp.transitions.reductions import fused_sum, is_positive

# However many rounded entries a row has, missing 1 by more than this is taken for a mistake.
_MOST_ROUNDING = 0.05


class Normalised(NamedTuple):
    probabilities: Array  # complete rows sum to 1, invalid ones are zero
    kinds: Array | None  # of each row, or None if all are known to be complete and must be so
    terms: Array  # [...]: the most non-zero entries in a row


class Reading(NamedTuple):
    """How the user asked for rows to be read."""

    dtype: np.dtype
    episodic: bool = False
    normalize: bool = False
    copy: bool = True


def normalise(rows: Array, reading: Reading) -> Normalised:
    """A private copy of ``rows[..., S, A, K]``, with what each row is."""
    dtype, episodic, normalize, _ = reading
    if isinstance(rows, jax.Array):
        stored, kinds, most = _normalise_table(rows, dtype, episodic, normalize)
        doubtful = (
            not is_traced(kinds, rows) and rows.is_fully_addressable and (kinds == INVALID).any()
        )
        if not doubtful or not _explained_by_digits(rows, kinds):
            return Normalised(stored, kinds if episodic else unless_zero(kinds), most)
        rows = np.asarray(rows)

    width = rows.shape[-1]
    borrow = not reading.copy and rows.dtype == dtype and rows.flags.c_contiguous
    copy = rows if borrow else empty(rows.shape, dtype)
    target = source = copy.reshape(-1, width)
    if rows.flags.c_contiguous or rows.dtype.itemsize > copy.itemsize:
        source = rows.reshape(-1, width)
    else:
        copy[...] = rows
    kinds = empty(target.shape[:1], np.int8)
    terms = np.empty(len(target), np.min_scalar_type(width))

    def work(part: slice) -> bool:
        """False if the caller's own rows would have to be changed."""
        with np.errstate(all="ignore"):
            block = target[part]
            if not borrow:
                block[...] = source[part]
            exact = source[part] if source.dtype.itemsize > block.itemsize else block
            lowest = exact.min()
            terms[part] = count = width if lowest > 0 else row_sums(exact > 0, terms.dtype)
            mass = row_sums(exact)
            if lowest >= 0 and exact is block and not _off(mass, block, count).any():
                kinds[part] = COMPLETE
                return True
            if borrow:
                return False
            sound = np.True_
            if not lowest >= 0:
                sound = (exact >= -remainder_error(rows.dtype)).all(-1)
                np.maximum(block, 0, out=block)
            kind = classify_rows(mass, sound, count * 1.0, episodic, rows.dtype)
            _forgive(kind, mass, sound, reading, lambda at: written_error(source[part][at]).sum(-1))
            kinds[part], block[kind == INVALID] = kind, 0
            _rescale(block, mass, kind == COMPLETE, count)
            return True

    if not all(in_parallel(work, chunks(len(target), width))):
        return normalise(rows, reading._replace(copy=True))
    most = terms.reshape(*rows.shape[:-3], -1).max(-1).astype(np.int32)
    kinds = kinds.reshape(rows.shape[:-1])
    return Normalised(copy, kinds if episodic else unless_zero(kinds), most)


def normalise_listing(listing: Listing, reading: Reading) -> tuple[Listing, np.ndarray, np.ndarray]:
    """As `normalise`, with each row's kind and each member's most terms."""
    given, lengths = listing.probabilities, listing.lengths
    successors, unknown = read_successors(listing.successors, listing.shape[-2], copy=False)
    with np.errstate(all="ignore"):
        mass, terms, sound, chances = listing.per_row(given), lengths, np.True_, given
        if unknown is not None or not given.min(initial=1) > 0:
            chances, terms = np.maximum(given, 0), listing.per_row(given > 0)
            faulty = ~(given >= -remainder_error(given.dtype))
            sound = listing.per_row(faulty | (given > 0) & (successors < 0)) == 0
        kinds = np.full(len(mass), COMPLETE)
        miss = np.maximum(1 - mass.min(initial=1), mass.max(initial=1) - 1)
        epsilon = np.finfo(reading.dtype).eps
        if reading.episodic or not (miss <= 2 * epsilon and sound.all()):
            kinds = classify_rows(mass, sound, terms, reading.episodic, given.dtype)
            _forgive(
                kinds, mass, sound, reading, lambda at: listing.per_row(written_error(given))[at]
            )
            off = (kinds == COMPLETE) & (abs(mass - 1) > 2 * epsilon)
            if off.any():
                chances = chances / np.repeat(np.where(off, mass, 1), lengths)
            if (invalid := kinds == INVALID).any():
                chances = np.where(np.repeat(invalid, lengths), 0, chances)
    chances = chances.astype(reading.dtype, copy=False)
    most = np.full(listing.shape[:-2], terms.max(initial=1), np.int32)
    return listing._replace(successors=successors, probabilities=chances), kinds, most


def distributions(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``[..., n]`` in float64 with rounded rows rescaled, and which are no distribution."""
    rows = weights.reshape(-1, 1, weights.shape[-1])
    rescaled, kinds, _ = normalise(rows, Reading(np.dtype(np.float64)))
    invalid = np.zeros(len(rows), bool) if kinds is None else kinds == INVALID
    return rescaled.reshape(weights.shape), invalid.reshape(weights.shape[:-1])


def _forgive(
    kinds: np.ndarray, mass: np.ndarray, sound: Array, reading: Reading, written: Callable
) -> None:
    """Count as complete the rows that are to be rescaled, or were only rounded when written."""
    doubtful = np.flatnonzero((kinds == INVALID) & sound & (mass > 0) & (mass < np.inf))
    if not reading.normalize:
        doubtful = doubtful[abs(mass[doubtful] - 1) <= _MOST_ROUNDING]
        if doubtful.size:
            doubtful = doubtful[abs(mass[doubtful] - 1) <= written(doubtful) * 1.001 + 1e-7]
    kinds[doubtful] = COMPLETE


def _explained_by_digits(rows: jax.Array, kinds: Array) -> bool:
    """Whether some invalid rows on a device would be forgiven on the host."""
    return not distributions(np.asarray(rows[np.nonzero(np.asarray(kinds) == INVALID)]))[1].all()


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


def _off(mass: np.ndarray, block: np.ndarray, terms: Any) -> np.ndarray:
    """Whether a row misses 1 by more than the error bounds allow for."""
    roundings = min(block.shape[-1] - 1, 2 if block.dtype == np.float64 else 1)
    if block.shape[-1] > 128:
        roundings = np.maximum(roundings, terms // 16)
    return ~(abs(mass - 1) <= roundings * float(np.finfo(block.dtype).eps))


def _rescale(block: np.ndarray, mass: np.ndarray, complete: np.ndarray, terms: Any) -> None:
    """Stop only at a fixed point, so that rebuilding a model from its arrays changes no bit."""
    for _ in range(4):
        off = np.flatnonzero(complete & _off(mass, block, terms))
        if not off.size:
            return
        block[off] = scaled = block[off] / mass[off, None]
        mass[off] = row_sums(scaled.astype(block.dtype, copy=False))


def normalise_in_jax(rows: Array, dtype: DType, episodic: bool, source: Any) -> tuple[Array, Array]:
    """The probabilities and kinds of `normalise`, for ``rows[..., K]`` once of type ``source``."""
    if source == np.float64:
        source = dtype
    negligible = (rows < 0) & (rows >= -remainder_error(source))
    rows = (rows - jax.lax.stop_gradient(jnp.where(negligible, rows, 0))).astype(dtype)
    fixed = jax.lax.stop_gradient(rows)
    sound: Any
    if rows.shape[-1] <= 32:
        mass, sound = fused_sum(jnp.where(fixed >= 0, fixed, jnp.nan)), True
    else:  # added pairwise, or the rounding would exceed what is forgiven
        mass, sound = fixed.sum(-1), fixed.min(-1) >= 0
    # Counting costs a pass, and matters only in telling a tiny leak from rounding.
    terms = fused_sum((fixed > 0).astype(dtype)) if episodic else rows.shape[-1]
    kinds = classify_rows(mass, sound, terms, episodic, source)
    scaled = rows / jnp.where(kinds == COMPLETE, mass, 1)[..., None]
    return jnp.where((kinds == INVALID)[..., None], 0, scaled), kinds


def divided_by_sum(rows: Array) -> Array:
    """What ``normalize=True`` does to ``rows[..., K]``; the derivative follows the sum too."""
    mass = rows.sum(-1, keepdims=True)
    return rows / jnp.where(mass > 0, mass, 1)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _normalise_table(
    rows: Array, dtype: DType, episodic: bool, normalize: bool
) -> tuple[Array, ...]:
    terms = fused_sum(is_positive(rows.astype(dtype)).astype(np.int32)).max((-2, -1))
    source, rows = rows.dtype, divided_by_sum(rows.astype(dtype)) if normalize else rows
    return *normalise_in_jax(rows, dtype, episodic, source), terms


def is_state(numbers: Array, num_states: int) -> Array:
    known = (numbers >= 0) & (numbers <= _last_state(numbers.dtype, num_states))
    return known if numbers.dtype.kind in "iub" else known & (numbers == numbers.round())


def _last_state(dtype: np.dtype, num_states: int) -> int:
    """JAX wraps a constant round to a narrow integer type before it compares."""
    return min(num_states - 1, np.iinfo(dtype).max) if dtype.kind in "iu" else num_states - 1


def read_successors(
    successors: Array, num_states: int, copy: bool = True
) -> tuple[Array, Array | None]:
    """A private int32 copy in which all that is no state became -1, and a mask of those places."""
    if isinstance(successors, jax.Array):
        known = is_state(successors, num_states)
        return jnp.where(known, successors.astype(np.int32), -1), unless_zero(~known)

    borrow = not copy and successors.dtype == np.int32 and successors.flags.c_contiguous
    private = successors if borrow else empty(successors.shape, np.int32)
    source, target = successors.reshape(-1), private.reshape(-1)

    def work(part: slice) -> bool:
        block = source[part]
        clean = block.dtype.kind in "iub" and block.min() >= 0 and block.max() < num_states
        if not borrow:
            with np.errstate(invalid="ignore"):
                target[part] = block
                if not clean:
                    target[part][~is_state(block, num_states)] = -1
        return clean

    if all(in_parallel(work, chunks(source.size))):
        return private, None
    return (
        read_successors(successors, num_states) if borrow else (private, unless_zero(private < 0))
    )
