"""Structured models

Each model is built anew in every timed call of jaxdp, and solved to 1e-6. Beside it is JAX written
by hand for that one model, in `benchmarks/structured.py`. Neither time includes compiling.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import jaxdp
from benchmarks import structured
from benchmarks.race import Options
from benchmarks.report import duration, table
from benchmarks.timing import best_time


def race(label: str, make: Callable, average: bool, seconds: float) -> dict:
    build, by_hand = make()
    solver = jaxdp.relative_value_iteration if average else jaxdp.solve

    def solve() -> jaxdp.Solution:
        return solver(build(), tol=structured.TOLERANCE)

    with jax.enable_x64(True):
        solution, expected = solve(), np.asarray(by_hand())
        own, other = (best_time(call, seconds) for call in (solve, by_hand))
    error = abs(np.asarray(solution.gain if average else solution.values) - expected).max()
    correct = bool(error <= 2 * structured.TOLERANCE)
    peer = {"peer": "JAX by hand", "seconds": other, "correct": correct}
    return {"label": label, "seconds": own, "peers": [peer], "correct": correct}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    quick, seconds = options.quick, 0 if options.quick else 1
    grids = [(20, 3)] if quick else [(150, 100), (1000, 7), (1000, 100)]
    models = {
        f"savings-{wealth}x{incomes}": (
            f"savings, {wealth:,} wealth levels × {incomes} incomes",
            partial(structured.savings, wealth, incomes),
            False,
        )
        for wealth, incomes in grids
    }
    if not quick:
        label = "inventory, 101 stock levels × 100 discounts"
        models["markov-discount"] = label, partial(structured.inventory, 100, 100), False
        label = "two perishable products, average reward"
        models["two-products"] = label, partial(structured.two_products, (5, 5), (10, 10)), True
    return {name: partial(race, *model, seconds) for name, model in models.items()}


def tables(rows: list[dict]) -> dict[str, str]:
    times = [(row["label"], row["seconds"], row["peers"][0]["seconds"]) for row in rows]
    lines = [[label, duration(a), duration(b), f"{b / a:.1f}×"] for label, a, b in times]
    return {"structured": table(["model", "jaxdp", "JAX by hand", "ratio"], lines)}
