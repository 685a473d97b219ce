"""A true error bound at γ = 1 for an algorithm that stops by a rule of its own."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array
from jaxdp.axes import pytree
from jaxdp.bellman.bounds import unit_roundoff
from jaxdp.chains.linear import run_if
from jaxdp.loop import Algorithm, Progress, Settings, run_to_end
from jaxdp.solution import Status
from jaxdp.solvers.undiscounted.iteration import Fastest
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import norm

# A rule that is not met by this step may be chasing an unbounded value.
_SUSPICIOUS = 256


class Reference(NamedTuple):
    values: Array
    policy: Array
    error_bound: Array
    status: Array  # RUNNING until it has been computed


@pytree
class Measured(Algorithm):
    """Leaves the iterates alone, and measures their distance from a proved solution.

    The policy is that solution's, because one that is greedy for rough values may never end.
    """

    algorithm: Algorithm

    name = "value_iteration"
    stops_on_tolerance = False

    def prepare(self, process: Process, settings: Settings) -> tuple[Process, Any]:
        return process, self.algorithm.prepare(process, settings)

    def init(self, context: tuple) -> tuple[Any, Reference, Array]:
        process, inner = context
        values, unknown = jnp.zeros(process.num_states, process.dtype), jnp.int32(Status.RUNNING)
        reference = Reference(values, process.states(), values[0] + np.inf, unknown)
        return self.algorithm.init(inner), reference, jnp.int32(0)

    def step(self, context: tuple, iterate: tuple, target: Array) -> tuple[tuple, Progress]:
        (process, inner), (own, reference, steps) = context, iterate
        own, progress = self.algorithm.step(inner, own, target)
        values = self.algorithm.answer(inner, own)["values"]

        def solve(_: Reference) -> Reference:
            settings = Settings(jnp.full_like(target, np.nan), np.int32(10_000_000))
            found = run_to_end(Fastest(), process, settings)
            return Reference(found.values, found.policy, found.error_bound, found.status)

        due = (progress.verdict != Status.RUNNING) | (steps == _SUSPICIOUS)
        reference = run_if(due & (reference.status == Status.RUNNING), solve, reference)

        # No iterate comes near an infinite value, so the reference is then the answer.
        infinite = jnp.isinf(reference.values).any()
        # While a finite answer lies ahead, a residual may stay level for any length of time.
        moving = progress.residual > 64 * unit_roundoff(process.dtype) * progress.scale
        patient = moving & jnp.isfinite(reference.error_bound)
        measured = progress._replace(
            error=jnp.where(infinite, 0, norm(values - reference.values)) + reference.error_bound,
            rounding=jnp.zeros_like(target),
            patience=jnp.where(patient, np.inf, 1000.0 + process.num_states),
            verdict=jnp.where(infinite, reference.status, progress.verdict),
        )
        return (own, reference, steps + 1), measured

    def answer(self, context: tuple, iterate: tuple) -> dict[str, Array]:
        fields, reference = self.algorithm.answer(context[1], iterate[0]), iterate[1]
        known, infinite = reference.status != Status.RUNNING, jnp.isinf(reference.values).any()
        return fields | {
            "values": jnp.where(infinite, reference.values, fields["values"]),
            "policy": jnp.where(known, reference.policy, fields["policy"]),
        }
