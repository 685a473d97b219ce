"""The cost of one sweep against the numbers of states n, actions m, and members of a batch."""

import time
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from benchmarks.gpu.products import time_baseline
from benchmarks.gpu.throughput import Hashed, device_memory, like_accelerator, memory_bandwidth
from benchmarks.timing import best_time


@dataclass(frozen=True)
class Series:
    label: str
    base: Hashed
    varied: str  # the field of `base` that takes each of `sizes`
    sizes: tuple[int, ...]


def measure_point(spec: Hashed, seconds: float) -> dict:
    """Time one sweep of a model, and check a few of its states against NumPy."""
    host_values = np.random.default_rng(0).random(spec.states, spec.dtype)
    shape = (spec.members, spec.states) if spec.members else (spec.states,)
    agrees = partial(np.allclose, spec.backup(host_values, 0, 8), rtol=1e-4)
    with jax.enable_x64(spec.dtype == np.float64):
        values = jnp.asarray(np.broadcast_to(host_values, shape))
        # Under `jit`, a table that fills an accelerator is built there and never visits the host.
        build = jax.jit(spec.model) if like_accelerator() else spec.model
        backup = partial(jaxdp.bellman_backup, build(), values)
        result, sweep = np.asarray(backup()), best_time(backup, seconds)
        del backup  # the baseline needs the model's memory
        other = time_baseline(spec, values, seconds)
    point = {"seconds": sweep, "entries": spec.entries, "bytes": spec.nbytes}
    if other:
        point["baseline"] = other | {"correct": "answer" in other and agrees(other.pop("answer"))}
    return point | {"correct": agrees(result.ravel()[:8])}


def measure_series(series: Series, budget: float, quick: bool, memory_share: float) -> dict:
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
            points.append({"size": value} | measure_point(spec, min(0.2, budget / 100)))
        except jax.errors.JaxRuntimeError as error:
            if not points or "RESOURCE_EXHAUSTED" not in str(error):
                raise
            row["out_of_memory_at"] = value
            break
        costs.append(time.perf_counter() - start)
    return row | {
        "label": series.label,
        "varied": series.varied,
        "points": points,
        "correct": all(point["correct"] for point in points),
    }
