"""The file from which a killed run resumes."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdp import archive

_LEAST_SECONDS = 1.0
# The share of a run's time that may go to writing.
_OVERHEAD = 0.02


class Checkpoint:
    """The file at ``path``, of one ``kind``, for the job with this `fingerprint`.

    ``saved`` holds what an earlier run left, or None. A file of any other job is refused.
    """

    def __init__(self, path: archive.PathLike, kind: str, fingerprint: str) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a file, not {path!r}")
        self._path, self._kind, self._fingerprint = path, kind, fingerprint
        self._next = time.monotonic() + _LEAST_SECONDS
        if not (directory := Path(path).resolve().parent).is_dir():
            raise FileNotFoundError(f"cannot write {path}: there is no directory {directory}")
        self.saved: dict[str, np.ndarray] | None = None
        if Path(path).exists():
            self.saved = archive.read(path, kind)
            if str(self.saved.pop("fingerprint", "")) != fingerprint:
                raise ValueError(
                    f"{path} is the checkpoint of another model, solver or settings; "
                    "give this run another path, or delete that file"
                )

    @property
    def due(self) -> bool:
        """Whether enough time has passed to make another write cheap by comparison."""
        return time.monotonic() >= self._next

    def save(self, arrays: Mapping[str, Any]) -> None:
        started = time.monotonic()
        archive.write(self._path, self._kind, {**arrays, "fingerprint": self._fingerprint})
        now = time.monotonic()
        self._next = now + max(_LEAST_SECONDS, (now - started) / _OVERHEAD)
