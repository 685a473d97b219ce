"""`sweep`: build a chunk, solve it, keep what was asked for, and go on."""

import warnings
from collections.abc import Callable
from typing import Any

from jaxdp.api.solvers import solve
from jaxdp.archive import PathLike
from jaxdp.execution.deadline import Deadline
from jaxdp.execution.progress import ProgressBar
from jaxdp.models.arrays import tracing
from jaxdp.models.base import MDP
from jaxdp.solvers.solution import Solution
from jaxdp.sweeps.building import Builder
from jaxdp.sweeps.chunks import Chunker, Piece
from jaxdp.sweeps.collecting import Collection
from jaxdp.sweeps.grid import Grid
from jaxdp.sweeps.identity import identify
from jaxdp.sweeps.result import SweepResult
from jaxdp.sweeps.resuming import Journal
from jaxdp.sweeps.worker import Worker, check_call


def sweep(
    build: Callable[..., MDP],
    /,
    *,
    solver: Callable[..., Solution] = solve,
    summary: Callable[..., Any] | None = None,
    tol: float | None = None,
    max_iterations: int | None = None,
    progress: bool | None = None,
    time_limit: float | None = None,
    checkpoint: PathLike | None = None,
    **axes: Any,
) -> SweepResult:
    """Solve ``build(**parameters)`` for every combination of the ``axes``, a chunk at a time.

    A member that fails is named in a warning and in `SweepResult.failures`; the rest are kept.

    Args:
        build: returns one model, the same for the same parameters. It runs under ``vmap`` along
            the axes where it can, and is called for each value of the others.
        solver: ``solver(batch)`` returns a `Solution`.
        summary: ``summary(solution)`` of one member returns a number, an array or a dictionary of
            them, which is kept instead of ``values[..., S]`` and ``policy[..., S]``. It also gets
            the parameters that it names.
        tol, max_iterations: passed to the solver.
        progress: whether to show a bar; by default only in a long interactive run.
        time_limit: seconds. Members that it cuts off have the status ``TIME_LIMIT``.
        checkpoint: a file from which the same sweep resumes after it is stopped or killed.
        axes: each parameter's values: a sequence, or a dictionary from label to value.
    """
    if tracing():
        raise TypeError("sweep runs on the host; inside jit, vmap or grad, solve a batch instead")
    deadline, grid = Deadline(time_limit), Grid(axes)
    bar, collection = ProgressBar(progress, "models", grid.size), Collection(grid)
    given = {"tol": tol, "max_iterations": max_iterations}
    options = {name: value for name, value in given.items() if value is not None}
    check_call("build", build, **axes)
    worker = Worker(grid, collection, solver, options, summary, deadline)

    journal = None
    if checkpoint is not None:
        identity = identify(grid, build, solver, options, summary)
        journal = Journal(checkpoint, identity, grid, collection)
        journal.resume(build)

    def built(number: int, outcome: MDP | Exception) -> None:
        if isinstance(outcome, Exception):
            collection.add_error(number, outcome)
        elif journal:
            journal.sample(number, outcome)

    def finish(chunk: list[Piece]) -> None:
        worker.solve(chunk)
        bar.show(collection.count)
        if journal:
            journal.save(only_if_due=True)

    chunker = Chunker(grid.size - collection.count)
    try:
        with bar:
            bar.show(collection.count)
            for piece in Builder(build, grid, collection.finished, built).pieces():
                for chunk in chunker.add(piece) if piece else ():
                    finish(chunk)
                if deadline.passed:
                    break
            for chunk in chunker.rest():
                if not (deadline.passed and collection.count):
                    finish(chunk)
            bar.show(collection.count)
    finally:
        if journal:
            journal.save()

    collection.raise_if_all_failed()
    result = collection.result()
    if not result.converged.all():
        text = f"{result.describe_failures()}\nThe others are kept; .failures lists these."
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    return result
