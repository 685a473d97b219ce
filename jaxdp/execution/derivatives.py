"""Derivatives of a batch's solution, by the implicit rule: the solve is never differentiated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxdp.execution.batch import Batch
from jaxdp.execution.members import absorbing_vmap, over_batch
from jaxdp.execution.programs import nested
from jaxdp.execution.traced import in_one_program, mesh_of
from jaxdp.models.arrays import Array, is_traced, precision_of
from jaxdp.models.base import MDP
from jaxdp.solvers.derivative import Inverse, finite_q, fixed_point_map, soft_policy, system
from jaxdp.solvers.loop import Arguments
from jaxdp.solvers.solution import Solution

# The arguments that the fixed point depends on. The others only steer the way there.
_INFLUENTIAL = ("policy", "temperature")
_ACCURACY = 1e-6
# A larger batch is passed over one member at a time, to bound the temporaries.
_ENTRIES_AT_ONCE = 1 << 24


def with_derivative(
    solve: Callable[[MDP, Arguments], Solution],
    mdp: MDP,
    arguments: Arguments,
    ranks: dict[str, int],
) -> Solution:
    """``solve(mdp, arguments)``. Nothing more is traced unless a derivative is taken."""
    batch = Batch.of(mdp, [arguments], [ranks])
    # Concrete leaves stay concrete, and so do all under an eager `grad`: both keep the fast paths.
    places = [place for place, leaf in enumerate(batch.leaves) if is_traced(leaf)]
    if not places:
        return solve(mdp, arguments)
    restore, dtype = _restorer(mdp, batch, places), mdp.dtype
    influential = _influential(mdp, arguments)

    @jax.custom_jvp
    def solved(*leaves: Array) -> Solution:
        with precision_of(dtype):
            return solve(*restore(leaves)).replace(labels=None)

    @functools.partial(solved.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Solution, Solution]:
        moving = {
            place: tangent
            for place, tangent in zip(places, tangents, strict=True)
            if influential[place] and not isinstance(tangent, SymbolicZero)
        }
        with precision_of(dtype):
            solution = solved(*primals)
            zeros = jax.tree.map(lambda x: zero_from_primal(x, symbolic_zeros=True), solution)
            if not moving:
                return solution, zeros
            model, given = restore(primals)
            _check_rule(solution, given)
            now = Batch.of(model, [given], [ranks])
            found = _tangents(now, _fastest(model), solution, tuple(moving), [*moving.values()])
            return solution, zeros.replace(**found)

    with precision_of(dtype):
        return solved(*(batch.leaves[place] for place in places)).replace(labels=mdp.labels)


def _restorer(mdp: MDP, batch: Batch, places: list[int]) -> Callable[..., tuple[MDP, Arguments]]:
    """What puts leaves back at ``places``. It holds no traced value itself."""
    rest, labels = _substituted(batch, places, [None] * len(places)), mdp.labels
    traced_discount = is_traced(mdp._complement)

    def restore(leaves: Sequence[Array]) -> tuple[MDP, Arguments]:
        model, arguments = _substituted(rest, places, leaves).operands
        # Under an eager `grad` a traced discount is known again, and may spare compiling γ = 1.
        if traced_discount and not is_traced(model._complement):
            model = model._with(maybe_undiscounted=bool((np.asarray(model._complement) == 0).any()))
        return model._with(labels=labels), arguments

    return restore


def _substituted(batch: Batch, places: Sequence[int], leaves: Sequence[Array]) -> Batch:
    new = dict(zip(places, leaves, strict=True))
    return batch.with_leaves([new.get(place, leaf) for place, leaf in enumerate(batch.leaves)])


def _fastest(mdp: MDP) -> MDP:
    """For the linear solve only: this form drops zeros, whose derivatives still count."""
    return mdp if is_traced(mdp) or jax.default_backend() != "cpu" else mdp.fastest_form()


def _influential(mdp: MDP, arguments: Arguments) -> list[bool]:
    named = jax.tree.leaves_with_path(arguments)
    return [True] * len(mdp.member_ranks()) + [path[0].key in _INFLUENTIAL for path, _ in named]


def _check_rule(solution: Solution, arguments: Arguments) -> None:
    if solution.gain is not None:
        cause = "relative_value_iteration has no derivative; use a discount near 1"
    elif solution.history is not None:
        cause = "a solve that keeps its history has no derivative; leave out history"
    elif "start" in arguments:
        cause = "values that are solved only from start have no derivative; leave out start"
    else:
        return
    raise NotImplementedError(f"{cause}, or pass the model through jax.lax.stop_gradient")


@functools.partial(jax.jit, static_argnums=3)
def _tangents(
    batch: Batch, fastest: MDP, solution: Solution, places: tuple[int, ...], tangents: list[Array]
) -> dict[str, Array]:
    """The tangents of the solution's fields, given those of the leaves at ``places``."""
    mdp, arguments = batch.operands
    ranks, rank = batch.structure.unflatten(batch.ranks)[1], len(batch.shape)
    sound = solution.converged
    values, policy = (_zero_unless(sound, x) for x in (solution.values, solution.policy))
    policy_rank = policy.ndim - rank

    def change(function: Callable, *fields: Array, moved: Sequence[Array] = ()) -> Array:
        """The tangent of ``function(member, arguments, *fields)``; the last fields have moved."""

        def over_members(leaves: list[Array], last: Sequence[Array]) -> Array:
            model, arguments = _substituted(batch, places, leaves).operands
            own = *fields[: len(fields) - len(moved)], *last
            own_ranks = [x.ndim - rank for x in own]
            return _each(function, Batch.of(model, [arguments, *own], [ranks, *own_ranks]))

        primals = [batch.leaves[place] for place in places], [*fields[len(fields) - len(moved) :]]
        return jax.jvp(over_members, primals, (tangents, list(moved)))[1]

    # JAX transposes loops and custom rules only in the form that linearising gives them.
    _, product = jax.linearize(
        lambda x: _each(system, Batch.of(mdp, [policy, x], [policy_rank, 1])), values
    )

    def inverse(transposed: bool, _: Callable, rhs: Array) -> Array:
        accuracy = jnp.fmin(arguments["tol"], _ACCURACY)
        members = Batch.of(fastest, [policy, rhs, accuracy, sound], [policy_rank, 1, 0, 0])
        return absorbing_vmap(functools.partial(over_batch, Inverse(transposed)), members)

    found = {}
    given = _policy_tangent(batch, places, tangents, policy)
    if given:
        found["policy"] = given[0]
    pushed = change(fixed_point_map, values, policy, moved=given)
    solvers = (functools.partial(inverse, transposed) for transposed in (False, True))
    found["values"] = lax.custom_linear_solve(product, pushed, *solvers)
    if "temperature" in arguments:
        found["policy"] = change(soft_policy, values, moved=[found["values"]])
    if solution.q is not None:
        found["q"] = change(finite_q, values, moved=[found["values"]])
    return found


def _policy_tangent(
    batch: Batch, places: tuple[int, ...], tangents: list[Array], policy: Array
) -> list[Array]:
    """The tangent of the caller's policy in the solution's shape, if it has one."""
    place = batch.structure.unflatten(range(len(batch.leaves)))[1].get("policy")
    if place not in places:
        return []
    return [jnp.broadcast_to(tangents[places.index(place)], policy.shape)]


def _zero_unless(sound: Array, field: Array) -> Array:
    return jnp.where(sound.reshape(sound.shape + (1,) * (field.ndim - sound.ndim)), field, 0)


def _each(function: Callable, batch: Batch) -> Any:
    """`over_batch` in a form whose transpose costs what the function does."""
    if mesh_of(batch) is not None:
        return in_one_program(function, batch)
    mdp = batch.mdp
    at_once = mdp.shares_dense_dynamics or batch.size * mdp.sweep_entries <= _ENTRIES_AT_ONCE
    return nested(function, batch, at_once)
