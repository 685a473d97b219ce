"""Nine workloads

The time from the user's arrays to the answer, beside the best alternative, on three variants each.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.cases import Case, full_rows, garnet
from benchmarks.peers import Setting, mpi
from benchmarks.race import Options, against_peer, fastest, race, race_scripts
from benchmarks.report import duration, figure_file, ratio, table
from jaxdp import problems


def random_batch(members: int, states: int, actions: int, outcomes: int, seed: int) -> Case:
    return garnet(states, actions, outcomes, batch_shape=members, seed=seed)


def queues(members: int, capacity: int, seed: int) -> Case:
    arrival_rate, fast_cost = np.random.default_rng(seed).uniform(0.5, 1.5, (2, members))
    return Case.of(problems.tandem_queue(capacity, arrival_rate=arrival_rate, fast_cost=fast_cost))


def shared(members: int, states: int, outcomes: int, seed: int) -> Case:
    rewards = np.random.default_rng(seed + 1).random((members, states, 4))
    return replace(garnet(states, 4, outcomes, seed=seed), rewards=rewards)


def maze(side: int, walls: float, slip: float, seed: int) -> Case:
    return Case.of(problems.maze(side, side, walls=walls, slip=slip, seed=seed), tol=1e-4)


def queue(capacity: int, arrival_rate: float, seed: int) -> Case:
    mdp = problems.tandem_queue(capacity, arrival_rate=arrival_rate, discount=0.999, sparse=True)
    return Case.of(mdp, tol=1e-4)


def inventory(max_order: int, life: int, issue: str, demand_mean: float, seed: int) -> Case:
    settings = {"max_order": max_order, "life": life, "issue": issue, "demand_mean": demand_mean}
    return Case(inventory=settings, discount=0.99, tol=1e-4)


@dataclass(frozen=True)
class Workload:
    build: Callable[..., Case]
    variants: list[tuple]  # arguments of `build`; each also gets a seed of its own
    shrink: int  # --quick divides the first argument by this
    contenders: list[Setting]  # the settings that can win

    def make(self, quick: bool, variant: int = 0) -> Case:
        size, *others = self.variants[variant]
        return self.build(size // self.shrink if quick else size, *others, seed=variant)


PI = [Setting("QuantEcon dense", "pi"), Setting("NumPy by hand", "pi")]
JAX = Setting("JAX by hand", "vi")
WORKLOADS = {
    "batch-random": Workload(
        random_batch, [(2048, 64, 8, 4), (3000, 45, 6, 2), (700, 90, 5, 12)], 64, PI
    ),
    "batch-tiny": Workload(
        random_batch, [(16384, 16, 4, 3), (20000, 10, 3, 2), (9000, 23, 5, 6)], 64, [*PI, JAX]
    ),
    "batch-slow": Workload(queues, [(1024, 9), (2000, 6), (400, 12)], 64, PI),
    "shared-dynamics": Workload(
        shared,
        [(512, 1000, 10), (900, 600, 4), (200, 1700, 25)],
        64,
        [*mpi("QuantEcon sparse", 6), Setting("SciPy by hand", "vi")],
    ),
    "dense-large": Workload(
        full_rows, [(4000, 8), (5000, 3), (1900, 20)], 16, [*mpi("QuantEcon dense", 2, 3), JAX]
    ),
    "sparse-random": Workload(
        partial(garnet, sparse=True),
        [(1_000_000, 4, 8), (500_000, 6, 3), (200_000, 3, 25)],
        200,
        [*mpi("QuantEcon sparse", 3, 8), JAX],
    ),
    "maze": Workload(
        maze,
        [(500, 0.2, 0.2), (350, 0.3, 0.35), (400, 0.1, 0.1)],
        16,
        [Setting("QuantEcon sparse", "vi"), JAX],
    ),
    "queue": Workload(
        queue, [(299, 1.0), (220, 1.4), (260, 0.7)], 12, mpi("QuantEcon sparse", 100, 300)
    ),
    "inventory": Workload(
        inventory,
        [(10, 4, "fifo", 4.0), (8, 4, "lifo", 3.0), (20, 3, "fifo", 8.0)],
        3,
        [*mpi("QuantEcon, table by hand", 5, 10), Setting("mdpax", "vi", batch=128)],
    ),
}


def run(name: str, workload: Workload, options: Options, **keywords: bool) -> dict:
    """Race each variant from its arrays, and the first one also as a whole script."""
    parts, scripts = [], []
    for variant in range(options.variants):
        case = replace(workload.make(options.quick, variant), keywords=keywords)
        row, truth = race(case, workload.contenders, options)
        parts.append(row | {"label": f"{name}, variant {variant + 1}"})
        if variant == 0 and (peer := fastest(row["peers"])):
            setting = next(s for s in workload.contenders if str(s) == peer["peer"])
            script = race_scripts(case, setting, options, truth)
            scripts.append(script | {"label": f"{name}, whole script", "script": True})
    return {"parts": parts + scripts, "correct": all(p["correct"] for p in parts + scripts)}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    found = {name: partial(run, name, workload, options) for name, workload in WORKLOADS.items()}
    name, once = "dense-large-no-copy", replace(options, variants=1)
    found[name] = partial(run, name, WORKLOADS["dense-large"], once, copy=False)
    return found


def _variants(row: dict) -> list[dict]:
    return [part for part in row["parts"] if "script" not in part]


def _compared(row: dict, by_hand: bool = True) -> tuple[str, float | None, str]:
    """The alternatives that won a variant, their median time, and the ratio's median and range."""
    pairs = [
        (peer, peer["seconds"] / part["seconds"])
        for part in _variants(row)
        if (peer := fastest(p for p in part["peers"] if by_hand or "by hand" not in p["peer"]))
    ]
    if not pairs:
        return "–", None, "–"
    peers, ratios = zip(*pairs, strict=True)
    text = "over " * any("capped" in peer for peer in peers) + ratio(median(ratios))
    text += f" ({ratio(min(ratios))} to {ratio(max(ratios))})" * (len(ratios) > 1)
    names = " or ".join(dict.fromkeys(peer["package"] for peer in peers))
    return names, median(peer["seconds"] for peer in peers), text


def _own_time(row: dict) -> float:
    return median(part["seconds"] for part in _variants(row))


def tables(rows: list[dict]) -> dict[str, str]:
    def cells(row: dict) -> list[str]:
        name, seconds, lead = _compared(row)
        library, timed, library_lead = _compared(row, by_hand=False)
        last, script = row["parts"][-1], "–"
        if "script" in last:
            script = "{3}: {0} against {2}, {1}".format(
                duration(last["seconds"]), *against_peer(last)
            )
        library = f"{library_lead}, {library}" if timed else "–"
        own = [row["name"], duration(_own_time(row))]
        return [*own, name, duration(seconds), lead, library, script]

    header = ["workload", "jaxdp", "best alternative", "its time", "ratio"]
    return {"workloads": table([*header, "against a library", "whole script"], map(cells, rows))}


def plot(rows: list[dict], folder: Path) -> None:
    rows = [row for row in rows if row["name"] in WORKLOADS and _compared(row)[1]]
    if not rows:
        return
    names, theirs, leads = zip(*map(_compared, rows), strict=True)
    ours, places = [*map(_own_time, rows)], np.arange(len(rows))
    with figure_file(folder / "workloads.png", (8.5, 4.6)) as figure:
        axes = figure.subplots()
        bars = axes.barh(places - 0.2, ours, 0.4, label="jaxdp")
        labels = [f"{duration(t)}; speed ratio {x}" for t, x in zip(ours, leads, strict=True)]
        axes.bar_label(bars, labels, padding=4, size="small", weight="bold")
        bars = axes.barh(places + 0.2, theirs, 0.4, color="0.7", label="best alternative measured")
        labels = [f"{duration(t)}, {name}" for t, name in zip(theirs, names, strict=True)]
        axes.bar_label(bars, labels, padding=4, size="small")
        axes.set_yticks(places, [row["name"] for row in rows])
        axes.set_xlabel("seconds from the arrays to the answer, once compiled (shorter is better)")
        axes.set_xlim(0, 1.5 * max(*ours, *theirs))
        axes.invert_yaxis()
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
