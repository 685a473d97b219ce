"""Algorithms that add to the answer of another: action values, or the first iterates."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.bellman.backup import action_values, backup
from jaxdp.bellman.bounds import backup_rounding
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
from jaxdp.solvers.linear import norm
from jaxdp.solvers.loop import Algorithm, Arguments, Progress

# (process, arguments, values, how many sweeps went before) -> values
Sweep = Callable[[Process, Arguments, Array, Array], Array]


def synchronous(process: Process, arguments: Arguments, values: Array, count: Array) -> Array:
    return backup(process, values)


class Context(NamedTuple):
    inner: Any
    process: Process
    arguments: Arguments


@dataclasses.dataclass(frozen=True)
class Wrapper(Algorithm):
    """Does what ``inner`` does."""

    inner: Algorithm

    @property
    def stops_on_tolerance(self) -> bool:
        return self.inner.stops_on_tolerance

    def prepare(self, process: Process, arguments: Arguments) -> Context:
        return Context(self.inner.prepare(process, arguments), process, arguments)

    def init(self, context: Context) -> Any:
        return self.inner.init(context.inner)

    def step(self, context: Context, iterate: Any, target: Array) -> tuple[Any, Progress]:
        return self.inner.step(context.inner, iterate, target)

    def answer(self, context: Context, iterate: Any) -> dict[str, Array]:
        return self.inner.answer(context.inner, iterate)


@dataclasses.dataclass(frozen=True)
class WithActionValues(Wrapper):
    """Adds ``q``, one lookahead from the values, whose rounding joins the bound."""

    def step(self, context: Context, iterate: Any, target: Array) -> tuple[Any, Progress]:
        iterate, progress = super().step(context, iterate, target)
        process = context.arguments.get("unrestricted", context.process)
        lookahead = backup_rounding(process, progress.scale, 2 * progress.scale)
        return iterate, progress._replace(rounding=progress.rounding + lookahead)

    def answer(self, context: Context, iterate: Any) -> dict[str, Array]:
        fields = super().answer(context, iterate)
        process = context.arguments.get("unrestricted", context.process)
        return {**fields, "q": action_values(process, fields["values"])}


@dataclasses.dataclass(frozen=True)
class WithHistory(Wrapper):
    """Adds the first ``length`` plain iterates, found apart from the solve and its shortcuts."""

    length: int
    sweep: Sweep = synchronous

    def answer(self, context: Context, iterate: Any) -> dict[str, Array]:
        process, arguments = context.process, context.arguments
        first = arguments.get("initial_values", jnp.zeros(process.num_states, process.dtype))

        def advance(values: Array, count: Array) -> tuple[Array, tuple[Array, Array]]:
            following = self.sweep(process, arguments, values, count)
            return following, (values, norm(following - values))

        counts = jnp.arange(self.length + 1, dtype=np.int32)
        _, (history, residuals) = lax.scan(advance, process.pinned(first), counts)
        return {**super().answer(context, iterate), "history": history, "residuals": residuals[:-1]}
