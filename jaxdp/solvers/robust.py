"""The best policy against the worst transition probabilities within given limits."""

import dataclasses
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, ArrayLike, as_array, is_traced, namespace, on_host, precision_of
from jaxdp.axes import axes, pytree
from jaxdp.bellman.robust import Ambiguity, Parts
from jaxdp.loop import Settings
from jaxdp.models import MDP, DenseMDP, SparseMDP
from jaxdp.models.validation import batch_axes, check_fits, describe_member, entry, first
from jaxdp.runtime.members import map_members
from jaxdp.runtime.options import Options
from jaxdp.solution import Solution
from jaxdp.solvers import arguments
from jaxdp.solvers.run import run
from jaxdp.solvers.scope import describe_pair, plainly_discounted
from jaxdp.solvers.value_iteration import ValueIteration
from jaxdp.solvers.wrappers import Wrapped, Wrapper
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.packing import pack, take_columns
from jaxdp.transitions.process import Process


@pytree
class RobustSolution(Solution):
    """A `Solution` with ``worst_case``, the model whose rows the other side chooses against it.

    After an optimistic solve, those rows are the best ones.
    """

    worst_case: Any = None

    __repr__ = Solution.__repr__

    def __getitem__(self, index: Any) -> "RobustSolution":
        members = Solution.__getitem__(self.replace(worst_case=None), index)
        return members.replace(worst_case=self.worst_case[index])  # type: ignore[return-value]


def robust_value_iteration(
    mdp: MDP,
    *,
    l1: ArrayLike | None = None,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    optimistic: bool = False,
    unseen: bool = False,
    **options: Unpack[Options],
) -> RobustSolution:
    """Solve v = max_a min_p (r + γ p·v), where each row p is chosen within limits, for γ < 1.

    The share of an episodic row that ends the episode counts as one more outcome, worth 0.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        l1: The most that Σ|p − P| may be: ``[...]``, or ``[..., S, A]`` for each row. Probability
            moves only among the outcomes that the model's row makes possible.
        lower, upper: Limits on each probability, in place of ``l1``. They have the shape of a
            dense model's ``transitions``, or of a sparse model's ``probabilities``.
        optimistic: Choose the best rows, and not the worst.
        unseen: Let ``l1`` move probability to any state, and to the end if the model is episodic.
        **options: See `Options`.

    Returns:
        ``values[..., S]`` within ``error_bound[...]`` of the robust optimum, a ``policy[..., S]``
        that loses at most twice that, and the model ``worst_case``.

    Examples:
        >>> robust_value_iteration(jaxdp.problems.forest(), l1=[0.0, 0.2]).values[:, 0].round(3)
        array([26.244, 20.736])
    """
    if (lower is None) != (upper is None) or (l1 is None) == (lower is None):
        raise ValueError("pass either l1, or both lower and upper")
    if unseen and l1 is None:
        raise ValueError("unseen goes with l1; with intervals, upper says what is possible")
    plainly_discounted(mdp, "robust_value_iteration")
    if mdp.shocks is not None:
        raise ValueError("robust_value_iteration takes no model with then=; pass mdp.to_dense()")
    table = mdp if isinstance(mdp, DenseMDP | SparseMDP) else mdp.to_sparse()
    if unseen and table.reward_per == "transition":
        raise ValueError("unseen needs rewards by action, as an unseen outcome has no reward")
    with precision_of(mdp.dtype):
        sets = _intervals(table, lower, upper) if l1 is None else _ball(table, l1)
    sets = dataclasses.replace(sets, unseen=bool(unseen), optimistic=bool(optimistic))
    if l1 is None and not is_traced(table, sets):
        _refuse_empty(table, sets)
    solution = run(table, Robust(ValueIteration(), sets), options)
    return RobustSolution(**vars(solution), worst_case=_worst_case(table, sets, solution))


@pytree
class Robust(Wrapper):
    sets: Ambiguity

    name = "robust_value_iteration"
    may_pad = False
    lacks_derivative = "a robust solve has no derivative; differentiate a solve of its worst_case"

    def prepare(self, process: Process, settings: Settings) -> Wrapped:
        return super().prepare(self.sets.process(process), settings)

    def undiscounted(self) -> None:
        return None


def _parts(array: Array, dtype: np.dtype) -> Parts:
    if is_traced(array) or array.dtype != np.float64 or dtype == np.float64:
        return (arguments.typed(array, dtype),)
    array = np.clip(array, -2, 2)  # no limit means more than this
    return (high := array.astype(dtype)), (array - high).astype(dtype)


def _paid(mdp: DenseMDP | SparseMDP, rewards: Array | None) -> Array | None:
    by_outcome = mdp.reward_per == "transition" and rewards is not None
    return mdp.signed(arguments.typed(rewards, mdp.dtype)) if by_outcome else None


def _ball(mdp: DenseMDP | SparseMDP, l1: ArrayLike) -> Ambiguity:
    radius, sizes = as_array("l1", l1), (mdp.num_states, mdp.num_actions)
    if not is_traced(radius) and not (radius >= 0).all():
        raise ValueError(f"l1 must be at least 0, not {radius.min()}")
    if radius.shape == sizes == mdp.batch_shape[-2:]:
        raise ValueError(
            f"l1 has shape {sizes}, which could be a radius for each state and action or one for "
            "each member; pass l1[None] for the first, or l1[..., None, None] for the second"
        )
    if radius.shape[-2:] not in (sizes, (1, 1)):
        radius = radius[..., None, None]
    form: Any = mdp.fastest_form()
    storage = form.transition_storage
    entries = math.prod((*storage.batch_shape, *storage.table_shape))
    check_fits("a table in which every row is as long as the longest", 3 * 8 * entries)
    successors, centre, rewards = form._outcome_tables()
    # XLA would take a subnormal probability for 0, and so leave its outcome out of the ball.
    centre, least = on_host(centre), 4 * np.finfo(centre.dtype).tiny
    if isinstance(centre, np.ndarray) and (faint := (centre > 0) & (centre < least)).any():
        centre = np.where(faint, least, centre)
    return Ambiguity(
        None if isinstance(storage, Dense) else successors,
        _paid(mdp, rewards),
        _paid(mdp, mdp.ending_rewards),
        arguments.typed(centre, mdp.dtype),
        _parts(radius, mdp.dtype),
    )


def _intervals(mdp: DenseMDP | SparseMDP, lower: Any, upper: Any) -> Ambiguity:
    if isinstance(mdp, SparseMDP) and mdp.overflow is not None:
        raise ValueError(
            "intervals need a table with a place for every outcome, but this model's rows "
            "overflow theirs; pass mdp.to_dense() with limits [S, A, S]"
        )
    successors = mdp.successors if isinstance(mdp, SparseMDP) else None
    width = mdp.num_states if successors is None else successors.shape[-1]
    limits = {"lower": as_array("lower", lower), "upper": as_array("upper", upper)}
    names = "S, A, S" if successors is None else "S, A, K"
    for name, limit in limits.items():
        batch_axes(name, limit, names, (mdp.num_states, mdp.num_actions, width))
    lower, upper = limits.values()
    paid = _paid(mdp, mdp.rewards)
    if successors is None and namespace(lower, upper) is np:
        matters = ~((lower <= 0) & (upper == 0))
        if (packed := pack(matters.any(tuple(range(matters.ndim - 3))), width // 2)) is not None:
            successors, listed = packed
            lower, upper = (
                np.where(listed, take_columns(x, successors), 0) for x in (lower, upper)
            )
            paid = None if paid is None else take_columns(on_host(paid), successors)
    return Ambiguity(
        successors,
        paid,
        _paid(mdp, mdp.ending_rewards),
        lower=_parts(lower, mdp.dtype),
        upper=_parts(upper, mdp.dtype),
    )


@pytree
class _Empty:
    """``[S, A]``: the rows in use whose set holds no distribution."""

    sets: Ambiguity

    def __call__(self, mdp: MDP) -> Array:
        return jnp.isnan(self.sets.process(mdp.process()).table.rewards)


def _refuse_empty(mdp: MDP, sets: Ambiguity) -> None:
    empty = map_members(_Empty(sets), mdp)
    if is_traced(empty) or (at := first(np.asarray(empty))) is None:
        return
    assert sets.lower is not None and sets.upper is not None
    lower, upper = (entry(parts[0], at, 1) for parts in (sets.lower, sets.upper))
    reached = np.arange(len(lower)) if sets.successors is None else entry(sets.successors, at, 1)
    paid = 0 if sets.outcome_rewards is None else entry(sets.outcome_rewards, at, 1)
    least, most = lower.clip(0).sum(), upper.sum()
    cause = f"lower sums to {least:.9g}" if least > 1 else f"upper sums to only {most:.9g}"
    if k := first(~((lower <= upper) & (upper >= 0))):
        cause = f"successor {reached[k]} has the limits [{lower[k]:.9g}, {upper[k]:.9g}]"
    elif k := first((upper > 0) & ((reached < 0) | ~np.isfinite(paid))):
        cause = f"upper must be 0 at outcome {k[0]}, which has no successor or no finite reward"
    raise ValueError(
        f"the intervals{describe_member(at[:-2])} {describe_pair(mdp, *at[-2:])} hold no "
        f"distribution: {cause}"
    )


@pytree
class _Choice:
    """The successors and probabilities ``[S, A, K]`` that are chosen against ``values``."""

    sets: Ambiguity
    values: Array = axes("S")

    def __call__(self, mdp: MDP) -> tuple[Array, Array]:
        process = self.sets.process(mdp.process())
        block: Any = process.table
        values = jnp.nan_to_num(mdp.signed(self.values), posinf=0, neginf=0)
        return block.worst_rows(values, process.constants.discount)


def _worst_case(mdp: DenseMDP | SparseMDP, sets: Ambiguity, solution: Solution) -> MDP:
    task = _Choice(sets, solution.values)
    if is_traced(mdp, task):
        mdp, task = jax.lax.stop_gradient(mdp), jax.lax.stop_gradient(task)
    successors, rows = map(on_host, map_members(task, mdp, differentiable=False))
    xp, rewards = namespace(successors, rows), mdp.rewards
    with precision_of(mdp.dtype):
        if sets.outcome_rewards is not None:
            rewards = mdp.signed(sets.outcome_rewards)
        if mdp.episodic and sets.unseen:  # what goes to the end is left out of the row
            ended = successors == mdp.num_states
            successors, rows = xp.where(ended, 0, successors), xp.where(ended, 0, rows)
        elif mdp.episodic:
            successors, rows = successors[..., :-1], rows[..., :-1]
        kept = ("terminal", "feasible", "episodic", "reward_per", "ending_rewards", "minimize")
        options = {name: getattr(mdp, name) for name in kept}
        model = SparseMDP(successors, rows, rewards, mdp.exact_discount(), **options)
    return (model.to_dense() if isinstance(mdp, DenseMDP) else model).with_labels(mdp.labels)
