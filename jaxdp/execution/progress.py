"""The progress bar of a long run."""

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
