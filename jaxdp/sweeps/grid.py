"""The grid of parameters, whose members are numbered in row-major order."""

import math
import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Any

import jax
import numpy as np

from jaxdp.models.validation import check_fits
from jaxdp.sweeps.result import REPORTS

# Numbers, reports and flags that are held for every member.
_BYTES_EACH = 64


class Grid:
    """``values`` are what ``build`` receives, and ``labels`` what the result shows for them."""

    def __init__(self, axes: dict[str, Any]) -> None:
        if not axes:
            raise ValueError("sweep needs at least one axis, such as discount=[0.9, 0.99]")
        sized = {name: _as_sized(name, axis) for name, axis in axes.items()}
        self.shape = tuple(map(len, sized.values()))
        self.size = math.prod(self.shape)
        check_fits(f"a sweep of {self.size:,} members", self.size * _BYTES_EACH)
        self.values = {name: _values(axis) for name, axis in sized.items()}
        self.labels = {name: _labels(axis, self.values[name]) for name, axis in sized.items()}

    def index(self, number: int) -> tuple[int, ...]:
        places = []
        for size in reversed(self.shape):  # several times quicker than NumPy for one member
            number, place = divmod(number, size)
            places.append(place)
        return tuple(reversed(places))

    def parameters(self, number: int) -> dict[str, Any]:
        places = zip(self.values.items(), self.index(number), strict=True)
        return {name: values[place] for (name, values), place in places}

    def numbers(self, name: str) -> np.ndarray | None:
        """An axis's values as an array, if they are all plain numbers."""
        if not set(map(type, self.values[name])) <= {int, float, np.float32, np.float64}:
            return None
        array = np.array(self.values[name])
        return array if array.dtype.kind in "if" else None


def _as_sized(name: str, axis: Any) -> Any:
    if name in REPORTS:
        raise ValueError(f"an axis cannot be called {name!r}, which the result uses; rename it")
    if isinstance(axis, Set) and not isinstance(axis, type({}.keys())):
        raise TypeError(f"the axis {name} is a set, which has no order; pass sorted({name})")
    scalar = not isinstance(axis, Iterable) or getattr(axis, "ndim", 1) == 0
    if scalar or isinstance(axis, str | bytes):
        raise TypeError(
            f"the axis {name} must be a sequence of values, not {axis!r}; pass [{axis!r}], or fix "
            "an argument of build or of the solver with functools.partial"
        )
    if not hasattr(axis, "__len__"):
        axis = list(axis)
    if not len(axis):
        raise ValueError(f"the axis {name} is empty")
    return axis


def _values(axis: Any) -> list[Any]:
    if isinstance(axis, Mapping):
        return list(axis.values())
    if _is_plain_vector(axis):
        return axis.tolist()  # Python's numbers leave the precision to the model's arrays
    return list(axis)


def _is_plain_vector(axis: Any) -> bool:
    vector = isinstance(axis, np.ndarray | jax.Array) and axis.ndim == 1
    return vector and isinstance(axis.dtype, np.dtype) and axis.dtype.kind in "biufU"


def _labels(axis: Any, values: list[Any]) -> np.ndarray:
    if _is_plain_vector(axis):
        return np.array(axis)
    names = list(axis) if isinstance(axis, Mapping) else values
    kinds = set(map(type, names))
    if all(issubclass(kind, numbers.Real | np.bool_) for kind in kinds):
        labels = np.array(names)
        if _is_plain_vector(labels) and labels.tolist() == names:
            return labels
    if all(issubclass(kind, str | numbers.Number | tuple | None) for kind in kinds):
        return np.array([str(name) for name in names])
    return np.arange(len(names))
