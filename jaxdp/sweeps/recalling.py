"""Solutions that are found again by a digest of their model and their solver."""

import collections
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdp.models.labels import Labels
from jaxdp.models.validation import check_fits
from jaxdp.runtime.checkpoint import fingerprint, is_recognisable
from jaxdp.solution import Status
from jaxdp.sweeps.chunks import Piece
from jaxdp.sweeps.collecting import Fields

_KEY = np.dtype("S32")
# These options of a solver do not change what it proves.
_INCIDENTAL = "progress", "throw", "time_limit", "devices"


def digest(*things: object) -> str:
    """For things whose ``repr`` is complete."""
    return hashlib.sha256(repr(things).encode()).hexdigest()


def solver_digest(solver: Callable, options: Mapping[str, Any]) -> str | None:
    """The name and arguments of one of jaxdp's solvers. Any other may do anything, and has None."""
    arguments: tuple[Any, ...] = ()
    while type(solver) is functools.partial:
        arguments, options = (*solver.args, *arguments), {**solver.keywords, **options}
        solver = solver.func
    name = getattr(solver, "__name__", "")
    if getattr(sys.modules["jaxdp"], name, None) is not solver:
        return None
    options = {key: value for key, value in options.items() if key not in _INCIDENTAL}
    try:
        return digest(name, _spelled_out(arguments), _spelled_out(sorted(options.items())))
    except TypeError:
        return None


def _spelled_out(value: Any) -> object:
    """Something whose ``repr`` tells all of ``value``; ``TypeError`` if that may hide more."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple, dict):
        parts = value.items() if isinstance(value, dict) else value
        return type(value).__name__, *map(_spelled_out, parts)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return str(value.dtype), _spelled_out(jax.random.key_data(value))
    array = type(value) is np.ndarray or isinstance(value, jax.Array | np.generic)
    if not array or value.dtype == object:
        raise TypeError(f"{type(value).__name__} is not plain data")
    return value.dtype.str, value.shape, hashlib.sha256(np.asarray(value).tobytes()).hexdigest()


class Solutions:
    """The solutions of earlier runs, from their `arrays`, and those of this run."""

    def __init__(self, solver: str, size: int, arrays: Mapping[str, np.ndarray]) -> None:
        self._solver, self._keys = solver, np.zeros(size, _KEY)
        self._blocks: list[Fields] = []
        for block, names in enumerate(arrays.get("solution_fields", ())):
            self._blocks.append(
                {name: arrays[f"solution_{block}_{name}"] for name in names.split()}
            )
        self._places = {
            key: (block, row)
            for block, fields in enumerate(self._blocks)
            for row, key in enumerate(fields["key"].tolist())
        }
        self._recalled: dict[tuple[int, Labels | None], list[tuple[int, int]]] = {}
        self.waiting = self.added = 0

    def recall(self, piece: Piece) -> Piece | None:
        """What is left to solve of a piece. The other members wait in `recalled`."""
        labels = piece.mdp.labels  # a solver's arguments may name states and actions
        names = labels and (tuple(labels.states), tuple(labels.actions))
        model = digest(fingerprint(piece.mdp), names, self._solver)
        unknown = np.ones(piece.members.shape, bool)
        for place, member in enumerate(piece.members.ravel().tolist()):
            self._keys[member] = key = digest(model, place)[: _KEY.itemsize].encode()
            if key in self._places and is_recognisable(piece.mdp):
                block, row = self._places[key]
                self._recalled.setdefault((block, labels), []).append((member, row))
                unknown.flat[place] = False
                self.waiting += 1
        return piece.only(unknown) if unknown.any() else None

    def recalled(self) -> Iterator[tuple[np.ndarray, Fields, Labels | None]]:
        """The members that wait, with their solutions."""
        recalled, self._recalled, self.waiting = self._recalled, {}, 0
        for (block, labels), pairs in recalled.items():
            members, rows = np.array(pairs).T
            fields = self._blocks[block].items()
            yield members, {name: field[rows] for name, field in fields if name != "key"}, labels

    def add(self, members: np.ndarray, fields: Fields) -> None:
        size = sum(field[0].nbytes for field in fields.values()) * len(self._keys)
        check_fits("the solutions in the checkpoint (checkpoint_tag= keeps none)", size)
        final = fields["status"] != Status.TIME_LIMIT
        fields = {**fields, "key": self._keys[members]}
        self._blocks.append({name: field[final] for name, field in fields.items()})
        self.added += int(final.sum())

    def arrays(self) -> dict[str, np.ndarray]:
        """One block for each form of solution, each field with a row for each member."""
        forms = collections.defaultdict(list)
        for fields in self._blocks:
            forms[*sorted((name, x.shape[1:], x.dtype) for name, x in fields.items())].append(
                fields
            )
        arrays = {"solution_fields": np.array([" ".join(same[0]) for same in forms.values()], str)}
        for block, same in enumerate(forms.values()):
            for name in same[0]:
                arrays[f"solution_{block}_{name}"] = np.concatenate([x[name] for x in same])
        return arrays
