"""State numbers for models whose states are tuples of integers."""

import dataclasses
import math
import operator

import numpy as np

from jaxdp.arrays import Array, namespace


@dataclasses.dataclass(frozen=True)
class StateGrid:
    """Numbers the points of an integer box in row-major order, inside or outside ``step``.

    A point outside the box gets number -1, which models refuse: plain arithmetic would give it
    the number of some other state.

    Attributes:
        shape: how many values each of the D coordinates takes.

    Examples:
        >>> grid = StateGrid((3, 4))
        >>> print(grid.size, grid.index((1, 2)), grid.coordinates(np.array(6)))
        12 6 [1 2]
    """

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(operator.index, self.shape)))
        if not self.shape or min(self.shape) < 1:
            raise ValueError(f"shape must hold positive sizes, not {self.shape}")
        if self.size > np.iinfo(np.int32).max:
            raise ValueError(f"shape {self.shape} has {self.size:,} states; the limit is 2**31 - 1")

    @property
    def size(self) -> int:
        """The number of states."""
        return math.prod(self.shape)

    def index(self, coordinates: Array) -> Array:
        """The state numbers ``[...]`` of points ``[..., D]``, or of a tuple of D arrays."""
        if not isinstance(coordinates, tuple | list):
            coordinates = [coordinates[..., axis] for axis in range(coordinates.shape[-1])]
        if len(coordinates) != len(self.shape):
            raise ValueError(f"expected {len(self.shape)} coordinates, got {len(coordinates)}")
        xp = namespace(*coordinates)
        state, inside = np.int32(0), True
        for coordinate, size in zip(coordinates, self.shape, strict=True):
            state = state * size + coordinate
            inside = inside & (coordinate >= 0) & (coordinate < size)
        return xp.where(inside, state, -1)

    def coordinates(self, state: Array) -> Array:
        """The points ``[..., D]`` that have these state numbers ``[...]``."""
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        digits = [state // stride % size for stride, size in zip(strides, self.shape, strict=True)]
        return namespace(state).stack(digits, axis=-1)
