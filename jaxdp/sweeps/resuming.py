"""A sweep's checkpoint: its results so far, and the solutions from which it resumes."""

import warnings
from collections.abc import Mapping

import numpy as np

from jaxdp import archive
from jaxdp.runtime.checkpoint import Checkpoint
from jaxdp.sweeps.collecting import Collection
from jaxdp.sweeps.recalling import Solutions, digest
from jaxdp.sweeps.result import SweepResult, pack_named, unpack_named

_KIND, _UNLABELLED_KIND = CHECKPOINT_KINDS = "sweep in progress", "sweep checkpoint"


def results_so_far(kind: str, entries: Mapping[str, np.ndarray]) -> SweepResult:
    """The results in a checkpoint of one of the `CHECKPOINT_KINDS`.

    The first format holds no axes. Its result has the one axis ``member``, whose labels are the
    finished members' places in the flattened grid.
    """
    if kind == _KIND:
        axes = unpack_named("axis", entries)
    else:
        members, axis = entries["members"], "member"
        while axis in entries["names"].tolist():
            axis += "_"
        axes = {axis: members}
        entries = {
            name: np.searchsorted(members, entry) if name.startswith("members") else entry
            for name, entry in entries.items()
        }
    collection = Collection(axes)
    collection.restore(entries)
    if kind == _KIND:
        collection.restore_errors(entries)
    return collection.result()


class Journal:
    """The file at ``path``. ``solver`` is a `solver_digest`.

    With a ``tag``, the results that were saved under it go straight into the ``collection``.
    Without one, only ``solutions`` are taken up, and each must be matched by a rebuilt model.
    """

    def __init__(
        self,
        path: archive.PathLike,
        tag: str | None,
        solver: str | None,
        options: Mapping[str, object],
        collection: Collection,
    ) -> None:
        self._file, self._collection = Checkpoint(path, CHECKPOINT_KINDS), collection
        saved, self._file.saved = self._file.saved, {}

        self.solutions = None
        if tag is not None:
            axes = [(name, labels.tolist()) for name, labels in collection.axes.items()]
            settings = [(name, np.asarray(value).tolist()) for name, value in options.items()]
            self._study = digest(tag, axes, solver, settings)
            if usable := str(saved.get("study")) == self._study:
                collection.restore(saved)
        elif solver is not None:
            self._study, usable = "", "solution_fields" in saved
            self.solutions = Solutions(solver, collection.finished.size, saved)
        else:
            self._study, usable = "", False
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
