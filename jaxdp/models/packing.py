"""Between full rows ``[..., S]`` and padded lists of entries ``[..., K]``."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models.arrays import Array, chunks, empty, in_parallel, namespace


def places_in_rows(rows: np.ndarray, count: int) -> np.ndarray:
    """For ascending row numbers below ``count``, each entry's position within its row."""
    lengths = np.bincount(rows, minlength=count)
    return np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]


def pack(dense: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns and values of the non-zero entries, of which no row has more than ``width``."""
    source = dense.reshape(-1, dense.shape[-1])
    shape = (*dense.shape[:-1], width)
    columns, values = empty(shape, np.int32), empty(shape, dense.dtype)

    def work(part: slice) -> None:
        block = source[part]
        found = np.flatnonzero(block != 0)
        targets = [table.reshape(-1, width)[part].reshape(-1) for table in (columns, values)]
        entries = block.take(found)
        found = found.astype(np.int32)
        rows = found // block.shape[1]
        slots: Any = slice(None)
        if found.size < len(block) * width:
            slots = rows * width + places_in_rows(rows, len(block))
            targets[0][:] = targets[1][:] = 0
        targets[0][slots], targets[1][slots] = found - rows * block.shape[1], entries

    in_parallel(work, chunks(*source.shape))
    return columns, values


def unpack(columns: Array, values: Array, size: int) -> Array:
    """Full rows ``[..., size]``, in which the values of a repeated column add up."""
    columns, values = namespace(columns, values).broadcast_arrays(columns, values)
    shape = (*values.shape[:-1], size)
    if isinstance(values, jax.Array):
        rows = [index[..., None] for index in np.indices(shape[:-1], np.int32, sparse=True)]
        return jnp.zeros(shape, values.dtype).at[*rows, columns].add(values)

    dense = empty(shape, values.dtype)
    columns, values = (x.reshape(-1, x.shape[-1]) for x in (columns, values))

    def work(part: slice) -> None:
        target = dense.reshape(-1)[part.start * size : part.stop * size]
        target.fill(0)
        slots = columns[part] + np.arange(0, target.size, size)[:, None]
        np.add.at(target, slots.ravel(), values[part].ravel())

    in_parallel(work, chunks(len(values), size))
    return dense


def take_columns(dense: Array, columns: Array) -> Array:
    """``dense[..., columns]`` row by row; batch axes broadcast."""
    xp = namespace(dense, columns)
    rank = max(dense.ndim, columns.ndim)
    dense, columns = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (dense, columns))
    return xp.take_along_axis(dense, columns, axis=-1)
