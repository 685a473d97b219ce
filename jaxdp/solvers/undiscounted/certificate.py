"""An error bound at γ = 1, where a small residual alone proves nothing.

Let a plan π have the residual |T_π v - v| ≤ ρ, and let u satisfy Tu < u - 2ρ. Then every loop of
the quotient loses reward, and v* ≤ u. Also T_π(2v - u) > 2v - u, so π ends and earns at least
2v - u. Hence |v* - v| ≤ u - v, and π loses at most twice that.

Such a u is the value of the same problem with a bonus of a little over 2ρ on every step. It is
sought by policy iteration, but only the last backup, which checks it, has to be trusted.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxdp.bellman.bounds import backup_rounding
from jaxdp.models.arrays import Array
from jaxdp.models.process import Block, Process
from jaxdp.models.reductions import fused_max
from jaxdp.solvers.linear import norm, when
from jaxdp.solvers.undiscounted.quotient import Plan, Quotient


class Rewards(NamedTuple):
    largest: Array  # in magnitude
    highest: Array  # [S]

    @classmethod
    def of(cls, process: Process) -> "Rewards":
        def survey(block: Block) -> tuple[Array, Array]:
            sizes = jnp.where(block.rewards == -jnp.inf, 0, abs(block.rewards))
            return fused_max(sizes), fused_max(block.rewards)

        sizes, highest = process.map_blocks(survey)
        if process.terminal is not None:
            highest = jnp.where(process.terminal, -jnp.inf, highest)
        return cls(fused_max(sizes), highest)


class Residual(NamedTuple):
    """How far values are from their backups, greedy or planned."""

    size: Array
    rounding: Array

    @property
    def bonus(self) -> Array:
        """What the check needs, 2 size + 3 rounding, and room for an inexact u."""
        return 3 * self.size + 4 * self.rounding


def certify(
    quotient: Quotient, rewards: Rewards, values: Array, plan: Plan, residual: Residual, aim: Array
) -> tuple[Array, Array]:
    """A bound on the error of level ``values``, inf if none is found, and the steps it took."""
    process, bonus = quotient.process, residual.bonus
    needed = 2 * (residual.size + residual.rounding)
    limit = 100 + min(process.num_states, 1000)

    def step(carry: tuple) -> tuple:
        upper, plan, _, _, steps = carry
        backup = quotient.backup(upper, plan, bonus / 16)
        magnitude = jnp.maximum(norm(upper), norm(backup.best))
        rounding = backup_rounding(process, magnitude, rewards.largest)
        holds = process.pinned(backup.best - upper + (needed + rounding)) <= 0
        bound = jnp.where(holds.all(), norm(upper - values), jnp.inf)
        # The first guess may hold and yet be loose.
        done = jnp.where(steps == 0, bound <= aim, holds.all())
        hopeless = ~(needed + rounding <= bonus) | (steps >= limit)

        def evaluate(_: tuple) -> tuple[Array, Array]:
            chain = quotient.chain(backup.plan)
            # A loop that costs less than the bonus leaves no u to find.
            ends = ~chain.stranded().any()
            gains = jnp.where(ends, process.pinned(backup.planned - upper + bonus), 0)
            return quotient.level(upper + chain.total(gains, bonus / 16)), ends

        upper, going = when(~done & ~hopeless, evaluate, (upper, jnp.bool_(False)))
        return upper, backup.plan, jnp.minimum(bound, carry[2]), going, steps + 1

    # If every step costs, the values themselves limit the number of steps.
    cost = -fused_max(rewards.highest)
    guess = values - jnp.where(cost > 2 * bonus, bonus / cost, 0) * values
    start = guess, plan, jnp.full_like(bonus, jnp.inf), process.constants.complement == 0
    _, _, bound, _, steps = lax.while_loop(lambda c: c[3], step, (*start, jnp.int32(0)))
    return bound, steps
