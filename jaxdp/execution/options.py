"""The keywords that all iterative solvers share."""

from typing import Any, TypedDict


class Options(TypedDict, total=False):
    """The keywords that all iterative solvers share.

    Attributes:
        tol: The largest error to accept, one number or one for each member. The default suits the
            scale of the values: 1e-6 in float64, and 1e-5 to 1e-4 of the largest in float32.
        max_iterations: Ten million by default.
        initial_values: ``[..., S]``, where to start.
        throw: If true, as by default, a member that misses its tolerance raises
            `ConvergenceError`, or has NaN values under ``jit`` and ``vmap``. If false, it returns
            its last iterate and status.
    """

    tol: Any
    max_iterations: Any
    initial_values: Any
    throw: bool
