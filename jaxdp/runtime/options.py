"""The keywords that all iterative solvers share."""

from typing import Any, TypedDict

from jaxdp.archive import PathLike
from jaxdp.arrays import ArrayLike


class Options(TypedDict, total=False):
    """The keywords that all iterative solvers share.

    Attributes:
        tol: The largest error to accept, one number or one for each member. The default suits the
            scale of the values: 1e-6 in float64, and 1e-5 to 1e-4 of the largest in float32.
        rtol: The largest error to accept at each state, as a share of that state's own value. It
            replaces the default of ``tol``; if both are given, a state may meet either. Only
            `solve`, `evaluate_policy`, `reach_probability` and `shortest_path` take it, and not
            under ``jit`` or ``vmap``.
        max_iterations: Ten million by default.
        initial_values: ``[..., S]``, or a Series or dictionary by state: where to start.
        throw: If true, as by default, a member that misses its tolerance raises
            `ConvergenceError`, or has NaN values under ``jit`` and ``vmap``. If false, it returns
            its last iterate and status.
        progress: Whether to show a progress bar. By default it appears in a terminal or a
            notebook, once the run is long.
        time_limit: Seconds, after which unfinished members end with `Status.TIME_LIMIT`, their
            values so far, and a true bound. That warns, and does not raise.
        checkpoint: A file that is kept up to date, and from which the same call resumes.
        devices: Where to solve: a device, a list to spread the work over, or a platform's name,
            such as ``"cpu"`` or ``"gpu"``, for all its devices.

    The last four do not work under ``jit`` or ``vmap``.
    """

    tol: ArrayLike | None
    rtol: ArrayLike | None
    max_iterations: ArrayLike | None
    initial_values: Any
    throw: bool
    progress: bool | None
    time_limit: float | None
    checkpoint: PathLike | None
    devices: Any


HOST_OPTIONS = "progress", "time_limit", "checkpoint", "devices"
