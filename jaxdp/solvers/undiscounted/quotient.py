"""An undiscounted process in which no loop is free.

A *free component* is a set of states within which one can go anywhere at no reward. All its states
have one value: that of its best exit, or 0 for staying inside. The *quotient* treats each component
as one state that may stop, which leaves the Bellman equation one solution.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array
from jaxdp.chains import graph
from jaxdp.chains.linear import run_if, solve_linear, sweep_in_pairs
from jaxdp.transitions.process import Block, Process
from jaxdp.transitions.reductions import gather, norm

STOP = -1


class Plan(NamedTuple):
    """A policy of the quotient: go to state ``exit`` for free, and take ``action`` there."""

    exit: Array  # [S]
    action: Array  # [S], or STOP

    def where(self, condition: Array, other: "Plan") -> "Plan":
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), self, other)


class Structure(NamedTuple):
    """What is found once about a process."""

    label: Array  # [S]: as in `Components`
    inside: Array  # for each pair
    barred: Array  # for each pair: inside, or a needless risk of losing for ever
    merges: Array  # some component has several states
    stops: Array  # [S]
    # [S]: no policy is sure to end or stop. These may stop, so that their loops can be examined.
    doomed: Array
    depth: Array  # the most moves that any other state needs to end


def analyse(process: Process, goal: Array | None) -> tuple[Structure, Plan]:
    """The structure, and a plan that ends from every state. Quick, and void, unless γ = 1.

    With a ``goal[S]`` of terminal states, no other way to end or stop counts.
    """
    pairs, states = process.pairs, process.states()
    skip = graph.terminal_states(process) | (process.constants.complement != 0)

    def survey(block: Block, skip: Array) -> tuple[Array, Array]:
        whole = True if block.leaks is None else ~block.leaks
        free = (block.rewards == 0) & whole & ~block.pairs.spread(skip)
        return free, (block.rewards != -jnp.inf) & (True if goal is None else whole)

    free, allowed = process.map_blocks(survey, skip)
    label, inside = graph.free_components(process, free)
    stops = pairs.any(inside) & (goal is None)
    distance, safe = graph.sure_distances(process, allowed, skip | stops if goal is None else goal)
    doomed = distance == graph.NEVER
    stops |= doomed
    plan = Plan(states, jnp.where(stops, STOP, graph.approach(process, safe, distance)))
    if goal is None:
        barred = ~safe & pairs.spread(~doomed & ~skip)
    else:
        barred = (~safe | pairs.spread(doomed)) & pairs.spread(~skip)
        exits = _best_state(-distance, label)[1]
        plan = Plan(exits, gather(plan.action, exits))
    depth, merges = jnp.where(doomed, 0, distance).max(), (label != states).any()
    return Structure(label, inside, barred | inside, merges, stops, doomed, depth), plan


def _best_state(scores: Array, label: Array) -> tuple[Array, Array]:
    """``[S]``: the highest score in each state's component, and a state that has it."""
    top, states = graph.highest_by_label(label, scores), jnp.arange(len(label), dtype=np.int32)
    return top, graph.highest_by_label(label, jnp.where(scores == top, states, 0))


class Backup(NamedTuple):
    best: Array  # [S]: Tv
    plan: Plan  # greedy, but for the slack
    planned: Array  # [S]: the backup under that plan
    previous: Array  # [S]: the backup under the incumbent


class Quotient(NamedTuple):
    process: Process
    structure: Structure

    def level(self, values: Array) -> Array:
        """``values``, made equal within each component and 0 at terminal states."""
        return self.process.zero_terminal(gather(values, self.structure.label))

    def adopt(self, policy: Array, otherwise: Plan) -> Plan:
        """The actions ``policy[S]``, wherever they mean the same in the quotient."""
        policy = policy.clip(0, self.process.num_actions - 1)  # unchecked if it was traced
        label, states = self.structure.label, self.process.states()
        alone = gather(jnp.zeros_like(label).at[label].add(1), label) == 1
        permitted = graph.allowed_pairs(self.process) & ~self.structure.barred
        leaves = self.process.pairs.choose(permitted, policy, False)
        return Plan(states, policy).where(alone & leaves, otherwise)

    def backup(self, values: Array, incumbent: Plan, slack: Array) -> Backup:
        """One greedy backup, which keeps the ``incumbent`` unless it gains over ``slack``."""
        process, structure = self

        def choices(block: Block, barred: Array, stops: Array, held: Array) -> tuple:
            q = jnp.where(barred, -jnp.inf, block.lookahead(values, process.constants.discount))
            best, action = block.pairs.argmax(q)
            stop = stops & (best < 0)
            is_held = block.pairs.spread(held) == block.pairs.actions
            previous = block.pairs.max(jnp.where(is_held, q, -jnp.inf))
            previous = jnp.where(held == STOP, 0, previous)
            return jnp.where(stop, 0, best), jnp.where(stop, STOP, action), previous

        def pool(own: tuple[Array, Plan, Array]) -> tuple[Array, Plan, Array]:
            best, (_, action), previous = own
            top, exits = _best_state(best, structure.label)
            return top, Plan(exits, gather(action, exits)), gather(previous, incumbent.exit)

        best, action, previous = process.map_blocks(
            choices, structure.barred, structure.stops, incumbent.action
        )
        own = best, Plan(process.states(), action), previous
        best, plan, previous = run_if(structure.merges, pool, own)
        keep = previous >= best - slack
        return Backup(best, incumbent.where(keep, plan), jnp.where(keep, previous, best), previous)

    def chain(self, plan: Plan) -> "PlanChain":
        chain = self.process.under(jnp.maximum(plan.action, 0))
        ended = graph.terminal_states(chain) | (plan.action == STOP)
        return PlanChain(chain, plan.exit, ended, self.structure.depth)

    def policy(self, plan: Plan) -> Array:
        """``[S]``: the process's own actions, which walk to each exit or else stay inside."""
        process, inside = self.process, self.structure.inside
        stays = plan.action == STOP
        leaves = ~stays & (plan.exit == process.states())
        may_stay = process.pairs.spread(process.pairs.any(inside))
        actions = jnp.where(may_stay, inside, graph.allowed_pairs(process))
        walk = graph.approach(process, actions, graph.distances(process, actions, stays | leaves))
        return jnp.where(leaves, plan.action, walk)


class PlanChain(NamedTuple):
    """The Markov chain of a plan."""

    process: Process
    exit: Array
    ended: Array
    depth: Array

    def _at_exits(self, function: Callable[[Block], Array]) -> Array:
        found = self.process.map_blocks(lambda block: function(block)[:, 0])
        return jnp.where(self.ended, 0, gather(found, self.exit))

    def apply(self, values: Array) -> Array:
        return self._at_exits(lambda block: block.expect(values))

    def backup(self, values: Array) -> Array:
        return self._at_exits(lambda block: block.rewards + block.expect(values))

    def sweep(self, rewards: Array, count: Array) -> Array:
        """Roughly, the sum of ``rewards[S]`` over ``count + 1`` steps."""
        propagate = self.process.propagator(np.float32)
        # Walks to an exit are cut short, which spares every sweep a gather.
        moves = ~self.ended & (self.exit == self.process.states())
        size = jnp.maximum(norm(rewards), np.finfo(rewards.dtype).tiny)
        scaled = (rewards / size).astype(np.float32)
        last, before = sweep_in_pairs(
            lambda x: jnp.where(moves, propagate(x), 0), scaled, (count + 1) // 2
        )
        return size * gather(jnp.where(count % 2 == 0, last, before), self.exit)

    def stranded(self) -> Array:
        """``[S]``: the states from which it never ends."""
        return graph.distances(self.process, None, self.ended, self.exit) == graph.NEVER

    def total(self, rewards: Array, goal: Array) -> tuple[Array, Array]:
        """The expected sum of ``rewards[S]``, and its residual, which aims at ``goal``."""
        process = self.process
        # A trace of discount keeps the sign right even if the end takes 1e30 steps. Callers
        # solve for corrections, so the next call mends the bias.
        damping = 1 - 4 * jnp.finfo(process.dtype).eps

        def matrix() -> Array:
            return damping * jnp.where(self.ended[:, None], 0, gather(process.matrix(), self.exit))

        products = 10_000 + 64 * jnp.minimum(self.depth, 1 << 24)
        dense = matrix if process.fits_densely else None
        total, residual, _ = solve_linear(
            lambda x: damping * self.apply(x), dense, rewards, goal, products
        )
        residual = residual if dense is None else 0 * goal
        return jnp.where(jnp.isfinite(total).all(), total, rewards), residual
