"""What the GPU command runs. Each job runs in a worker, on the device that JAX chooses there."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import cycle
from typing import Any

import jax
import numpy as np

import jaxdp
from benchmarks import functions
from benchmarks.cases import Case
from benchmarks.gpu.curves import Series, measure_series
from benchmarks.gpu.throughput import Hashed, like_accelerator
from benchmarks.peers import Peers, Setting
from benchmarks.race import Options, check, time_peers
from benchmarks.suites.workloads import WORKLOADS
from benchmarks.timing import best_time, timed
from jaxdp import problems

DTYPES = {"float32": np.float32, "float64": np.float64}
DECADES = tuple(10**power for power in range(3, 9))
DENSE, GENERATED = (100, 300, 1000, 4000, 16_000, 32_000, 48_000), (500, 2000, *DECADES[1:4])
SPARSE, MEMBERS = Hashed("sparse", 0, outcomes=4), (8, 64, 4096, 65_536)
# name: (the series, the seconds that it should need)
CURVES = {
    "dense": (Series("dense", Hashed("dense", 0), "states", DENSE), 14),
    "generated": (Series("generated full rows", Hashed("function", 0), "states", GENERATED), 40),
    "sparse": (Series("sparse", SPARSE, "states", DECADES[1:]), 12),
    "local": (Series("sparse, local", replace(SPARSE, reach=32), "states", DECADES[1:]), 12),
    "batch": (Series("dense, 64 states", Hashed("dense", 64, 8), "members", MEMBERS), 6),
}


@dataclass(frozen=True)
class Job:
    name: str
    seconds: float  # what it should need; only the proportions count
    measure: Callable[[float], dict]  # takes its share of the time left


def check_function(name: str, form: str, dtype: Any, quick: bool, budget: float) -> dict:
    return functions.check(name, form, functions.STATES[form][0 if quick else 1] // 4 + 12, dtype)


def check_full_precision(budget: float) -> dict:
    """Shared dynamics make a matrix product, which a GPU rounds to three digits unless told."""
    case = WORKLOADS["shared-dynamics"].make(quick=True).astype(np.float32)
    values = case.rewards[..., 0]
    future = np.einsum("sat,bt->bsa", case.transitions, values.astype(float))
    error = abs(np.asarray(jaxdp.q_values(case.model(), values)) - case.rewards - 0.99 * future)
    return {"error": error.max(), "correct": error.max() < 1e-5}


def check_undiscounted(budget: float) -> dict:
    """From half the goal, the gambler stakes everything and wins with the chance of heads."""
    solution = jaxdp.solve(problems.gambler(16, heads=0.4))
    error = abs(float(solution.values[8]) - 0.4)
    return {"error": error, "correct": error <= float(solution.error_bound)}


def check_gradient(budget: float) -> dict:
    """Raising every reward by 1 raises each value by 1 / (1 - γ)."""
    with jax.enable_x64(True):
        mdp = problems.garnet(50, 4, 3, discount=0.9)
        slope = jax.grad(lambda r: jaxdp.solve(mdp.replace(rewards=r)).values[0])(mdp.rewards)
        error = abs(float(slope.sum()) - 10)
    return {"error": error, "correct": error < 1e-4}


def curve(name: str, dtype: str, quick: bool, budget: float) -> dict:
    series = CURVES[name][0]
    base = replace(series.base, dtype=DTYPES[dtype])
    series = replace(series, base=base, sizes=series.sizes[: 2 if quick else None])
    share = 0.2 if jax.default_backend() == "cpu" else 0.7
    return measure_series(series, budget, quick, share)


@lru_cache(1)
def _with_truth(name: str, quick: bool) -> tuple[Case, np.ndarray]:
    case = WORKLOADS[name].make(quick)
    return case, check(case, jaxdp.solve(case.model(), tol=case.tol))[0]


def _case(name: str, dtype: str, quick: bool) -> tuple[Case, np.ndarray]:
    """float32 cannot hold the workloads' errors, so it is asked for 1e-4 of the largest value."""
    case, truth = _with_truth(name, quick)
    if dtype == "float32":
        case = replace(case.astype(np.float32), tol=1e-4 * float(abs(truth).max()))
    return case, truth


def workload(name: str, dtype: str, quick: bool, budget: float) -> dict:
    case, truth = _case(name, dtype, quick)
    solve, seconds = partial(jaxdp.solve, tol=case.tol), min(0.5, budget / 20)
    mdp = case.model()
    if like_accelerator():
        with jax.enable_x64(dtype == "float64"):
            mdp = jax.device_put(mdp, jax.devices()[0])
    solution, _ = timed(partial(solve, mdp))
    return {
        "solve": best_time(partial(solve, mdp), seconds),
        "from_arrays": best_time(lambda: solve(case.model()), seconds, at_least=2),
        "tol": case.tol,
        **check(case, solution, truth)[1],
    }


@cache
def _peers(pythons: tuple[str, ...]) -> Peers:
    # This process has its share of the GPU's memory by now. The peers' take what they need.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return Peers(list(pythons))


def baselines(name: str, dtype: str, quick: bool, lane: str, pythons: tuple, budget: float) -> dict:
    case, truth = _case(name, dtype, quick)
    if lane == "cpu":
        wanted = ("QuantEcon", "mdpax")
        settings = [s for s in WORKLOADS[name].contenders if s.peer.startswith(wanted)]
    else:
        settings = [Setting("JAX by hand", "vi")]
        if case.transitions is None:
            settings.append(Setting("mdpax", "vi", batch=2**14 if case.inventory else 2**20))
    options = Options(quick=True, peers=_peers(pythons))  # few repeats, to save time
    peers = time_peers(case, settings, truth, options, cap=budget)
    return {"peers": peers, "versions": options.peers.versions}


def plan(lane: str, quick: bool, pythons: tuple[str, ...]) -> list[Job]:
    """The jobs of the "gpu" or the "cpu" lane, in order."""
    jobs = []
    if lane == "gpu":
        # Three forms and two types in rotation: each function once, each pairing more than once.
        rotation = zip(functions.QUESTIONS, cycle(functions.STATES), cycle(DTYPES.values()))
        jobs += [Job(f"check/{at[0]}", 3, partial(check_function, *at, quick)) for at in rotation]
        others = check_full_precision, check_undiscounted, check_gradient
        jobs += [Job(other.__name__.replace("_", "/", 1), 5, other) for other in others]
    for name, (_, seconds) in CURVES.items():
        jobs += [Job(f"curve/{name}/{t}", seconds, partial(curve, name, t, quick)) for t in DTYPES]
    for name in WORKLOADS:
        for dtype in reversed(DTYPES):
            at = name, dtype, quick
            jobs.append(Job(f"workload/{name}/{dtype}", 8, partial(workload, *at)))
            jobs.append(Job(f"baselines/{name}/{dtype}", 5, partial(baselines, *at, lane, pythons)))
    return jobs
