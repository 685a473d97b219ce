"""Making failure loud."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, precision_of
from jaxdp.solution import Solution, Status

_LISTED = 5

CAUSES = {
    Status.MAX_ITERATIONS: "reached max_iterations; raise it, loosen tol, or use jaxdp.solve",
    Status.STALLED: "stalled, as rounding error exceeds the tolerance; pass a larger tol",
    Status.INVALID: (
        "met NaN or overflow; build the model outside jit and vmap to have it checked, "
        "or scale the rewards down"
    ),
    Status.UNBOUNDED: (
        "has an unbounded value; mark an end as terminal, discount it, "
        "or use relative_value_iteration"
    ),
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
        listed = _listed(list(map(_member, np.argwhere(failed)[:_LISTED].tolist())), failed.sum())
        who = f"{failed.sum()} of {failed.size} members ({listed}): each"
    bound = np.asarray(solution.error_bound)[failed].max()
    iterations = np.asarray(solution.iterations)[failed].max()
    sentences = [
        f"{who} {CAUSES[cause]}.",
        *_where(solution, cause, tuple(np.argwhere(failed)[0].tolist())),
        f"The error bound is {bound:.3g} at iteration {iterations}.",
    ]
    if cause == Status.STALLED and bound < np.inf and bound.dtype == np.float32:
        sentences.append("A float64 model has less rounding error.")
    if cause == Status.STALLED and bound == np.inf:
        sentences.append(
            "With γ = 1, a loop whose rewards cancel (+1, -1, ...) has no total reward, "
            "and episodes of over 1e8 steps defeat float64."
        )
    return " ".join(sentences)


def _where(solution: Solution, cause: Status, member: tuple[int, ...]) -> list[str]:
    """The states at which the first failed member's values show the cause."""
    if cause not in (Status.UNBOUNDED, Status.INVALID) or not _is_here(solution.values):
        return []
    values = np.asarray(solution.values)[member]
    values = values.reshape(-1, values.shape[-1])[0]  # of a horizon, the first stage
    marks = {"can add up to +inf": values == np.inf, "can add up to -inf": values == -np.inf}
    if cause == Status.INVALID:
        faulty = ~np.isfinite(values)
        marks = {} if faulty.all() else {"got no finite value": faulty}
    sentences = []
    for fault, marked in marks.items():
        if count := np.count_nonzero(marked):
            states = np.flatnonzero(marked)[:_LISTED].tolist()
            names = [solution.labels.states[s] for s in states] if solution.labels else states
            start = f"In member {_member(member)}, state" if member else "State"
            sentences.append(f"{start}{'s' if count > 1 else ''} {_listed(names, count)} {fault}.")
    return sentences


def _member(index: Sequence[int]) -> Any:
    return tuple(index) if len(index) > 1 else index[0]


def _listed(first: list[Any], count: Any) -> str:
    return ", ".join(map(repr, first)) + (", ..." if count > len(first) else "")


def _is_here(array: Array) -> bool:
    return getattr(array, "is_fully_addressable", True) or array.is_fully_replicated


def raise_on_failure(solution: Solution) -> None:
    """The caller's own time limit only warns: the result so far is what was asked for."""
    if not _is_here(solution.converged):
        from jax.experimental import multihost_utils

        # All processes must raise alike, or some would wait for the others for ever.
        names = "converged", "status", "error_bound", "iterations"
        fields = {name: getattr(solution, name) for name in names}
        with precision_of(solution.error_bound.dtype):
            solution = solution.replace(**multihost_utils.process_allgather(fields, tiled=True))
    if np.asarray(solution.converged).all():
        return
    if not np.isin(np.asarray(solution.status), (Status.CONVERGED, Status.TIME_LIMIT)).all():
        raise ConvergenceError(solution)
    warnings.warn(_describe(solution, Status.TIME_LIMIT), RuntimeWarning, stacklevel=2)


def mask_failures(solution: Solution) -> Solution:
    """NaN for failed members, where nothing can be raised."""

    def mask(field: Array) -> Array:
        converged = solution.converged
        spread = converged.reshape(converged.shape + (1,) * (field.ndim - converged.ndim))
        return jnp.where(spread, field, np.nan)

    fields = {
        name: getattr(solution, name) for name in ("values", "q", "gain", "gains", "log_policy")
    }
    if jnp.issubdtype(solution.policy.dtype, jnp.floating):
        fields["policy"] = solution.policy
    return solution.replace(**{name: mask(x) for name, x in fields.items() if x is not None})


class UnconvergedResult(ConvergenceError):
    """A `ConvergenceError` whose ``solution`` is whatever the call would have returned."""

    def __init__(self, solution: Any, message: str) -> None:
        super().__init__(solution)
        self.args = (solution, message)

    def __str__(self) -> str:
        return self.args[1]
