"""Policy iteration and its modified form: evaluate the greedy policy, then improve it."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxdp.bellman.backup import backup, greedy
from jaxdp.bellman.bounds import Bracket, bracket, centred, stride
from jaxdp.models.arrays import Array
from jaxdp.solvers.correction import Correction
from jaxdp.solvers.discounted import Context, Discounted
from jaxdp.solvers.linear import solve_linear, sweep
from jaxdp.solvers.loop import Progress


class Improvement(NamedTuple):
    """Values h, their backup Th, the policy that attains it, and what that proves."""

    values: Array
    backed_up: Array
    policy: Array
    proof: Bracket

    @classmethod
    def of(cls, context: Context, values: Array, backed_up: Array, policy: Array) -> "Improvement":
        proof = bracket(context.process, context.outline, backed_up, backed_up - values)
        return cls(values, backed_up, policy, proof)

    @classmethod
    def first(cls, context: Context) -> "Improvement":
        process, values = context.process, context.initial_values()
        if (policy := context.arguments.get("initial_policy")) is None:
            backed_up, policy = greedy(process, values)
        else:
            policy = policy.clip(0, process.num_actions - 1)  # unchecked if it was traced
            backed_up = backup(process.under(policy), values)
        values = jnp.zeros_like(backed_up) if values is None else values
        return cls.of(context, values, backed_up, policy)

    def after(self, context: Context, correction: Array, preferred: Array) -> "Improvement":
        """The next one, from a solution of the `Correction`. Ties go to ``preferred``."""
        middle = self.proof.level.middle - self.proof.change.middle
        centre = jnp.where(context.outline.closed, middle, 0)
        values = context.process.pinned(self.values - centre + correction)
        return self.of(context, values, *greedy(context.process, values, preferred))

    def residual(self, context: Context) -> Array:
        """The size of the `Correction`'s right-hand side."""
        return self.proof.change.size(context.outline.closed)

    def equation(self, context: Context) -> Correction:
        """For the values of this policy."""
        process, shape = context.process, context.outline
        change = self.backed_up - self.values
        rhs = centred(process, shape.closed, change, self.proof.change)
        return Correction(process.under(self.policy), rhs, shape.closed, shape.anchor)

    def answer(self, context: Context) -> dict[str, Array]:
        values = context.process.pinned(self.backed_up + self.proof.shift)
        return {"values": values, "policy": self.policy}


class Alternating(Discounted):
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


@dataclasses.dataclass(frozen=True)
class PolicyIteration(Alternating):
    """Howard's method: exact evaluation, by LU where the matrix is small."""

    def step(
        self, context: Context, iterate: Improvement, target: Array
    ) -> tuple[Improvement, Progress]:
        new, progress = super().step(context, iterate, target)
        # Rounding alone must not change an action.
        kept = backup(context.process.under(iterate.policy), new.values)
        tied = kept >= new.backed_up - 2 * jnp.finfo(kept.dtype).eps * abs(new.backed_up)
        return new._replace(policy=jnp.where(tied, iterate.policy, new.policy)), progress

    def evaluate(self, context: Context, current: Improvement, target: Array) -> tuple[Array, Any]:
        equation, process = current.equation(context), context.process
        if process.fits_densely:
            return equation.solve_directly(), process.num_states
        goal = jnp.maximum(target * process.constants.complement, 1e-6 * current.residual(context))
        estimate = solve_linear(equation.operator(process.dtype), equation.rhs, goal / 2, 10_000)
        return estimate.x, estimate.products


@dataclasses.dataclass(frozen=True)
class ModifiedPolicyIteration(Alternating):
    """Puterman and Shin's method: a fixed number of sweeps of each policy."""

    def evaluate(self, context: Context, current: Improvement, target: Array) -> tuple[Array, Any]:
        equation, count = current.equation(context), context.arguments["sweeps"]
        apply = equation.operator(context.process.dtype)
        return stride(current.proof) * sweep(apply, equation.rhs, equation.rhs, count)[0], count
