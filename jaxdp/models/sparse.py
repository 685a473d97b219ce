"""Models that list the possible successors of each state and action."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models import ragged
from jaxdp.models.arrays import (
    Array,
    adopt,
    as_array,
    for_user,
    namespace,
    on_host,
    precision_of,
    remembered,
)
from jaxdp.models.dense import DenseMDP
from jaxdp.models.normalise import clamp_successors, normalise, unless_zero
from jaxdp.models.packing import take_columns, unpack
from jaxdp.models.rows import Overflow, Rows, SparseRows
from jaxdp.models.stencil import find_offsets
from jaxdp.models.table import RewardPer, RowError, TableMDP
from jaxdp.models.validation import (
    COMPLETE,
    INVALID,
    batch_axes,
    check_fits,
    check_num_states,
    common_batch_shape,
    describe_row,
    entry,
    explain_row,
)


class SparseMDP(TableMDP):
    """An MDP, or a batch of them, given by K outcomes for each state and action.

    Batch axes and the other arguments are those of `DenseMDP`.

    Args:
        successors: ``[..., S, A, K]``, state numbers. The probabilities of a repeated one add up.
        probabilities: ``[..., S, A, K]``. Probability 0 pads a row, whatever its successor.
        rewards: ``[..., S, A]``, or ``[..., S, A, K]`` with ``reward_per="transition"``.
        overflow: ``[..., E, 4]``, further outcomes of the few rows that have more than K, each as
            (state, action, successor, probability).
    """

    _DYNAMICS = ("probabilities", "successors", "overflow")
    _OUTCOME = "K"
    _RANKS: ClassVar[dict[str, Any]] = {
        "_successors": 3,
        **TableMDP._RANKS,
        "_unknown": 3,
        "_strays": 2,
        "_overflow": (2, 1, 1, 1),
    }
    _ARRAYS = tuple(_RANKS)
    _STATIC = (*TableMDP._STATIC, "_offsets")

    _successors: Array
    # Where the given successor was no state: other probabilities must not bring it into use.
    _unknown: Array | None
    # The rows that give such a successor a positive probability.
    _strays: Array | None
    _overflow: Overflow | None
    # `SparseRows.offsets`. Only `fastest_form` sets it, so users' models share one pytree type.
    _offsets: tuple[int, ...] | None

    def __init__(
        self,
        successors: Array,
        probabilities: Array,
        rewards: Array,
        discount: Array,
        *,
        terminal: Array | None = None,
        feasible: Array | None = None,
        episodic: bool = False,
        reward_per: RewardPer | None = None,
        overflow: Array | None = None,
    ) -> None:
        table = {"successors": successors, "probabilities": probabilities, "overflow": overflow}
        given = {"rewards": rewards, "discount": discount, "terminal": terminal}
        options = {"feasible": feasible, "episodic": episodic, "reward_per": reward_per}
        self._assign({**table, **given, **options})

    @classmethod
    def from_scipy(
        cls,
        matrix: Any,
        rewards: Array,
        discount: Array,
        *,
        states: Array | None = None,
        actions: Array | None = None,
        terminal: Array | None = None,
        feasible: Array | None = None,
        episodic: bool = False,
        reward_per: RewardPer | None = None,
    ) -> "SparseMDP":
        """A model from SciPy sparse matrices, in memory proportional to their entries.

        Args:
            matrix: one ``(S·A, S)`` matrix with row ``s·A + a``; a list of A ``(S, S)`` matrices;
                or, with ``states`` and ``actions``, an ``(L, S)`` matrix with a row for each pair.
            rewards: ``[..., S, A]``, or ``[..., L]`` with pairs; ``[..., S]`` if given by state.
            states, actions: ``[L]``. A pair that is not listed is infeasible.
        """
        from jaxdp.models.matrices import read_matrices, read_pairs  # SciPy is slow to import

        if reward_per == "transition":
            raise ValueError("from_scipy takes rewards by action or by state, not by transition")
        if states is None and actions is None:
            arguments = {**read_matrices(matrix), "rewards": rewards, "feasible": feasible}
        else:
            by_state = reward_per == "state"
            arguments = read_pairs(matrix, states, actions, rewards, feasible, by_state)
        return cls(
            **arguments,
            discount=discount,
            terminal=terminal,
            episodic=episodic,
            reward_per=reward_per or "action",
        )

    @property
    def successors(self) -> Array:
        """``[..., S, A, K]``; padding that was no state number reads 0."""
        return self._successors

    @property
    def probabilities(self) -> Array:
        """``[..., S, A, K]``."""
        return for_user(self._probabilities)

    @property
    def overflow(self) -> np.ndarray | None:
        """``[..., E, 4]``, the outcomes that are not in the tables, or None."""
        return None if self._overflow is None else ragged.as_entries(self._overflow)

    @property
    def sweep_entries(self) -> int:
        extra = 0 if self._overflow is None else self._overflow.segments.shape[-1]
        return super().sweep_entries + extra

    def _dynamics(self) -> dict[str, Any]:
        successors = self._successors
        if self._unknown is not None:
            unknown, successors = on_host(self._unknown), on_host(successors)
            successors = namespace(unknown, successors).where(unknown, -1, successors)
        table = {"successors": successors, "probabilities": self.probabilities}
        return {**table, "overflow": self.overflow}

    def _rows(self) -> Rows:
        return SparseRows(self._successors, self._probabilities, self._overflow, self._offsets)

    def _find_fastest_form(self) -> "SparseMDP":
        if (extra := self._overflow) is not None:
            if extra.group > 1 or extra.segments.ndim > 1:
                return self
            return self._with(_overflow=ragged.in_groups(extra))
        offsets = remembered(find_offsets, self._successors, self._probabilities)
        return self if offsets == self._offsets else self._with(_offsets=offsets)

    def _row_kinds(self, view: Callable[[Array], Array]) -> Array | None:
        kinds, strays = view(self._kinds), view(self._strays)
        if strays is None:
            return kinds
        return namespace(kinds, strays).where(strays, INVALID, COMPLETE if kinds is None else kinds)

    def _batches(self) -> dict[str, tuple[int, ...]]:
        if self._overflow is not None and self.reward_per == "transition":
            raise ValueError("a model with overflow takes rewards by action or by state")
        return {"successors": self._successors.shape[:-3], **super()._batches()}

    def _set_dynamics(self, given: dict[str, Any], dtype: np.dtype) -> RowError:
        if given.get("overflow") is not None or self.__dict__.get("_overflow") is not None:
            # A long row is normalised as a whole, whichever part of it changes.
            given = {
                name: given[name] if name in given else self._dynamics()[name]
                for name in self._DYNAMICS
            }
        successors, probabilities = (
            as_array(name, given[name] if name in given else self.__dict__[f"_{name}"])
            for name in ("successors", "probabilities")
        )
        if probabilities.ndim < 3 or 0 in probabilities.shape:
            raise ValueError(
                f"probabilities has shape {probabilities.shape}, but must be [..., S, A, K], "
                "with no empty axis"
            )
        size = check_num_states(probabilities.shape[-3])
        own = batch_axes("successors", successors, "S, A, K", probabilities.shape[-3:])
        common_batch_shape({"successors": own, "probabilities": probabilities.shape[:-3]})

        self._set(_offsets=None)
        if "successors" in given:
            clamped, unknown = map(adopt, clamp_successors(successors, size))
            self._set(_successors=clamped, _unknown=unknown)
        tails = ragged.read_entries(given.get("overflow"), probabilities.shape)
        if "probabilities" in given:
            if tails is None:
                rows, overflow = normalise(probabilities, dtype, self.episodic), None
            else:
                rows, overflow = ragged.normalise(probabilities, tails, dtype, self.episodic)
            stored, kinds, terms = map(adopt, rows)
            overflow = jax.tree.map(adopt, overflow)
            self._set(_probabilities=stored, _kinds=kinds, _terms=terms, _overflow=overflow)
        self._set(_strays=adopt(_strays(on_host(self._unknown), on_host(self._probabilities))))

        def explain(at: tuple[int, ...]) -> ValueError:
            chances, targets = entry(probabilities, at, 1), entry(successors, at, 1)
            if "successors" not in given and self._unknown is not None:
                targets = np.where(entry(on_host(self._unknown), at, 1), -1, targets)
            if tails is not None:
                targets, chances = map(np.append, (targets, chances), tails.of_row(at))
            return explain_row("probabilities", describe_row(at), chances, targets, size)

        return explain

    def _renormalise(self) -> None:
        if (extra := self._overflow) is None:
            return super()._renormalise()

        def member(extra: Overflow, mass: Array, complete: Array) -> tuple[Array, Array]:
            mass = jax.lax.stop_gradient(mass + extra.total(extra.probabilities))
            divisor = jnp.where(complete, mass, 1)
            of_segment = jnp.ones(extra.num_segments).at[extra.segment_of_row].set(divisor)
            return divisor, extra.probabilities / of_segment[extra.segments]

        mass = self._probabilities.sum(-1)
        complete = jnp.ones(mass.shape, bool) if self._kinds is None else self._kinds == COMPLETE
        rescale = member
        for _ in mass.shape[:-2]:
            rescale = jax.vmap(rescale)
        divisor, tails = rescale(extra, mass, complete)
        self._set(
            _probabilities=self._probabilities / divisor[..., None],
            _overflow=dataclasses.replace(extra, probabilities=tails),
        )

    def to_sparse(self) -> "SparseMDP":
        """This model."""
        return self

    def to_dense(self) -> DenseMDP:
        """The same model with full rows. A repeated successor gets its mean reward."""
        size, by_transition = self.num_states, self.reward_per == "transition"
        tables = [self._successors, self._probabilities, *[self._rewards][:by_transition]]
        rows = math.prod(np.broadcast_shapes(*(table.shape[:-1] for table in tables)))
        check_fits("the dense form", rows * size * self.dtype.itemsize * (1 + by_transition))
        with precision_of(self.dtype):
            successors, probabilities = on_host(self._successors), on_host(self._probabilities)
            transitions = unpack(successors, probabilities, size)
            if self._overflow is not None:
                transitions = ragged.add_to_dense(transitions, self._overflow)
            rewards = on_host(self._rewards)
            if by_transition:
                xp = namespace(transitions, rewards)
                merged = take_columns(transitions, successors)
                shares = probabilities / xp.where(merged > 0, merged, 1)
                rewards = unpack(successors, shares * xp.where(shares > 0, rewards, 0), size)
            return DenseMDP._converted(
                self,
                _probabilities=transitions,
                _rewards=rewards if by_transition else self._rewards,
                _kinds=self._row_kinds(on_host),
            )


def _strays(unknown: Array | None, probabilities: Array) -> Array | None:
    if unknown is None:
        return None
    strays = unless_zero(namespace(unknown, probabilities).logical_and(unknown, probabilities > 0))
    return None if strays is None else strays.any(-1)
