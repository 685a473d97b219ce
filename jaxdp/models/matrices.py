"""Rows of uneven length as users give them: SciPy's matrices, or tables with an overflow."""

import math
import sys
from typing import Any

import numpy as np

from jaxdp.arrays import Array, as_array, is_traced
from jaxdp.axes import common_batch_shape
from jaxdp.models.normalise import is_state
from jaxdp.models.validation import MAX_STATES, check_fits, first
from jaxdp.transitions.listing import Listing
from jaxdp.transitions.packing import places_in_rows


def read_matrices(matrix: Any, rewards: Any) -> Listing:
    """One stacked matrix, or a list with one for each action. Sparse ``rewards`` are read too."""
    stacked = _stacked(matrix)
    rows, size = stacked.shape
    if rows % size:
        raise ValueError(
            f"matrix has shape {stacked.shape}, but must be (S·A, S); "
            "for some of the pairs only, pass states= and actions="
        )
    return _listing((size, rows // size), np.arange(rows), stacked, rewards, slice(None))


def read_pairs(matrix: Any, rewards: Any, states: Any, actions: Any) -> tuple[Listing, Any]:
    """A matrix with one row for each listed pair, and the order in which its rows were taken."""
    if states is None or actions is None:
        raise ValueError("states and actions must be given together")
    matrix = _compressed(matrix)
    count, size = matrix.shape
    states = _numbers("states", states, count, size)
    actions = _numbers("actions", actions, count, MAX_STATES)
    shape = size, int(actions.max()) + 1
    pairs, order = states * shape[1] + actions, slice(None)
    if (pairs[1:] <= pairs[:-1]).any():
        order = np.argsort(pairs, kind="stable")
        if at := first(np.diff(pairs[order]) == 0):
            one, other = order[at[0] : at[0] + 2]
            raise ValueError(
                f"state {states[one]}, action {actions[one]} is listed twice: "
                f"in rows {one} and {other}"
            )
        matrix = matrix[order]
    return _listing(shape, pairs[order], matrix, rewards, order), order


def _listing(
    shape: tuple[int, int], pairs: np.ndarray, matrix: Any, rewards: Any, order: Any
) -> Listing:
    lengths, paid = np.diff(matrix.indptr), None
    listed = isinstance(rewards, list | tuple) and len(rewards)
    if _is_sparse(rewards[0] if listed else rewards):
        payments = _stacked(rewards)
        if payments.shape != matrix.shape:
            raise ValueError(
                f"sparse rewards have shape {payments.shape}, but must match the transitions' "
                f"{matrix.shape}; for one reward an action, pass rewards.toarray()"
            )
        paid = payments[order][np.repeat(np.arange(len(lengths)), lengths), matrix.indices]
    return Listing(shape, pairs, lengths, matrix.indices, matrix.data, paid)


def _is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # if nobody imported it, this is none of its matrices
    return sparse is not None and sparse.issparse(value)


def _stacked(matrix: Any) -> Any:
    """With row ``s·A + a``, if it is a list of one matrix for each action."""
    import scipy.sparse  # slow to import

    if isinstance(matrix, np.ndarray) and (matrix.dtype == object or matrix.ndim == 3):
        matrix = list(matrix)
    if not isinstance(matrix, list | tuple):
        return _compressed(matrix)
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
    return scipy.sparse.vstack(parts, format="csr")[by_state]


def _compressed(matrix: Any) -> Any:
    import scipy.sparse

    if not _is_sparse(matrix):
        matrix = as_array("matrix", matrix)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"a matrix has shape {matrix.shape}; it needs rows and columns")
    return scipy.sparse.csr_array(matrix)


def _numbers(name: str, numbers: Any, count: int, limit: int) -> np.ndarray:
    numbers = np.asarray(as_array(name, numbers))
    if numbers.shape != (count,):
        raise ValueError(f"{name} has shape {numbers.shape}, but the matrix has {count} rows")
    known = numbers.dtype.kind in "iu" and numbers.min() >= 0 and numbers.max() < limit
    if not known and (at := first(~is_state(numbers, limit))):
        raise ValueError(f"{name}[{at[0]}] is {numbers[at]}, not an integer from 0 to {limit - 1}")
    return numbers.astype(np.int64, copy=False)


def join_overflow(successors: Array, probabilities: Array, overflow: Any) -> Listing | None:
    """The tables' entries, then those of ``overflow[..., E, 4]``; None if that has none."""
    if overflow is None:
        return None
    extra = as_array("overflow", overflow)
    if is_traced(extra, successors, probabilities):
        raise ValueError("a model with overflow needs concrete transitions, which set its shapes")
    extra = np.asarray(extra, np.float64)
    if extra.ndim < 2 or extra.shape[-1] != 4:
        raise ValueError(f"overflow has shape {extra.shape}, but must be [..., E, 4]")
    owns = {"successors": successors.shape[:-3], "probabilities": probabilities.shape[:-3]}
    batch = common_batch_shape({"overflow": extra.shape[:-2], **owns})
    size, num_actions, width = probabilities.shape[-3:]
    if at := first(~(is_state(extra[..., 0], size) & is_state(extra[..., 1], num_actions))):
        state, action = extra[at][:2]
        raise ValueError(
            f"overflow lists state {state:g}, action {action:g}, which the model lacks"
        )
    if not extra.size:
        return None
    shape = *batch, size, num_actions
    extra = np.broadcast_to(extra, (*batch, *extra.shape[-2:])).reshape(math.prod(batch), -1, 4)
    members = np.arange(len(extra))[:, None]
    places = ((members * size + extra[..., 0]) * num_actions + extra[..., 1]).astype(np.int64)
    tables = (np.broadcast_to(x, (*shape, width)).ravel() for x in (successors, probabilities))
    heads = np.repeat(np.arange(math.prod(shape)), width), *tables
    chances = extra[..., 3].astype(np.result_type(probabilities.dtype, np.float32))
    if probabilities.dtype.kind != "f":
        chances = extra[..., 3]
    columns = list(map(np.append, heads, (places, extra[..., 2], chances)))
    return Listing.of_entries(shape, *(column[columns[2] != 0] for column in columns))


def split_overflow(listing: Listing) -> dict[str, Any]:
    """The inverse of `join_overflow`, as `SparseMDP`'s arguments."""
    *batch, size, num_actions = listing.shape
    pairs, successors, probabilities, _ = listing.entries()
    count, members = math.prod(listing.shape), math.prod(batch)
    width = int(np.median(listing.lengths)) if len(pairs) else 1
    check_fits("the tables of every state and action", count * width * 12)
    places = places_in_rows(pairs, count)
    inside, tables = places < width, {}
    for name, column in ("successors", successors), ("probabilities", probabilities):
        tables[name] = np.zeros((*listing.shape, width), column.dtype)
        tables[name].reshape(count, width)[pairs[inside], places[inside]] = column[inside]
    if inside.all():
        return {**tables, "overflow": None}
    member, *pair = np.unravel_index(pairs[~inside], (members, size, num_actions))
    places = places_in_rows(member, members)
    overflow = np.zeros((members, places.max() + 1, 4))
    overflow[member, places] = np.stack([*pair, successors[~inside], probabilities[~inside]], -1)
    return {**tables, "overflow": overflow.reshape(*batch, -1, 4)}
