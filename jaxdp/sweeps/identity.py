"""Recognising the same sweep in another process, by its axes and its functions' code and data.

Stored checkpoints hold this digest, so any change to it makes them unusable.
"""

import dis
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdp.execution.fingerprint import fingerprint
from jaxdp.models.base import MDP
from jaxdp.sweeps.grid import Grid

_FIXED = bool | int | float | str | bytes | np.generic | np.ndarray | jax.Array | MDP


def identify(grid: Grid, build: Callable, *others: Any) -> str:
    axes = [(name, grid.labels[name], _axis(grid, name)) for name in grid.values]
    return fingerprint(axes, _identity(build, False), _identity(others, True))


def _axis(grid: Grid, name: str) -> Any:
    numbers = grid.numbers(name)
    return _identity(grid.values[name], True) if numbers is None else numbers


def _identity(thing: Any, containers: bool, path: tuple[int, ...] = ()) -> Any:
    """A pytree for `fingerprint`. Without ``containers`` it ignores lists and dictionaries,
    which ``build`` may use as caches."""
    if id(thing) in path:
        return None

    def each(things: Any) -> list[Any]:
        return [_identity(part, containers, (*path, id(thing))) for part in things]

    if isinstance(thing, jax.Array) and jax.dtypes.issubdtype(thing.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(thing)
    if isinstance(thing, _FIXED):
        return thing
    if isinstance(thing, tuple) or (containers and isinstance(thing, list)):
        return each(thing)
    if isinstance(thing, dict) and containers:
        return each(thing.items())
    if isinstance(thing, frozenset):
        return sorted(map(repr, thing))
    if isinstance(thing, functools.partial):
        return each((thing.func, thing.args, *thing.keywords.items()))
    if isinstance(thing, types.CodeType):
        return thing.co_code, thing.co_names, each(thing.co_consts)
    if isinstance(thing, types.FunctionType):
        if (thing.__module__ or "").partition(".")[0] in ("jaxdp", "jax", "numpy"):
            return thing.__module__, thing.__qualname__
        return each((thing.__code__, *_data_of(thing)))
    if isinstance(thing, types.MethodType):
        return each((thing.__func__, thing.__self__))
    if isinstance(thing, type | types.ModuleType | types.BuiltinFunctionType):
        return thing.__name__
    if hasattr(thing, "__wrapped__"):
        return each([thing.__wrapped__])
    attributes = getattr(thing, "__dict__", {}).items() if containers else ()
    return type(thing).__name__, each(pair for pair in attributes if isinstance(pair[1], _FIXED))


def _data_of(function: types.FunctionType) -> Iterator[Any]:
    """The defaults, enclosed variables and globals that a function reads."""
    yield function.__defaults__
    yield from (function.__kwdefaults__ or {}).items()
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # its variable may have no value yet
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes.extend(inner for inner in code.co_consts if isinstance(inner, types.CodeType))
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL":
                value = function.__globals__.get(step.argval)
                foreign = (
                    callable(value) and getattr(value, "__module__", "") != function.__module__
                )
                yield None if foreign and not isinstance(value, functools.partial) else value
