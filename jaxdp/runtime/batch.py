"""A model and a task's arguments, seen as a numbered collection of members."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxdp.arrays import Array, PyTree, is_traced, tracing
from jaxdp.axes import batch_part, common_batch_shape, member_axes
from jaxdp.models.base import MDP


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["leaves"], meta_fields=["structure", "axes"]
)
@dataclasses.dataclass(frozen=True)
class Batch:
    """The leaves of ``(mdp, task)``. Each keeps only the batch axes that it has."""

    leaves: list[Array]
    structure: jax.tree_util.PyTreeDef
    axes: tuple[str, ...]  # the trailing axes of each leaf that belong to one member

    @classmethod
    def of(cls, mdp: MDP, task: PyTree) -> "Batch":
        """``task`` is a `pytree` whose fields name their axes."""
        leaves, structure = jax.tree.flatten((mdp, task))
        return cls(leaves, structure, (*mdp.member_axes(), *member_axes(task)))

    @functools.cached_property
    def own_shapes(self) -> list[tuple[int, ...]]:
        return list(map(batch_part, self.leaves, self.axes))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        try:
            return common_batch_shape({f"{own}": own for own in set(self.own_shapes)})
        except ValueError:  # again, with the arguments' names
            paths = [path for path, _ in jax.tree.leaves_with_path(self.operands[1])]
            names = [next(x.name for x in reversed(path) if hasattr(x, "name")) for path in paths]
            named = dict(zip(names, self.own_shapes[-len(names) :], strict=True))
        return common_batch_shape({"the model": self.mdp.batch_shape, **named})

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def operands(self) -> tuple[Any, ...]:
        return self.structure.unflatten(self.leaves)

    @functools.cached_property
    def mdp(self) -> MDP:
        return self.operands[0]

    @property
    def is_concrete(self) -> bool:
        """Whether the host can work on it, outside any of the caller's transformations."""
        return not (tracing() or is_traced(self.leaves))

    def with_leaves(self, leaves: Sequence[Array]) -> "Batch":
        return Batch(list(leaves), self.structure, self.axes)

    def member(self, number: Array, take: Callable[[Array, Array], Array] | None = None) -> tuple:
        """``(mdp, task)`` of one member, counted in row-major order."""
        take = take or functools.partial(
            lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False
        )

        def select(leaf: Array, own: tuple[int, ...]) -> Array:
            rest = np.shape(leaf)[len(own) :]
            if math.prod(own) == 1:
                return leaf.reshape(rest) if own else leaf
            return take(leaf.reshape(math.prod(own), *rest), self._own_number(number, own))

        return self.structure.unflatten(map(select, self.leaves, self.own_shapes))

    def take(self, members: np.ndarray | int) -> "Batch":
        """One member, or several along one batch axis. What they all share stays shared."""

        def take(leaf: Array, rows: Array) -> Array:
            # A run of members is a view, or the leaf itself.
            if isinstance(rows, np.ndarray) and (np.diff(rows) == 1).all():
                return leaf if len(rows) == len(leaf) else leaf[rows[0] : rows[-1] + 1]
            return leaf[rows, ...]

        return self.with_leaves(jax.tree.leaves(self.member(members, take)))

    @property
    def member_bytes(self) -> int:
        """What each member holds that it does not share with all others."""
        pairs = zip(self.leaves, map(math.prod, self.own_shapes), strict=True)
        return sum(leaf.nbytes // count for leaf, count in pairs if count > 1)

    def axes_to_divide(self, count: int) -> list[int]:
        """The batch axes that have ``count`` members, longest first.

        If the largest leaf has some, only those: along others, each part would need all of it.
        """
        sizes = [math.prod(np.shape(leaf)) for leaf in self.leaves]
        own = self.own_shapes[sizes.index(max(sizes))]
        shape = (
            (1,) * (len(self.shape) - len(own)) + own
            if max(own, default=0) >= count
            else self.shape
        )
        return sorted((i for i, n in enumerate(shape) if n >= count), key=lambda i: -shape[i])

    def _own_number(self, number: Array, own: tuple[int, ...]) -> Array:
        """A member's position in a leaf that is shared along some batch axes."""
        if own == self.shape:
            return number
        position: Any = 0
        stride = 1
        for size, own_size in zip(reversed(self.shape), reversed(own), strict=False):
            number, coordinate = number // size, number % size
            if own_size > 1:
                position, stride = position + coordinate * stride, stride * own_size
        return position


def store_rows(table: Any, size: int, numbers: np.ndarray, rows: Any) -> Any:
    """Write some members' results into the NumPy arrays of all; None stands for zeros."""
    if len(numbers) and numbers[-1] - numbers[0] == len(numbers) - 1:  # ascending, so a run
        numbers = slice(numbers[0], numbers[-1] + 1)  # type: ignore[assignment]
    if table is None:
        table = jax.tree.map(lambda x: np.zeros((size, *x.shape[1:]), x.dtype), rows)
    jax.tree.map(lambda whole, part: whole.__setitem__(numbers, part), table, rows)
    return table
