"""Policy iteration and its modified form: evaluate the greedy policy, then improve it."""

import abc
import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from jaxdp.bellman.backup import backup, greedy
from jaxdp.bellman.bounds import Bracket, bracket, centred
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
from jaxdp.models.reductions import fused_argmax
from jaxdp.solvers.discounted import Context, Discounted
from jaxdp.solvers.linear import solve_directly, solve_linear, sweep
from jaxdp.solvers.loop import Progress


class Iterate(NamedTuple):
    backed_up: Array
    change: Array
    policy: Array
    proof: Bracket


class Correction(NamedTuple):
    """The equation x = rhs + M x for what must be added to h to get the policy's values.

    M is γP. In a closed process the constant part of x is both the slowest to converge and of no
    use, so there M also subtracts the value at one state, which deflates that eigenvalue.
    """

    chain: Process
    rhs: Array
    anchor: Array
    deflation: Array

    @classmethod
    def of(cls, context: Context, iterate: Iterate) -> "Correction":
        process, closed = context.process, context.outline.closed
        anchor = jnp.int32(0)
        if process.terminal is not None:
            anchor = fused_argmax((~process.terminal).astype(jnp.float32))[1]
        rhs = centred(process, closed, iterate.change, iterate.proof.change)
        return cls(process.under(iterate.policy), rhs, anchor, closed.astype(process.dtype))

    def apply(self, x: Array) -> Array:
        expected = self.chain.map_blocks(lambda block: block.expect(x)[:, 0])
        deflated = expected - self.deflation * x[self.anchor]
        return self.chain.pinned(self.chain.constants.discount * deflated)

    def solve_directly(self) -> Array:
        chain = self.chain
        matrix = chain.map_blocks(lambda block: block.matrix(chain.num_states)[:, 0])
        rows = chain.pinned(jnp.full(chain.num_states, self.deflation))
        deflated = matrix - rows[:, None] * (chain.states() == self.anchor)
        return solve_directly(chain.constants.discount * deflated, self.rhs)


class Alternating(Discounted):
    """Alternates `evaluate` with a greedy backup, which also proves the bound."""

    keeps_ties = False

    @abc.abstractmethod
    def evaluate(self, context: Context, iterate: Iterate, target: Array) -> tuple[Array, Array]:
        """An estimate of the `Correction`, and the sweeps of the chain that it cost."""

    def improve(self, context: Context, values: Array | None, incumbent: Array | None) -> Iterate:
        backed_up, policy = greedy(context.process, values, incumbent if self.keeps_ties else None)
        return self._iterate(context, values, backed_up, policy)

    def _iterate(self, context: Context, values: Array, backed_up: Array, policy: Array) -> Iterate:
        change = backed_up if values is None else backed_up - values
        proof = bracket(context.process, context.outline, backed_up, change)
        return Iterate(backed_up, change, policy, proof)

    def init(self, context: Context) -> Iterate:
        values, policy = context.initial_values(), context.arguments.get("initial_policy")
        if policy is None:
            return self.improve(context, values, None)
        policy = policy.clip(0, context.process.num_actions - 1)  # unchecked if it was traced
        backed_up = backup(context.process.under(policy), values)
        return self._iterate(context, values, backed_up, policy)

    def step(self, context: Context, iterate: Iterate, target: Array) -> tuple[Iterate, Progress]:
        process = context.process
        correction, sweeps = self.evaluate(context, iterate, target)
        values = iterate.backed_up + (correction - iterate.change)
        level = iterate.proof.level
        middle = iterate.proof.change.middle
        level = level._replace(low=level.low - middle, high=level.high - middle)
        values = centred(process, context.outline.closed, values, level)
        iterate = self.improve(context, values, iterate.policy)
        return iterate, context.progress(iterate.proof, 1 + sweeps / process.num_actions)

    def answer(self, context: Context, iterate: Iterate) -> dict[str, Array]:
        values = context.process.pinned(iterate.backed_up + iterate.proof.shift)
        return {"values": values, "policy": iterate.policy}


@dataclasses.dataclass(frozen=True)
class PolicyIteration(Alternating):
    """Howard's method: exact evaluation, by LU where the matrix is small."""

    keeps_ties = True

    def evaluate(self, context: Context, iterate: Iterate, target: Array) -> tuple[Array, Array]:
        equation, process = Correction.of(context, iterate), context.process
        if process.fits_densely:
            return equation.solve_directly(), jnp.int32(process.num_states)
        goal = jnp.maximum(
            target * process.constants.complement, 1e-6 * iterate.proof.change.radius
        )
        estimate = solve_linear(equation.apply, equation.rhs, goal / 2, 10_000)
        return estimate.x, estimate.products


@dataclasses.dataclass(frozen=True)
class ModifiedPolicyIteration(Alternating):
    """Puterman and Shin's method: a fixed number of sweeps of each policy."""

    keeps_ties = True

    def evaluate(self, context: Context, iterate: Iterate, target: Array) -> tuple[Array, Array]:
        equation, count = Correction.of(context, iterate), context.arguments["sweeps"]
        return sweep(equation.apply, equation.rhs, equation.rhs, count)[0], count
