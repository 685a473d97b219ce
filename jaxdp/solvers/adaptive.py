"""How `solve` chooses its method: from the rate at which sweeps shrink the residual.

1. Where long rows mix so well that a sweep gains a digit, value iteration needs only a few
   backups, and after the first it reads only the actions that could still be best.
2. Otherwise it is policy iteration that evaluates no more than pays: float32 sweeps of the policy's
   own rows shrink the residual twentyfold, or far more once the policy has settled.
3. If the policy has settled and sweeping on to the tolerance would cost more than a linear solve,
   that is used: LU for a small model, else BiCGStab. Each time BiCGStab loses to sweeps it waits
   twice as long, and LU stands in if the matrix fits.
4. While convergence is slow, ties go to each action in turn. News of a distant reward then spreads
   in every direction, and not just against the first action. A slow episodic model also restarts
   from a lower bound, where states without news stay exactly tied.
5. With many actions, several improvements that look only near the current action come before each
   full backup, until a sample of the states shows that they miss much.
"""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp import stepping
from jaxdp.arrays import Array
from jaxdp.axes import pytree
from jaxdp.bellman.backup import greedy
from jaxdp.bellman.bounds import ranges
from jaxdp.chains.linear import SMALL_STATES, bicgstab, run_if, solve_directly, sweep_in_pairs
from jaxdp.loop import Algorithm, Context, Progress, Settings
from jaxdp.models.base import MDP
from jaxdp.runtime.options import Options
from jaxdp.solution import Solution
from jaxdp.solvers import elimination, search
from jaxdp.solvers.policy_iteration import Improvement
from jaxdp.solvers.run import run
from jaxdp.solvers.undiscounted import Fastest
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import norm

_QUICK, _SLOW = 0.1, 0.9  # rates
_GLANCE, _SHALLOW, _DEEP = 1 / 4, 1 / 20, 1e-4  # by how much one evaluation shrinks the residual
_SHORT_RUN, _LONG_RUN = 32, 512  # sweeps between two improvements
_KRYLOV_STEPS = 32
_SEARCH_COST = 16  # the most that goes between two full backups, in backups
# The share of the possible gain that a search may miss. Unordered actions fail the first test.
# Later, the values on a grid have small bumps, which cost the search little.
_MISSED_AT_FIRST, _MISSED_LATER = 0.05, 0.5


def solve(mdp: MDP, **options: Unpack[Options]) -> Solution:
    """Solve v = max_a (r + γ P v) by the fastest route. Start here.

    Each member's method follows from how quickly it converges.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        **options: See `Options`.

    Returns:
        ``values[..., S]`` within ``error_bound[...]`` of v*, and a ``policy[..., S]`` that loses
        at most twice that.

    Examples:
        >>> solution = solve(jaxdp.problems.forest())
        >>> solution.values.round(3), solution.policy.tolist()
        (array([26.244, 29.484, 33.484]), [0, 0, 0])
    """
    return run(mdp, Adaptive(), options)


class Course(NamedTuple):
    current: Improvement
    rate: Array  # by which one sweep shrinks the residual
    run: Array  # the most sweeps before the next improvement
    settled: Array  # the last improvement added little to the residual
    turn: Array  # slow steps so far
    retry_at: Array  # the turn from which BiCGStab may try again
    searches: Array  # rule 5 has not been found wanting
    wants_krylov: Array = np.False_
    wants_lu: Array = np.False_
    solved: Array = np.False_  # one of the two has just evaluated the policy
    krylov_rate: Array = np.float32(1)  # of its last try, for the cost of one sweep


@pytree
class Adaptive(Algorithm):
    name = "solve"
    fits_kernel = True

    def prepare(self, process: Process, settings: Settings) -> Context:
        context = super().prepare(process.for_many_policies(), settings)
        if search.may_pay(process) and not process.constants.averaged:
            # Finding it would be one more pass over all pairs, to spare a few ulps.
            unknown = jnp.full((), np.inf, process.dtype)
            return context._replace(summary=context.summary._replace(largest_reward=unknown))
        return context

    def init(self, context: Context) -> Course:
        process, zero = context.process, np.int32(0)
        # The rate of a random chain with rows this long.
        rate = (1.1 / jnp.sqrt(jnp.float32(process.constants.terms))).clip(0.01, 0.7)
        guessed = search.may_pay(process) and context.settings.start is None
        first, searches = _guess(context) if guessed else (Improvement.first(context), np.True_)
        return Course(first, rate, _short_run(process), np.False_, zero, zero, searches)

    def needs_fallback(self, iterate: Course) -> Array:
        return iterate.wants_krylov | iterate.wants_lu

    def fallback(self, context: Context, iterate: Course) -> tuple[Course, Array]:
        cost = _linear_solve_cost(context.process, iterate)
        if context.process.num_states > SMALL_STATES:
            iterate = run_if(iterate.wants_krylov, lambda it: _try_krylov(context, it), iterate)
        if context.process.fits_densely:
            iterate = run_if(iterate.wants_lu, lambda it: _factorise(context, it), iterate)
        return iterate._replace(wants_krylov=np.False_, wants_lu=np.False_), cost

    def undiscounted(self) -> Algorithm:
        return Fastest()

    def step(self, context: Context, iterate: Course, target: Array) -> tuple[Course, Progress]:
        enough = _enough(context, target)

        def evaluate_and_improve() -> tuple[Course, Array]:
            steered, spent, aim = iterate, np.int32(0), enough
            if search.may_pay(context.process):
                steered, spent = _search(context, iterate)
                aim = _enough_for(context, steered)
            improved, sweeps = _sweep_and_improve(context, steered, aim)
            cost = jnp.float32(2 + (spent + sweeps) / _backup_cost(context.process))
            return _plan_linear_solve(context, improved, enough), cost

        def back_up_contenders() -> tuple[Course, Array]:
            current, rate, cost = elimination.eliminate(context, iterate.current)
            return iterate._replace(current=current, rate=rate), cost

        if elimination.may_pay(context.process):
            iterate, cost = lax.cond(
                iterate.rate < _QUICK, back_up_contenders, evaluate_and_improve
            )
        else:
            iterate, cost = evaluate_and_improve()
        return iterate, context.progress(iterate.current.proof, cost)

    def answer(self, context: Context, iterate: Course) -> dict[str, Array]:
        return iterate.current.answer(context)


def _enough(context: Context, target: Array) -> Array:
    """The residual that would prove the tolerance, with something to spare."""
    return 0.7 * target * context.process.constants.complement


def _enough_for(context: Context, iterate: Course) -> Array:
    """The same, for values that the loop has not judged yet."""
    proof = iterate.current.proof
    goal = context.settings.tolerance(proof.scale, proof.rounding, context.process.dtype)
    return _enough(context, jnp.maximum(goal - proof.rounding, proof.rounding / 8))


class Evaluation(NamedTuple):
    x: Array  # solves the policy's `Correction` in part
    before: Array  # the residual
    shrunk: Array  # by which factor
    rate: Array
    sweeps: Array


def _evaluate(context: Context, iterate: Course, enough: Array, depth: Array) -> Evaluation:
    """Rule 2."""
    process, closed, current = context.process, context.summary.closed, iterate.current
    before = jnp.maximum(current.residual(context), np.finfo(process.dtype).tiny)
    depth = jnp.where(enough / before > depth / 30, enough / before, depth)  # within reach
    wanted = jnp.where(iterate.solved, 1, _sweeps_to_shrink(depth, iterate.rate))
    pairs = stepping.whole_rounds(jnp.ceil(wanted.clip(1, iterate.run) / 2).astype(np.int32))

    equation = current.equation(context)
    rhs = (equation.rhs / before).astype(np.float32)  # near 1, whatever the values' scale
    x, previous = sweep_in_pairs(equation.operator(np.float32), rhs, pairs)
    shrunk = ranges(process, closed, x - previous)[0].size(closed)
    slowest = process.constants.discount.astype(np.float32).clip(0.01, 1 - 1e-6)
    rate = jnp.exp(jnp.log(shrunk) / (2 * pairs)).clip(0.01, slowest)
    rate = jnp.where(iterate.solved, iterate.rate, rate)
    return Evaluation(before * x, before, shrunk, rate, 2 * pairs)


def _advanced(context: Context, iterate: Course, done: Evaluation, current: Improvement) -> Course:
    after = current.residual(context)
    settled = after <= 3 * done.before * done.shrunk
    run = (iterate.run * jnp.where(settled, 2, 0.5)).clip(_short_run(context.process), _LONG_RUN)
    turn = iterate.turn + (after > done.before / 4)
    return iterate._replace(current=current, rate=done.rate, run=run, settled=settled, turn=turn)


def _sweep_and_improve(context: Context, iterate: Course, enough: Array) -> tuple[Course, Array]:
    """Rules 2 and 4. Also returns the number of sweeps."""
    process, current = context.process, iterate.current
    done = _evaluate(context, iterate, enough, jnp.where(iterate.settled, _DEEP, _SHALLOW))
    restart = (iterate.turn == 0) & (done.rate > _SLOW) & _may_restart(context, current)
    lowest = current.proof.change.low / process.constants.complement
    favoured = process.zero_terminal(
        jnp.full_like(current.policy, iterate.turn % process.num_actions)
    )
    current = current.after(context, jnp.where(restart, lowest, done.x), favoured)
    improved = _advanced(context, iterate, done, current)
    return improved._replace(turn=jnp.where(restart, 1, improved.turn)), done.sweeps


def _guess(context: Context) -> tuple[Improvement, Array]:
    """`Improvement.first` by rule 5, whose proof is void, and whether that rule is thorough."""
    process = context.process
    zeros, lowest = (jnp.zeros(process.num_states, x) for x in (process.dtype, np.int32))
    best, policy, first = search.nearby(process, zeros, lowest, np.int32(process.num_actions - 1))
    thorough = search.is_thorough(process, zeros, first, best, _MISSED_AT_FIRST)
    good = jnp.isfinite(best).all() & thorough
    best, policy = run_if(~good, lambda _: greedy(process, None), (best, policy))
    return Improvement.of(context, zeros, best, policy), thorough


def _search(context: Context, start: Course) -> tuple[Course, Array]:
    """Rule 5, and its cost in sweeps. The result's proof is void until a full backup follows."""
    process = context.process
    whole = np.int32(process.num_actions - 1)

    def promising(carry: tuple[Course, Array, Array]) -> Array:
        iterate, _, spent = carry
        planned = _plan_linear_solve(context, iterate, _enough_for(context, iterate))
        unfinished = iterate.current.residual(context) > _enough_for(context, iterate)
        lasting = iterate.run > 2 * _short_run(process)  # it has settled twice
        wanted = unfinished & ~(lasting & (planned.wants_krylov | planned.wants_lu))
        return iterate.searches & wanted & (spent < _SEARCH_COST * _backup_cost(process))

    def improve(carry: tuple[Course, Array, Array]) -> tuple[Course, Array, Array]:
        iterate, reach, spent = carry
        old, depth = iterate.current, jnp.where(iterate.settled, _SHALLOW, _GLANCE)
        done = _evaluate(context, iterate, _enough_for(context, iterate), depth)
        values = old.corrected(context, done.x)
        best, policy, first = search.nearby(process, values, old.policy, reach)
        iterate = _advanced(context, iterate, done, Improvement.of(context, values, best, policy))
        thorough = search.is_thorough(process, values, first, best, _MISSED_LATER)
        return (
            iterate._replace(searches=thorough | (reach < whole)),
            jnp.where(thorough, abs(policy - old.policy).max() + 1, whole),
            spent + done.sweeps + search.tries(reach),
        )

    iterate, _, spent = stepping.while_loop(promising, improve, (start, whole, np.int32(0)))
    return iterate, spent


def _plan_linear_solve(context: Context, iterate: Course, enough: Array) -> Course:
    """Rule 3."""
    process = context.process
    depth = jnp.maximum(enough / iterate.current.residual(context), 1e-9)
    remaining = (iterate.settled | iterate.solved) * _sweeps_to_shrink(depth, iterate.rate)
    # Sweeps slow down as their quick modes die out, and may by now be the losers.
    overtaken = iterate.krylov_rate < iterate.rate**1.5
    krylov_due = (process.num_states > SMALL_STATES) & (
        (iterate.turn >= iterate.retry_at) | overtaken
    )
    krylov_cost = _krylov_steps(process, iterate) * _krylov_step_cost(process)
    return iterate._replace(
        wants_krylov=krylov_due & (remaining > krylov_cost),
        wants_lu=process.fits_densely & ~krylov_due & (remaining > 2 * _lu_cost(process)),
        solved=np.False_,
    )


def _may_restart(context: Context, current: Improvement) -> Array:
    """Whether there are costs to pay until an end, and no start that the caller chose."""
    unguided = context.settings.start is None and context.process.num_actions > 1
    return unguided & ~context.summary.closed & (current.proof.change.low < 0)


def _factorise(context: Context, iterate: Course) -> Course:
    equation = iterate.current.equation(context)
    return _corrected(
        iterate, solve_directly(equation.matrix(), equation.rhs), equation.rhs, np.True_
    )


def _try_krylov(context: Context, iterate: Course) -> Course:
    process, equation = context.process, iterate.current.equation(context)
    apply, before = equation.operator(process.dtype), iterate.current.residual(context)
    x, steps = bicgstab(apply, equation.rhs, _DEEP * before, _krylov_steps(process, iterate))
    removed = x - apply(x)
    shrunk = jnp.float32(norm(equation.rhs - removed) / before)
    rate = shrunk ** jnp.float32(1 / (steps * _krylov_step_cost(process)))
    won = rate < iterate.rate
    retry_at, kept = (
        jnp.where(won, iterate.retry_at, 2 * iterate.turn + 2),
        won | (shrunk < _SHALLOW),
    )
    iterate = iterate._replace(retry_at=retry_at, krylov_rate=rate)
    return _corrected(iterate, jnp.where(kept, x, 0), jnp.where(kept, removed, 0), won)


def _corrected(iterate: Course, x: Array, removed: Array, solved: Array) -> Course:
    """With ``x`` added to the values, which takes ``removed`` off the policy's residual."""
    current = iterate.current
    current = current._replace(values=current.values + x, backed_up=current.backed_up + x - removed)
    return iterate._replace(current=current, solved=solved)


# What things cost, in sweeps of a policy's rows.


def _sweeps_to_shrink(factor: Array, rate: Array) -> Array:
    return jnp.log(factor.astype(np.float32)) / jnp.log(rate)


def _backup_cost(process: Process) -> Array:
    return jnp.float32(process.costs.backup / process.costs.propagation)


def _short_run(process: Process) -> Array:
    """The most that a policy is worth while it is still changing."""
    return jnp.minimum(6 * _backup_cost(process), _SHORT_RUN)


def _krylov_steps(process: Process, iterate: Course) -> Array:
    """More as slow steps pile up, because a restart forgets all; but within about a second."""
    most = jnp.maximum(3e7 / process.num_states, _KRYLOV_STEPS)
    return jnp.clip(jnp.float32(iterate.turn) ** 2 / 8, _KRYLOV_STEPS, most)


def _krylov_step_cost(process: Process) -> Array:
    """Two float64 products, and the vector operations around them."""
    return 4 + 6 * process.num_states / process.costs.propagation


def _lu_cost(process: Process) -> Array:
    """With the fixed cost of leaving the kernel."""
    return ((process.num_states + 30.0) ** 3 / 24 + 4e4) / process.costs.propagation


def _linear_solve_cost(process: Process, iterate: Course) -> Array:
    """This one in backups."""
    sweeps = iterate.wants_krylov * _krylov_steps(process, iterate) * _krylov_step_cost(process)
    return (sweeps + iterate.wants_lu * _lu_cost(process)) / _backup_cost(process)
