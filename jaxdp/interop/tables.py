"""Models and logged experience from pandas tables whose states and actions have names."""

import collections
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdp.arrays import Array, float_dtype
from jaxdp.interop.columns import Columns
from jaxdp.interop.outcomes import (
    Outcomes,
    build_model,
    faulty_sums,
    first_bad_sum,
    infinity_rule,
    without_remainders,
)
from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.models.labels import Labels, normal_form, positions

if TYPE_CHECKING:
    from jaxdp.learning import Experience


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
    reward: Hashable | None = None,
    ended: Hashable | None = None,
    normalize: bool = False,
    minimize: bool | None = None,
) -> DenseMDP | SparseMDP:
    """A labelled model from a DataFrame with one row for each outcome of a state and action.

    An action that a state does not list is infeasible there. ``model.labels`` gives the order of
    the S states and A actions, and ``solution.to_pandas()`` shows a solution under their names.

    Args:
        table: the DataFrame. Case, spaces and punctuation in its headers do not matter.
        discount: ``[...]``.
        terminal: the labels of the states where the episode is over. They need no rows.
        labels: all states and actions in order; by default those that the table mentions.
        state, action, next_state, probability: the headers of these columns.
        reward: the header of the rewards; by default "reward", or else "cost". A table with
            neither, and no other column of numbers, pays 0 everywhere.
        ended: the header of a true/false column that marks outcomes which end the episode, and so
            need no next state. "ended", "terminated", "terminal" and "done" are found by default,
            also in forms such as "dones" and "is_terminal".
        normalize: divide the probabilities of each state and action by their sum, so that they may
            be counts. Those that miss 1 only because they are rounded to three or more decimals
            are rescaled anyway.
        minimize: the rewards are costs. This is the default if they were found under "cost".

    Returns:
        A labelled model, sparse unless its rows are over half full.

    Examples:
        >>> import pandas as pd
        >>> row = {"state": "a", "action": "stay", "next_state": "a", "probability": 1, "reward": 2}
        >>> from_table(pd.DataFrame([row]), 0.9).labels.actions
        ('stay',)
    """
    headers = {"state": state, "action": action, "next_state": next_state}
    headers |= {"probability": probability, "reward": reward, "ended": ended}
    columns = Columns(table, headers)
    inferred = labels is None
    labels, states, actions, successors, ends = _steps(columns, labels)
    rewards, minimize = _rewards(columns, len(states), reward, minimize)
    forbidding, rule = infinity_rule(minimize)
    columns.refuse("reward", rewards == -forbidding, f"but {rule}")
    probabilities = without_remainders(columns.numbers("probability"))
    impossible = (probabilities < 0) | np.isinf(probabilities)
    columns.refuse("probability", impossible, "but probabilities are finite and not negative")
    dtype = float_dtype(probabilities, *([rewards] if "reward" in columns else []))
    outcomes = Outcomes(states, actions, successors, probabilities, rewards, ends)

    declared = _mask(labels.states, terminal)
    live = ~declared[states]
    outcomes = outcomes.select(live)
    faulty, sums = faulty_sums(outcomes, len(labels.actions))
    faulty = np.flatnonzero(live)[faulty]
    over = declared | outcomes.terminal(len(declared))
    over[outcomes.states[declared[outcomes.successors]]] = (
        False  # or it would never reach that goal
    )
    stuck = ~over
    stuck[states] = False
    if inferred:
        # A slip in case shows as a state that is never entered or never left, or as a split row.
        suspect = stuck | (np.bincount(successors, minlength=len(stuck)) == 0)
        suspect[states[faulty]] = True
        _refuse_twins(columns, labels.states, {"state": states, "next_state": successors}, suspect)
        suspect = np.bincount(actions[faulty], minlength=len(labels.actions)) > 0
        _refuse_twins(columns, labels.actions, {"action": actions}, suspect)
    if fault := first_bad_sum(faulty, sums, normalize):
        at, problem = fault
        raise ValueError(
            f"the probabilities of state {labels.states[states[at]]!r}, action "
            f"{labels.actions[actions[at]]!r} (from {columns.row(at)}) {problem}"
        )
    columns.refuse(
        "next_state",
        stuck[successors],
        "a state with no rows of its own; correct its spelling, or list it in terminal=[...] "
        "if the episode ends there",
    )
    for trapped in outcomes.without_an_action(len(labels.actions))[:1]:
        raise ValueError(
            f"state {labels.states[trapped]!r} has {forbidding}, which forbids an action, for "
            "every action; allow one, or list the state in terminal=[...]"
        )
    outcomes = outcomes._replace(probabilities=outcomes.probabilities.astype(dtype, copy=False))
    return build_model(outcomes, over, len(labels.actions), discount, minimize).with_labels(labels)


def experience_from_table(
    table: Any,
    *,
    labels: Labels | None = None,
    state: Hashable = "state",
    action: Hashable = "action",
    reward: Hashable | None = None,
    next_state: Hashable = "next_state",
    ended: Hashable | None = None,
    minimize: bool | None = None,
) -> "Experience":
    """The counts ``[S, A]`` of a DataFrame with one logged step a row.

    ``.to_mdp(discount)`` gives the estimated model, whose solutions carry the table's labels.

    Args:
        table: the DataFrame.
        labels: all states and actions, by default those that the table mentions. Logs that are
            read with the same labels can be pooled with ``+``.
        state, action, reward, next_state, ended: the headers, as in `from_table`.
        minimize: the rewards are costs. This is the default if they were found under "cost".

    Returns:
        A labelled `Experience`.

    Examples:
        >>> import pandas as pd
        >>> step = {"state": "a", "action": "stay", "reward": 2, "next_state": "a"}
        >>> experience_from_table(pd.DataFrame([step, step])).visits.tolist()
        [[2]]
    """
    from jaxdp.learning import Experience

    headers = {"state": state, "action": action, "reward": reward, "next_state": next_state}
    columns = Columns(table, headers | {"ended": ended})
    inferred = labels is None
    labels, states, actions, successors, ends = _steps(columns, labels)
    if inferred:
        _refuse_twins(columns, labels.states, {"state": states, "next_state": successors})
        _refuse_twins(columns, labels.actions, {"action": actions})
    rewards, minimize = _rewards(columns, len(states), reward, minimize)
    columns.refuse("reward", np.isinf(rewards), "but what a logged step paid must be finite")
    counts = Experience(len(labels.states), len(labels.actions), labels, minimize=minimize)
    return counts.add(states, actions, rewards, successors, ends)


def _rewards(
    columns: Columns, count: int, header: Hashable | None, minimize: bool | None
) -> tuple[np.ndarray, bool]:
    """What each row pays, and whether that is a cost."""
    if "reward" not in columns:
        columns.refuse_unread_numbers()
        return np.zeros(count), bool(minimize)
    if minimize and header is None and columns.has_costs and not columns.holds_costs:
        raise ValueError(
            "the table has both rewards and costs; say which column to minimize, as in "
            "reward='cost'"
        )
    return columns.numbers("reward"), columns.holds_costs if minimize is None else minimize


def _steps(
    columns: Columns, labels: Labels | None
) -> tuple[Labels, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The labels, then each row's state, action, next state and whether it ends the episode."""
    columns.refuse_stray_rows()
    action_labels, (actions,) = columns.numbered("action")
    ends = columns.flags("ended") if "ended" in columns else np.zeros(len(actions), bool)
    if "truncated" in columns:  # "done" is also true where an episode was only cut short
        ends = ends & ~columns.flags("truncated")
    columns.allow_blanks("next_state", ends)
    state_labels, (states, successors) = columns.numbered("state", "next_state")
    successors = np.where(successors < 0, states, successors)
    if labels is None:
        return Labels(state_labels, action_labels), states, actions, successors, ends
    if not isinstance(labels, Labels):
        raise TypeError(
            f"labels must be jaxdp.Labels(states, actions), not {type(labels).__name__}"
        )
    states, successors = positions(state_labels, labels.states)[np.stack([states, successors])]
    actions = positions(action_labels, labels.actions)[actions]
    for role, numbers in ("state", states), ("action", actions), ("next_state", successors):
        columns.refuse(role, numbers < 0, "which is not among the given labels")
    return labels, states, actions, successors, ends


def _refuse_twins(
    columns: Columns,
    labels: Sequence[Hashable],
    uses: Mapping[str, np.ndarray],
    suspect: np.ndarray | None = None,
) -> None:
    """'Low' beside 'low', or '1.0' beside 1, may be a slip that splits one label in two.

    ``uses`` holds each column that has these labels, as positions among them.
    """
    if (suspect is not None and not suspect.any()) or str not in set(map(type, labels)):
        return
    spellings = collections.defaultdict(list)
    for number, label in enumerate(labels):
        spellings[_folded(label)].append(number)
    for twins in spellings.values():
        if len(twins) > 1 and (suspect is None or suspect[twins].any()):
            counts = np.bincount(np.concatenate([*uses.values()]), minlength=len(labels))
            usual, *_, rare = sorted(twins, key=lambda number: -counts[number])
            for role, used in uses.items():
                columns.refuse(
                    role,
                    used == rare,
                    f"but the table also has {labels[usual]!r}; spell them alike, or list both in "
                    "labels=jaxdp.Labels(states, actions) if they differ",
                )


def _folded(label: Hashable) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(normal_form(label)).casefold())


def _mask(states: Sequence[Hashable], chosen: Any) -> np.ndarray:
    single = isinstance(chosen, str) or not isinstance(chosen, Iterable)
    single |= isinstance(chosen, tuple) and len(chosen) > 0 and chosen in states
    labels = [chosen] if single else list(chosen)
    places = positions(labels, states) if labels else np.zeros(0, int)
    for unknown in (labels[at] for at in np.flatnonzero(places < 0)):
        alike = [f"; it has {state!r}" for state in states if _folded(state) == _folded(unknown)]
        raise ValueError(
            f"terminal lists {unknown!r}, which is not a state of the table{''.join(alike[:1])}"
        )
    return np.isin(np.arange(len(states)), places)
