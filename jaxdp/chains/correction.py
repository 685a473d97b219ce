"""Newton's step for a Bellman equation: what to add to the values to get those of one policy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, DType
from jaxdp.bellman.bounds import centred, first_live_state, ranges
from jaxdp.chains.linear import Estimate, solve_linear
from jaxdp.transitions.interface import Operator
from jaxdp.transitions.process import Process

# One step must leave the host time to answer Ctrl-C.
_MOST_ENTRIES = 1e9


class Correction(NamedTuple):
    """The equation x = rhs + M x, where M is the chain's γP.

    In a closed process the constant part of x is both the slowest to converge and of no use, so
    there M also subtracts the value at the ``anchor`` state, which deflates that eigenvalue.
    """

    chain: Process
    rhs: Array
    closed: Array
    anchor: Array

    @property
    def _deflation(self) -> Array:
        return jnp.where(self.closed, self.chain.constants.discount, 0)

    def operator(self, dtype: DType) -> Operator:
        propagate, deflation = self.chain.propagator(dtype), self._deflation.astype(dtype)
        return lambda x: propagate(x) - deflation * x[self.anchor]

    def matrix(self) -> Array:
        deflating = self._deflation * (self.chain.states() == self.anchor)
        return self.chain.constants.discount * self.chain.matrix() - deflating

    def solve(self, goal: Array, max_sweeps: int) -> Estimate:
        chain = self.chain
        affordable = jnp.clip(
            _MOST_ENTRIES / (8 * chain.num_states + chain.costs.backup), 64, max_sweeps
        )
        matrix = self.matrix if chain.fits_densely else None
        return solve_linear(
            self.operator(chain.dtype), matrix, self.rhs, goal, affordable.astype(np.int32)
        )


def newton_step(chain: Process, closed: Array, residual: Array, goal: Array) -> tuple[Array, Array]:
    """x, up to a constant if ``closed``, and the sweeps of ``chain`` that it cost.

    It aims for an equation that holds within ``goal``, but returns after a few hundred sweeps.
    """
    rhs = centred(chain, closed, residual, *ranges(chain, closed, residual))
    x, _, sweeps = Correction(chain, rhs, closed, first_live_state(chain)).solve(goal, 800)
    return x, sweeps
