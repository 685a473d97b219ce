"""jaxdp against the machine: memory bandwidth, a hand-written loop, memory use and latency."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from benchmarks import workloads
from benchmarks.cases import Case
from benchmarks.race import Options, check
from benchmarks.report import duration, figures, ratio, size, table
from benchmarks.throughput import DISCOUNT, Hashed, memory_bandwidth, sweep_time
from benchmarks.timing import (
    best_time,
    in_fresh_process,
    peak_bytes,
    reset_peak,
    resident_bytes,
    timed,
)
from jaxdp import problems

BLOCK = 2**14  # states that NumPy makes or checks at a time


def dense_sweep(options: Options) -> dict:
    case = workloads.dense_large(options.quick)
    values = np.random.default_rng(0).random(len(case.rewards))
    with jax.enable_x64(True):
        result, seconds = sweep_time(case.model(), jnp.asarray(values), options.seconds)
    expected = (case.rewards + case.discount * (case.transitions @ values)).max(-1)
    speed, bandwidth = case.nbytes / seconds, memory_bandwidth(jax.devices()[0], options.quick)
    return {
        "what": "dense sweep (dense-large), as a share of memory bandwidth",
        "result": f"{speed / bandwidth:.0%}: {size(speed)}/s of {size(bandwidth)}/s",
        "goal": "at least 80%",
        "seconds": seconds,
        "bandwidth": bandwidth,
        "correct": np.allclose(result, expected),
    }


@cache
def _hand_written_sweep() -> Callable | None:
    try:
        import numba
    except ImportError:
        return None

    @numba.njit(parallel=True, fastmath=True)
    def sweep(successors, probabilities, rewards, discount, values, out):
        states, actions, outcomes = successors.shape
        for state in numba.prange(states):
            best = values.dtype.type(-1e30)
            for action in range(actions):
                expected = values.dtype.type(0)
                for k in range(outcomes):
                    expected += (
                        probabilities[state, action, k] * values[successors[state, action, k]]
                    )
                q_value = rewards[state, action] + discount * expected
                best = max(best, q_value)
            out[state] = best

    return sweep


def sparse_sweep(dtype: Any, options: Options) -> dict:
    case = workloads.sparse_random(options.quick).astype(dtype)
    case = replace(case, discount=dtype(case.discount))
    values = np.random.default_rng(0).random(len(case.rewards)).astype(dtype)
    expected = case.rewards + case.discount * (case.csr(merge=False) @ values).reshape(-1, 4)
    with jax.enable_x64(dtype == np.float64):
        arguments = case.model(), jnp.asarray(values), options.seconds
        results = {
            "plain": sweep_time(*arguments),
            "in a user's `jit`": sweep_time(*arguments, jax.jit(jaxdp.bellman_backup)),
        }
    if sweep := _hand_written_sweep():
        out = np.empty_like(values)
        # Unsigned indices spare the loop a test for negative ones.
        arrays = case.successors.astype(np.uint32), case.probabilities, case.rewards
        by_hand = partial(sweep, *arrays, case.discount, values, out)
        results["numba loop"] = out, best_time(by_hand, options.seconds, at_least=3)
    nanoseconds = {name: 1e9 * time / case.successors.size for name, (_, time) in results.items()}
    return {
        "what": f"sparse sweep (sparse-random), {np.dtype(dtype).name}, ns an entry",
        "result": ", ".join(f"{figures(time)} {name}" for name, time in nanoseconds.items()),
        "goal": "within 20% of the loop",
        "nanoseconds": nanoseconds,
        "correct": all(np.allclose(result, expected.max(-1)) for result, _ in results.values()),
    }


def solve_memory(name: str, quick: bool) -> dict:
    jaxdp.solve(problems.forest())
    runtime = resident_bytes()
    case = workloads.WORKLOADS[name].make(quick)
    mdp, model_bytes, tol = jax.block_until_ready(case.model()), case.nbytes, case.tol
    del case
    reset_peak()
    solution, _ = timed(lambda: jaxdp.solve(mdp, tol=tol))
    used = peak_bytes() - runtime
    return {
        "what": f"peak memory in a solve ({name}), model included, beyond the runtime",
        "result": f"{ratio(used / model_bytes)} the {size(model_bytes)} of arrays",
        "goal": "at most 1.5×",
        "bytes": used,
        "model_bytes": model_bytes,
        **check(workloads.WORKLOADS[name].make(quick), solution)[1],
    }


def latency(seconds: float) -> dict:
    rng = np.random.default_rng(0)
    case = Case(
        transitions=rng.dirichlet(np.ones(16), (16, 4)), rewards=rng.random((16, 4)), discount=0.99
    )
    solution, first_call = timed(lambda: jaxdp.solve(case.model()))
    warm = best_time(partial(jaxdp.solve, case.model()), seconds)
    return {
        "what": "one 16-state model: first call in a new process, and warm call",
        "result": f"{duration(first_call)} and {duration(warm)}",
        "goal": "under 1.5 s and 0.3 ms",
        "first_call": first_call,
        "solve": warm,
        **check(case, solution)[1],
    }


def _solve_large(spec: Hashed, build: Callable[[], Any], tol: float) -> dict:
    """Build and solve; then bound the error from the Bellman residual, a block at a time."""
    mdp, building = timed(build)
    solution, solving = timed(lambda: jaxdp.solve(mdp, tol=tol))
    peak, values, residual = peak_bytes(), np.asarray(solution.values), 0.0
    for start in range(0, spec.states, BLOCK):
        stop = min(start + BLOCK, spec.states)
        residual = np.maximum(
            residual, abs(spec.backup(values, start, stop) - values[start:stop]).max()
        )
    error = float(residual / (1 - DISCOUNT))
    return {
        "what": f"{spec.states:,} states, {spec.form}, A=4, K=4, γ={DISCOUNT}, error {tol:.0e}",
        "result": f"built in {duration(building)}, solved in {duration(solving)}; "
        f"the process peaks at {size(peak)}",
        "build": building,
        "first_call": solving,
        "bytes": peak,
        "error": error,
        "correct": error <= tol,
    }


def large_sparse(quick: bool) -> dict:
    spec = Hashed("sparse", 100_000 if quick else 10_000_000, outcomes=4)
    shape = (spec.states, 4, 4)
    arrays = np.empty(shape, np.int32), np.empty(shape), np.empty(shape[:2])
    for start in range(0, spec.states, BLOCK):
        pairs = np.arange(4 * start, 4 * min(start + BLOCK, spec.states)).reshape(-1, 4)
        for array, block in zip(arrays, spec.rows(np, pairs), strict=True):
            array[start : start + BLOCK] = block
    row = _solve_large(spec, lambda: jaxdp.SparseMDP(*arrays, DISCOUNT), 1e-6)
    row["result"] += f", {ratio(row['bytes'] / spec.nbytes)} the caller's arrays, which it includes"
    return row | {"goal": "under 3.5×", "model_bytes": spec.nbytes}


def large_function(quick: bool) -> dict:
    spec = Hashed("function", 100_000 if quick else 20_000_000, outcomes=4)
    with jax.enable_x64(True):
        return _solve_large(spec, spec.model, 1e-4) | {"goal": "under 4 GB"}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    return {
        "dense-sweep": partial(dense_sweep, options),
        "sparse-sweep-float64": partial(sparse_sweep, np.float64, options),
        "sparse-sweep-float32": partial(sparse_sweep, np.float32, options),
        "memory-large": partial(in_fresh_process, solve_memory, "dense-large", options.quick),
        "memory-batch": partial(in_fresh_process, solve_memory, "batch-random", options.quick),
        "latency": partial(in_fresh_process, latency, options.seconds),
        "large-sparse": partial(in_fresh_process, large_sparse, options.quick),
        "large-function": partial(in_fresh_process, large_function, options.quick),
    }


def tables(rows: list[dict]) -> dict[str, str]:
    cells = ([row["what"], row["result"], row["goal"]] for row in rows)
    return {"limits": table(["measure", "result", "goal"], cells)}
