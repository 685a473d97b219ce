"""Other solvers, shapes and ways of calling

Each time includes building the model, and none includes compiling.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import scipy.sparse

import jaxdp
from benchmarks.cases import Case, full_rows, garnet
from benchmarks.functions import HORIZON, QUESTIONS, STATES, Subject
from benchmarks.peers import Setting, mpi
from benchmarks.race import Options, against_peer, race, race_table, time_peers
from benchmarks.reference import Operator, judge, reference
from benchmarks.report import duration, ratio, table
from benchmarks.suites.workloads import WORKLOADS, maze
from benchmarks.timing import best_time


def function(name: str, form: str, options: Options) -> dict:
    """One public function, called plainly and inside `jit`, beside the same method of a peer."""
    subject = Subject(form, STATES[form][0 if options.quick else 1], np.float64)
    question, truth = QUESTIONS[name], QUESTIONS[name].expected(subject)
    ask, row = partial(subject.ask, question), {"label": f"`{name}`, {form}", "correct": True}
    for way, call, x64 in ("seconds", ask, False), ("jit", jax.jit(ask), True):
        with jax.enable_x64(x64):
            call = partial(call, jax.device_put(subject.arrays) if x64 else subject.arrays)
            row["correct"] &= subject.judge(question, call(), truth)["correct"]
            row[way] = best_time(call, options.seconds / 4, at_least=2)
    case = replace(subject.case, horizon=HORIZON)
    if name == "relative_value_iteration":
        case = replace(case, criterion="average", discount=1.0)
    settings = question.peers(form)
    return row | {"peers": time_peers(case, settings, truth, options, cap=2.0)}


def shape(label: str, make: Callable, settings: list, options: Options, solver=jaxdp.solve) -> dict:
    return race(make(), settings, options, partial(Case.solve, solver=solver))[0] | {"label": label}


def _overhead(label: str, call: Callable, base: str, baseline: Callable, options: Options) -> dict:
    seconds, without = (best_time(f, options.seconds, at_least=2) for f in (call, baseline))
    return {"label": label, "seconds": seconds, "base": base, "without": without}


def uneven_actions(states: int, options: Options) -> dict:
    """Three actions in each state, with and without one more state that has 300."""

    def prepare(counts: np.ndarray) -> tuple[Callable, bool]:
        rng, starts = np.random.default_rng(0), counts.cumsum() - counts
        owners = np.repeat(np.arange(counts.size), counts)
        actions, rewards = np.arange(owners.size) - starts[owners], rng.random(owners.size)
        places = np.arange(owners.size).repeat(4), rng.integers(states, size=4 * owners.size)
        entries = rng.dirichlet(np.ones(4), owners.size).ravel()
        matrix = scipy.sparse.csr_array((entries, places), (owners.size, counts.size))
        build = partial(jaxdp.SparseMDP.from_scipy, states=owners, actions=actions)

        def solve() -> np.ndarray:
            return np.asarray(jaxdp.solve(build(matrix, rewards, 0.95), tol=1e-6).values)

        # Values within ε of the optimum move by at most (1 + γ)ε in a backup.
        values = solve()
        change = np.maximum.reduceat(rewards + 0.95 * (matrix @ values), starts) - values
        return solve, abs(change).max() <= 1.95e-6

    counts = np.full(states, 3)
    (even, right), (uneven, also_right) = prepare(counts), prepare(np.append(counts, 300))
    label = f"{states:,} states with 3 actions, and one with 300"
    row = _overhead(label, uneven, "the same without that state", even, options)
    return row | {"correct": right and also_right}


def plain_sweep(members: int, options: Options) -> dict:
    case = garnet(16, 4, 3, batch_shape=members)

    def build(member: int) -> jaxdp.MDP:
        return jaxdp.DenseMDP(case.transitions[member], case.rewards[member], 0.99)

    def build_and_solve() -> tuple:
        return sum(build(member).num_states for member in range(members)), jaxdp.solve(batch)

    batch, sweep = case.model(), partial(jaxdp.sweep, build, member=range(members))
    values, label = np.asarray(sweep(tol=case.tol)["values"]), f"`sweep` over {members:,} models"
    row = _overhead(label, sweep, "its calls of `build`, and one solve", build_and_solve, options)
    row["label"] += f" ({1e6 * (row['seconds'] - row['without']) / members:.0f} µs more for each)"
    return row | judge(case, values, reference(case, values))


def gradient(label: str, make: Callable[[], Case], options: Options) -> dict:
    """The mean value's gradient in the rewards, which must balance the flow into each state."""
    case = make()

    def mean_value(rewards: jax.Array) -> jax.Array:
        return replace(case, rewards=rewards).solve().values.mean(-1).sum()

    with jax.enable_x64(True):
        both = partial(jax.value_and_grad(mean_value), case.rewards)
        flow = np.asarray(both()[1])
        row = _overhead(f"value and gradient, {label}", both, "the solve", case.solve, options)
    inflow = (Operator(case).matrix.T @ flow.ravel()).reshape(flow.shape[:-1])
    imbalance = 1 / flow.shape[-2] + case.discount * inflow - flow.sum(-1)
    live = True if case.terminal is None else ~case.terminal
    return row | {"correct": abs(imbalance * live).sum(-1).max() <= 1e-5}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    def n(size: int) -> int:
        return size // 20 if options.quick else size

    small = [Setting("QuantEcon dense", "pi"), *mpi("QuantEcon dense", 5), *mpi("mdpsolver", 10)]
    sparse, sparse_peers = partial(garnet, sparse=True), mpi("QuantEcon sparse", 3, 10)
    shapes = {
        "tiny": ("one model of 16 states", partial(garnet, 16, 4, 3), small),
        "many-actions": ("dense, 500 actions", partial(full_rows, n(200), 500), small[:2]),
        "long-rows": ("sparse, 200 outcomes", partial(sparse, n(5000), 4, 200), sparse_peers),
    }
    found = {name: partial(shape, *given, options) for name, given in shapes.items()}
    found["batch-vi"] = partial(
        shape,
        "`value_iteration` on batch-tiny",
        partial(WORKLOADS["batch-tiny"].make, options.quick),
        [Setting("JAX by hand", "vi"), Setting("mdpsolver", "vi")],
        options,
        jaxdp.value_iteration,
    )
    for name, question in QUESTIONS.items():
        found |= {f"{name}:{f}": partial(function, name, f, options) for f in question.surveyed}
    gradients = {
        "gradient-sparse": ("sparse", partial(sparse, n(200_000), 4, 8)),
        "gradient-maze": ("a maze", partial(maze, n(300), 0.2, 0.2, seed=0)),
        "gradient-batch": ("a batch", partial(sparse, 64, 8, 4, batch_shape=n(2048))),
    }
    return found | {
        "uneven-actions": partial(uneven_actions, n(150_000), options),
        "plain-sweep": partial(plain_sweep, n(2000), options),
        **{name: partial(gradient, *given, options) for name, given in gradients.items()},
    }


def tables(rows: list[dict]) -> dict[str, str]:
    functions, overheads = [], []
    for row in rows:
        own = row["label"], duration(row["seconds"])
        if "jit" in row:
            functions.append([*own, duration(row["jit"]), *against_peer(row)])
        elif "base" in row:
            cost = ratio(row["seconds"] / row["without"])
            overheads.append([*own, row["base"], duration(row["without"]), cost])
    header = ["function", "plain call", "inside `jit`", "alternative", "its time", "ratio"]
    return {
        "shapes": race_table(row for row in rows if "peers" in row and "jit" not in row),
        "functions": table(header, functions),
        "overheads": table(["case", "time", "compared with", "its time", "cost"], overheads),
    }
