"""Where a policy spends its time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.analysis.arguments import is_sound, read_start, start_axes, without_discounts
from jaxdp.analysis.balance import Balance, Found, Occupancy, Stationary, is_met, tangents
from jaxdp.arrays import Array, ArrayLike, as_returned, is_traced, on_cpu, precision_of, tracing
from jaxdp.axes import axes, pytree, static
from jaxdp.chains.chain import Chain
from jaxdp.chains.linear import SMALL_STATES
from jaxdp.models.base import MDP
from jaxdp.models.labels import Start
from jaxdp.models.validation import describe_member, first
from jaxdp.runtime.failure import UnconvergedResult
from jaxdp.runtime.members import map_members
from jaxdp.solution import Policy
from jaxdp.solvers import arguments
from jaxdp.solvers.derivatives import with_rule
from jaxdp.solvers.stages import Plan, Stages, read_stages


def occupancy(
    mdp: MDP | Sequence[MDP],
    policy: Policy,
    start: Start,
    *,
    per_action: bool = False,
    by_stage: bool | None = None,
    tol: ArrayLike = 1e-6,
    max_iterations: ArrayLike = 100_000,
) -> Array:
    """The expected discounted visits Σ γᵗ P(sₜ = s), or P(sₜ = s) at each stage. Differentiable.

    Args:
        mdp: A model, or a list with one for each stage. Either may have batch axes ``...``.
        policy: Any form that `evaluate_policy` takes, or the `Solution` of a finite horizon.
        start: A state ``[...]`` or its label, or a distribution of floats ``[..., S]``.
        per_action: Share each state's number out among its actions.
        by_stage: True if the policy's axis in front of the states is time, and False if it is a
            batch axis. It must be given where the shapes allow both.
        tol: The summed error to accept, as a share of all visits. A miss raises
            `ConvergenceError`, or gives NaN under ``jit``.
        max_iterations: The most sweeps for one linear system.

    Returns:
        Visits ``[..., S]``, or ``[..., S, A]`` per action. Those times the expected rewards sum to
        the policy's value at the start. Terminal states count 0, and at γ = 1 a state that is
        visited for ever counts ``inf``.

        With T stages, the distribution at each: ``[..., T + 1, S]``, or ``[..., T, S, A]`` per
        action. It is not discounted, and a terminal state keeps what reaches it.

    Examples:
        >>> occupancy(jaxdp.problems.forest(), [0, 0, 0], start=0).round(2)
        array([1.9 , 1.54, 6.56])
    """
    mdp, stages = read_stages(mdp)
    plan, start = arguments.plan(mdp, stages, policy, by_stage), read_start(mdp, start)
    if not plan.by_stage:
        limits = _limits(mdp, tol, max_iterations)
        return _run(mdp, Occupancy(plan.policy, start, *limits, True, bool(per_action)))
    task = _ByStage(stages, plan, start, bool(per_action))
    width = mdp.dtype.itemsize * (mdp.num_actions if per_action else 1)
    arguments.check_rows_fit("the distributions", mdp, task, plan.length + 1, width)
    return map_members(task, without_discounts(mdp))


def stationary_distribution(
    mdp: MDP,
    policy: Policy,
    start: Start | None = None,
    *,
    tol: ArrayLike = 1e-6,
    max_iterations: ArrayLike = 100_000,
) -> Array:
    """The long-run share of time in each state, which solves x = Pᵀ x. Differentiable.

    The discount plays no part. A terminal state keeps what reaches it, and what leaks from an
    episodic row is missing from the sum.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        policy: Any form that `evaluate_policy` takes.
        start: As in `occupancy`. With it, any chain has an answer: the limit of the average
            distribution. Without it, the chain must have exactly one closed class, or this raises
            ``ValueError`` (NaN under ``jit``).
        tol: The summed error to accept. A miss raises `ConvergenceError` (NaN under ``jit``).
        max_iterations: The most sweeps for one linear system.

    Returns:
        Shares ``[..., S]``.

    Examples:
        >>> stationary_distribution(jaxdp.problems.forest(), [0, 0, 0]).round(2)
        array([0.1 , 0.09, 0.81])
    """
    policy = arguments.policy(mdp, "policy", policy)
    mdp, start = mdp.with_one_discount(), None if start is None else read_start(mdp, start)
    return _run(mdp, Stationary(policy, start, *_limits(mdp, tol, max_iterations), True))


def _limits(mdp: MDP, tol: ArrayLike, max_iterations: ArrayLike) -> tuple[Array, Array]:
    limit = arguments.count("max_iterations", max_iterations, 1)
    return arguments.positive(mdp, "tol", tol), limit


def _run(mdp: MDP, task: Balance) -> Array:
    return as_returned(with_rule(_find, tangents, mdp, task).answer)


def _find(mdp: MDP, task: Balance) -> Found:
    with precision_of(mdp.dtype):
        mdp = mdp._for_solving() if on_cpu() else mdp
    if mdp.num_states > SMALL_STATES and not (tracing() or is_traced(mdp, task)):
        found = map_members(dataclasses.replace(task, thorough=False), mdp, differentiable=False)
        if (np.asarray(found.error) <= np.asarray(task.tol)).all():
            return found
    found = map_members(task, mdp, differentiable=False)
    if not is_traced(found):
        _check(found, np.asarray(task.tol))
        return found
    with precision_of(mdp.dtype):
        met, answer = is_met(found, task.tol), found.answer
        met = met.reshape(met.shape + (1,) * (answer.ndim - met.ndim))
        return dataclasses.replace(found, answer=jnp.where(met, answer, np.nan))


def _check(found: Found, tol: np.ndarray) -> None:
    classes, error = np.asarray(found.classes), np.asarray(found.error)
    if (index := first(classes[..., 0] != 1)) is not None:
        count, one, other = classes[index]
        if count == 0:
            raise ValueError(
                f"the chain{describe_member(index)} has no stationary distribution, because every "
                "episode ends; jaxdp.occupancy counts the visits until then"
            )
        raise ValueError(
            f"the chain{describe_member(index)} has {count} closed classes, such as those of "
            f"states {one} and {other}, so the long run depends on where it begins; pass start"
        )
    if (index := first(~(error <= tol))) is not None:
        raise UnconvergedResult(
            found.answer,
            f"the distribution{describe_member(index)} has an error bound of "
            f"{error[index]:.3g}, above tol: the chain mixes too slowly. "
            "Raise max_iterations or tol; the last iterate is in .solution.",
        )


@pytree
class _ByStage:
    stages: Stages | None
    plan: Plan
    start: Array = axes(start_axes)
    per_action: bool = static()

    def __call__(self, mdp: MDP) -> Array:
        shared, start = mdp.differentiable_process(), self.start

        # Without the checkpoint, a gradient would store a table's worth of data for every stage.
        @jax.checkpoint
        def later(carry: tuple[Array, Array], time: Array) -> tuple[Any, tuple[Array, Array]]:
            own = without_discounts(self.stages.at(time)) if self.stages else mdp
            chain = Chain(
                own.differentiable_process() if self.stages else shared, self.plan.at(time)
            )
            # An episode stays over, even if its last state is not terminal at the next stage.
            going, over = carry
            row = chain.per_action(going) if self.per_action else going + over
            ending = jnp.where(chain.terminal, going, 0)
            sound = chain.sound & is_sound(own, None)
            return (chain.push(going - ending), over + ending), (row, sound)

        first = (start if start.ndim else start == shared.states()).astype(mdp.dtype)
        times = jnp.arange(self.plan.length, dtype=np.int32)
        (going, over), (rows, sound) = lax.scan(later, (first, jnp.zeros_like(first)), times)
        rows = rows if self.per_action else jnp.concatenate([rows, (going + over)[None]])
        return jnp.where(sound.all() & is_sound(mdp, start), rows, np.nan)
