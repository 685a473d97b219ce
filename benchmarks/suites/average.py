"""Average reward and continuous time

Each time runs from the rates to the gain per unit of time, within 1e-6. The alternatives are
written with SciPy: relative value iteration on the uniformised model, and policy iteration with a
sparse factorisation. Neither proves its answer for a model with several closed classes, where the
alternative is the multichain linear program in HiGHS. It and value iteration are stopped after
three seconds.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog
from scipy.sparse.linalg import spsolve

import jaxdp
from benchmarks.race import Options, race_table
from benchmarks.timing import best_time, timed

TOL, CAP = 1e-6, 3.0
#: Rates ``(S·A, S)`` and reward rates ``[S, A]``.
Model = tuple[sp.csr_array, np.ndarray]


def _rates(successors: np.ndarray, rates: np.ndarray) -> sp.csr_array:
    size, actions, width = rates.shape
    rows = np.repeat(np.arange(size * actions), width)
    return sp.csr_array((rates.ravel(), (rows, successors.ravel())), (size * actions, size))


def random_jumps(size: int, fast: float = 1.0, traps: int = 0) -> Model:
    """A third of the states are ``fast`` times as quick as the others. Traps are never left."""
    rng, states = np.random.default_rng(0), np.arange(size)[:, None, None]
    successors = np.where(states < traps, states, rng.integers(0, size, (size, 4, 5)))
    rates = rng.random(successors.shape) * np.where(states % 3 == 2, fast, 1)
    return _rates(successors, rates), rng.random((size, 4))


def tandem(room: int) -> Model:
    """Admission to two queues in series: a customer pays 20, and costs 1 a unit of time."""
    first, second = (x[:, None, None] for x in np.divmod(np.arange(room**2), room))
    arrivals = 0.8 * (first < room - 1) * np.arange(2)[:, None]
    events = arrivals, (first > 0) & (second < room - 1), second > 0
    rates = np.concatenate(np.broadcast_arrays(*events), -1)
    successors = first * room + second + np.array([room, 1 - room, -1]) * (rates > 0)
    return _rates(successors, rates), (20 * arrivals - first - second)[..., 0]


def queue(size: int) -> Model:
    """Admission to one such queue."""
    length = np.arange(size)[:, None, None]
    arrivals = 0.9 * (length < size - 1) * np.arange(2)[:, None]
    rates = np.concatenate(np.broadcast_arrays(arrivals, length > 0), -1)
    successors = length + np.array([1, -1]) * (rates > 0)
    return _rates(successors, rates), (20 * arrivals - length)[..., 0]


def _generator(rates: sp.csr_array, actions: int) -> tuple[sp.csr_array, sp.csr_array]:
    own = sp.kron(sp.eye_array(rates.shape[1]), np.ones((actions, 1)), format="csr")
    return (rates - sp.diags_array(rates.sum(1)) @ own).tocsr(), own


def uniformised(rates: sp.csr_array, rewards: np.ndarray) -> float | None:
    deadline, generator = time.perf_counter() + CAP, _generator(rates, rewards.shape[1])[0]
    step, bias = 0.99 / rates.sum(1).max(), np.zeros(len(rewards))
    while time.perf_counter() < deadline:
        change = (rewards + (generator @ bias).reshape(rewards.shape)).max(1)
        if np.ptp(change) <= 2 * TOL:
            return (change.min() + change.max()) / 2
        bias += step * (change - change[0])
    return None


def policy_iteration(rates: sp.csr_array, rewards: np.ndarray) -> float:
    (size, actions), generator = rewards.shape, _generator(rates, rewards.shape[1])[0]
    policy = np.zeros(size, int)
    while True:
        rows = np.arange(size) * actions + policy
        system = sp.hstack([np.ones((size, 1)), -generator[rows][:, 1:]], format="csc")
        gain, *bias = spsolve(system, rewards.ravel()[rows])
        q = rewards + (generator @ np.r_[0, bias]).reshape(rewards.shape)
        if q.max() <= gain + TOL:
            return gain
        policy = np.where(q.max(1) > q.ravel()[rows] + TOL / 2, q.argmax(1), policy)


def linear_program(rates: sp.csr_array, rewards: np.ndarray) -> np.ndarray | None:
    """The least g with Q g ≤ 0 and c + Q h ≤ g."""
    size, (generator, own) = len(rewards), _generator(rates, rewards.shape[1])
    result = linprog(
        np.repeat([1.0, 0.0], size),
        sp.block_array([[generator, None], [-own, generator]]),
        np.r_[np.zeros(rewards.size), -rewards.ravel()],
        bounds=(None, None),
        options={"time_limit": CAP},
    )
    return result.x[:size] if result.success else None


PEERS = {
    uniformised: "SciPy relative value iteration",
    policy_iteration: "SciPy policy iteration",
    linear_program: "HiGHS",
}


def measure(label: str, make: Callable[[], Model], peers: list, options: Options) -> dict:
    rates, rewards = make()

    def solve() -> jaxdp.Solution:
        return jaxdp.relative_value_iteration(jaxdp.from_rates(rates, rewards), tol=TOL)

    solution, results = solve(), []
    for peer in peers:
        gains, seconds = timed(peer, rates, rewards)
        if gains is None:
            results.append({"peer": PEERS[peer], "seconds": seconds, "capped": True})
            continue
        if seconds < options.seconds:
            seconds = best_time(partial(peer, rates, rewards), options.seconds)
        agrees = bool(abs(solution.gains - gains).max() <= 2 * TOL)
        results.append({"peer": PEERS[peer], "seconds": seconds, "correct": agrees})
    return {
        "label": label,
        "seconds": best_time(solve, options.seconds, at_least=2),
        "peers": results,
        "correct": all(result.get("correct", True) for result in results),
    }


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    large, medium, small, room = (60, 60, 60, 6) if options.quick else (100_000, 2500, 500, 100)
    both = [uniformised, policy_iteration]
    cases = {
        "random": (f"{large:,} random states", partial(random_jumps, large), [uniformised]),
        "stiff": (
            f"{medium:,} random states, rates a million apart",
            partial(random_jumps, medium, 1e6),
            [policy_iteration] if options.quick else both,
        ),
        "one-queue": (f"an M/M/1 queue, {2 * medium:,} states", partial(queue, 2 * medium), both),
        "tandem": (f"two queues in series, {room**2:,} states", partial(tandem, room), both),
        "multichain": (
            f"{small:,} random states, 20 closed classes",
            partial(random_jumps, small, traps=20),
            [linear_program],
        ),
    }
    return {name: partial(measure, *case, options) for name, case in cases.items()}


def tables(rows: list[dict]) -> dict[str, str]:
    return {"average": race_table(rows)}
