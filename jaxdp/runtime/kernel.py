"""Compiling a whole loop into one CPU kernel."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxdp.arrays import Array, on_cpu

T = TypeVar("T")


def as_one_kernel(function: Callable[..., T]) -> Callable[..., T]:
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
