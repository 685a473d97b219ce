"""Room for transition counts inside a compiled loop, where shapes cannot grow.

A learner can only see what its simulator can do, so each of the simulator's outcomes gets one
counter. An outcome that was never drawn has count 0, and tells the learner nothing.
"""

import dataclasses
import math

import jax.numpy as jnp

from jaxdp.analysis.sampling import Step
from jaxdp.arrays import Array
from jaxdp.models.validation import check_fits
from jaxdp.transitions.compressed import Compressed
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.interface import Transitions
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.process import Process


@dataclasses.dataclass(frozen=True)
class Slots:
    layout: Transitions
    #: Whether a counter stands for a next state, and not for one of the simulator's outcomes.
    by_state: bool

    @classmethod
    def of(cls, process: Process) -> "Slots":
        rows = (process.stored or process.block(process.states())).transitions
        if rows.pairs.names != "SA":  # a learner holds numbers for every state and action
            rows = Padded(*rows.outcomes())
        by_state = not isinstance(rows, Padded | Compressed)
        slots = cls(Dense(rows.matrix(process.num_states)) if by_state else rows, by_state)
        if slots.size >= 2**31:
            raise ValueError(
                f"learning would count {slots.size:,} outcomes; the limit is 2**31 - 1"
            )
        check_fits("the learner's counts", slots.size * (8 + process.dtype.itemsize))
        return slots

    @property
    def size(self) -> int:
        return math.prod(self.layout.entry_shape)

    @property
    def longest_row(self) -> int:
        return self.layout.table_shape[2]

    def number(self, state: Array, action: Array, step: Step) -> Array:
        """The counter of a step after which the episode goes on."""
        outcome = jnp.maximum(step.next_states, 0) if self.by_state else step.outcomes
        return self.layout.entry(self.layout.pairs.number(state, action), outcome)

    def rows(self, counts: Array) -> Transitions:
        return self.layout.reweighted(counts.reshape(self.layout.entry_shape))
