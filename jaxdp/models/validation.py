"""What makes a model valid, and the messages that say where one is not."""

import os
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, namespace
from jaxdp.models.rounding import remainder_error
from jaxdp.transitions.pairs import Pairs

MAX_STATES = np.iinfo(np.int32).max

# What a row of probabilities is.
COMPLETE, LEAKING, INVALID = np.int8(0), np.int8(1), np.int8(2)


def describe_member(index: tuple[Any, ...]) -> str:
    if not index:
        return ""
    return f" of batch member {int(index[0]) if len(index) == 1 else tuple(map(int, index))}"


def describe_row(index: tuple[Any, ...]) -> str:
    """Words for ``(*member, state, action)``."""
    return f"{describe_member(index[:-2])} at state {index[-2]}, action {index[-1]}"


def first(mask: Array) -> tuple[int, ...] | None:
    """The index of the first true entry."""
    if not mask.any():
        return None
    return tuple(map(int, np.unravel_index(int(mask.reshape(-1).argmax()), mask.shape)))


def entry(array: Array, index: tuple[int, ...], trailing: int = 0) -> np.ndarray:
    """``array[index]`` where the array's leading axes broadcast against the index."""
    shape = array.shape[: array.ndim - trailing]
    own = index[len(index) - len(shape) :]
    return np.asarray(array[tuple(i % size for i, size in zip(own, shape, strict=True))])


def batch_axes(name: str, array: Array, axes: str, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The leading axes of a field whose trailing ones must be ``sizes``."""
    if array.shape[-len(sizes) :] != sizes:
        wanted = ", ".join(map(str, sizes))
        raise ValueError(
            f"{name} has shape {array.shape}, but must be [..., {axes}] = [..., {wanted}]"
        )
    return array.shape[: -len(sizes)]


def as_mask(name: str, array: Array) -> Array:
    """Booleans, also from 0 and 1; a list of state numbers is a common mistake."""
    if array.dtype != bool and isinstance(array, np.ndarray) and not np.isin(array, (0, 1)).all():
        raise ValueError(f"{name} must be a mask of booleans, not a list of numbers")
    return array


def check_num_states(num_states: int) -> int:
    if num_states > MAX_STATES:
        raise ValueError(f"{num_states:,} states cannot be indexed; the limit is 2**31 - 1")
    return num_states


def check_normalize(normalize: bool, episodic: bool) -> None:
    if normalize and episodic:
        raise ValueError("normalize=True leaves no probability for episodic=True; pass one of them")


def check_fits(what: str, size: int) -> None:
    """Refuse to build ``size`` bytes that this machine could not hold."""
    if not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > memory // 2:
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB, and building it needs twice that; "
            f"this machine has {memory / 1e9:,.1f} GB"
        )


def classify_rows(mass: Array, sound: Array, terms: Array, episodic: bool, source: Any) -> Array:
    """COMPLETE, LEAKING or INVALID, from each row's sum and whether its entries are sound.

    Rows that were once float32 are forgiven that rounding in any dtype, except that an episodic
    shortfall is believed as soon as it exceeds the rounding of the dtype ``source``.
    """
    xp = namespace(mass, sound, terms)
    epsilon = float(jnp.finfo(source).eps) if jnp.issubdtype(source, jnp.floating) else 0.0
    roundings = 1 + terms**0.5
    slack = xp.maximum(roundings * 2 * float(np.finfo(np.float32).eps), 2 * epsilon)
    short = mass < 1 - (xp.minimum(roundings * epsilon, slack) if episodic else slack)
    kind = xp.where(short, LEAKING if episodic else INVALID, COMPLETE)
    return xp.where(sound & (mass <= 1 + slack), kind, INVALID).astype(np.int8)


def explain_row(
    name: str, where: str, probabilities: np.ndarray, successors: np.ndarray, num_states: int
) -> ValueError:
    """Why a row is INVALID."""
    least = -remainder_error(probabilities.dtype)
    for k in np.flatnonzero(~(np.isfinite(probabilities) & (probabilities >= least)))[:1]:
        return ValueError(
            f"{name}{where} gives successor {successors[k]} the probability {probabilities[k]}; "
            "probabilities must be finite and not negative"
        )
    known = (successors >= 0) & (successors < num_states) & (successors == np.floor(successors))
    for k in np.flatnonzero((probabilities > 0) & ~known)[:1]:
        return ValueError(
            f"successors{where} lists {successors[k]} with probability {probabilities[k]}; "
            f"states are the integers from 0 to {num_states - 1}"
        )
    mass = probabilities.sum(dtype=np.float64)
    remedies = ["pass normalize=True to divide each row by its sum"] * bool(mass > 0)
    if mass == 0:
        remedies.append("mark the state terminal or the action infeasible")
    if mass < 1:
        remedies.append("pass episodic=True if the missing probability ends the episode")
    return ValueError(f"{name}{where} sums to {mass:.9g}, not 1; {', or '.join(remedies)}")


def check_usable(
    rewards: Array,
    kinds: Array | None,
    terminal: Array | None,
    feasible: Array | None,
    row_error: Callable[[tuple[int, ...]], ValueError],
    place: Callable[[tuple[int, ...]], tuple[int, ...]] = lambda index: index,
    *,
    pairs: Pairs | None = None,
    minimize: bool = False,
) -> None:
    """Raise for the first fault in a row that is in use. ``rewards`` has one for each pair."""
    xp = namespace(rewards, kinds, terminal, feasible)
    if kinds is None and feasible is None and xp.isfinite(rewards).all():
        return
    pairs, forbidding = pairs or Pairs(*rewards.shape[-2:]), np.inf if minimize else -np.inf
    allowed = xp.not_equal(rewards, forbidding)
    if feasible is not None:
        allowed = allowed & feasible
    in_use = allowed if terminal is None else allowed & ~pairs.spread(terminal)
    if kinds is not None and (index := first(in_use & (kinds == INVALID))):
        raise row_error(pairs.place(index))
    if index := first(in_use & ~xp.isfinite(rewards)):
        raise ValueError(
            f"rewards{describe_row(place(pairs.place(index)))} is {entry(rewards, index)}; "
            f"{'costs' if minimize else 'rewards'} must be finite, or {forbidding:+} to forbid "
            "the action"
        )
    if allowed.all():
        return
    stuck = ~pairs.any(allowed)
    if index := first(stuck if terminal is None else stuck & ~terminal):
        *member, state, _ = place((*index, 0))
        raise ValueError(
            f"state {state}{describe_member(tuple(member))} is not terminal but has no feasible "
            "action; allow one or mark the state terminal"
        )
