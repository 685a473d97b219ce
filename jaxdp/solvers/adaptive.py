"""How `solve` chooses its method."""

import dataclasses

import jax.numpy as jnp
from jax import lax

from jaxdp.models.arrays import Array
from jaxdp.solvers.discounted import Context
from jaxdp.solvers.linear import norm, solve_linear, sweep, when
from jaxdp.solvers.policy_iteration import Alternating, Correction, Iterate


@dataclasses.dataclass(frozen=True)
class Adaptive(Alternating):
    def evaluate(self, context: Context, iterate: Iterate, target: Array) -> tuple[Array, Array]:
        equation, process = Correction.of(context, iterate), context.process
        radius = iterate.proof.change.radius
        goal = jnp.maximum(radius / 30, target * process.constants.complement / 2)

        def more(carry: tuple) -> Array:
            return (carry[1] > goal) & (carry[2] < 32)

        def batch(carry: tuple) -> tuple:
            x, previous = sweep(equation.apply, equation.rhs, carry[0], jnp.int32(2))
            return x, norm(x - previous), carry[2] + 2

        x, residual, sweeps = lax.while_loop(more, batch, (equation.rhs, radius, jnp.int32(0)))

        def accelerate(x: Array) -> Array:
            if process.num_states <= 512 and process.fits_densely:
                return equation.solve_directly()
            return solve_linear(equation.apply, equation.rhs, goal, 200, x).x

        return when(residual > 4 * goal, accelerate, x), sweeps
