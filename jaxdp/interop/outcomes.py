"""A model from a flat list of outcomes, which is how Gymnasium and tables describe one."""

from typing import NamedTuple

import numpy as np

from jaxdp.arrays import Array
from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.models.rounding import remainder_error, written_error
from jaxdp.models.validation import INVALID, classify_rows
from jaxdp.transitions.listing import Listing


class Outcomes(NamedTuple):
    """One entry ``[E]`` for each thing that can follow an action."""

    states: np.ndarray
    actions: np.ndarray
    successors: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray

    def select(self, which: np.ndarray) -> "Outcomes":
        """The outcomes in a mask, which are copied only if some are left out."""
        return self if which.all() else Outcomes(*(column[which] for column in self))

    def in_order(self, num_actions: int) -> "Outcomes":
        """By state, then action, then as they were given."""
        pairs = self.pairs(num_actions)
        if (pairs[1:] >= pairs[:-1]).all():
            return self
        order = np.argsort(pairs, kind="stable")
        return Outcomes(*(column[order] for column in self))

    def pairs(self, num_actions: int) -> np.ndarray:
        return self.states * num_actions + self.actions

    def terminal(self, num_states: int) -> np.ndarray:
        """``[S]``: the states that are worth 0 because nothing happens in them.

        A state that only ends episodes on entry is not among them: it may also start one.
        """
        possible = self.probabilities > 0
        idle = np.ones(num_states, bool)
        idle[self.successors[possible & ~self.ended]] = False
        idle[self.states] = True
        idle[self.states[possible & ~(self.ended & (self.rewards == 0))]] = False
        return idle

    def without_an_action(self, num_actions: int) -> np.ndarray:
        """The states in which an infinite reward or cost forbids every action."""
        forbidding = np.isinf(self.rewards) & (self.probabilities > 0)
        if not forbidding.any():
            return self.states[:0]
        pairs = self.pairs(num_actions)
        forbidden = np.isin(pairs, pairs[forbidding])
        return np.unique(self.states[forbidden & ~np.isin(self.states, self.states[~forbidden])])


def build_model(
    outcomes: Outcomes, terminal: np.ndarray, num_actions: int, discount: Array, minimize: bool
) -> DenseMDP | SparseMDP:
    """Each pair's probabilities are divided by their sum. A pair that has none is infeasible.

    ``terminal`` is ``[S]``, or ``[B, S]`` for a batch in which member b's states start at b·S.
    """
    shape, num_states = (*terminal.shape, num_actions), terminal.shape[-1]
    outcomes = outcomes.select(outcomes.probabilities > 0).in_order(num_actions)
    rewards, dtype = outcomes.rewards, outcomes.probabilities.dtype
    successors = outcomes.successors % num_states
    rows = Listing.of_entries(
        shape, outcomes.pairs(num_actions), successors, outcomes.probabilities
    )
    mass = np.repeat(rows.per_row(rows.probabilities), rows.lengths)
    probabilities = (rows.probabilities / mass).astype(dtype)

    firsts = rewards[np.cumsum(rows.lengths) - rows.lengths]
    varied = rows.per_row(rewards != np.repeat(firsts, rows.lengths)) > 0
    means = np.where(varied, rows.per_row(probabilities * rewards), firsts).astype(dtype)

    # An ending that no terminal state can express becomes probability missing from its row.
    kept = ~outcomes.ended | terminal.ravel()[outcomes.successors]
    by_transition = varied.any() and not rewards[~kept].any()
    paid = rewards[kept].astype(dtype) if by_transition else None
    lengths = rows.per_row(kept).astype(np.int64)
    listing = Listing(shape, rows.pairs, lengths, successors[kept], probabilities[kept], paid)
    model = SparseMDP.from_listing(
        listing,
        None if by_transition else means,
        discount,
        by_row=True,
        terminal=terminal if terminal.any() else None,
        episodic=not kept.all(),
        minimize=minimize,
    )
    if 2 * len(listing.successors) <= terminal.size * num_actions * num_states:
        return model
    # Dense rows would merge two rewards for one successor into their mean.
    merges = by_transition and _repeats(listing.entries()[0] * num_states + listing.successors)
    return model if merges else model.to_dense()


def without_remainders(probabilities: np.ndarray) -> np.ndarray:
    """With 0 for the entries that are negative only by rounding, like ``1 - 0.8 - 0.2``."""
    negligible = (probabilities < 0) & (probabilities >= -remainder_error(probabilities.dtype))
    return np.where(negligible, 0, probabilities) if negligible.any() else probabilities


def faulty_sums(outcomes: Outcomes, num_actions: int) -> tuple[np.ndarray, np.ndarray]:
    """The outcomes whose pair's probabilities miss 1 by more than rounding, and those sums."""
    pairs, probabilities = outcomes.pairs(num_actions), outcomes.probabilities
    if pairs.max(initial=0) > 4 * len(pairs):  # most pairs are absent, and may be too many to count
        pairs = np.unique(pairs, return_inverse=True)[1]
    counts, mass = np.bincount(pairs), np.bincount(pairs, probabilities)

    def faulty(sums: np.ndarray) -> np.ndarray:
        kinds = classify_rows(sums, np.True_, counts, False, probabilities.dtype)
        return np.flatnonzero((kinds == INVALID)[pairs])

    if len(found := faulty(mass)):
        written = np.bincount(pairs[found], written_error(probabilities[found]), len(mass))
        found = faulty(np.clip(1, mass - written, mass + written))
    return found, mass[pairs[found]]


def first_bad_sum(faulty: np.ndarray, sums: np.ndarray, normalize: bool) -> tuple[int, str] | None:
    """The first of `faulty_sums` that must be refused, and words for its sum and the remedy."""
    for at in np.flatnonzero((sums == 0) | (not normalize))[:1]:
        remedy = "look for a missing or misspelt outcome, or pass normalize=True to rescale them"
        if sums[at] == 0:
            remedy = "correct them, or leave the action out if it is not allowed there"
        return int(faulty[at]), f"sum to {sums[at]:.9g}, not 1; {remedy}"
    return None


def infinity_rule(minimize: bool) -> tuple[float, str]:
    """The infinity that forbids an action, and words for why the other one is refused."""
    if minimize:
        return np.inf, "costs must be finite, or inf to forbid the action"
    return -np.inf, "rewards must be finite, or -inf to forbid the action"


def _repeats(numbers: np.ndarray) -> bool:
    return len(np.unique(numbers)) < len(numbers)
