"""Derivatives of a solution, by the implicit rule (I - γP) dv = dT.

The solve itself is never differentiated. T is the algorithm's `Algorithm.fixed_point_map`.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxdp import programs
from jaxdp.arrays import Array, PyTree, is_traced, on_cpu, precision_of
from jaxdp.axes import axes, pytree, static
from jaxdp.bellman.backup import finite, following, under_policy
from jaxdp.chains.sensitivity import solve_chain
from jaxdp.loop import Algorithm, Problem
from jaxdp.models.base import MDP
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.members import apply, over_batch
from jaxdp.runtime.traced import absorbing_vmap, in_one_program, mesh_of, nested
from jaxdp.solution import Solution
from jaxdp.solvers.stages import policy_axes
from jaxdp.solvers.undiscounted.reaching import Reaching
from jaxdp.transitions.interface import cast
from jaxdp.transitions.process import Process

ACCURACY = 1e-6
# A larger batch is passed over one member at a time, to bound the temporaries.
_ENTRIES_AT_ONCE = 1 << 24


def with_derivative(
    solve: Callable[[MDP, Problem], Solution], mdp: MDP, problem: Problem
) -> Solution:
    """``solve(mdp, problem)``. Nothing more is traced unless a derivative is taken."""
    return with_rule(solve, _solution_tangents, mdp, problem)


class Perturbation(NamedTuple):
    """A model and a task, and the tangents of their leaves at some ``places``."""

    mdp: MDP
    task: PyTree
    fastest: MDP  # for linear solves only: this form drops zeros, whose derivatives still count
    places: tuple[int, ...]
    tangents: list[Array]

    def tangent_of[T](self, function: Callable[..., T], *others: tuple[Array, Array]) -> T:
        """The tangent of ``function(mdp, task, *others)``, given the others with their tangents."""
        leaves, structure = jax.tree.flatten((self.mdp, self.task))

        def moved(moving: list[Array], *rest: Array) -> T:
            return function(
                *jax.tree.unflatten(structure, _substituted(leaves, self.places, moving)), *rest
            )

        own = [leaves[place] for place in self.places], self.tangents
        primals, tangents = zip(own, *others, strict=True)
        return jax.jvp(moved, primals, tangents)[1]


def with_rule[T](
    compute: Callable[[MDP, Any], T],
    rule: Callable[[Perturbation, T], dict[str, Array]],
    mdp: MDP,
    task: PyTree,
) -> T:
    """``compute(mdp, task)``, a dataclass of whose fields some get a tangent from ``rule``."""
    leaves, structure = jax.tree.flatten((mdp, task))
    # Concrete leaves stay concrete, and so do all under an eager `grad`: both keep the fast paths.
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
    if not places:
        return compute(mdp, task)
    dtype, traced_discount = mdp.dtype, is_traced(mdp._complement)
    rest = _substituted(leaves, places, [None] * len(places))
    dtypes = [leaves[place].dtype for place in places]

    def restore(traced: Sequence[Any]) -> tuple[MDP, Any]:
        # An eager `grad` hands a Python number back as it is.
        pairs = zip(traced, dtypes, strict=True)
        arrays = [x if isinstance(x, jax.Array) else np.asarray(x, own) for x, own in pairs]
        model, task = jax.tree.unflatten(structure, _substituted(rest, places, arrays))
        # Under an eager `grad` a traced discount is known again, and may spare compiling γ = 1.
        if traced_discount and not is_traced(model._complement):
            model = model._with(maybe_undiscounted=bool((np.asarray(model._complement) == 0).any()))
        return model, task

    @jax.custom_jvp
    def computed(*traced: Array) -> T:
        with precision_of(dtype):
            return compute(*restore(traced))

    @functools.partial(computed.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[T, Any]:
        pairs = zip(places, tangents, strict=True)
        moving = {place: x for place, x in pairs if not isinstance(x, SymbolicZero)}
        with precision_of(dtype):
            result = computed(*primals)
            zeros = jax.tree.map(lambda x: zero_from_primal(x, symbolic_zeros=True), result)
            if not moving:
                return result, zeros
            model, task = restore(primals)
            fastest = model.fastest_form() if on_cpu() else model
            # Without `jit`, JAX spends time on every operand of every call.
            operands = model, task, None if fastest is model else fastest, result
            moved = programs.call(_tangents, (rule, tuple(moving)), *operands, [*moving.values()])
            return result, dataclasses.replace(zeros, **moved)

    with precision_of(dtype):
        return computed(*(leaves[place] for place in places))


def _substituted(leaves: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changed = dict(zip(places, new, strict=True))
    return [changed.get(place, leaf) for place, leaf in enumerate(leaves)]


def _tangents(
    rule: Callable,
    places: tuple[int, ...],
    mdp: MDP,
    task: PyTree,
    fastest: MDP | None,
    result: Any,
    tangents: list[Array],
) -> dict[str, Array]:
    return rule(
        Perturbation(mdp, task, mdp if fastest is None else fastest, places, tangents), result
    )


class LinearSystem(abc.ABC):
    """A `pytree` that stands for one member's matrix, which depends on the model."""

    @abc.abstractmethod
    def product(self, mdp: MDP, x: Array) -> Array:
        """``[S] -> [S]``, differentiable in both."""

    @abc.abstractmethod
    def solve(self, process: Process, rhs: Array, transposed: bool) -> Array:
        """Undoes `product` or its transpose, in float64. It is never differentiated itself."""


def solve_implicitly(change: Perturbation, system: LinearSystem, rhs: Array, sound: Array) -> Array:
    """The x whose product is ``rhs``, with derivatives of every order; NaN unless ``sound``."""

    def solve(transposed: bool, _: Callable, rhs: Array) -> Array:
        members = Batch.of(change.fastest, _Inverse(system, rhs, sound, transposed))
        return absorbing_vmap(functools.partial(over_batch, apply), members)

    # JAX transposes loops and custom rules only in the form that linearising gives them.
    zeros = jnp.zeros(rhs.shape, rhs.dtype)
    _, product = jax.linearize(functools.partial(on_members, system.product, change.mdp), zeros)
    solvers = (functools.partial(solve, transposed) for transposed in (False, True))
    return lax.custom_linear_solve(product, rhs, *solvers)


@pytree
class _Inverse:
    system: LinearSystem
    rhs: Array = axes("S")
    sound: Array
    transposed: bool = static()

    def __call__(self, mdp: MDP) -> Array:
        rhs, sound = self.rhs, self.sound
        # The system can be as ill-conditioned as 1 / (1 - γ), which float32 could not bear.
        with jax.enable_x64(True):
            system, wide = cast((self.system, jnp.where(sound, rhs, 0)), np.float64)
            x = system.solve(mdp.widened().process(), wide, self.transposed)
            # A failed member that the caller leaves out must not spoil shared parameters.
            unused = (rhs == 0).all() if self.transposed else False
            return jnp.where(sound, x, jnp.where(unused, 0, np.nan)).astype(rhs.dtype)


def _solution_tangents(change: Perturbation, solution: Solution) -> dict[str, Array]:
    algorithm, settings = change.task.algorithm, change.task.settings
    if cause := algorithm.lacks_derivative:
        raise NotImplementedError(f"{cause}, or pass the model through jax.lax.stop_gradient")
    sound, accuracy = solution.converged, jnp.fmin(settings.tol, ACCURACY)
    values, policy = (zero_unless(sound, x) for x in (finite(solution.values), solution.policy))

    def backed_up(mdp: MDP, problem: Problem) -> Array:
        return on_members(_Backup(problem.algorithm, policy).values, mdp, values)

    def derived(mdp: MDP, problem: Problem, values: Array) -> dict[str, Array]:
        return on_members(_Backup(problem.algorithm, policy).derived, mdp, values)

    # The chance of reaching a goal from a trap stays 0 while the same moves are possible.
    traps_end = isinstance(algorithm, Reaching)
    system = _PolicySystem(policy, accuracy, change.mdp.maybe_undiscounted, traps_end)
    moved = solve_implicitly(change, system, change.tangent_of(backed_up), sound)
    return {"values": moved, **change.tangent_of(derived, (values, moved))}


@pytree
class _Backup:
    algorithm: Algorithm
    policy: Array = axes(policy_axes)

    def values(self, mdp: MDP, values: Array) -> Array:
        return self.algorithm.fixed_point_map(mdp.differentiable_process(), values, self.policy)

    def derived(self, mdp: MDP, values: Array) -> dict[str, Array]:
        return self.algorithm.derived(mdp.differentiable_process(), values)


@pytree
class _PolicySystem(LinearSystem):
    """I - γP, over the states that are not terminal."""

    policy: Array = axes(policy_axes)
    accuracy: Array
    maybe_undiscounted: bool = static()
    traps_end: bool = static()

    def product(self, mdp: MDP, x: Array) -> Array:
        process = mdp.differentiable_process()
        x = process.zero_terminal(x)
        expected = under_policy(process, lambda block: block.expect(x), self.policy)
        return x - process.constants.discount * expected

    def solve(self, process: Process, rhs: Array, transposed: bool) -> Array:
        chain, traps = following(process, self.policy), (self.maybe_undiscounted, self.traps_end)
        return solve_chain(chain, rhs, self.accuracy, transposed, *traps)


def zero_unless(sound: Array, field: Array) -> Array:
    return jnp.where(sound.reshape(sound.shape + (1,) * (field.ndim - sound.ndim)), field, 0)


def on_members(method: Any, mdp: MDP, vectors: Array) -> Any:
    """``method(member, vector[S])`` for each member, where that is a method of a `pytree`."""
    return each_member(_Call(method.__self__, vectors, method.__name__), mdp)


@pytree
class _Call:
    owner: Any
    vector: Array = axes("S")
    method: str = static()

    def __call__(self, mdp: MDP) -> Any:
        return getattr(self.owner, self.method)(mdp, self.vector)


def each_member(task: Callable, mdp: MDP) -> Any:
    """`map_members` in a form whose transpose costs what the task does."""
    batch = Batch.of(mdp, task)
    if mesh_of(batch) is not None:
        return in_one_program(apply, batch)
    small = batch.size * mdp.sweep_entries <= _ENTRIES_AT_ONCE
    return nested(apply, small or mdp.sharing_rows() is not None, batch)
