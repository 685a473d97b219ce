"""The one convergence loop: it owns counting, tolerances and failure."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp import stepping
from jaxdp.arrays import Array, DType, PyTree
from jaxdp.axes import axes, pytree
from jaxdp.bellman.backup import policy_backup
from jaxdp.bellman.bounds import Bracket, Summary, centred, ranges, summarise, unit_roundoff
from jaxdp.models.base import MDP
from jaxdp.solution import Solution, Status
from jaxdp.transitions.interface import cast
from jaxdp.transitions.process import Process


@pytree
class Settings:
    """What every solver is told."""

    tol: Array  # NaN asks for the default
    max_iterations: Array
    initial_values: Array | None = axes("S", default=None)
    #: Where a checkpoint left off, if only its values can be used.
    resumed_values: Array | None = axes("S", default=None)
    #: The error to accept relative to each state's own value, for the algorithms that prove one.
    rtol: Array | None = None

    @property
    def start(self) -> Array | None:
        return self.initial_values if self.resumed_values is None else self.resumed_values

    def tolerance(self, scale: Array, rounding: Array, dtype: DType) -> Array:
        """The caller's tolerance, or else the default."""
        default = default_tolerance(scale, rounding, dtype)
        return jnp.where(jnp.isnan(self.tol), default, self.tol).astype(scale.dtype)


def default_tolerance(scale: Array, rounding: Array, dtype: DType) -> Array:
    """A tolerance that follows tiny values down, and rounding up, as far as is still useful."""
    wide = dtype == np.float64
    aim, limit = (1e-6 * jnp.minimum(scale, 1), 1e-6) if wide else (1e-5 * scale, 1e-4)
    underflow = float(np.finfo(dtype).tiny) / unit_roundoff(dtype) ** 2
    return jnp.maximum(aim, jnp.minimum(2 * rounding, jnp.maximum(limit * scale, underflow)))


class Progress(NamedTuple):
    """What one step achieved. The answer is within ``error + rounding`` of the truth."""

    error: Array  # the part of the bound that more steps shrink; inf if nothing is proved
    rounding: Array  # the part that they do not
    scale: Array  # the answer's largest magnitude
    residual: Array  # finite for a valid model, and falling
    patience: Array  # steps without a new lowest residual that show a stall
    sweeps: Array | float = 1.0  # the step's cost, in backups
    verdict: Array | int = Status.RUNNING  # an end that the algorithm decides itself


class Context(NamedTuple):
    """What most algorithms keep from step to step."""

    process: Process
    summary: Summary
    settings: Settings

    def start(self, centre: bool = True) -> Array:
        """The values to start from; zeros unless the caller gave some."""
        process, closed, values = self.process, self.summary.closed, self.settings.start
        if values is None:
            return jnp.zeros(process.num_states, process.dtype)
        values = process.zero_terminal(values)
        if not centre:
            return values
        return centred(process, closed, values, *ranges(process, closed, values))

    def progress(self, proof: Bracket, sweeps: Array | float = 1.0) -> Progress:
        # In exact arithmetic the residual falls within this many steps of any method here.
        patience = 20 + 16 / self.process.constants.complement
        residual = proof.change.radius
        return Progress(proof.error, proof.rounding, proof.scale, residual, patience, sweeps)


class Algorithm(abc.ABC):
    """A method for one MDP, as a `pytree` whose fields are its own arguments."""

    #: What users call it. With the fields, it tells one checkpoint from another.
    name: ClassVar[str]
    #: False if only the algorithm's own verdict counts as convergence.
    stops_on_tolerance: Any = True
    #: Whether all but `fallback` is free of scatters, sorts and library calls.
    fits_kernel: Any = False
    #: Whether unreachable copies of a state, and forbidden actions, leave its answer as it is.
    may_pad: Any = True
    #: Why the answer cannot be differentiated, and the remedy.
    lacks_derivative: Any = None

    def prepare(self, process: Process, settings: Settings) -> Any:
        """The context: what stays the same from step to step, and is never stored."""
        return Context(process, summarise(process), settings)

    @abc.abstractmethod
    def init(self, context: Any) -> Any:
        """The first iterate, a pytree of arrays."""

    @abc.abstractmethod
    def step(self, context: Any, iterate: PyTree, target: Array) -> tuple[Any, Progress]:
        """The next iterate. ``target`` is the ``error`` that would be enough, 0 if unknown."""

    @abc.abstractmethod
    def answer(self, context: Any, iterate: PyTree) -> dict[str, Array]:
        """``values``, ``policy`` and any optional fields of the `Solution`."""

    def needs_fallback(self, iterate: PyTree) -> Array | None:
        """Whether `fallback` must come before the next step; None if there is no such thing."""
        return None

    def fallback(self, context: Any, iterate: PyTree) -> tuple[Any, Array]:
        """Rare and heavy work, which is compiled only once a member asks for it, and its cost."""
        raise NotImplementedError

    def undiscounted(self) -> "Algorithm | None":
        """What stands in for members with γ = 1, with the same fields in its answer."""
        return None

    @property
    def may_widen(self) -> bool:
        """Whether a float32 member that rounding stops should be solved again in float64."""
        return self.stops_on_tolerance

    def fixed_point_map(self, process: Process, values: Array, policy: Array) -> Array:
        """``[S]``: the T in v = T(v). The best action stays best under a small change."""
        return policy_backup(process, values, policy)

    def derived(self, process: Process, values: Array) -> dict[str, Array]:
        """The other fields of the answer that have a derivative, given the values."""
        return {}


@pytree
class Problem:
    """All that a call asks about a model."""

    algorithm: Algorithm
    settings: Settings


class State(NamedTuple):
    iterate: PyTree
    status: Array
    iterations: Array
    error_bound: Array
    target: Array
    least_scale: Array
    lowest_residual: Array
    lowest_at: Array


@dataclasses.dataclass(frozen=True)
class Run:
    """An algorithm at work on one MDP. ``dtype`` is the answer's, at most the process's."""

    algorithm: Algorithm
    process: Process
    context: Any
    settings: Settings
    dtype: DType

    @classmethod
    def of(cls, algorithm: Algorithm, process: Process, settings: Settings, dtype: DType) -> "Run":
        return cls(algorithm, process, algorithm.prepare(process, settings), settings, dtype)

    def start(self) -> State:
        zero, infinity = (np.array(x, self.process.dtype) for x in (0, np.inf))
        iterate, count = self.algorithm.init(self.context), np.int32(0)
        return State(
            iterate, np.int32(Status.RUNNING), count, infinity, zero, zero, infinity, count
        )

    def advance(self, state: State, budget: Array) -> tuple[State, Array]:
        """Step until the end, a fallback or ``budget`` backups. Also returns what is left."""

        def unfinished(carry: tuple[State, Array]) -> Array:
            going = (carry[0].status == Status.RUNNING) & (carry[1] > 0)
            paused = self.algorithm.needs_fallback(carry[0].iterate)
            return going if paused is None else going & ~paused

        def step(carry: tuple[State, Array]) -> tuple[State, Array]:
            state, left = carry
            iterate, progress = self.algorithm.step(self.context, state.iterate, state.target)
            return self._judge(state, iterate, progress), left - jnp.float32(progress.sweeps)

        return stepping.while_loop(unfinished, step, (state, budget))

    def with_fallbacks(self, advance: Any, state: State, budget: Array) -> tuple[State, Array]:
        """``advance(state, budget)``, again after each fallback that it stops for."""
        if self.algorithm.needs_fallback(state.iterate) is None:
            return advance(state, budget)

        def stretch(carry: tuple[State, Array]) -> tuple[State, Array]:
            iterate, cost = self.algorithm.fallback(self.context, carry[0].iterate)
            # One step always follows, so that the bound is that of the new iterate.
            left = jnp.maximum(carry[1] - jnp.float32(cost), 1e-6)
            return advance(carry[0]._replace(iterate=iterate), left)

        return stepping.while_loop(
            lambda carry: (carry[0].status == Status.RUNNING) & (carry[1] > 0),
            stretch,
            (state, budget),
        )

    def finish(self, state: State) -> Solution:
        fields: dict[str, Any] = self.algorithm.answer(self.context, state.iterate)
        bound = state.error_bound
        if "error_bound" in fields:  # for states that the tolerance does not apply to
            margins = self._with_margins(fields["error_bound"], 0, abs(fields["values"]).max())
            bound = jnp.fmax(bound, sum(margins))
        fields = {"iterations": state.iterations, **fields, "error_bound": bound}
        for name, field in fields.items():
            if jnp.issubdtype(field.dtype, jnp.floating):
                fields[name] = field.astype(self.dtype)
        return Solution(**fields, converged=state.status == Status.CONVERGED, status=state.status)

    def _with_margins(self, error: Array, rounding: Any, scale: Array) -> tuple[Array, Array]:
        """Forming the answer and the bound themselves rounds a few more times."""
        unit, tiny = unit_roundoff(self.dtype), float(np.finfo(self.dtype).tiny)
        return error * (1 + 16 * unit), rounding * (1 + 16 * unit) + 2 * unit * scale + 4 * tiny

    def _judge(self, state: State, iterate: PyTree, progress: Progress) -> State:
        unit = unit_roundoff(self.dtype)
        error, rounding = self._with_margins(progress.error, progress.rounding, progress.scale)
        bound = error + rounding

        # Without a least scale, values that tend to 0 would chase their tolerance for ever.
        least_scale = jnp.where(state.iterations == 0, unit * progress.residual, state.least_scale)
        scale = jnp.maximum(progress.scale - bound, least_scale)
        tolerance = self.settings.tolerance(scale, rounding, self.dtype)

        iterations = state.iterations + 1
        lower = progress.residual < state.lowest_residual
        lowest_at = jnp.where(lower, iterations, state.lowest_at)
        outcomes = {
            Status.MAX_ITERATIONS: iterations >= self.settings.max_iterations,
            Status.STALLED: iterations - lowest_at > progress.patience,
        }
        if self.algorithm.stops_on_tolerance:
            outcomes[Status.STALLED] |= (rounding >= tolerance) & (error <= rounding / 4)
            outcomes[Status.CONVERGED] = bound <= tolerance
        status = np.int32(Status.RUNNING)
        for outcome, applies in outcomes.items():
            status = lax.select(applies, np.int32(outcome), status)
        if progress.verdict is not Status.RUNNING:
            verdict = jnp.int32(progress.verdict)
            status = jnp.where(verdict == Status.RUNNING, status, verdict)
        valid = jnp.isfinite(progress.residual) & (progress.scale <= np.finfo(self.dtype).max)
        target = jnp.maximum(tolerance - rounding, rounding / 8)
        return State(
            iterate,
            lax.select(valid, status, np.int32(Status.INVALID)),
            iterations,
            jnp.where(valid & ~jnp.isnan(bound), bound, np.inf),
            jnp.where(target < np.inf, target, 0),
            least_scale,
            jnp.minimum(progress.residual, state.lowest_residual),
            lowest_at,
        )


def run_to_end(algorithm: Algorithm, process: Process, settings: Settings) -> Solution:
    run = Run.of(algorithm, process, settings, process.dtype)
    return run.finish(run.with_fallbacks(run.advance, run.start(), np.float32(np.inf))[0])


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
                advance = stepping.as_one_kernel(advance) if self.small else advance
                advance = functools.partial(run.with_fallbacks, advance)
            state, left = advance(state, budget)
            return (
                jax.tree.leaves(state) if self.keeps_state else None,
                run.finish(state),
                budget - left,
            )
