"""Watching a long run from the host: its time limit, its progress bar and its checkpoint."""

import contextlib
import math
import numbers
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

import numpy as np

from jaxdp.runtime.checkpoint import SolverCheckpoint
from jaxdp.runtime.options import Options

# A run this long is worth a bar that nobody asked for.
_LONG_SECONDS = 2.0


def _interactive() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


class ProgressBar:
    """Counts ``unit``, out of ``total`` if that is known. Use it as a context, from one thread.

    With ``progress=None`` it appears once the run is long, in a terminal or a notebook.
    """

    def __init__(self, progress: bool | None, unit: str, total: int | None = None) -> None:
        if progress not in (None, True, False):
            raise ValueError(f"progress must be True, False or None, not {progress!r}")
        self._progress, self._unit, self._total = progress, unit, total
        self._started = time.monotonic()
        self._bar: Any = None

    def show(self, done: int, error_bound: float | None = None) -> None:
        """``done`` counts from the start, with whatever a resumed run did before."""
        note = "" if error_bound is None else f"error ≤ {error_bound:.2g}"
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(done - self._bar.n)
        elif self.wanted:
            from tqdm.auto import tqdm  # slow to import, and most runs are short

            unit = f" {self._unit}"
            self._bar = tqdm(total=self._total, initial=done, unit=unit, postfix=note, miniters=0)

    @property
    def wanted(self) -> bool:
        """Whether `show` would show anything now."""
        if self._progress is None and time.monotonic() - self._started > _LONG_SECONDS:
            self._progress = _interactive()
        return bool(self._progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


class Deadline:
    """The moment ``time_limit`` seconds from now; never, if that is None."""

    def __init__(self, time_limit: float | None) -> None:
        if time_limit is None:
            time_limit = math.inf
        elif not isinstance(time_limit, numbers.Real) or not time_limit >= 0:
            raise ValueError(f"time_limit must be a number of seconds, not {time_limit!r}")
        self._end = time.monotonic() + float(time_limit)

    @property
    def remaining(self) -> float:
        """Seconds, at least 0."""
        return max(0.0, self._end - time.monotonic())

    @property
    def passed(self) -> bool:
        return not self.remaining


class Work(Protocol):
    """A solve that pauses now and then, so that it can be watched."""

    def progress(self) -> tuple[int, float | None]:
        """How much is done, and the largest error bound of what is not."""

    def saved(self) -> dict[str, np.ndarray]:
        """What a checkpoint should hold; nothing if there is no news."""


class Watch:
    """All that one call of a solver wants done between its pieces of work.

    ``job`` is the model and the problem, by which a checkpoint recognises the call.
    """

    def __init__(self, options: Options, *job: Any) -> None:
        self.deadline, self._progress = Deadline(options.get("time_limit")), options.get("progress")
        path = options.get("checkpoint")
        self.checkpoint = None if path is None else SolverCheckpoint(path, *job)

    @property
    def may_stop(self) -> bool:
        """Whether the work may have to stop early, and leave something to go on from."""
        return self.checkpoint is not None or self.deadline.remaining < math.inf

    @contextlib.contextmanager
    def over(self, work: Work, unit: str, total: int | None) -> Iterator[Callable[[], None]]:
        """Gives the function to call in each pause. However the work ends, it is saved."""

        def save() -> None:
            if self.checkpoint and (arrays := work.saved()):
                self.checkpoint.save(arrays)

        def attend() -> None:
            if bar.wanted:
                bar.show(*work.progress())
            if self.checkpoint and self.checkpoint.due:
                save()

        with ProgressBar(self._progress, unit, total) as bar:
            try:
                yield attend
            finally:
                save()
