"""Policy iteration and its modified form: evaluate the greedy policy, then improve it."""

import abc
from typing import Any, NamedTuple, Unpack

import jax.numpy as jnp

from jaxdp.arrays import Array, ArrayLike
from jaxdp.axes import axes, pytree
from jaxdp.bellman.backup import backup, greedy
from jaxdp.bellman.bounds import Bracket, bracket, centred, stride
from jaxdp.chains.correction import Correction
from jaxdp.chains.linear import sweep
from jaxdp.loop import Algorithm, Context, Progress
from jaxdp.models.base import MDP
from jaxdp.runtime.options import Options
from jaxdp.solution import Policy, Solution
from jaxdp.solvers import arguments
from jaxdp.solvers.run import run
from jaxdp.solvers.undiscounted import Modified, Undiscounted
from jaxdp.transitions.process import is_stochastic


def policy_iteration(
    mdp: MDP, *, initial_policy: Policy | None = None, **options: Unpack[Options]
) -> Solution:
    """Howard's method: solve v = r + γ P v for a policy, then make the policy greedy for v.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        initial_policy: Actions ``[..., S]`` to start from; by default the greedy ones. A tie keeps
            the current action.
        **options: See `Options`.

    Returns:
        ``values[..., S]`` within ``error_bound[...]`` of v*, and a ``policy[..., S]`` that loses
        at most twice that.

    Examples:
        >>> policy_iteration(jaxdp.problems.forest(), initial_policy=[1, 1, 1]).policy.tolist()
        [0, 0, 0]
    """
    if initial_policy is not None:
        initial_policy = arguments.policy(mdp, "initial_policy", initial_policy)
        if is_stochastic(initial_policy):
            raise ValueError("initial_policy must hold integer actions, not probabilities")
    return run(mdp, PolicyIteration(initial_policy), options)


def modified_policy_iteration(
    mdp: MDP, sweeps: ArrayLike = 20, **options: Unpack[Options]
) -> Solution:
    """Policy iteration that evaluates each policy only by some sweeps of v ← r + γ P v.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        sweeps: ``[...]``, how many sweeps each policy gets. 0 gives value iteration.
        **options: See `Options`.

    Returns:
        ``values[..., S]`` within ``error_bound[...]`` of v*, and a ``policy[..., S]`` that loses
        at most twice that.

    Examples:
        >>> modified_policy_iteration(jaxdp.problems.forest(), sweeps=5).values.round(3)
        array([26.244, 29.484, 33.484])
    """
    return run(mdp, ModifiedPolicyIteration(arguments.count("sweeps", sweeps, least=0)), options)


class Improvement(NamedTuple):
    """Values h, their backup Th, the policy that attains it, and what that proves."""

    values: Array
    backed_up: Array
    policy: Array
    proof: Bracket

    @classmethod
    def of(cls, context: Context, values: Array, backed_up: Array, policy: Array) -> "Improvement":
        proof = bracket(context.process, context.summary, backed_up, backed_up - values)
        return cls(values, backed_up, policy, proof)

    @classmethod
    def first(cls, context: Context, policy: Array | None = None) -> "Improvement":
        process, values = (
            context.process,
            None if context.settings.start is None else context.start(),
        )
        if policy is None or context.settings.resumed_values is not None:
            backed_up, policy = greedy(process, values)
        else:
            policy = policy.clip(0, process.num_actions - 1)  # unchecked if it was traced
            backed_up = backup(process.under(policy), values)
        values = jnp.zeros_like(backed_up) if values is None else values
        return cls.of(context, values, backed_up, policy)

    def after(self, context: Context, correction: Array, preferred: Array) -> "Improvement":
        """The next one, from a solution of the `Correction`. Ties go to ``preferred``."""
        values = self.corrected(context, correction)
        return self.of(context, values, *greedy(context.process, values, preferred))

    def corrected(self, context: Context, correction: Array) -> Array:
        middle = self.proof.level.middle - self.proof.change.middle
        centre = jnp.where(context.summary.closed, middle, 0)
        return context.process.zero_terminal(self.values - centre + correction)

    def residual(self, context: Context) -> Array:
        """The size of the `Correction`'s right-hand side."""
        return self.proof.change.size(context.summary.closed)

    def equation(self, context: Context) -> Correction:
        """For the values of this policy."""
        process, shape = context.process, context.summary
        change = self.backed_up - self.values
        rhs = centred(process, shape.closed, change, self.proof.change)
        return Correction(process.under(self.policy), rhs, shape.closed, shape.anchor)

    def answer(self, context: Context) -> dict[str, Array]:
        values = context.process.zero_terminal(self.backed_up + self.proof.shift)
        return {"values": values, "policy": self.policy}


class Alternating(Algorithm):
    """Alternates `evaluate` with a greedy backup. A tie keeps the current action."""

    @abc.abstractmethod
    def evaluate(self, context: Context, current: Improvement, target: Array) -> tuple[Array, Any]:
        """A solution of the `Correction`, and the sweeps of the chain that it cost."""

    def init(self, context: Context) -> Improvement:
        return Improvement.first(context)

    def step(
        self, context: Context, iterate: Improvement, target: Array
    ) -> tuple[Improvement, Progress]:
        correction, sweeps = self.evaluate(context, iterate, target)
        iterate = iterate.after(context, correction, iterate.policy)
        return iterate, context.progress(iterate.proof, 1 + sweeps / context.process.num_actions)

    def answer(self, context: Context, iterate: Improvement) -> dict[str, Array]:
        return iterate.answer(context)


@pytree
class PolicyIteration(Alternating):
    """Howard's method: each policy's linear system is solved."""

    initial_policy: Array | None = axes("S", default=None)

    name = "policy_iteration"

    def init(self, context: Context) -> Improvement:
        return Improvement.first(context, self.initial_policy)

    def undiscounted(self) -> Algorithm:
        return Undiscounted(self.initial_policy)

    def step(
        self, context: Context, iterate: Improvement, target: Array
    ) -> tuple[Improvement, Progress]:
        new, progress = super().step(context, iterate, target)
        # Rounding alone must not change an action.
        kept = backup(context.process.under(iterate.policy), new.values)
        tied = kept >= new.backed_up - 2 * jnp.finfo(kept.dtype).eps * abs(new.backed_up)
        return new._replace(policy=jnp.where(tied, iterate.policy, new.policy)), progress

    def evaluate(self, context: Context, current: Improvement, target: Array) -> tuple[Array, Any]:
        enough = target * context.process.constants.complement
        goal = jnp.maximum(enough, 1e-6 * current.residual(context))
        estimate = current.equation(context).solve(goal / 2, 10_000)
        return estimate.x, estimate.products


@pytree
class ModifiedPolicyIteration(Alternating):
    """Puterman and Shin's method: a fixed number of sweeps of each policy."""

    sweeps: Array

    name = "modified_policy_iteration"
    fits_kernel = True

    def undiscounted(self) -> Algorithm:
        return Modified(sweeps=self.sweeps)

    def evaluate(self, context: Context, current: Improvement, target: Array) -> tuple[Array, Any]:
        equation, count = current.equation(context), self.sweeps
        apply = equation.operator(context.process.dtype)
        return stride(current.proof) * sweep(apply, equation.rhs, equation.rhs, count)[0], count
