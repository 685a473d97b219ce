"""What the GPU command measures. Each job runs in a worker, on the device that JAX chooses there.

Compiling takes most of a job's time, so each makes few programs, and checks the answers it times.
"""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import jax
import numpy as np

import jaxdp
from benchmarks import functions, report
from benchmarks.cases import Case, garnet
from benchmarks.gpu import baselines
from benchmarks.gpu.throughput import DISCOUNT, Hashed, like_accelerator, memory_bandwidth
from benchmarks.peers.solvers import plain_arrays, plain_jax
from benchmarks.race import Options, check
from benchmarks.reference import corrected, judge
from benchmarks.suites import structured
from benchmarks.suites.workloads import WORKLOADS
from benchmarks.timing import best_time
from jaxdp import problems

# name: (the model, its numbers of states)
SWEEPS = {
    "dense": (Hashed("dense", 0), (1000, 6000, 24_000)),
    "local": (Hashed("sparse", 0, outcomes=4, reach=32), (10**4, 10**6, 3 * 10**7)),
    "scattered": (Hashed("sparse", 0, outcomes=4), (10**4, 10**6, 3 * 10**7)),
    "function": (Hashed("function", 0, outcomes=4, reach=32), (10**5, 10**6, 3 * 10**7)),
}
MEMBERS = 16, 256, 4096, 65_536
# The operations that XLA may record in CUDA graphs. Its default leaves out loops and branches.
GRAPHS = {"off": "", "on": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE"}
FIRST_SWEEPS, REPEAT_SECONDS = 8, 0.2


@dataclass(frozen=True)
class Job:
    name: str
    measure: Callable[[], dict]
    flags: str = ""  # for XLA, which reads them when a worker starts


def _baselines(makers: dict[str, tuple[str, Callable]], is_right: Callable) -> list[dict]:
    """Time those whose package is installed. One that fails costs only itself."""
    rows = []
    for name, (package, make) in makers.items():
        if importlib.util.find_spec(package):
            try:
                correct = bool(is_right(np.asarray((run := make())())))
                outcome = {"correct": correct, "seconds": best_time(run, REPEAT_SECONDS)}
            except Exception as error:
                outcome = {"failed": f"{type(error).__name__}: {error}"}
            rows.append({"peer": name, **outcome})
    return rows


def sweep(spec: Hashed, quick: bool) -> dict:
    """A sweep of value iteration, as the difference between a short run and a longer one."""
    tables = None if spec.form == "function" else spec.stored()
    mdp, more = spec.model(tables), 64 if spec.entries < 2**28 else 16

    def iterate(sweeps: int) -> jax.Array:
        return jaxdp.value_iteration(mdp, theta=1e-30, max_iterations=sweeps, throw=False).values

    values = iterate(FIRST_SWEEPS)
    expected = spec.backup(np.asarray(values), 0, 8)

    def is_right(answer: Any) -> bool:
        return np.allclose(answer[:8], expected, rtol=1e-4)

    correct = is_right(np.asarray(iterate(FIRST_SWEEPS + 1)))
    runs = FIRST_SWEEPS, FIRST_SWEEPS + more
    short, long = (best_time(partial(iterate, count), REPEAT_SECONDS, 2) for count in runs)
    makers = {}
    if tables is not None:
        given = jax.tree.map(lambda table: table[None], tables), DISCOUNT, values
        makers["PyTorch"] = "torch", partial(baselines.torch_sweep, *given)
        if not like_accelerator():
            makers = {"numba": ("numba", partial(baselines.numba_sweep, *given))}
    return {
        "seconds": max(long - short, 0) / more,
        "bytes": spec.nbytes,
        "bandwidth": memory_bandwidth(jax.devices()[0], quick),
        "peers": _baselines(makers, is_right),
        "correct": correct,
    }


def _tables(case: Case) -> tuple:
    """As the baselines take them."""
    case = case.tabulated()
    rows = [None, case.transitions]
    if case.transitions is None:
        rows = np.broadcast_arrays(case.successors, case.probabilities)
    rows = [x if x is None else x.reshape(-1, *x.shape[-3:]) for x in rows]
    return *rows, case.rewards.reshape(-1, *case.rewards.shape[-2:])


def race(make: Callable[[], Case], solver: Callable, peers: bool = True) -> dict:
    """A solve of a model that lies on the device; moving it there; and all from the arrays."""
    case = make()
    solve, mdp, row = partial(solver, tol=case.tol), case.model(), {}
    if like_accelerator():
        move = partial(jax.device_put, jax.tree.map(np.asarray, mdp), jax.devices()[0])
        mdp, row["transfer"] = move(), best_time(move, REPEAT_SECONDS)
    truth, verdict = check(case, solve(mdp))
    row |= verdict | {"seconds": best_time(partial(solve, mdp), REPEAT_SECONDS, 2)}
    if not peers:
        return row
    row["from_arrays"] = best_time(partial(case.solve, solver), REPEAT_SECONDS, 2)

    tables, problem = _tables(case), (float(case.discount), case.tol)
    makers = {"numba MPI": ("numba", partial(baselines.numba_solve, tables, *problem))}
    if like_accelerator():
        makers = {
            "JAX by hand VI": ("jax", lambda: plain_jax(plain_arrays(case), case, "vi")),
            "PyTorch VI": (
                "torch",
                lambda: baselines.torch_solve(jax.device_put(tables), *problem),
            ),
        }

    def is_right(values: np.ndarray) -> bool:
        return judge(case, corrected(case, values.reshape(truth.shape)), truth)["correct"]

    return row | {"peers": _baselines(makers, is_right)}


def small_models(members: int) -> Case:
    return garnet(16, 4, 3, batch_shape=members)


def savings(quick: bool) -> dict:
    """The largest savings model of the structured suite, beside JAX written by hand for it."""
    found = structured.jobs(Options(quick))
    row = [job for name, job in found.items() if name.startswith("savings")][-1]()
    return row | {"from_arrays": row["seconds"]}


def check_full_precision() -> dict:
    """Shared dynamics make a matrix product, which a GPU rounds to three digits unless told."""
    case = WORKLOADS["shared-dynamics"].make(quick=True).astype(np.float32)
    values = case.rewards[..., 0]
    future = np.einsum("sat,bt->bsa", case.transitions, values.astype(float))
    error = abs(np.asarray(jaxdp.q_values(case.model(), values)) - case.rewards - 0.99 * future)
    return {"error": error.max(), "correct": error.max() < 1e-5}


def check_undiscounted() -> dict:
    """From half the goal, the gambler stakes everything and wins with the chance of heads."""
    solution = jaxdp.solve(problems.gambler(16, heads=0.4), devices=jax.devices()[0])
    error = abs(float(solution.values[8]) - 0.4)
    return {"error": error, "correct": error <= float(solution.error_bound)}


def check_gradient() -> dict:
    """Raising every reward by 1 raises each value by 1 / (1 - γ)."""
    mdp = problems.garnet(50, 4, 3, discount=0.9)
    slope = jax.grad(lambda r: jaxdp.solve(mdp.replace(rewards=r)).values[0])(mdp.rewards)
    error = abs(float(slope.sum()) - 10)
    return {"error": error, "correct": error < 1e-4}


def plan(lane: str, quick: bool) -> list[Job]:
    """The jobs of the "gpu" or the "cpu" lane. Those that matter most come first."""
    jobs = []
    for name, (model, sizes) in SWEEPS.items():
        for states, dtype in [*((n, np.float32) for n in sizes), (sizes[1], np.float64)]:
            spec = replace(model, states=int(states**0.5) if quick else states, dtype=dtype)
            if lane == "gpu" or 4 * spec.nbytes < report.host_memory():
                label = f"sweep/{name}/{dtype.__name__}/{spec.states}"
                jobs.append(Job(label, partial(sweep, spec, quick)))
    sizes = [int(members**0.5) for members in MEMBERS] if quick else MEMBERS
    races = {f"batch/{n}": (partial(small_models, n), jaxdp.value_iteration) for n in sizes}
    races |= {f"workload/{x}": (partial(w.make, quick), jaxdp.solve) for x, w in WORKLOADS.items()}
    jobs += [Job(name, partial(race, *arguments)) for name, arguments in races.items()]
    jobs.append(Job("workload/savings", partial(savings, quick)))
    if lane == "cpu":
        return jobs
    for setting, operations in GRAPHS.items():
        for name in f"batch/{sizes[1]}", "workload/queue":
            flags = f"--xla_gpu_enable_command_buffer={operations}"
            jobs.append(Job(f"graphs/{setting}/{name}", partial(race, *races[name], False), flags))
    others = check_full_precision, check_undiscounted, check_gradient
    jobs += [Job(other.__name__.replace("_", "/", 1), other) for other in others]
    # Three forms and two types in rotation: each function once, each pairing more than once.
    rotation = zip(functions.QUESTIONS, cycle(functions.STATES), cycle([np.float32, np.float64]))
    for name, form, dtype in rotation:
        states = functions.STATES[form][0 if quick else 1] // 4 + 12
        jobs.append(Job(f"check/{name}", partial(functions.check, name, form, states, dtype)))
    return jobs
