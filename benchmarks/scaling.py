"""The cost of one sweep against the numbers of states n, actions m, and members of a batch."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.products import time_baseline
from benchmarks.race import Options
from benchmarks.report import duration, figure_file, figures, size, table
from benchmarks.throughput import Hashed, device_memory, memory_bandwidth, sweep_time
from jaxdp.execution.schedules import like_accelerator

FITTED_POINTS = 4  # the largest ones: small models measure the cost of a call, and the caches


@dataclass(frozen=True)
class Series:
    label: str
    base: Hashed
    varied: str  # the field of `base` that takes each of `sizes`
    sizes: tuple[int, ...]
    exponent: int  # what the count of operations predicts


def doubling(first: int, count: int) -> tuple[int, ...]:
    return tuple(first * 2**power for power in range(count))


SPARSE_SIZES = tuple(lead * 10**power for power in range(3, 8) for lead in (1, 3))[:-1]
SERIES = {
    "dense-states": Series("dense, m=4", Hashed("dense", 0), "states", doubling(100, 11), 2),
    "generated-states": Series(
        "full rows from a function, m=4", Hashed("function", 0), "states", doubling(1600, 11), 2
    ),
    "sparse-states": Series(
        "sparse, m=4, k=4", Hashed("sparse", 0, outcomes=4), "states", SPARSE_SIZES, 1
    ),
    "dense-actions": Series("dense, n=1,000", Hashed("dense", 1000), "actions", doubling(2, 7), 1),
    "sparse-actions": Series(
        "sparse, n=100,000, k=4",
        Hashed("sparse", 100_000, outcomes=4),
        "actions",
        doubling(2, 7),
        1,
    ),
    "dense-members": Series(
        "dense, n=64, m=8", Hashed("dense", 64, 8), "members", (1, 8, 64, 256, 1024, 4096), 1
    ),
}


def measure_point(spec: Hashed, seconds: float, baseline: bool) -> dict:
    """Time one sweep of a model, and check a few of its states against NumPy."""
    host_values = np.random.default_rng(0).random(spec.states, spec.dtype)
    shape = (spec.members, spec.states) if spec.members else (spec.states,)
    agrees = partial(np.allclose, spec.backup(host_values, 0, 8), rtol=1e-4)
    with jax.enable_x64(spec.dtype == np.float64):
        values = jnp.asarray(np.broadcast_to(host_values, shape))
        # Under `jit`, a table that fills an accelerator is built there and never visits the host.
        build = jax.jit(spec.model) if like_accelerator(jax.default_backend()) else spec.model
        result, sweep = sweep_time(build(), values, seconds)
        other = time_baseline(spec, values, seconds) if baseline else None
    point = {"seconds": sweep, "entries": spec.entries, "bytes": spec.nbytes}
    if other:
        point["baseline"] = other | {"correct": "answer" in other and agrees(other.pop("answer"))}
    return point | {"correct": agrees(result.ravel()[:8])}


def measure_series(
    series: Series, budget: float, quick: bool, memory_share: float = 0.25, baseline: bool = False
) -> dict:
    """Measure ever larger models, while the next should fit in `budget` seconds and in memory."""
    deadline, device = time.perf_counter() + budget, jax.devices()[0]
    max_bytes = 2e7 if quick else memory_share * device_memory(device)
    row = {"bandwidth": memory_bandwidth(device, quick)}
    points, costs = [], []
    for value in series.sizes:
        spec, start = replace(series.base, **{series.varied: value}), time.perf_counter()
        if points:
            # The cheapest point shows what compiling costs. The rest grows with the entries, and
            # is between the two sweeps that are timed and the fifty that building can take.
            sweep = points[-1]["seconds"]
            growing = np.clip(costs[-1] - min(costs), 2 * sweep, 50 * sweep)
            cost = min(costs) + growing * spec.entries / points[-1]["entries"]
            if spec.nbytes > max_bytes or start + cost > deadline:
                break
        try:
            points.append({"size": value} | measure_point(spec, min(0.2, budget / 100), baseline))
        except jax.errors.JaxRuntimeError as error:
            if not points or "RESOURCE_EXHAUSTED" not in str(error):
                raise
            row["out_of_memory_at"] = value
            break
        costs.append(time.perf_counter() - start)
    return row | {
        "label": series.label,
        "varied": series.varied,
        "expected_exponent": series.exponent,
        "points": points,
        "correct": all(point["correct"] for point in points),
    }


def fitted_exponent(points: list[dict]) -> float:
    """The slope of log time against log size, over the largest points."""
    if len(points) < 2:
        return float("nan")
    sizes, seconds = np.log([[p["size"], p["seconds"]] for p in points[-FITTED_POINTS:]]).T
    return float(np.polyfit(sizes, seconds, 1)[0])


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    budget = 3.0 if options.quick else 35.0
    return {
        name: partial(measure_series, series, budget, options.quick)
        for name, series in SERIES.items()
    }


def bandwidth_share(row: dict) -> str:
    """How near the largest model's sweep comes to the speed of memory."""
    largest = row["points"][-1]
    share = largest["bytes"] / largest["seconds"] / row["bandwidth"]
    return f"{share:.0%} of {size(row['bandwidth'])}/s" if share else "–"


def tables(rows: list[dict]) -> dict[str, str]:
    def cells(row: dict) -> list[str]:
        points, largest = row["points"], row["points"][-1]
        return [
            row["label"],
            f"{points[0]['size']:,} to {largest['size']:,} {row['varied']}",
            f"{fitted_exponent(points):.2f} from {points[-FITTED_POINTS:][0]['size']:,}",
            row["expected_exponent"],
            size(largest["bytes"]) if largest["bytes"] else "none",
            duration(largest["seconds"]),
            figures(1e9 * largest["seconds"] / largest["entries"]),
            bandwidth_share(row),
        ]

    header = ["model", "range", "fitted exponent", "in theory", "largest table", "its sweep"]
    return {
        "scaling": table([*header, "ns an entry", "memory bandwidth"], map(cells, rows)),
        "scaling-plot": "![The time of a sweep against size](figures/scaling.png)",
    }


def draw(panel: Any, points: list[dict], style: str = "o-", **options: Any) -> None:
    panel.loglog(*np.array([[p["size"], p["seconds"]] for p in points]).T, style, **options)
    panel.grid(True, alpha=0.3)
    panel.legend(fontsize="small", loc="lower center", bbox_to_anchor=(0.5, 1))


def plot(rows: list[dict], folder: Path) -> None:
    labels = {"states": "states n", "actions": "actions m", "members": "members of the batch"}
    with figure_file(folder / "scaling.png", (12, 4)) as figure:
        panels = dict(zip(labels, figure.subplots(1, 3), strict=True))
        for varied, panel in panels.items():
            panel.set(xlabel=labels[varied], ylabel="seconds a sweep")
        for row in rows:
            label = f"{row['label']}: slope {fitted_exponent(row['points']):.2f}"
            draw(panels[row["varied"]], row["points"], label=label)
