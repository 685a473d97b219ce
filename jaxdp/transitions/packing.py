"""Between full rows ``[..., S]`` and padded lists of entries ``[..., K]``."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, chunks, empty, in_parallel, namespace


def places_in_rows(rows: np.ndarray, count: int) -> np.ndarray:
    """For ascending row numbers below ``count``, each entry's position within its row."""
    lengths = np.bincount(rows, minlength=count)
    return np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]


def pack(dense: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The columns and values of the non-zero entries; None if a row has more than ``most``."""
    size = dense.shape[-1]
    source = dense.reshape(-1, size)
    # A guess from some rows saves a pass over all of them. It is seldom too small.
    width = max(1, int((source[:: 1 + len(source) // 61] != 0).sum(1).max()))

    # Large ones, as the temporaries are small, and threads wait for the GIL after each call.
    parts = chunks(len(source), size // 4)

    def work(part: slice) -> int:
        block, count = source[part], part.stop - part.start
        found = _non_zeros(block) if 10 * width < size else np.flatnonzero(block != 0)
        own_columns, own_values = columns[part].reshape(-1), values[part].reshape(-1)
        if found.size == count * width:  # then it is likely that every row is full
            np.subtract(found, row_starts[: found.size], out=own_columns, casting="unsafe")
            if own_columns.view(np.uint32).max() < size:
                block.take(found, out=own_values, mode="clip")
                return width
        rows = found // size
        lengths = np.bincount(rows, minlength=count)
        if (longest := int(lengths.max())) <= width:
            used = (np.arange(width) < lengths[:, None]).reshape(-1)
            own_columns[:] = own_values[:] = 0
            own_columns[used], own_values[used] = found - rows * size, block.take(found)
        return longest

    while width <= most:
        columns, values = (empty((len(source), width), kind) for kind in (np.int32, dense.dtype))
        row_starts = np.repeat(np.arange(parts[0].stop) * size, width)
        if (longest := max(in_parallel(work, parts))) <= width:
            return tuple(table.reshape(*dense.shape[:-1], width) for table in (columns, values))
        width = longest
    return None


def _non_zeros(block: np.ndarray) -> np.ndarray:
    """``flatnonzero``, which is twice as slow below a tenth, as it then branches on each entry."""
    mask = np.zeros(-(-block.size // 4) * 4, bool)
    np.not_equal(block, 0, out=mask[: block.size].reshape(block.shape))
    fours = mask.view(np.uint32)
    occupied = np.flatnonzero(fours != 0)
    found = np.flatnonzero(fours.take(occupied).view(bool))
    return (occupied.take(found >> 2) << 2) + (found & 3)


def unpack(columns: Array, values: Array, size: int) -> Array:
    """Full rows ``[..., size]``, in which the values of a repeated column add up."""
    xp = namespace(columns, values)
    columns, values = xp.broadcast_arrays(xp.maximum(columns, 0), values)  # padding may be -1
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
