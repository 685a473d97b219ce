"""Loops that suit an accelerator. On a CPU they are JAX's own.

An accelerator launches a kernel for nearly every scalar that a loop carries, and stands idle each
time that the host reads a loop's condition. Neither remedy here changes a result.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxdp.arrays import Array, on_cpu

T = TypeVar("T")

#: The steps between two tests of a condition, where a test costs more than a step.
ROUND = 8
_launch_bound = contextvars.ContextVar("launch_bound", default=False)


@contextlib.contextmanager
def launch_bound(applies: bool) -> Iterator[None]:
    """Whether the loops that are traced inside do so little in a step that they go in rounds."""
    token = _launch_bound.set(applies)
    try:
        yield
    finally:
        _launch_bound.reset(token)


def while_loop(unfinished: Callable[[T], Array], step: Callable[[T], T], carry: T) -> T:
    """``lax.while_loop``. The steps of a round that lie past the end are discarded."""
    if on_cpu() and not _launch_bound.get():
        return lax.while_loop(unfinished, step, carry)
    step = jax.jit(step)  # so that it is traced once
    traced = step.trace(carry)
    pack, unpack = _packing(traced.out_info)
    # If a step waits for the host anyway, a wasted one costs more than a test.
    in_rounds = _launch_bound.get() and not _waits(traced.jaxpr.jaxpr)

    def once(packed: Any) -> Any:
        before = unpack(packed)
        return pack(_only_if(unfinished(before), step, before) if in_rounds else step(before))

    def one_round(packed: Any) -> Any:
        return _round(lambda _, packed: once(packed), packed)

    body = one_round if in_rounds else once
    return unpack(lax.while_loop(lambda packed: unfinished(unpack(packed)), body, pack(carry)))


def repeat(step: Callable[[T], T], count: Array, carry: T) -> T:
    """``step``, ``count`` times. The first round runs without a test."""
    if not _launch_bound.get():
        return lax.fori_loop(np.int32(0), count, lambda _, carry: step(carry), carry)

    def one_round(number: Array, carry: T) -> T:
        left = count - number * ROUND
        return _round(lambda i, carry: _only_if(i < left, step, carry), carry)

    return lax.fori_loop(np.int32(1), -(-count // ROUND), one_round, one_round(np.int32(0), carry))


def whole_rounds(count: Array) -> Array:
    """The number of steps that `repeat` pays for, if it is asked for ``count``."""
    return -(-count // ROUND) * ROUND if _launch_bound.get() else count


def _round(step: Callable[[Array, T], T], carry: T) -> T:
    return lax.fori_loop(np.int32(0), np.int32(ROUND), step, carry)


def _only_if(condition: Array, step: Callable[[T], T], carry: T) -> T:
    return jax.tree.map(functools.partial(jnp.where, condition), step(carry), carry)


def _waits(program: Jaxpr) -> bool:
    return any(
        equation.primitive.name == "while"
        or (equation.primitive.name == "cond" and not equation.params.get("branches_platforms"))
        or any(map(_waits, jaxprs_in_params(equation.params)))
        for equation in program.eqns
    )


def _packing(like: T) -> tuple[Callable[[T], Any], Callable[[Any], T]]:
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
