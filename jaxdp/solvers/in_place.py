"""Gauss-Seidel sweeps: each state's backup sees the new values of the states before it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxdp.arrays import Array, PyTree, on_cpu
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import backup, greedy
from jaxdp.bellman.bounds import bracket
from jaxdp.loop import Algorithm, Context, Progress
from jaxdp.solution import Status
from jaxdp.solvers.undiscounted import Measured, Sweeping
from jaxdp.stepping import as_one_kernel
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import norm

_GAIN = 0.8  # a shift has paid if it and a sweep shrink the residual to this share


def random_key(seed: Array | None, count: Array) -> Array:
    return jax.random.fold_in(jax.random.key(0 if seed is None else seed), count)


@pytree
class InPlaceSweep:
    """One pass over all states, in the given ``order`` or else ascending."""

    order: Array | None = axes("S", default=None)
    seed: Array | None = None
    reorder: str | None = static(default=None)  # "random" or "prioritised"
    block_size: int = static(default=1)

    def __call__(self, process: Process, values: Array, count: Array) -> Array:
        order = process.states() if self.order is None else self.order
        order = order.clip(0, process.num_states - 1)  # unchecked if it was traced
        if self.reorder == "random":
            order = jax.random.permutation(random_key(self.seed, count), order)
        elif self.reorder == "prioritised":
            order = lax.sort_key_val(-abs(backup(process, values) - values), order)[1]
        size = min(self.block_size, process.num_states)
        # The last block repeats its last state until it is full.
        blocks = jnp.pad(order, (0, -len(order) % size), "edge").reshape(-1, size)
        # A model's own function may hold operations that one kernel cannot.
        if size == 1 and process.stored is not None and on_cpu():
            # Vectorising would bring in scatters, which it cannot hold either.
            return sequential_vmap(as_one_kernel(_back_up_in_turn))(process, values, blocks)
        return _back_up_in_turn(process, values, blocks)


def _back_up_in_turn(process: Process, values: Array, blocks: Array) -> Array:
    """Replace the values of each row of states in ``blocks[count, n]`` by their best lookahead."""

    def update(number: Array, values: Array) -> Array:
        states = lax.dynamic_index_in_dim(blocks, number, 0, False, allow_negative_indices=False)
        block = process.block(states)
        new = block.pairs.max(block.lookahead(values, process.constants.discount))
        if len(states) == 1:
            return lax.dynamic_update_slice(values, new, states, allow_negative_indices=False)
        return values.at[states].set(new, mode="promise_in_bounds")

    return lax.fori_loop(0, len(blocks), update, values)


class InPlace(NamedTuple):
    values: Array
    resume: Array  # where the next sweep starts
    shift: Array
    number: Array  # of steps so far
    to_beat: Array  # the residual before ``resume`` was shifted; inf if it was not
    shifts_from: Array  # the step from which that may be tried again


@pytree
class InPlaceIteration(Algorithm):
    """A synchronous backup after each sweep proves the bound.

    Where no episode ends, a constant error is the slowest to fade, so the values are shifted by
    what their mean residual shows of it. A shift that did not pay is taken back, and the next one
    waits longer.

    Given ``theta``, it stops when a sweep changes no value by that much, with the plain iterate.
    """

    sweep: InPlaceSweep
    theta: Array | None = None

    name = "async_value_iteration"
    may_pad = False

    def undiscounted(self) -> Algorithm:
        return UndiscountedInPlace(rule=self.sweep) if self.theta is None else Measured(self)

    @property
    def stops_on_tolerance(self) -> bool:
        return self.theta is None

    def init(self, context: Context) -> InPlace:
        process, values = context.process, context.start(centre=False)
        shift, unbeaten = (np.array(x, process.dtype) for x in (0, np.inf))
        return InPlace(values, values, shift, np.int32(0), unbeaten, np.int32(1))

    def step(self, context: Context, iterate: InPlace, target: Array) -> tuple[InPlace, Progress]:
        process = context.process
        values = self.sweep(process, iterate.resume, iterate.number)
        backed_up = backup(process, values)
        proof = bracket(process, context.summary, backed_up, backed_up - values)
        progress = context.progress(proof, 4.0)._replace(residual=proof.change.magnitude)
        if self.theta is not None:
            delta = norm(values - iterate.values)
            met = delta < self.theta
            progress = progress._replace(
                error=proof.error + abs(proof.shift) + proof.change.magnitude,
                scale=norm(values),
                residual=delta,
                verdict=jnp.where(met, np.int32(Status.CONVERGED), np.int32(Status.RUNNING)),
            )
        # Half a backup damps the oscillation that rounding sustains on a periodic chain.
        noisy = (proof.change.magnitude <= proof.rounding) & (self.theta is None)
        resume = jnp.where(noisy, values + (backed_up - values) / 2, values)
        number, shifts_from, to_beat = iterate.number + 1, iterate.shifts_from, iterate.to_beat
        if self.theta is None:
            failed = proof.change.magnitude > _GAIN * to_beat
            shifts_from = jnp.where(failed, 2 * number, shifts_from)
            shifts = context.summary.closed & (number >= shifts_from) & ~noisy
            mean = (backed_up - values).mean() / process.constants.complement
            resume = jnp.where(shifts, process.zero_terminal(values + mean), resume)
            resume = jnp.where(failed, iterate.values, resume)
            to_beat = jnp.where(shifts, proof.change.magnitude, np.inf)
        return InPlace(values, resume, proof.shift, number, to_beat, shifts_from), progress

    def answer(self, context: Context, iterate: InPlace) -> dict[str, Array]:
        backed_up, policy = greedy(context.process, iterate.values)
        middle = context.process.zero_terminal(backed_up + iterate.shift)
        return {"values": middle if self.theta is None else iterate.values, "policy": policy}


@pytree
class UndiscountedInPlace(Sweeping):
    """The same sweeps at γ = 1."""

    rule: InPlaceSweep = dataclasses.field(kw_only=True)

    may_pad = False

    def sweep(self, context: Any, iterate: PyTree) -> tuple[Array, Array | int]:
        return self.rule(context.process, iterate.values, iterate.steps), 1
