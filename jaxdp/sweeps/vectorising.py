"""Tracing ``build`` along some axes, for the batch that stacking its plain models would give."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models.arrays import Array, adopt, is_traced, precision_of
from jaxdp.models.base import MDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.snapshot import original
from jaxdp.sweeps.grid import Grid
from jaxdp.sweeps.product import over_product


class Vectoriser:
    """``axes`` are the grid's axes that ``build`` can trace, those that change least data first."""

    def __init__(self, build: Callable[..., MDP], grid: Grid, number: int, example: MDP) -> None:
        self._build, self._grid, self._names = build, grid, list(grid.values)
        self._numbers = [grid.numbers(name) for name in self._names]
        self._functions = _functions(example)
        changed = {}
        for axis, numbers in enumerate(self._numbers):
            if numbers is not None and len(numbers) > 1:
                try:
                    changed[axis] = self._entries_changed(axis, numbers, number, example.dtype)
                except Exception:  # NumPy, a branch or a shape needs this parameter's value
                    continue
        self.axes = sorted(changed, key=changed.__getitem__)

    def _entries_changed(self, axis: int, numbers: np.ndarray, number: int, dtype: Any) -> int:
        def changed(value: Array) -> list[Array]:
            mdp = self._traced(number, {axis: value})
            return [leaf for leaf in jax.tree.leaves(mdp) if is_traced(leaf)]

        with precision_of(dtype):
            value = jax.ShapeDtypeStruct((), _carried(numbers, dtype).dtype)
            types = jax.eval_shape(changed, value)
        return sum(leaf.size for leaf in types)

    def _traced(self, number: int, values: dict[int, Array]) -> MDP:
        """A member with traced values along some axes. All else stays concrete, as it would be."""
        traced = {self._names[axis]: value for axis, value in values.items()}
        with jax.ensure_compile_time_eval():
            mdp = self._build(**self._grid.parameters(number) | traced)
        # Functions that are made anew may hold traced values, and would each need a solver.
        return mdp if _functions(mdp) in (None, self._functions) else mdp.to_sparse()

    def build(self, box: np.ndarray, dtype: Any) -> tuple[MDP, np.ndarray]:
        """The unchecked batch of a box of members, and its most exact discounts."""
        values, member = self._values(box), []

        def leaves(*traced: Array) -> list[Array]:
            member.append(self._traced(int(box.flat[0]), dict(zip(self.axes, traced, strict=True))))
            return jax.tree.leaves(member[0])

        def stored(leaf: Array) -> Array:
            shared = set(leaf.shape[: box.ndim]) == {1}
            return adopt(np.asarray(leaf).reshape(leaf.shape[box.ndim :])) if shared else leaf

        # Each parameter's values along its own axis of the box.
        lines = [np.moveaxis(x, n, -1)[(0,) * (box.ndim - 1)] for n, x in enumerate(values)]
        with precision_of(dtype):
            fields = over_product(leaves, [_carried(line, dtype) for line in lines])
        mdp = jax.tree.unflatten(jax.tree.structure(member[0]), map(stored, fields))
        discount, complement = (
            np.broadcast_to(x, box.shape) for x in (mdp._discount, mdp._complement)
        )
        mdp = mdp._with(
            _discount=adopt(discount), _complement=adopt(complement), labels=member[0].labels
        )
        # float32 cannot carry a discount near 1 exactly enough, so hand on the axis's own numbers.
        for given in values:
            if ((discount == given.astype(dtype)) | np.isnan(discount)).all():
                return mdp, given
        return mdp, np.broadcast_to(mdp.exact_discount(), box.shape)

    def _values(self, members: np.ndarray) -> list[np.ndarray]:
        places = np.unravel_index(members, self._grid.shape)
        return [np.asarray(self._numbers[axis])[places[axis]] for axis in self.axes]

    def probes(self, members: np.ndarray) -> list[tuple[int, ...]]:
        """A few places in ``members`` that include both ends of each axis, and one inside."""
        chosen = [0, members.size - 1]
        for values in self._values(members.ravel()):
            for end in values.argmin(), values.argmax():
                if values[end] not in values[chosen]:
                    chosen.append(int(end))
        places = [tuple(map(int, np.unravel_index(place, members.shape))) for place in chosen]
        return [*places, tuple(2 * size // 5 for size in members.shape)]


def _functions(mdp: MDP) -> tuple[Any, ...] | None:
    if not isinstance(mdp, FunctionMDP):
        return None
    return tuple(map(original, (mdp._rule.step, mdp._rule.terminal, mdp._rule.feasible)))


def _carried(numbers: np.ndarray, dtype: Any) -> Array:
    """An axis in a type that neither widens the model nor loses an integer."""
    carried = numbers.astype(dtype if numbers.dtype.kind == "f" else jnp.result_type(int))
    if numbers.dtype.kind == "i" and (carried != numbers).any():
        raise OverflowError(f"the axis does not fit {carried.dtype}")
    return adopt(carried)
