"""Models that are given by a probability for every state, action and successor."""

from typing import Any

import numpy as np

from jaxdp.arrays import Array, adopt, as_array, for_user
from jaxdp.models.normalise import Reading, normalise
from jaxdp.models.table import Given, Rows, TableMDP
from jaxdp.models.validation import describe_row, entry, explain_row
from jaxdp.transitions.borrowed import borrow
from jaxdp.transitions.dense import GATHER_COST, Dense
from jaxdp.transitions.packing import pack
from jaxdp.transitions.padded import Padded

# Smaller tables stay dense, so that all of one shape can be stacked and share compiled programs.
_LEAST_PACKED = 1 << 16
# Below this size a copy takes less time than borrowing does.
_LEAST_BORROWED = 1 << 21


class DenseMDP(TableMDP):
    """An MDP, or a batch of them, given by its full transition array.

    Leading axes are batch axes and broadcast; a field without them is shared by all members.

    Args:
        transitions: ``[..., S, A, S]``, the probability of each successor.
        rewards: ``[..., S, A]``, unless ``reward_per`` says otherwise; -inf forbids an action.
        discount: ``[...]``, from 0 to 1. The default, 1, means no discounting.
        discount_per: ``"state"`` for discounts ``[..., S]`` or ``"action"`` for ``[..., S, A]``,
            applied to the step that leaves the state. They may exceed 1 in places.
        terminal: ``[..., S]``, the states where the episode is over. They are worth 0.
        feasible: ``[..., S, A]``, the allowed actions. The rows of the others are ignored.
        episodic: whether a row may sum to less than 1, the remainder ending the episode.
        reward_per: ``"action"`` (the default), ``"state"`` for ``[..., S]``, paid on leaving the
            state, or ``"transition"`` for ``[..., S, A, S]``.
        ending_rewards: ``[..., S, A]``, what the missing probability of an episodic row pays if
            rewards go by transition. The default is 0.
        minimize: whether ``rewards`` holds costs. Values are then costs too, solvers seek the
            least, and +inf forbids an action.
        normalize: whether to divide each row by its sum.
        copy: False uses your arrays where they lie, if they need no change. You must then leave
            them as they are for as long as you use the model.

    Examples:
        >>> mdp = DenseMDP([[[0.5, 0.5]], [[0.0, 1.0]]], rewards=[[1.0], [0.0]], discount=0.9)
        >>> mdp.num_states, mdp.num_actions
        (2, 1)
    """

    @property
    def transitions(self) -> Array:
        """``[..., S, A, S]``. A table that is mostly zeros is written out anew each time."""
        return for_user(self.to_dense()._transitions.probabilities)  # type: ignore[attr-defined]

    @property
    def _outcome_axis(self) -> str:
        return "T"

    def _dynamics(self) -> dict[str, Any]:
        return {"transitions": self.transitions}

    def _read(self, given: Given, reading: Reading, **dynamics: Any) -> Rows:
        table = as_array("transitions", dynamics["transitions"])
        _check_shape(table.shape)
        size, packed = table.shape[-1], None
        packs = isinstance(table, np.ndarray) and given.reward_per != "transition"
        if packs and table.size >= _LEAST_PACKED:
            packed = pack(table, size // GATHER_COST)
        if packed is None:
            probabilities, kinds, terms = normalise(table, reading)
            lies = probabilities is table and table.ndim == 3 and table.size >= _LEAST_BORROWED
            storage: Any = borrow(table) if lies and packs else Dense(adopt(probabilities))
        else:
            probabilities, kinds, terms = normalise(packed[1], reading._replace(copy=False))
            storage = Padded(adopt(packed[0]), adopt(probabilities))

        def explain(at: tuple[int, ...]) -> ValueError:
            row = entry(table, at, 1), np.arange(size)
            return explain_row("transitions", describe_row(at), *row, size)

        return Rows(storage, kinds, terms, explain)


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) >= 3 and shape[-3] == shape[-1] and 0 not in shape:
        return
    hint = ""
    if 0 in shape:
        hint = ", with no empty axis"
    elif len(shape) >= 3 and shape[-2] == shape[-1]:
        hint = "; if it is [A, S, S], transpose it with np.swapaxes(transitions, -3, -2)"
    elif len(shape) >= 3 and shape[-3] == shape[-2]:
        hint = "; if it is [S, S, A], transpose it with np.swapaxes(transitions, -2, -1)"
    elif len(shape) == 2 and shape[0] == shape[1]:
        hint = "; for a Markov chain, add an action axis with transitions[:, None]"
    raise ValueError(f"transitions has shape {shape}, but must be [..., S, A, S]{hint}")
