"""How each peer is called. A `build` function returns the solve, ready to be timed."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.cases import Case

Solve = Callable[[], Any]
NO_LIMIT = 10**7


@dataclass(frozen=True)
class Peer:
    package: str  # its name, both to import and on PyPI
    convert: Callable[[Case], Any]  # dynamics into the peer's format; done once if they are shared
    build: Callable[..., Solve]
    needs_correction: bool = False  # its values are off by a constant, which is added for free
    takes_batches: bool = False
    takes_functions: bool = False
    takes_float32: bool = False  # the others always compute in float64


def quantecon(dynamics: Any, case: Case, method: str, k: int = 0) -> Solve:
    from quantecon.markov import DiscreteDP, backward_induction

    rewards, discount = case.rewards, float(case.discount)
    if dynamics.ndim == 3:
        model = DiscreteDP(rewards, dynamics, discount)
    else:
        pairs = np.divmod(np.arange(rewards.size), rewards.shape[1])
        model = DiscreteDP(rewards.ravel(), dynamics, discount, *pairs)
    if method in ("vi", "pi", "mpi"):
        # Its epsilon is twice the error of the values. Without max_iter it stops silently at 250.
        return lambda: model.solve(method, epsilon=2 * case.tol, max_iter=NO_LIMIT, k=k).v
    if method == "backward":
        return lambda: backward_induction(model, case.horizon)[0][0]
    values, policy = case.probe
    return {
        "backup": lambda: model.bellman_operator(values),
        "evaluate": lambda: model.evaluate_policy(policy),
        "stationary": lambda: model.controlled_mc(policy).stationary_distributions[0],
    }[method]


def nested_lists(case: Case) -> dict[str, list]:
    matrix, actions = case.csr(), case.rewards.shape[1]
    rows = list(itertools.pairwise(matrix.indptr.tolist()))

    def nest(entries: list) -> list:
        by_row = [entries[start:stop] for start, stop in rows]
        return [by_row[first : first + actions] for first in range(0, len(rows), actions)]

    return {
        "tranMatProbs": nest(matrix.data.tolist()),
        "tranMatColumns": nest(matrix.indices.tolist()),
    }


def mdpsolver(lists: dict, case: Case, method: str, k: int = 100, threads: bool = False) -> Solve:
    import mdpsolver

    model = mdpsolver.model()
    # It insists on a discount below 1 even for average reward, where it does not use it.
    discount = 0.5 if case.criterion == "average" else float(case.discount)
    model.mdp(discount=discount, rewards=case.rewards.tolist(), **lists)

    def solve() -> list:
        tolerance = case.tol * (2 if case.criterion == "average" else 1)
        model.solve(method, tolerance, "standard", case.criterion, parIterLim=k, parallel=threads)
        return model.getValueVector()

    return solve


def mdpax_inventory(case: Case) -> Any:
    import jax

    jax.config.update("jax_enable_x64", True)
    from mdpax.problems import DeMoorSingleProductPerishable

    names = {"life": "max_useful_life", "issue": "issue_policy"}
    names |= {"max_order": "max_order_quantity", "demand_mean": "demand_gamma_mean"}
    return DeMoorSingleProductPerishable(**{names[k]: x for k, x in case.inventory.items()})


def mdpax(problem: Any, case: Case, method: str, batch: int) -> Solve:
    from mdpax.solvers import ValueIteration

    options = {"max_batch_size": batch, "verbose": 0}
    solver = ValueIteration(problem, gamma=float(case.discount), epsilon=2 * case.tol, **options)
    # Every solver object compiles afresh. Two iterations do that here, as part of building.
    solver.solve(max_iterations=2)
    solver._initialize_solver_state_elements()
    return lambda: np.asarray(solver.solve(max_iterations=NO_LIMIT).values)


def plain_numpy(transitions: np.ndarray, case: Case, method: str) -> Solve:
    """Policy iteration on a whole dense batch at once, dropping each member that has finished."""

    def solve() -> np.ndarray:
        members, states, _ = case.rewards.shape
        rows, values = transitions.reshape(members, -1, states), np.zeros((members, states, 1))
        live, policy = np.arange(members), case.rewards.argmax(-1)
        while live.size:
            chosen = live[:, None], np.arange(states), policy
            system = np.eye(states) - case.discount * transitions[chosen]
            values[live] = np.linalg.solve(system, case.rewards[chosen][..., None])
            # Picking the live members out costs more than multiplying all, unless they are few.
            few = 4 * live.size < members
            future = rows[live] @ values[live] if few else (rows @ values)[live]
            q_values = case.rewards[live] + case.discount * future.reshape(live.size, states, -1)
            best = q_values.argmax(-1)
            changed = (best != policy).any(-1)
            live, policy = live[changed], best[changed]
        return values[..., 0]

    return solve


def plain_scipy(matrix: Any, case: Case, method: str) -> Solve:
    """Value iteration with the span stop, for many rewards on one sparse matrix."""

    def solve() -> np.ndarray:
        rewards = np.ascontiguousarray(np.moveaxis(case.rewards, 0, -1))  # [S, A, members]
        scaled, values, span = case.discount * matrix, rewards.max(1), np.inf
        while span > 2 * case.tol * (1 - case.discount) / case.discount:
            q_values = (scaled @ values).reshape(rewards.shape)
            q_values += rewards
            values, last = q_values.max(1), values
            span = np.ptp(values - last, axis=0).max()
        return values.T

    return solve


def plain_arrays(case: Case) -> Any:
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax.block_until_ready(jax.device_put(case.tabulated().arrays))


def plain_jax(arrays: dict, case: Case, method: str) -> Solve:
    """Value iteration with the span stop as anyone would first write it: `vmap(while_loop)`."""
    import jax
    import jax.numpy as jnp

    def solve(arrays):
        rewards = arrays["rewards"]
        discount = arrays["discount"].astype(rewards.dtype)

        def step(carry):
            values = carry[0]
            if "transitions" in arrays:
                future = jnp.matmul(arrays["transitions"], values, precision="highest")
            else:
                chances = arrays["probabilities"].astype(rewards.dtype)
                future = (chances * values[arrays["successors"]]).sum(-1)
            new = (rewards + discount * future).max(-1)
            return new, jnp.ptp(new - values)

        threshold = 2 * case.tol * (1 - discount) / discount
        start = jnp.zeros_like(rewards[:, 0]), jnp.array(np.inf, rewards.dtype)
        return jax.lax.while_loop(lambda carry: carry[1] > threshold, step, start)[0]

    axes = {name: 0 if name in case.batched else None for name in arrays}
    batched = jax.vmap(solve, (axes,)) if case.batched else lambda arrays: solve(arrays)[None]
    compiled = jax.jit(batched).lower(arrays).compile()
    return lambda: np.asarray(compiled(arrays))


def _dense(case: Case) -> np.ndarray:
    return case.transitions


PEERS = {
    "QuantEcon dense": Peer("quantecon", _dense, quantecon),
    "QuantEcon sparse": Peer("quantecon", Case.csr, quantecon),
    "QuantEcon, table by hand": Peer("quantecon", Case.csr, quantecon),
    "mdpsolver": Peer("mdpsolver", nested_lists, mdpsolver),
    "mdpax": Peer("mdpax", mdpax_inventory, mdpax, True, takes_functions=True),
    "NumPy by hand": Peer("numpy", _dense, plain_numpy, takes_batches=True),
    "SciPy by hand": Peer("scipy", Case.csr, plain_scipy, True, takes_batches=True),
    "JAX by hand": Peer("jax", plain_arrays, plain_jax, True, True, takes_float32=True),
}


def solve_all(case: Case, name: str, knobs: dict) -> np.ndarray:
    """A peer's whole script: the values `[members, S]`."""
    peer = PEERS[name]
    if peer.takes_batches:
        return peer.build(peer.convert(case), case, **knobs)()
    case, data, values = case if peer.takes_functions else case.tabulated(), None, []
    for member in map(case.member, range(case.num_members)):
        data = peer.convert(member) if data is None or not case.shares_dynamics else data
        values.append(peer.build(data, member, **knobs)())
    return np.array(values)
