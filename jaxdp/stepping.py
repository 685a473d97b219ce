"""Loops in the form that suits the device. On a CPU they are JAX's own, and may be one kernel.

An accelerator launches a kernel for nearly every scalar that a loop carries, and stands idle each
time that the host reads a loop's condition. It also takes a batch by ``vmap``, where an inner loop
would go on even for a member whose step is discarded. No remedy here changes a result.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxdp.arrays import Array, on_cpu

#: The steps between two tests of a condition, where a test costs more than a step.
ROUND = 8


class Light(NamedTuple):
    """Which steps cost an accelerator less than a test does, and so go in rounds."""

    backups: bool = False
    policy_sweeps: bool = False


_light = contextvars.ContextVar("light", default=Light())  # noqa: B039
_wanted: contextvars.ContextVar[Array] = contextvars.ContextVar("wanted", default=np.True_)


@contextlib.contextmanager
def _setting[T](variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def as_one_kernel[T](function: Callable[..., T]) -> Callable[..., T]:
    """Have XLA compile ``function``, loops included, into one single-threaded CPU kernel.

    Otherwise each operation of each trip is dispatched apart, which dwarfs a few nanoseconds of
    work. It cannot hold a scatter, a sort or a LAPACK call.
    """

    def marked(*operands: Any) -> T:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)

        @jax.jit
        def kernel(constants: list[Array], inputs: list[Array]) -> tuple[list[Array], list[Array]]:
            # XLA aborts the process if such a kernel has an operand that nothing reads.
            touched = [x.ravel()[:1] for x in constants + inputs]
            return jax.core.eval_jaxpr(traced.jaxpr, constants, *inputs), touched

        results = kernel(list(traced.consts), jax.tree.leaves(operands))
        results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(jax.tree.structure(shapes), lax.optimization_barrier(results)[0])

    return marked if on_cpu() else function


def in_rounds(light: Light) -> contextlib.AbstractContextManager[None]:
    """Applies to the loops that are traced inside."""
    return _setting(_light, light)


def only_if(condition: Array) -> contextlib.AbstractContextManager[None]:
    """What is traced inside is discarded unless ``condition`` holds, so its loops may stop."""
    return contextlib.nullcontext() if _plain() else _setting(_wanted, _wanted.get() & condition)


def _plain() -> bool:
    return on_cpu() and not any(_light.get())


def while_loop[T](unfinished: Callable[[T], Array], step: Callable[[T], T], carry: T) -> T:
    """``lax.while_loop``. The steps of a round that lie past the end are discarded."""
    if _plain():
        return lax.while_loop(unfinished, step, carry)

    @jax.jit  # so that it is traced once
    def guarded(going: Array, carry: T) -> T:
        with _setting(_wanted, going):
            return step(carry)

    traced, wanted = guarded.trace(np.True_, carry), _wanted.get()
    pack, unpack = _packing(traced.out_info)
    # If a step waits for the host anyway, a wasted one costs more than a test.
    several = _light.get().backups and not _waits(traced.jaxpr.jaxpr)

    def going(packed: Any) -> Array:
        return wanted & unfinished(unpack(packed))

    def once(packed: Any) -> Any:
        before, counts = unpack(packed), going(packed)
        after = guarded(counts, before)
        return pack(_select(counts, after, before) if several else after)

    body = functools.partial(_round, lambda _, packed: once(packed)) if several else once
    return unpack(lax.while_loop(going, body, pack(carry)))


def repeat[T](sweep: Callable[[T], T], count: Array, carry: T) -> T:
    """A policy's ``sweep``, ``count`` times. The first round runs without a test."""
    count = count if _plain() else jnp.where(_wanted.get(), count, 0)
    if not _light.get().policy_sweeps:
        return lax.fori_loop(np.int32(0), count, lambda _, carry: sweep(carry), carry)

    def one_round(number: Array, carry: T) -> T:
        left = count - number * ROUND
        return _round(lambda i, carry: _select(i < left, sweep(carry), carry), carry)

    return lax.fori_loop(np.int32(1), -(-count // ROUND), one_round, one_round(np.int32(0), carry))


def whole_rounds(count: Array) -> Array:
    """The number of sweeps that `repeat` pays for, if it is asked for ``count``."""
    return -(-count // ROUND) * ROUND if _light.get().policy_sweeps else count


def _round[T](step: Callable[[Array, T], T], carry: T) -> T:
    with jax.named_scope("round"):  # for profiles and launch counts
        return lax.fori_loop(np.int32(0), np.int32(ROUND), step, carry)


def _select[T](condition: Array, chosen: T, otherwise: T) -> T:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)


def _waits(program: Jaxpr) -> bool:
    return any(
        equation.primitive.name == "while"
        or (equation.primitive.name == "cond" and not equation.params.get("branches_platforms"))
        or any(map(_waits, jaxprs_in_params(equation.params)))
        for equation in program.eqns
    )


def _packing[T](like: T) -> tuple[Callable[[T], Any], Callable[[Any], T]]:
    """To and from a form whose scalars lie in a vector or two, each of which one kernel writes."""
    leaves, structure = jax.tree.flatten(like)
    scalars = {i: leaf.dtype for i, leaf in enumerate(leaves) if leaf.shape == ()}
    wide = any(dtype == np.float64 for dtype in scalars.values())
    groups: dict[Any, list[int]] = {}
    for i, dtype in scalars.items():
        if dtype in (bool, np.int32, np.float32, np.float64):  # float64 holds each exactly
            holder = np.float64 if wide else np.float32 if dtype == np.float32 else np.int32
            groups.setdefault(holder, []).append(i)

    def pack(tree: T) -> Any:
        rest = dict(enumerate(jax.tree.leaves(tree)))
        vectors = [jnp.array([rest.pop(i) for i in group], x) for x, group in groups.items()]
        return vectors, rest

    def unpack(packed: Any) -> T:
        found = dict(packed[1])
        for vector, group in zip(packed[0], groups.values(), strict=True):
            found |= {i: vector[place].astype(scalars[i]) for place, i in enumerate(group)}
        return jax.tree.unflatten(structure, [found[i] for i in range(len(leaves))])

    return pack, unpack
