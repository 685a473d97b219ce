"""The chance of reaching a goal, as the total of a reward for entering it."""

import dataclasses

import jax.numpy as jnp

from jaxdp.arrays import Array, DType, PyTree
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import under_policy
from jaxdp.loop import Settings
from jaxdp.solvers.wrappers import Wrapped, Wrapper
from jaxdp.transitions.altered import Changes, altered
from jaxdp.transitions.process import Block, Process


@pytree
class Reaching(Wrapper):
    """For a model with γ = 1, in which the states of ``goal`` are terminal."""

    goal: Array = axes("S")
    least: bool = static()
    negated: bool = static()  # the model has costs, so its values are negated on their way out

    name = "reach_probability"

    def prize(self, dtype: DType) -> Array:
        """``[S]``: the values of terminal states, which are maximised."""
        return self.goal.astype(dtype) * (-1 if self.least else 1)

    def reported(self, values: Array) -> Array:
        chances = (0 - values if self.least else values).clip(0, 1)
        return 0 - chances if self.negated else chances

    def prepare(self, process: Process, settings: Settings) -> Wrapped:
        prize, old = self.prize(process.dtype), process.constants

        def paid(block: Block) -> Array:
            return jnp.where(jnp.isfinite(block.rewards), block.expect(prize), block.rewards)

        constants = dataclasses.replace(old, cancellation=0 * old.cancellation, averaged=True)
        paying = altered(process, Changes(process.map_blocks(paid)), constants)
        return super().prepare(paying, settings)

    def answer(self, context: Wrapped, iterate: PyTree) -> dict[str, Array]:
        fields = super().answer(context, iterate)
        return fields | {
            "values": self.reported(fields["values"] + self.prize(context.process.dtype))
        }

    def fixed_point_map(self, process: Process, values: Array, policy: Array) -> Array:
        return under_policy(process, lambda block: block.expect(values), policy)
