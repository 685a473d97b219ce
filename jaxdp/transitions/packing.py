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

    def work(part: slice) -> int:
        block = source[part]
        found = _non_zeros(block) if 10 * width < size else np.flatnonzero(block != 0)
        entries, count = block.take(found), len(block)
        targets = [table[part].reshape(-1) for table in (columns, values)]
        if found.size == count * width:
            own = found.reshape(count, width) - np.arange(0, block.size, size)[:, None]
            if own[:, 0].min() >= 0 and own[:, -1].max() < size:
                targets[0][:], targets[1][:] = own.reshape(-1), entries
                return width
        found = found.astype(np.int32)
        rows = found // np.int32(size)
        places = places_in_rows(rows, count)
        if (longest := int(places.max(initial=0)) + 1) <= width:
            targets[0][:] = targets[1][:] = 0
            places += rows * width
            targets[0][places], targets[1][places] = found - rows * size, entries
        return longest

    while width <= most:
        columns, values = (empty((len(source), width), kind) for kind in (np.int32, dense.dtype))
        if (longest := max(in_parallel(work, chunks(*source.shape)))) <= width:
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
