"""The file from which a stopped run resumes, and how a run is recognised again."""

import dataclasses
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
