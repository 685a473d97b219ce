"""Solving a chunk of a sweep, and keeping what was asked for."""

import collections
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxdp.models import MDP
from jaxdp.models.labels import Labels
from jaxdp.runtime.failure import ConvergenceError
from jaxdp.runtime.watch import Deadline
from jaxdp.solution import Solution, Status
from jaxdp.sweeps.chunks import Piece, joined
from jaxdp.sweeps.collecting import Collection, Fields
from jaxdp.sweeps.grid import Grid
from jaxdp.sweeps.result import REPORTS
from jaxdp.sweeps.resuming import Solutions

# Raised by a solver or summary for a whole first chunk, these are slips in the code.
_MISTAKES = NameError, AttributeError, TypeError, ImportError


def _signature(function: Callable) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return inspect.signature(lambda *arguments, **keywords: None)


def check_call(name: str, function: object, /, *arguments: Any, **keywords: Any) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    try:
        _signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        call = ", ".join([*("..." for _ in arguments), *(f"{key}=..." for key in keywords)])
        raise TypeError(
            f"sweep calls {name}({call}), which fails: {error}; "
            "functools.partial can fix other arguments"
        ) from None


def _accepts(function: Callable, keyword: str) -> bool:
    try:
        _signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


def _named_by(summary: Callable, parameters: Iterable[str]) -> list[str]:
    """The parameters that ``summary`` takes after the solution."""
    named = []
    if callable(summary):
        first = next(iter(_signature(summary).parameters), None)
        named = [name for name in parameters if name != first and _accepts(summary, name)]
    check_call("summary", summary, None, **dict.fromkeys(named))
    return named


class Worker:
    """Turns chunks into entries of the collection, and of ``solutions`` if it is given any."""

    def __init__(
        self,
        grid: Grid,
        collection: Collection,
        solver: Callable[..., Solution],
        options: dict[str, Any],
        summary: Callable[..., Any] | None,
        deadline: Deadline,
    ) -> None:
        self._grid, self._collection, self.deadline = grid, collection, deadline
        self.solutions: Solutions | None = None
        self._solver, self._summary = solver, summary
        check_call("solver", solver, None, **options)
        self._options = options | ({"progress": False} if _accepts(solver, "progress") else {})
        self._timed = np.isfinite(deadline.remaining) and _accepts(solver, "time_limit")
        if self._timed and _accepts(solver, "throw"):  # or it would warn beside the sweep
            self._options["throw"] = False
        self._named = [] if summary is None else _named_by(summary, grid.values)

    def solve(self, chunk: list[Piece]) -> None:
        before = self._collection.count
        try:
            piece = joined(chunk)
            solution = self._solution(piece.mdp)
        except Exception:  # solving members alone finds those at fault
            for piece in chunk:
                self._solve_alone(piece)
        else:
            self._keep_solved(piece.members, solution)
        self._raise_mistake(before)

    def keep_recalled(self) -> None:
        before = self._collection.count
        for recalled in self.solutions.recalled() if self.solutions else ():
            self._keep(*recalled)
        self._raise_mistake(before)

    def _raise_mistake(self, before: int) -> None:
        collection = self._collection
        several = collection.count - before > 1
        if several and collection.only_errors and isinstance(collection.last_error, _MISTAKES):
            raise collection.last_error

    def _solve_alone(self, piece: Piece) -> None:
        for place in np.ndindex(piece.members.shape):
            number = int(piece.members[place])
            if self.deadline.passed:
                return
            try:
                solution = self._solution(piece.mdp[place] if place else piece.mdp)
            except Exception as error:
                self._collection.add_error(number, error)
            else:
                self._keep_solved(np.array(number), solution)

    def _solution(self, mdp: MDP) -> Solution:
        limit = {"time_limit": self.deadline.remaining} if self._timed else {}
        try:
            solution = self._solver(mdp, **self._options, **limit)
        except ConvergenceError as error:
            solution = error.solution
        if not isinstance(solution, Solution):
            raise TypeError(f"solver must return a Solution, not {type(solution).__name__}")
        if np.shape(solution.status) != mdp.batch_shape:
            raise TypeError("solver must give one answer for each model, and add no batch axes")
        return solution

    def _keep_solved(self, members: np.ndarray, solution: Solution) -> None:
        fields = {
            name: np.asarray(field).reshape(members.size, *field.shape[members.ndim :])
            for name, field in vars(solution).items()
            if hasattr(field, "shape")
        }
        if self.solutions:
            self.solutions.add(members.ravel(), fields)
        self._keep(members.ravel(), fields, solution.labels)

    def _keep(self, members: np.ndarray, fields: Fields, labels: Labels | None) -> None:
        collection = self._collection
        begun = (fields["status"] == Status.TIME_LIMIT) & (fields["iterations"] > 0)
        answered = begun | (fields["status"] == Status.CONVERGED)
        rows = {name: field[answered] for name, field in fields.items()}
        if self._summary is not None:
            self._summarise(self._summary, members[answered], rows, labels)
        else:
            for name in (name for name in rows if name not in REPORTS):
                collection.add_rows(name, members[answered], rows[name])
        new = ~collection.finished[members]  # the summary may have failed for some
        collection.add_reports(members[new], {name: fields[name][new] for name in REPORTS})

    def _summarise(
        self, summary: Callable, members: np.ndarray, fields: Fields, labels: Labels | None
    ) -> None:
        columns = collections.defaultdict(list)
        for place, number in enumerate(members.tolist()):
            own = Solution(**{name: field[place] for name, field in fields.items()}, labels=labels)
            parameters = self._grid.parameters(number) if self._named else {}
            try:
                outputs = _outputs(summary(own, **{name: parameters[name] for name in self._named}))
            except Exception as error:
                self._collection.add_error(number, error)
                continue
            for name, output in outputs:
                columns[name, output.shape, output.dtype.kind].append((number, output))
        for (name, *_), column in columns.items():
            self._collection.add_rows(name, *map(np.array, zip(*column, strict=True)))


def _outputs(returned: object) -> list[tuple[str, np.ndarray]]:
    named = returned.items() if isinstance(returned, Mapping) else [("summary", returned)]
    outputs = [(str(name), np.asarray(value)) for name, value in named]
    for name, output in outputs:
        if output.dtype.kind not in "biufcU":
            raise TypeError(
                f"summary must return numbers, arrays or text, or a dictionary of them; "
                f"{name} is {output}"
            )
    return outputs
