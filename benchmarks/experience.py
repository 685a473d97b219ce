"""Simulation against QuantEcon's Markov chains, and the learning loop against a NumPy loop."""

import importlib.util
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

import jaxdp
from benchmarks.race import Options
from benchmarks.report import duration, ratio, table
from benchmarks.timing import best_time, timed
from jaxdp import problems
from jaxdp.learning import EpsilonGreedy, learn

SIMULATION_TARGET, LEARNING_TARGET = 2, 20
ROBOT_START, EPSILON, INTERVAL = 8, 0.1, 100


def chain_of(mdp, policy: np.ndarray) -> tuple:
    """The policy's transition matrix, dense or sparse like the model, and its rewards."""
    states = np.arange(mdp.num_states)
    rewards = np.asarray(mdp.rewards)[states, policy]
    if isinstance(mdp, jaxdp.DenseMDP):
        return np.asarray(mdp.transitions)[states, policy], rewards
    successors, chances = (
        np.asarray(x)[states, policy] for x in (mdp.successors, mdp.probabilities)
    )
    places = np.repeat(states, successors.shape[1]), successors.ravel()
    return sparse.csr_matrix((chances.ravel(), places), (len(states),) * 2), rewards


def agrees(returns: np.ndarray, exact: float) -> bool:
    return bool(abs(returns.mean() - exact) <= 5 * returns.std() / np.sqrt(len(returns)))


def simulation(make: Callable, paths: bool, options: Options) -> dict:
    """Episodes of 200 steps from state 0: their discounted returns, or every state on the way."""
    mdp, steps, episodes = make(options.quick), 200, 2000 if options.quick else 20_000
    policy = np.asarray(jaxdp.solve(mdp).policy)
    matrix, rewards = chain_of(mdp, policy)
    weights = float(mdp.discount) ** np.arange(steps)
    values = np.zeros(mdp.num_states)
    for _ in range(steps):
        values = rewards + float(mdp.discount) * (matrix @ values)

    def returns_along(states: np.ndarray) -> np.ndarray:
        return rewards[states[:, :steps]] @ weights

    def ours() -> np.ndarray:
        record = "states" if paths else False
        result = jaxdp.simulate(mdp, policy, 0, steps=steps, episodes=episodes, record=record)
        return result.states.T if paths else result.returns

    def measure(run: Callable) -> tuple[float, float, bool]:
        answer, first_call = timed(run)
        correct = agrees(returns_along(answer) if paths else answer, values[0])
        return best_time(run, options.seconds / 2), first_call, correct

    seconds, first_call, correct = measure(ours)
    row = {"seconds": seconds, "first_call": first_call, "target": SIMULATION_TARGET}
    if options.peers and importlib.util.find_spec("quantecon"):
        import quantecon

        # The chain keeps its cumulative sums between calls; jaxdp's time includes making them.
        chain = quantecon.MarkovChain(matrix)
        generator = np.random.default_rng(0)

        def theirs() -> np.ndarray:
            states = chain.simulate_indices(steps + paths, 0, episodes, generator)
            return states if paths else returns_along(states)

        peer_seconds, _, peer_correct = measure(theirs)
        row |= {"peer": f"QuantEcon {quantecon.__version__}", "peer_seconds": peer_seconds}
        correct &= peer_correct
    return row | {"correct": correct}


def learn_in_numpy(mdp, steps: int, seed: int) -> np.ndarray:
    """One seed's curve from the same learner, which plans by warm-started policy iteration."""
    size, num_actions, discount = mdp.num_states, mdp.num_actions, float(mdp.discount)
    thresholds, pay = np.cumsum(mdp.transitions, -1), np.asarray(mdp.rewards)
    generator, states = np.random.default_rng(seed), np.arange(size)
    # The last column counts endings.
    counts, earned = np.zeros((size, num_actions, size + 1)), np.zeros((size, num_actions))
    q, state, curve = np.zeros((size, num_actions)), ROBOT_START, []
    for _ in range(steps // INTERVAL):
        best = q == q.max(1, keepdims=True)
        choices = np.cumsum(EPSILON / num_actions + (1 - EPSILON) * best / best.sum(1)[:, None], 1)
        choices[:, -1], total = np.inf, 0.0
        for choice, chance in generator.random((INTERVAL, 2)).tolist():
            action = choices[state].searchsorted(choice, "right")
            reached = thresholds[state, action].searchsorted(chance, "right")
            reward = pay[state, action]
            counts[state, action, reached] += 1
            earned[state, action] += reward
            total += reward
            state = ROBOT_START if reached == size else reached
        curve.append(total / INTERVAL)

        visits = counts.sum(-1, keepdims=True)
        moves = np.where(visits > 0, counts[..., :size] / np.maximum(visits, 1), 1 / size)
        rewards, policy = earned / np.maximum(visits[..., 0], 1), q.argmax(1)
        while True:
            system = np.eye(size) - discount * moves[states, policy]
            values = np.linalg.solve(system, rewards[states, policy])
            q = rewards + discount * (moves @ values)
            if (q.max(1) - values).max() < 1e-6 * (1 - discount):
                break
            policy = q.argmax(1)
    return np.array(curve)


def learning(options: Options) -> dict:
    """ε-greedy on the 4×3 robot. The loop is timed on a tenth of the seeds, and scaled."""
    mdp, steps, seeds = problems.robot(), 2000, 200 if options.quick else 1000
    rule = EpsilonGreedy(EPSILON)
    ours = partial(learn, mdp, ROBOT_START, steps=steps, exploration=rule, replan_every=INTERVAL)
    result, first_call = timed(lambda: ours(seed=np.arange(seeds)))
    seconds = best_time(lambda: ours(seed=np.arange(seeds)), options.seconds)
    curves, loop = timed(lambda: [learn_in_numpy(mdp, steps, seed) for seed in range(seeds // 10)])
    both = result.mean_rewards, np.array(curves)
    noise = np.sqrt(sum(each.var(0) / len(each) for each in both))
    return {
        "seconds": seconds,
        "first_call": first_call,
        "peer": "NumPy loop",
        "peer_seconds": 10 * loop,
        "target": LEARNING_TARGET,
        "correct": bool((abs(both[0].mean(0) - both[1].mean(0)) <= 5 * noise).all()),
    }


MODELS = {
    "queue": lambda quick: problems.tandem_queue(9, sparse=True),
    "dense": lambda quick: problems.garnet(*((100, 4, 100) if quick else (1000, 4, 1000))),
    "sparse": lambda quick: problems.garnet(5000 if quick else 100_000, 4, 8, sparse=True),
}


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    simulations = {
        f"{'paths' if paths else 'returns'}-{name}": partial(simulation, make, paths, options)
        for name, make in MODELS.items()
        for paths in (False, True)
    }
    return simulations | {"learning-robot": partial(learning, options)}


def tables(rows: list[dict]) -> dict[str, str]:
    def cells(row: dict) -> list[str]:
        theirs = row.get("peer_seconds")
        return [
            row["name"],
            duration(row["seconds"]),
            row.get("peer", "–"),
            duration(theirs),
            ratio(theirs and theirs / row["seconds"]),
            f"{row['target']}×",
            duration(row["first_call"]),
        ]

    header = ["workload", "jaxdp", "peer", "its time", "ratio", "target", "first call"]
    return {"experience": table(header, map(cells, rows))}
