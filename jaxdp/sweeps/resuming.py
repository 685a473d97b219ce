"""A sweep's checkpoint, and how it recognises its own sweep."""

import dis
import functools
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdp.archive import PathLike
from jaxdp.execution.checkpoint import Checkpoint
from jaxdp.execution.fingerprint import fingerprint
from jaxdp.models.base import MDP
from jaxdp.sweeps.collecting import Collection
from jaxdp.sweeps.grid import Grid

_FIXED = bool | int | float | str | bytes | np.generic | np.ndarray | jax.Array | MDP
_MOST_REBUILT = 32


class Journal:
    """Knows a sweep by its axes, its functions' code and data, and a sample of its models.

    The sample shows what the code cannot, such as a changed input file.
    """

    def __init__(
        self, path: PathLike, grid: Grid, collection: Collection, build: Callable, *others: Any
    ) -> None:
        axes = [(name, grid.labels[name], _axis(grid, name)) for name in grid.values]
        identity = fingerprint(axes, _identity(build, False, ()), _identity(others, True, ()))
        self._file = Checkpoint(path, "sweep checkpoint", identity)
        self._path, self._grid, self._collection = path, grid, collection
        self._digests: dict[int, str] = {}
        self._seen: set[tuple[int, int]] = set()
        self._started, self._hashing, self._written = time.monotonic(), 0.0, -1

    def resume(self, build: Callable[..., MDP]) -> None:
        """Take up the saved members, if there are any."""
        saved, self._file.saved = self._file.saved, None
        if saved is None:
            return
        self._digests = dict(zip(saved["sampled"].tolist(), saved["digests"].tolist(), strict=True))
        sampled = saved["sampled"][np.isin(saved["sampled"], saved["members"])]
        for number in sampled[:: 1 + len(sampled) // _MOST_REBUILT].tolist():
            parameters = self._grid.parameters(number)
            if fingerprint(build(**parameters)) != self._digests[number]:
                raise ValueError(
                    f"{self._path} is the checkpoint of another sweep: build now gives a different "
                    f"model for {parameters}. Seed build if it is random; give this run another "
                    "path, or delete that file"
                )
        self._digests = {number: self._digests[number] for number in sampled.tolist()}
        self._collection.restore(saved)
        self._written = self._collection.count

    def sample(self, number: int, mdp: MDP) -> None:
        """Remember a model with a parameter value not seen before, while that costs little."""
        started = time.monotonic()
        if self._hashing > 0.05 + 0.01 * (started - self._started):
            return
        places = set(enumerate(map(int, np.unravel_index(number, self._grid.shape))))
        if not places <= self._seen:
            self._seen |= places
            self._digests[number] = fingerprint(mdp)
        self._hashing += time.monotonic() - started

    def save(self, only_if_due: bool = False) -> None:
        if self._collection.count == self._written or (only_if_due and not self._file.due):
            return
        sample = {
            "sampled": np.array(list(self._digests), np.int64),
            "digests": np.array(list(self._digests.values()), str),
        }
        saved = self._collection.saved()
        if len(saved["members"]):  # an empty file would only refuse the mended sweep
            self._file.save({**saved, **sample})
        self._written = self._collection.count


def _axis(grid: Grid, name: str) -> Any:
    numbers = grid.numbers(name)
    return _identity(grid.values[name], True, ()) if numbers is None else numbers


def _identity(thing: Any, containers: bool, path: tuple[int, ...]) -> Any:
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
