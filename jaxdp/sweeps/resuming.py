"""A sweep's checkpoint."""

import time
from collections.abc import Callable

import numpy as np

from jaxdp.archive import PathLike
from jaxdp.execution.checkpoint import Checkpoint
from jaxdp.execution.fingerprint import fingerprint
from jaxdp.models.base import MDP
from jaxdp.sweeps.collecting import Collection
from jaxdp.sweeps.grid import Grid

_MOST_REBUILT = 32


class Journal:
    """Knows a sweep by its ``identity`` and by a sample of its models.

    The sample shows what the code cannot, such as a changed input file.
    """

    def __init__(self, path: PathLike, identity: str, grid: Grid, collection: Collection) -> None:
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
        places = set(enumerate(self._grid.index(number)))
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
