"""From a cold start

Each time is measured in a new process, and includes whatever has to be compiled or loaded.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks.cases import Case, garnet
from benchmarks.peers import Setting
from benchmarks.race import Options, race_scripts, race_table, time_peers
from benchmarks.reference import judge, reference
from benchmarks.report import duration, table
from benchmarks.scripts import import_time, solve_each
from benchmarks.suites.workloads import inventory, maze
from benchmarks.timing import in_new_processes
from jaxdp import problems

PI, MPI = Setting("QuantEcon dense", "pi"), Setting("QuantEcon dense", "mpi", k=5)


def importing() -> dict:
    times = [seconds for seconds, _ in in_new_processes(import_time, runs=2)]
    return {
        "label": "importing the models and `solve`, after `import jax`",
        "empty": times[0],
        "filled": times[1],
    }


def calls(label: str, make: Callable, options: Options, skip: int = 0, peer: bool = False) -> dict:
    """The time to solve all but the first `skip` cases, with an empty cache and then again."""
    cases = make()
    runs = [run for run, _ in in_new_processes(partial(solve_each, cases), runs=2)]
    empty, filled = (sum(seconds for _, seconds in run[skip:]) for run in runs)
    row = {"label": label, "empty": empty, "filled": filled, "correct": True}
    results = []
    for case, *outcomes in zip(cases, *runs, strict=True):
        truth = reference(case, outcomes[0][0])
        row["correct"] &= all(judge(case, values, truth)["correct"] for values, _ in outcomes)
        results += time_peers(case, [MPI] * peer, truth, replace(options, quick=True))
    if results and all(result.get("correct") for result in results):
        peers = [results[0] | {"seconds": sum(result["seconds"] for result in results)}]
        row["parts"] = [
            {"label": f"{label}, {cache} cache", "seconds": row[cache], "peers": peers}
            for cache in ("empty", "filled")
        ]
    return row


def script(label: str, make: Callable, setting: Setting, options: Options) -> dict:
    return race_scripts(make(), setting, options) | {"label": f"whole script: {label}"}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    states, side, members, count = (500, 12, 20, 3) if options.quick else (50_000, 190, 1500, 60)
    sizes = range(31, 31 + 7 * count, 7)
    tiny = partial(garnet, 20, 4, 3)
    goal = partial(problems.maze, side // 4, side // 4, discount=1.0)
    first_calls = {
        "first-tiny": ("20 dense states", lambda: [tiny()]),
        "first-sparse": (f"{states:,} sparse states", lambda: [garnet(states, 4, 8, sparse=True)]),
        "first-goal": ("a maze at γ = 1", lambda: [Case.of(goal(), criterion="total")]),
        "first-function": ("a function model", lambda: [inventory(10, 2, "fifo", 4.0, seed=0)]),
    }
    scripts = {
        "script-tiny": ("20 states", tiny, PI),
        "script-batch": (f"{members:,} small models", partial(tiny, batch_shape=members), PI),
        "script-maze": (
            f"a maze of {side} × {side} cells",
            partial(maze, side, 0.2, 0.2, seed=0),
            Setting("QuantEcon sparse", "vi"),
        ),
    }
    return {
        "import": importing,
        **{name: partial(calls, *given, options) for name, given in first_calls.items()},
        "many-sizes": partial(
            calls,
            f"a loop over {count} models of {sizes[0]} to {sizes[-1]} states",
            lambda: [garnet(size, 4, 5, seed=size) for size in sizes],
            options,
            peer=True,
        ),
        "next-batch": partial(
            calls,
            "a batch of 101 after one of 100",
            lambda: [tiny(batch_shape=size) for size in (100, 101)],
            options,
            skip=1,
        ),
        **{name: partial(script, *given, options) for name, given in scripts.items()},
    }


def tables(rows: list[dict]) -> dict[str, str]:
    firsts = [
        [r["label"], duration(r["empty"]), duration(r["filled"])] for r in rows if "empty" in r
    ]
    return {
        "first-calls": table(["case", "first process ever", "a later process"], firsts),
        "scripts": race_table(row for row in rows if "seconds" in row),
    }
