"""Names for a model's states and actions, and the positions of arguments that go by name."""

import dataclasses
import numbers
import re
import sys
import types
import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxdp.arrays import is_traced

if TYPE_CHECKING:
    import pandas as pd

#: Something for each state: by position, or by label in a dictionary or a Series.
type ByState = ArrayLike | Mapping[Any, Any] | pd.Series
#: Where episodes begin: a state's position or label, or a probability for each state.
type Start = ByState | Hashable


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Labels:
    """``states[s]`` names state number s, and ``actions[a]`` names action number a.

    ``masks`` names sets of states, such as a model checker's goals: each is booleans ``[S]``.
    Labels are equal if their states, actions and masks are.

    Examples:
        >>> Labels(["new", "worn"], ["run"], masks={"goal": [False, True]}).masks["goal"].tolist()
        [False, True]
    """

    states: tuple[Hashable, ...]
    actions: tuple[Hashable, ...]
    # As bytes, which compare as a whole and cannot be changed.
    _masks: tuple[tuple[str, bytes], ...] = ()

    def __init__(
        self,
        states: Iterable[Hashable],
        actions: Iterable[Hashable],
        masks: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        for field, given in (("states", states), ("actions", actions)):
            names = tuple(given.tolist() if hasattr(given, "tolist") else given)
            if len(set(names)) < len(names):
                raise ValueError(f"two {field} have the same label")
            object.__setattr__(self, field, names)
        if masks:
            checked = checked_masks(masks, len(self.states)).items()
            object.__setattr__(self, "_masks", tuple((name, x.tobytes()) for name, x in checked))

    @property
    def masks(self) -> Mapping[str, np.ndarray]:
        """``{name: [S]}``, the named sets of states."""
        return types.MappingProxyType({name: np.frombuffer(x, bool) for name, x in self._masks})

    def check_sizes(self, num_states: int, num_actions: int) -> None:
        """Raise ``ValueError`` unless the labels fit a model of this size."""
        if (len(self.states), len(self.actions)) != (num_states, num_actions):
            raise ValueError(
                f"{self} do not fit a model with {num_states} states and {num_actions} actions"
            )

    def __repr__(self) -> str:
        return f"Labels({len(self.states)} states, {len(self.actions)} actions)"


def checked_masks(masks: Mapping[str, ArrayLike], num_states: int) -> dict[str, np.ndarray]:
    arrays = {name: np.asarray(mask) for name, mask in masks.items()}
    for name, mask in arrays.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"the name of a mask is text, not {name!r}")
        if mask.dtype != bool or mask.shape != (num_states,):
            raise ValueError(
                f"the mask {name!r} has dtype {mask.dtype} and shape {mask.shape}, but must be "
                f"{num_states} booleans, one for each state"
            )
    return arrays


def normal_form(label: Hashable) -> Hashable:
    """The label with its text in one Unicode form, so that both ways to write é are equal."""
    if isinstance(label, tuple):
        return tuple(map(normal_form, label))
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def folded(label: Hashable) -> str:
    """Text that is the same for likely slips, such as 'Low' or 'low.' for 'low', or '1.0' for 1."""
    text = unicodedata.normalize("NFKC", str(label)).casefold().rstrip("\0")
    return re.sub(r"^(-?\d+)\.0+$|(\w)\.$", r"\1\2", text) if "." in text else text


def positions(labels: Iterable[Any], among: Sequence[Hashable]) -> np.ndarray:
    """Each label's position, or -1 if it is not there."""
    labels = [label if isinstance(label, Hashable) else object() for label in labels]
    number = {label: position for position, label in enumerate(among)}
    found = np.array([number.get(label, -1) for label in labels], np.int64)
    if len(absent := np.flatnonzero(found < 0)):
        number = {normal_form(label): position for label, position in number.items()}
        found[absent] = [number.get(normal_form(labels[at]), -1) for at in absent]
    return found


def policy_positions(
    labels: Labels | None, num_states: int, num_actions: int, policy: Any, terminal: Any
) -> Any:
    """A Series or dictionary by state label as an array; any other policy as it is.

    Action labels give integers ``[S]``. If any state has ``{action: probability}``, the result is
    floats ``[S, A]``. A state in the mask ``terminal[..., S]``, which may be None, needs no entry
    and may have any.
    """
    if not _is_by_label(policy):
        return policy
    states = _states(labels, num_states)
    actions = labels.actions if labels else range(num_actions)
    places, choices = _entries("policy", policy, states)
    over = _terminal_in_every_member(terminal, num_states)
    _require_all("policy", states, places, over)
    entries = [
        (place, action, chance)
        for place, choice in zip(places.tolist(), choices, strict=True)
        for action, chance in (choice.items() if isinstance(choice, Mapping) else [(choice, 1)])
    ]
    rows = np.array([place for place, _, _ in entries], np.int64)
    columns = positions((action for _, action, _ in entries), actions)
    for at in np.flatnonzero((columns < 0) & ~over[rows])[:1]:
        raise ValueError(
            f"policy gives state {states[rows[at]]!r} the action {entries[at][1]!r}, but the "
            f"actions are {some(actions)}"
        )
    if not any(isinstance(choice, Mapping) for choice in choices):
        chosen = np.zeros(num_states, np.int32)
        chosen[rows] = np.maximum(columns, 0)
        return chosen
    live = ~over[rows]
    chances = [chance for place, _, chance in entries if not over[place]]
    table = np.zeros((num_states, num_actions))
    table[over, 0] = 1
    np.add.at(table, (rows[live], columns[live]), _numbers("policy", chances, rows[live], states))
    return table


def values_positions(
    labels: Labels | None, num_states: int, values: Any, terminal: Any = None
) -> Any:
    """A Series or dictionary of numbers by state label as an array ``[S]``; anything else as it is.

    A state in the mask ``terminal[..., S]`` that has no entry gets 0.
    """
    if not _is_by_label(values):
        return values
    states = _states(labels, num_states)
    places, cells = _entries("values", values, states)
    _require_all("values", states, places, _terminal_in_every_member(terminal, num_states))
    given = _numbers("values", cells, places, states)
    ordered = np.zeros(num_states, given.dtype)
    ordered[places] = given
    return ordered


def start_positions(labels: Labels | None, num_states: int, start: Any) -> Any:
    """A start that goes by label as a position, an array of them, or a distribution ``[S]``.

    A Series or dictionary is a distribution, in which a state without an entry has probability 0.
    Arrays and lists of numbers are positions already. A bare number may be either a label or a
    position, and is refused if these are different states.
    """
    states = _states(labels, num_states)
    if _is_by_label(start):
        places, cells = _entries("start", start, states)
        distribution = np.zeros(num_states)
        distribution[places] = _numbers("start", cells, places, states)
        return distribution
    if labels and isinstance(start, numbers.Real):
        return _number_position(states, start)
    if _is_label(start, states):
        return int(_known("start", [start], states)[0])
    if isinstance(start, list | tuple) and len(start) and _is_label(start[0], states):
        return _known("start", list(start), states)
    return start


def label_index(names: Iterable[Hashable], name: str) -> "pd.Index":
    """The pandas index of some labels. Tuples of one length give a MultiIndex.

    Its levels are called ``name_0``, ``name_1``, ..., or after the fields of a named tuple.
    """
    import pandas as pd

    if isinstance(names, range):
        return pd.RangeIndex.from_range(names, name=name)
    labels: list[Any] = list(names)
    # pandas would pad shorter tuples with NaN, and turn None into it.
    lengths = {len(x) if isinstance(x, tuple) and None not in x else 0 for x in labels}
    if len(lengths) != 1 or 0 in lengths:
        return pd.Index(labels, name=name, tupleize_cols=False)
    levels = getattr(labels[0], "_fields", [f"{name}_{level}" for level in range(lengths.pop())])
    return pd.MultiIndex.from_tuples(labels, names=levels)


def _states(labels: Labels | None, num_states: int) -> Sequence[Hashable]:
    return labels.states if labels else range(num_states)


def _is_by_label(argument: object) -> bool:
    pandas = sys.modules.get("pandas")  # if nobody imported it, this is no Series
    return isinstance(argument, Mapping) or bool(pandas and isinstance(argument, pandas.Series))


def _is_label(start: object, states: Sequence[Hashable]) -> bool:
    """Whether this cannot be read by position. A tuple is an array unless some state is one."""
    if isinstance(start, tuple):
        return any(isinstance(state, tuple) for state in states)
    if isinstance(start, str | bytes):
        return True
    numeric = isinstance(start, numbers.Real | list | range) or hasattr(start, "shape")
    return not numeric and start is not None


def _number_position(states: Sequence[Hashable], number: Any) -> Any:
    place = int(positions([number], states)[0])
    if place < 0:
        return number
    if place != number and 0 <= number < len(states) and number == int(number):
        raise ValueError(
            f"start={number} could be the state labelled {number}, or the state at position "
            f"{int(number)}, which is labelled {states[int(number)]!r}; pass {{{number}: 1.0}} for "
            f"the first, or np.array({int(number)}) for the second"
        )
    return place


def _known(name: str, given: list, states: Sequence[Hashable], advice: str = "") -> np.ndarray:
    places = positions(given, states)
    for at in np.flatnonzero(places < 0)[:1]:
        raise ValueError(
            f"{name} names the state {given[at]!r}, but the states are {some(states)}{advice}"
        )
    return places


def _entries(name: str, table: Any, states: Sequence[Hashable]) -> tuple[np.ndarray, Any]:
    """The position of each entry's state, and what the entry holds."""
    if isinstance(table, Mapping):
        places, cells = _known(name, list(table), states), list(table.values())
    else:
        advice = "; a Series is read by its index, so pass .to_numpy() to go by position"
        places, cells = _known(name, table.index.tolist(), states, advice), table
    for twice in np.flatnonzero(np.bincount(places) > 1)[:1]:
        raise ValueError(f"{name} has more than one entry for the state {states[twice]!r}")
    return places, cells


def _terminal_in_every_member(terminal: ArrayLike | None, num_states: int) -> np.ndarray:
    if terminal is None or is_traced(terminal):
        return np.zeros(num_states, bool)
    return np.asarray(terminal, bool).reshape(-1, num_states).all(0)


def _require_all(
    name: str, states: Sequence[Hashable], places: np.ndarray, excused: np.ndarray
) -> None:
    missing = ~excused
    missing[places] = False
    for state in np.flatnonzero(missing)[:1]:
        raise ValueError(f"{name} has no entry for the state {states[state]!r}")


def _numbers(name: str, cells: Any, places: np.ndarray, states: Sequence[Hashable]) -> np.ndarray:
    if hasattr(cells, "dtype") and np.asarray(cells).dtype.kind in "biuf":
        return np.asarray(cells)
    for place, cell in zip(places, cells, strict=True):
        if np.ndim(cell) or np.asarray(cell).dtype.kind not in "biuf":
            raise ValueError(f"{name} has {cell!r} for the state {states[place]!r}, not a number")
    return np.array(list(cells))


def some(labels: Sequence[Hashable], shown: int = 6) -> str:
    """The first few, for a message."""
    return ", ".join(map(repr, labels[:shown])) + ", ..." * (len(labels) > shown)
