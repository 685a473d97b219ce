"""Padded rows whose states move by a few fixed offsets, as on a grid or in a queue.

Shifting a vector is far cheaper than gathering from it.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, DType, chunks, in_parallel
from jaxdp.axes import axes, pytree, static
from jaxdp.transitions.interface import Costs, Operator, Transitions
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.reductions import SHORT_AXIS, choose, fused_sum

# Below this many states, or above this many offsets, shifting no longer beats gathering.
_FEWEST_STATES = 32
_MOST_OFFSETS = 9
# XLA makes a loop of sweeps that each touch this many entries into one kernel, where padding is
# not vectorised. Copying into a vector with margins is then four times as fast.
_UNVECTORISED = range(16_000, 400_000)


@pytree
class Stencil(Padded):
    #: The values that successor - state takes, in ascending order.
    offsets: tuple[int, ...] = static()
    #: For each offset, its probability in float32, if worked out already.
    diagonals: list[Array] | None = axes("AS", default=None)

    @property
    def costs(self) -> Costs:
        return Costs(super().costs.backup, self.table_shape[0] * len(self.offsets) / 8)

    def _diagonals(self, dtype: DType) -> list[Array]:
        moves = self.successors - jnp.arange(len(self.successors), dtype=np.int32)[:, None, None]
        table = self.probabilities.astype(jnp.promote_types(self.probabilities.dtype, dtype))
        chances = (jnp.where(moves == by, table, 0) for by in self.offsets)
        return [fused_sum(chance).astype(dtype).T for chance in chances]

    def for_many_policies(self) -> Transitions:
        if not 1 < self.table_shape[1] <= SHORT_AXIS:
            return self
        return dataclasses.replace(self, diagonals=self._diagonals(np.float32))

    def restrict(self, actions: Array) -> Transitions:
        diagonals = jax.tree.map(lambda each: lax.select_n(actions, *each)[None], self.diagonals)
        successors, probabilities = (choose(table, actions) for table in self.outcomes())
        return Stencil(successors, probabilities, self.offsets, diagonals)

    def propagator(self, weights: Array, dtype: DType) -> Operator:
        ready = self.diagonals if dtype == np.float32 else None
        diagonals = [weights.astype(dtype) * d[0] for d in ready or self._diagonals(dtype)]
        return lambda x: sum(map(jnp.multiply, diagonals, _shifted(x, self.offsets)))


def _shifted(x: Array, offsets: tuple[int, ...]) -> list[Array]:
    """For each offset, ``x[s + offset]``, and 0 beyond the ends."""
    if len(x) * (len(offsets) + 3) not in _UNVECTORISED:
        return [lax.pad(x, np.zeros((), x.dtype), [(-by, by, 0)]) for by in offsets]
    before, after = max(-offsets[0], 0), max(offsets[-1], 0)
    parts = [jnp.zeros(before, x.dtype), x, jnp.zeros(after, x.dtype)]
    wide = lax.optimization_barrier(jnp.concatenate(parts))
    return [wide[before + by : before + by + len(x)] for by in offsets]


def find_offsets(successors: Array, probabilities: Array) -> tuple[int, ...] | None:
    """The values of successor - state over all possible transitions, if they are few."""
    successors, probabilities = np.asarray(successors), np.asarray(probabilities)
    size, num_actions, width = successors.shape[-3:]
    if size < _FEWEST_STATES:
        return None
    if probabilities.shape != successors.shape:
        any_member = probabilities.reshape(-1, size, num_actions, width).max(0)
        probabilities = np.broadcast_to(any_member, successors.shape)
    targets, chances = (x.reshape(-1, num_actions * width) for x in (successors, probabilities))
    found: list[int] = []

    def others(part: slice) -> set[int]:
        states = np.arange(part.start, part.stop, part.step) % size
        moves, left = targets[part] - states.astype(np.int32)[:, None], chances[part] > 0
        for offset in found:
            left &= moves != offset
        return set(np.unique(moves[left])[: _MOST_OFFSETS + 1].tolist())

    sample = [slice(0, len(targets), 1 + len(targets) // 61)]
    for parts in sample, chunks(*targets.shape):
        found = sorted(set(found).union(*in_parallel(others, parts)))
        if len(found) > min(2 * width + 1, _MOST_OFFSETS):
            return None
    return tuple(found) or None
