"""Beyond discounting: finite horizons and average reward."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks import workloads
from benchmarks.cases import Case
from benchmarks.peers import Setting, mpi
from benchmarks.race import Options, peer_table, race, race_table
from jaxdp import problems

TARGET = 2
CAP = 40.0


def _garnet(states: int, **settings) -> Case:
    return replace(Case.of(problems.garnet(states, 4, 8, sparse=True)), **settings)


def finite_sparse(quick: bool) -> Case:
    return _garnet(2000 if quick else 100_000, criterion="finite", horizon=100)


def finite_dense(quick: bool) -> Case:
    return replace(workloads.full_rows(200 if quick else 2000, 8), criterion="finite", horizon=50)


def finite_batch(quick: bool) -> Case:
    batch = problems.garnet(64, 8, 4, batch_shape=16 if quick else 512)
    return Case.of(batch, criterion="finite", horizon=100)


def average_sparse(quick: bool) -> Case:
    return _garnet(2000 if quick else 200_000, criterion="average", discount=1.0)


def average_inventory(quick: bool) -> Case:
    return replace(workloads.inventory(quick), criterion="average", discount=1.0)


# For each case: the settings that can win, and the others.
RACES = {
    "finite-sparse": (finite_sparse, [Setting("QuantEcon sparse", "backward")], []),
    "finite-dense": (finite_dense, [Setting("QuantEcon dense", "backward")], []),
    "finite-batch": (
        finite_batch,
        [Setting("QuantEcon dense", "backward"), Setting("QuantEcon sparse", "backward")],
        [],
    ),
    "average-sparse": (
        average_sparse,
        [*mpi("mdpsolver", 3, threads=True), Setting("mdpax", "rvi", batch=16384)],
        [
            *mpi("mdpsolver", 1, 10, threads=True),
            Setting("mdpsolver", "vi", threads=True),
            *(Setting("mdpax", "rvi", batch=batch) for batch in (1024, 4096, 65536)),
        ],
    ),
    "average-inventory": (
        average_inventory,
        [Setting("mdpax", "rvi", batch=256), *mpi("mdpsolver", 10, threads=True)],
        [Setting("mdpax", "rvi", batch=batch) for batch in (64, 128, 1024)],
    ),
}


def run(name: str, options: Options) -> dict:
    make, contenders, others = RACES[name]
    settings = contenders + others if options.all_settings else contenders
    return race(make(options.quick), settings, options, cap=CAP) | {"target": TARGET}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    return {name: partial(run, name, options) for name in RACES}


def tables(rows: list[dict]) -> dict[str, str]:
    return {"horizons": race_table(rows), "horizons-peers": peer_table(rows)}
