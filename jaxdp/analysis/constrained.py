"""The best policy within budgets: the arguments, the batch and the result."""

import dataclasses

import jax
import numpy as np

from jaxdp.analysis.arguments import read_start
from jaxdp.arrays import ArrayLike, as_array, is_traced, tracing
from jaxdp.axes import common_batch_shape
from jaxdp.models.base import MDP
from jaxdp.models.labels import Labels, Start
from jaxdp.models.validation import check_fits, describe_member, first
from jaxdp.runtime.failure import UnconvergedResult
from jaxdp.solvers import arguments
from jaxdp.solvers.budgets import Pool, Search
from jaxdp.solvers.scope import plainly_discounted


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ConstrainedSolution:
    """A policy within budgets, with its proof. Leading axes ``...`` are the batch's.

    Attributes:
        policy: ``[..., S, A]`` probabilities.
        value: ``[...]``, the policy's expected discounted reward from the start.
        costs: ``[..., C]``, its expected discounted costs from the start.
        multipliers: ``[..., C]``, by how much ``value`` improves for each unit of extra budget.
        error_bound: ``[...]``. The policy's true value is within this of ``value``, and no policy
            within the budgets beats ``value`` by more.
        excess: ``[..., C]``, the most by which the true costs can exceed the budgets. It is 0
            unless a budget leaves no room for rounding.
        feasible: ``[...]``, false where no policy meets the budgets. The policy then comes as close
            to them as any can.
        converged: ``[...]``, whether the budgets and the tolerance were met.
        iterations: ``[...]``, how many more times the model was solved for this member.
        labels: the names of states and actions, if the model has any.
    """

    policy: np.ndarray
    value: np.ndarray
    costs: np.ndarray
    multipliers: np.ndarray
    error_bound: np.ndarray
    excess: np.ndarray
    feasible: np.ndarray
    converged: np.ndarray
    iterations: np.ndarray
    labels: Labels | None = None

    def __repr__(self) -> str:
        return (
            f"ConstrainedSolution(policy={self.policy.shape}, converged={self.converged.sum()} of "
            f"{self.converged.size}, error_bound={self.error_bound.max():.2g})"
        )


def solve_constrained(
    mdp: MDP,
    costs: ArrayLike,
    budgets: ArrayLike,
    start: Start,
    *,
    tol: float | None = None,
    max_iterations: int = 1000,
    throw: bool = True,
) -> ConstrainedSolution:
    """Maximise E Σ γᵗ r from ``start``, subject to E Σ γᵗ costs ≤ budgets, for γ < 1.

    It works in float64 and from the host, and so not under ``jit``. Members that differ only in
    their budgets share their solves.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        costs: ``[..., C, S, A]``. Those of forbidden actions and terminal states are ignored.
        budgets: ``[..., C]``; ``inf`` sets no limit.
        start: An integer state ``[...]``, or a distribution of floats ``[..., S]``.
        tol: The largest ``error_bound`` to accept. By default it is at most 1e-6 of the
            expected discounted absolute reward, or 1e-4 for a float32 model.
        max_iterations: The most solves for one member.
        throw: If true, budgets that cannot be met raise ``ValueError`` and a missed tolerance
            raises `ConvergenceError`. If false, ``feasible`` and ``converged`` tell.

    Returns:
        A `ConstrainedSolution`, whose ``policy[..., S, A]`` may have to randomise.

    Examples:
        >>> waiting = np.tile([1.0, 0.0], (1, 3, 1))  # a cost of 1 for each year without a cut
        >>> solve_constrained(jaxdp.problems.forest(), waiting, [8.0], 0).costs.round(3)
        array([8.])
    """
    plainly_discounted(mdp, "solve_constrained")
    if tracing() or is_traced(mdp, costs, budgets, start):
        raise ValueError("solve_constrained does not work under jit, vmap or grad; pass it a batch")
    costs, budgets = _read(mdp, costs, budgets)
    start = np.asarray(read_start(mdp, start))
    if tol is not None and not (np.ndim(tol) == 0 and tol > 0):
        raise ValueError(f"tol must be one positive number, not {tol}")
    limit = arguments.static_count("max_iterations", max_iterations, 1)
    shapes = {"the model": mdp.batch_shape, "costs": costs.shape[:-3]}
    shapes["start"] = start.shape[: -1 if start.dtype.kind == "f" else None]
    shape = common_batch_shape({**shapes, "budgets": budgets.shape[:-1]})
    check_fits("the policies", int(np.prod(shape)) * mdp.num_states * mdp.num_actions * 8)
    problems = common_batch_shape(shapes)
    owners = np.broadcast_to(np.arange(np.prod(problems, dtype=int)).reshape(problems), shape)
    budgets = np.broadcast_to(budgets, (*shape, budgets.shape[-1])).reshape(owners.size, -1)
    table = mdp if mdp.transition_storage is not None else mdp.to_sparse()

    fields: dict[str, np.ndarray] = {}
    owner = None
    # In order of budget, so that each solve starts close to the last.
    for number in np.lexsort((*budgets.T, owners.ravel())):
        index = np.unravel_index(number, shape)
        with jax.enable_x64(True):
            if owner != owners[index]:
                owner, where = owners[index], describe_member(index)
                at = [_broadcast(index, own) for own in shapes.values()]
                pool = Pool(table[at[0]] if at[0] else table, costs[at[1]], start[at[2]], where)
            found = Search(pool, budgets[number], tol, limit).solve()
        if throw and not found["feasible"]:
            raise ValueError(
                f"no policy meets the budgets {budgets[number].tolist()}{describe_member(index)}; "
                f"the least costs that come closest to them are {found['costs'].tolist()}"
            )
        for name, field in found.items():
            if name not in fields:
                fields[name] = np.empty((*shape, *np.shape(field)), np.result_type(field))
            fields[name][index] = field
    solution = ConstrainedSolution(**fields, labels=mdp.labels)
    if throw and (failed := first(~solution.converged)) is not None:
        advice = "raise max_iterations" if solution.iterations[failed] >= limit else "loosen tol"
        raise UnconvergedResult(
            solution,
            f"the policy{describe_member(failed)} has an error bound of "
            f"{solution.error_bound[failed]:.3g}, and may exceed a budget by "
            f"{solution.excess[failed].max():.3g}; {advice}. The result is in .solution; "
            "throw=False returns it instead.",
        )
    return solution


def _read(mdp: MDP, costs: ArrayLike, budgets: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    costs = np.asarray(as_array("costs", costs), np.float64)
    budgets = np.asarray(as_array("budgets", budgets), np.float64)
    if costs.ndim < 3 or costs.shape[-2:] != (mdp.num_states, mdp.num_actions) or not costs.size:
        raise ValueError(
            f"costs has shape {costs.shape}, but must be [..., C, S, A] = [..., C, "
            f"{mdp.num_states}, {mdp.num_actions}]; for one table of costs, pass costs[None]"
        )
    if budgets.shape[-1:] != costs.shape[-3:-2]:
        hint = "; for one cost, pass np.asarray(budgets)[..., None]" * (costs.shape[-3] == 1)
        raise ValueError(
            f"budgets has shape {budgets.shape}, but must be [..., C] = "
            f"[..., {costs.shape[-3]}]{hint}"
        )
    if (index := first(~(budgets > -np.inf))) is not None:
        raise ValueError(f"budgets holds {budgets[index]}; each must be a number, or inf for none")
    return costs, budgets


def _broadcast(index: tuple, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Where a member lies in an array with the batch axes ``shape``."""
    return tuple(i % n for i, n in zip(index[len(index) - len(shape) :], shape, strict=True))
