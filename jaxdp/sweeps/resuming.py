"""A sweep's checkpoint: its results so far, and the solutions from which it resumes."""

import collections
import functools
import hashlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdp import archive
from jaxdp.models.labels import Labels
from jaxdp.models.validation import check_fits
from jaxdp.runtime.checkpoint import Checkpoint, fingerprint, is_recognisable
from jaxdp.solution import Status
from jaxdp.sweeps.chunks import Piece
from jaxdp.sweeps.collecting import Collection, Fields
from jaxdp.sweeps.result import SweepResult, pack_named, unpack_named

# The second is the first format, which holds no axes.
CHECKPOINT_KINDS = "sweep in progress", "sweep checkpoint"
_KEY = np.dtype("S32")
# These options of a solver do not change what it proves.
_INCIDENTAL = "progress", "throw", "time_limit", "devices"


def results_so_far(kind: str, entries: Mapping[str, np.ndarray]) -> SweepResult:
    """Without axes they go by ``member``: the finished members' places in the flattened grid."""
    if kind == CHECKPOINT_KINDS[0]:
        collection = Collection(unpack_named("axis", entries))
        collection.restore(entries)
        collection.restore_errors(entries)
        return collection.result()
    members, axis = entries["members"], "member"
    while axis in entries["names"].tolist():
        axis += "_"
    places = {x: np.searchsorted(members, entries[x]) for x in entries if x.startswith("members")}
    collection = Collection({axis: members})
    collection.restore({**entries, **places})
    return collection.result()


class Journal:
    """The file at ``path``.

    With a ``tag``, the results that were saved under it go straight into the ``collection``.
    Without one, only ``solutions`` are taken up, and each must be matched by a rebuilt model.
    """

    def __init__(
        self,
        path: archive.PathLike,
        tag: str | None,
        solver: Callable,
        options: Mapping[str, Any],
        collection: Collection,
    ) -> None:
        self._file, self._collection = Checkpoint(path, CHECKPOINT_KINDS), collection
        saved, self._file.saved = self._file.saved, {}

        self.solutions, self._study, usable = None, "", False
        recognised = _solver_digest(solver, options)
        if tag is not None:
            axes = [(name, labels.tolist()) for name, labels in collection.axes.items()]
            settings = [(name, np.asarray(value).tolist()) for name, value in options.items()]
            self._study = _digest(tag, axes, recognised, settings)
            if usable := str(saved.get("study")) == self._study:
                collection.restore(saved)
        elif recognised is not None:
            usable = "solution_fields" in saved
            self.solutions = Solutions(recognised, collection.finished.size, saved)
        else:
            warnings.warn(
                "this sweep cannot tell whether its solver has changed, so it will solve every "
                "member again when it resumes. Give one of jaxdp's solvers, or a functools.partial "
                "of one with numbers, text and arrays; or vouch for yours with checkpoint_tag='v1'",
                RuntimeWarning,
                stacklevel=3,
            )
        self._file.keep_old = bool(saved) and not usable
        self._written = self._progress()

    def _progress(self) -> tuple[int, bool]:
        """Recalling is no progress until the end, so the file keeps the fuller results."""
        collection = self._collection
        done = self.solutions.added if self.solutions else collection.count
        return done, collection.count == collection.finished.size

    def save(self, only_if_due: bool = False) -> None:
        progress = self._progress()
        if progress == self._written or (only_if_due and not self._file.due):
            return
        arrays = self._collection.saved() | (self.solutions.arrays() if self.solutions else {})
        if len(arrays["members"]) or (self.solutions and self.solutions.added):
            axes = pack_named("axis", self._collection.axes)
            self._file.save({**arrays, **axes, "study": self._study})
        self._written = progress


class Solutions:
    """The solutions of earlier runs, from their `arrays`, and those of this run."""

    def __init__(self, solver: str, size: int, arrays: Mapping[str, np.ndarray]) -> None:
        self._solver, self._keys = solver, np.zeros(size, _KEY)
        self._blocks: list[Fields] = [
            {name: arrays[f"solution_{block}_{name}"] for name in names.split()}
            for block, names in enumerate(arrays.get("solution_fields", ()))
        ]
        self._places = {
            key: (block, row)
            for block, fields in enumerate(self._blocks)
            for row, key in enumerate(fields["key"].tolist())
        }
        self._recalled: dict[tuple[int, Labels | None], list[tuple[int, int]]] = {}
        self.waiting = self.added = 0

    def recall(self, piece: Piece) -> Piece | None:
        """What is left to solve of a piece. The other members wait in `recalled`."""
        labels = piece.mdp.labels  # a solver's arguments may name states, actions and masks
        names = labels and tuple(vars(labels).values())
        model = _digest(fingerprint(piece.mdp), names, self._solver)
        unknown = np.ones(piece.members.shape, bool)
        for place, member in enumerate(piece.members.ravel().tolist()):
            self._keys[member] = key = _digest(model, place)[: _KEY.itemsize].encode()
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
            form = frozenset((name, x.shape[1:], x.dtype) for name, x in fields.items())
            forms[form].append(fields)
        arrays = {"solution_fields": np.array([" ".join(same[0]) for same in forms.values()], str)}
        for block, same in enumerate(forms.values()):
            for name in same[0]:
                arrays[f"solution_{block}_{name}"] = np.concatenate([x[name] for x in same])
        return arrays


def _digest(*things: object) -> str:
    """For things whose ``repr`` is complete."""
    return hashlib.sha256(repr(things).encode()).hexdigest()


def _solver_digest(solver: Callable, options: Mapping[str, Any]) -> str | None:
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
        return _digest(name, _spelled_out(arguments), _spelled_out(sorted(options.items())))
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
