"""Models from the ``P`` tables of Gymnasium environments, and environments from models."""

import itertools
import numbers
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdp.arrays import ArrayLike
from jaxdp.interop.outcomes import Outcomes, build_model
from jaxdp.models import MDP, DenseMDP, SparseMDP
from jaxdp.models.labels import Start
from jaxdp.models.normalise import is_state

if TYPE_CHECKING:
    import gymnasium

# Gymnasium's wrappers that define ``step`` but hand on every action, state and reward unchanged.
_HARMLESS = (
    "Autoreset",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
)


def from_gymnasium(
    env: Any, discount: ArrayLike, *, normalize: bool = False, minimize: bool = False
) -> DenseMDP | SparseMDP:
    """The model of an environment that has a ``P`` table, or the batch of a list of them.

    ``P[state][action]`` lists (probability, next state, reward, terminated). States and actions
    keep their numbers and none is added; in a batch, smaller members are padded at the end.
    Nothing is earned after ``terminated``. A time limit is no part of the model.

    Args:
        env: one environment or its table ``P``, or a list of B of them.
        discount: ``[...]``; for a list it broadcasts against ``[B]``.
        normalize: divide the probabilities of each state and action by their sum. Those that miss
            1 only because they are rounded to three or more decimals are rescaled anyway.
        minimize: the rewards in ``P`` are costs.

    Returns:
        A model with the states and actions of ``P``, sparse unless its rows are over half full.

    Examples:
        >>> from_gymnasium({0: {0: [(1.0, 0, 1.0, False)]}}, 0.9).num_states
        1
    """
    single = isinstance(env, str) or not isinstance(env, Iterable) or _has_table(env)
    members = []
    for number, member in enumerate([env] if single else env):
        try:
            members.append(_outcomes(_table(member)))
        except (TypeError, ValueError) as error:
            raise error if single else type(error)(f"environment {number}: {error}") from None
    if not members:
        raise ValueError("the list of environments is empty")
    parts, sizes = zip(*members, strict=True)
    size, outcomes = max(sizes), Outcomes(*map(np.concatenate, zip(*parts, strict=True)))
    offsets = np.repeat(size * np.arange(len(parts)), [len(part.states) for part in parts])
    outcomes = outcomes._replace(
        states=outcomes.states + offsets, successors=outcomes.successors + offsets
    )

    def describe(at: int) -> str:
        number, state = divmod(outcomes.states[at], size)
        return f"{'' if single else f'environment {number}: '}P[{state}][{outcomes.actions[at]}]"

    terminal = outcomes.terminal(len(parts) * size).reshape(size if single else (-1, size))
    num_actions = int(outcomes.actions.max()) + 1
    return build_model(outcomes, terminal, num_actions, discount, normalize, minimize, describe)


def to_gymnasium(mdp: MDP, start: Start | None = None) -> "gymnasium.Env":
    """A Gymnasium environment that steps through a model without batch axes.

    Observations and actions are their numbers. ``info["action_mask"]``, ``[A]``, marks the allowed
    actions; the first allowed one stands in for any other, and ``info["action"]`` is the one taken.
    Agents maximise, so a model that minimises pays minus its cost.

    Args:
        mdp: the model.
        start: the first state, by number or label, or a distribution ``[S]`` or
            ``{label: probability}``; by default any state that is not terminal.

    Returns:
        A ``gymnasium.Env`` with discrete observations and actions.

    Examples:
        >>> to_gymnasium(jaxdp.problems.forest(), start=2).reset(seed=0)[0]
        2
    """
    from jaxdp.interop.environment import ModelEnv

    return ModelEnv(mdp, start)


def _has_table(item: object) -> bool:
    """Whether this has a ``P``, or is one, as a list is if ``item[s][a][0][0]`` is a number."""
    if hasattr(item, "P") or isinstance(item, Mapping):
        return True

    def parts(whole: Any) -> Iterable:
        if isinstance(whole, Mapping):
            return whole.values()
        return whole if isinstance(whole, list | tuple) or getattr(whole, "shape", None) else ()

    level: Iterable = [item]
    for _ in range(4):
        level = itertools.chain.from_iterable(map(parts, level))
    return isinstance(next(iter(level), None), numbers.Real)


def _table(env: Any) -> Any:
    """The table that describes what ``env.step`` does."""
    if isinstance(env, str):
        raise TypeError(f"expected an environment, such as gymnasium.make({env!r})")
    gymnasium = sys.modules.get("gymnasium")  # if nobody imported it, this is none of its wrappers
    while gymnasium and isinstance(env, gymnasium.Wrapper) and not hasattr(env, "P"):
        harmless = [getattr(gymnasium.wrappers, name) for name in _HARMLESS]
        if not any(type(env).step is known.step for known in (gymnasium.Wrapper, *harmless)):
            raise ValueError(
                f"the wrapper {type(env).__name__} can change actions, states or rewards, and the "
                "P table does not show how; pass env.unwrapped to solve the environment without it"
            )
        env = env.env
    if not _has_table(env):
        hint = "; for a vector environment, pass a list of single ones" * hasattr(env, "num_envs")
        raise TypeError(f"{type(env).__name__} has no transition table P{hint}")
    if getattr(env, "fickle_passenger", False) and getattr(env, "fickle_probability", 1) > 0:
        raise ValueError(
            "with fickle_passenger=True the destination changes in a way that the P table does "
            "not show, so its solution would be wrong"
        )
    return getattr(env, "P", env)


def _outcomes(table: Any) -> tuple[Outcomes, int]:
    """The entries of the table, and the number of states."""
    size = len(table)
    if isinstance(table, Mapping):
        for state in set(range(size)).difference(table):
            raise ValueError(f"P has no state {state}; its states must be 0 to {size - 1}")
    choices = [table[state] for state in range(size)]
    try:
        choices = [own if isinstance(own, Mapping) else dict(enumerate(own)) for own in choices]
    except TypeError:
        raise ValueError("P[state] must be a dictionary or list of the state's actions") from None
    actions = list(itertools.chain.from_iterable(choices))
    for action in set(actions):
        if not isinstance(action, int | np.integer) or action < 0:
            raise ValueError(f"P has the action {action!r}; actions must be 0, 1, 2, ...")
    rows = [row for own in choices for row in own.values()]
    try:
        entries = list(itertools.chain.from_iterable(rows))
        if set(map(len, entries)) != {4}:
            raise ValueError
        flat = np.fromiter(itertools.chain.from_iterable(entries), float, 4 * len(entries))
    except (TypeError, ValueError):
        raise ValueError(
            "P[state][action] must list (probability, next state, reward, terminated) as numbers"
        ) from None
    probabilities, successors, rewards, ended = flat.reshape(-1, 4).T
    lengths = list(map(len, rows))
    states = np.repeat(np.arange(size), list(map(len, choices))).repeat(lengths)
    taken = np.array(actions, np.int64).repeat(lengths)

    def refuse(faulty: np.ndarray, problem: str) -> None:
        for at in np.flatnonzero(faulty & (probabilities > 0))[:1]:
            raise ValueError(f"P[{states[at]}][{taken[at]}] lists {entries[at]}, but {problem}")

    with np.errstate(invalid="ignore"):
        known = is_state(successors, size)
    refuse(~known, f"the states are 0 to {size - 1}")
    successors = np.where(known, successors, 0).astype(np.int64)
    refuse(
        (np.bincount(states, minlength=size) == 0)[successors] & (ended == 0),
        "its next state has no actions; give it one, or set terminated to True in this outcome",
    )
    return Outcomes(states, taken, successors, probabilities, rewards, ended != 0), size
