"""A user's dense table, read where it lies.

XLA can use an array without copying it only from an aligned address, and NumPy's large arrays
begin a few entries before one. So the table is seen from that address on, where each row has lost
its first entries to the row before. Only those heads, and the last row, are copied.
"""

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, DType, adopt, misalignment
from jaxdp.axes import axes, pytree
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.interface import Costs, Transitions
from jaxdp.transitions.reductions import contract, fused_sum, gather


def borrow(table: np.ndarray) -> Transitions:
    """For one contiguous table ``[S, A, S]``."""
    if not (lost := misalignment(table)):
        return Dense(adopt(table))
    size = len(table)
    body = table.reshape(-1)[lost : lost - size].reshape(-1, size)
    return Borrowed(*map(adopt, (table[..., :lost].copy(), body, table[-1, -1, lost:].copy())))


@pytree
class Borrowed(Transitions):
    heads: Array = axes("???")  # [S, A, k]
    body: Array = axes("??")  # [S·A - 1, S]: the rest of each row, then the next row's head
    last: Array = axes("?")  # [S - k]: the rest of the last row

    def expect(self, values: Array) -> Array:
        lost = self.heads.shape[-1]
        rest = contract("rt,t->r", self.body, jnp.pad(values[lost:], (0, lost)))
        rest = jnp.append(rest, contract("t,t->", self.last, values[lost:]))
        return fused_sum(self.heads * values[:lost]) + rest.reshape(self.heads.shape[:2])

    def rows(self, numbers: Array) -> Transitions:
        lost = self.heads.shape[-1]
        rest = gather(self.body, numbers)[:, :-lost]
        rest = jnp.where((numbers < len(self.body))[:, None], rest, self.last)
        return Dense(jnp.hstack([gather(self.heads.reshape(-1, lost), numbers), rest])[:, None])

    def restrict(self, actions: Array) -> Transitions:
        return self.rows(self.pairs.number(jnp.arange(len(actions), dtype=np.int32), actions))

    def take(self, states: Array) -> Transitions:
        numbers = self.pairs.number(states[:, None], self.pairs.actions)
        return Dense(self.rows(numbers.ravel()).matrix(0).reshape(*numbers.shape, -1))

    def matrix(self, num_states: int) -> Array:
        return self.take(jnp.arange(len(self.heads), dtype=np.int32)).matrix(num_states)

    def outcomes(self) -> tuple[Array, Array]:
        return Dense(self.matrix(0)).outcomes()

    def mass(self, dtype: DType) -> Array:
        return self.expect(jnp.ones(len(self.heads), dtype))

    @property
    def table_shape(self) -> tuple[int, ...]:
        return *self.heads.shape[:2], len(self.heads)

    @property
    def entry_axes(self) -> str:
        return "SAT"

    @property
    def costs(self) -> Costs:
        return Dense.costs_for(self.table_shape)

    @property
    def picks_rows(self) -> bool:
        return True
