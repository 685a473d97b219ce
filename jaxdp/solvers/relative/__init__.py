"""The long-run average reward."""

from typing import Unpack

import numpy as np

from jaxdp.arrays import Array, ArrayLike, as_array, is_traced
from jaxdp.axes import axes, pytree
from jaxdp.chains.graph import used_pairs
from jaxdp.models.base import MDP
from jaxdp.models.rates import RateMDP
from jaxdp.models.validation import batch_axes, describe_member, entry, first
from jaxdp.runtime.members import map_members
from jaxdp.runtime.options import Options
from jaxdp.solution import Policy, Solution
from jaxdp.solvers import arguments
from jaxdp.solvers.relative.iteration import RelativeValueIteration
from jaxdp.solvers.run import run


def relative_value_iteration(
    mdp: MDP,
    *,
    policy: Policy | None = None,
    durations: ArrayLike | None = None,
    **options: Unpack[Options],
) -> Solution:
    """The best long-run average reward g from each state, and a policy that earns it.

    With relative values h, it solves g τ + h = r + P h for the best actions, where τ is the time
    that a step takes. Periodic chains and several closed classes need no preparation. The model's
    discount is ignored, and the end of an episode earns 0 for ever.

    Args:
        mdp: A model, or a batch of them with axes ``...``. One from `from_rates` has its own
            durations.
        policy: Evaluate this policy instead of seeking the best, in any form that
            `evaluate_policy` takes.
        durations: ``[..., S, A]``, the mean time that each step takes, for a semi-Markov model.
            The model's rewards are then those of a whole step, and gains are per unit of time.
        **options: See `Options`. ``tol`` applies to the gains.

    Returns:
        ``gains[..., S]`` within ``error_bound[...]`` of each state's true gain, and a
        ``policy[..., S]`` that loses at most twice that. ``gain[...]`` is the one gain of all
        non-terminal states, within the same bound, and NaN if they have different gains.
        ``values[..., S]`` is h, to which the bound does not apply.

    Examples:
        >>> print(relative_value_iteration(jaxdp.problems.forest()).gain.round(4))
        3.24
    """
    if continuous := isinstance(mdp, RateMDP):
        if durations is not None:
            raise ValueError("the rates of this model set its durations; leave out durations")
        mdp = mdp.replace(discount_rate=np.zeros(mdp.batch_shape, mdp.dtype))
    else:
        mdp = arguments.model(mdp).with_one_discount()
    if policy is not None:
        policy = arguments.policy(mdp, "policy", policy)
    if durations is not None:
        durations = _checked_durations(mdp, durations)
    return run(mdp, RelativeValueIteration(policy, durations, continuous), options)


def _checked_durations(mdp: MDP, given: ArrayLike) -> Array:
    durations = as_array("durations", given)
    batch_axes("durations", durations, "S, A", (mdp.num_states, mdp.num_actions))
    faults = ~((durations > 0) & (durations < np.inf))
    if not is_traced(faults) and faults.any():
        faults = map_members(_InUse(faults), mdp)
    if not is_traced(faults) and (index := first(np.asarray(faults))):
        *member, state, action = index
        names = (mdp.labels.states[state], mdp.labels.actions[action]) if mdp.labels else index[-2:]
        raise ValueError(
            f"durations{describe_member(tuple(member))} at state {names[0]!r}, action {names[1]!r} "
            f"is {entry(durations, index)}; durations must be positive and finite"
        )
    # float64 is kept for a float32 model, which may have to be solved again in float64.
    keeps = durations.dtype == np.float64 and isinstance(durations, np.ndarray)
    return durations if keeps else arguments.typed(durations, mdp.dtype)


@pytree
class _InUse:
    """``[S, A]``: which of the marked pairs can be taken."""

    marked: Array = axes("SA")

    def __call__(self, mdp: MDP) -> Array:
        process = mdp.process()
        return self.marked & process.pairs.to_table(used_pairs(process), False)
