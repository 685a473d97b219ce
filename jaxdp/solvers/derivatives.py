"""Derivatives of a solution, by the implicit rule (I - γP) dv = dT.

The solve itself is never differentiated. T is the algorithm's `Algorithm.fixed_point_map`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxdp import programs
from jaxdp.arrays import Array, is_traced, on_cpu, precision_of
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import following, under_policy
from jaxdp.chains.sensitivity import solve_chain
from jaxdp.loop import Algorithm, Problem
from jaxdp.models.base import MDP
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.members import absorbing_vmap, apply, over_batch
from jaxdp.runtime.traced import in_one_program, mesh_of, nested
from jaxdp.solution import Solution
from jaxdp.solvers.arguments import policy_axes
from jaxdp.transitions.interface import cast

_ACCURACY = 1e-6
# A larger batch is passed over one member at a time, to bound the temporaries.
_ENTRIES_AT_ONCE = 1 << 24


def with_derivative(
    solve: Callable[[MDP, Problem], Solution], mdp: MDP, problem: Problem
) -> Solution:
    """``solve(mdp, problem)``. Nothing more is traced unless a derivative is taken."""
    leaves, structure = jax.tree.flatten((mdp, problem))
    # Concrete leaves stay concrete, and so do all under an eager `grad`: both keep the fast paths.
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
    if not places:
        return solve(mdp, problem)
    dtype, traced_discount = mdp.dtype, is_traced(mdp._complement)
    rest = _substituted(leaves, places, [None] * len(places))

    def restore(traced: Sequence[Array]) -> tuple[MDP, Problem]:
        model, problem = structure.unflatten(_substituted(rest, places, traced))
        # Under an eager `grad` a traced discount is known again, and may spare compiling γ = 1.
        if traced_discount and not is_traced(model._complement):
            model = model._with(maybe_undiscounted=bool((np.asarray(model._complement) == 0).any()))
        return model, problem

    @jax.custom_jvp
    def solved(*traced: Array) -> Solution:
        with precision_of(dtype):
            return solve(*restore(traced))

    @functools.partial(solved.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Solution, Solution]:
        pairs = zip(places, tangents, strict=True)
        moving = {place: x for place, x in pairs if not isinstance(x, SymbolicZero)}
        with precision_of(dtype):
            solution = solved(*primals)
            zeros = jax.tree.map(lambda x: zero_from_primal(x, symbolic_zeros=True), solution)
            if not moving:
                return solution, zeros
            model, problem = restore(primals)
            if cause := problem.algorithm.lacks_derivative:
                raise NotImplementedError(
                    f"{cause}, or pass the model through jax.lax.stop_gradient"
                )
            # For the linear solve only: this form drops zeros, whose derivatives still count.
            fastest = model.fastest_form() if on_cpu() else model
            operands = model, problem, fastest, solution, [*moving.values()]
            return solution, zeros.replace(**programs.call(_tangents, (tuple(moving),), *operands))

    with precision_of(dtype):
        return solved(*(leaves[place] for place in places))


def _substituted(leaves: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changed = dict(zip(places, new, strict=True))
    return [changed.get(place, leaf) for place, leaf in enumerate(leaves)]


def _tangents(
    places: tuple[int, ...],
    mdp: MDP,
    problem: Problem,
    fastest: MDP,
    solution: Solution,
    tangents: list[Array],
) -> dict[str, Array]:
    """The tangents of the solution's fields, given those of the leaves at ``places``."""
    leaves, structure = jax.tree.flatten((mdp, problem))
    primals, sound = [leaves[place] for place in places], solution.converged
    values, policy = (_zero_unless(sound, x) for x in (solution.values, solution.policy))

    def backed_up(moving: list[Array]) -> Array:
        model, problem = structure.unflatten(_substituted(leaves, places, moving))
        return _each(_FixedPointMap(problem.algorithm, values, policy), model)

    def derived(moving: list[Array], values: Array) -> dict[str, Array]:
        model, problem = structure.unflatten(_substituted(leaves, places, moving))
        return _each(_Derived(problem.algorithm, values), model)

    def inverse(transposed: bool, _: Callable, rhs: Array) -> Array:
        accuracy = jnp.fmin(problem.settings.tol, _ACCURACY)
        members = Batch.of(fastest, _Inverse(policy, rhs, accuracy, sound, transposed))
        return absorbing_vmap(functools.partial(over_batch, apply), members)

    # JAX transposes loops and custom rules only in the form that linearising gives them.
    _, product = jax.linearize(lambda x: _each(_System(policy, x), mdp), values)
    pushed = jax.jvp(backed_up, (primals,), (tangents,))[1]
    solvers = (functools.partial(inverse, transposed) for transposed in (False, True))
    moved = lax.custom_linear_solve(product, pushed, *solvers)
    return {"values": moved, **jax.jvp(derived, (primals, values), (tangents, moved))[1]}


@pytree
class _FixedPointMap:
    algorithm: Algorithm
    values: Array = axes("S")
    policy: Array = axes(policy_axes)

    def __call__(self, mdp: MDP) -> Array:
        return self.algorithm.fixed_point_map(
            mdp.differentiable_process(), self.values, self.policy
        )


@pytree
class _Derived:
    algorithm: Algorithm
    values: Array = axes("S")

    def __call__(self, mdp: MDP) -> dict[str, Array]:
        return self.algorithm.derived(mdp.differentiable_process(), self.values)


@pytree
class _System:
    """(I - γP) x, over the states that are not terminal."""

    policy: Array = axes(policy_axes)
    x: Array = axes("S")

    def __call__(self, mdp: MDP) -> Array:
        process = mdp.differentiable_process()
        x = process.zero_terminal(self.x)
        expected = under_policy(process, lambda block: block.expect(x), self.policy)
        return x - process.constants.discount * expected


@pytree
class _Inverse:
    """Undoes `_System` or its transpose. It is never differentiated itself."""

    policy: Array = axes(policy_axes)
    rhs: Array = axes("S")
    accuracy: Array
    sound: Array
    transposed: bool = static()

    def __call__(self, mdp: MDP) -> Array:
        rhs, accuracy, sound = self.rhs, self.accuracy, self.sound
        # The system is as ill-conditioned as 1 / (1 - γ), which float32 could not bear.
        with jax.enable_x64(True):
            chain = following(mdp.widened().process(), cast(self.policy, np.float64))
            wide = jnp.where(sound, rhs, 0).astype(np.float64)
            x = solve_chain(chain, wide, accuracy, self.transposed, mdp.maybe_undiscounted)
            # A failed member that the caller leaves out must not spoil shared parameters.
            unused = (rhs == 0).all() if self.transposed else False
            return jnp.where(sound, x, jnp.where(unused, 0, np.nan)).astype(rhs.dtype)


def _zero_unless(sound: Array, field: Array) -> Array:
    return jnp.where(sound.reshape(sound.shape + (1,) * (field.ndim - sound.ndim)), field, 0)


def _each(task: Callable, mdp: MDP) -> Any:
    """`map_members` in a form whose transpose costs what the task does."""
    batch = Batch.of(mdp, task)
    if mesh_of(batch) is not None:
        return in_one_program(apply, batch)
    small = batch.size * mdp.sweep_entries <= _ENTRIES_AT_ONCE
    return nested(apply, small or mdp.sharing_rows() is not None, batch)
