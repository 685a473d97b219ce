"""Which devices solve which part of a concrete batch, and where the results go."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdp import programs
from jaxdp.arrays import Array, PyTree, default_device, on_device, on_host
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.schedules import Schedule, schedule_for
from jaxdp.runtime.sharded import Division, divided_leaves, over_states
from jaxdp.solution import Solution

Index = tuple[slice, ...]


def read_devices(devices: Any) -> list[Any] | None:
    """The ``devices`` keyword as a list."""
    if devices is None:
        return None
    if isinstance(devices, str):
        try:
            return jax.devices(devices)
        except RuntimeError as error:
            raise ValueError(f"JAX has no {devices!r} devices here: {error}") from None
    listed = list(np.ravel(devices.devices if isinstance(devices, Mesh) else devices))
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise ValueError(
            f"devices must be a platform's name, a JAX device or a list of them, not {devices!r}"
        )
    if len(set(listed)) < len(listed):
        raise ValueError("devices lists a device twice")
    return listed


def outside_any_mesh() -> Any:
    """A context without the caller's ``jax.set_mesh``, which would force its devices on ours."""
    return (
        contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    )


def stays_on_cpu(batch: Batch) -> bool:
    """Whether it is on the CPU, where JAX computes by default, and nobody has placed any of it."""
    placed = any(getattr(leaf, "committed", False) for leaf in batch.leaves)
    return not placed and jax.default_device.value is None and jax.default_backend() == "cpu"


@dataclasses.dataclass(frozen=True)
class Placement:
    """A schedule for each of this process's parts of a batch.

    ``members`` is the results' device or sharding over the batch, and ``states`` that over states.
    """

    shape: tuple[int, ...]
    schedules: list[Schedule]
    members: Any = None
    states: NamedSharding | None = None
    spans_processes: bool = False

    @classmethod
    def of(cls, batch: Batch, devices: Sequence[jax.Device] | None = None) -> "Placement":
        numbers = np.arange(batch.size)
        if devices in (None, [default_device()]) and stays_on_cpu(batch):
            return cls(batch.shape, [schedule_for(batch, None, numbers)])
        # The host holds models whatever device is to solve them, so it has no say.
        placed = [i for i, leaf in enumerate(batch.leaves) if on_device(leaf)]
        if placed:
            leading = max(placed, key=lambda i: _claim(batch.leaves[i]))
            holders = batch.leaves[leading].sharding.device_set
            if devices is None or set(devices) == holders:
                if found := _where_it_lies(batch, leading):
                    return found
                devices = devices or sorted(holders, key=lambda device: device.id)
        if devices is not None and len(devices) > 1:
            return _spread(batch, devices)
        (device,) = _local(devices or [default_device()])
        return cls(batch.shape, [schedule_for(batch, device, numbers)], device)

    def gathered(self, table: Any) -> Any:
        """Results that have a row for each member, with the batch's axes and sharding."""

        def place(rows: np.ndarray) -> Array:
            rows = rows.reshape(self.shape + rows.shape[1:])
            if self.members is None:
                return self._from_all_processes(rows)
            if isinstance(self.members, jax.Device):
                return jax.device_put(rows, self.members)
            return jax.make_array_from_callback(rows.shape, self.members, rows.__getitem__)

        return jax.tree.map(place, table)

    def _from_all_processes(self, rows: np.ndarray) -> np.ndarray:
        """Members that divide unevenly have no sharding, so every process gets them all."""
        if not self.spans_processes or isinstance(self.schedules[0], AcrossDevices):
            return rows
        own = np.zeros(math.prod(self.shape), bool)
        for schedule in self.schedules:
            own[schedule.numbers] = True
        from jax.experimental import multihost_utils

        owners, parts = multihost_utils.process_allgather((own, rows))
        flat = parts.reshape(len(parts), len(own), *rows.shape[len(self.shape) :])
        return flat[owners.argmax(0), np.arange(len(own))].reshape(rows.shape)

    def over_states(self, results: PyTree) -> Any:
        """Results on the caller's mesh; a `Solution` is divided as the states were."""
        if (states := self.states) is None:
            return results

        def place(field: Array, *spec: Any) -> jax.Array:
            whole, sharding = np.asarray(field), NamedSharding(states.mesh, PartitionSpec(*spec))
            return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

        if not isinstance(results, Solution):
            return jax.tree.map(place, results)
        axes_after = {name: len(own) - 1 for name, own in results.trailing_axes().items()}

        def divide(path: tuple, field: Array) -> jax.Array:
            if (after := axes_after.get(path[0].name)) is None:
                return place(field)
            return place(field, *[None] * (field.ndim - 1 - after), *states.spec)

        return jax.tree.map_with_path(divide, results)


def _claim(leaf: jax.Array) -> tuple[bool, int]:
    """The largest array that is divided decides how the work is."""
    return not leaf.is_fully_replicated, leaf.nbytes


def _where_it_lies(batch: Batch, leading: int) -> Placement | None:
    leaf, own = batch.leaves[leading], batch.own_shapes[leading]
    sharding, rank = leaf.sharding, len(own)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.size == 1:
        return None
    if leaf.is_fully_replicated:  # share the work, and replicate the results
        spread = _spread(batch, list(sharding.mesh.devices.flat))
        whole = NamedSharding(sharding.mesh, PartitionSpec())
        return dataclasses.replace(spread, members=None, states=whole)
    spec = (*sharding.spec, *[None] * leaf.ndim)
    divided = [a != b for a, b in zip(leaf.shape, sharding.shard_shape(leaf.shape), strict=True)]
    if not any(divided[rank:]):
        spec = (*[None] * (len(batch.shape) - rank), *spec[:rank])
        members = NamedSharding(sharding.mesh, PartitionSpec(*spec))
        return _over_members(batch, members.devices_indices_map(batch.shape), members)
    # In the order of their states, so that each device keeps the rows that it has.
    indices: Mapping[Any, Index] = sharding.devices_indices_map(leaf.shape)
    devices = sorted(indices, key=lambda device: (indices[device][rank].start or 0, device.id))
    fits = divided[rank] and leaf.shape[rank] == batch.mdp.num_states
    states = NamedSharding(sharding.mesh, PartitionSpec(spec[rank])) if fits else None
    return _over_states(batch, devices, states)


def _spread(batch: Batch, devices: Sequence[jax.Device]) -> Placement:
    """Over members, which need no communication, if an axis has one for each device."""
    mesh, count = Mesh(np.array(devices), ("devices",)), len(devices)
    if not (axes := batch.axes_to_divide(count)):
        even = batch.mdp.num_states % count == 0
        states = NamedSharding(mesh, PartitionSpec("devices")) if even else None
        return _over_states(batch, devices, states)
    axis = next((i for i in axes if batch.shape[i] % count == 0), axes[0])
    size = batch.shape[axis]
    whole = [slice(None)] * len(batch.shape)
    indices = {
        device: (
            *whole[:axis],
            slice(i * size // count, (i + 1) * size // count),
            *whole[axis + 1 :],
        )
        for i, device in enumerate(devices)
    }
    members = NamedSharding(mesh, PartitionSpec(*[None] * axis, "devices"))
    return _over_members(batch, indices, None if size % count else members)


def _local(devices: Sequence[jax.Device]) -> list[Any]:
    local = [d for d in devices if d.process_index == jax.process_index(d.client)]
    if not local:
        raise ValueError("none of the devices belongs to this process")
    return local


def _piece(leaf: Array, index: Index, device: jax.Device) -> Array:
    """``leaf[index]``: the shard on ``device`` if it is just that, else a view where possible."""
    leaf = on_host(leaf)
    if not isinstance(leaf, jax.Array):
        return leaf[(*index, ...)]

    def bounds(index: Index) -> list[tuple[int, ...]]:
        whole = (*index, *[slice(None)] * leaf.ndim)
        return [part.indices(size) for part, size in zip(whole, leaf.shape, strict=False)]

    for shard in leaf.addressable_shards:
        if shard.device == device and bounds(shard.index) == bounds(index):
            return shard.data
    if len(leaf.devices()) == 1:
        return leaf[index]
    if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        raise ValueError(
            f"an array of shape {leaf.shape} is sharded unlike the largest of the model's; across "
            "processes, shard all arrays alike over members or over states, or replicate them"
        )
    return np.asarray(leaf)[index]


def _over_members(batch: Batch, indices: Mapping[Any, Index], members: Any) -> Placement:
    numbers, rank = np.arange(batch.size).reshape(batch.shape), len(batch.shape)
    schedules: dict[int, Schedule] = {}
    for device in _local(list(indices)):
        index = indices[device]
        leaves = []
        for leaf, own in zip(batch.leaves, batch.own_shapes, strict=True):
            parts = zip(index[rank - len(own) :], own, strict=True)
            leaves.append(
                _piece(leaf, tuple(p if n > 1 else slice(None) for p, n in parts), device)
            )
        part = numbers[index].ravel()
        if part[0] not in schedules:  # one replica is enough
            schedules[part[0]] = schedule_for(batch.with_leaves(leaves), device, part)
    spans = len({device.process_index for device in indices}) > 1
    return Placement(batch.shape, list(schedules.values()), members, None, spans)


def _over_states(
    batch: Batch, devices: Sequence[jax.Device], states: NamedSharding | None
) -> Placement:
    division = Division(Mesh(np.array(devices), ("states",)), batch.mdp.num_states)
    schedule = AcrossDevices(batch, division)
    return Placement(batch.shape, [schedule], None, states, division.mesh.is_multi_process)


class AcrossDevices(Schedule):
    """Each member in turn on all devices, which divide its states."""

    def __init__(self, batch: Batch, division: Division) -> None:
        self.division, self._whole = division, batch.mdp
        _local(list(division.mesh.devices))
        super().__init__(
            batch, NamedSharding(division.mesh, PartitionSpec()), np.arange(batch.size)
        )
        # Programs that communicate must start in the same order everywhere.
        self.workers, self.fuses = 1, False

    def _place_shared(self) -> None:
        divided = divided_leaves(self.batch)
        leaves = map(self._place, self.batch.leaves, self.batch.own_shapes, divided)
        self.batch = self.batch.with_leaves(list(leaves))

    def _place(self, leaf: Array, own: tuple[int, ...], divided: bool) -> jax.Array:
        mesh, axis = self.division.mesh, len(own)
        shape, sharding = list(np.shape(leaf)), self.target
        if divided:
            share = -(-shape[axis] // mesh.size)
            shape[axis] = share * mesh.size
            sharding = NamedSharding(mesh, PartitionSpec(*[None] * axis, "states"))
        shards = []
        for device, index in sharding.addressable_devices_indices_map(tuple(shape)).items():
            piece = _piece(leaf, index, device)
            if divided and piece.shape[axis] < share:
                missing = [(0, (i == axis) * (share - n)) for i, n in enumerate(piece.shape)]
                piece = np.pad(piece, missing)
            shards.append(jax.device_put(piece, device, may_alias=True))
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, shards)

    def _put[T](self, tree: T) -> T:
        return jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else self._place(x, (), False), tree
        )

    def _run(self, function: Callable, members: np.ndarray, rows: tuple, shared: tuple) -> Any:
        static = over_states(function, self._whole, self.division), self.target
        return programs.call(_on_member, static, self.batch, np.int32(members[0]), rows, shared)

    def agreed(self, sweeps: float) -> float:
        if not self.division.mesh.is_multi_process:
            return sweeps
        from jax.experimental import multihost_utils

        return float(multihost_utils.broadcast_one_to_all(np.float32(sweeps)))


def _on_member(
    function: Callable, whole: Any, batch: Batch, number: Array, rows: tuple, shared: tuple
) -> Any:
    results = function(*batch.member(number), *rows, *shared)
    return jax.lax.with_sharding_constraint(results, whole)
