"""Giving each member of a batch the algorithm that its discount needs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxdp.models.arrays import Array, is_traced
from jaxdp.models.base import MDP
from jaxdp.models.process import Process
from jaxdp.solvers.linear import when
from jaxdp.solvers.loop import Algorithm, Arguments, Progress
from jaxdp.solvers.undiscounted.iteration import Sweeping
from jaxdp.solvers.undiscounted.measured import Measured


def for_any_discount(algorithm: Algorithm, mdp: MDP, twin: Algorithm | None = None) -> Algorithm:
    """``algorithm`` for the members with γ < 1, and ``twin`` for those with γ = 1.

    The twin is value iteration by default, and must answer with the same fields. An algorithm
    that stops by a rule of its own needs none: it runs as it is, and its error is `Measured`.
    """
    if not mdp.maybe_undiscounted:
        return algorithm
    if not algorithm.stops_on_tolerance:
        return Measured(algorithm)
    twin = twin or Sweeping()
    discount = mdp.exact_discount()
    if not is_traced(discount) and (discount == 1).all():
        return twin
    return Either(algorithm, twin)


@dataclasses.dataclass(frozen=True)
class Either(Algorithm):
    """Both algorithms, of which a member steps only one."""

    discounted: Algorithm
    undiscounted: Algorithm

    def prepare(self, process: Process, arguments: Arguments) -> tuple[Array, Any, Any]:
        constants = process.constants
        is_one = constants.complement == 0
        # Under vmap every member runs both, so the discounted one gets something easy.
        easy = dataclasses.replace(
            constants,
            discount=jnp.where(is_one, 0.5, constants.discount),
            complement=jnp.where(is_one, 0.5, constants.complement),
        )
        discounted = dataclasses.replace(process, constants=easy)  # type: ignore[type-var]
        return (
            is_one,
            self.discounted.prepare(discounted, arguments),
            self.undiscounted.prepare(process, arguments),
        )

    def init(self, context: tuple) -> tuple[Any, Any]:
        return self.discounted.init(context[1]), self.undiscounted.init(context[2])

    def step(self, context: tuple, iterate: tuple, target: Array) -> tuple[tuple, Progress]:
        is_one = context[0]
        blank = Progress(*[jnp.zeros_like(target)] * 6, verdict=jnp.int32(0))

        def stepper(algorithm: Algorithm, context: Any) -> Any:
            def step(carry: tuple) -> tuple:
                iterate, progress = algorithm.step(context, carry[0], target)
                return iterate, jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), progress, blank)

            return step

        # Unlike lax.cond, `when` does not copy shared transitions for each member under vmap.
        first, progress = when(~is_one, stepper(self.discounted, context[1]), (iterate[0], blank))
        second, progress = when(
            is_one, stepper(self.undiscounted, context[2]), (iterate[1], progress)
        )
        return (first, second), progress

    def answer(self, context: tuple, iterate: tuple) -> dict[str, Array]:
        first = self.discounted.answer(context[1], iterate[0])
        second = self.undiscounted.answer(context[2], iterate[1])
        return {name: jnp.where(context[0], second[name], first[name]) for name in first}
