"""A probability for every state, action and successor."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, DType, adopt, remembered
from jaxdp.axes import axes, pytree, static
from jaxdp.transitions.interface import Costs, Mixed, Operator, Transitions
from jaxdp.transitions.packing import pack
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.reductions import choose, contract, fused_max, gather, is_positive
from jaxdp.transitions.sampling import Sampler, table_sampler

# A gathered entry costs about as much as this many contiguous ones.
GATHER_COST = 4


@pytree
class Dense(Transitions):
    probabilities: Array = axes("SAT")
    #: Many members share these rows under ``vmap``, so that a sweep of all of them is one matrix
    #: product. None may then copy the rows that its policy takes.
    shared: bool = static(default=False)

    def expect(self, values: Array) -> Array:
        return contract("sat,t->sa", self.probabilities, values)

    def outcomes(self) -> tuple[Array, Array]:
        successors = jnp.arange(self.table_shape[2], dtype=np.int32)
        return jnp.broadcast_to(successors, self.probabilities.shape), self.probabilities

    @property
    def table_shape(self) -> tuple[int, ...]:
        return self.probabilities.shape[-3:]

    @property
    def entry_axes(self) -> str:
        return "SAT"

    @property
    def costs(self) -> Costs:
        costs = self.costs_for(self.table_shape)
        return Costs(costs.backup, costs.backup) if self.shared else costs

    @staticmethod
    def costs_for(shape: tuple[int, ...]) -> Costs:
        states, actions, width = shape
        return Costs(states * actions * width / GATHER_COST, states * width / (2 * GATHER_COST))

    @property
    def fits_kernel(self) -> bool:
        return self.table_shape[2] <= 32 and not self.shared

    @property
    def picks_rows(self) -> bool:
        return not self.shared

    @property
    def may_copy(self) -> bool:
        return not self.shared

    def highest(self, values: Array) -> Array:
        return fused_max(jnp.where(is_positive(self.probabilities), values, -jnp.inf))

    def matrix(self, num_states: int) -> Array:
        return self.probabilities

    def take(self, states: Array) -> Transitions:
        return Dense(gather(self.probabilities, states))

    def rows(self, numbers: Array) -> Transitions:
        return Dense(gather(self.probabilities.reshape(-1, 1, self.table_shape[2]), numbers))

    def restrict(self, actions: Array) -> Transitions:
        if self.shared:
            return self.mix((actions[:, None] == self.pairs.actions).astype(np.float32))
        return Dense(choose(self.probabilities, actions))

    def mix(self, weights: Array) -> Transitions:
        if self.shared:
            return Mixed(self, weights)
        return Dense(contract("sa,sat->st", weights, self.probabilities)[:, None])

    def propagator(self, weights: Array, dtype: DType) -> Operator:
        matrix = (weights[:, None] * self.probabilities[:, 0]).astype(dtype)
        return lambda x: contract("st,t->s", matrix, x)

    def sampler(self, leaks: Array | None) -> Sampler:
        return table_sampler(self.probabilities, None, leaks)

    def reweighted(self, weights: Array) -> Transitions:
        return dataclasses.replace(self, probabilities=weights)

    def fastest(self) -> Transitions:
        packed = remembered(_if_mostly_zero, self.probabilities)
        return self if packed is None else packed.fastest()


def _if_mostly_zero(probabilities: Array) -> Padded | None:
    tables = pack(np.asarray(probabilities), probabilities.shape[-1] // GATHER_COST)
    return None if tables is None else Padded(*map(adopt, tables))
