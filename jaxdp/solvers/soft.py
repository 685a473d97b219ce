"""Entropy-regularised values, by soft backups with Newton's steps between them."""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, ArrayLike, is_traced
from jaxdp.axes import pytree
from jaxdp.bellman.bounds import Bracket, centred, ranges
from jaxdp.bellman.soft import soft_bracket, soft_greedy
from jaxdp.chains.correction import newton_step
from jaxdp.loop import Algorithm, Context, Progress
from jaxdp.models.base import MDP
from jaxdp.runtime.options import Options
from jaxdp.solution import Solution
from jaxdp.solvers import arguments
from jaxdp.solvers.run import run
from jaxdp.transitions.process import Process


def soft_value_iteration(mdp: MDP, temperature: ArrayLike, **options: Unpack[Options]) -> Solution:
    """Solve v = τ log Σ_a exp((r + γ P v) / τ), for γ < 1.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        temperature: τ > 0, one number or an array ``[...]``.
        **options: See `Options`.

    Returns:
        ``values[..., S]``, which count the rewards plus τ times the entropy of each choice, within
        ``error_bound[...]``. The ``policy[..., S, A]`` is the softmax of the action values, and
        never takes a forbidden action.

    Example:
        >>> soft_value_iteration(jaxdp.problems.forest(), 0.01).policy[0].round(3)
        array([1., 0.])
    """
    temperature = arguments.positive(mdp, "temperature", temperature)
    if not is_traced(mdp.discount) and (np.asarray(mdp.exact_discount()) == 1).any():
        raise ValueError("soft_value_iteration needs a discount below 1, but the model's is 1")
    return run(mdp, SoftValueIteration(temperature), options)


class SoftBackup(NamedTuple):
    backed_up: Array
    change: Array
    policy: Array  # a weight for each pair
    proof: Bracket


def _improve(context: Context, values: Array, temperature: Array) -> SoftBackup:
    process = context.process
    # A traced temperature is unchecked; NaN fails this member.
    temperature = jnp.where(temperature > 0, temperature, jnp.nan)
    backed_up, policy = soft_greedy(process, values, temperature)
    change = backed_up - values
    proof = soft_bracket(process, context.summary, backed_up, change, temperature)
    return SoftBackup(backed_up, change, policy, proof)


@pytree
class SoftValueIteration(Algorithm):
    temperature: Array

    name = "soft_value_iteration"
    may_pad = False  # a terminal state that allows nothing would share out its policy

    def init(self, context: Context) -> SoftBackup:
        return _improve(context, context.start(), self.temperature)

    def step(
        self, context: Context, iterate: SoftBackup, target: Array
    ) -> tuple[SoftBackup, Progress]:
        process, closed = context.process, context.summary.closed
        complement = process.constants.complement
        goal = jnp.maximum(iterate.proof.change.radius / 30, target * complement / 2)
        chain = process.under(iterate.policy)
        x, sweeps = newton_step(chain, closed, iterate.change, goal)
        values = iterate.backed_up + (x - iterate.change)
        values = centred(process, closed, values, *ranges(process, closed, values))
        iterate = _improve(context, values, self.temperature)
        # Values of 0 still carry the rounding of the logarithm, which grows with the temperature.
        scale = jnp.maximum(iterate.proof.scale, self.temperature / 1024)
        return iterate, context.progress(iterate.proof, 1 + sweeps)._replace(scale=scale)

    def answer(self, context: Context, iterate: SoftBackup) -> dict[str, Array]:
        values = context.process.zero_terminal(iterate.backed_up + iterate.proof.shift)
        return {"values": values, "policy": context.process.pairs.to_table(iterate.policy, 0)}

    def fixed_point_map(self, process: Process, values: Array, policy: Array) -> Array:
        return soft_greedy(process, values, self.temperature)[0]

    def derived(self, process: Process, values: Array) -> dict[str, Array]:
        return {
            "policy": process.pairs.to_table(soft_greedy(process, values, self.temperature)[1], 0)
        }
