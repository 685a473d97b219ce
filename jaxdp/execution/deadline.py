"""The clock behind ``time_limit``."""

import math
import numbers
import time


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
