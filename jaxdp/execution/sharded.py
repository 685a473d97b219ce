"""One MDP whose states are divided among devices.

Each device holds the rows of its own states, and every vector over states whole. A sweep ends by
gathering the new values on all devices, which then take the same decisions without another word.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.tree_util import register_dataclass

from jaxdp.execution.views import View
from jaxdp.models.arrays import Array
from jaxdp.models.base import MDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.generated import generate
from jaxdp.models.process import Block, Constants, Process
from jaxdp.models.reductions import gather
from jaxdp.models.rule import Rule

T = TypeVar("T")

_WHOLE = PartitionSpec()


def has_state_axis(mdp: MDP) -> list[bool]:
    """For each leaf, whether the first axis of a member's part runs over states."""
    if isinstance(mdp, FunctionMDP):
        return [False] * len(mdp.member_ranks())
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(mdp)]
    return [
        rank > 0 and (not name.startswith(".overflow") or name.endswith("segment_of_row"))
        for name, rank in zip(names, mdp.member_ranks(), strict=True)
    ]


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

    def own_rows(self, per_state: T) -> T:
        states = self.first() + jnp.arange(self.share, dtype=jnp.int32)
        return jax.tree.map(lambda x: gather(x, states.clip(max=self.num_states - 1)), per_state)

    def all_rows(self, own: T) -> T:
        names = self.mesh.axis_names
        return jax.tree.map(lambda x: lax.all_gather(x, names, tiled=True)[: self.num_states], own)


def _boxed(part: T) -> T:
    """With a first axis for the device, so that any pytree can differ from device to device."""
    return jax.tree.map(lambda x: jnp.asarray(x)[None], part)


def _unboxed(part: T) -> T:
    return jax.tree.map(lambda x: x[0], part)


@register_dataclass
@dataclasses.dataclass(frozen=True)
class ShardedProcess(Process):
    constants: Constants
    ends: Array | None
    parts: Process  # boxed: on each device, the rows of its states, whose successors are any
    division: Division = dataclasses.field(metadata={"static": True})
    actions: int = dataclasses.field(metadata={"static": True})

    @property
    def num_states(self) -> int:
        return self.division.num_states

    @property
    def num_actions(self) -> int:
        return self.actions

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

    def map_blocks(self, function: Callable[..., T], *per_state: Any) -> T:
        division = self.division
        return self._on_parts(
            lambda part: division.all_rows(part.map_blocks(function, *division.own_rows(per_state)))
        )

    def block(self, states: Array) -> Block:
        share, names = self.division.share, self.division.mesh.axis_names

        def from_owners(part: Process) -> Block:
            # Two sizes tell the leaves that have a row for each state from those that have not.
            other = jax.eval_shape(part.block, jnp.append(states, states[:1]))

            def choose(rows: Array, other: Any) -> Array:
                if rows.shape == other.shape:
                    return rows
                return lax.all_gather(rows, names)[states // share, jnp.arange(len(states))]

            return jax.tree.map(choose, part.block(states % share), other)

        return self._on_parts(from_owners)

    def _restrict(self, policy: Array, constants: Constants) -> Process:
        def restrict(part: Process) -> Process:
            return _boxed(part._restrict(self.division.own_rows(policy), constants))

        parts = self._on_parts(restrict, self.division.spec)
        return dataclasses.replace(self, constants=constants, parts=parts, actions=1)


@dataclasses.dataclass(frozen=True)
class _PartOfRule:
    """A rule for one device's states, counted from 0. Its parameters are ``(params, first)``."""

    rule: Rule
    num_states: int

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.rule, name)
        if name not in ("rows", "payoffs", "ends"):
            return attribute

        def shifted(params: Any, states: Array, *rest: Any, **named: Any) -> Any:
            states = (params[1] + states).clip(max=self.rule.num_states - 1)
            return attribute(params[0], states, *rest, **named)

        return shifted


@dataclasses.dataclass(frozen=True)
class OverStates(View):
    """A model whose tables, if it has any, were padded to fill the division's runs."""

    division: Division

    @property
    def num_states(self) -> int:
        return self.division.num_states

    def process(self) -> Process:
        division = self.division
        leaves, structure = jax.tree.flatten(self.mdp)

        def build(*leaves: Array) -> tuple[Constants, Array | None, Process]:
            mdp = jax.tree.unflatten(structure, leaves)
            if isinstance(mdp, FunctionMDP):
                rule: Any = _PartOfRule(mdp._rule, division.share)
                params = (mdp._params, division.first())
                part = generate(rule, params, mdp._discount, mdp._complement)
            else:
                part = mdp.process()
            cancellation = lax.all_gather(part.constants.cancellation, division.mesh.axis_names)
            constants = dataclasses.replace(part.constants, cancellation=cancellation.max())
            return constants, division.all_rows(part.terminal), _boxed(part)

        specs = tuple(division.spec if has else _WHOLE for has in has_state_axis(self.mdp))
        built = division.on_each(build, specs, (_WHOLE, _WHOLE, division.spec))(*leaves)
        constants, ends, parts = built
        return ShardedProcess(constants, ends, parts, division, self.mdp.num_actions)
