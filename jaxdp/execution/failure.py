"""Making failure loud."""

import jax.numpy as jnp
import numpy as np

from jaxdp.models.arrays import Array
from jaxdp.solvers.solution import Solution, Status

CAUSES = {
    Status.MAX_ITERATIONS: "reached max_iterations; raise it, loosen tol, or use jaxdp.solve",
    Status.STALLED: "stalled, as rounding error exceeds the tolerance; loosen it or use float64",
    Status.INVALID: (
        "met NaN or overflow; build the model outside jit and vmap to have it checked, "
        "or scale the rewards down"
    ),
    Status.UNBOUNDED: "has an unbounded value; discount it, or use relative_value_iteration",
    Status.MULTICHAIN: "has states with different gains, so no single gain describes it",
    Status.TIME_LIMIT: "ran out of time; raise time_limit",
}


class ConvergenceError(RuntimeError):
    """Some members missed their tolerance. ``solution`` holds the whole result."""

    def __init__(self, solution: Solution) -> None:
        super().__init__(solution)
        self.solution = solution

    def __str__(self) -> str:
        status = np.asarray(self.solution.status)
        causes = [_describe(self.solution, Status(s)) for s in np.unique(status) if s]
        return "\n".join([*causes, "The result is in .solution; throw=False returns it instead."])


def _describe(solution: Solution, cause: Status) -> str:
    failed = np.asarray(solution.status) == cause
    who = "The model"
    if failed.ndim:
        places = [tuple(p) if len(p) > 1 else p[0] for p in np.argwhere(failed)[:5].tolist()]
        listed = ", ".join(map(str, places)) + (", ..." if failed.sum() > 5 else "")
        who = f"{failed.sum()} of {failed.size} members ({listed}): each"
    bound = np.asarray(solution.error_bound)[failed].max()
    iterations = np.asarray(solution.iterations)[failed].max()
    return f"{who} {CAUSES[cause]}. The error bound is {bound:.3g} at iteration {iterations}."


def raise_on_failure(solution: Solution) -> None:
    if not np.asarray(solution.converged).all():
        raise ConvergenceError(solution)


def mask_failures(solution: Solution) -> Solution:
    """NaN for failed members, where nothing can be raised."""

    def mask(field: Array) -> Array:
        converged = solution.converged
        spread = converged.reshape(converged.shape + (1,) * (field.ndim - converged.ndim))
        return jnp.where(spread, field, np.nan)

    fields = {name: getattr(solution, name) for name in ("values", "q", "gain")}
    return solution.replace(**{name: mask(x) for name, x in fields.items() if x is not None})
