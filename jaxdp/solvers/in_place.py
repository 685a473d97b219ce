"""Gauss-Seidel sweeps: each state's backup sees the new values of the states before it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.bellman.backup import backup, greedy
from jaxdp.bellman.bounds import bracket
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
from jaxdp.models.walking import back_up_in_turn
from jaxdp.solvers.discounted import Context, Discounted
from jaxdp.solvers.linear import norm
from jaxdp.solvers.loop import Arguments, Progress
from jaxdp.solvers.solution import Status
from jaxdp.solvers.undiscounted import Sweeping


def random_key(arguments: Arguments, count: Array) -> Array:
    return jax.random.fold_in(jax.random.key(arguments["seed"]), count)


@dataclasses.dataclass(frozen=True)
class InPlaceSweep:
    """One pass over all states. A given order is the argument "order", or else ascending."""

    order: str = "given"  # or "random" or "prioritised"
    block_size: int = 1

    def __call__(
        self, process: Process, arguments: Arguments, values: Array, count: Array
    ) -> Array:
        order: Array = arguments.get("order", process.states())
        order = order.clip(0, process.num_states - 1)  # unchecked if it was traced
        if self.order == "random":
            order = jax.random.permutation(random_key(arguments, count), order)
        elif self.order == "prioritised":
            order = lax.sort_key_val(-abs(backup(process, values) - values), order)[1]
        size = min(self.block_size, process.num_states)
        # The last block repeats its last state until it is full.
        blocks = jnp.pad(order, (0, -len(order) % size), "edge").reshape(-1, size)
        return back_up_in_turn(process, values, blocks)


class Iterate(NamedTuple):
    values: Array
    resume: Array  # where the next sweep starts
    shift: Array
    count: Array


@dataclasses.dataclass(frozen=True)
class InPlaceIteration(Discounted):
    """A synchronous backup after each sweep proves the bound.

    If ``textbook``, it stops when a sweep changes no value by "theta", with the plain iterate.
    """

    sweep: InPlaceSweep
    textbook: bool = False

    @property
    def stops_on_tolerance(self) -> bool:
        return not self.textbook

    def init(self, context: Context) -> Iterate:
        process, values = context.process, context.initial_values(centre=False)
        values = jnp.zeros(process.num_states, process.dtype) if values is None else values
        return Iterate(values, values, jnp.zeros((), process.dtype), jnp.int32(0))

    def step(self, context: Context, iterate: Iterate, target: Array) -> tuple[Iterate, Progress]:
        process = context.process
        values = self.sweep(process, context.arguments, iterate.resume, iterate.count)
        backed_up = backup(process, values)
        proof = bracket(process, context.outline, backed_up, backed_up - values)
        progress = context.progress(proof, 4.0)._replace(residual=proof.change.magnitude)
        if self.textbook:
            delta = norm(values - iterate.values)
            met = delta < context.arguments["theta"]
            progress = progress._replace(
                error=proof.error + abs(proof.shift) + proof.change.magnitude,
                scale=norm(values),
                residual=delta,
                verdict=jnp.where(met, np.int32(Status.CONVERGED), np.int32(Status.RUNNING)),
            )
        # Half a backup damps the oscillation that rounding sustains on a periodic chain.
        noisy = (proof.change.magnitude <= proof.rounding) & (not self.textbook)
        resume = jnp.where(noisy, values + (backed_up - values) / 2, values)
        return Iterate(values, resume, proof.shift, iterate.count + 1), progress

    def answer(self, context: Context, iterate: Iterate) -> dict[str, Array]:
        backed_up, policy = greedy(context.process, iterate.values)
        middle = context.process.pinned(backed_up + iterate.shift)
        return {"values": iterate.values if self.textbook else middle, "policy": policy}


@dataclasses.dataclass(frozen=True)
class UndiscountedInPlace(Sweeping):
    """The same sweeps at γ = 1."""

    rule: InPlaceSweep

    def sweep(self, context: Any, iterate: Any) -> tuple[Array, Array | int]:
        return self.rule(context.process, context.arguments, iterate.values, iterate.steps), 1
