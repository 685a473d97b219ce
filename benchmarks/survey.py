"""Odd shapes, through each way of calling `solve`, to find the slow corners."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxdp
from benchmarks.cases import Case
from benchmarks.peers import Setting, mpi
from benchmarks.race import Options, against_peer, check, fastest, time_peers
from benchmarks.reference import judge
from benchmarks.report import duration, ratio, table
from benchmarks.timing import best_time, timed
from benchmarks.workloads import full_rows
from jaxdp import problems

NAMED_METHODS = {
    "VI": "value_iteration",
    "PI": "policy_iteration",
    "MPI": "modified_policy_iteration",
}
PEER_CAP = 3.0


def garnet(*shape: int, members: int | tuple = (), sparse: bool = True) -> Case:
    return Case.of(problems.garnet(*shape, batch_shape=members, sparse=sparse))


def uneven_rows(states: int) -> Case:
    """Most rows have two or three successors, and the longest have a quarter of all states."""
    rng = np.random.default_rng(0)
    lengths = (1 + rng.zipf(2.0, 4 * states)).clip(max=states // 4)
    rows = np.repeat(np.arange(4 * states, dtype=np.int32), lengths)
    columns = rng.integers(states, size=rows.size, dtype=np.int32)
    matrix = scipy.sparse.csr_array((1 / lengths[rows], (rows, columns)), (4 * states, states))
    return Case(matrix=matrix, rewards=rng.random((states, 4)), discount=0.99)


def one_patient_member(members: int) -> Case:
    discount = np.where(np.arange(members) == 0, 0.9999, 0.9)
    arrival_rate = np.linspace(0.8, 1.2, members)
    return Case.of(problems.tandem_queue(arrival_rate=arrival_rate, discount=discount), tol=1e-4)


def distant_goal(side: int) -> Case:
    cells = problems.maze_map(side, side)
    return Case.of(problems.grid_world(cells, slip=0.2, discount=0.999, sparse=True))


def shuffled(case: Case) -> Case:
    order = np.random.default_rng(0).permutation(len(case.rewards))
    tables = {name: array[order] for name, array in case.arrays.items() if name != "discount"}
    tables["successors"] = order.argsort().astype(np.int32)[tables["successors"]]
    return replace(case, **tables)


def queue(capacity: int) -> Case:
    return Case.of(problems.tandem_queue(capacity, discount=0.999, sparse=True), tol=1e-4)


def single_precision(case: Case) -> Case:
    return replace(case.astype(np.float32), discount=np.float32(0.9), tol=1e-3)


def inventory(life: int) -> Case:
    return Case(inventory={"life": life, "issue": "lifo"}, discount=0.99, tol=1e-4)


SMALL = [Setting("QuantEcon dense", "pi"), *mpi("QuantEcon dense", 10), *mpi("mdpsolver", 10)]
DENSE = mpi("QuantEcon dense", 2, 5)
SPARSE = mpi("QuantEcon sparse", 3, 10)
SLOW = [*mpi("QuantEcon sparse", 100), Setting("QuantEcon sparse", "pi")]
ENDING = [Setting("QuantEcon sparse", "vi"), *mpi("QuantEcon sparse", 50)]

# name: (what makes the case from a size, that size, its size with --quick, the peers' settings)
CASES: dict[str, tuple[Callable[[int], Case], int, int, list[Setting]]] = {
    "dense-tiny": (lambda n: garnet(n, 4, 3, sparse=False), 16, 16, SMALL),
    "dense-odd": (lambda n: full_rows(n, 7), 1009, 101, DENSE),
    "dense-500-actions": (lambda n: full_rows(n, 500), 200, 20, SMALL[:1] + DENSE),
    "dense-3-large": (lambda n: full_rows(3, n, 4), 1500, 100, DENSE),
    "dense-one-patient": (one_patient_member, 64, 4, SMALL[:1]),
    "dense-float32": (lambda n: single_precision(full_rows(n, 8)), 1500, 100, DENSE),
    "dense-batch-float32": (
        lambda n: single_precision(garnet(32, 4, 4, members=n, sparse=False)),
        1000,
        10,
        SMALL,
    ),
    "sparse-tiny": (lambda n: garnet(n, 4, 3), 50, 50, SPARSE + SMALL[2:]),
    "sparse-1-action": (lambda n: garnet(n, 1, 5), 200_003, 503, SPARSE),
    "sparse-500-actions": (lambda n: garnet(n, 500, 4), 2000, 50, SPARSE),
    "sparse-1-outcome": (lambda n: garnet(n, 4, 1), 50_000, 500, SLOW),
    "sparse-200-outcomes": (lambda n: garnet(n, 4, 200), 5000, 250, SPARSE),
    "sparse-uneven": (uneven_rows, 100_000, 500, SPARSE),
    "sparse-small-batch": (lambda n: garnet(100, 4, 3, members=n), 1000, 10, SPARSE + SMALL[2:]),
    "sparse-distant-goal": (distant_goal, 150, 15, ENDING),
    "sparse-shuffled-maze": (
        lambda n: shuffled(Case.of(problems.maze(n, n), tol=1e-4)),
        150,
        15,
        ENDING,
    ),
    "sparse-shuffled-queue": (lambda n: shuffled(queue(n)), 120, 12, SLOW),
    "sparse-float32": (lambda n: single_precision(garnet(n, 4, 8)), 200_000, 500, SPARSE),
    "function-small": (inventory, 2, 2, SPARSE),
    "function-medium": (inventory, 3, 2, SPARSE),
}


def ways_to_call(case: Case, mdp: Any) -> dict[str, Callable[[], Any]]:
    """Calls that return the values. All but "mapped" build the model, from JAX arrays."""

    def build_and_solve(arrays: dict) -> Any:
        return jaxdp.solve(replace(case, **arrays).model(), tol=case.tol).values

    if case.matrix is not None:  # a SciPy matrix cannot be traced, so the model is passed in
        return {"jit": partial(jax.jit(lambda mdp: jaxdp.solve(mdp, tol=case.tol).values), mdp)}
    arrays = {name: jnp.asarray(array) for name, array in case.arrays.items()}
    ways = {
        "jax": partial(build_and_solve, arrays),
        "jit": partial(jax.jit(build_and_solve), arrays),
    }
    if case.batched:
        axes = {name: 0 if name in case.batched else None for name in arrays}
        ways["vmap"] = partial(jax.jit(jax.vmap(build_and_solve, (axes,))), arrays)
        mapped = jax.vmap(lambda mdp: jaxdp.solve(mdp, tol=case.tol).values, (mdp.vmap_axes(),))
        ways["mapped"] = partial(mapped, mdp)
    return ways


def time_named_method(solver: Callable, to_beat: float, seconds: float) -> tuple[Any, float | None]:
    """Its values and time; or None, once it has run twice as long as `to_beat` without ending."""
    solver(max_iterations=1, throw=False)
    limit = 4
    while True:
        solution, elapsed = timed(partial(solver, max_iterations=limit, throw=False))
        if np.all(solution.converged):
            return solution.values, best_time(solver, seconds)
        stalled = np.max(solution.iterations) < limit
        if stalled or (elapsed > 2 * to_beat and elapsed > 0.01):
            return None, None
        limit *= 4


def run(name: str, options: Options) -> dict:
    make, full_size, quick_size, settings = CASES[name]
    case, seconds = make(quick_size if options.quick else full_size), options.seconds / 5
    mdp = case.model()
    jax.clear_caches()
    solve = partial(jaxdp.solve, tol=case.tol)
    solution, first_call = timed(lambda: solve(case.model()))
    row = {
        "first_call": first_call,
        "from_arrays": best_time(lambda: solve(case.model()), seconds, at_least=2),
        "solve": best_time(partial(solve, mdp), seconds, at_least=2),
        "named": {},
    }
    truth, verdict = check(case, solution)
    answers = {}
    for label, method in NAMED_METHODS.items():
        solver = partial(getattr(jaxdp, method), mdp, tol=case.tol)
        values, row["named"][label] = time_named_method(solver, row["solve"], seconds)
        if values is not None:
            answers[label] = values
    with jax.enable_x64(np.asarray(case.discount).dtype == np.float64):
        for way, call in ways_to_call(case, mdp).items():
            answers[way] = np.asarray(call())
            row[way] = best_time(call, seconds)
    wrong = [way for way, values in answers.items() if not judge(case, values, truth)["correct"]]
    if wrong:
        row["failed"] = f"wrong answer through {', '.join(wrong)}"
    peers = time_peers(case, settings, truth, options, PEER_CAP, seconds)
    return row | verdict | {"peers": peers}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    return {name: partial(run, name, options) for name in CASES}


def tables(rows: list[dict]) -> dict[str, str]:
    def lead(row: dict) -> float:
        peer = fastest(row, "from_arrays")
        return peer["from_arrays"] / row["from_arrays"] if peer else np.inf

    def against_named(row: dict) -> str:
        times = {label: time for label, time in row["named"].items() if time}
        if not times:
            return "under 0.5×"
        best = min(times, key=times.get)
        return f"{ratio(row['solve'] / times[best])} {best}"

    header = ["case", "from NumPy arrays", "fastest peer", "its time", "ratio", "from JAX arrays"]
    header += ["in `jit`", "in `jit(vmap)`", "first call", "solve alone", "under `vmap`"]
    header += ["÷ best named method"]
    ways = "jax", "jit", "vmap", "first_call", "solve", "mapped"
    cells = (
        [
            row["name"],
            duration(row["from_arrays"]),
            *against_peer(row, "from_arrays"),
            *(duration(row.get(way)) for way in ways),
            against_named(row),
        ]
        for row in sorted(rows, key=lead)
    )
    return {"survey": table(header, cells)}
