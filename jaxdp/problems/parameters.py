"""Checks on a problem's parameters, which may be numbers, arrays or JAX tracers."""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A number, an array whose axes are batch axes, or a tracer.
Parameter = Any


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if anything is traced; else NumPy, which always keeps float64."""
    return jnp if any(isinstance(array, jax.core.Tracer) for array in arrays) else np


def real(
    name: str, value: Parameter, axes: int = 0, low: float = -np.inf, high: float = np.inf
) -> Any:
    """Check a parameter's range and append `axes` unit axes, to broadcast against a table."""
    if not isinstance(value, jax.core.Tracer):
        value = np.asarray(value, np.float64)
        bad = ~(np.isfinite(value) & (value >= low) & (value <= high))
        if bad.any():
            raise ValueError(f"{name} must be finite and in [{low}, {high}], not {value[bad][0]}")
    return value.reshape(value.shape + (1,) * axes)


def probability(name: str, value: Parameter, axes: int = 0) -> Any:
    """As `real`, for a parameter between 0 and 1."""
    return real(name, value, axes, low=0, high=1)


def check_sizes(minimum: int, /, **sizes: int) -> None:
    """Refuse a size that is not a plain integer of at least `minimum`."""
    for name, size in sizes.items():
        if not isinstance(size, Integral) or size < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}, not {size!r}")
