"""Models from the ``P`` tables of Gymnasium environments, and environments from models."""

import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdp.interop.outcomes import Outcomes, build_model, faulty_pair
from jaxdp.models import MDP, DenseMDP, SparseMDP
from jaxdp.models.arrays import Array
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


def from_gymnasium(env: Any, discount: Array) -> DenseMDP | SparseMDP:
    """The model of an environment that has a ``P`` table, or the batch of a list of them.

    ``P[state][action]`` lists (probability, next state, reward, terminated). States and actions
    keep their numbers and none is added; in a batch, smaller members are padded at the end.
    Nothing is earned after ``terminated``. A time limit is no part of the model.

    Args:
        env: one environment, or B of them.
        discount: ``[...]``; for a list it broadcasts against ``[B]``.
    """
    if hasattr(env, "P") or isinstance(env, str | Mapping) or not isinstance(env, Iterable):
        outcomes, size, num_actions = _outcomes(_table(env))
        return build_model(outcomes, outcomes.terminal(size), num_actions, discount)
    members = []
    for number, member in enumerate(env):
        try:
            members.append(_outcomes(_table(member)))
        except (TypeError, ValueError) as error:
            raise type(error)(f"environment {number}: {error}") from None
    if not members:
        raise ValueError("the list of environments is empty")
    parts, sizes, counts = zip(*members, strict=True)
    size = max(sizes)
    outcomes = Outcomes(*map(np.concatenate, zip(*parts, strict=True)))
    offsets = np.repeat(size * np.arange(len(parts)), [len(part.states) for part in parts])
    outcomes = outcomes._replace(
        states=outcomes.states + offsets, successors=outcomes.successors + offsets
    )
    terminal = outcomes.terminal(len(parts) * size).reshape(-1, size)
    return build_model(outcomes, terminal, max(counts), discount)


def to_gymnasium(mdp: MDP, start: Array | None = None) -> "gymnasium.Env":
    """A Gymnasium environment that steps through a model without batch axes.

    Observations and actions are their numbers. ``info["action_mask"]``, ``[A]``, marks the allowed
    actions; the first allowed one stands in for any other, and ``info["action"]`` is the one taken.

    Args:
        start: the first state, or a distribution ``[S]``; by default any that is not terminal.
    """
    from jaxdp.interop.environment import ModelEnv

    return ModelEnv(mdp, start)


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
    if not hasattr(env, "P"):
        hint = "; for a vector environment, pass env.envs" if hasattr(env, "num_envs") else ""
        raise TypeError(f"{type(env).__name__} has no transition table P{hint}")
    if getattr(env, "fickle_passenger", False) and getattr(env, "fickle_probability", 1) > 0:
        raise ValueError(
            "with fickle_passenger=True the destination changes in a way that the P table does "
            "not show, so its solution would be wrong"
        )
    return env.P


def _outcomes(table: Any) -> tuple[Outcomes, int, int]:
    """The entries of the table, and the numbers of states and actions."""
    size = len(table)
    if isinstance(table, Mapping):
        for state in set(range(size)).difference(table):
            raise ValueError(f"P has no state {state}; its states must be 0 to {size - 1}")
    choices = [table[state] for state in range(size)]
    choices = [own if isinstance(own, Mapping) else dict(enumerate(own)) for own in choices]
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

    used = probabilities != 0
    with np.errstate(invalid="ignore"):
        known = is_state(successors, size)
    for faulty, problem in (
        (~(probabilities >= 0), "a probability cannot be negative or NaN"),
        (used & ~known, f"the states are 0 to {size - 1}"),
        (used & ~(rewards < np.inf), "rewards must be finite"),
    ):
        for at in np.flatnonzero(faulty)[:1]:
            raise ValueError(f"P[{states[at]}][{taken[at]}] lists {entries[at]}, but {problem}")
    successors = np.where(known, successors, 0).astype(np.int64)
    outcomes = Outcomes(states, taken, successors, probabilities, rewards, ended != 0)
    num_actions = int(max(actions)) + 1
    if fault := faulty_pair(outcomes, num_actions):
        at, total = fault
        raise ValueError(f"P[{states[at]}][{taken[at]}] has probabilities that sum to {total:.9g}")
    return outcomes, size, num_actions
