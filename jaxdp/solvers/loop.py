"""The one convergence loop: it owns counting, tolerances and failure."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.bellman.backup import following
from jaxdp.bellman.bounds import unit_roundoff
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
from jaxdp.models.reductions import as_one_kernel
from jaxdp.solvers.solution import Solution, Status

# One member's traced settings. All algorithms get "tol" (NaN for the default) and
# "max_iterations"; "policy", if there, is followed instead of optimising, and "unrestricted" is
# then the process with all its actions.
Arguments = dict[str, Any]


class Progress(NamedTuple):
    """What one step achieved. The answer is within ``error + rounding`` of the truth."""

    error: Array  # the part of the bound that more steps shrink; inf if nothing is proved
    rounding: Array  # the part that they do not
    scale: Array  # the answer's largest magnitude
    residual: Array  # finite for a valid model, and falling
    patience: Array  # steps without a new lowest residual that show a stall
    sweeps: Array | float = 1.0  # the step's cost, in backups
    verdict: Array | int = Status.RUNNING  # an end that the algorithm decides itself


class Algorithm(abc.ABC):
    """A method for one MDP. Subclasses are frozen dataclasses, whose fields are static."""

    @property
    def stops_on_tolerance(self) -> bool:
        """False if only the algorithm's own verdict counts as convergence."""
        return True

    @abc.abstractmethod
    def prepare(self, process: Process, arguments: Arguments) -> Any:
        """The context: what stays the same from step to step, and is never stored."""

    @abc.abstractmethod
    def init(self, context: Any) -> Any:
        """The first iterate, a pytree of arrays."""

    @abc.abstractmethod
    def step(self, context: Any, iterate: Any, target: Array) -> tuple[Any, Progress]:
        """The next iterate. ``target`` is the ``error`` that would be enough, 0 if unknown."""

    @abc.abstractmethod
    def answer(self, context: Any, iterate: Any) -> dict[str, Array]:
        """``values``, ``policy`` and any optional fields of the `Solution`."""


class Light(Algorithm):
    """An algorithm whose steps, on a small model, can run back to back in one CPU kernel.

    What cannot be in a kernel, such as an LU factorisation, goes into an occasional `heavy_step`.
    """

    #: Whether `prepare`, `init` and `answer` fit in a kernel too, and the first step is light.
    light_throughout: ClassVar[bool] = False

    @abc.abstractmethod
    def light_step(self, context: Any, iterate: Any, target: Array) -> tuple[Any, Progress]: ...

    def needs_heavy_step(self, iterate: Any) -> Array:
        return np.False_

    def heavy_step(self, context: Any, iterate: Any) -> Any:
        """Comes before a light step, and does nothing unless it is needed."""
        return iterate

    def step(self, context: Any, iterate: Any, target: Array) -> tuple[Any, Progress]:
        return self.light_step(context, self.heavy_step(context, iterate), target)


class State(NamedTuple):
    iterate: Any
    status: Array
    iterations: Array
    error_bound: Array
    target: Array
    least_scale: Array
    lowest_residual: Array
    lowest_at: Array


def default_tolerance(scale: Array, rounding: Array, dtype: Any) -> Array:
    """A tolerance that follows tiny values down, and rounding up, as far as is still useful."""
    aim, limit = (
        (1e-6 * jnp.minimum(scale, 1), 1e-6) if dtype == np.float64 else (1e-5 * scale, 1e-4)
    )
    return jnp.maximum(aim, jnp.minimum(2 * rounding, limit * scale))


def tolerance_for(arguments: Arguments, scale: Array, rounding: Array, dtype: Any) -> Array:
    """The caller's tolerance, or else the default."""
    default = default_tolerance(scale, rounding, dtype)
    return jnp.where(jnp.isnan(arguments["tol"]), default, arguments["tol"]).astype(scale.dtype)


def _unfinished(carry: tuple) -> Array:
    """Of a state and the sweeps that are left."""
    return (carry[0].status == Status.RUNNING) & (carry[1] > 0)


@dataclasses.dataclass(frozen=True)
class Run:
    """An algorithm at work on one MDP. ``dtype`` is the answer's, at most the process's."""

    algorithm: Algorithm
    process: Process
    context: Any
    arguments: Arguments
    dtype: Any

    @classmethod
    def of(cls, algorithm: Algorithm, process: Process, arguments: Arguments, dtype: Any) -> "Run":
        if "policy" in arguments:
            arguments = {**arguments, "unrestricted": process}
            process = following(process, arguments["policy"])
        return cls(algorithm, process, algorithm.prepare(process, arguments), arguments, dtype)

    def start(self) -> State:
        zero, infinity = (jnp.full((), x, self.process.dtype) for x in (0, np.inf))
        iterate, count = self.algorithm.init(self.context), jnp.int32(0)
        return State(
            iterate, jnp.int32(Status.RUNNING), count, infinity, zero, zero, infinity, count
        )

    def step(self, state: State, part: Callable | None = None) -> tuple[State, Array]:
        """One step, and what it cost in backups."""
        iterate, progress = (part or self.algorithm.step)(self.context, state.iterate, state.target)
        return self._judge(state, iterate, progress), jnp.float32(progress.sweeps)

    def advance(self, state: State, sweeps: Array | float = np.inf) -> State:
        """Step until the end, or until the work of about ``sweeps`` backups is done."""
        algorithm = self.algorithm

        def one_step(carry: tuple[State, Array]) -> tuple[State, Array]:
            state, cost = self.step(carry[0])
            return state, carry[1] - cost

        def stretch(carry: tuple[State, Array]) -> tuple[State, Array]:
            iterate = cast(Light, algorithm).heavy_step(self.context, carry[0].iterate)
            return as_one_kernel(self.light_steps)(carry[0]._replace(iterate=iterate), carry[1])

        body = (
            stretch if isinstance(algorithm, Light) and self.process.fits_one_kernel else one_step
        )
        return lax.while_loop(_unfinished, body, (state, jnp.float32(sweeps)))[0]

    def light_steps(self, state: State, left: Array) -> tuple[State, Array]:
        """Until a heavy step is needed, or the budget is spent; also returns what is left of it."""
        algorithm = cast(Light, self.algorithm)

        def step(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
            state, cost = self.step(carry[0], algorithm.light_step)
            return state, carry[1] - cost, algorithm.needs_heavy_step(state.iterate)

        return lax.while_loop(lambda c: _unfinished(c) & ~c[2], step, (state, left, np.False_))[:2]

    def finish(self, state: State) -> Solution:
        fields = self.algorithm.answer(self.context, state.iterate)
        if "policy" in self.arguments:
            fields["policy"] = self.arguments["policy"]
        bound = state.error_bound
        if "error_bound" in fields:  # for states that the tolerance does not apply to
            margins = self._with_margins(fields["error_bound"], 0, abs(fields["values"]).max())
            bound = jnp.fmax(bound, sum(margins))
        fields["error_bound"] = bound
        for name, field in fields.items():
            if jnp.issubdtype(field.dtype, jnp.floating):
                fields[name] = field.astype(self.dtype)
        return Solution(
            **fields,
            iterations=state.iterations,
            converged=state.status == Status.CONVERGED,
            status=state.status,
        )

    def _with_margins(self, error: Array, rounding: Array, scale: Array) -> tuple[Array, Array]:
        """Forming the answer and the bound themselves rounds a few more times."""
        unit = unit_roundoff(self.dtype)
        return error * (1 + 16 * unit), rounding * (1 + 16 * unit) + 2 * unit * scale

    def _judge(self, state: State, iterate: Any, progress: Progress) -> State:
        unit = unit_roundoff(self.dtype)
        error, rounding = self._with_margins(progress.error, progress.rounding, progress.scale)
        bound = error + rounding

        # Without a least scale, values that tend to 0 would chase their tolerance for ever.
        least_scale = jnp.where(state.iterations == 0, unit * progress.residual, state.least_scale)
        scale = jnp.maximum(progress.scale - bound, least_scale)
        tolerance = tolerance_for(self.arguments, scale, rounding, self.dtype)

        iterations = state.iterations + 1
        lower = progress.residual < state.lowest_residual
        lowest_at = jnp.where(lower, iterations, state.lowest_at)
        outcomes = {
            Status.MAX_ITERATIONS: iterations >= self.arguments["max_iterations"],
            Status.STALLED: iterations - lowest_at > progress.patience,
        }
        if self.algorithm.stops_on_tolerance:
            outcomes[Status.STALLED] |= (rounding >= tolerance) & (error <= rounding / 4)
            outcomes[Status.CONVERGED] = bound <= tolerance
        status = jnp.int32(Status.RUNNING)
        for outcome, applies in outcomes.items():
            status = jnp.where(applies, np.int32(outcome), status)
        verdict = jnp.int32(progress.verdict)
        status = jnp.where(verdict == Status.RUNNING, status, verdict)
        valid = jnp.isfinite(progress.residual) & (progress.scale <= np.finfo(self.dtype).max)
        return State(
            iterate,
            jnp.where(valid, status, np.int32(Status.INVALID)),
            iterations,
            jnp.where(valid & ~jnp.isnan(bound), bound, np.inf),
            jnp.nan_to_num(jnp.maximum(tolerance - rounding, rounding / 8), posinf=0),
            least_scale,
            jnp.minimum(progress.residual, state.lowest_residual),
            lowest_at,
        )


def run_to_end(
    algorithm: Algorithm, process: Process, arguments: Arguments, dtype: Any
) -> Solution:
    run = Run.of(algorithm, process, arguments, dtype)
    return run.finish(run.advance(run.start()))


def can_attempt(algorithm: Algorithm, process: Process) -> bool:
    return isinstance(algorithm, Light) and algorithm.light_throughout and process.fits_one_kernel


def attempt(
    algorithm: Algorithm, process: Process, arguments: Arguments, sweeps: Array
) -> Solution:
    """A whole run by light steps. It is left RUNNING if it needs a heavy one or more sweeps."""
    run = Run.of(algorithm, process, arguments, process.dtype)
    return run.finish(run.light_steps(run.start(), sweeps)[0])
