"""A user's function as it was when a model was built.

Compiled programs are found again by the function, but it may read variables that have changed
since. Without a snapshot, a new model would silently get the old program's answer.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxdp.models.arrays import is_traced


class Snapshot:
    """Replays one trace. It equals another of the same function that computes the same."""

    def __init__(self, function: Callable, types: tuple, program: Any, returned: Any) -> None:
        self.function, self._types, self._signature = function, types, _signature(types)
        self._x64 = jax.enable_x64.value
        self._jaxpr, self._structure = program.jaxpr, jax.tree.structure(returned)
        self._constants = [x if isinstance(x, jax.Array) else np.array(x) for x in program.consts]
        digest = hashlib.sha256(re.sub(r" at 0x\w+", "", str(program.jaxpr)).encode())
        for number in *self._constants, *_literals(program.jaxpr):
            keyed = isinstance(number, jax.Array) and number.dtype.name.startswith("key")
            digest.update(np.asarray(jax.random.key_data(number) if keyed else number).tobytes())
        self._digest = digest.digest()

    def __call__(self, *arguments: Any) -> Any:
        # A solver may widen the types, which only the function itself can follow.
        if _signature(arguments) != self._signature and self.unchanged():
            return self.function(*arguments)
        given = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), arguments, self._types)
        with jax.enable_x64(self._x64):
            results = jax.core.eval_jaxpr(self._jaxpr, self._constants, *jax.tree.leaves(given))
        return jax.tree.unflatten(self._structure, results)

    def unchanged(self) -> bool:
        """Whether the function still computes what it did."""
        with jax.enable_x64(self._x64):
            return self == snapshot(self.function, *self._types)

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Snapshot) and self._digest == other._digest
        return same and self.function == original(other)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return repr(self.function)

    def __reduce__(self) -> tuple:
        return original, (self.function,)


def original(function: Any) -> Any:
    return function.function if isinstance(function, Snapshot) else function


def original_if_unchanged(function: Any) -> Any:
    unchanged = isinstance(function, Snapshot) and function.unchanged()
    return function.function if unchanged else function


def snapshot(function: Any, *types: Any) -> Any:
    """``function`` for arguments of these types; itself if it is None or holds traced values."""
    if function is None or getattr(function, "_signature", None) == _signature(types):
        return function
    function = original(function)

    @functools.wraps(function, updated=())  # a new object, as JAX remembers its trace of each
    def with_arrays(*arguments: Any) -> Any:
        return jax.tree.map(jnp.asarray, function(*arguments))

    program, returned = jax.make_jaxpr(with_arrays, return_shape=True)(*types)
    return function if is_traced(program.consts) else Snapshot(function, types, program, returned)


def _signature(arguments: tuple) -> Any:
    leaves, structure = jax.tree.flatten(arguments)
    types = [(np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]
    return structure, types, jax.enable_x64.value


def _literals(program: Any) -> Iterator[Any]:
    atoms = [*program.outvars, *(atom for equation in program.eqns for atom in equation.invars)]
    yield from (atom.val for atom in atoms if isinstance(atom, Literal))
    for equation in program.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from _literals(inner)
