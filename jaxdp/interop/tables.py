"""Models and logged experience from pandas tables whose states and actions have names."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxdp.interop.columns import Columns
from jaxdp.interop.outcomes import Outcomes, build_model, faulty_pair
from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.models.arrays import Array, float_dtype
from jaxdp.models.labels import Labels

# Ignoring one of these columns would silently let episodes run on.
_USUAL_HEADERS = {"ended": ("ended", "terminated", "done", "terminal")}


def from_table(
    table: Any,
    discount: Array,
    *,
    terminal: Iterable[Hashable] = (),
    state: Hashable = "state",
    action: Hashable = "action",
    next_state: Hashable = "next_state",
    probability: Hashable = "probability",
    reward: Hashable = "reward",
    ended: Hashable | None = None,
) -> DenseMDP | SparseMDP:
    """A labelled model from a DataFrame with one row for each outcome of a state and action.

    An action that a state does not list is infeasible there. ``model.labels`` gives the order of
    the S states and A actions, and ``solution.to_pandas()`` shows a solution under their names.

    Args:
        table: the DataFrame. Case, spaces and punctuation in its headers do not matter.
        discount: ``[...]``.
        terminal: the labels of the states where the episode is over. They need no rows.
        state, action, next_state, probability, reward: the headers of these columns.
        ended: the header of a true/false column that marks outcomes which end the episode. By
            default it is "ended", "terminated", "done" or "terminal", if there is one.
    """
    headers = {"state": state, "action": action, "next_state": next_state}
    headers |= {"probability": probability, "reward": reward, "ended": ended}
    columns = Columns(table, headers, _USUAL_HEADERS)
    labels, states, actions, successors = _numbered(columns)
    probabilities, rewards = columns.numbers("probability"), columns.numbers("reward")
    columns.refuse("probability", probabilities < 0, "but a probability cannot be negative")
    columns.refuse("reward", rewards == np.inf, "but rewards must be finite")
    probabilities = probabilities.astype(float_dtype(probabilities, rewards))
    ends = columns.flags("ended") if "ended" in columns else np.zeros(len(states), bool)
    outcomes = Outcomes(states, actions, successors, probabilities, rewards, ends)

    declared = _mask(labels.states, terminal)
    live = np.flatnonzero(~declared[states])
    if fault := faulty_pair(outcomes.select(live), len(labels.actions)):
        at, total = live[fault[0]], fault[1]
        raise ValueError(
            f"the probabilities of state {labels.states[states[at]]!r}, action "
            f"{labels.actions[actions[at]]!r} (from {columns.row(at)}) sum to {total:.9g}, not 1"
        )
    outcomes = outcomes.select(live)
    over = declared | outcomes.terminal(len(declared))
    stuck = ~over
    stuck[states] = False
    columns.refuse(
        "next_state",
        stuck[successors],
        "a state with no rows of its own; correct its spelling, or list it in terminal=[...] "
        "if the episode ends there",
    )
    pairs = outcomes.pairs(len(labels.actions))
    forbidden = np.isin(pairs, pairs[(outcomes.rewards == -np.inf) & (outcomes.probabilities > 0)])
    for trapped in np.setdiff1d(outcomes.states[forbidden], outcomes.states[~forbidden])[:1]:
        raise ValueError(
            f"state {labels.states[trapped]!r} has a reward of -inf, which forbids an action, "
            "for every action"
        )
    return build_model(outcomes, over, len(labels.actions), discount).with_labels(labels)


def _numbered(columns: Columns) -> tuple[Labels, np.ndarray, np.ndarray, np.ndarray]:
    state_labels, (states, successors) = columns.numbered("state", "next_state")
    action_labels, (actions,) = columns.numbered("action")
    return Labels(state_labels, action_labels), states, actions, successors


def _mask(states: Sequence[Hashable], chosen: Iterable[Hashable]) -> np.ndarray:
    number = {label: position for position, label in enumerate(states)}
    mask = np.zeros(len(states), bool)
    for label in (
        [chosen] if isinstance(chosen, str) or not isinstance(chosen, Iterable) else chosen
    ):
        if label not in number:
            raise ValueError(f"terminal lists {label!r}, which is not a state of the table")
        mask[number[label]] = True
    return mask
