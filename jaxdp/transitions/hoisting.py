"""Doing once, before a loop, the costly work that is the same in every trip.

XLA's CPU back end leaves such work inside the loop.
"""

from collections.abc import Callable

import jax
from jax.extend.core import Literal

from jaxdp.arrays import Array


def hoisted[T](function: Callable[[Array], T], like: Array) -> Callable[[Array], T]:
    """``function``, with each ``optimization_barrier`` that ignores its argument passed now.

    Everything else stays inside, where it fuses with its readers. The argument must have the
    shape and type of ``like``.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(like)
    program = traced.jaxpr
    varying, outside, inside, ready = set(program.invars), [], [], []
    for equation in program.eqns:
        read = (x for x in equation.invars if not isinstance(x, Literal))
        if equation.effects or not varying.isdisjoint(read):
            varying.update(equation.outvars)
            inside.append(equation)
            continue
        outside.append(equation)
        if equation.primitive.name == "optimization_barrier":
            ready += equation.outvars
        else:
            inside.append(equation)  # XLA drops whichever copy is not read
    unnamed = program.debug_info._replace(arg_names=None, result_paths=None)
    before = program.replace(eqns=outside, outvars=ready, debug_info=unnamed)
    rest = program.replace(eqns=inside, invars=[*ready, *program.invars], debug_info=unnamed)
    results = jax.core.eval_jaxpr(before, traced.consts, like)

    def remainder(argument: Array) -> T:
        leaves = jax.core.eval_jaxpr(rest, traced.consts, *results, argument)
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return remainder
