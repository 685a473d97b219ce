"""How `solve` chooses its method: policy iteration that evaluates no more than pays.

1. A policy is evaluated by float32 sweeps of its own rows. The rate seen so far says how many will
   shrink the residual twentyfold, or far more once the policy has settled.
2. If the policy has settled and sweeping on to the tolerance would cost more than a linear solve,
   that is used: LU for a small model, else BiCGStab. Each time BiCGStab loses to sweeps it waits
   twice as long, and LU stands in if the matrix fits.
3. While convergence is slow, ties go to each action in turn. News of a distant reward then spreads
   in every direction, and not just against the first action. A slow episodic model also restarts
   from a lower bound, where states without news stay exactly tied.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp.bellman.bounds import ranges
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
from jaxdp.solvers.discounted import Context, Discounted
from jaxdp.solvers.linear import bicgstab, norm, sweep_in_pairs, when
from jaxdp.solvers.loop import Arguments, Light, Progress
from jaxdp.solvers.policy_iteration import Correction, Improvement

_SHALLOW, _DEEP = 1 / 20, 1e-4
_SHORT_RUN, _LONG_RUN = 32, 512  # sweeps between two improvements
_SMALL = 256  # states
_KRYLOV_STEPS = 32


class Iterate(NamedTuple):
    current: Improvement
    rate: Array  # by which one sweep shrinks the residual
    run: Array  # the most sweeps before the next improvement
    settled: Array  # the last improvement added little to the residual
    turn: Array  # slow steps so far
    retry_at: Array  # the turn from which BiCGStab may try again
    wants_krylov: Array
    wants_lu: Array
    solved: Array  # one of the two has just evaluated the policy


def _short_run(process: Process) -> Array:
    """The most sweeps for a policy that is still changing: the cost of a few improvements."""
    return jnp.minimum(jnp.float32(6 * process.costs.backup / process.costs.propagation), _SHORT_RUN)


def _krylov_steps(process: Process, iterate: Iterate) -> Array:
    """More as slow steps pile up, because a restart forgets all; but within about a second."""
    most = jnp.maximum(3e7 / process.num_states, _KRYLOV_STEPS)
    return jnp.clip(jnp.float32(iterate.turn) ** 2 / 8, _KRYLOV_STEPS, most)


def _krylov_step_cost(process: Process) -> Array:
    """In sweeps: two float64 products, and the vector operations around them."""
    return 4 + 6 * process.num_states / process.costs.propagation


def _lu_cost(process: Process) -> Array:
    """In sweeps, with the fixed cost of leaving the kernel."""
    return ((process.num_states + 30.0) ** 3 / 24 + 4e4) / process.costs.propagation


@dataclasses.dataclass(frozen=True)
class Adaptive(Discounted, Light):
    light_throughout = True

    def prepare(self, process: Process, arguments: Arguments) -> Context:
        return super().prepare(process.for_many_policies(), arguments)

    def init(self, context: Context) -> Iterate:
        # The rate of a random chain with rows this long.
        rate = (1.1 / jnp.sqrt(context.process.constants.terms.astype(np.float32))).clip(0.01, 0.7)
        run, zero, no = _short_run(context.process), np.int32(0), np.False_
        return Iterate(Improvement.first(context), rate, run, no, zero, zero, no, no, no)

    def needs_heavy_step(self, iterate: Iterate) -> Array:
        return iterate.wants_krylov | iterate.wants_lu

    def heavy_step(self, context: Context, iterate: Iterate) -> Iterate:
        if context.process.num_states > _SMALL:
            iterate = when(iterate.wants_krylov, lambda it: _try_krylov(context, it), iterate)
        if context.process.fits_densely:
            iterate = when(iterate.wants_lu, lambda it: _factorise(context, it), iterate)
        return iterate

    def light_step(
        self, context: Context, iterate: Iterate, target: Array
    ) -> tuple[Iterate, Progress]:
        process, current = context.process, iterate.current
        enough = 0.7 * target * process.constants.complement
        before = jnp.maximum(current.residual(context), np.finfo(process.dtype).tiny)

        depth = jnp.where(iterate.settled, _DEEP, _SHALLOW)
        depth = jnp.where(enough / before > depth / 30, enough / before, depth)  # within reach
        wanted = jnp.where(iterate.solved, 1, _sweeps_to_shrink(depth, iterate.rate))
        pairs = jnp.ceil(wanted.clip(1, iterate.run) / 2).astype(np.int32)
        equation = Correction.of(context, current)
        rhs = (equation.rhs / before).astype(np.float32)  # near 1, whatever the values' scale
        x, previous = sweep_in_pairs(equation.operator(np.float32), rhs, pairs)
        (step,) = ranges(process, context.outline.closed, x - previous)
        shrunk = jnp.where(context.outline.closed, step.radius, step.magnitude)
        slowest = process.constants.discount.astype(np.float32).clip(0.01, 1 - 1e-6)
        rate = jnp.exp(jnp.log(shrunk) / (2 * pairs)).clip(0.01, slowest)
        rate = jnp.where(iterate.solved, iterate.rate, rate)

        restart = (iterate.turn == 0) & (rate > 0.9) & _may_restart(context, current)
        lowest = current.proof.change.low / process.constants.complement
        favoured = process.pinned(jnp.full_like(current.policy, iterate.turn % process.num_actions))
        current = current.after(context, jnp.where(restart, lowest, before * x), favoured)
        after = current.residual(context)
        turn = iterate.turn + (restart | (after > before / 4))
        settled = after <= 3 * before * shrunk
        run = (iterate.run * jnp.where(settled, 2, 0.5)).clip(_short_run(process), _LONG_RUN)

        remaining = _sweeps_to_shrink(jnp.maximum(enough / after, 1e-9), rate)
        remaining = jnp.where(settled | iterate.solved, remaining, 0)
        krylov_cost = _krylov_steps(process, iterate) * _krylov_step_cost(process)
        krylov_due = (process.num_states > _SMALL) & (turn >= iterate.retry_at)
        krylov = krylov_due & (remaining > krylov_cost)
        lu = process.fits_densely & ~krylov_due & (remaining > 2 * _lu_cost(process))

        sweeps = 2 * pairs + iterate.wants_krylov * krylov_cost
        sweeps += iterate.wants_lu * _lu_cost(process)
        iterate = Iterate(
            current, rate, run, settled, turn, iterate.retry_at, krylov, lu, np.False_
        )
        sweeps *= process.costs.propagation / process.costs.backup
        return iterate, context.progress(current.proof, 2 + sweeps)

    def answer(self, context: Context, iterate: Iterate) -> dict[str, Array]:
        return iterate.current.answer(context)


def _may_restart(context: Context, current: Improvement) -> Array:
    """Whether there are costs to pay until an end, and no start that the caller chose."""
    unguided = "initial_values" not in context.arguments and context.process.num_actions > 1
    return unguided & ~context.outline.closed & (current.proof.change.low < 0)


def _sweeps_to_shrink(factor: Array, rate: Array) -> Array:
    return jnp.log(factor.astype(np.float32)) / jnp.log(rate)


def _corrected(iterate: Iterate, x: Array, removed: Array, solved: Array) -> Iterate:
    """With ``x`` added to the values, which takes ``removed`` off the policy's residual."""
    current = iterate.current
    current = current._replace(values=current.values + x, backed_up=current.backed_up + x - removed)
    return iterate._replace(current=current, solved=solved)


def _factorise(context: Context, iterate: Iterate) -> Iterate:
    equation = Correction.of(context, iterate.current)
    return _corrected(iterate, equation.solve_directly(), equation.rhs, np.True_)


def _try_krylov(context: Context, iterate: Iterate) -> Iterate:
    process, equation = context.process, Correction.of(context, iterate.current)
    apply, before = equation.operator(process.dtype), iterate.current.residual(context)
    x, steps = bicgstab(apply, equation.rhs, _DEEP * before, _krylov_steps(process, iterate))
    removed = x - apply(x)
    by_sweeps = before * iterate.rate ** (steps * _krylov_step_cost(process))
    won = norm(equation.rhs - removed) < by_sweeps
    iterate = iterate._replace(retry_at=jnp.where(won, iterate.retry_at, 2 * iterate.turn + 2))
    return _corrected(iterate, jnp.where(won, x, 0), jnp.where(won, removed, 0), won)
