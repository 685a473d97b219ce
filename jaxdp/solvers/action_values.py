"""The solver for action values."""

from typing import Any, Unpack

import numpy as np

from jaxdp.arrays import Array, PyTree
from jaxdp.axes import pytree
from jaxdp.bellman.backup import action_values, finite, lookahead_past_dead_ends
from jaxdp.bellman.bounds import backup_rounding
from jaxdp.loop import Algorithm, Progress
from jaxdp.models.base import MDP
from jaxdp.runtime.options import Options
from jaxdp.solution import Policy, Solution
from jaxdp.solvers import arguments
from jaxdp.solvers.run import run
from jaxdp.solvers.value_iteration import ValueIteration
from jaxdp.solvers.wrappers import Following, Wrapped, Wrapper
from jaxdp.transitions.process import Process


def q_value_iteration(
    mdp: MDP, policy: Policy | None = None, **options: Unpack[Options]
) -> Solution:
    """Repeat q ← r + γ P max_a q.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        policy: If given, q is instead the value of taking each action once and following this
            policy afterwards. It has any form that `evaluate_policy` takes.
        **options: See `Options`.

    Returns:
        ``q[..., S, A]`` beside the values and the policy. Forbidden actions have -inf, or +inf if
        the model has costs. The error bound covers q too, except for the rounding of entries that
        are larger than every value.

    Examples:
        >>> q_value_iteration(jaxdp.problems.forest()).q[0].round(3)
        array([26.244, 23.62 ])
    """
    # Each q is one lookahead from the previous max_a q, so only that maximum has to be stored.
    inner: Algorithm = ValueIteration()
    if policy is not None:
        inner = Following(inner, arguments.policy(mdp, "policy", policy))
    return run(mdp, WithActionValues(inner), options)


@pytree
class WithActionValues(Wrapper):
    """Adds ``q``, one lookahead from the values, whose rounding joins the bound."""

    name = "q_value_iteration"

    @property
    def fits_kernel(self) -> bool:
        return self.inner.fits_kernel

    def step(self, context: Wrapped, iterate: PyTree, target: Array) -> tuple[Any, Progress]:
        iterate, progress = super().step(context, iterate, target)
        lookahead = backup_rounding(context.process, progress.scale, 2 * progress.scale)
        return iterate, progress._replace(rounding=progress.rounding + lookahead)

    def answer(self, context: Wrapped, iterate: PyTree) -> dict[str, Array]:
        fields = super().answer(context, iterate)
        process, values = context.process, fields["values"]
        q = process.map_blocks(lambda block: lookahead_past_dead_ends(process, block, values))
        return {**fields, "q": process.pairs.to_table(q, -np.inf)}

    def derived(self, process: Process, values: Array) -> dict[str, Array]:
        return {**super().derived(process, values), "q": finite(action_values(process, values))}
