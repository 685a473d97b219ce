"""Algorithms that build on another: following a policy, and keeping the first iterates."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, PyTree
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import backup, following
from jaxdp.loop import Algorithm, Progress, Settings
from jaxdp.models.base import MDP
from jaxdp.solvers import arguments
from jaxdp.transitions.process import Process, is_stochastic
from jaxdp.transitions.reductions import norm

#: ``sweep(process, values, how many went before)``
Sweep = Callable[[Process, Array, Array], Array]


class Wrapped(NamedTuple):
    inner: Any  # the inner algorithm's context
    process: Process
    settings: Settings


@pytree
class Wrapper(Algorithm):
    """Does what ``inner`` does."""

    inner: Algorithm

    @property
    def stops_on_tolerance(self) -> bool:
        return self.inner.stops_on_tolerance

    @property
    def may_pad(self) -> bool:
        return self.inner.may_pad

    @property
    def lacks_derivative(self) -> str | None:
        return self.inner.lacks_derivative

    def prepare(self, process: Process, settings: Settings) -> Wrapped:
        return Wrapped(self.inner.prepare(process, settings), process, settings)

    def init(self, context: Wrapped) -> Any:
        return self.inner.init(context.inner)

    def step(self, context: Wrapped, iterate: PyTree, target: Array) -> tuple[Any, Progress]:
        return self.inner.step(context.inner, iterate, target)

    def answer(self, context: Wrapped, iterate: PyTree) -> dict[str, Array]:
        return self.inner.answer(context.inner, iterate)

    def needs_fallback(self, iterate: PyTree) -> Array | None:
        return self.inner.needs_fallback(iterate)

    def fallback(self, context: Wrapped, iterate: PyTree) -> tuple[Any, Array]:
        return self.inner.fallback(context.inner, iterate)

    def undiscounted(self) -> Algorithm | None:
        twin = self.inner.undiscounted()
        return twin and dataclasses.replace(self, inner=twin)

    def fixed_point_map(self, process: Process, values: Array, policy: Array) -> Array:
        return self.inner.fixed_point_map(process, values, policy)

    def derived(self, process: Process, values: Array) -> dict[str, Array]:
        return self.inner.derived(process, values)


@pytree
class Following(Wrapper):
    """Solves the Markov chain of a policy, in which there is nothing to choose."""

    policy: Array = axes(arguments.policy_axes)

    name = "evaluate_policy"

    @property
    def fits_kernel(self) -> bool:
        return self.inner.fits_kernel and not is_stochastic(self.policy)

    def prepare(self, process: Process, settings: Settings) -> Wrapped:
        return super().prepare(following(process, self.policy), settings)

    def answer(self, context: Wrapped, iterate: PyTree) -> dict[str, Array]:
        return {**super().answer(context, iterate), "policy": self.policy}

    def fixed_point_map(self, process: Process, values: Array, policy: Array) -> Array:
        return super().fixed_point_map(process, values, self.policy)

    def derived(self, process: Process, values: Array) -> dict[str, Array]:
        return {"policy": self.policy} if is_stochastic(self.policy) else {}


def with_history(
    mdp: MDP, algorithm: Algorithm, history: int, sweep: Sweep | None = None
) -> Algorithm:
    length = arguments.static_count("history", history, least=0)
    arguments.check_rows_fit("the history", mdp, algorithm, length + 1, mdp.dtype.itemsize)
    return WithHistory(algorithm, sweep, length)


@pytree
class WithHistory(Wrapper):
    """Adds the first ``length`` plain iterates, found apart from the solve and its shortcuts."""

    sweep: Sweep | None  # None if sweeps are synchronous
    length: int = static()

    name = "history"
    lacks_derivative = "a solve that keeps its history has no derivative; leave out history"

    def answer(self, context: Wrapped, iterate: PyTree) -> dict[str, Array]:
        process, first = context.process, context.settings.initial_values
        first = jnp.zeros(process.num_states, process.dtype) if first is None else first

        def advance(values: jax.Array, count: jax.Array) -> tuple[jax.Array, tuple]:
            after = self.sweep(process, values, count) if self.sweep else backup(process, values)
            return after, (values, norm(after - values))

        counts = jnp.arange(self.length + 1, dtype=np.int32)
        _, (history, residuals) = lax.scan(advance, process.zero_terminal(first), counts)
        return {**super().answer(context, iterate), "history": history, "residuals": residuals[:-1]}
