"""The speed of a device's memory, and cheap models of any size."""

import os
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from benchmarks.timing import best_time

DISCOUNT = 0.9


def like_accelerator() -> bool:
    """Whether this is an accelerator, or a CPU that rehearses for one."""
    return jax.default_backend() != "cpu" or os.environ.get("JAXDP_SCHEDULE") == "gpu"


@cache
def memory_bandwidth(device: jax.Device, quick: bool = False) -> float:
    """Bytes a second: the best of several ways to read or copy an array larger than any cache."""
    num_bytes = 2**24 if quick else 2**30 if device.platform == "cpu" else 2**32
    with jax.default_device(device):
        matrix = jnp.ones((num_bytes // 4 // 4096, 4096), jnp.float32)
    row = matrix[0]
    readers = [partial(jax.jit(jnp.sum), matrix), partial(jax.jit(jnp.dot), matrix, row)]
    if device.platform == "cpu":
        host = np.ones(matrix.shape, np.float32)
        readers += [partial(np.vdot, host, host), partial(np.dot, host, host[0])]
    time = partial(best_time, seconds=0 if quick else 0.3, at_least=3)
    copying = time(partial(jax.jit(jnp.negative), matrix)) / 2  # it also writes each byte
    return matrix.nbytes / min(copying, *map(time, readers))


def scramble(number: Any) -> Any:
    """A cheap hash of uint32 values, with the same result in NumPy and JAX."""
    number = (number ^ (number >> 16)) * np.uint32(0x45D9F3B)
    number = (number ^ (number >> 16)) * np.uint32(0x45D9F3B)
    return number ^ (number >> 16)


@dataclass(frozen=True)
class Hashed:
    """A pseudo-random model, which NumPy can check a part of without storing the rest."""

    form: str  # "dense", "sparse" or "function"
    states: int
    actions: int = 4
    outcomes: int | None = None  # None gives full rows
    reach: int | None = None  # successors lie among this many next states, and not anywhere
    dtype: Any = np.float64

    @property
    def entries(self) -> int:
        return self.states * self.actions * (self.outcomes or self.states)

    @property
    def nbytes(self) -> int:
        """The size of the stored table and rewards: the least that a sweep can read."""
        if self.form == "function":
            return 0
        itemsize = np.dtype(self.dtype).itemsize
        rewards = self.entries // (self.outcomes or self.states)
        return self.entries * (itemsize + 4 * (self.form == "sparse")) + rewards * itemsize

    def rows(self, xp: Any, pair: Any) -> tuple:
        """Successors, probabilities and reward of the pairs `s·A + a`, in NumPy or `jax.numpy`."""
        pair = xp.asarray(pair).astype(np.uint32)
        seed = scramble(pair + np.uint32(1))
        outcome = xp.arange(self.outcomes or self.states, dtype=np.uint32)
        bits = seed[..., None] + outcome * np.uint32(0x9E3779B1)
        successors = scramble(bits) if self.outcomes else outcome
        if self.reach:
            successors = pair[..., None] // self.actions + successors % np.uint32(self.reach)
        if self.outcomes:
            successors %= np.uint32(self.states)
        weights = ((bits >> 24) + 1).astype(np.int32).astype(self.dtype)
        reward = (seed >> 8).astype(np.int32).astype(self.dtype) / 2**24
        return successors.astype(np.int32), weights / weights.sum(-1, keepdims=True), reward

    def stored(self) -> tuple:
        """All of the rows, built on the default device. Dense ones have no successors."""

        @jax.jit
        def build() -> tuple:
            pairs = jnp.arange(self.states * self.actions, dtype=np.int32)
            successors, *others = self.rows(jnp, pairs.reshape(-1, self.actions))
            return successors if self.outcomes else None, *others

        return build()

    def model(self, tables: tuple | None = None) -> jaxdp.MDP:
        """From the `stored` tables, or else as a function. float64 needs `jax.enable_x64`."""
        if tables is None:

            def step(state: jax.Array, action: jax.Array, params: Any) -> tuple:
                return self.rows(jnp, state * self.actions + action)

            # A function model takes its precision from its parameters.
            return jaxdp.FunctionMDP(step, self.states, self.actions, DISCOUNT, self.dtype(0))
        if tables[0] is None:
            return jaxdp.DenseMDP(*tables[1:], DISCOUNT)
        return jaxdp.SparseMDP(*tables, DISCOUNT)

    def backup(self, values: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The backup of a range of states, in NumPy."""
        pairs = np.arange(start * self.actions, stop * self.actions).reshape(-1, self.actions)
        successors, probabilities, rewards = self.rows(np, pairs)
        return (rewards + DISCOUNT * (probabilities * values[successors]).sum(-1)).max(-1)
