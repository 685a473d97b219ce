"""What new processes run. Nothing slow is imported at the top, so that each pays for its own."""

import importlib

import numpy as np

from benchmarks.cases import Case
from benchmarks.timing import timed


def import_time() -> float:
    """jaxdp imports a name when it is first used, so the usual ones are part of this."""
    importlib.import_module("jax")
    return timed(exec, "from jaxdp import DenseMDP, FunctionMDP, SparseMDP, solve", {})[1]


def solve_each(cases: list[Case]) -> list[tuple[np.ndarray, float]]:
    """Build and solve each case with jaxdp: its values, and the seconds that this took."""
    import_time()
    return [timed(lambda case: np.asarray(case.solve().values), case) for case in cases]
