"""Counting logged transitions, and the model that the counts imply."""

import copy
from typing import Any, Self

import numpy as np
from scipy import sparse

from jaxdp.api.sizes import static_count
from jaxdp.learning.estimated import EstimatedMDP
from jaxdp.learning.records import read_records
from jaxdp.models.arrays import as_array, float_dtype, is_traced, private_copy
from jaxdp.models.labels import Labels
from jaxdp.models.ragged import tabulate
from jaxdp.models.rows import Overflow, SparseRows
from jaxdp.models.validation import as_mask, check_fits, check_usable, describe_row, first

# Widening a table of up to this many places costs less than compiling a solver for each width.
_SMALL_TABLE = 1 << 16


class Experience:
    """Counts of what followed each state and action. Immutable: `add` returns a new one.

    ``a + b`` pools two. Memory is proportional to S·A plus the distinct transitions seen.
    """

    def __init__(self, num_states: int, num_actions: int, labels: Labels | None = None) -> None:
        self.num_states = static_count("num_states", num_states, 1)
        self.num_actions = static_count("num_actions", num_actions, 1)
        if labels is not None:
            labels.check_sizes(self.num_states, self.num_actions)
        self.labels = labels
        pairs = self.num_states * self.num_actions
        check_fits(f"counts for {pairs:,} states and actions", 64 * pairs)
        self._transitions = sparse.csr_array((pairs, self.num_states), dtype=np.int64)
        self._endings = np.zeros(pairs, np.int64)
        self._reward_sums = np.zeros(pairs)
        self._dtype: np.dtype | None = None

    def add(
        self, states: Any, actions: Any, rewards: Any, next_states: Any, ended: Any = False
    ) -> Self:
        """These counts and some more records: arrays ``[n]``, or scalars that all records share.

        ``ended`` means that the episode really ended, and not that it was cut short. Nothing
        follows such a record, so its next state is not used and may be -1.
        """
        new = read_records(
            self.num_states, self.num_actions, states, actions, rewards, next_states, ended
        )
        if not len(new.pairs):
            return self
        shape, going_on = self._transitions.shape, ~new.ended
        places = new.pairs[going_on], new.next_states[going_on]
        return self._plus(
            sparse.csr_array((np.ones(len(places[0]), np.int64), places), shape),
            np.bincount(new.pairs[new.ended], minlength=shape[0]),
            np.bincount(new.pairs, new.rewards, shape[0]),
            float_dtype(new.rewards),
        )

    def __add__(self, other: "Experience") -> Self:
        if not isinstance(other, Experience):
            return NotImplemented
        if self._transitions.shape != other._transitions.shape or self.labels != other.labels:
            raise ValueError(f"cannot pool {self} with {other}: their sizes or labels differ")
        return self._plus(other._transitions, other._endings, other._reward_sums, other._dtype)

    def _plus(
        self, transitions: Any, endings: np.ndarray, reward_sums: np.ndarray, dtype: np.dtype | None
    ) -> Self:
        total = copy.copy(self)
        total._transitions = self._transitions + transitions
        total._endings = self._endings + endings
        total._reward_sums = self._reward_sums + reward_sums
        known = [kind for kind in (self._dtype, dtype) if kind is not None]
        total._dtype = np.result_type(*known) if known else None
        return total

    def _by_pair(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(self.num_states, self.num_actions)

    @property
    def visits(self) -> np.ndarray:
        """``[S, A]``: how often each pair was tried."""
        return self._by_pair(self._transitions.sum(1) + self._endings)

    @property
    def endings(self) -> np.ndarray:
        """``[S, A]``: how often each pair ended the episode."""
        return self._by_pair(self._endings).copy()

    @property
    def transitions(self) -> sparse.csr_array:
        """``(S·A, S)``: how often row ``s·A + a`` led to each state, and the episode went on."""
        return self._transitions.copy()

    def to_mdp(
        self,
        discount: Any,
        *,
        smoothing: float = 0.0,
        feasible: Any = None,
        terminal: Any = None,
        bonus: Any = 0.0,
    ) -> EstimatedMDP:
        """The maximum-likelihood model. A pair never tried pays 0 and leads anywhere, evenly.

        Args:
            discount: ``[...]``.
            smoothing: Laplace's α, added to the count of every next state.
            feasible: a mask ``[S, A]`` of the allowed actions.
            terminal: a mask ``[S]`` of states whose value is 0.
            bonus: a number or ``[S, A]`` to add to the mean rewards.
        """
        smoothing, shape = checked_smoothing(smoothing), (self.num_states, self.num_actions)
        dtype, visits = np.dtype(np.float64) if self._dtype is None else self._dtype, self.visits
        rewards = self._by_pair(self._reward_sums) / np.maximum(visits, 1)
        rewards += _table("bonus", bonus, shape) if np.ndim(bonus) else as_array("bonus", bonus)
        if index := first(~np.isfinite(rewards)):
            raise ValueError(f"the mean reward plus bonus{describe_row(index)} is {rewards[index]}")
        if feasible is not None:
            feasible = as_mask("feasible", _table("feasible", feasible, shape)).astype(bool)
        if terminal is not None:
            terminal = as_mask("terminal", _table("terminal", terminal, shape[:1])).astype(bool)
        check_usable(rewards, None, terminal, feasible, ValueError)
        lengths = self._by_pair(np.diff(self._transitions.indptr))
        model = EstimatedMDP._from_counts(
            _count_rows(self._transitions, lengths, dtype),
            visits,
            self._by_pair(self._endings),
            rewards.astype(dtype),
            feasible,
            terminal,
            smoothing,
            int(lengths.max()),
        )
        model._set_discount(discount, dtype, {})
        return model.with_labels(self.labels)

    def __repr__(self) -> str:
        sizes = f"states={self.num_states}, actions={self.num_actions}"
        return f"Experience({sizes}, records={self.visits.sum()})"


def estimate_mdp(
    states: Any,
    actions: Any,
    rewards: Any,
    next_states: Any,
    ended: Any = False,
    *,
    num_states: int,
    num_actions: int,
    discount: Any,
    smoothing: float = 0.0,
    feasible: Any = None,
    terminal: Any = None,
) -> EstimatedMDP:
    """The model that records ``[n]`` imply: `Experience.add`, then `Experience.to_mdp`."""
    counts = Experience(num_states, num_actions).add(states, actions, rewards, next_states, ended)
    return counts.to_mdp(discount, smoothing=smoothing, feasible=feasible, terminal=terminal)


def checked_smoothing(smoothing: Any) -> float:
    if is_traced(smoothing) or np.ndim(smoothing) or not 0 <= smoothing < np.inf:
        raise ValueError(f"smoothing must be one finite number of at least 0, not {smoothing}")
    return float(smoothing)


def _table(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(as_array(name, value))
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {shape}")
    return array


def _round_up(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _count_rows(counts: sparse.csr_array, lengths: np.ndarray, dtype: Any) -> SparseRows:
    """Sizes are rounded up to powers of two, so that growing counts seldom cause a compilation."""

    def padded(array: np.ndarray, size: int, dtype: Any, mode: Any = "constant") -> np.ndarray:
        margins = [(0, 0)] * (array.ndim - 1) + [(0, size - array.shape[-1])]
        return private_copy(np.pad(array, margins, mode), dtype)

    table = tabulate(lengths, counts.indices, counts.data)
    width, overflow = table["successors"].shape[-1], None
    if table["successors"].size <= _SMALL_TABLE:
        width = min(_round_up(max(width, 4)), counts.shape[1])
    if table["overflow"] is not None:
        _, pairs, extra, successors, amounts = table["overflow"]
        segments = np.repeat(np.arange(len(pairs)), extra)
        segment_of_row, size = np.zeros(lengths.shape, np.int32), _round_up(len(segments))
        segment_of_row.flat[pairs] = 1 + np.arange(len(pairs))
        overflow = Overflow(
            segment_of_row,
            padded(segments + 1, size, np.int32, "edge"),
            padded(successors, size, np.int32),
            padded(amounts, size, dtype),
            _round_up(len(pairs) + 1),
        )
    return SparseRows(
        padded(table["successors"], width, np.int32),
        padded(table["probabilities"], width, dtype),
        overflow,
    )
