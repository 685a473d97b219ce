"""One MDP whose states are divided among devices.

Each device holds the rows of its own states, and every vector over states whole. A sweep ends by
gathering the new values on all devices, which then take the same decisions without another word.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxdp.arrays import Array, PyTree
from jaxdp.axes import member_axes, pytree, static
from jaxdp.models.base import MDP
from jaxdp.runtime.batch import Batch
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.process import Block, Constants, Process
from jaxdp.transitions.reductions import gather

_WHOLE = PartitionSpec()


def _divided_axis(mdp: MDP) -> str:
    """States, or for compressed rows their entries, whose partial sums the compiler then adds."""
    storage = mdp.transition_storage
    if storage is None:
        return "S"
    axis = storage.entry_axes[0]
    return axis if any(names[:1] == axis for names in member_axes(storage)) else "none"


def divided_leaves(batch: Batch) -> list[bool]:
    """For each leaf, whether the first axis of a member's part is divided among the devices."""
    axis = _divided_axis(batch.mdp)
    own = [names[:1] == axis for names in batch.mdp.member_axes()]
    return own + [False] * (len(batch.leaves) - len(own))


def over_states(function: Callable, mdp: MDP, division: "Division") -> Callable:
    """``function``, for a model whose `divided_leaves` were padded to fill every device."""
    return _OverStates(function, division) if _divided_axis(mdp) == "S" else function


@dataclasses.dataclass(frozen=True)
class Division:
    """S states in equal runs, one for each device of a mesh; the last runs may reach past S."""

    mesh: Any
    num_states: int

    @property
    def share(self) -> int:
        return -(-self.num_states // self.mesh.size)

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(self.mesh.axis_names)

    def on_each(self, function: Callable, in_specs: Any, out_specs: Any) -> Callable:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    # The rest run on one device, inside `on_each`.

    def first(self) -> Array:
        return lax.axis_index(self.mesh.axis_names) * self.share

    def own_rows[T](self, per_state: T) -> T:
        states = self.first() + jnp.arange(self.share, dtype=jnp.int32)
        return jax.tree.map(lambda x: gather(x, states.clip(max=self.num_states - 1)), per_state)

    def all_rows[T](self, own: T) -> T:
        names = self.mesh.axis_names
        return jax.tree.map(lambda x: lax.all_gather(x, names, tiled=True)[: self.num_states], own)


def _boxed[T](part: T) -> T:
    """With a first axis for the device, so that any pytree can differ from device to device."""
    return jax.tree.map(lambda x: jnp.asarray(x)[None], part)


def _unboxed[T](part: T) -> T:
    return jax.tree.map(lambda x: x[0], part)


@pytree
class ShardedProcess(Process):
    constants: Constants
    ends: Array | None
    parts: Process  # boxed: on each device, the rows of its states, whose successors are any
    division: Division = static()
    actions: int = static()

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.division.num_states, self.actions)

    @property
    def terminal(self) -> Array | None:
        return self.ends

    @property
    def fits_densely(self) -> bool:
        return False

    def _on_parts(self, function: Callable, out_specs: PartitionSpec = _WHOLE) -> Any:
        run = self.division.on_each(
            lambda part: function(_unboxed(part)), self.division.spec, out_specs
        )
        return run(self.parts)

    def map_blocks[T](self, function: Callable[..., T], *per_state: PyTree) -> T:
        division = self.division
        return self._on_parts(
            lambda part: division.all_rows(part.map_blocks(function, *division.own_rows(per_state)))
        )

    def block(self, states: Array) -> Block:
        share, names = self.division.share, self.division.mesh.axis_names

        def from_owners(part: Process) -> Block:
            owners = states // share, jnp.arange(len(states))
            # As plain rows, because a storage may hold arrays that do not run over states.
            block = part.block(states % share)
            block = dataclasses.replace(block, transitions=Padded(*block.transitions.outcomes()))
            return jax.tree.map(lambda x: lax.all_gather(x, names)[owners], block)

        return self._on_parts(from_owners)

    def _restrict(self, policy: Array, constants: Constants) -> Process:
        def restrict(part: Process) -> Process:
            return _boxed(part._restrict(self.division.own_rows(policy), constants))

        parts = self._on_parts(restrict, self.division.spec)
        return dataclasses.replace(self, constants=constants, parts=parts, actions=1)


@dataclasses.dataclass(frozen=True)
class _OverStates:
    function: Callable
    division: Division

    def __call__(self, mdp: MDP, *arguments: Any) -> Any:
        return self.function(_Divided(mdp, self.division), *arguments)


@dataclasses.dataclass(frozen=True)
class _Divided:
    """A model in all but its process."""

    mdp: MDP
    division: Division
    wide: bool = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.mdp, name)

    def widened(self) -> "_Divided":
        return dataclasses.replace(self, wide=True)

    def differentiable_process(self) -> Process:
        return self.process()

    @property
    def num_states(self) -> int:
        return self.division.num_states

    def process(self) -> Process:
        division = self.division
        leaves, structure = jax.tree.flatten(self.mdp)

        def build(*leaves: Array) -> tuple[Constants, Array | None, Process]:
            mdp = jax.tree.unflatten(structure, leaves)
            part = (mdp.widened() if self.wide else mdp).process_of_part(
                division.first(), division.share
            )
            cancellation = lax.all_gather(part.constants.cancellation, division.mesh.axis_names)
            constants = dataclasses.replace(part.constants, cancellation=cancellation.max())
            return constants, division.all_rows(part.terminal), _boxed(part)

        specs = tuple(division.spec if x[:1] == "S" else _WHOLE for x in self.mdp.member_axes())
        built = division.on_each(build, specs, (_WHOLE, _WHOLE, division.spec))(*leaves)
        constants, ends, parts = built
        return ShardedProcess(constants, ends, parts, division, self.mdp.num_actions)
