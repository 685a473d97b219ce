"""The solver for a finite horizon."""

from typing import Any

import jax
import numpy as np

from jaxdp.api.arguments import Request
from jaxdp.api.sizes import check_rows_fit, static_count
from jaxdp.execution import map_members
from jaxdp.execution.batch import Batch
from jaxdp.execution.failure import mask_failures, raise_on_failure
from jaxdp.execution.members import absorbing_vmap, as_returned, is_concrete, over_batch
from jaxdp.execution.solving import WidenIfStalled
from jaxdp.models.arrays import Array, as_array, is_traced, precision_of
from jaxdp.models.base import MDP
from jaxdp.models.validation import batch_axes, describe_member, first
from jaxdp.solvers.horizon import BackwardInduction
from jaxdp.solvers.solution import Solution, Status


def _add_rewards(request: Request, rewards: Any, horizon: int) -> None:
    mdp, rewards = request.mdp, as_array("rewards", rewards)
    batch_axes("rewards", rewards, "horizon, S, A", (horizon, mdp.num_states, mdp.num_actions))
    if not is_traced(rewards) and (index := first(~np.isfinite(rewards.max(-1)))):
        raise ValueError(
            f"rewards{describe_member(index[:-2])} at stage {index[-2]}, state {index[-1]} is "
            f"{rewards[index]}; each must be finite or -inf, and at least one finite"
        )
    request.add("rewards", rewards, 3, mdp.dtype)


@jax.custom_jvp
def _moving_with(value: Array, equal: Array) -> Array:
    """``value``, with the derivative of another way to compute it."""
    return value


_moving_with.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _mend_stalls(solution: Solution, solver: Any, batch: Batch) -> Solution:
    """Rounding grows with the square of the horizon, and soon outgrows float32."""

    def solve(batch: Batch) -> Solution:
        with jax.enable_x64(True):
            return over_batch(WidenIfStalled(solver), batch)

    if is_concrete(batch):
        stalled = (np.asarray(solution.status) == Status.STALLED).any()
        return as_returned(solve(batch)) if stalled else solution
    # The retry is a loop without a derivative, so the first solve supplies that, and only that.
    exact = absorbing_vmap(solve, batch.with_leaves(jax.lax.stop_gradient(batch.leaves)))
    return exact.replace(values=_moving_with(exact.values, solution.values))


def backward_induction(
    mdp: MDP,
    horizon: int,
    *,
    terminal_values: Any = None,
    rewards: Any = None,
    first_stage_only: bool = False,
    tol: Any = None,
    throw: bool = True,
) -> Solution:
    """The best play over ``horizon`` decisions, for any discount up to 1. Differentiable.

    Returns ``values[..., horizon + 1, S]`` and ``policy[..., horizon, S]``, stage 0 first. The
    error bound is the rounding error, and covers every stage.

    Args:
        mdp: The model.
        horizon: The number of decisions, static under ``jit``.
        terminal_values: ``[..., S]``, the worth of each state after the last decision; 0 by
            default, and always 0 at terminal states.
        rewards: ``[..., horizon, S, A]``, in place of the model's. -inf forbids an action at one
            stage. What the model forbids stays forbidden.
        first_stage_only: Return only stage 0, as ``values[..., S]`` and ``policy[..., S]``, in
            memory that does not grow with the horizon.
        tol: As in `Options`.
        throw: As in `Options`.
    """
    request = Request(mdp)
    horizon = static_count("horizon", horizon, least=int(first_stage_only))
    request.add_options({"tol": tol})
    if terminal_values is not None:
        request.add_values("terminal_values", terminal_values)
    if rewards is not None:
        _add_rewards(request, rewards, horizon)
    if not first_stage_only:
        what = "keeping every stage, without first_stage_only=True,"
        check_rows_fit(what, request, horizon + 1, mdp.dtype.itemsize + 4)

    solver = BackwardInduction(horizon, bool(first_stage_only))
    fastest = mdp.fastest_form() if jax.default_backend() == "cpu" and not is_traced(mdp) else mdp
    solution = map_members(solver, fastest, [request.arguments], [request.ranks])
    if mdp.dtype == np.float32:
        solution = _mend_stalls(
            solution, solver, Batch.of(fastest, [request.arguments], [request.ranks])
        )
    solution = solution.replace(labels=mdp.labels)
    if throw and is_traced(solution.status):
        with precision_of(mdp.dtype):
            return mask_failures(solution)
    if throw:
        raise_on_failure(solution)
    return solution
