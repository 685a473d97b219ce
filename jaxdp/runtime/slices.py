"""One member's solve as compiled work: a slice that the host repeats, or all of it in one go."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp import stepping
from jaxdp.arrays import Array
from jaxdp.chains.linear import run_if
from jaxdp.loop import Problem, Run
from jaxdp.models.base import MDP
from jaxdp.runtime import tuning
from jaxdp.runtime.kernel import as_one_kernel
from jaxdp.solution import Solution, Status
from jaxdp.transitions.interface import cast

#: How a float32 solve ends if float64 may do better.
WIDENED_AFTER = Status.STALLED, Status.INVALID


class Stage(NamedTuple):
    """Which of a problem's programs a member needs. Each is compiled only if some member does."""

    undiscounted: bool = False
    widened: bool = False  # a float32 member in float64, which rounds less


def fits_kernel(mdp: MDP, problem: Problem) -> bool:
    """Whether a member is so small that dispatching each operation would take most of the time."""
    storage = mdp.transition_storage
    return storage is not None and storage.fits_kernel and problem.algorithm.fits_kernel


@dataclasses.dataclass(frozen=True)
class Slice:
    """Work worth about ``budget`` backups, from ``state`` or else from the start.

    Returns the new state as a list of arrays, the solution so far and the work done.
    """

    stage: Stage = Stage()  # noqa: RUF009
    #: Without fallbacks, a member that needs one stops and waits for a slice that has them.
    fallbacks: bool = True
    #: Small members nearly always end in their first slice, and sooner if it returns no state.
    keeps_state: bool = True
    small: bool = False  # as in `fits_kernel`, on a CPU
    light: stepping.Light = stepping.Light()  # noqa: RUF009

    @property
    def is_kernel(self) -> bool:
        return self.small and not self.fallbacks

    def __call__(
        self, mdp: MDP, problem: Problem, saved: list[Array] | None, budget: Array
    ) -> tuple[list[Array] | None, Solution, Array]:
        dtype = mdp.dtype
        if self.stage.widened:
            mdp, problem = mdp.widened(), cast(problem, np.float64)
        algorithm = problem.algorithm
        if self.stage.undiscounted:
            algorithm = algorithm.undiscounted() or algorithm
        with stepping.in_rounds(self.light):
            run = Run.of(algorithm, mdp.process(), problem.settings, dtype)
            if saved is None:
                state = run.start()
            else:
                state = jax.tree.unflatten(jax.tree.structure(jax.eval_shape(run.start)), saved)

            advance: Any = run.advance
            if self.fallbacks:
                advance = as_one_kernel(advance) if self.small else advance
                advance = functools.partial(run.with_fallbacks, advance)
            state, left = advance(state, budget)
            return (
                jax.tree.leaves(state) if self.keeps_state else None,
                run.finish(state),
                budget - left,
            )


@dataclasses.dataclass(frozen=True)
class Whole:
    """Every stage that a member may need, for a caller's ``jit``, where no host can step in."""

    small: bool
    light: stepping.Light

    def __call__(self, mdp: MDP, problem: Problem) -> Solution:
        def solve(stage: Stage, wanted: Any) -> Solution:
            small = self.small and stage == Stage()
            work = Slice(stage, True, False, small, self.light)
            # Under vmap every member runs each stage that any member needs, if only for no steps.
            return work(mdp, problem, None, jnp.where(wanted, np.float32(np.inf), np.float32(0)))[1]

        def at_any_discount(widened: bool, wanted: Any) -> Solution:
            if not mdp.maybe_undiscounted or problem.algorithm.undiscounted() is None:
                return solve(Stage(False, widened), wanted)
            is_one = mdp._complement == 0
            solution = solve(Stage(False, widened), wanted & ~is_one)
            wanted &= is_one
            return run_if(wanted, lambda _: solve(Stage(True, widened), wanted), solution)

        solution = at_any_discount(False, np.True_)
        if mdp.dtype != np.float32 or not problem.algorithm.may_widen:
            return solution
        stuck = (solution.status == WIDENED_AFTER[0]) | (solution.status == WIDENED_AFTER[1])
        return run_if(stuck, lambda _: at_any_discount(True, stuck), solution)


class Pace:
    """How many sweeps of one member take a second: at first a guess, then as measured."""

    def __init__(self, guess: float, num_states: int) -> None:
        self._rate, self._measured = guess, False
        # Each slice also touches fresh memory for all its vectors, which a long one must outweigh.
        self._seconds = tuning.SLICE_SECONDS * (1 + min(num_states / 1e6, 1))

    def sweeps(self, members: int, remaining: float) -> float:
        """The next slice of a group of ``members``, which may take ``remaining`` seconds."""
        rate = self._rate / members
        usual = min(max(rate * self._seconds, tuning.LEAST_SWEEPS), tuning.MOST_SWEEPS)
        return min(usual, rate * remaining / (1.5 if self._measured else 8))

    def observe(self, done: float, allowed: float, seconds: float) -> None:
        """The time may include compiling, so it only limits the rate from both sides."""
        if math.isfinite(allowed) and seconds > 0:
            self._rate = min(max(self._rate, done / seconds), max(done, allowed) / seconds)
            self._measured |= done >= allowed / 2
