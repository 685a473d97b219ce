"""Solving the members of a batch in turn, with a progress bar, a time limit and a checkpoint."""

from collections.abc import Callable

import jax
import numpy as np

from jaxdp.runtime.checkpoint import Checkpoint
from jaxdp.runtime.watch import Deadline, ProgressBar
from jaxdp.solution import Solution, Status

_FIELDS = "values", "policy", "error_bound", "iterations", "converged", "status"


def in_turn(
    solve: Callable[[int, Callable[[], bool]], Solution | None],
    numbers: np.ndarray,
    bar: ProgressBar,
    deadline: Deadline,
    checkpoint: Checkpoint | None,
    job: str,
) -> Solution | None:
    """A row for each of ``solve(number, out_of_time)``; None if one is, or the file is not ours.

    A checkpoint keeps only whole members, so a resumed run finishes one whatever the time limit.
    """
    header, saved = {"job": job, "code": "along the graph"}, checkpoint.saved if checkpoint else {}
    if saved and any(str(saved.get(name)) != header[name] for name in header):
        return None
    late = np.append(saved.get("status", []), Status.TIME_LIMIT) == Status.TIME_LIMIT
    resumed = int(late.argmax())
    solutions = [Solution(**{x: saved[x][i] for x in _FIELDS}) for i in range(resumed)]

    def table() -> Solution:
        return jax.tree.map(lambda *members: np.stack(members), *solutions)

    def save() -> None:
        if checkpoint and len(solutions) > resumed:
            rows = table()
            checkpoint.save({name: getattr(rows, name) for name in _FIELDS} | header)

    def out_of_time() -> bool:
        bar.show(len(solutions))
        return deadline.passed and not (saved and len(solutions) == resumed)

    try:
        for number in numbers[resumed:].tolist():
            if (found := solve(number, out_of_time)) is None:
                return None
            solutions.append(found)
            if checkpoint and checkpoint.due:
                save()
    finally:
        save()
    bar.show(len(solutions))
    return table()
