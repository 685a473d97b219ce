"""The solver for a finite horizon."""

import functools
from typing import Any

import jax
import numpy as np

from jaxdp.api.arguments import Request
from jaxdp.api.sizes import check_rows_fit, static_count
from jaxdp.execution.batch import Batch
from jaxdp.execution.failure import mask_failures, raise_on_failure
from jaxdp.execution.members import absorbing_vmap, as_returned, is_concrete, over_batch
from jaxdp.execution.solving import WidenIfStalled
from jaxdp.models.arrays import Array, as_array, is_traced, precision_of
from jaxdp.models.base import MDP
from jaxdp.models.validation import batch_axes, describe_member, first
from jaxdp.solvers.horizon import BackwardInduction, PlainInduction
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


def _solve(solver: Any, batch: Batch) -> Solution:
    """Rounding grows with the square of the horizon, so float32 may need a second try."""
    narrow = batch.mdp.dtype == np.float32
    if is_concrete(batch) or not narrow:
        solution = over_batch(solver, batch)
        if not narrow or not (np.asarray(solution.status) == Status.STALLED).any():
            return solution
    with jax.enable_x64(True):
        return over_batch(WidenIfStalled(solver), batch)


def _solve_differentiably(horizon: int, first_stage_only: bool, batch: Batch) -> Solution:
    solve = functools.partial(_solve, BackwardInduction(horizon, first_stage_only))
    if is_concrete(batch):
        return solve(batch)
    solution = absorbing_vmap(solve, batch.with_leaves(jax.lax.stop_gradient(batch.leaves)))
    # The compiler drops the plain recursion unless a derivative needs it.
    plain = over_batch(PlainInduction(horizon, first_stage_only), batch)
    return solution.replace(values=_moving_with(solution.values, plain))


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
    error bound is the rounding error, and covers every stage. ``iterations`` counts the backups,
    which stop early once they move all values alike.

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

    with precision_of(mdp.dtype):
        on_cpu = jax.default_backend() == "cpu" and not is_traced(mdp)
        batch = Batch.of(
            mdp.fastest_form() if on_cpu else mdp, [request.arguments], [request.ranks]
        )
        solution = _solve_differentiably(horizon, bool(first_stage_only), batch)
        if throw and is_traced(solution.status):
            solution = mask_failures(solution)
    solution = as_returned(solution).replace(labels=mdp.labels)
    if throw and not is_traced(solution.status):
        raise_on_failure(solution)
    return solution
