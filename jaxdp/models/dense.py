"""Models that store a probability for every state, action and successor."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdp.models.arrays import (
    Array,
    adopt,
    as_array,
    for_user,
    is_traced,
    on_host,
    precision_of,
    remembered,
)
from jaxdp.models.base import MDP
from jaxdp.models.normalise import normalise
from jaxdp.models.packing import pack, take_columns
from jaxdp.models.rows import DenseRows, Rows
from jaxdp.models.table import RewardPer, RowError, TableMDP
from jaxdp.models.validation import check_fits, describe_row, entry, explain_row

if TYPE_CHECKING:
    from jaxdp.models.sparse import SparseMDP

# A gathered entry costs about as much as this many contiguous ones.
_GATHER_COST = 4


class DenseMDP(TableMDP):
    """An MDP, or a batch of them, given by its full transition array.

    Leading axes are batch axes and broadcast; a field without them is shared by all members.

    Args:
        transitions: ``[..., S, A, S]``, the probability of each successor.
        rewards: ``[..., S, A]``, unless ``reward_per`` says otherwise; -inf forbids an action.
        discount: ``[...]``, from 0 to 1.
        terminal: ``[..., S]``, the states where the episode is over. They are worth 0.
        feasible: ``[..., S, A]``, the allowed actions. The rows of the others are ignored.
        episodic: whether a row may sum to less than 1, the remainder ending the episode.
        reward_per: ``"action"`` (the default), ``"state"`` for ``[..., S]``, paid on leaving the
            state, or ``"transition"`` for ``[..., S, A, S]``.
    """

    _DYNAMICS = ("transitions",)
    _OUTCOME = "S"

    def __init__(
        self,
        transitions: Array,
        rewards: Array,
        discount: Array,
        *,
        terminal: Array | None = None,
        feasible: Array | None = None,
        episodic: bool = False,
        reward_per: RewardPer | None = None,
    ) -> None:
        given = {"transitions": transitions, "rewards": rewards, "discount": discount}
        masks = {"terminal": terminal, "feasible": feasible}
        self._assign({**given, **masks, "episodic": episodic, "reward_per": reward_per})

    @property
    def transitions(self) -> Array:
        """``[..., S, A, S]``."""
        return for_user(self._probabilities)

    def _dynamics(self) -> dict[str, Any]:
        return {"transitions": self.transitions}

    def _rows(self) -> Rows:
        return DenseRows(self._probabilities)

    def _set_dynamics(self, given: dict[str, Any], dtype: np.dtype) -> RowError:
        transitions = as_array("transitions", given["transitions"])
        _check_shape(transitions.shape)
        probabilities, kinds, terms = map(adopt, normalise(transitions, dtype, self.episodic))
        self._set(_probabilities=probabilities, _kinds=kinds, _terms=terms)
        size = self.num_states
        return lambda at: explain_row(
            "transitions", describe_row(at), entry(transitions, at, 1), np.arange(size), size
        )

    @property
    def shares_dense_dynamics(self) -> bool:
        return math.prod(self._table_shape[:-3]) == 1 < math.prod(self.batch_shape)

    def _find_fastest_form(self) -> MDP:
        mostly_zero = _GATHER_COST * np.asarray(self._terms).max() <= self.num_states
        return self.to_sparse().fastest_form() if mostly_zero else self

    def to_dense(self) -> "DenseMDP":
        """This model."""
        return self

    def to_sparse(self) -> "SparseMDP":
        """The same model with only its non-zero transitions, as wide as its longest row."""
        from jaxdp.models.sparse import SparseMDP  # it converts back, so it imports this module

        if is_traced(self._probabilities, self._terms):
            raise ValueError("to_sparse needs concrete transitions, to count their non-zeros")
        successors, probabilities = remembered(_packed, self._probabilities, self._terms)
        rewards = self._rewards
        if self.reward_per == "transition":
            with precision_of(self.dtype):
                rewards = take_columns(on_host(rewards), on_host(successors))
        return SparseMDP._converted(
            self, _successors=successors, _probabilities=probabilities, _rewards=rewards
        )


def _packed(transitions: Array, terms: Array) -> list[Array]:
    width = max(1, int(np.asarray(terms).max()))
    size = math.prod(transitions.shape[:-1]) * width * (4 + transitions.dtype.itemsize)
    check_fits("the sparse form", size)
    return list(map(adopt, pack(np.asarray(transitions), width)))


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
