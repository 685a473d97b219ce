"""A model from a flat list of outcomes, which is how Gymnasium and tables describe one."""

from typing import NamedTuple

import numpy as np

from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.models.arrays import Array
from jaxdp.models.packing import places_in_rows
from jaxdp.models.ragged import tabulate
from jaxdp.models.rounding import remainder_error, written_error
from jaxdp.models.validation import INVALID, check_fits, classify_rows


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
    size, dtype = terminal.size * num_actions, outcomes.probabilities.dtype
    check_fits(f"a table of {terminal.size:,} states by {num_actions:,} actions", 40 * size)
    outcomes = outcomes.select(outcomes.probabilities > 0).in_order(num_actions)
    pairs, rewards = outcomes.pairs(num_actions), outcomes.rewards
    mass = np.bincount(pairs, outcomes.probabilities, size)
    probabilities = (outcomes.probabilities / mass[pairs]).astype(dtype)

    means = np.zeros(size)
    means[pairs] = rewards
    varied = np.zeros(size, bool)
    varied[pairs[rewards != means[pairs]]] = True
    means = np.where(varied, np.bincount(pairs, probabilities * rewards, size), means)
    means = means.astype(dtype).reshape(shape)

    # An ending that no terminal state can express becomes probability missing from its row.
    kept = ~outcomes.ended | terminal.ravel()[outcomes.successors]
    by_transition = varied.any() and not rewards[~kept].any()
    pairs, probabilities = pairs[kept], probabilities[kept]
    successors = outcomes.successors[kept] % num_states
    feasible = (mass > 0).reshape(shape)
    options: dict = {
        "rewards": means,
        "reward_per": "action",
        "discount": discount,
        "terminal": terminal if terminal.any() else None,
        "feasible": None if (feasible | terminal[..., None]).all() else feasible,
        "episodic": not kept.all(),
    }
    if minimize:
        options["minimize"] = True

    lengths = np.bincount(pairs, minlength=size).reshape(-1, num_actions)
    paid = rewards[kept].astype(dtype) if by_transition else None
    table = tabulate(lengths, successors, probabilities, paid)
    if terminal.ndim > 1:
        table = _by_member(table, *terminal.shape)
    model = SparseMDP(**options | table)
    # Dense rows would merge two rewards for one successor into their mean.
    full = 2 * len(pairs) > size * num_states
    if full and not (by_transition and _repeats(pairs * num_states + successors)):
        return model.to_dense()
    return model


def _by_member(table: dict, count: int, num_states: int) -> dict:
    """Split the B·S states of `tabulate`'s result into B members."""
    for name in table.keys() & {"successors", "probabilities", "rewards"}:
        table[name] = table[name].reshape(count, num_states, *table[name].shape[1:])
    if table["overflow"] is not None:
        entries = table["overflow"].entries()
        members, entries[:, 0] = np.divmod(entries[:, 0].astype(np.int64), num_states)
        places = places_in_rows(members, count)
        table["overflow"] = np.zeros((count, places.max() + 1, 4))
        table["overflow"][members, places] = entries
    return table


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
