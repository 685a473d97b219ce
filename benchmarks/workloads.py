"""The nine headline workloads: `solve` against the fastest peer.

`WORKLOADS[name].make()` gives a `Case`, with the arrays, `.model()` and `.tol`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxdp
from benchmarks.cases import Case
from benchmarks.peers import Setting, mpi
from benchmarks.race import Options, fastest, peer_table, race, race_table, solve_case
from benchmarks.report import duration, figure_file, ratio
from jaxdp import problems


def batch_random(quick: bool = False) -> Case:
    return Case.of(problems.garnet(64, 8, 4, batch_shape=64 if quick else 2048))


def batch_tiny(quick: bool = False) -> Case:
    return Case.of(problems.garnet(16, 4, 3, batch_shape=256 if quick else 16384))


def batch_slow(quick: bool = False) -> Case:
    arrival_rate, fast_cost = np.random.default_rng(0).uniform(0.5, 1.5, (2, 32 if quick else 1024))
    return Case.of(problems.tandem_queue(9, arrival_rate=arrival_rate, fast_cost=fast_cost))


def shared_dynamics(quick: bool = False) -> Case:
    members, states = (16, 200) if quick else (512, 1000)
    rewards = np.random.default_rng(1).random((members, states, 4))
    return replace(Case.of(problems.garnet(states, 4, 10)), rewards=rewards)


def full_rows(*shape: int, seed: int = 0) -> Case:
    """A random dense model, with `shape` as `[..., S, A]`, in which no probability is zero."""
    rng = np.random.default_rng(seed)
    transitions = rng.random((*shape, shape[-2]))
    transitions /= transitions.sum(-1, keepdims=True)
    return Case(transitions=transitions, rewards=rng.random(shape), discount=0.99)


def dense_large(quick: bool = False) -> Case:
    return full_rows(500 if quick else 4000, 8)


def sparse_random(quick: bool = False) -> Case:
    return Case.of(problems.garnet(10_000 if quick else 1_000_000, 4, 8, sparse=True))


def maze(quick: bool = False) -> Case:
    side = 30 if quick else 500
    return Case.of(problems.maze(side, side), tol=1e-4)


def queue(quick: bool = False) -> Case:
    return Case.of(
        problems.tandem_queue(29 if quick else 299, discount=0.999, sparse=True), tol=1e-4
    )


def inventory(quick: bool = False) -> Case:
    return Case(inventory={"life": 2 if quick else 4, "issue": "fifo"}, discount=0.99, tol=1e-4)


@dataclass(frozen=True)
class Workload:
    make: Callable[..., Case]
    target: float | None  # the speed that jaxdp aims for, as a multiple of the fastest peer's
    contenders: list[Setting]  # the settings that can win; --all-settings tries the others
    solver: Callable = solve_case


def value_iteration(case: Case, mdp: Any) -> Any:
    return jaxdp.value_iteration(mdp, tol=case.tol)


# QuantEcon's MPI with no evaluation sweeps is value iteration with the faster, span-based stop.
PEER_VALUE_ITERATION = [
    Setting("mdpsolver", "vi"),
    Setting("QuantEcon dense", "mpi", k=0),
    Setting("pymdptoolbox", "vi"),
]

WORKLOADS = {
    "batch-random": Workload(
        batch_random, 12, [*mpi("mdpsolver", 5, 10), Setting("QuantEcon dense", "pi")]
    ),
    "batch-tiny": Workload(
        batch_tiny,
        30,
        [*mpi("mdpsolver", 7), Setting("QuantEcon dense", "pi"), Setting("jaxdp 0.4 (PyPI)", "pi")],
    ),
    "batch-slow": Workload(
        batch_slow, 6, [Setting("QuantEcon dense", "pi"), Setting("pymdptoolbox", "pi")]
    ),
    "shared-dynamics": Workload(
        shared_dynamics,
        8,
        [
            *mpi("QuantEcon sparse", 3, 6),
            *mpi("QuantEcon dense", 5),
            *mpi("mdpsolver", 5, threads=True),
        ],
    ),
    "dense-large": Workload(dense_large, 2.5, mpi("QuantEcon dense", 2, 3)),
    "sparse-random": Workload(
        sparse_random, 3, [*mpi("QuantEcon sparse", 3, 5), *mpi("mdpsolver", 5, threads=True)]
    ),
    "maze": Workload(
        maze, 50, [Setting("QuantEcon sparse", "vi"), Setting("mdpsolver", "vi", threads=True)]
    ),
    "queue": Workload(
        queue, 8, [*mpi("QuantEcon sparse", 100, 300), *mpi("mdpsolver", 100, threads=True)]
    ),
    "inventory": Workload(
        inventory, 20, [Setting("mdpax", "pi", batch=256, k=20), Setting("mdpax", "vi", batch=128)]
    ),
}

EXTRAS = {
    "batch-random-vi": Workload(batch_random, 5, PEER_VALUE_ITERATION, value_iteration),
    "batch-tiny-vi": Workload(batch_tiny, 5, PEER_VALUE_ITERATION, value_iteration),
    # The peers that need a table get one from NumPy code written for this problem, on the clock.
    "inventory-by-hand": Workload(inventory, None, mpi("QuantEcon sparse", 5, 10)),
}


def every_setting(case: Case) -> list[Setting]:
    """Each method of each peer that can take this case, at several values of its main knob."""
    if case.inventory is not None:
        batches = (64, 128, 256, 1024, 4096)
        return [
            *(Setting("mdpax", method, batch=b) for method in ("vi", "async") for b in batches),
            *(Setting("mdpax", "pi", batch=b, k=k) for b in batches for k in (10, 20, 100)),
        ]
    dense = case.transitions is not None
    sparse = not dense or not case.transitions.all()
    peers = ["QuantEcon dense", "pymdptoolbox"] * dense + ["QuantEcon sparse", "mdpsolver"] * sparse
    sweeps = (1, 2, 3, 5, 10, 20, 50, 100, 300)
    settings = []
    for peer in peers:
        settings += [Setting(peer, "vi"), Setting(peer, "pi"), *mpi(peer, *sweeps)]
    if sparse:
        for knobs in ({"threads": True}, {"update": "gs"}):
            settings += [Setting("mdpsolver", "vi", **knobs), *mpi("mdpsolver", *sweeps, **knobs)]
    if dense and not case.shares_dynamics:
        settings.append(Setting("jaxdp 0.4 (PyPI)", "pi"))
    return settings


def run(workload: Workload, options: Options, widen: bool) -> dict:
    case = workload.make(options.quick)
    settings = workload.contenders + (every_setting(case) if widen else [])
    distinct = {str(setting): setting for setting in settings}.values()
    return race(case, distinct, options, workload.solver) | {"target": workload.target}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    return {
        name: partial(run, workload, options, options.all_settings and name in WORKLOADS)
        for name, workload in (WORKLOADS | EXTRAS).items()
    }


def tables(rows: list[dict]) -> dict[str, str]:
    return {"workloads": race_table(rows), "workloads-peers": peer_table(rows)}


def plot(rows: list[dict], folder: Path) -> None:
    raced = [(row, fastest(row, "solve")) for row in rows if row["name"] in WORKLOADS]
    raced = [(row, peer) for row, peer in reversed(raced) if peer]
    if not raced:
        return
    leads = [peer["solve"] / row["solve"] for row, peer in raced]
    labels = [
        f"{ratio(lead)}: {duration(row['solve'])} against {duration(peer['solve'])}"
        for lead, (row, peer) in zip(leads, raced, strict=True)
    ]
    with figure_file(folder / "workloads.png", (8, 3.4)) as figure:
        axes = figure.subplots()
        axes.bar_label(axes.barh([row["name"] for row, _ in raced], leads), labels, padding=4)
        axes.set(xlabel="times as fast as the fastest peer, warm solve", xlim=(0, 1.6 * max(leads)))
        axes.spines[["top", "right"]].set_visible(False)
