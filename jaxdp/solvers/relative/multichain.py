"""The gain of each state, where states have different gains.

Every policy ends up for ever in a maximal end component, or ends the episode. Each component has
one best gain φ for staying inside, which implicit steps find. What is left is to choose where to
stay, and that is a total-reward problem: a step from s to t pays φ(t) - φ(s), so steps inside a
component are free, and a whole path pays the gain of where it stays, less φ of where it began.
The two error bounds add up.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp import stepping
from jaxdp.bellman.bounds import ranges
from jaxdp.chains import graph
from jaxdp.chains.correction import Correction
from jaxdp.loop import Context, Settings, run_to_end
from jaxdp.solution import Status
from jaxdp.solvers.relative.implicit import Clock, Evidence, ImplicitSteps
from jaxdp.solvers.undiscounted import Fastest
from jaxdp.transitions.altered import Changes, altered
from jaxdp.transitions.process import Block, Process
from jaxdp.transitions.reductions import norm


class Gains(NamedTuple):
    values: Array
    policy: Array
    gains: Array
    error_bound: Array
    cut_short: Array  # by ``max_iterations``


def gains_differ(context: Context, latest: Evidence, budget: Array) -> Array:
    """Whether it can be proved, in ``budget`` sweeps, that two states have different gains.

    A state's gain is at most the largest d that it can reach by any means, and at least the
    smallest that it can reach under the greedy policy.
    """
    process, chain = context.process, context.process.under(latest.policy)

    def spread_back(process: Process, marks: Array) -> Array:
        return process.zero_terminal(graph.highest_next(process, None, marks, at_end=0))

    def apart(upper: Array, lower: Array) -> Array:
        uppers, lowers = ranges(process, context.summary.closed, upper, lower)
        return uppers.low + 4 * latest.rounding < lowers.high

    def undecided(carry: tuple) -> Array:
        upper, lower, moving, count = carry
        return moving & apart(upper, lower) & (count < budget)

    def spread(carry: tuple) -> tuple:
        upper, lower, _, count = carry
        higher, deeper = spread_back(process, upper), -spread_back(chain, -lower)
        return higher, deeper, ((higher > upper) | (deeper < lower)).any(), count + 1

    start = (latest.change, latest.change, jnp.bool_(True), jnp.int32(0))
    upper, lower, moving, _ = stepping.while_loop(undecided, spread, start)
    return ~moving & apart(upper, lower)


def solve_by_classes(process: Process, clock: Clock, settings: Settings) -> Gains:
    """Each of the two parts aims at ``settings.tol``."""

    def lasting(block: Block, used: Array) -> Array:
        return used if block.leaks is None else used & ~block.leaks

    lasts = process.map_blocks(lasting, graph.used_pairs(process))
    label, inside = graph.free_components(process, lasts)
    pairs, passing = process.pairs, ~process.pairs.any(inside)
    rewards = process.map_blocks(lambda block: block.rewards)
    kept = jnp.where(pairs.spread(passing), 0, jnp.where(inside, rewards, -np.inf))
    components = altered(process, Changes(kept, terminal=passing))
    steps = ImplicitSteps(Clock.of(components, clock.durations), label)
    staying = run_to_end(steps, components, settings)
    assert staying.gains is not None
    own = jnp.nan_to_num(staying.gains)  # or a search would never end
    best, distance, towards = _best_within_reach(process, jnp.where(passing, -np.inf, own))
    sure = distance != graph.NEVER
    own = jnp.where(sure, best, own)

    moving = run_to_end(Fastest(), _paying_differences(process, own, inside, sure), settings)
    gains = own + moving.values
    policy = jnp.where(sure & (distance > 0), towards, moving.policy)
    leaves = jnp.where(sure, distance > 0, ~pairs.choose(inside, policy, False))
    stays = ~passing & ~graph.highest_by_label(label, leaves)
    policy = jnp.where(stays, staying.policy, policy)
    values = _bias(process, clock, policy, gains, stays, staying.values, settings.tol)
    limited = (staying.status == Status.MAX_ITERATIONS) | (moving.status == Status.MAX_ITERATIONS)
    return Gains(values, policy, gains, staying.error_bound + moving.error_bound, limited)


def _best_within_reach(process: Process, gains: Array) -> tuple[Array, Array, Array]:
    """The best of the ``gains`` that each state can reach, and a way that is sure to, if any.

    The way is given by `sure_distances` and actions. It settles most states exactly, however many
    steps they take to arrive.
    """
    gains = process.zero_terminal(gains)
    best = graph.fixed_point(
        lambda marks: graph.highest_next(process, None, marks, at_end=0), gains
    )

    def keeping(block: Block, own: Array) -> Array:
        own = block.pairs.spread(own)
        keeps = (block.rewards != -np.inf) & (-block.highest(-best) >= own)
        return keeps if block.leaks is None else keeps & (~block.leaks | (own == 0))

    distance, safe = graph.sure_distances(process, process.map_blocks(keeping, best), gains == best)
    return best, distance, graph.approach(process, safe, distance)


def _paying_differences(process: Process, gains: Array, inside: Array, settled: Array) -> Process:
    def differences(block: Block, own: Array, free: Array) -> Array:
        paid = jnp.where(free, 0, block.expect(gains) - block.pairs.spread(own))
        return jnp.where(block.rewards == -np.inf, -np.inf, paid)

    rewards = process.map_blocks(differences, gains, inside | process.pairs.spread(settled))
    constants = dataclasses.replace(process.constants, cancellation=2 * norm(gains), averaged=True)
    return altered(process, Changes(rewards, terminal=settled), constants)


def _bias(
    process: Process,
    clock: Clock,
    policy: Array,
    gains: Array,
    stays: Array,
    known: Array,
    tol: Array,
) -> Array:
    """h = r - g τ + P h under the policy, given h in the components where it ``stays``."""
    chain, known = process.under(policy), jnp.where(stays, known, 0)
    earned = chain.map_blocks(lambda block: (block.rewards + block.expect(known))[:, 0])
    ends = stays | graph.terminal_states(process)
    rhs = jnp.where(ends, 0, earned - gains * clock.under(process, policy))
    # A trace of discount keeps the equation regular, even if leaving takes 1e30 steps.
    damping = 1 - 4 * jnp.finfo(process.dtype).eps * jnp.ones((), process.dtype)
    passage = altered(chain.with_discount(damping), Changes(terminal=ends))
    equation = Correction(passage, rhs, jnp.bool_(False), jnp.int32(0))
    return known + equation.solve(tol * clock.shortest, 1_000_000).x
