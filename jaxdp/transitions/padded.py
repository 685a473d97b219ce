"""The same number of outcomes for every state and action."""

import dataclasses
import functools

from jaxdp.arrays import Array, DType, remembered
from jaxdp.axes import axes, pytree
from jaxdp.transitions.interface import Operator, Transitions
from jaxdp.transitions.reductions import choose, gather, sparse_product


@pytree
class Padded(Transitions):
    """Probability 0 pads a short row. Its successor may be -1."""

    successors: Array = axes("SAK")
    probabilities: Array = axes("SAK")

    def outcomes(self) -> tuple[Array, Array]:
        return self.successors, self.probabilities

    @property
    def table_shape(self) -> tuple[int, ...]:
        return self.probabilities.shape[-3:]

    @property
    def fits_kernel(self) -> bool:
        states, actions, width = self.table_shape
        return states * actions * width <= 1 << 16

    @property
    def picks_rows(self) -> bool:
        return True

    def rows(self, numbers: Array) -> Transitions:
        width = self.table_shape[2]
        return Padded(*(gather(table.reshape(-1, 1, width), numbers) for table in self.outcomes()))

    def restrict(self, actions: Array) -> Transitions:
        return Padded(choose(self.successors, actions), choose(self.probabilities, actions))

    def propagator(self, weights: Array, dtype: DType) -> Operator:
        scaled = (weights[:, None] * self.probabilities[:, 0]).astype(dtype)
        return functools.partial(sparse_product, scaled, self.successors[:, 0])

    def reweighted(self, weights: Array) -> Transitions:
        return dataclasses.replace(self, probabilities=weights)

    def fastest(self) -> Transitions:
        from jaxdp.transitions.stencil import Stencil, find_offsets  # which builds on this class

        tables = self.outcomes()
        offsets = remembered(find_offsets, *tables)
        return Padded(*tables) if offsets is None else Stencil(*tables, offsets)
