"""Counting logged transitions, and the model that the counts imply."""

import copy
from typing import Any, Literal, Self

import numpy as np
from scipy.sparse import csr_array

from jaxdp.arrays import ArrayLike, as_array, float_dtype, is_traced
from jaxdp.learning.estimated import EstimatedMDP
from jaxdp.learning.records import read_records
from jaxdp.models.labels import Labels
from jaxdp.models.validation import as_mask, check_fits, first
from jaxdp.solvers.arguments import static_count
from jaxdp.transitions.interface import Transitions
from jaxdp.transitions.listing import Listing, store
from jaxdp.transitions.padded import Padded

# Widening a table of up to this many places costs less than compiling a solver for each width.
_SMALL_TABLE = 1 << 16

Untried = Literal["forbid", "uniform"]


class Experience:
    """Counts of what followed each state and action. Immutable: `add` returns a new one.

    ``a + b`` pools two. Memory is proportional to S·A plus the distinct transitions seen. With
    ``minimize=True`` the records' rewards are costs, and the estimated model minimises them.

    Examples:
        >>> Experience(3, 2).add([0, 0], [1, 1], [0.0, 1.0], [1, 2]).visits.tolist()
        [[0, 2], [0, 0], [0, 0]]
    """

    minimize = False  # for pickles that lack the attribute

    def __init__(
        self,
        num_states: int,
        num_actions: int,
        labels: Labels | None = None,
        *,
        minimize: bool = False,
    ) -> None:
        self.minimize = bool(minimize)
        self.num_states = static_count("num_states", num_states, 1)
        self.num_actions = static_count("num_actions", num_actions, 1)
        if labels is not None:
            labels.check_sizes(self.num_states, self.num_actions)
        self.labels = labels
        pairs = self.num_states * self.num_actions
        check_fits(f"counts for {pairs:,} states and actions", 64 * pairs)
        self._transitions = csr_array((pairs, self.num_states), dtype=np.int64)
        self._endings = np.zeros(pairs, np.int64)
        self._reward_sums = np.zeros(pairs)
        self._dtype: np.dtype | None = None

    def add(
        self,
        states: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_states: ArrayLike,
        ended: ArrayLike = False,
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
            csr_array((np.ones(len(places[0]), np.int64), places), shape),
            np.bincount(new.pairs[new.ended], minlength=shape[0]),
            np.bincount(new.pairs, new.rewards, shape[0]),
            float_dtype(new.rewards),
        )

    def __add__(self, other: "Experience") -> Self:
        if not isinstance(other, Experience):
            return NotImplemented
        if self._transitions.shape != other._transitions.shape or self.labels != other.labels:
            raise ValueError(f"cannot pool {self} with {other}: their sizes or labels differ")
        if self.minimize != other.minimize:
            raise ValueError("cannot pool an experience of rewards with one of costs")
        return self._plus(other._transitions, other._endings, other._reward_sums, other._dtype)

    def _plus(
        self,
        transitions: csr_array,
        endings: np.ndarray,
        reward_sums: np.ndarray,
        dtype: np.dtype | None,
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
    def transitions(self) -> csr_array:
        """``(S·A, S)``: how often row ``s·A + a`` led to each state, and the episode went on."""
        return self._transitions.copy()

    @property
    def mean_rewards(self) -> np.ndarray:
        """``[S, A]``: each pair's mean reward, or 0 if it was never tried."""
        return self._by_pair(self._reward_sums) / np.maximum(self.visits, 1)

    def l1_radii(self, confidence: float, *, max_outcomes: int | None = None) -> np.ndarray:
        """``[S, A]``: how far in L1 each true row can be from the observed frequencies.

        All radii hold together with probability ``confidence`` (Weissman et al., 2003), however
        the actions were chosen and whenever the log was stopped. The true row may have outcomes
        that were never seen, so `robust_value_iteration` needs ``unseen=True`` with these.

        Args:
            max_outcomes: The most next states that one pair can have, counting the end of the
                episode as one. The default is S + 1, and a smaller number gives smaller radii.
        """
        risk, visits, most = 1 - checked_confidence(confidence), self.visits, self.num_states + 1
        if max_outcomes is not None:
            most = min(most, static_count("max_outcomes", max_outcomes, 1))
        if (seen := (np.diff(self._transitions.indptr) + (self._endings > 0)).max()) > most:
            raise ValueError(f"max_outcomes is {most}, but the log has a pair with {seen} outcomes")
        squares = 2 * (most * np.log(2) + log_rarity(visits, risk)) / np.maximum(visits, 1)
        return np.where(visits > 0, np.minimum(np.sqrt(squares), 2), 2)

    def to_mdp(
        self,
        discount: ArrayLike,
        *,
        smoothing: float = 0.0,
        feasible: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        bonus: ArrayLike = 0.0,
        untried: Untried = "forbid",
    ) -> EstimatedMDP:
        """The maximum-likelihood model: P(t | s, a) = n(s, a, t) / n(s, a), with the mean rewards.

        Args:
            discount: ``[...]``.
            smoothing: Laplace's α, added to the count of every next state.
            feasible: a mask ``[S, A]`` of the allowed actions.
            terminal: a mask ``[S]`` of states whose value is 0.
            bonus: a number or ``[S, A]`` to add to the mean rewards, or to take from mean costs.
            untried: "forbid" rules out the actions that were never tried in a state, if an allowed
                one was tried there. "uniform" keeps them, as a learner that explores must. An
                untried action that remains pays 0 and leads to every state with equal probability.
        """
        if untried not in ("forbid", "uniform"):
            raise ValueError(f"untried must be 'forbid' or 'uniform', not {untried!r}")
        smoothing, shape = checked_smoothing(smoothing), (self.num_states, self.num_actions)
        dtype, visits = np.dtype(np.float64) if self._dtype is None else self._dtype, self.visits
        bonus = _table("bonus", bonus, shape) if np.ndim(bonus) else as_array("bonus", bonus)
        rewards = self.mean_rewards + (-1.0 if self.minimize else 1.0) * bonus
        labels = self.labels
        states, actions = (labels.states, labels.actions) if labels else map(range, shape)
        if index := first(~np.isfinite(rewards)):
            raise ValueError(
                f"the mean reward with its bonus at state {states[index[0]]!r}, action "
                f"{actions[index[1]]!r} is {rewards[index]}"
            )
        if terminal is not None:
            terminal = as_mask("terminal", _table("terminal", terminal, shape[:1])).astype(bool)
        if feasible is not None:
            feasible = as_mask("feasible", _table("feasible", feasible, shape)).astype(bool)
            if index := first(~feasible.any(1) & (True if terminal is None else ~terminal)):
                raise ValueError(
                    f"state {states[index[0]]!r} has no feasible action; allow one, or pass the "
                    "mask terminal=~feasible.any(1) if episodes end in such states"
                )
        allowed = True if feasible is None else feasible
        if untried == "forbid":
            tried = (visits > 0) & allowed
            allowed = np.where(tried.any(1, keepdims=True), tried, allowed)
        lengths = self._by_pair(np.diff(self._transitions.indptr))
        model = EstimatedMDP._from_counts(
            _count_rows(self._transitions, lengths, dtype),
            int(lengths.max()),
            visits,
            self.endings,
            np.where(allowed, rewards, np.inf if self.minimize else -np.inf).astype(dtype),
            discount,
            smoothing,
            terminal,
            self.minimize,
        )
        return model.with_labels(self.labels)

    def to_arrays(self) -> dict[str, Any]:
        """The entries of a saved experience, apart from its labels; docs/files.md lists them."""
        seen = self._transitions.tocoo()
        return {
            "transitions": np.stack([*np.divmod(seen.row, self.num_actions), seen.col], axis=1),
            "counts": seen.data,
            "endings": self.endings,
            "reward_sums": self._by_pair(self._reward_sums),
            "minimize": self.minimize,
        } | ({} if self._dtype is None else {"dtype": self._dtype.name})

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], labels: Labels | None = None) -> Self:
        """The inverse of `to_arrays`, which checks what it is given."""
        endings, counts = arrays["endings"], arrays["counts"]
        num_states, num_actions = endings.shape
        empty = cls(num_states, num_actions, labels, minimize=bool(arrays["minimize"]))
        sums = _table("reward_sums", arrays["reward_sums"], endings.shape)
        if any(x.dtype.kind != "i" or (x < 0).any() for x in (endings, counts)):
            raise ValueError("its counts must be integers of at least 0")
        states, actions, reached = _table("transitions", arrays["transitions"], (len(counts), 3)).T
        seen = read_records(num_states, num_actions, states, actions, 0, reached, False)
        transitions = csr_array((counts, (seen.pairs, reached)), empty._transitions.shape)
        dtype = float_dtype(np.zeros(0, str(arrays["dtype"]))) if "dtype" in arrays else None
        return empty._plus(transitions, endings.ravel(), sums.ravel(), dtype)

    def __repr__(self) -> str:
        sizes = f"states={self.num_states}, actions={self.num_actions}"
        return f"Experience({sizes}, records={self.visits.sum()})"


def estimate_mdp(
    states: ArrayLike,
    actions: ArrayLike,
    rewards: ArrayLike,
    next_states: ArrayLike,
    ended: ArrayLike = False,
    *,
    num_states: int,
    num_actions: int,
    discount: ArrayLike,
    smoothing: float = 0.0,
    feasible: ArrayLike | None = None,
    terminal: ArrayLike | None = None,
    untried: Untried = "forbid",
    minimize: bool = False,
) -> EstimatedMDP:
    """The maximum-likelihood model of a log, in one call.

    Args:
        states, actions, rewards, next_states, ended: The records ``[n]``, as in `Experience.add`.
        num_states, num_actions, minimize: As in `Experience`.
        discount, smoothing, feasible, terminal, untried: As in `Experience.to_mdp`.

    Returns:
        An `EstimatedMDP`, with P(t | s, a) = n(s, a, t) / n(s, a) and the mean rewards.

    Examples:
        >>> estimate = estimate_mdp(0, 0, [1.0, 3.0], 0, num_states=1, num_actions=1, discount=0.5)
        >>> jaxdp.solve(estimate).values.round(3)
        array([4.])
    """
    counts = Experience(num_states, num_actions, minimize=minimize)
    return counts.add(states, actions, rewards, next_states, ended).to_mdp(
        discount, smoothing=smoothing, feasible=feasible, terminal=terminal, untried=untried
    )


def checked_confidence(confidence: float) -> float:
    if is_traced(confidence) or np.ndim(confidence) or not 0 < confidence < 1:
        raise ValueError(f"confidence must be one number between 0 and 1, not {confidence}")
    return float(confidence)


def log_rarity(visits: np.ndarray, risk: float) -> np.ndarray:
    """log(1/δ) for each pair, where δ is its share of the risk.

    The counts are random themselves, so each count n that a pair could have gets 1 / (n(n + 1)).
    """
    return np.log(visits.size / risk * np.maximum(visits, 1) * (visits + 1.0))


def checked_smoothing(smoothing: float) -> float:
    if is_traced(smoothing) or np.ndim(smoothing) or not 0 <= smoothing < np.inf:
        raise ValueError(f"smoothing must be one finite number of at least 0, not {smoothing}")
    return float(smoothing)


def _table(name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(as_array(name, value))
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {shape}")
    return array


def _count_rows(counts: csr_array, lengths: np.ndarray, dtype: np.dtype) -> Transitions:
    """Rows have a power of two of places, so that growing counts seldom cause a compilation."""
    pairs, successors = np.arange(lengths.size), counts.indices.astype(np.int32)
    listing = Listing(lengths.shape, pairs, lengths.ravel(), successors, counts.data.astype(dtype))
    rows = store(listing, all_pairs=True).transitions
    if not isinstance(rows, Padded):
        return rows
    width = rows.table_shape[2]
    places = min(1 << (max(width, 4) - 1).bit_length(), counts.shape[1])
    margins = (0, 0), (0, 0), (0, max(0, places - width) * (rows.successors.size <= _SMALL_TABLE))
    return Padded(*(np.pad(table, margins) for table in rows.outcomes()))
