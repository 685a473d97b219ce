"""Shortest paths with γ=1, against the methods of Storm's sound mode."""

from collections.abc import Callable
from functools import partial

from benchmarks.cases import Case
from benchmarks.peers import Setting
from benchmarks.race import Options, peer_table, race, race_table
from jaxdp import problems

TARGET = 2
CAP = 45.0
SIDES = {"shortest-path-small": 300, "shortest-path": 1000}
METHODS = [
    "topological",
    "optimistic_value_iteration",
    "interval_iteration",
    "sound_value_iteration",
]


def run(side: int, options: Options) -> dict:
    side //= 30 if options.quick else 1
    case = Case.of(problems.maze(side, side, discount=1.0), tol=1e-4, criterion="total")
    methods = METHODS if options.all_settings else METHODS[:2]
    settings = [Setting("Storm", method) for method in methods]
    return race(case, settings, options, cap=CAP) | {"target": TARGET}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    return {name: partial(run, side, options) for name, side in SIDES.items()}


def tables(rows: list[dict]) -> dict[str, str]:
    return {"undiscounted": race_table(rows), "undiscounted-peers": peer_table(rows)}
