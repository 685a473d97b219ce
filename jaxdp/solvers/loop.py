"""The one convergence loop: it owns counting, tolerances and failure."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.bellman.backup import following
from jaxdp.bellman.bounds import unit_roundoff
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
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


@dataclasses.dataclass(frozen=True)
class Run:
    """An algorithm at work on one MDP. ``dtype`` is the answer's, at most the process's."""

    algorithm: Algorithm
    context: Any
    arguments: Arguments
    dtype: Any
    working_dtype: Any

    @classmethod
    def of(cls, algorithm: Algorithm, process: Process, arguments: Arguments, dtype: Any) -> "Run":
        if "policy" in arguments:
            arguments = {**arguments, "unrestricted": process}
            process = following(process, arguments["policy"])
        return cls(
            algorithm, algorithm.prepare(process, arguments), arguments, dtype, process.dtype
        )

    def start(self) -> State:
        zero, infinity = (jnp.full((), x, self.working_dtype) for x in (0, np.inf))
        iterate, count = self.algorithm.init(self.context), jnp.int32(0)
        return State(
            iterate, jnp.int32(Status.RUNNING), count, infinity, zero, zero, infinity, count
        )

    def step(self, state: State) -> tuple[State, Array]:
        """One step, and what it cost in backups."""
        iterate, progress = self.algorithm.step(self.context, state.iterate, state.target)
        return self._judge(state, iterate, progress), jnp.float32(progress.sweeps)

    def advance(self, state: State, sweeps: Array | float = np.inf) -> State:
        """Step until the end, or until the work of about ``sweeps`` backups is done."""

        def unfinished(carry: tuple[State, Array]) -> Array:
            return (carry[0].status == Status.RUNNING) & (carry[1] < sweeps)

        def step(carry: tuple[State, Array]) -> tuple[State, Array]:
            state, spent = self.step(carry[0])
            return state, carry[1] + spent

        return lax.while_loop(unfinished, step, (state, jnp.float32(0)))[0]

    def finish(self, state: State) -> Solution:
        fields = self.algorithm.answer(self.context, state.iterate)
        if "policy" in self.arguments:
            fields["policy"] = self.arguments["policy"]
        fields.setdefault("error_bound", state.error_bound)
        for name, field in fields.items():
            if jnp.issubdtype(field.dtype, jnp.floating):
                fields[name] = field.astype(self.dtype)
        return Solution(
            **fields,
            iterations=state.iterations,
            converged=state.status == Status.CONVERGED,
            status=state.status,
        )

    def _judge(self, state: State, iterate: Any, progress: Progress) -> State:
        unit = unit_roundoff(self.dtype)
        # Forming the answer and the bound themselves rounds a few more times.
        error = progress.error * (1 + 16 * unit)
        rounding = progress.rounding * (1 + 16 * unit) + 2 * unit * progress.scale
        bound = error + rounding

        # Without a least scale, values that tend to 0 would chase their tolerance for ever.
        least_scale = jnp.where(state.iterations == 0, unit * progress.residual, state.least_scale)
        scale = jnp.maximum(progress.scale - bound, least_scale)
        tolerance = self.arguments["tol"]
        default = default_tolerance(scale, rounding, self.dtype)
        tolerance = jnp.where(jnp.isnan(tolerance), default, tolerance).astype(bound.dtype)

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
