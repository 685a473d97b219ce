"""Models and logged experience from pandas tables whose states and actions have names."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdp.arrays import ArrayLike
from jaxdp.interop.outcomes import Outcomes, build_model
from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.models.labels import Labels, folded, positions

if TYPE_CHECKING:
    import pandas as pd

    from jaxdp.interop.columns import Columns
    from jaxdp.learning import Experience


def from_table(
    table: "pd.DataFrame",
    discount: ArrayLike,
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
    from jaxdp.interop.headers import read_columns  # which needs pandas

    headers = {"state": state, "action": action, "next_state": next_state}
    headers |= {"probability": probability, "reward": reward, "ended": ended}
    columns, minimize = read_columns(table, headers, minimize)
    names, states, actions, successors, ends = _steps(columns, labels)
    chances = columns.numbers("probability")
    rewards = columns.numbers("reward") if "reward" in columns else np.zeros_like(chances)

    declared = _mask(names.states, terminal)
    rows = np.flatnonzero(~declared[states])
    outcomes = Outcomes(states, actions, successors, chances, rewards, ends).select(rows)
    over = declared | outcomes.terminal(len(declared))
    # A state that leads to a declared one must stay open, or it could never reach that goal.
    over[outcomes.states[declared[outcomes.successors]]] = False
    stuck = ~over
    stuck[states] = False
    if labels is None and str in {*map(type, names.states), *map(type, names.actions)}:
        # A slip in case shows as a state that is never entered or never left, or as a split row.
        split = _is_split(states * len(names.actions) + actions, chances) & ~declared[states]
        suspect = stuck | (np.bincount(successors, minlength=len(stuck)) == 0)
        suspect[states[split]] = True
        columns.refuse_twins(names.states, suspect, state=states, next_state=successors)
        columns.refuse_twins(names.actions, np.bincount(actions, split) > 0, action=actions)
    columns.refuse(
        "next_state",
        stuck[successors],
        "a state with no rows of its own; correct its spelling, or list it in terminal=[...] "
        "if the episode ends there",
    )

    def describe(at: int) -> str:
        state, action = names.states[outcomes.states[at]], names.actions[outcomes.actions[at]]
        return f"state {state!r}, action {action!r} ({columns.row(rows[at])})"

    model = build_model(outcomes, over, len(names.actions), discount, normalize, minimize, describe)
    return model.with_labels(names)


def experience_from_table(
    table: "pd.DataFrame",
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
    from jaxdp.interop.headers import read_columns
    from jaxdp.learning import Experience

    headers = {"state": state, "action": action, "reward": reward, "next_state": next_state}
    columns, minimize = read_columns(table, headers | {"ended": ended}, minimize)
    names, states, actions, successors, ends = _steps(columns, labels)
    if labels is None:
        columns.refuse_twins(names.states, None, state=states, next_state=successors)
        columns.refuse_twins(names.actions, None, action=actions)
    rewards = columns.numbers("reward") if "reward" in columns else np.zeros(len(states))
    columns.refuse("reward", np.isinf(rewards), "but what a logged step paid must be finite")
    counts = Experience(len(names.states), len(names.actions), names, minimize=minimize)
    return counts.add(states, actions, rewards, successors, ends)


def _steps(
    columns: "Columns", labels: Labels | None
) -> tuple[Labels, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The labels, then each row's state, action, next state and whether it ends the episode."""
    columns.refuse_stray_rows()
    columns.refuse_blanks("state")
    columns.refuse_blanks("action")
    action_labels, (actions,) = columns.numbered("action")
    ends = columns.flags("ended") if "ended" in columns else np.zeros(len(actions), bool)
    if "truncated" in columns:  # "done" is also true where an episode was only cut short
        ends = ends & ~columns.flags("truncated")
    columns.refuse_blanks("next_state", ~ends)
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


def _is_split(pairs: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """For each row, whether the probabilities of its pair are far from summing to 1."""
    import pandas as pd

    codes = pd.factorize(pairs)[0]
    return abs(np.bincount(codes, chances) - 1)[codes] > 0.1


def _mask(states: Sequence[Hashable], chosen: Any) -> np.ndarray:
    single = isinstance(chosen, str) or not isinstance(chosen, Iterable)
    single |= isinstance(chosen, tuple) and len(chosen) > 0 and chosen in states
    labels = [chosen] if single else list(chosen)
    places = positions(labels, states) if labels else np.zeros(0, int)
    for unknown in (labels[at] for at in np.flatnonzero(places < 0)):
        alike = [f"; it has {state!r}" for state in states if folded(state) == folded(unknown)]
        raise ValueError(
            f"terminal lists {unknown!r}, which is not a state of the table{''.join(alike[:1])}"
        )
    return np.isin(np.arange(len(states)), places)
