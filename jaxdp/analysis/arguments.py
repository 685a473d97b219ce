"""Checking start states and seeds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, as_array, is_traced, namespace
from jaxdp.models.base import MDP
from jaxdp.models.labels import start_positions
from jaxdp.models.normalise import distributions
from jaxdp.models.validation import INVALID, classify_rows, describe_member, first
from jaxdp.solvers.arguments import model, typed


def _is_distribution(weights: Array) -> Array:
    """``[..., n] -> [...]``, forgiving the rounding of float32."""
    mass = weights.sum(-1) if is_traced(weights) else weights.sum(-1, dtype=np.float64)
    sound = (weights >= 0).all(-1)
    return classify_rows(mass, sound, weights.shape[-1], False, weights.dtype) != INVALID


def start_axes(start: Array) -> str:
    return "S" if jnp.issubdtype(start.dtype, jnp.floating) else ""


def read_start(mdp: MDP, value: Any) -> Array:
    """Integers are states ``[...]``, and floats are distributions ``[..., S]``, or by label."""
    size = model(mdp).num_states
    start = as_array("start", start_positions(mdp.labels, size, value))
    spread = jnp.issubdtype(start.dtype, jnp.floating)
    if start.dtype == bool or (spread and start.shape[-1:] != (size,)):
        raise ValueError(
            f"start has dtype {start.dtype} and shape {start.shape}, but must be an integer state "
            f"or a distribution of floats [..., {size}]"
        )
    if not is_traced(start):
        start = np.asarray(start)
        start = _checked_distribution(start) if spread else _checked_states(start, size)
    return typed(start, mdp.dtype if spread else np.int32)


def _checked_distribution(start: np.ndarray) -> np.ndarray:
    rescaled, invalid = distributions(start)
    if index := first(invalid[..., None] & ~(start >= 0)):
        raise ValueError(
            f"start{describe_member(index[:-1])} gives state {index[-1]} the probability "
            f"{start[index]}; probabilities must be finite and not negative"
        )
    if (index := first(invalid)) is not None:
        total = start[index].sum(dtype=np.float64)
        raise ValueError(f"start{describe_member(index)} sums to {total:.9g}, not 1")
    return rescaled


def _checked_states(start: np.ndarray, size: int) -> np.ndarray:
    if (index := first((start < 0) | (start >= size))) is not None:
        raise ValueError(
            f"start{describe_member(index)} is {start[index]}; "
            f"states are the integers from 0 to {size - 1}"
        )
    if start.shape[-1:] == (size,) and (start.sum(-1) == 1).all():
        raise ValueError(
            f"start has integers of shape {start.shape}, which could be a distribution or a batch "
            "of states; pass floats for a distribution, or np.eye(S)[start] for the batch"
        )
    return start


def without_discounts(mdp: MDP) -> MDP:
    """The model with plain probabilities in its rows, if discounts that vary were folded in."""
    return mdp.with_one_discount() if mdp.discount_per else mdp


def read_seed(seed: Any) -> Array:
    """Integers or JAX keys ``[...]``, as the data of keys ``[..., 2]``."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(seed)[..., -2:]
    if (seed := as_array("seed", seed)).dtype.kind not in "iu":
        raise ValueError(f"seed must be an integer or a JAX key, not of dtype {seed.dtype}")
    if seed.dtype == np.uint32 and seed.shape[-1:] == (2,):
        return seed
    high = seed >> 32 if seed.dtype.itemsize == 8 else 0 * seed
    return namespace(seed).stack([high.astype(np.uint32), seed.astype(np.uint32)], -1)


def as_key(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def is_sound(mdp: MDP, start: Array | None) -> Array:
    """Whether one member's discount and start are valid; traced ones could not be refused."""
    sound = ~jnp.isnan(mdp._discount)
    if start is None:
        return sound
    return sound & (
        _is_distribution(start) if start.ndim else (start >= 0) & (start < mdp.num_states)
    )
