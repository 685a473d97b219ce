"""A function of several numbers, evaluated for every combination of their values."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.custom_batching import custom_vmap
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from jaxdp.models.arrays import Array


def over_product(function: Callable[..., list[Array]], lines: list[Array]) -> list[Array]:
    """``function`` over the product of ``lines``, with length 1 along what a result ignores.

    Functions that differ only in the numbers that they hold share one compiled program.
    """
    scalars = (jax.ShapeDtypeStruct((), line.dtype) for line in lines)
    program, numbers = _without_numbers(jax.make_jaxpr(function)(*scalars))
    return (_run_compiled if program.recurs else _run)(program, numbers, lines)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A jaxpr that equals any other with the same operations."""

    operations: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    @property
    def recurs(self) -> bool:
        """Loops, branches and derivative rules differ in each trace, so would compile each time."""
        nested = (step for step in self.jaxpr.eqns if list(jaxprs_in_params(step.params)))
        return all(step.primitive.name.startswith(("jit", "scatter")) for step in nested)


def _without_numbers(traced: Any) -> tuple[_Program, list[Array]]:
    """A program that takes its constants and literals as leading arguments, and their values."""
    jaxpr = traced.jaxpr
    numbers = dict(zip(jaxpr.constvars, traced.consts, strict=True))

    def variable(atom: Any) -> Var:
        if not isinstance(atom, Literal):
            return atom
        kind: Any = atom.aval
        numbers[new := Var(kind)] = np.asarray(atom.val, kind.dtype)
        return new

    steps = [step.replace(invars=[*map(variable, step.invars)]) for step in jaxpr.eqns]
    outputs = [*map(variable, jaxpr.outvars)]
    inputs = [*numbers, *jaxpr.invars]
    variables = inputs + [result for step in steps for result in step.outvars]
    place = {variable: number for number, variable in enumerate(variables)}.get
    calls = ((step.primitive, *step.params.items(), *map(place, step.invars)) for step in steps)
    unnamed = jaxpr.debug_info.with_unknown_names()
    jaxpr = Jaxpr([], inputs, outputs, steps, jaxpr.effects, unnamed)
    return _Program((*calls, *map(place, outputs)), jaxpr), [*numbers.values()]


def _run(program: _Program, numbers: list[Array], lines: list[Array]) -> list[Array]:
    return _nested_vmap(functools.partial(jax.core.eval_jaxpr, program.jaxpr, [], *numbers), lines)


_run_compiled = jax.jit(_run, static_argnums=0)


def _nested_vmap(function: Callable[..., list[Array]], lines: list[Array]) -> list[Array]:
    """``vmap`` alone would copy one transition table for every discount."""
    if not lines:
        return function()
    shared: list[Array | None] = []

    def varying(value: Array) -> list[Array | None]:
        results = _nested_vmap(functools.partial(function, value), lines[1:])
        varies = _varies_with(value, results)
        shared.extend(None if own else x for x, own in zip(results, varies, strict=True))
        return [x if own else None for x, own in zip(results, varies, strict=True)]

    mapped = jax.vmap(varying)(lines[0])
    return [x if one is None else one[None] for x, one in zip(mapped, shared, strict=True)]


def _varies_with(value: Array, arrays: list[Array]) -> list[bool]:
    """Which arrays vary along the innermost ``vmap``, the one that maps ``value``."""
    flags: list[bool] = []
    identity = custom_vmap(lambda *arrays: ())

    @identity.def_vmap
    def _(size: int, has_axis: list[bool], *arrays: Array) -> tuple[Any, Any]:
        flags.extend(has_axis[1:])
        return (), ()

    identity(value, *arrays)
    return flags
