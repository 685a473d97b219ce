"""Entropy-regularised values, by soft backups with Newton's steps between them."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from jaxdp.bellman.bounds import Bracket, centred, ranges
from jaxdp.bellman.soft import soft_bracket, soft_greedy
from jaxdp.models.arrays import Array
from jaxdp.solvers.correction import newton_step
from jaxdp.solvers.discounted import Context, Discounted
from jaxdp.solvers.loop import Progress


class Iterate(NamedTuple):
    backed_up: Array
    change: Array
    policy: Array  # [S, A]
    proof: Bracket


def _improve(context: Context, values: Array) -> Iterate:
    process, temperature = context.process, context.arguments["temperature"]
    # A traced temperature is unchecked; NaN fails this member.
    temperature = jnp.where(temperature > 0, temperature, jnp.nan)
    backed_up, policy = soft_greedy(process, values, temperature)
    change = backed_up - values
    proof = soft_bracket(process, context.outline, backed_up, change, temperature)
    return Iterate(backed_up, change, policy, proof)


@dataclasses.dataclass(frozen=True)
class SoftValueIteration(Discounted):
    """Takes the argument "temperature"."""

    def init(self, context: Context) -> Iterate:
        process, values = context.process, context.initial_values()
        zeros = jnp.zeros(process.num_states, process.dtype)
        return _improve(context, zeros if values is None else values)

    def step(self, context: Context, iterate: Iterate, target: Array) -> tuple[Iterate, Progress]:
        process, closed = context.process, context.outline.closed
        complement = process.constants.complement
        goal = jnp.maximum(iterate.proof.change.radius / 30, target * complement / 2)
        chain = process.under(iterate.policy)
        x, sweeps = newton_step(chain, closed, iterate.change, goal)
        values = iterate.backed_up + (x - iterate.change)
        values = centred(process, closed, values, *ranges(process, closed, values))
        iterate = _improve(context, values)
        # Values of 0 still carry the rounding of the logarithm, which grows with the temperature.
        scale = jnp.maximum(iterate.proof.scale, context.arguments["temperature"] / 1024)
        return iterate, context.progress(iterate.proof, 1 + sweeps)._replace(scale=scale)

    def answer(self, context: Context, iterate: Iterate) -> dict[str, Array]:
        values = context.process.pinned(iterate.backed_up + iterate.proof.shift)
        return {"values": values, "policy": iterate.policy}
