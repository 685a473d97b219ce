"""The grid of parameters, whose members are numbered in row-major order."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import jax
import numpy as np

from jaxdp.models.validation import check_fits
from jaxdp.sweeps.result import REPORTS

# Numbers, reports and flags that are held for every member.
_BYTES_EACH = 64


class Grid:
    """``values`` are what ``build`` receives, and ``labels`` what the result shows for them."""

    def __init__(self, axes: dict[str, Any], batched: str | Iterable[str]) -> None:
        if not axes:
            raise ValueError("sweep needs at least one axis, such as discount=[0.9, 0.99]")
        sized = {name: _as_sized(name, axis) for name, axis in axes.items()}
        self.shape = tuple(map(len, sized.values()))
        self.size = math.prod(self.shape)
        check_fits(f"a sweep of {self.size:,} members", self.size * _BYTES_EACH)
        self.values = {name: _values(axis) for name, axis in sized.items()}
        self.labels = {name: _labels(axis, self.values[name]) for name, axis in sized.items()}
        names = (
            list(batched) if not isinstance(batched, str) and np.iterable(batched) else [batched]
        )
        for name in names:
            if not isinstance(name, str) or name not in axes:
                raise ValueError(f"batched must name some of the axes {list(axes)}, not {name!r}")
        #: The axes that ``build`` receives as arrays.
        self.batched = {
            name: _numbers(name, sized[name], self.values[name]) for name in axes if name in names
        }

    def parameters(self, number: int) -> dict[str, Any]:
        chosen = {}
        for name, values in reversed(self.values.items()):  # quicker than NumPy for one member
            number, place = divmod(number, len(values))
            chosen[name] = values[place]
        return dict(reversed(chosen.items()))

    def slabs(self) -> Iterator[np.ndarray]:
        """For each combination of the other axes, the members along the batched ones."""
        axes = [axis for axis, name in enumerate(self.values) if name in self.batched]
        members = np.moveaxis(np.arange(self.size).reshape(self.shape), axes, range(-len(axes), 0))
        return iter(members.reshape(-1, *members.shape[-len(axes) :]))

    def arguments(self, members: np.ndarray) -> dict[str, Any]:
        """What ``build`` receives for one member, or for a block of a slab."""
        arguments = self.parameters(members.item(0))
        if self.batched:
            places = dict(zip(self.values, np.unravel_index(members, self.shape), strict=True))
            lines = np.ix_(*(np.unique(places[name]) for name in self.batched))
            for (name, values), line in zip(self.batched.items(), lines, strict=True):
                arguments[name] = values[line]
        return arguments


def _numbers(name: str, axis: Any, values: list[Any]) -> np.ndarray:
    if all(isinstance(value, numbers.Real | np.bool_) for value in values):
        array = np.array(axis if _is_plain_vector(axis) else values)
        if array.dtype != object and all(
            a == b or b != b for a, b in zip(array.tolist(), values, strict=True)
        ):
            return array
    raise TypeError(f"the axis {name} is no array of numbers; leave it out of batched")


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
