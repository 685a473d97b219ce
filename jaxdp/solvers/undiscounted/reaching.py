"""The chance of reaching a goal, as the total of a reward for entering it."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp

from jaxdp.arrays import Array
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import under_policy
from jaxdp.loop import Settings
from jaxdp.solvers.wrappers import Wrapped, Wrapper
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.process import Block, Constants, Process

T = TypeVar("T")


@pytree
class Reaching(Wrapper):
    """For a model with γ = 1, in which the states of ``goal`` are terminal."""

    goal: Array = axes("S")
    least: bool = static()
    negated: bool = static()  # the model has costs, so its values are negated on their way out

    name = "reach_probability"

    def prize(self, dtype: Any) -> Array:
        """``[S]``: the values of terminal states, which are maximised."""
        return self.goal.astype(dtype) * (-1 if self.least else 1)

    def reported(self, values: Array) -> Array:
        chances = (0 - values if self.least else values).clip(0, 1)
        return 0 - chances if self.negated else chances

    def prepare(self, process: Process, settings: Settings) -> Wrapped:
        old = process.constants
        constants = dataclasses.replace(old, cancellation=0 * old.cancellation, averaged=True)
        return super().prepare(_Paying(constants, process, self.prize(process.dtype)), settings)

    def answer(self, context: Wrapped, iterate: Any) -> dict[str, Array]:
        fields = super().answer(context, iterate)
        return fields | {
            "values": self.reported(fields["values"] + self.prize(context.process.dtype))
        }

    def fixed_point_map(self, process: Process, values: Array, policy: Array) -> Array:
        return under_policy(process, lambda block: block.expect(values), policy)


@pytree
class _Paying(Process):
    """``inner``, whose allowed actions pay the expected ``prize[S]`` of their successors."""

    constants: Constants
    inner: Process
    prize: Array

    @property
    def pairs(self) -> Pairs:
        return self.inner.pairs

    @property
    def terminal(self) -> Array | None:
        return self.inner.terminal

    @property
    def fits_densely(self) -> bool:
        return self.inner.fits_densely

    def _paying(self, block: Block) -> Block:
        paid = jnp.where(jnp.isfinite(block.rewards), block.expect(self.prize), block.rewards)
        return dataclasses.replace(block, rewards=paid)

    def block(self, states: Array) -> Block:
        return self._paying(self.inner.block(states))

    def map_blocks(self, function: Callable[..., T], *per_state: Any) -> T:
        return self.inner.map_blocks(lambda b, *own: function(self._paying(b), *own), *per_state)

    def _restrict(self, policy: Array, constants: Constants) -> Process:
        return _Paying(constants, self.inner._restrict(policy, constants), self.prize)
