"""Watching a long run: its progress bar and its time limit."""

import math
import numbers
import sys
import time
from typing import Any, Self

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
