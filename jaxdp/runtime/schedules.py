"""In what groups and order one device takes the members of a batch.

Each program calls ``function(mdp, task, *rows, *shared)`` for a member: ``rows`` have an entry for
each member of the group, and ``shared`` are the same for all.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp import programs
from jaxdp.arrays import Array, PyTree, core_count, default_device, moved, on_device, on_host
from jaxdp.runtime import tuning
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.buckets import bucket
from jaxdp.stepping import as_one_kernel

_SPARE_MEMORY = 1 << 30  # bytes that a device is taken to have if it does not say


def alone(function: Callable, batch: Batch, rows: tuple, shared: tuple) -> Any:
    """A batch without batch axes; nor have ``rows`` and the results."""
    return _fused(function)(*batch.operands, *rows, *shared)


def together(function: Callable, shape: tuple, batch: Batch, rows: tuple, shared: tuple) -> Any:
    """``vmap``: all members take each step, until the slowest has ended.

    There is one for each axis of ``shape``, so that no leaf is copied. ``rows`` and the results
    have one axis for all members.
    """

    def member(leaves: list[Array], rows: tuple) -> Any:
        return function(*batch.structure.unflatten(leaves), *rows, *shared)

    mapped, owns = member, [(1,) * (len(shape) - len(own)) + own for own in batch.own_shapes]
    for axis, size in reversed(list(enumerate(shape))):
        axes = [0 if own[axis] > 1 else None for own in owns]
        mapped = jax.vmap(mapped, (axes, 0), axis_size=size)
    leaves = [
        leaf.reshape([n for n in own if n > 1] + list(leaf.shape[len(own) :]))
        for leaf, own in zip(batch.leaves, batch.own_shapes, strict=True)
    ]
    results = mapped(leaves, jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), rows))
    return jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[len(shape) :]), results)


def in_turn(
    function: Callable, size: int, batch: Batch, rows: tuple, shared: tuple, count: Array
) -> Any:
    """The first ``count`` members one after another, so that each stays in cache until it ends."""

    def row(slot: Array, x: Array) -> Array:
        return lax.dynamic_index_in_dim(x, slot, keepdims=False, allow_negative_indices=False)

    @jax.jit
    def member(slot: Array) -> Any:
        own = jax.tree.map(functools.partial(row, slot), rows)
        return function(*batch.member(slot), *own, *shared)

    def store(slot: Array, results: PyTree) -> Any:
        write = functools.partial(
            lax.dynamic_update_index_in_dim, index=slot, axis=0, allow_negative_indices=False
        )
        return jax.tree.map(write, results, _fused(function, member)(slot))

    blank = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), member.eval_shape(count))
    loop = functools.partial(lax.fori_loop, np.int32(0), count, store)
    # XLA makes one kernel of the loop only if its body is one already.
    return (_fused(function, loop) if size >= tuning.TINY_MEMBERS else loop)(blank)


def _fused(function: Callable, around: Callable | None = None) -> Callable:
    """``function``, or something around it, as one CPU kernel if ``function`` says that it fits."""
    around = around or function
    return as_one_kernel(around) if getattr(function, "is_kernel", False) else around


def like_accelerator(platform: str) -> bool:
    """Whether to schedule as for a GPU, which ``JAXDP_SCHEDULE=gpu`` asks of a CPU too."""
    asked = os.environ.get("JAXDP_SCHEDULE", "")
    if asked not in ("", "gpu"):
        raise ValueError(f"JAXDP_SCHEDULE must be 'gpu' or unset, not {asked!r}")
    return bool(asked) or platform != "cpu"


def free_memory(device: jax.Device) -> int | None:
    """Bytes, or None for a device that does not say, such as a CPU."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if "bytes_limit" in stats else None


def for_vmap(batch: Batch, platform: str) -> Batch | None:
    """The batch as ``vmap`` should see it, or None if its members are better taken in turn."""
    accelerated = like_accelerator(platform)
    shared = batch.mdp.sharing_rows() if batch.size >= (2 if accelerated else 4) else None
    if shared is not None:
        return Batch.of(shared, batch.operands[1])
    return batch if accelerated else None


class Schedule:
    """Runs a function on one member of a concrete batch at a time, on views of its arrays.

    ``target`` is the device or sharding to run on; None is the CPU, where the batch lies already.
    ``numbers`` are the members' places in the caller's batch.
    """

    #: The most members in a group, and how many groups may run at once.
    width = workers = 1

    def __init__(self, batch: Batch, target: Any, numbers: np.ndarray) -> None:
        self.batch, self.target, self.numbers = batch, target, numbers
        self.device = default_device() if target is None else _device(target)
        self.accelerated = like_accelerator(self.device.platform)
        #: Whether a small member may be compiled into one CPU kernel.
        self.fuses = not self.accelerated
        #: The work of one member's sweep.
        self.entries = batch.mdp.sweep_entries
        self._x64 = jax.enable_x64.value
        self._loaded: tuple[bytes, Batch] | None = None
        if target is not None:
            self._place_shared()
        # With fewer members, the working memory of several at once would rival the batch's own.
        if batch.size >= 4 * core_count() and self.device.platform == "cpu":
            self.workers = core_count()

    def chunks(self, members: np.ndarray | None = None) -> list[np.ndarray]:
        members = np.arange(self.batch.size) if members is None else members
        return [members[i : i + self.width] for i in range(0, len(members), self.width)]

    def cost(self, count: int) -> int:
        """How many members' work a group of ``count`` takes."""
        return count

    def regroups(self, count: int, running: int) -> bool:
        """Whether it pays to leave the finished members of a group behind."""
        return self.cost(running) < self.cost(count)

    def longest_slice(self, count: int, spent: float) -> float:
        """The most sweeps for a group that has had ``spent``."""
        return math.inf

    def agreed(self, sweeps: float) -> float:
        """The same number in all processes that run the same program."""
        return sweeps

    def run(
        self,
        function: Callable,
        members: np.ndarray,
        rows: tuple = (),
        shared: tuple = (),
        x64: bool = False,
    ) -> Any:
        """A group's results. They and ``rows`` are in the form that `padded` gives."""
        # JAX's settings belong to the thread.
        with jax.enable_x64(x64 or self._x64), jax.default_device(self.device):
            return self._run(function, members, self._put(rows), shared)

    def _run(self, function: Callable, members: np.ndarray, rows: tuple, shared: tuple) -> Any:
        member = self.batch
        if member.shape:
            member = self._load(members, lambda batch: batch.take(int(members[0])))
        return programs.call(alone, (function,), member, rows, shared)

    def rows(self, results: PyTree, which: Any) -> Any:
        """Some of a group's results, as NumPy arrays whose first axis runs over members."""
        return jax.tree.map(lambda x: np.asarray(x)[None][which], results)

    def padded(self, rows: Any, count: int) -> Any:
        """The inverse of `rows`."""
        return jax.tree.map(lambda x: x[0], rows)

    def _put[T](self, tree: T) -> T:
        return tree if self.target is None else moved(tree, self.target)

    def _load(self, members: np.ndarray, select: Callable[[Batch], Batch]) -> Batch:
        """``select(batch)`` on the device, where it stays until other members need the room."""
        loaded = self._loaded
        if loaded is None or loaded[0] != members.tobytes():
            self._loaded = loaded = None
            self._loaded = loaded = members.tobytes(), self._put(select(self._on_host))
        return loaded[1]

    @functools.cached_property
    def _on_host(self) -> Batch:
        pairs = zip(self.batch.leaves, self.batch.own_shapes, strict=True)
        return self.batch.with_leaves([on_host(x) if own else x for x, own in pairs])

    def _place_shared(self) -> None:
        """Move what all members share to the device once, and not with each group."""
        leaves, owns = dict(enumerate(self.batch.leaves)), self.batch.own_shapes
        leaves |= self._put({i: leaves[i] for i, own in enumerate(owns) if math.prod(own) == 1})
        self.batch = self.batch.with_leaves(list(leaves.values()))


def _device(target: Any) -> Any:
    return min(target.addressable_devices, key=str) if hasattr(target, "device_set") else target


class InGroups(Schedule):
    """Groups have one of a few widths, so that batches of many sizes share their programs."""

    def slots(self, count: int) -> int:
        """How many rows a group of ``count`` members has."""
        return self.width

    def rows(self, results: PyTree, which: Any) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[which], results)

    def padded(self, rows: Any, count: int) -> Any:
        """Spare slots repeat members, so they finish no later."""
        return jax.tree.map(lambda x: x[np.arange(self.slots(count)) % count], rows)

    def _group(self, members: np.ndarray) -> Batch:
        slots = self.slots(len(members))
        return self._load(members, lambda batch: batch.take(np.resize(members, slots)))


class InTurn(InGroups):
    """Small members on a CPU: one after another within a group, and a group on each core."""

    def __init__(self, batch: Batch, target: Any, numbers: np.ndarray) -> None:
        super().__init__(batch, target, numbers)
        self.workers = core_count()
        most = 1 + tuning.GROUP_ENTRIES // (self.entries + tuning.SWEEP_OVERHEAD)
        share = -(-batch.size // (2 * self.workers))
        self.width = min(1 << (most.bit_length() - 1), 1 << (share - 1).bit_length())

    def _run(self, function: Callable, members: np.ndarray, rows: tuple, shared: tuple) -> Any:
        # Every core has a group already, so sharing an operation among threads only costs.
        options = (("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),)
        operands = self._group(members), rows, shared, np.int32(len(members))
        return programs.call(in_turn, (function, self.width), *operands, options=options)


class Together(InGroups):
    """``vmap`` over as many members as fit, in groups that narrow as their members finish."""

    def __init__(self, batch: Batch, target: Any, numbers: np.ndarray, most: int) -> None:
        super().__init__(batch, target, numbers)
        self.workers, self.fuses = 1, False
        self.width = min(most, bucket(-(-batch.size // -(-batch.size // most)), steps=8))
        # Padding a batch that lies on the device already would copy it.
        self._whole = most >= batch.size and _is_resident(batch)
        if self._whole:
            self.width = batch.size
        shared = not getattr(batch.mdp.transition_storage, "may_copy", True)
        if shared:
            self.entries //= 16  # a matrix product reads each entry once for many members
        self._narrowest = max(8 if shared else 1, tuning.LAUNCH_ENTRIES // self.entries)

    def slots(self, count: int) -> int:
        width = self.width
        while width > self._narrowest and count <= -(-width // tuning.NARROWING):
            width = -(-width // tuning.NARROWING)
        return width

    def cost(self, count: int) -> int:
        return count and self.slots(count)

    def longest_slice(self, count: int, spent: float) -> float:
        # Finished members cost time until the slice ends, so slices start short and double.
        return max(32.0, spent) if self.slots(1) < self.slots(count) else math.inf

    def _run(self, function: Callable, members: np.ndarray, rows: tuple, shared: tuple) -> Any:
        if self._whole and len(members) == self.width:
            group = self._load(members, lambda batch: batch)
            return programs.call(together, (function, group.shape), group, rows, shared)
        static = function, (self.slots(len(members)),)
        return programs.call(together, static, self._group(members), rows, shared)


def _is_resident(batch: Batch) -> bool:
    return on_device(max(batch.leaves, key=lambda leaf: leaf.nbytes))


def _members_that_fit(batch: Batch, memory: int) -> int:
    """With room for the policy's rows, an LU factorisation and the iterates."""
    mdp = batch.mdp
    working = 8 * mdp.num_states * (32 + 4 * mdp.num_actions)
    if getattr(mdp.transition_storage, "may_copy", True):
        working += 16 * mdp.sweep_entries + 24 * mdp.num_states**2 * (mdp.num_states <= 2048)
    if _is_resident(batch) and working * batch.size <= memory:
        return batch.size
    return memory // (2 * batch.member_bytes + working)


def _check_room(batch: Batch, device: jax.Device, free: int) -> None:
    """Members are streamed, but one must fit, beside the least that a solve keeps of it."""
    mdp, pairs = batch.mdp, zip(batch.leaves, batch.own_shapes, strict=True)
    needed = sum(x.nbytes // math.prod(own) for x, own in pairs if not on_device(x))
    needed += 4 * mdp.num_states * mdp.dtype.itemsize
    if needed > free:
        raise MemoryError(
            f"a model of {mdp.num_states:,} states needs at least {needed / 2**20:,.0f} MiB on "
            f"{device}, which has {free / 2**20:,.0f} MiB free; pass devices='cpu', or several "
            "devices to divide its states among"
        )


def schedule_for(batch: Batch, device: jax.Device | None, numbers: np.ndarray) -> Schedule:
    """``device`` is None for a batch that lies on the default CPU device and can stay there."""
    chosen = device or default_device()
    if (free := free_memory(chosen)) is not None:
        _check_room(batch, chosen, free)
    if not batch.shape:
        return Schedule(batch, device, numbers)
    if (vectorised := for_vmap(batch, chosen.platform)) is not None:
        if (most := _members_that_fit(vectorised, (free or _SPARE_MEMORY) * 3 // 4)) > 1:
            return Together(vectorised, device, numbers, most)
    elif batch.size > 1 and batch.mdp.sweep_entries < (
        tuning.LARGE_ENTRIES if batch.size < 4 * core_count() else tuning.GROUP_ENTRIES
    ):
        return InTurn(batch, device, numbers)
    return Schedule(batch, device, numbers)
