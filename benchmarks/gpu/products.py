"""One sweep from other libraries' matrix products, on the same device and the same arrays."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.gpu.throughput import DISCOUNT, Hashed
from benchmarks.timing import best_time


def torch_sweep(tables: tuple, values: jax.Array) -> Callable:
    import torch

    transitions, rewards, values = map(torch.from_dlpack, (*tables[1:], values))
    values = values.reshape(-1, values.shape[-1], 1)
    matrices = transitions.reshape(len(values), -1, values.shape[1])

    def sweep() -> Any:
        best = (rewards + DISCOUNT * torch.bmm(matrices, values).reshape(rewards.shape)).amax(-1)
        return best.ravel()[:8].tolist()  # reading part of the result waits for all of it

    return sweep


def csr_sweep(array_module: str, sparse_module: str, tables: tuple, values: jax.Array) -> Callable:
    xp, sparse = map(importlib.import_module, (array_module, sparse_module))
    successors, probabilities, rewards, values = map(xp.from_dlpack, (*tables, values))
    starts = xp.arange(0, successors.size + 1, successors.shape[-1], dtype=xp.int32)
    entries = probabilities.ravel(), successors.ravel(), starts
    matrix = sparse.csr_matrix(entries, shape=(rewards.size, len(values)))

    def sweep() -> Any:
        q_values = rewards + DISCOUNT * (matrix @ values).reshape(rewards.shape)
        best = q_values[:, 0]
        for column in q_values.T[1:]:  # several times faster than a reduction over a short axis
            best = xp.maximum(best, column)
        return best[:8].tolist()

    return sweep


# For a form and a platform: the baseline's name, the package that it needs, and its sweep.
BASELINES = {
    ("dense", "cpu"): ("PyTorch", "torch", torch_sweep),
    ("dense", "gpu"): ("PyTorch", "torch", torch_sweep),
    ("sparse", "cpu"): ("SciPy", "scipy", partial(csr_sweep, "numpy", "scipy.sparse")),
    ("sparse", "gpu"): ("CuPy", "cupy", partial(csr_sweep, "cupy", "cupyx.scipy.sparse")),
}


def time_baseline(spec: Hashed, values: jax.Array, seconds: float) -> dict | None:
    """Its name, its time and its first values, or why it failed. None if none is installed."""
    name, package, make = BASELINES.get((spec.form, values.device.platform), (None,) * 3)
    if name is None or not importlib.util.find_spec(package):
        return None
    try:
        sweep = make(jax.block_until_ready(jax.jit(partial(spec.tables, jnp))()), values)
        return {"name": name, "answer": sweep(), "seconds": best_time(sweep, seconds)}
    except Exception as error:
        return {"name": name, "failed": f"{type(error).__name__}: {error}"}
