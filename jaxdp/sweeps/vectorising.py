"""Running ``build`` under ``vmap``, for the batch that stacking its plain models would give."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.bellman.backup import backup
from jaxdp.execution import map_members
from jaxdp.models.arrays import Array, adopt, is_traced, on_host, precision_of
from jaxdp.models.base import MDP
from jaxdp.models.function import FunctionMDP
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
            with jax.ensure_compile_time_eval():
                mdp = self._build(**{**self._grid.parameters(number), self._names[axis]: value})
            mdp = self._portable(mdp)
            return [leaf for leaf in jax.tree.leaves(mdp) if is_traced(leaf)]

        with precision_of(dtype):
            types = jax.eval_shape(changed, _carried(numbers, dtype)[0])
        return sum(leaf.size for leaf in types)

    def _portable(self, mdp: MDP) -> MDP:
        """Functions that are made anew may hold traced values, and would each need a solver."""
        return mdp if _functions(mdp) in (None, self._functions) else mdp.to_sparse()

    def build(self, box: np.ndarray, dtype: Any) -> tuple[MDP, np.ndarray]:
        """The unchecked batch of a box of members, and its most exact discounts."""
        values, fixed = self._values(box), self._grid.parameters(int(box.flat[0]))
        names = [self._names[axis] for axis in self.axes]
        found: list[MDP] = []

        def leaves(*traced: Array) -> list[Array]:
            mdp = self._build(**{**fixed, **dict(zip(names, traced, strict=True))})
            found.append(self._portable(mdp))
            return jax.tree.leaves(found[0])

        with precision_of(dtype):
            lines = [_carried(line, dtype) for line in _lines(values)]
            batched = map(on_host, over_product(leaves, lines))
            shared = (
                leaf.reshape(leaf.shape[box.ndim :]) if set(leaf.shape[: box.ndim]) == {1} else leaf
                for leaf in batched
            )
            mdp = jax.tree.unflatten(jax.tree.structure(found[0]), map(adopt, shared))
            discount, complement = (
                np.broadcast_to(x, box.shape) for x in (mdp._discount, mdp._complement)
            )
        mdp = mdp._with(
            _discount=adopt(discount), _complement=adopt(complement), labels=found[0].labels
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
    return mdp._rule.step, mdp._rule.terminal, mdp._rule.feasible


def _carried(numbers: np.ndarray, dtype: Any) -> Array:
    """An axis in a type that neither widens the model nor loses an integer."""
    carried = numbers.astype(dtype if numbers.dtype.kind == "f" else jnp.result_type(int))
    if numbers.dtype.kind == "i" and (carried != numbers).any():
        raise OverflowError(f"the axis does not fit {carried.dtype}")
    return adopt(carried)


def _lines(values: Sequence[np.ndarray]) -> list[np.ndarray]:
    """From each parameter over a box, its values along its own axis."""
    return [np.moveaxis(x, n, 0).reshape(x.shape[n], -1)[:, 0] for n, x in enumerate(values)]


def validated(mdp: MDP, discount: np.ndarray, members: np.ndarray) -> tuple[MDP, np.ndarray]:
    """The sound members, checked and stored as a model built from concrete arrays would be."""
    try:
        return _rebuilt(mdp, discount), members
    except ValueError:
        sound = np.flatnonzero(map_members(_is_sound, mdp))
        if not sound.size:
            raise
        # Repeats keep the batch's size, and so its compiled program.
        kept = np.unravel_index(np.resize(sound, members.size), members.shape)
        return _rebuilt(mdp[kept], discount[kept]), members[kept]


def _rebuilt(mdp: MDP, discount: np.ndarray) -> MDP:
    # Replacing also refuses the invalid rows that tracing zeroed, which could pass as episodic.
    arguments = mdp.replace(discount=discount).arguments()
    return type(mdp)(**arguments).with_labels(mdp.labels)


def _is_sound(mdp: MDP) -> Array:
    process = mdp.process()
    return jnp.isfinite(backup(process, None)).all() & jnp.isfinite(process.constants.discount)


def agree(vectorised: MDP, plain: MDP) -> bool:
    """Whether two models are the same but for the last bits."""
    if isinstance(plain, FunctionMDP) and not isinstance(vectorised, FunctionMDP):
        plain = plain.to_sparse()
    if (type(vectorised), vectorised.dtype) != (type(plain), plain.dtype):
        return False
    (ours, structure), (theirs, plain_structure) = (
        jax.tree.flatten((mdp.arguments(), np.asarray(mdp._complement), mdp.labels or ()))
        for mdp in (vectorised, plain)
    )
    unit = 16 * float(np.finfo(plain.dtype).eps)

    def close(a: Any, b: Any) -> bool:
        if not hasattr(b, "dtype"):
            return bool(a == b)
        a, b = np.asarray(a), np.asarray(b)
        if a.shape != b.shape or np.array_equal(a, b):
            return a.shape == b.shape
        if b.dtype.kind != "f":
            return False
        # The typical size forgives cancellation; the largest would hide all beside a penalty.
        typical = np.median(np.append(abs(b[np.isfinite(b) & (b != 0)]), 0))
        return np.allclose(a, b, rtol=unit, atol=unit * typical, equal_nan=True)

    return operator.eq(structure, plain_structure) and all(map(close, ours, theirs))
