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

from benchmarks.race import Options
from benchmarks.report import duration, figures, size, table
from benchmarks.throughput import Hashed, device_memory, memory_bandwidth, sweep_time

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


def measure_point(spec: Hashed, device: jax.Device, seconds: float = 0.2) -> dict:
    """Time one sweep of a model on a device, and check a few of its states against NumPy."""
    host_values = np.random.default_rng(0).random(spec.states).astype(spec.dtype)
    shape = (spec.members, spec.states) if spec.members else (spec.states,)
    with jax.default_device(device), jax.enable_x64(spec.dtype == np.float64):
        values = jnp.asarray(np.broadcast_to(host_values, shape))
        result, sweep = sweep_time(spec.model(), values, seconds)
    correct = np.allclose(result.ravel()[:8], spec.backup(host_values, 0, 8), rtol=1e-4)
    return {"seconds": sweep, "entries": spec.entries, "bytes": spec.nbytes, "correct": correct}


def measure_series(
    series: Series,
    device: jax.Device | None = None,
    dtype: Any = np.float64,
    budget: float = 40.0,
    max_bytes: float | None = None,
) -> dict:
    """Measure ever larger models, while the next should fit in `budget` seconds and `max_bytes`.

    By default a table may take a quarter of the device's memory, which leaves room to build it.
    """
    device = device or jax.devices()[0]
    max_bytes = max_bytes or device_memory(device) / 4
    bandwidth = memory_bandwidth(device)
    points, deadline, last_cost = [], time.perf_counter() + budget, 0.0
    for value in series.sizes:
        spec = replace(series.base, dtype=dtype, **{series.varied: value})
        start = time.perf_counter()
        # A point costs about as much as the last, plus three sweeps at the new size.
        sweep = points[-1]["seconds"] * spec.entries / points[-1]["entries"] if points else 0.0
        if points and (spec.nbytes > max_bytes or start + last_cost + 3 * sweep > deadline):
            break
        points.append({"size": value} | measure_point(spec, device, min(0.2, budget / 100)))
        last_cost = time.perf_counter() - start
    return {
        "label": series.label,
        "varied": series.varied,
        "dtype": np.dtype(dtype).name,
        "expected_exponent": series.exponent,
        "bandwidth": bandwidth,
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
    limits = {"budget": 3.0, "max_bytes": 2e7} if options.quick else {}
    return {name: partial(measure_series, series, **limits) for name, series in SERIES.items()}


def tables(rows: list[dict]) -> dict[str, str]:
    def cells(row: dict) -> list[str]:
        points, largest = row["points"], row["points"][-1]
        share = largest["bytes"] / largest["seconds"] / row["bandwidth"]
        return [
            row["label"],
            f"{points[0]['size']:,} to {largest['size']:,} {row['varied']}",
            f"{fitted_exponent(points):.2f} from {points[-FITTED_POINTS:][0]['size']:,}",
            row["expected_exponent"],
            size(largest["bytes"]) if largest["bytes"] else "none",
            duration(largest["seconds"]),
            figures(1e9 * largest["seconds"] / largest["entries"]),
            f"{share:.0%} of {size(row['bandwidth'])}/s" if largest["bytes"] else "–",
        ]

    header = ["model", "range", "fitted exponent", "in theory", "largest table", "its sweep"]
    return {"scaling": table([*header, "ns an entry", "memory bandwidth"], map(cells, rows))}


def plot(rows: list[dict], folder: Path, file_name: str = "scaling.png") -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return print("matplotlib is not installed, so there is no plot")

    figure = Figure(figsize=(12, 4), layout="constrained")
    labels = {"states": "states n", "actions": "actions m", "members": "members of the batch"}
    panels = dict(zip(labels, figure.subplots(1, 3), strict=True))
    for row in rows:
        points = row["points"]
        panels[row["varied"]].loglog(
            [point["size"] for point in points],
            [point["seconds"] for point in points],
            "o-",
            label=f"{row['label']}: slope {fitted_exponent(points):.2f}",
        )
    for varied, panel in panels.items():
        panel.set(xlabel=labels[varied], ylabel="seconds a sweep")
        panel.grid(alpha=0.3)
        if panel.lines:
            panel.legend(fontsize="small")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / file_name, dpi=110)
