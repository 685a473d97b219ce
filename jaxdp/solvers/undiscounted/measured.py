"""A true error bound at γ = 1 for an algorithm that stops by a rule of its own."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp.bellman.bounds import unit_roundoff
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
from jaxdp.solvers.linear import norm, when
from jaxdp.solvers.loop import Algorithm, Arguments, Progress, run_to_end
from jaxdp.solvers.solution import Status
from jaxdp.solvers.undiscounted.iteration import Fastest

# A rule that is not met by this step may be chasing an unbounded value.
_SUSPICIOUS = 256


class Reference(NamedTuple):
    values: Array
    policy: Array
    error_bound: Array
    status: Array  # RUNNING until it has been computed


@dataclasses.dataclass(frozen=True)
class Measured(Algorithm):
    """Leaves the iterates alone, and measures their distance from a proved solution.

    The policy is that solution's, because one that is greedy for rough values may never end.
    """

    algorithm: Algorithm

    @property
    def stops_on_tolerance(self) -> bool:
        return False

    def prepare(self, process: Process, arguments: Arguments) -> tuple[Process, Any]:
        return process, self.algorithm.prepare(process, arguments)

    def init(self, context: tuple) -> tuple[Any, Reference, Array]:
        process, inner = context
        values, unknown = jnp.zeros(process.num_states, process.dtype), jnp.int32(Status.RUNNING)
        reference = Reference(values, process.states(), values[0] + np.inf, unknown)
        return self.algorithm.init(inner), reference, jnp.int32(0)

    def step(self, context: tuple, iterate: tuple, target: Array) -> tuple[tuple, Progress]:
        (process, inner), (own, reference, steps) = context, iterate
        own, progress = self.algorithm.step(inner, own, target)
        values = self.algorithm.answer(inner, own)["values"]
        is_one = process.constants.complement == 0

        def solve(_: Reference) -> Reference:
            limit = jnp.where(is_one, np.int32(10_000_000), np.int32(1))
            arguments = {"tol": jnp.full_like(target, np.nan), "max_iterations": limit}
            found = run_to_end(Fastest(), process, arguments, process.dtype)
            return Reference(found.values, found.policy, found.error_bound, found.status)

        due = (progress.verdict != Status.RUNNING) | (steps == _SUSPICIOUS)
        reference = when(is_one & due & (reference.status == Status.RUNNING), solve, reference)

        unbounded = reference.status == Status.UNBOUNDED
        # While a finite answer lies ahead, a residual may stay level for any length of time.
        moving = progress.residual > 64 * unit_roundoff(process.dtype) * progress.scale
        patient = moving & jnp.isfinite(reference.error_bound)
        measured = progress._replace(
            error=norm(values - reference.values) + reference.error_bound,
            rounding=0,
            patience=jnp.where(patient, np.inf, 1000.0 + process.num_states),
            verdict=jnp.where(unbounded, reference.status, progress.verdict),
        )
        chosen = (jnp.where(is_one, new, old) for new, old in zip(measured, progress, strict=True))
        return (own, reference, steps + 1), Progress(*chosen)

    def answer(self, context: tuple, iterate: tuple) -> dict[str, Array]:
        fields, reference = self.algorithm.answer(context[1], iterate[0]), iterate[1]
        known, infinite = reference.status != Status.RUNNING, jnp.isinf(reference.values)
        return fields | {
            "values": jnp.where(infinite, reference.values, fields["values"]),
            "policy": jnp.where(known, reference.policy, fields["policy"]),
        }
