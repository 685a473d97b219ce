"""Models and logged experience from pandas tables whose states and actions have names."""

import collections
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdp.interop.columns import Columns
from jaxdp.interop.outcomes import Outcomes, build_model, faulty_pair
from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.models.arrays import Array, float_dtype
from jaxdp.models.labels import Labels

if TYPE_CHECKING:
    from jaxdp.learning import Experience

# Ignoring one of these columns would silently let episodes run on.
_USUAL_HEADERS = {"ended": ("ended", "terminated", "done", "terminal")}


def from_table(
    table: Any,
    discount: Array,
    *,
    terminal: Iterable[Hashable] = (),
    labels: Labels | None = None,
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
        labels: all states and actions in order; by default those that the table mentions.
        state, action, next_state, probability, reward: the headers of these columns.
        ended: the header of a true/false column that marks outcomes which end the episode. By
            default it is "ended", "terminated", "done" or "terminal", if there is one. Such an
            outcome needs no next state.
    """
    headers = {"state": state, "action": action, "next_state": next_state}
    headers |= {"probability": probability, "reward": reward, "ended": ended}
    columns = Columns(table, headers, _USUAL_HEADERS)
    inferred = labels is None
    labels, states, actions, successors, ends = _steps(columns, labels)
    if inferred:
        # Other misspellings show as a state without rows or as probabilities that do not add up.
        never_entered = np.bincount(successors, minlength=len(labels.states)) == 0
        _refuse_twins(columns, "state", labels.states, states, never_entered)
    probabilities, rewards = columns.numbers("probability"), columns.numbers("reward")
    impossible = (probabilities < 0) | (probabilities > 1.001)  # the sums are held more tightly
    columns.refuse("probability", impossible, "but probabilities lie from 0 to 1")
    columns.refuse("reward", rewards == np.inf, "but rewards must be finite")
    probabilities = probabilities.astype(float_dtype(probabilities, rewards))
    outcomes = Outcomes(states, actions, successors, probabilities, rewards, ends)

    declared = _mask(labels.states, terminal)
    live = ~declared[states]
    outcomes = outcomes.select(live)
    if fault := faulty_pair(outcomes, len(labels.actions)):
        at, total = np.flatnonzero(live)[fault[0]], fault[1]
        raise ValueError(
            f"the probabilities of state {labels.states[states[at]]!r}, action "
            f"{labels.actions[actions[at]]!r} (from {columns.row(at)}) sum to {total:.9g}, not 1"
        )
    over = declared | outcomes.terminal(len(declared))
    stuck = ~over
    stuck[states] = False
    columns.refuse(
        "next_state",
        stuck[successors],
        "a state with no rows of its own; correct its spelling, or list it in terminal=[...] "
        "if the episode ends there",
    )
    for trapped in outcomes.without_an_action(len(labels.actions))[:1]:
        raise ValueError(
            f"state {labels.states[trapped]!r} has a reward of -inf, which forbids an action, "
            "for every action"
        )
    return build_model(outcomes, over, len(labels.actions), discount).with_labels(labels)


def experience_from_table(
    table: Any,
    *,
    labels: Labels | None = None,
    state: Hashable = "state",
    action: Hashable = "action",
    reward: Hashable = "reward",
    next_state: Hashable = "next_state",
    ended: Hashable | None = None,
) -> "Experience":
    """The counts ``[S, A]`` of a DataFrame with one logged step a row.

    ``.to_mdp(discount)`` gives the estimated model, whose solutions carry the table's labels.

    Args:
        labels: all states and actions, by default those that the table mentions. Logs that are
            read with the same labels can be pooled with ``+``.
        state, action, reward, next_state, ended: the headers, as in `from_table`.
    """
    from jaxdp.learning import Experience

    headers = {"state": state, "action": action, "reward": reward, "next_state": next_state}
    columns = Columns(table, headers | {"ended": ended}, _USUAL_HEADERS)
    inferred = labels is None
    labels, states, actions, successors, ends = _steps(columns, labels)
    if inferred:
        _refuse_twins(columns, "state", labels.states, states)
        _refuse_twins(columns, "next_state", labels.states, successors)
        _refuse_twins(columns, "action", labels.actions, actions)
    rewards = columns.numbers("reward")
    columns.refuse("reward", np.isinf(rewards), "but rewards must be finite")
    counts = Experience(len(labels.states), len(labels.actions), labels)
    return counts.add(states, actions, rewards, successors, ends)


def _steps(
    columns: Columns, labels: Labels | None
) -> tuple[Labels, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The labels, then each row's state, action, next state and whether it ends the episode."""
    action_labels, (actions,) = columns.numbered("action")
    ends = columns.flags("ended") if "ended" in columns else np.zeros(len(actions), bool)
    columns.allow_blanks("next_state", ends)
    state_labels, (states, successors) = columns.numbered("state", "next_state")
    successors = np.where(successors < 0, states, successors)
    if labels is None:
        return Labels(state_labels, action_labels), states, actions, successors, ends
    if not isinstance(labels, Labels):
        raise TypeError(f"labels must be Labels(states, actions), not {type(labels).__name__}")
    states, successors = _positions(state_labels, labels.states)[np.stack([states, successors])]
    actions = _positions(action_labels, labels.actions)[actions]
    for role, numbers in ("state", states), ("action", actions), ("next_state", successors):
        columns.refuse(role, numbers < 0, "which is not among the given labels")
    return labels, states, actions, successors, ends


def _refuse_twins(
    columns: Columns,
    role: str,
    labels: Sequence[Hashable],
    numbers: np.ndarray,
    suspect: np.ndarray | None = None,
) -> None:
    """'Low' beside 'low' may be a slip that splits one state or action in two."""
    spellings = collections.defaultdict(list)
    for number, label in enumerate(labels):
        if isinstance(label, str):
            spellings[unicodedata.normalize("NFD", label).casefold()].append(number)
    for twins in (twins for twins in spellings.values() if len(twins) > 1):
        for number in reversed(twins):
            if suspect is None or suspect[number]:
                other = labels[twins[0] if number != twins[0] else twins[1]]
                columns.refuse(
                    role,
                    numbers == number,
                    f"but the table also has {other!r}; spell them alike, or list both in "
                    "labels=Labels(states, actions) if they differ",
                )


def _positions(labels: Iterable[Hashable], among: Sequence[Hashable]) -> np.ndarray:
    """Each label's position, or -1."""
    number = {label: position for position, label in enumerate(among)}
    return np.array([number.get(label, -1) for label in labels], np.int64)


def _mask(states: Sequence[Hashable], chosen: Any) -> np.ndarray:
    single = isinstance(chosen, str) or not isinstance(chosen, Iterable)
    labels = [chosen] if single else list(chosen)
    positions = _positions(labels, states) if labels else np.zeros(0, int)
    for unknown in np.flatnonzero(positions < 0)[:1]:
        raise ValueError(f"terminal lists {labels[unknown]!r}, which is not a state of the table")
    return np.isin(np.arange(len(states)), positions)
