"""Value iteration: v ← max_a (r + γ P v)."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp.bellman.backup import backup, greedy
from jaxdp.bellman.bounds import bracket, centred, stride
from jaxdp.models.arrays import Array
from jaxdp.solvers.discounted import Context, Discounted
from jaxdp.solvers.loop import Light, Progress
from jaxdp.solvers.solution import Status


def _start(context: Context, centre: bool) -> Array:
    values, process = context.initial_values(centre), context.process
    return jnp.zeros(process.num_states, process.dtype) if values is None else values


class Iterate(NamedTuple):
    previous: Array
    values: Array
    shift: Array


@dataclasses.dataclass(frozen=True)
class ValueIteration(Discounted, Light):
    """Stops on the span of the change, and answers with the middle of the bracket."""

    light_throughout = True

    def init(self, context: Context) -> Iterate:
        values = _start(context, centre=True)
        return Iterate(values, values, jnp.zeros((), values.dtype))

    def light_step(
        self, context: Context, iterate: Iterate, target: Array
    ) -> tuple[Iterate, Progress]:
        process, shape = context.process, context.outline
        backed_up = backup(process, iterate.values)
        proof = bracket(process, shape, backed_up, backed_up - iterate.values)
        values = backed_up - (1 - stride(proof)) * (backed_up - iterate.values)
        values = centred(process, shape.closed, values, proof.level)
        return Iterate(iterate.values, values, proof.shift), context.progress(proof)

    def answer(self, context: Context, iterate: Iterate) -> dict[str, Array]:
        # Repeating the last backup is cheaper than tracking the actions in every one.
        backed_up, policy = greedy(context.process, iterate.previous)
        return {"values": context.process.pinned(backed_up + iterate.shift), "policy": policy}


@dataclasses.dataclass(frozen=True)
class TextbookValueIteration(Discounted, Light):
    """Stops when no value changes by ``theta`` or more, and answers with the plain iterate."""

    light_throughout = True

    @property
    def stops_on_tolerance(self) -> bool:
        return False

    def init(self, context: Context) -> Array:
        return _start(context, centre=False)

    def light_step(self, context: Context, iterate: Array, target: Array) -> tuple[Array, Progress]:
        values = backup(context.process, iterate)
        proof = bracket(context.process, context.outline, values, values - iterate)
        delta = proof.change.magnitude
        met = delta < context.arguments["theta"]
        return values, context.progress(proof)._replace(
            error=proof.error + abs(proof.shift),
            # The policy comes from one more backup, which rounds again.
            rounding=3 * proof.rounding,
            scale=proof.level.magnitude,
            residual=delta,
            verdict=jnp.where(met, np.int32(Status.CONVERGED), np.int32(Status.RUNNING)),
        )

    def answer(self, context: Context, iterate: Array) -> dict[str, Array]:
        return {"values": iterate, "policy": greedy(context.process, iterate)[1]}
