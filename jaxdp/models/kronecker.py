"""The argument ``then``: reading it, giving it back, and its arrays in a file."""

import math
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, adopt, as_array, float_dtype, for_user, is_traced
from jaxdp.models.normalise import Reading, normalise, normalise_listing
from jaxdp.models.validation import (
    INVALID,
    check_fits,
    check_num_states,
    describe_member,
    entry,
    explain_row,
    first,
)
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.listing import Listing, entries_of, store
from jaxdp.transitions.product import Factor, Shocks


@jax.tree_util.register_pytree_node_class
class Kronecker:
    """The Kronecker product of stochastic matrices, as the ``then`` of a model. It is never formed.

    Each factor moves one coordinate of the state, independently of the others. States are numbered
    in row-major order, so the last factor's coordinate changes fastest.

    Args:
        *factors: Arrays ``[..., m, n]`` or SciPy sparse matrices whose rows sum to 1. An integer n
            stands for the n×n identity: a coordinate that stays as it is.

    Examples:
        >>> Kronecker(150, [[0.9, 0.1], [0.2, 0.8]])
        Kronecker(150, 2×2)
    """

    def __init__(self, *factors: Any) -> None:
        if not factors:
            raise ValueError("Kronecker needs at least one factor")
        self.factors = factors

    def tree_flatten(self) -> tuple[list[Any], tuple[int | None, ...]]:
        sizes = tuple(int(x) if isinstance(x, Integral) else None for x in self.factors)
        return [x for x in self.factors if not isinstance(x, Integral)], sizes

    @classmethod
    def tree_unflatten(cls, sizes: tuple[int | None, ...], matrices: Any) -> "Kronecker":
        remaining = iter(matrices)
        return cls(*(next(remaining) if size is None else size for size in sizes))

    def __repr__(self) -> str:
        shapes = ([x] if isinstance(x, Integral) else np.shape(x) for x in self.factors)
        return f"Kronecker({', '.join('×'.join(map(str, shape)) for shape in shapes)})"


def matrices_of(then: Any) -> list[Any]:
    """Those that have a say in the model's precision."""
    if isinstance(then, Shocks):
        return jax.tree.leaves(then)
    return [x for stage in _stages(then).values() for x in stage.values()]


def read_then(then: Any, num_states: int, dtype: np.dtype, normalize: bool) -> Shocks | None:
    """Checked private copies. None if nothing moves."""
    if isinstance(then, Shocks):  # from another model
        if then.shape[1] == num_states and float_dtype(*matrices_of(then)) == dtype:
            return then
        then = as_given(then)
    reading, stages = Reading(dtype, normalize=normalize), _stages(then)
    factors: list[Factor] = []
    wanted = num_states, f"the model has {num_states:,} states"
    for name, stage in reversed(stages.items()):
        given = {own: _as_factor(own, factor) for own, factor in stage.items()}
        shapes = [(x, x) if isinstance(x, int) else x.shape[-2:] for x in given.values()]
        rows, columns = zip(*shapes, strict=True)
        if math.prod(columns) != wanted[0]:
            parts = " × ".join(map(str, columns)) + " = " if len(columns) > 1 else ""
            raise ValueError(f"{name} has {parts}{math.prod(columns):,} columns, but {wanted[1]}")
        wanted = check_num_states(math.prod(rows)), f"{name} has {math.prod(rows):,} rows"
        # Expectations go backwards. Those that shrink the vector come first, to keep it short.
        sizes = list(columns)
        for i in sorted(range(len(rows)), key=lambda i: rows[i] / columns[i]):
            own, matrix = list(given.items())[i]
            if not isinstance(matrix, int):
                read = _read_sparse if _is_sparse(matrix) else _read_dense
                around = math.prod(sizes[:i]), math.prod(sizes[i + 1 :])
                factors.append(Factor(read(own, matrix, reading), columns[i], *around))
                sizes[i] = rows[i]
    return Shocks(tuple(reversed(factors))) if factors else None


def as_given(shocks: Shocks | None) -> list[Kronecker] | None:
    """The inverse of `read_then`, with one matrix in each stage."""
    if shocks is None:
        return None
    return [Kronecker(x.before, _matrix(x), x.after) for x in shocks.factors]


def shock_batches(shocks: Shocks | None) -> dict[str, tuple[int, ...]]:
    """The batch axes of each matrix."""
    factors = enumerate(shocks.factors if shocks else ())
    return {f"matrix {i} of then": factor.matrix.batch_shape for i, factor in factors}


def then_contents(shocks: Shocks | None) -> dict[str, Array]:
    """Named arrays, from which `pop_then` makes the argument again."""
    if shocks is None:
        return {}
    sizes = [(x.before, x.rows, x.columns, x.after) for x in shocks.factors]
    arrays: dict[str, Array] = {"then_sizes": np.array(sizes)}
    for i, matrix in enumerate(map(_matrix, shocks.factors)):
        if _is_sparse(matrix):
            arrays[f"then_{i}_places"], matrix = np.stack(matrix.coords), matrix.data
        arrays[f"then_{i}"] = matrix
    return arrays


def pop_then(contents: dict[str, Any]) -> list[Kronecker] | None:
    stages = []
    for i, (before, *shape, after) in enumerate(contents.pop("then_sizes", ())):
        matrix = contents.pop(f"then_{i}")
        if (places := contents.pop(f"then_{i}_places", None)) is not None:
            matrix = _coo(matrix, places, shape)
        stages.append(Kronecker(before, matrix, after))
    return stages or None


def _stages(then: Any) -> dict[str, dict[str, Any]]:
    """The factors of each stage, all by the names that messages give them."""
    if then is None:
        return {}
    stages = {"then": then}
    # Nested lists of numbers are one matrix, and a list of anything with two axes is several.
    if isinstance(then, list | tuple) and any(map(_is_stage, then)):
        stages = {f"then[{i}]": stage for i, stage in enumerate(then)}
    return {
        name: {f"factor {i} of {name}": x for i, x in enumerate(stage.factors)}
        if isinstance(stage, Kronecker)
        else {name: stage}
        for name, stage in stages.items()
    }


def _is_stage(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return any(isinstance(row, list | tuple) or np.ndim(row) > 0 for row in item[:1])
    return isinstance(item, Kronecker) or np.ndim(item) >= 2


def _is_sparse(matrix: Any) -> bool:
    return hasattr(matrix, "tocoo")


def _as_factor(name: str, factor: Any) -> Any:
    if isinstance(factor, Integral):
        if factor < 1:
            raise ValueError(f"{name} is {factor}; the size of an identity must be positive")
        return int(factor)
    matrix = factor if _is_sparse(factor) else as_array(name, factor)
    if matrix.ndim < 2 or 0 in matrix.shape:
        raise ValueError(
            f"{name} has shape {matrix.shape}, but must be a matrix [..., m, n] with no empty "
            "axis, or an integer for an identity"
            + "; for one distribution that is drawn afresh, add an axis with [None]"
            * (matrix.ndim == 1)
        )
    return matrix


def _read_dense(name: str, matrix: Array, reading: Reading) -> Dense:
    rows, kinds, _ = normalise(matrix[..., None, :], reading)
    if is_traced(kinds):
        invalid = (kinds == INVALID).any((-2, -1))
        return Dense(jnp.where(invalid[..., None, None, None], np.nan, rows))
    if kinds is not None and (at := first(np.asarray(kinds)[..., 0] == INVALID)):
        row = entry(jax.lax.stop_gradient(matrix) if is_traced(matrix) else matrix, at, 1)
        raise _not_stochastic(name, at, row, np.arange(len(row)), len(row))
    return Dense(adopt(rows))


def _read_sparse(name: str, matrix: Any, reading: Reading) -> Any:
    matrix, (rows, columns) = matrix.tocsr(), matrix.shape
    entries = np.diff(matrix.indptr), matrix.indices, as_array(name, matrix.data)
    # Checked as if it were square, because a listing's successors are among its own states.
    listing = Listing((max(rows, columns), 1), np.arange(rows), *entries)
    checked, kinds, _ = normalise_listing(listing, reading)
    if at := first(kinds == INVALID):
        raise _not_stochastic(name, at, *listing.row((*at, 0)), columns)
    return store(checked._replace(shape=(rows, 1)), all_pairs=True).transitions


def _not_stochastic(
    name: str, at: tuple[int, ...], row: np.ndarray, columns: np.ndarray, size: int
) -> ValueError:
    where = f"{describe_member(at[:-1])} at row {at[-1]}"
    if not (np.isfinite(row) & (row >= 0)).all():
        return explain_row(name, where, row, columns, size)
    mass = row.sum(dtype=np.float64)
    remedy = "; pass normalize=True to divide each row by its sum" * bool(mass > 0)
    return ValueError(f"{name}{where} sums to {mass:.9g}, not 1{remedy}")


def _matrix(factor: Factor) -> Any:
    if isinstance(factor.matrix, Dense):
        return for_user(factor.matrix.probabilities)[..., 0, :]
    rows, columns, chances, _ = entries_of(factor.matrix).entries()
    if not (batch := factor.matrix.batch_shape):
        return _coo(chances, (rows, columns), (factor.rows, factor.columns))
    shape = math.prod(batch) * factor.rows, factor.columns  # SciPy has no batches
    check_fits("this batch of sparse matrices as an array", math.prod(shape) * chances.itemsize)
    return _coo(chances, (rows, columns), shape).toarray().reshape(*batch, factor.rows, -1)


def _coo(entries: np.ndarray, places: Any, shape: Any) -> Any:
    import scipy.sparse  # slow to import

    return scipy.sparse.coo_array((entries, tuple(places)), tuple(shape))
