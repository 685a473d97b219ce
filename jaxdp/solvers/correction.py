"""Newton's step for a Bellman equation: what to add to the values to get those of one policy."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxdp.bellman.bounds import centred, first_live_state, ranges
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
from jaxdp.models.propagators import Operator
from jaxdp.solvers.linear import (
    SMALL_STATES,
    solve_directly,
    solve_linear,
    sweep_while_quick,
    when,
)

_MOST_SWEEPS = 800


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

    def operator(self, dtype: Any) -> Operator:
        propagate, deflation = self.chain.propagator(dtype), self._deflation.astype(dtype)
        return lambda x: propagate(x) - deflation * x[self.anchor]

    def solve_directly(self) -> Array:
        deflating = self._deflation * (self.chain.states() == self.anchor)
        matrix = self.chain.constants.discount * self.chain.matrix() - deflating
        return solve_directly(matrix, self.rhs)


def newton_step(chain: Process, closed: Array, residual: Array, goal: Array) -> tuple[Array, Array]:
    """x, up to a constant if ``closed``, and the sweeps of ``chain`` that it cost.

    It aims for an equation that holds within ``goal``, but returns after a few hundred sweeps.
    """
    rhs = centred(chain, closed, residual, *ranges(chain, closed, residual))
    equation = Correction(chain, rhs, closed, first_live_state(chain))
    apply = equation.operator(chain.dtype)
    if not chain.fits_densely or chain.num_states > 2 * SMALL_STATES:
        x, _, sweeps = solve_linear(apply, rhs, goal, _MOST_SWEEPS)
        return x, sweeps
    x, left, sweeps = sweep_while_quick(apply, rhs, rhs, goal, _MOST_SWEEPS)
    slow = left > goal
    return when(slow, lambda _: equation.solve_directly(), x), sweeps + slow * chain.num_states
