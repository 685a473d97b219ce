"""The file from which a stopped run resumes, and how a run is recognised again."""

import dataclasses
import functools
import hashlib
import itertools
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdp import archive
from jaxdp.arrays import in_parallel
from jaxdp.models.base import MDP

_LEAST_SECONDS = 1.0
# The share of a run's time that may go to writing.
_OVERHEAD = 0.02
_PIECE_BYTES = 1 << 22


class Checkpoint:
    """The file at ``path``. ``saved`` holds what an earlier run left, in one of these ``kinds``."""

    def __init__(self, path: archive.PathLike, kinds: tuple[str, ...]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a file, not {path!r}")
        self.path, self._kind = Path(path), kinds[0]
        if not (directory := self.path.resolve().parent).is_dir():
            raise FileNotFoundError(f"cannot write {path}: there is no directory {directory}")
        self.saved = archive.read_any(path, kinds)[1] if self.path.exists() else {}
        #: Whether the file holds work that this run will not, so that it must be kept.
        self.keep_old = False
        self._next = time.monotonic() + _LEAST_SECONDS

    @property
    def due(self) -> bool:
        """Whether enough time has passed to make another write cheap by comparison."""
        return time.monotonic() >= self._next

    def save(self, arrays: Mapping[str, Any]) -> None:
        """Write the first of the kinds."""
        started, path = time.monotonic(), self.path
        if self.keep_old:
            names = (path.with_name(f"{path.stem}.old{n}{path.suffix}") for n in itertools.count(1))
            shutil.copy2(path, next(name for name in names if not os.path.lexists(name)))
            self.keep_old = False
        archive.write(path, self._kind, arrays)
        now = time.monotonic()
        self._next = now + max(_LEAST_SECONDS, (now - started) / _OVERHEAD)


class SolverCheckpoint(Checkpoint):
    """That of one call of a solver, which it recognises by the model and the problem."""

    def __init__(self, path: archive.PathLike, mdp: MDP, problem: Any) -> None:
        super().__init__(path, ("solver checkpoint",))
        self._identify, self._code = functools.partial(fingerprint, mdp, problem), ""

    @functools.cached_property
    def _job(self) -> str:
        return self._identify()

    def resume(self, code: str) -> dict[str, np.ndarray]:
        """What this job saved, if it can go on from that exactly. Call it before saving.

        ``code`` stands for all that gives the arrays their meaning. If it is empty, nothing does.
        """
        self._code, saved = code, self.saved
        same = str(saved.get("job")) == self._job and str(saved.get("code")) == code
        return saved if code and same else {}

    def values(self, members: int, num_states: int) -> np.ndarray:
        """``[members, S]``, as other code left them: a start, which the proof makes safe."""
        saved = self.saved
        values = saved["values"].reshape(np.size(saved["status"]), -1)
        # The first format has no digest that could still be checked.
        self.keep_old = "job" not in saved
        fits = len(values) == members and (values.shape[1] <= num_states or not self.keep_old)
        if str(saved.get("job", self._job)) != self._job or not fits:
            raise ValueError(
                f"{self.path} is the checkpoint of another model, solver or settings; "
                "give this run another path, or delete that file"
            )
        known = np.where(np.isfinite(values), values, 0)[:, :num_states]
        return np.pad(known, [(0, 0), (0, num_states - known.shape[1])])

    def save(self, arrays: Mapping[str, Any]) -> None:
        super().save({**arrays, "job": self._job, "code": self._code})


def fingerprint(mdp: MDP, *settings: Any) -> str:
    """A digest of a model's numbers, and of dataclasses of settings, by their public names."""
    digest = hashlib.sha256()
    named = [*sorted(mdp.contents().items()), *(pair for x in settings for pair in _named(x))]
    for name, value in named:
        if hasattr(value, "dtype"):
            flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            pieces = (flat[at : at + _PIECE_BYTES] for at in range(0, flat.size, _PIECE_BYTES))
            hashes = in_parallel(lambda piece: hashlib.sha256(piece.data).digest(), pieces)
            value = value.shape, value.dtype.str, hashes
        if value is not None:
            digest.update(repr((name, value)).encode())
    return digest.hexdigest()


def is_recognisable(mdp: MDP) -> bool:
    """False if the `fingerprint` may miss a change, as inside a callback that ``step`` makes."""
    return mdp.transition_storage is not None or bool(mdp.contents()["portable"])


def _named(settings: Any) -> Iterator[tuple[str, Any]]:
    yield "solver", getattr(settings, "name", None)
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        yield from _named(value) if dataclasses.is_dataclass(value) else [(field.name, value)]
