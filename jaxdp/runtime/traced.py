"""A batch inside the caller's transformation, where everything must be one program."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import AxisType, NamedSharding, PartitionSpec, auto_axes

from jaxdp import programs, stepping
from jaxdp.arrays import Array, PyTree, adopt, default_device, precision_of
from jaxdp.chains.linear import run_if
from jaxdp.loop import WIDENED_AFTER, Problem, Slice, Stage, fits_kernel
from jaxdp.models.base import MDP
from jaxdp.runtime import tuning
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.schedules import for_vmap, like_accelerator
from jaxdp.runtime.sharded import Division, divided_leaves, over_states
from jaxdp.solution import Solution


def solve_traced(batch: Batch) -> Solution:
    """``batch`` holds a model and a `Problem`."""
    (mdp, problem), platform = batch.operands, default_device().platform
    in_turn = for_vmap(batch, platform) is None and mesh_of(batch) is None
    light = tuning.light(batch.size * mdp.sweep_entries, mdp.num_actions)
    whole = Whole(
        in_turn and fits_kernel(mdp, problem),
        light if like_accelerator(platform) else stepping.Light(),
    )
    # Around the schedule too: `vmap` traces a loop again after the function has returned.
    widens = mdp.dtype == np.float32 and problem.algorithm.may_widen
    with jax.enable_x64(widens or jax.enable_x64.value):
        return in_one_program(whole, batch)


@dataclasses.dataclass(frozen=True)
class Whole:
    """Every stage that a member may need, for a caller's ``jit``, where no host can step in."""

    small: bool
    light: stepping.Light

    def __call__(self, mdp: MDP, problem: Problem) -> Solution:
        def solve(stage: Stage, wanted: Any) -> Solution:
            small = self.small and stage == Stage()
            work = Slice(stage, True, False, small, self.light)
            # Under vmap every member runs each stage that any member needs, if only for no steps.
            return work(mdp, problem, None, jnp.where(wanted, np.float32(np.inf), np.float32(0)))[1]

        def at_any_discount(widened: bool, wanted: Any) -> Solution:
            if not mdp.maybe_undiscounted or problem.algorithm.undiscounted() is None:
                return solve(Stage(False, widened), wanted)
            is_one = mdp._complement == 0
            solution = solve(Stage(False, widened), wanted & ~is_one)
            wanted &= is_one
            return run_if(wanted, lambda _: solve(Stage(True, widened), wanted), solution)

        solution = at_any_discount(False, np.True_)
        if mdp.dtype != np.float32 or not problem.algorithm.may_widen:
            return solution
        stuck = (solution.status == WIDENED_AFTER[0]) | (solution.status == WIDENED_AFTER[1])
        return run_if(stuck, lambda _: at_any_discount(True, stuck), solution)


def absorbing_vmap(run: Callable[[Batch], Any], batch: Batch) -> Any:
    """``run(batch)``, where a caller's ``vmap`` becomes one more batch axis and gets its schedule.

    It has no reverse-mode derivative.
    """
    if batch.is_concrete:
        return run(batch)
    mapped = custom_vmap(lambda leaves: run(batch.with_leaves(leaves)))

    @mapped.def_vmap
    def _(size: int, has_axis: list[list[bool]], leaves: list[Array]) -> tuple[Any, Any]:
        def axis_first(leaf: Array, has: bool, own: tuple[int, ...]) -> Array:
            padding = (1,) * (len(batch.shape) - len(own))
            return leaf.reshape(size, *padding, *leaf.shape[1:]) if has else leaf

        wider = batch.with_leaves(list(map(axis_first, leaves, has_axis[0], batch.own_shapes)))
        with precision_of(wider.mdp.dtype):
            results = jax.tree.map(adopt, absorbing_vmap(run, wider))
        return results, jax.tree.map(lambda _: True, results)

    return mapped(batch.leaves)


def in_one_program(function: Callable, batch: Batch) -> Any:
    """``function`` of each member, with the batch's axes."""
    if (mesh := mesh_of(batch)) is None:
        return _on_one_device(function, batch)
    auto = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    axis = _member_axis(batch, mesh.size)
    spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, mesh.axis_names)

    def run(batch: Batch) -> Any:
        if axis is None:
            return _over_states(function, batch, auto)
        return _over_members(function, batch, auto, axis)

    if mesh == auto:
        return run(batch)
    with jax.sharding.use_abstract_mesh(mesh):
        return auto_axes(run, out_sharding=NamedSharding(mesh, spec))(batch)


def nested(function: Callable, vectorised: bool, batch: Batch) -> Any:
    """All members, by one ``vmap`` or loop for each batch axis.

    Its transpose costs what it does. Picking members by number would add a whole leaf's cotangent
    for each of them.
    """
    if not batch.shape:
        return function(*batch.operands)
    (size, *others), varying, shared = batch.shape, {}, {}
    for place, (leaf, own) in enumerate(zip(batch.leaves, batch.own_shapes, strict=True)):
        if len(own) > len(others) and own[0] == size:
            varying[place] = leaf
        else:
            shared[place] = leaf[0] if len(own) > len(others) else leaf

    def inner(own: dict[int, Array]) -> Any:
        leaves = [leaf for _, leaf in sorted((shared | own).items())]
        return nested(function, vectorised, batch.with_leaves(leaves))

    if vectorised:
        return jax.vmap(inner)(varying)
    return lax.map(jax.checkpoint(inner, prevent_cse=False), varying)


def _on_one_device(function: Callable, batch: Batch) -> Any:
    vectorised = for_vmap(batch, default_device().platform)
    return programs.call(nested, (function, vectorised is not None), vectorised or batch)


def mesh_of(batch: Batch) -> Any:
    """The mesh over which some leaf may be divided. Only explicit axes show in a traced type."""
    for leaf in batch.leaves:
        sharding = jax.typeof(leaf).sharding
        mesh = sharding.mesh
        if mesh.size > 1 and not mesh.manual_axes and (mesh.auto_axes or any(sharding.spec)):
            return mesh
    return None


def _member_axis(batch: Batch, count: int) -> int | None:
    """The batch axis to divide among ``count`` devices, or None to divide the states."""
    for leaf, own in zip(batch.leaves, batch.own_shapes, strict=True):
        if any(jax.typeof(leaf).sharding.spec[len(own) :]):
            return None
    return next(
        (axis for axis in batch.axes_to_divide(count) if batch.shape[axis] % count == 0), None
    )


def _over_members(function: Callable, batch: Batch, mesh: Any, axis: int) -> Any:
    def spec(own: tuple[int, ...]) -> PartitionSpec:
        place = axis - len(batch.shape) + len(own)
        divided = place >= 0 and own[place] > 1
        return PartitionSpec(*[None] * place, mesh.axis_names) if divided else PartitionSpec()

    return jax.shard_map(
        lambda leaves: _on_one_device(function, batch.with_leaves(leaves)),
        mesh=mesh,
        in_specs=(list(map(spec, batch.own_shapes)),),
        out_specs=spec(batch.shape),
        check_vma=False,
    )(batch.leaves)


def _over_states(function: Callable, batch: Batch, mesh: Any) -> Any:
    division = Division(mesh, batch.mdp.num_states)

    def constrain(tree: PyTree, *spec: Any) -> Any:
        return lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(*spec)))

    def place(leaf: Array, own: tuple[int, ...], divided: bool) -> Array:
        if not divided:
            return constrain(leaf)
        missing = -leaf.shape[len(own)] % mesh.size
        padded = jnp.pad(leaf, [(0, missing * (i == len(own))) for i in range(leaf.ndim)])
        return constrain(padded, *[None] * len(own), mesh.axis_names)

    function, divided = over_states(function, batch.mdp, division), divided_leaves(batch)
    batch = batch.with_leaves(list(map(place, batch.leaves, batch.own_shapes, divided)))
    return constrain(programs.call(nested, (function, False), batch))
