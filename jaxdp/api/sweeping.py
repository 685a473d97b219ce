"""The choices that all ways of sweeping share: the stopping rule, and keeping the iterates."""

from typing import Any

from jaxdp.api.arguments import Request
from jaxdp.api.sizes import check_rows_fit, static_count
from jaxdp.execution.options import Options
from jaxdp.solvers.in_place import InPlaceIteration, InPlaceSweep, UndiscountedInPlace
from jaxdp.solvers.loop import Algorithm
from jaxdp.solvers.undiscounted import for_any_discount
from jaxdp.solvers.value_iteration import TextbookValueIteration, ValueIteration
from jaxdp.solvers.wrappers import WithHistory, synchronous


def sweeping(
    request: Request, theta: Any, options: Options, in_place: InPlaceSweep | None = None
) -> Algorithm:
    """Sweeps that stop on the tolerance, or on ``theta`` if it is given."""
    textbook = theta is not None
    if textbook:
        if options.get("tol") is not None:
            raise ValueError(
                "pass tol, which bounds the error, or theta, the textbook rule; not both"
            )
        request.add_positive("theta", theta)
    if in_place is None:
        algorithm = TextbookValueIteration() if textbook else ValueIteration()
        return for_any_discount(algorithm, request.mdp)
    twin = UndiscountedInPlace(in_place)
    return for_any_discount(InPlaceIteration(in_place, textbook), request.mdp, twin)


def with_history(
    algorithm: Algorithm, request: Request, history: Any, in_place: InPlaceSweep | None = None
) -> Algorithm:
    if history is None:
        return algorithm
    length = static_count("history", history, least=0)
    check_rows_fit("the history", request, length + 1, request.mdp.dtype.itemsize)
    return WithHistory(algorithm, length, in_place or synchronous)
