"""`sweep`: build a chunk, solve it, keep what was asked for, and go on."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from jaxdp.archive import PathLike
from jaxdp.arrays import tracing
from jaxdp.models import MDP
from jaxdp.runtime.watch import Deadline, ProgressBar
from jaxdp.solution import Solution
from jaxdp.solvers.adaptive import solve
from jaxdp.sweeps.chunks import Chunker, Piece, pieces
from jaxdp.sweeps.collecting import Collection
from jaxdp.sweeps.grid import Grid
from jaxdp.sweeps.result import SweepResult
from jaxdp.sweeps.resuming import Journal
from jaxdp.sweeps.worker import Worker, check_call

# Recalled members are summarised this many at a time, to spread the cost of each step.
_RECALLED_TOGETHER = 256


def sweep(
    build: Callable[..., MDP],
    /,
    *,
    batched: str | Iterable[str] = (),
    solver: Callable[..., Solution] = solve,
    summary: Callable[..., Any] | None = None,
    tol: float | None = None,
    max_iterations: int | None = None,
    progress: bool | None = None,
    time_limit: float | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_tag: str | None = None,
    **axes: Any,
) -> SweepResult:
    """Solve ``build(**parameters)`` for every combination of the ``axes``, a chunk at a time.

    A member that fails is named in a warning and in `SweepResult.failures`; the rest are kept.

    Args:
        build: returns one model, the same for the same parameters.
        batched: the axes that ``build`` takes many values of at once. It gets them as NumPy arrays
            of the shapes ``[m, 1]`` and ``[1, n]``, say, and returns a batch ``[m, n]``.
        solver: ``solver(batch)`` returns a `Solution`.
        summary: ``summary(solution)`` of one member returns a number, an array or a dictionary of
            them, which is kept instead of ``values[..., S]`` and ``policy[..., S]``. It also gets
            the parameters that it names.
        tol, max_iterations: passed to the solver.
        progress: whether to show a bar; by default only in a long interactive run.
        time_limit: seconds. Members that it cuts off have the status ``TIME_LIMIT``.
        checkpoint: a file from which the sweep resumes after it is stopped or killed. It builds
            and summarises every member again, and solves only the models that the file lacks.
        checkpoint_tag: a promise that ``build``, ``solver`` and ``summary`` are as they were in
            earlier runs with this tag, whose finished members are then taken as they are.
        axes: each parameter's values: a sequence, or a dictionary from label to value.

    Returns:
        A `SweepResult`, whose arrays have one leading axis for each of the ``axes``. Each member
        has the error bound that the solver gave it.

    Examples:
        >>> def build(reward, discount):
        ...     return jaxdp.DenseMDP([[[1.0]]], [[reward]], discount)
        >>> result = jaxdp.sweep(build, reward=[1.0, 2.0], discount=[0.5, 0.75])
        >>> result["values"][..., 0].round(3).tolist()
        [[2.0, 4.0], [4.0, 8.0]]
    """
    if tracing():
        raise TypeError("sweep runs on the host; inside jit, vmap or grad, solve a batch instead")
    if checkpoint_tag is not None and (checkpoint is None or not isinstance(checkpoint_tag, str)):
        raise ValueError("checkpoint_tag must be text, such as 'v1', and needs checkpoint=path")
    deadline, grid = Deadline(time_limit), Grid(axes, batched)
    bar, collection = ProgressBar(progress, "models", grid.size), Collection(grid.labels)
    given = {"tol": tol, "max_iterations": max_iterations}
    options = {name: value for name, value in given.items() if value is not None}
    check_call("build", build, **axes)
    worker = Worker(grid, collection, solver, options, summary, deadline)

    journal = solutions = None
    if checkpoint is not None:
        journal = Journal(checkpoint, checkpoint_tag, solver, options, collection)
        worker.solutions = solutions = journal.solutions

    def finish(chunk: list[Piece]) -> None:
        worker.keep_recalled()
        if chunk:
            worker.solve(chunk)
        bar.show(collection.count)
        if journal:
            journal.save(only_if_due=True)

    chunker, remaining = Chunker(), deadline.remaining
    try:
        with bar:
            bar.show(collection.count)
            for piece in pieces(build, grid, collection):
                if piece and solutions and not (piece := solutions.recall(piece)):
                    if solutions.waiting >= _RECALLED_TOGETHER:
                        finish([])
                    # The clock stands still, or runs with a short limit would never get further.
                    worker.deadline = Deadline(remaining)
                    continue
                for chunk in chunker.add(piece) if piece else ():
                    finish(chunk)
                if not (remaining := worker.deadline.remaining):
                    break
            finish([])
            for chunk in chunker.rest():
                if not (worker.deadline.passed and collection.count):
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
