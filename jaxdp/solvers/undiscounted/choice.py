"""Giving each member of a batch the algorithm that its discount needs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdp.models.arrays import Array, is_traced
from jaxdp.models.base import MDP
from jaxdp.models.process import Process
from jaxdp.solvers.linear import when
from jaxdp.solvers.loop import Algorithm, Arguments, Light, Progress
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
    return LightEither(algorithm, twin) if isinstance(algorithm, Light) else Either(algorithm, twin)


class Iterate(NamedTuple):
    discounted: Any
    undiscounted: Any
    is_one: Array
    progress: Progress  # of the last step at γ = 1
    target: Array


def _step_if(condition: Array, step: Callable, context: Any, own: Any, iterate: Iterate) -> tuple:
    """Unlike ``lax.cond``, `when` does not copy shared transitions for each member of a vmap."""

    def take(carry: tuple) -> tuple:
        new, progress = step(context, carry[0], iterate.target)
        return new, jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), progress, carry[1])

    return when(condition, take, (own, iterate.progress))


def _zeros_unless(condition: Array, function: Callable[[], Any]) -> Any:
    """So that discounted members pay nothing for the analysis that γ = 1 needs."""
    traced_once = jax.jit(function)
    blank = jax.tree.map(jnp.zeros_like, traced_once.eval_shape())
    return when(condition, lambda _: traced_once(), blank)


@dataclasses.dataclass(frozen=True)
class Either(Algorithm):
    """Both algorithms, of which a member steps only one."""

    discounted: Algorithm
    undiscounted: Algorithm

    def prepare(self, process: Process, arguments: Arguments) -> tuple[Process, Any, Any]:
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
            process,
            self.discounted.prepare(discounted, arguments),
            self.undiscounted.prepare(process, arguments),
        )

    def init(self, context: tuple) -> Iterate:
        zero, is_one = jnp.zeros((), context[0].dtype), context[0].constants.complement == 0
        blank = Progress(zero, zero, zero, zero, zero, zero, jnp.int32(0))
        second = _zeros_unless(is_one, lambda: self.undiscounted.init(context[2]))
        return Iterate(self.discounted.init(context[1]), second, is_one, blank, zero)

    def step(self, context: tuple, iterate: Iterate, target: Array) -> tuple[Iterate, Progress]:
        iterate = self._at_one(context, iterate._replace(target=target))
        return self._below_one(self.discounted.step, context, iterate)

    def _at_one(self, context: tuple, iterate: Iterate) -> Iterate:
        step, own = self.undiscounted.step, iterate.undiscounted
        own, progress = _step_if(iterate.is_one, step, context[2], own, iterate)
        return iterate._replace(undiscounted=own, progress=progress)

    def _below_one(self, step: Callable, context: tuple, iterate: Iterate) -> tuple:
        own, progress = _step_if(~iterate.is_one, step, context[1], iterate.discounted, iterate)
        return iterate._replace(discounted=own), progress

    def answer(self, context: tuple, iterate: Iterate) -> dict[str, Array]:
        first = self.discounted.answer(context[1], iterate.discounted)
        answer = functools.partial(self.undiscounted.answer, context[2], iterate.undiscounted)
        second = _zeros_unless(iterate.is_one, answer)
        return {name: jnp.where(iterate.is_one, second[name], first[name]) for name in first}


@dataclasses.dataclass(frozen=True)
class LightEither(Either, Light):
    """Counts a step at γ = 1 as a heavy one, so that discounted members keep their one kernel."""

    discounted: Light

    def needs_heavy_step(self, iterate: Iterate) -> Array:
        return iterate.is_one | self.discounted.needs_heavy_step(iterate.discounted)

    def heavy_step(self, context: tuple, iterate: Iterate) -> Iterate:
        own = self.discounted.heavy_step(context[1], iterate.discounted)
        return self._at_one(context, iterate._replace(discounted=own))

    def light_step(self, context: tuple, iterate: Iterate, target: Array) -> tuple[Any, Progress]:
        step = self.discounted.light_step
        return self._below_one(step, context, iterate._replace(target=target))
