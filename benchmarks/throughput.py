"""The time of one sweep and the speed of memory, on any device, and cheap models of any size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from benchmarks.report import host_memory
from benchmarks.timing import best_time, timed

DISCOUNT = 0.9


def device_memory(device: jax.Device) -> int:
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory()


@cache
def memory_bandwidth(device: jax.Device, num_bytes: int = 2**30) -> float:
    """Bytes a second: the best of several ways to read an array far larger than any cache."""
    with jax.default_device(device):
        matrix = jnp.ones((num_bytes // 4 // 4096, 4096), jnp.float32)
    row = matrix[0]
    readers = [partial(jax.jit(jnp.sum), matrix), partial(jax.jit(jnp.dot), matrix, row)]
    if device.platform == "cpu":
        host = np.ones(matrix.shape, np.float32)
        readers += [partial(np.vdot, host, host), partial(np.dot, host, host[0])]
    return matrix.nbytes / min(best_time(read, 0.3, at_least=3) for read in readers)


def scramble(number: Any) -> Any:
    """A cheap hash of uint32 values, with the same result in NumPy and JAX."""
    number = (number ^ (number >> 16)) * np.uint32(0x45D9F3B)
    number = (number ^ (number >> 16)) * np.uint32(0x45D9F3B)
    return number ^ (number >> 16)


def hashed_rows(xp: Any, pair: Any, states: int, outcomes: int | None, dtype: Any) -> tuple:
    """Pseudo-random successors, probabilities and reward for the pairs numbered `s·A + a`.

    `xp` is NumPy or `jax.numpy`. `outcomes=None` gives full rows.
    """
    seed = scramble(xp.asarray(pair).astype(np.uint32) + np.uint32(1))
    outcome = xp.arange(outcomes or states, dtype=np.uint32)
    bits = seed[..., None] + outcome * np.uint32(0x9E3779B1)
    successors = scramble(bits) % np.uint32(states) if outcomes else outcome
    weights = ((bits >> 24) + 1).astype(np.int32).astype(dtype)
    reward = (seed >> 8).astype(np.int32).astype(dtype) / 2**24
    return successors.astype(np.int32), weights / weights.sum(-1, keepdims=True), reward


@dataclass(frozen=True)
class Hashed:
    """A model made by `hashed_rows`, which NumPy can check a part of without storing the rest."""

    form: str  # "dense", "sparse" or "function"
    states: int
    actions: int = 4
    outcomes: int | None = None
    members: int | None = None
    dtype: Any = np.float64

    @property
    def entries(self) -> int:
        return (self.members or 1) * self.states * self.actions * (self.outcomes or self.states)

    @property
    def nbytes(self) -> int:
        """The size of the stored table and rewards: the least that a sweep can read."""
        if self.form == "function":
            return 0
        itemsize = np.dtype(self.dtype).itemsize
        rewards = self.entries // (self.outcomes or self.states)
        return self.entries * (itemsize + 4 * (self.form == "sparse")) + rewards * itemsize

    def rows(self, xp: Any, pair: Any) -> tuple:
        return hashed_rows(xp, pair, self.states, self.outcomes, self.dtype)

    def model(self) -> Any:
        """Build it on the default device. float64 needs `jax.enable_x64`."""
        discount = np.dtype(self.dtype).type(DISCOUNT)
        if self.form == "function":

            def step(state: jax.Array, action: jax.Array, params: None) -> tuple:
                return self.rows(jnp, state * self.actions + action)

            return jaxdp.FunctionMDP(step, self.states, self.actions, discount)
        shape = (self.members,) * bool(self.members) + (self.states, self.actions)
        *table, rewards = jax.jit(
            lambda: self.rows(jnp, jnp.arange(math.prod(shape), dtype=np.int32).reshape(shape))
        )()
        if self.form == "dense":
            return jaxdp.DenseMDP(table[1], rewards, discount)
        return jaxdp.SparseMDP(*table, rewards, discount)

    def backup(self, values: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The first member's backup for a range of states, in NumPy."""
        pairs = np.arange(start * self.actions, stop * self.actions).reshape(-1, self.actions)
        successors, probabilities, rewards = self.rows(np, pairs)
        return (rewards + DISCOUNT * (probabilities * values[successors]).sum(-1)).max(-1)


def sweep_time(
    mdp: Any, values: Any, seconds: float, backup: Callable | None = None
) -> tuple[np.ndarray, float]:
    """One Bellman backup, and the shortest time that it takes once compiled."""
    sweep = partial(backup or jaxdp.bellman_backup, mdp, values)
    result, _ = timed(sweep)
    return np.asarray(result), best_time(sweep, seconds)
