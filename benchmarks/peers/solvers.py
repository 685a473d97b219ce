"""How each peer is called. A `build` function returns the solve, ready to be timed."""

import functools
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
    module: str  # what must be importable
    package: str  # its name on PyPI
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
        "greedy": lambda: model.compute_greedy(values),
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


def mdpsolver(
    lists: dict, case: Case, method: str, k: int = 100, update: str = "standard", threads=False
) -> Solve:
    import mdpsolver

    model = mdpsolver.model()
    # It insists on a discount below 1 even for average reward, where it does not use it.
    discount = 0.5 if case.criterion == "average" else float(case.discount)
    model.mdp(discount=discount, rewards=case.rewards.tolist(), **lists)

    def solve() -> list:
        tolerance = case.tol * (2 if case.criterion == "average" else 1)
        model.solve(method, tolerance, update, case.criterion, parIterLim=k, parallel=threads)
        return model.getValueVector()

    return solve


def mdptoolbox(by_action: np.ndarray, case: Case, method: str, k: int = 10) -> Solve:
    from mdptoolbox import mdp

    arguments = by_action, case.rewards, float(case.discount)
    if method == "pi":
        solver = mdp.PolicyIteration(*arguments)
    elif method == "mpi":
        solver = mdp.PolicyIterationModified(*arguments, 2 * case.tol, max_iter=k)
    else:
        solver = mdp.ValueIteration(*arguments, 2 * case.tol)

    def solve() -> tuple:
        solver.run()
        return solver.V

    return solve


def mdpax_problem(case: Case) -> Any:
    import jax

    jax.config.update("jax_enable_x64", True)
    from mdpax.core.problem import Problem
    from mdpax.problems import DeMoorSingleProductPerishable

    if case.inventory is not None:
        life, issue = case.inventory["life"], case.inventory["issue"]
        return DeMoorSingleProductPerishable(max_useful_life=life, issue_policy=issue)
    successors, probabilities, rewards = map(
        jax.numpy.asarray, (case.successors, case.probabilities, case.rewards)
    )

    class Table(Problem):
        name = "table"

        def _construct_state_space(self):
            return jax.numpy.arange(successors.shape[0], dtype="int32")

        def _construct_action_space(self):
            return jax.numpy.arange(successors.shape[1], dtype="int32")

        def _construct_random_event_space(self):
            return jax.numpy.arange(successors.shape[2], dtype="int32")

        def state_to_index(self, state):
            return state[0]

        def random_event_probability(self, state, action, event):
            return probabilities[state[0], action[0], event[0]]

        def transition(self, state, action, event):
            return successors[state[0], action[0], event], rewards[state[0], action[0]]

    return Table()


def mdpax(problem: Any, case: Case, method: str, batch: int, k: int | None = None) -> Solve:
    from mdpax import solvers

    kind = {
        "vi": solvers.ValueIteration,
        "pi": solvers.PolicyIteration,
        "async": solvers.SemiAsyncValueIteration,
        "rvi": solvers.RelativeValueIteration,
    }[method]
    options = {"max_batch_size": batch, "verbose": 0} | ({"max_eval_iter": k} if k else {})
    solver = kind(problem, gamma=float(case.discount), epsilon=2 * case.tol, **options)
    # Every solver object compiles afresh. Two iterations do that here, outside the warm timing.
    solver.solve(max_iterations=2)
    solver._initialize_solver_state_elements()
    return lambda: np.asarray(solver.solve(max_iterations=NO_LIMIT).values)


def other_jaxdp_model(case: Case) -> Any:
    import jax

    jax.config.update("jax_enable_x64", True)
    from jaxdp import MDP

    transition = jax.numpy.asarray(np.moveaxis(case.transitions, -3, -1))  # [B, A, next, S]
    reward = jax.numpy.broadcast_to(case.rewards.swapaxes(-1, -2)[..., None], transition.shape)
    zeros = jax.numpy.zeros(case.rewards.shape[:-1])
    model = MDP(transition=transition, reward=reward, initial=zeros, terminal=zeros)
    return jax.block_until_ready(model)


@functools.cache
def _other_jaxdp_solver(method: str, discount: float, tol: float) -> Callable:
    import chex
    import jax

    import jaxdp

    chex.disable_asserts()  # its checks on values cannot be traced

    def solve(model):
        if method == "pi":
            planner = jaxdp.PolicyIteration(gamma=discount)
            state = planner.init(model, jaxdp.greedy_map.q(jaxdp.reward.sa(model)))
        else:
            kind = jaxdp.ValueIteration if method == "vi" else jaxdp.RankOneValueIteration
            planner = kind(gamma=discount)
            state = planner.init(model)

        def step(carry):
            new = planner.update(model, carry[0])
            return new, jax.numpy.ptp(new.v_val - carry[0].v_val)

        threshold = 2 * tol * (1 - discount) / discount
        return jax.lax.while_loop(lambda c: c[1] > threshold, step, (state, np.inf))[0].v_val

    return jax.jit(jax.vmap(solve))


def other_jaxdp(model: Any, case: Case, method: str) -> Solve:
    solver = _other_jaxdp_solver(method, float(case.discount), case.tol)
    return lambda: np.asarray(solver(model))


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


def storm_model(case: Case) -> Any:
    from stormpy import datastructures, models

    entries, (states, actions) = case.csr().tocoo(), case.rewards.shape
    builder = datastructures.SparseMatrixBuilder[float](
        *entries.shape, entries.nnz, has_custom_row_grouping=True, row_groups=states
    )
    groups = list(range(0, states * actions, actions))
    builder.add_next_values(
        entries.row.tolist(), entries.col.tolist(), entries.data.tolist(), groups
    )
    labels = models.StateLabeling(states)
    for label, members in [("init", [0]), ("end", np.flatnonzero(case.terminal).tolist())]:
        labels.add_label(label)
        labels.set_states(label, datastructures.BitVector(states, members))
    costs = models.SparseRewardModel[float](None, (-case.rewards).ravel().tolist())
    components = models.SparseModelComponents[float](builder.build(), labels, {"cost": costs})
    return models.SparseMdp[float](components)


def storm(model: Any, case: Case, method: str) -> Solve:
    import stormpy

    environment = stormpy.environments.sound()
    settings = environment.solver().min_max()
    settings.method = getattr(stormpy.environments.MinMaxMethod, method.upper())
    settings.precision = stormpy.Rational(case.tol)
    settings.relative_termination_criterion = False
    question = stormpy.parse_property('Rmin=? [F "end"]')
    return lambda: (
        -np.array(
            stormpy.model_checking(
                model, question, environment=environment
            ).get_finite_value_vector()
        )
    )


def _dense(case: Case) -> np.ndarray:
    return case.transitions


def _by_action(case: Case) -> np.ndarray:
    return np.ascontiguousarray(case.transitions.swapaxes(0, 1))


PEERS = {
    "QuantEcon dense": Peer("quantecon", "quantecon", _dense, quantecon),
    "QuantEcon sparse": Peer("quantecon", "quantecon", Case.csr, quantecon),
    "mdpsolver": Peer("mdpsolver", "mdpsolver", nested_lists, mdpsolver),
    "pymdptoolbox": Peer("mdptoolbox", "pymdptoolbox", _by_action, mdptoolbox, True),
    "mdpax": Peer("mdpax", "mdpax", mdpax_problem, mdpax, True, takes_functions=True),
    "jaxdp 0.4 (PyPI)": Peer(
        "jaxdp.planning", "jaxdp", other_jaxdp_model, other_jaxdp, True, takes_batches=True
    ),
    "plain JAX": Peer(
        "jax", "jax", plain_arrays, plain_jax, True, takes_batches=True, takes_float32=True
    ),
    "Storm": Peer("stormpy", "stormpy", storm_model, storm),
}
