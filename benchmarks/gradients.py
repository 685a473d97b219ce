"""The time and memory of a value with its gradient in the rewards, against the solve alone."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import jaxdp
from benchmarks import report
from benchmarks.race import Options
from benchmarks.timing import best_time, in_fresh_process, peak_bytes, reset_peak
from jaxdp import problems

TARGET = 2.5


def _mean_value(solver: Callable, mdp: jaxdp.MDP, rewards) -> tuple:
    solution = solver(mdp.replace(rewards=rewards))
    return solution.values.mean(-1).sum(), solution


def _is_occupancy(mdp: jaxdp.MDP, gradient, solution: jaxdp.Solution) -> bool:
    """Whether the gradient balances the flow into each state, by NumPy, in the first member."""
    first = (0,) * len(mdp.batch_shape)
    mdp = (mdp[first] if first else mdp).to_sparse()
    gradient, size = np.asarray(gradient)[first], mdp.num_states
    flow = gradient[..., None] * np.asarray(mdp.probabilities)
    inflow = np.bincount(np.ravel(mdp.successors), flow.ravel(), size)
    imbalance = 1 / size + float(mdp.discount) * inflow - gradient.sum(1)
    live = True if mdp.terminal is None else ~np.asarray(mdp.terminal)
    unchosen = np.asarray(solution.policy)[first][:, None] != np.arange(mdp.num_actions)
    return bool(abs(imbalance * live).sum() <= 2e-6 and not gradient[unchosen].any())


def cost(make: Callable[[], jaxdp.MDP]) -> dict:
    with jax.enable_x64(True):
        mdp = make()
        solve = partial(jaxdp.solve, mdp)
        both = jax.value_and_grad(partial(_mean_value, jaxdp.solve, mdp), has_aux=True)
        ((_, solution), gradient), _ = both(mdp.rewards), solve()
        return {
            "states": mdp.num_states,
            "models": int(np.prod(mdp.batch_shape)),
            "solve": best_time(solve),
            "both": best_time(partial(both, mdp.rewards)),
            "correct": _is_occupancy(mdp, gradient, solution),
        }


def _memory(states: int) -> dict:
    """Textbook value iteration, whose number of sweeps follows the discount."""
    peaks = {}
    with jax.enable_x64(True):
        base = problems.garnet(states, 2, 2, sparse=True)
        solver = partial(jaxdp.value_iteration, theta=1e-3)
        for discount in 0.93, 0.93, 0.99:  # the first call compiles
            value = partial(_mean_value, solver, base.replace(discount=discount))
            reset_peak()
            solution = jax.block_until_ready(jax.grad(value, has_aux=True)(base.rewards))[1]
            peaks[str(solution.iterations)] = peak_bytes()
    return {"peaks": peaks}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    states, side, members = (10_000, 30, 64) if options.quick else (1_000_000, 500, 2048)
    models = {
        "gradient-sparse": partial(problems.garnet, states, 4, 8, sparse=True),
        "gradient-maze": partial(problems.maze, side, side),
        "gradient-batch": partial(problems.garnet, 64, 8, 4, batch_shape=members, sparse=True),
    }
    costs = {name: partial(cost, make) for name, make in models.items()}
    return costs | {"gradient-memory": partial(in_fresh_process, _memory, states)}


def tables(rows: list[dict]) -> dict[str, str]:
    times = [
        (
            row["name"],
            f"{row['models']:,} × {row['states']:,}",
            report.duration(row["solve"]),
            report.duration(row["both"]),
            report.ratio(row["both"] / row["solve"]),
            report.ratio(TARGET),
        )
        for row in rows
        if "both" in row
    ]
    peaks = [pair for row in rows for pair in row.get("peaks", {}).items()]
    header = ["workload", "models × states", "solve", "value and gradient", "ratio", "target"]
    return {
        "gradients": report.table(header, times),
        "gradients-memory": report.table(
            ["iterations", "peak memory of the process"],
            [(count, report.size(peak)) for count, peak in peaks],
        ),
    }
