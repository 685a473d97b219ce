"""The error for results that are not a solver's `Solution`."""

from typing import Any

from jaxdp.execution.failure import ConvergenceError


class UnconvergedResult(ConvergenceError):
    """A `ConvergenceError` whose ``solution`` is whatever the call would have returned."""

    def __init__(self, solution: Any, message: str) -> None:
        super().__init__(solution)
        self.args = (solution, message)

    def __str__(self) -> str:
        return self.args[1]
