"""A model from a plain Python function that lists what can follow a state."""

import array
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxdp.arrays import ArrayLike
from jaxdp.interop.outcomes import Outcomes, build_model
from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.models.labels import Labels
from jaxdp.runtime.watch import ProgressBar
from jaxdp.solvers.arguments import static_count

Successors = Callable[[Any], Mapping[Any, Iterable[tuple[float, Any, float]]]]

_HASHABLE = "a state is hashable, such as a tuple or a frozenset in place of a list or a set"


def from_successors(
    start: Hashable,
    outcomes: Successors,
    discount: ArrayLike,
    *,
    max_states: int = 1_000_000,
    normalize: bool = False,
    minimize: bool = False,
    progress: bool | None = None,
) -> DenseMDP | SparseMDP:
    """The model of all states that can be reached from ``start``, which becomes state 0.

    States and actions are anything hashable. ``model.labels`` lists them in the order in which a
    breadth-first search met them. An action that a state does not list is infeasible there.

    Args:
        outcomes: ordinary Python, called once for each state. It returns
            ``{action: [(probability, next_state, reward), ...]}``, or ``{}`` if the state is
            terminal. An outcome of probability 0 is not followed.
        discount: ``[...]``.
        max_states: the search raises ``ValueError`` as soon as it finds more states than this.
        normalize: divide the probabilities of each state and action by their sum.
        minimize: the rewards are costs.
        progress: whether to show a progress bar. By default it appears in a terminal or a
            notebook, once the search is long.

    Returns:
        A labelled model, sparse unless its rows are over half full.

    Examples:
        >>> def outcomes(left):
        ...     return {"roll": [(0.5, left - 1, 1), (0.5, left, 1)]} if left else {}
        >>> from_successors(2, outcomes, 1.0).labels.states
        (2, 1, 0)
    """
    if not callable(outcomes):
        raise TypeError(f"outcomes must be a function of a state, not {type(outcomes).__name__}")
    with ProgressBar(progress, "states") as bar:
        labels, found, terminal = _search(
            start, outcomes, static_count("max_states", max_states, 1), bar
        )

    def describe(at: int) -> str:
        state, action = labels.states[found.states[at]], labels.actions[found.actions[at]]
        return f"outcomes({state!r})[{action!r}]"

    model = build_model(
        found, terminal, len(labels.actions), discount, normalize, minimize, describe
    )
    return model.with_labels(labels)


def _search(
    start: Hashable, outcomes: Callable, max_states: int, bar: ProgressBar
) -> tuple[Labels, Outcomes, np.ndarray]:
    """The labels, every outcome, and the mask of the terminal states."""
    try:
        numbers = {start: 0}
    except TypeError as error:
        raise TypeError(f"start is {start!r}, but {_HASHABLE}") from error
    states = [start]
    actions: dict[Hashable, int] = {}
    counts, taken, ends, successors = (array.array("q") for _ in range(4))
    chances, rewards = array.array("d"), array.array("d")
    for done, state in enumerate(states):  # which grows meanwhile
        if not done % 64:
            bar.show(done)
        choices = outcomes(state)
        if type(choices) is not dict and not isinstance(choices, Mapping):
            raise TypeError(
                f"outcomes({state!r}) returned {choices!r:.80}, but must return {{action: "
                "[(probability, next_state, reward), ...]}, or {} if the state is terminal"
            )
        counts.append(len(choices))
        for action, listed in choices.items():
            before = len(chances)
            for outcome in listed if hasattr(listed, "__iter__") else [listed]:
                try:
                    chance, reached, reward = outcome
                    chances.append(chance)
                    rewards.append(reward)
                    number = numbers.setdefault(reached, len(states)) if chance > 0 else done
                except (TypeError, ValueError) as error:
                    raise ValueError(
                        f"outcomes({state!r})[{action!r}] has {outcome!r:.80}, but must be a list "
                        f"of (probability, next_state, reward), where {_HASHABLE}"
                    ) from error
                successors.append(number)
                if number == len(states):
                    if number == max_states:
                        raise _too_many(max_states, reached)
                    states.append(reached)
            if len(chances) == before:
                raise ValueError(
                    f"outcomes({state!r})[{action!r}] is empty; leave the action out if it is not "
                    "allowed there"
                )
            taken.append(actions.setdefault(action, len(actions)))
            ends.append(len(chances))
    bar.show(len(states))

    lengths = np.diff(ends, prepend=0).astype(np.int64)
    found = Outcomes(
        np.repeat(np.arange(len(states)), counts).repeat(lengths),
        np.repeat(taken, lengths),
        np.asarray(successors),
        np.asarray(chances),
        np.asarray(rewards),
        np.zeros(len(chances), bool),
    )
    # A model has at least one action, even if its start is terminal.
    return Labels(states, actions or [None]), found, np.asarray(counts) == 0


def _too_many(max_states: int, last: Hashable) -> ValueError:
    advice = "look for a part of the state that grows without end, or raise max_states"
    if type(last).__eq__ is object.__eq__:
        advice += f"; no two {type(last).__name__} objects are equal, as they would be if tuples"
    return ValueError(
        f"more than max_states={max_states:,} states can be reached, the latest being "
        f"{last!r:.200}; {advice}"
    )
