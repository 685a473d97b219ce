"""A model from a flat list of outcomes, which is how Gymnasium and tables describe one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxdp.arrays import ArrayLike, float_dtype
from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.models.normalise import Reading, normalise_listing
from jaxdp.models.rounding import remainder_error
from jaxdp.models.validation import INVALID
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
        """The outcomes at these positions, which are copied only if that changes something."""
        same = len(which) == len(self.states) and (which[1:] > which[:-1]).all()
        return self if same else Outcomes(*(column[which] for column in self))

    def rows(self, shape: tuple[int, ...]) -> Listing:
        """Without the rewards, for a model or a batch of the shape ``[..., S, A]``."""
        pairs = self.states * shape[-1] + self.actions
        successors = self.successors % shape[-2] if shape[:-2] else self.successors
        return Listing.of_entries(shape, pairs, successors, self.probabilities)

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


def build_model(
    outcomes: Outcomes,
    terminal: np.ndarray,
    num_actions: int,
    discount: ArrayLike,
    normalize: bool,
    minimize: bool,
    describe: Callable[[int], str],
) -> DenseMDP | SparseMDP:
    """Check the outcomes and store them. A pair that has none is infeasible.

    ``terminal`` is ``[S]``, or ``[B, S]`` for a batch in which member b's states start at b·S.
    ``describe(i)`` tells the user where they wrote outcome i.
    """
    shape, num_states = (*terminal.shape, num_actions), terminal.shape[-1]
    _check_numbers(outcomes, minimize, describe)
    order = np.argsort(outcomes.states * num_actions + outcomes.actions, kind="stable")
    outcomes = _rescaled(outcomes.select(order), shape, normalize, lambda at: describe(order[at]))
    possible = np.flatnonzero(outcomes.probabilities > 0)
    outcomes = outcomes.select(possible)
    rows, rewards = outcomes.rows(shape), outcomes.rewards
    successors, probabilities = rows.successors, rows.probabilities
    dtype = probabilities.dtype

    firsts = np.cumsum(rows.lengths) - rows.lengths
    varied = rows.per_row(rewards != np.repeat(rewards[firsts], rows.lengths)) > 0
    means = np.where(varied, rows.per_row(probabilities * rewards), rewards[firsts]).astype(dtype)
    owners = outcomes.states[firsts]
    for at in firsts[np.bincount(owners, np.isfinite(means))[owners] == 0][:1]:
        raise ValueError(
            f"{describe(order[possible[at]])} is forbidden by an infinite reward or cost, like "
            "every action of that state; allow one, or make the state terminal"
        )

    # An ending that no terminal state can express becomes probability missing from its row.
    kept = ~outcomes.ended | terminal.ravel()[outcomes.successors]
    by_transition, at_end = varied.any(), None
    paid = rewards[kept].astype(dtype) if by_transition else None
    if by_transition and rewards[~kept].any():
        at_end = _mean_rewards(rows, np.where(kept, 0, probabilities), np.where(kept, 0, rewards))
    lengths = rows.per_row(kept).astype(np.int64)
    listing = Listing(shape, rows.pairs, lengths, successors[kept], probabilities[kept], paid)
    model = SparseMDP.from_listing(
        listing,
        None if by_transition else means,
        discount,
        by_row=True,
        ending_rewards=at_end,
        terminal=terminal if terminal.any() else None,
        episodic=not kept.all(),
        minimize=minimize,
    )
    if 2 * len(listing.successors) <= terminal.size * num_actions * num_states:
        return model
    # Dense rows would merge two rewards for one successor into their mean.
    if by_transition:
        places = listing.entries()[0] * num_states + listing.successors
        if len(np.unique(places)) < len(places):
            return model
    return model.to_dense()


def _mean_rewards(rows: Listing, weights: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """``[L]``: each row's weighted mean, or 0 if it has no weight."""
    totals = np.repeat(rows.per_row(weights), rows.lengths)
    return rows.per_row(weights / np.where(totals > 0, totals, 1) * rewards)


def _check_numbers(outcomes: Outcomes, minimize: bool, describe: Callable[[int], str]) -> None:
    chances, rewards = outcomes.probabilities, outcomes.rewards
    least = -remainder_error(chances.dtype)
    for at in np.flatnonzero(~(chances >= least) | np.isinf(chances))[:1]:
        raise ValueError(
            f"{describe(at)} has the probability {chances[at]}, but probabilities are finite and "
            "not negative"
        )
    kind, forbidding = ("costs", np.inf) if minimize else ("rewards", -np.inf)
    for at in np.flatnonzero((chances > 0) & ~np.isfinite(rewards) & (rewards != forbidding))[:1]:
        raise ValueError(
            f"{describe(at)} pays {rewards[at]}, but {kind} must be finite, or {forbidding} to "
            "forbid the action"
        )


def _rescaled(
    outcomes: Outcomes, shape: tuple[int, ...], normalize: bool, describe: Callable[[int], str]
) -> Outcomes:
    """Outcomes in order, with each pair's probabilities divided by their sum as a model's are."""
    given = outcomes.rows(shape)
    reading = Reading(float_dtype(outcomes.probabilities, outcomes.rewards), normalize=normalize)
    rows, kinds, _ = normalise_listing(given, reading)
    for row in np.flatnonzero(kinds == INVALID)[:1]:
        remedy = "look for a missing or misspelt outcome, or pass normalize=True to rescale them"
        if not (total := given.per_row(given.probabilities)[row]):
            remedy = "correct them, or leave the action out if it is not allowed there"
        raise ValueError(
            f"{describe(given.lengths[:row].sum())} has probabilities that sum to {total:.9g}, "
            f"not 1; {remedy}"
        )
    return outcomes._replace(probabilities=rows.probabilities)
