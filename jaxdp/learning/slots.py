"""Room for transition counts inside a compiled loop, where shapes cannot grow.

A learner can only see what its simulator can do, so each of the simulator's outcomes gets one
counter. An outcome that was never drawn has count 0, and tells the learner nothing.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jaxdp.analysis.sampling import Step
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process, TableProcess
from jaxdp.models.rows import DenseRows, Rows, SparseRows
from jaxdp.models.validation import check_fits


@dataclasses.dataclass(frozen=True)
class Slots:
    shape: tuple[int, int, int]
    layout: SparseRows | None  # None if there is a counter for every next state

    @classmethod
    def of(cls, process: Process) -> "Slots":
        table = process.table if isinstance(process, TableProcess) else None
        rows = (table or process.block(process.states())).rows
        if isinstance(rows, SparseRows):
            slots = cls(rows.successors.shape, rows)
        else:
            slots = cls((process.num_states, process.num_actions, process.num_states), None)
        if slots.size >= 2**31:
            raise ValueError(
                f"learning would count {slots.size:,} outcomes; the limit is 2**31 - 1"
            )
        check_fits("the learner's counts", slots.size * (8 + process.dtype.itemsize))
        return slots

    @property
    def _overflow(self) -> int:
        extra = self.layout and self.layout.overflow
        return extra.successors.size if extra else 0

    @property
    def size(self) -> int:
        return math.prod(self.shape) + self._overflow

    @property
    def longest_row(self) -> int:
        return self.shape[2] + self._overflow

    def number(self, state: Array, action: Array, step: Step) -> Array:
        """The counter of a step after which the episode goes on."""
        _, num_actions, width = self.shape
        outcome = jnp.maximum(step.next_states, 0) if self.layout is None else step.outcomes
        inside = (state * num_actions + action) * width + outcome
        return jnp.where(outcome < width, inside, np.int32(math.prod(self.shape) - width) + outcome)

    def rows(self, counts: Array) -> Rows:
        table, tail = jnp.split(counts, [math.prod(self.shape)])
        if self.layout is None:
            return DenseRows(table.reshape(self.shape))
        extra = self.layout.overflow
        extra = extra and dataclasses.replace(extra, probabilities=tail)
        return SparseRows(self.layout.successors, table.reshape(self.shape), extra)
