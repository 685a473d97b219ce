"""SciPy's sparse matrices as the arguments of a `SparseMDP`."""

from typing import Any

import numpy as np
import scipy.sparse

from jaxdp.models.arrays import Array, as_array, namespace
from jaxdp.models.normalise import is_state
from jaxdp.models.ragged import tabulate
from jaxdp.models.validation import MAX_STATES, as_mask, batch_axes, check_fits, first


def read_matrices(matrix: Any) -> dict[str, Any]:
    """The tables for one stacked matrix, or a list with one for each action."""
    if isinstance(matrix, np.ndarray) and (matrix.dtype == object or matrix.ndim == 3):
        matrix = list(matrix)
    if not isinstance(matrix, list | tuple):
        stacked = _compressed(matrix)
        rows, size = stacked.shape
        if rows % size:
            raise ValueError(
                f"matrix has shape {stacked.shape}, but must be (S·A, S); "
                "for some of the pairs only, pass states= and actions="
            )
        return tabulate(np.diff(stacked.indptr).reshape(size, -1), stacked.indices, stacked.data)

    parts = [_compressed(part) for part in matrix]
    if not parts:
        raise ValueError("matrix is an empty list; it needs one matrix for each action")
    size = parts[0].shape[1]
    for action, part in enumerate(parts):
        if part.shape != (size, size):
            raise ValueError(
                f"the matrix of action {action} has shape {part.shape}, not {(size, size)}"
            )
    by_state = np.arange(len(parts) * size).reshape(-1, size).T.ravel()
    return read_matrices(scipy.sparse.vstack(parts, format="csr")[by_state])


def read_pairs(
    matrix: Any, states: Any, actions: Any, rewards: Any, feasible: Any, by_state: bool
) -> dict[str, Any]:
    """The tables, rewards and feasible actions for a matrix with one row for each listed pair."""
    if states is None or actions is None:
        raise ValueError("states and actions must be given together")
    matrix = _compressed(matrix)
    count, size = matrix.shape
    states = _numbers("states", states, count, size)
    actions = _numbers("actions", actions, count, MAX_STATES)
    shape = size, int(actions.max()) + 1
    check_fits(f"a model of {shape[0]:,} states and {shape[1]:,} actions", 32 * size * shape[1])

    rows = np.ravel_multi_index((states, actions), shape)
    order = np.argsort(rows, kind="stable")
    if at := first(np.diff(rows[order]) == 0):
        one, other = order[at[0] : at[0] + 2]
        raise ValueError(
            f"state {states[one]}, action {actions[one]} is listed twice: in rows {one} and {other}"
        )
    pair = np.full(shape, -1)
    pair[states, actions] = np.arange(count)
    listed = pair >= 0

    if not by_state:
        rewards = as_array("rewards", rewards)
        batch_axes("rewards", rewards, "L", (count,))
        rewards = namespace(rewards).where(listed, rewards[..., pair], 0)
    if feasible is not None:
        feasible = as_mask("feasible", as_array("feasible", feasible))
        batch_axes("feasible", feasible, "S, A", shape)
    allowed: Array = listed if feasible is None else (feasible != 0) & listed
    lengths = np.where(listed, np.diff(matrix.indptr)[pair], 0)
    matrix = matrix[order]
    tables = tabulate(lengths, matrix.indices, matrix.data)
    return {**tables, "rewards": rewards, "feasible": allowed}


def _compressed(matrix: Any) -> scipy.sparse.csr_array:
    if not scipy.sparse.issparse(matrix):
        matrix = as_array("matrix", matrix)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"a matrix has shape {matrix.shape}; it needs rows and columns")
    return scipy.sparse.csr_array(matrix)


def _numbers(name: str, numbers: Any, count: int, limit: int) -> np.ndarray:
    numbers = np.asarray(as_array(name, numbers))
    if numbers.shape != (count,):
        raise ValueError(f"{name} has shape {numbers.shape}, but the matrix has {count} rows")
    if at := first(~is_state(numbers, limit)):
        raise ValueError(f"{name}[{at[0]}] is {numbers[at]}, not an integer from 0 to {limit - 1}")
    return numbers.astype(np.int64)
