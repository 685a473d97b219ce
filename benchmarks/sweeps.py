"""A sweep against building its whole batch and solving that, and its memory as it grows."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from benchmarks import report
from benchmarks.race import Options
from benchmarks.timing import best_time, in_fresh_process, peak_bytes, reset_peak, timed
from jaxdp import problems

TARGET = 1.25


def _axes(discounts: int, slips: int, seeds: int) -> dict:
    spans = np.linspace(0.9, 0.99, discounts), np.linspace(0.05, 0.6, slips), np.arange(seeds)
    return dict(zip(("discount", "slip", "seed"), spans, strict=True))


def _world(layout, discount, slip) -> jaxdp.MDP:
    return problems.grid_world(layout, slip=slip, discount=discount, step_reward=-0.01, sparse=True)


def maze(discount, slip, seed) -> jaxdp.MDP:
    return _world(problems.maze_map(8, 8, seed=seed), discount, slip)


def mazes(discount, slip, seed) -> jaxdp.MDP:
    layouts = [problems.maze_map(8, 8, seed=own) for own in seed]
    return _world(layouts, discount[:, None, None], slip[:, None])


def drawn_in_jax(seed) -> jaxdp.MDP:
    keys = jax.random.split(jax.random.key(seed), 3)
    successors = jax.random.randint(keys[0], (64, 8, 4), 0, 64)
    weights = jax.random.uniform(keys[1], (64, 8, 4), jnp.float32) + 0.1
    rewards = jax.random.uniform(keys[2], (64, 8), jnp.float32)
    return jaxdp.SparseMDP(successors, weights / weights.sum(-1, keepdims=True), rewards, 0.9)


def drawn_in_numpy(seed) -> jaxdp.MDP:
    return problems.garnet(64, 8, 4, seed=seed, sparse=True)


def total(solution: jaxdp.Solution):
    return solution.values.sum()


def compare(build: Callable, build_batch: Callable, axes: dict) -> dict:
    sweep = partial(jaxdp.sweep, build, **axes)
    batch, result = build_batch(**axes), sweep()
    solution = jaxdp.solve(batch)
    gap = abs(result["values"] - np.asarray(solution.values)).max(-1)
    return {
        "models": result.status.size,
        "build": best_time(partial(build_batch, **axes), 0, at_least=2),
        "solve": best_time(partial(jaxdp.solve, batch), 0, at_least=2),
        "sweep": best_time(sweep, 0, at_least=2),
        "correct": bool((gap <= result.error_bound + np.asarray(solution.error_bound)).all()),
    }


def _memory(seeds: int) -> dict:
    sweep = partial(jaxdp.sweep, maze, summary=total)
    peaks = {}
    for count in seeds // 10, seeds:
        reset_peak()
        result, seconds = timed(partial(sweep, **_axes(40, 25, count)))
        peaks[str(result.status.size)] = peak_bytes()
    return {"peaks": peaks, "seconds": seconds, "correct": bool(result.converged.all())}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    scale = 1 if options.quick else 10

    def stacked(seed):
        return jaxdp.stack(map(drawn_in_numpy, seed))

    return {
        "mazes": partial(compare, maze, mazes, _axes(40, 25, 2 * scale)),
        "jax-build": partial(
            compare, drawn_in_jax, jax.vmap(drawn_in_jax), {"seed": np.arange(400 * scale)}
        ),
        "numpy-build": partial(compare, drawn_in_numpy, stacked, {"seed": range(100 * scale)}),
        "sweep-memory": partial(in_fresh_process, _memory, 10 * scale),
    }


def tables(rows: list[dict]) -> dict[str, str]:
    times = [
        (
            row["name"],
            f"{row['models']:,}",
            *(report.duration(row[part]) for part in ("build", "solve", "sweep")),
            report.duration(row["build"] + TARGET * row["solve"]),
        )
        for row in rows
        if "sweep" in row
    ]
    peaks = [pair for row in rows for pair in row.get("peaks", {}).items()]
    header = ["build", "models", "building the batch", "solving it", "sweep", "target"]
    return {
        "sweeps": report.table(header, times),
        "sweeps-memory": report.table(
            ["models", "peak memory of the process"],
            [(f"{int(count):,}", report.size(peak)) for count, peak in peaks],
        ),
    }
