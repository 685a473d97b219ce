"""Checking logged (state, action, reward, next state, ended) records."""

from typing import NamedTuple

import numpy as np

from jaxdp.arrays import ArrayLike, as_array, is_traced
from jaxdp.models.normalise import is_state

_FIELDS = ("states", "actions", "rewards", "next_states", "ended")


class Records(NamedTuple):
    pairs: np.ndarray  # s·A + a
    rewards: np.ndarray
    next_states: np.ndarray
    ended: np.ndarray


def read_records(num_states: int, num_actions: int, *fields: ArrayLike) -> Records:
    if is_traced(fields):
        raise TypeError("records must be concrete, because they decide the shapes of the model")
    arrays = [np.asarray(as_array(*named)) for named in zip(_FIELDS, fields, strict=True)]
    shapes = {array.shape for array in arrays} - {()}
    if len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
        listed = ", ".join(f"{name} {x.shape}" for name, x in zip(_FIELDS, arrays, strict=True))
        raise ValueError(f"records must be scalars or 1-D arrays of one length, not {listed}")
    states, actions, rewards, reached, ended = np.broadcast_arrays(*map(np.atleast_1d, arrays))

    state_rule = f"states are the integers from 0 to {num_states - 1}"
    action_rule = f"actions are the integers from 0 to {num_actions - 1}"
    nowhere = (reached == -1) & (ended == 1)
    checks = [
        ("state", states, is_state(states, num_states), state_rule),
        ("action", actions, is_state(actions, num_actions), action_rule),
        ("reward", rewards, np.isfinite(rewards), "rewards must be finite"),
        ("ended", ended, (ended == 0) | (ended == 1), "it must be true or false"),
        ("next state", reached, is_state(reached, num_states) | nowhere, state_rule),
    ]
    for name, values, valid, rule in checks:
        if not valid.all():
            number = valid.argmin()
            raise ValueError(f"record {number} has {name} {values[number]}; {rule}")
    pairs = states.astype(np.int64) * num_actions + actions.astype(np.int64)
    return Records(pairs, rewards, reached.astype(np.int64), ended.astype(bool))
