"""An error bound at γ = 1, where a small residual alone proves nothing.

If Tu < u, then every loop of the quotient loses reward, and v* ≤ u. If also T_π l > l, then the
plan π ends and earns at least l. Both come from the values of the same problem with a small bonus
on every step: u directly, and l as their mirror image 2v - u. However those were found, only the
backup that checks them has to be trusted.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxdp import stepping
from jaxdp.arrays import Array
from jaxdp.bellman.bounds import backup_rounding
from jaxdp.chains.linear import run_if
from jaxdp.solvers.undiscounted.quotient import Plan, Quotient
from jaxdp.transitions.process import Block, Process
from jaxdp.transitions.reductions import fused_max, norm


class Rewards(NamedTuple):
    largest: Array  # in magnitude
    highest: Array  # [S]

    @classmethod
    def of(cls, process: Process) -> "Rewards":
        def survey(block: Block) -> tuple[Array, Array]:
            sizes = jnp.where(block.rewards == -jnp.inf, 0, abs(block.rewards))
            return block.pairs.max(sizes), block.pairs.max(block.rewards)

        sizes, highest = process.map_blocks(survey)
        if process.terminal is not None:
            highest = jnp.where(process.terminal, -jnp.inf, highest)
        return cls(fused_max(sizes), highest)


class Residual(NamedTuple):
    """How far values are from their backups, greedy or planned."""

    size: Array
    rounding: Array

    @property
    def settled(self) -> Array:
        return self.size <= self.rounding

    @property
    def bonus(self) -> Array:
        """What the checks need, and some room for an inexact u."""
        return 3 * self.size + 4 * self.rounding


class Search(NamedTuple):
    upper: Array
    below: Array  # how far under the values the plan's own may be
    above: Array  # how far over them the optimum may be
    going: Array
    steps: Array


def certify(
    quotient: Quotient, rewards: Rewards, values: Array, plan: Plan, residual: Residual, aim: Array
) -> tuple[Array, Array]:
    """A bound on the error of level ``values``, inf if none is found, and the solves it took."""
    process, bonus = quotient.process, residual.bonus
    needed = 2 * (residual.size + residual.rounding)
    # Episodes last at least this long, so a smaller bound is not to be had.
    least = bonus * norm(values) / rewards.largest

    def improve(search: Search) -> Search:
        """A step of policy iteration, starting with the plan itself."""
        upper, first = search.upper, search.steps == 0
        backup = quotient.backup(upper, plan, jnp.where(first, jnp.inf, bonus / 16))
        excess, magnitude = norm(upper - values), jnp.maximum(norm(upper), norm(backup.best))
        rounding = backup_rounding(process, magnitude, rewards.largest)

        def proved(backed_up: Array, margin: Array) -> Array:
            holds = fused_max(process.zero_terminal(backed_up - upper + margin)) <= 0
            return jnp.where(holds, excess, jnp.inf)

        below = jnp.minimum(search.below, proved(backup.previous, needed + rounding))
        above = proved(backup.best, rounding)
        # The first guess may hold and yet be loose.
        done = jnp.maximum(below, above) < jnp.where(first, jnp.fmax(aim, 2 * least), jnp.inf)
        hopeful = (needed + rounding <= bonus) & (excess <= 64 * jnp.maximum(aim, below))

        def evaluate(_: tuple) -> tuple[Array, Array]:
            chain = quotient.chain(backup.plan)
            # A loop that costs less than the bonus leaves no u to find.
            ends = ~chain.stranded().any()
            gains = jnp.where(ends, process.zero_terminal(backup.planned - upper + bonus), 0)
            total, left = chain.total(gains, bonus / 16)
            return quotient.level(upper + total), ends & ((left <= bonus / 4) | first)

        more = ~done & hopeful & (search.steps < jnp.where(residual.settled, 50, 8))
        upper, going = run_if(more, evaluate, (upper, jnp.bool_(False)))
        return Search(upper, below, jnp.minimum(above, search.above), going, search.steps + 1)

    # If every step costs, the values themselves limit the number of steps.
    cost = -fused_max(rewards.highest)
    guess = values - jnp.where(cost > 2 * bonus, bonus / cost, 0) * values
    unknown = jnp.full_like(bonus, jnp.inf)
    start = Search(guess, unknown, unknown, process.constants.complement == 0, jnp.int32(0))
    search = stepping.while_loop(lambda search: search.going, improve, start)

    last_chance = residual.settled & (search.below <= aim) & (search.above > aim)
    above = _capped_sweeps(quotient, rewards, values, bonus, aim, last_chance)
    return jnp.maximum(search.below, jnp.minimum(search.above, above)), search.steps


def _capped_sweeps(
    quotient: Quotient, rewards: Rewards, values: Array, bonus: Array, aim: Array, wanted: Array
) -> Array:
    """How far over ``values`` the optimum may be, where tied actions can dawdle for ages.

    On a large frozen lake they can for 1e15 steps, and no bonus is small enough. But an action
    that pays nothing is worth at most its best successor, exactly, which caps what builds up.
    """
    process, structure = quotient
    limit = 20_000 + 64 * structure.depth.astype(process.dtype)
    bonus = jnp.maximum(bonus, aim / limit)

    def sweep(search: Search) -> Search:
        upper = search.upper
        rounding = backup_rounding(process, norm(upper) + bonus, rewards.largest)

        def ceilings(block: Block, barred: Array) -> tuple[Array, ...]:
            cap = block.highest(upper)
            cap = cap if block.leaks is None else jnp.where(block.leaks, jnp.maximum(cap, 0), cap)
            cap = jnp.where(barred, -jnp.inf, jnp.where(block.rewards > 0, jnp.inf, cap))
            q = block.rewards + block.expect(upper)
            return tuple(
                block.pairs.max(jnp.minimum(q + extra, cap)) for extra in (rounding, bonus)
            )

        needed, raised = process.map_blocks(ceilings, structure.barred)
        holds, excess = (needed <= upper).all(), norm(upper - values)
        raised = quotient.level(upper.at[structure.label].max(raised))
        going = ~holds & (excess <= aim) & (search.steps < limit)
        above = jnp.where(holds, excess, jnp.inf)
        return Search(raised, search.below, above, going, search.steps + 1)

    upper = jnp.where(structure.stops, jnp.maximum(values, 0), values)
    unknown = jnp.full_like(bonus, jnp.inf)
    start = Search(upper, unknown, unknown, wanted, jnp.int32(0))
    return stepping.while_loop(lambda search: search.going, sweep, start).above
