"""In what groups and order one device takes the members of a batch."""

import abc
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdp.execution.batch import Batch
from jaxdp.execution.programs import alone, in_turn, together
from jaxdp.execution.slices import LEAST_SWEEPS, Pace
from jaxdp.execution.views import SharedDynamics, Viewing
from jaxdp.models.arrays import adopt, core_count, on_host
from jaxdp.models.dense import DenseMDP

# What a sweep costs beyond reading its entries, in entries.
_SWEEP_OVERHEAD = 1 << 10
# About ten milliseconds of solving: enough to hide a dispatch, and little to wait for at the end.
_CHUNK_ENTRIES = 1 << 21
# A member this large hides the dispatch of a call of its own.
LARGE_ENTRIES = 1 << 18
# Below this many entries a sweep, an accelerator spends its time launching kernels.
LAUNCH_ENTRIES = 1 << 24
# Up to this size, a copy of the chain for each member costs less than reading all shared rows.
_SMALL_STATES = 64
# Each narrower `vmap` is compiled anew, so few widths are used.
_NARROWING = 8


def like_accelerator(platform: str) -> bool:
    """Whether to schedule as for a GPU, which ``JAXDP_SCHEDULE=gpu`` asks of a CPU too."""
    asked = os.environ.get("JAXDP_SCHEDULE", "")
    if asked not in ("", "gpu"):
        raise ValueError(f"JAXDP_SCHEDULE must be 'gpu' or unset, not {asked!r}")
    return bool(asked) or platform != "cpu"


def free_memory(device: Any) -> int:
    """Bytes. A device that does not say, such as a CPU, is taken to have a gigabyte to spare."""
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", 1 << 30) - stats.get("bytes_in_use", 0)


def sweeps_per_second(entries: int, platform: str) -> float:
    """A cautious guess. An accelerator is fast, but slow to start on anything."""
    return 2e9 / (entries + _SWEEP_OVERHEAD) if platform == "cpu" else 1 / (entries / 5e10 + 2e-5)


def shares_dense_rows(batch: Batch) -> bool:
    """Whether backing up all members at once is one matrix product, and a large one."""
    mdp = batch.mdp
    return (
        batch.size > 1
        and isinstance(mdp, DenseMDP)
        and mdp.num_states > _SMALL_STATES
        and (mdp.shares_dense_dynamics or math.prod(mdp.batch_shape) == 1)
    )


class Schedule(abc.ABC):
    """Runs a function on groups of a concrete batch's members.

    ``target`` is the device or sharding to run on; None leaves the batch where it lies.
    ``numbers`` are the members' places in the caller's batch.
    """

    #: The most members in a group, and how many groups may run at once.
    width = workers = 1

    def __init__(self, batch: Batch, target: Any, numbers: np.ndarray) -> None:
        self.batch, self.target, self.numbers = batch, target, numbers
        self.platform = "cpu" if target is None else _device(target).platform
        #: The work of one member's sweep.
        self.entries = batch.mdp.sweep_entries
        self.pace = Pace(sweeps_per_second(self.entries, self.platform), batch.mdp.num_states)
        self._x64 = jax.enable_x64.value
        self._loaded: tuple[bytes, Batch] | None = None

    def chunks(self, members: np.ndarray | None = None) -> list[np.ndarray]:
        members = np.arange(self.batch.size) if members is None else members
        return [members[i : i + self.width] for i in range(0, len(members), self.width)]

    def slots(self, count: int) -> int:
        """How many rows a group of ``count`` members has."""
        return self.width

    def cost(self, count: int) -> int:
        """How many members' work a group of ``count`` takes."""
        return count

    def longest_slice(self, count: int, spent: float) -> float:
        """The most sweeps for a group that has had ``spent``."""
        return math.inf

    def viewing(self, function: Callable) -> Callable:
        return function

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
        with jax.enable_x64(x64 or self._x64):
            if self.target is not None:
                rows = jax.tree.map(self._put, rows)
            return self._run(self.viewing(function), members, rows, shared)

    @abc.abstractmethod
    def _run(self, function: Callable, members: np.ndarray, rows: tuple, shared: tuple) -> Any: ...

    def rows(self, results: Any, which: Any) -> Any:
        """Some of a group's results, as NumPy arrays whose first axis runs over members."""
        return jax.tree.map(lambda x: np.asarray(x)[which], results)

    def padded(self, rows: Any, count: int) -> Any:
        """The inverse of `rows`. Spare slots repeat members, so they finish no later."""
        return jax.tree.map(lambda x: x[np.arange(self.slots(count)) % count], rows)

    def row_axes(self, count: int) -> tuple[int, ...]:
        return (self.slots(count),)

    def _put(self, array: Any) -> Any:
        if self.target is None:
            return adopt(np.asarray(array)) if np.ndim(array) else array
        return jax.device_put(array, self.target, may_alias=True)

    def _load(self, members: np.ndarray, select: Callable[[Batch], Batch]) -> Batch:
        """``select(batch)`` on the device, where it stays until other members need the room."""
        loaded = self._loaded
        if loaded is None or loaded[0] != members.tobytes():
            self._loaded = loaded = None
            chosen = select(self.batch.with_leaves(list(map(on_host, self.batch.leaves))))
            self._loaded = loaded = members.tobytes(), jax.tree.map(self._put, chosen)
        return loaded[1]

    def _place_shared(self) -> None:
        """Move what all members share to the device once, and not with each group."""
        if self.target is not None:
            pairs = zip(self.batch.leaves, self.batch.own_shapes, strict=True)
            leaves = [x if math.prod(own) > 1 else self._put(x) for x, own in pairs]
            self.batch = self.batch.with_leaves(leaves)


def _device(target: Any) -> Any:
    return next(iter(target.device_set)) if hasattr(target, "device_set") else target


class OneByOne(Schedule):
    """Each member as a single model, on views of the batch's arrays."""

    def __init__(self, batch: Batch, target: Any, numbers: np.ndarray) -> None:
        super().__init__(batch, target, numbers)
        self._place_shared()
        # With fewer members, the working memory of several at once would rival the batch's own.
        if batch.shape and batch.size >= 4 * core_count() and self.platform == "cpu":
            self.workers = core_count()

    def _member(self, members: np.ndarray) -> Batch:
        if not self.batch.shape:
            return self.batch

        def select(batch: Batch) -> Batch:
            member = batch.member(int(members[0]), lambda leaf, row: leaf[row])
            return batch.with_leaves(jax.tree.leaves(member))

        return self._load(members, select)

    def _run(self, function: Callable, members: np.ndarray, rows: tuple, shared: tuple) -> Any:
        return alone(function, self._member(members), rows, shared)

    def rows(self, results: Any, which: Any) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[None][which], results)

    def padded(self, rows: Any, count: int) -> Any:
        return jax.tree.map(lambda x: x[0], rows)

    def row_axes(self, count: int) -> tuple[int, ...]:
        return ()


class InTurn(Schedule):
    """Small members on a CPU: one after another within a group, and a group on each core."""

    def __init__(self, batch: Batch, target: Any, numbers: np.ndarray) -> None:
        super().__init__(batch, target, numbers)
        self.workers = core_count()
        self.width = min(
            -(-batch.size // (4 * self.workers)),
            1 + _CHUNK_ENTRIES // (self.entries + _SWEEP_OVERHEAD),
        )
        if target is not None:
            self.batch = jax.tree.map(self._put, batch)

    def _run(self, function: Callable, members: np.ndarray, rows: tuple, shared: tuple) -> Any:
        padded = np.resize(members, self.width).astype(np.int32)
        return in_turn(function, self.batch, padded, np.int32(len(members)), rows, shared)


class Together(Schedule):
    """``vmap`` over as many members as fit, in groups that narrow as their members finish."""

    def __init__(self, batch: Batch, target: Any, numbers: np.ndarray, width: int) -> None:
        super().__init__(batch, target, numbers)
        self._place_shared()
        self.width = -(-batch.size // -(-batch.size // width))
        self._shared = shares_dense_rows(batch)
        if self._shared:
            self.entries //= 16  # a matrix product reads each entry once for many members
        guess = self.width * sweeps_per_second(self.width * self.entries, self.platform)
        self.pace = Pace(guess, batch.mdp.num_states)
        self._narrowest = max(8 if self._shared else 1, LAUNCH_ENTRIES // self.entries)

    def slots(self, count: int) -> int:
        width = self.width
        while width > self._narrowest and count <= -(-width // _NARROWING):
            width = -(-width // _NARROWING)
        return width

    def cost(self, count: int) -> int:
        return count and self.slots(count)

    def longest_slice(self, count: int, spent: float) -> float:
        # Finished members cost time until the slice ends, so slices start short and double.
        return max(LEAST_SWEEPS, spent) if self.slots(1) < self.slots(count) else math.inf

    def viewing(self, function: Callable) -> Callable:
        return Viewing(function, SharedDynamics) if self._shared else function

    def _run(self, function: Callable, members: np.ndarray, rows: tuple, shared: tuple) -> Any:
        slots = self.slots(len(members))
        group = self._load(members, lambda batch: batch.take(np.resize(members, slots)))
        return together(function, group, slots, rows, shared)


def _members_that_fit(batch: Batch, memory: int) -> int:
    """With room for a float64 copy, the policy's rows, an LU factorisation and the iterates."""
    mdp = batch.mdp
    working = 8 * mdp.num_states * (32 + 4 * mdp.num_actions)
    if not shares_dense_rows(batch):
        working += 16 * mdp.sweep_entries + 24 * mdp.num_states**2 * (mdp.num_states <= 2048)
    return memory // (2 * batch.member_bytes + working)


def vectorises(batch: Batch, platform: str) -> bool:
    return like_accelerator(platform) or (shares_dense_rows(batch) and batch.size >= 4)


def schedule_for(batch: Batch, device: Any, numbers: np.ndarray) -> Schedule:
    """``device`` is None for a batch that lies on the default CPU device and can stay there."""
    if batch.shape and vectorises(batch, "cpu" if device is None else device.platform):
        memory = free_memory(device or jax.local_devices(backend="cpu")[0])
        width = _members_that_fit(batch, memory * 3 // 4)
        if width > 1:
            return Together(batch, device, numbers, width)
    elif batch.shape:
        few = batch.size < 4 * core_count()
        if batch.mdp.sweep_entries < (LARGE_ENTRIES if few else _CHUNK_ENTRIES):
            return InTurn(batch, device, numbers)
    return OneByOne(batch, device, numbers)
