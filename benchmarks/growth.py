"""What ten times the input costs in time and memory, for solving, building and converting."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import jaxdp
from benchmarks.cases import Case
from benchmarks.race import Options
from benchmarks.report import duration, ratio, size, table
from benchmarks.survey import garnet, uneven_rows
from benchmarks.throughput import Hashed
from benchmarks.timing import best_time, peak_bytes, reset_peak, resident_bytes, timed
from benchmarks.workloads import full_rows

# Each function below takes a size and prepares a call, whose input is proportional to that size.
Call = Callable[[], Any]


def solving(make: Callable[[int], Case]) -> Callable[[int], Call]:
    return lambda count: partial(lambda case: jaxdp.solve(case.model()), make(count))


def solving_a_function(states: int) -> Call:
    return partial(jaxdp.solve, Hashed("function", states, outcomes=4, dtype=np.float32).model())


def stack(members: int) -> Call:
    models = [garnet(states, 4, 3).model() for states in (20, 30)]
    return partial(jaxdp.stack, models * (members // 2))


def save_and_load(states: int) -> Call:
    mdp = garnet(states, 4, 4).model()

    def call() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            jaxdp.save(Path(folder, "model.npz"), mdp)
            return jaxdp.load(Path(folder, "model.npz"))

    return call


def from_quantecon(states: int) -> Call:
    case = garnet(states, 4, 4)
    s, a = np.divmod(np.arange(4 * states), 4)
    pairs = SimpleNamespace(
        R=case.rewards.ravel(), Q=case.csr(), beta=0.9, s_indices=s, a_indices=a
    )
    return partial(jaxdp.from_quantecon, pairs)


def from_mdptoolbox(states: int) -> Call:
    case = garnet(states, 4, 4)
    matrix = case.csr()
    return partial(jaxdp.from_mdptoolbox, [matrix[a::4] for a in range(4)], case.rewards, 0.9)


def from_gymnasium(states: int) -> Call:
    outcomes = {
        s: {a: [(0.5, (s + a) % states, 1.0, False), (0.5, s // 2, 0.0, False)] for a in range(4)}
        for s in range(states)
    }
    return partial(jaxdp.from_gymnasium, SimpleNamespace(P=outcomes), 0.9)


def from_table(states: int) -> Call:
    import pandas

    entries = garnet(states, 4, 4).csr().tocoo()
    columns = {"state": entries.row // 4, "action": entries.row % 4, "next_state": entries.col}
    frame = pandas.DataFrame(columns | {"probability": entries.data, "reward": 1.0})
    return partial(jaxdp.from_table, frame, 0.9)


def estimate_mdp(records: int) -> Call:
    rng, shape = np.random.default_rng(0), {"num_states": records // 20, "num_actions": 4}
    before, after = rng.integers(records // 20, size=(2, records))
    log = before, rng.integers(4, size=records), rng.random(records), after
    return partial(jaxdp.learning.estimate_mdp, *log, **shape, discount=0.9)


# name: (what prepares the call, the larger size, what the size counts)
CALLS: dict[str, tuple[Callable[[int], Call], int, str]] = {
    "solve-dense": (solving(lambda n: full_rows(round(n**0.5), 4)), 4_000_000, "pairs of states"),
    "solve-batch": (solving(lambda n: garnet(32, 4, 4, members=n, sparse=False)), 5000, "members"),
    "solve-sparse": (solving(lambda n: garnet(n, 4, 4)), 1_000_000, "states"),
    "solve-actions": (solving(lambda n: garnet(2000, n, 4)), 1000, "actions"),
    "solve-uneven": (solving(uneven_rows), 200_000, "states"),
    "solve-function": (solving_a_function, 1_000_000, "states"),
    "stack": (stack, 4000, "members"),
    "save-and-load": (save_and_load, 200_000, "states"),
    "from_quantecon": (from_quantecon, 200_000, "states"),
    "from_mdptoolbox": (from_mdptoolbox, 200_000, "states"),
    "from_gymnasium": (from_gymnasium, 50_000, "states"),
    "from_table": (from_table, 100_000, "states"),
    "estimate_mdp": (estimate_mdp, 2_000_000, "records"),
}


def run(name: str, options: Options) -> dict:
    prepare, largest, unit = CALLS[name]
    largest //= 50 if options.quick else 1
    row: dict = {"sizes": [largest // 10, largest], "unit": unit, "seconds": [], "bytes": []}
    for count in row["sizes"]:
        call = prepare(count)
        timed(call)
        reset_peak()
        before = resident_bytes()
        row["seconds"].append(best_time(call, options.seconds / 5))
        row["bytes"].append(peak_bytes() - before)
    return row


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    return {name: partial(run, name, options) for name in CALLS}


def tables(rows: list[dict]) -> dict[str, str]:
    cells = (
        [
            row["name"],
            "{:,} → {:,} ".format(*row["sizes"]) + row["unit"],
            " → ".join(map(duration, row["seconds"])),
            ratio(row["seconds"][1] / row["seconds"][0]),
            " → ".join(map(size, row["bytes"])),
        ]
        for row in rows
    )
    return {"growth": table(["call", "input", "time", "growth", "extra memory"], cells)}
