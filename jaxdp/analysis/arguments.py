"""Checking start states and seeds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.api.arguments import Request
from jaxdp.models.arrays import Array, as_array, is_traced, namespace
from jaxdp.models.base import MDP
from jaxdp.models.validation import INVALID, classify_rows, describe_member, first


def _is_distribution(weights: Array) -> Array:
    """``[..., n] -> [...]``, forgiving the rounding of float32."""
    mass = weights.sum(-1) if is_traced(weights) else weights.sum(-1, dtype=np.float64)
    sound = (weights >= 0).all(-1)
    return classify_rows(mass, sound, weights.shape[-1], False, weights.dtype) != INVALID


def add_start(request: Request, value: Any) -> None:
    """Integers are states ``[...]``, and floats are distributions ``[..., S]``."""
    start, size = as_array("start", value), request.mdp.num_states
    spread = jnp.issubdtype(start.dtype, jnp.floating)
    if start.dtype == bool or (spread and start.shape[-1:] != (size,)):
        raise ValueError(
            f"start has dtype {start.dtype} and shape {start.shape}, but must be an integer state "
            f"or a distribution of floats [..., {size}]"
        )
    if not is_traced(start):
        start = np.asarray(start)
        (_check_distribution if spread else _check_states)(start, size)
    request.add("start", start, int(spread), request.mdp.dtype if spread else np.int32)


def _check_distribution(start: np.ndarray, size: int) -> None:
    if index := first(~(start >= 0)):
        raise ValueError(
            f"start{describe_member(index[:-1])} gives state {index[-1]} the probability "
            f"{start[index]}; probabilities must be finite and not negative"
        )
    if (index := first(~_is_distribution(start))) is not None:
        total = start[index].sum(dtype=np.float64)
        raise ValueError(f"start{describe_member(index)} sums to {total:.9g}, not 1")


def _check_states(start: np.ndarray, size: int) -> None:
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


def start_distribution(mdp: MDP, start: Any) -> Array:
    """``[..., S]``: a start state or distribution, checked."""
    request = Request(mdp)
    add_start(request, start)
    start = request.arguments["start"]
    if request.ranks["start"]:
        return start
    return (start[..., None] == np.arange(mdp.num_states)).astype(mdp.dtype)


def add_seed(request: Request, seed: Any) -> None:
    """Integers or JAX keys ``[...]``, as the data of keys ``[..., 2]``."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(seed)[..., -2:]
    elif (seed := as_array("seed", seed)).dtype.kind not in "iu":
        raise ValueError(f"seed must be an integer or a JAX key, not of dtype {seed.dtype}")
    elif seed.dtype == np.uint32 and seed.shape[-1:] == (2,):
        data = seed
    else:
        high = seed >> 32 if seed.dtype.itemsize == 8 else 0 * seed
        data = namespace(seed).stack([high.astype(np.uint32), seed.astype(np.uint32)], -1)
    request.add("seed", data, 1, np.uint32)


def as_key(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def is_sound(mdp: MDP, policy: Array | None, start: Array | None) -> Array:
    """Whether one member's arguments are valid; traced ones could not be refused."""
    sound = ~jnp.isnan(mdp.discount)
    for choice, rank, size in ((policy, 1, mdp.num_actions), (start, 0, mdp.num_states)):
        if choice is not None and choice.ndim == rank:
            sound &= ((choice >= 0) & (choice < size)).all()
        elif choice is not None:
            sound &= _is_distribution(choice).all()
    return sound
