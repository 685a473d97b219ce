"""Models that list the possible successors of each state and action."""

import math
from typing import Any, Self

import numpy as np

from jaxdp.arrays import (
    Array,
    ArrayLike,
    adopt,
    as_array,
    float_dtype,
    for_user,
    is_traced,
    namespace,
    precision_of,
    private_copy,
)
from jaxdp.axes import common_batch_shape
from jaxdp.models.discounts import DiscountPer, say_in_precision
from jaxdp.models.kronecker import matrices_of, pop_then, read_then, then_contents
from jaxdp.models.matrices import join_overflow, read_matrices, read_pairs, split_overflow
from jaxdp.models.normalise import (
    Reading,
    normalise,
    normalise_listing,
    read_successors,
    unless_zero,
)
from jaxdp.models.table import Given, Held, RewardPer, Rows, TableMDP
from jaxdp.models.validation import (
    COMPLETE,
    INVALID,
    LEAKING,
    as_mask,
    batch_axes,
    check_num_states,
    describe_row,
    entry,
    explain_row,
)
from jaxdp.transitions.listing import Listing, Stored, entries_of, store
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.product import followed_by


class SparseMDP(TableMDP):
    """An MDP, or a batch of them, given by K outcomes for each state and action.

    Batch axes and the other arguments are those of `DenseMDP`.

    Args:
        successors: ``[..., S, A, K]``, state numbers. The probabilities of a repeated one add up.
        probabilities: ``[..., S, A, K]``. Probability 0 pads a row, whatever its successor.
        rewards: ``[..., S, A]``, or ``[..., S, A, K]`` with ``reward_per="transition"``.
        overflow: ``[..., E, 4]``, further outcomes of the few rows that have more than K, each as
            (state, action, successor, probability).
        then: makes the successors post-decision states, and takes those to states. It is a matrix
            ``[..., M, S]`` or a SciPy sparse one whose rows sum to 1, a `Kronecker` product of
            such matrices, or a list of these that are applied in turn.

    Examples:
        >>> SparseMDP([[[1]], [[0]]], [[[1.0]], [[1.0]]], rewards=[[0.0], [2.0]], discount=0.5)
        SparseMDP(states=2, actions=1, discount=0.5, float64)
    """

    _DYNAMICS = ("probabilities", "successors", "overflow", "then")

    def __init__(
        self,
        successors: ArrayLike,
        probabilities: ArrayLike,
        rewards: ArrayLike,
        discount: ArrayLike = 1.0,
        *,
        terminal: ArrayLike | None = None,
        feasible: ArrayLike | None = None,
        episodic: bool = False,
        reward_per: RewardPer | None = None,
        ending_rewards: ArrayLike | None = None,
        discount_per: DiscountPer | None = None,
        overflow: ArrayLike | None = None,
        then: Any = None,
        minimize: bool = False,
        normalize: bool = False,
        copy: bool = True,
    ) -> None:
        forms = episodic, reward_per, discount_per, minimize, normalize, copy, ending_rewards
        self._build(
            Given(rewards, discount, terminal, feasible, *forms),
            probabilities=probabilities,
            successors=successors,
            overflow=overflow,
            then=then,
        )

    @classmethod
    def from_scipy(
        cls,
        matrix: Any,
        rewards: Any,
        discount: ArrayLike = 1.0,
        *,
        states: ArrayLike | None = None,
        actions: ArrayLike | None = None,
        reward_per: RewardPer | None = None,
        **options: Any,
    ) -> Self:
        """A model from SciPy sparse matrices, whose time and memory follow their entries.

        Args:
            matrix: one ``(S·A, S)`` matrix with row ``s·A + a``; a list of A ``(S, S)`` matrices;
                or, with ``states`` and ``actions``, an ``(L, S)`` matrix with a row for each pair.
            rewards: ``[..., S, A]``, or ``[..., L]`` with pairs; ``[..., S]`` if given by state.
                Sparse matrices in the layout of ``matrix`` give a reward for each transition.
            states, actions: ``[L]``. A pair that is not listed is infeasible.
            options: the other keywords of the constructor.
        """
        options.pop("copy", None)  # the entries are laid out anew in any case
        if states is None and actions is None:
            listing, order = read_matrices(matrix, rewards), None
        else:
            listing, order = read_pairs(matrix, rewards, states, actions)
        if listing.rewards is not None:
            return cls.from_listing(listing, None, discount, reward_per="transition", **options)
        if reward_per == "transition":
            raise ValueError("for a reward on each transition, pass rewards as a sparse matrix")
        if order is not None and reward_per != "state":
            rewards = as_array("rewards", rewards)
            batch_axes("rewards", rewards, "L", (len(listing.pairs),))
            return cls.from_listing(listing, rewards[..., order], discount, by_row=True, **options)
        return cls.from_listing(listing, rewards, discount, reward_per=reward_per, **options)

    @classmethod
    def from_listing(
        cls,
        listing: Listing,
        rewards: Any,
        discount: ArrayLike = 1.0,
        *,
        by_row: bool = False,
        discount_per: DiscountPer | None = None,
        then: Any = None,
        terminal: ArrayLike | None = None,
        feasible: ArrayLike | None = None,
        episodic: bool = False,
        reward_per: RewardPer | None = None,
        ending_rewards: ArrayLike | None = None,
        minimize: bool = False,
        normalize: bool = False,
    ) -> Self:
        """What readers build on. A pair that is not listed is infeasible.

        ``rewards`` is None if the listing has them. They and ``ending_rewards`` are ``[..., L]`` if
        they go ``by_row``.
        """
        check_num_states(listing.shape[-2])
        paid = listing.rewards if rewards is None else rewards
        others = paid, *matrices_of(then), *say_in_precision(discount, discount_per)
        known = [x for x in others if not is_traced(x)]
        reading = Reading(float_dtype(listing.probabilities, *known), episodic, normalize)
        rows, stored = _store(listing, reading, then)
        storage = stored.transitions
        if rewards is None:
            rewards, reward_per = Held(private_copy(stored.rewards, reading.dtype)), "transition"
        elif by_row and isinstance(rewards, np.ndarray) and rewards.ndim == 1:
            dtype = float_dtype(np.empty(0, reading.dtype), rewards)
            rewards = Held(stored.per_pair(rewards.astype(dtype, copy=False), 0))
        elif by_row:
            index = stored.per_pair(np.arange(len(listing.pairs)), -1)
            with precision_of(dtype := float_dtype(np.empty(0, reading.dtype), rewards)):
                rewards = (
                    namespace(rewards).where(index < 0, 0, rewards[..., index])
                    if rewards.size
                    else np.zeros(index.shape)
                )
                rewards = Held(private_copy(rewards, dtype))
        allowed: Any = stored.per_pair(np.ones(len(listing.pairs), bool), False)
        if feasible is not None:
            feasible = as_mask("feasible", as_array("feasible", feasible))
            batch_axes("feasible", feasible, "S, A", listing.shape[-2:])
            allowed = (storage.pairs.from_table(feasible) != 0) & allowed
        held = None if feasible is None and allowed.all() else Held(allowed)
        forms = episodic, reward_per or "action", discount_per, minimize, normalize
        at_end: Any = ending_rewards
        if by_row and at_end is not None:
            at_end = Held(stored.per_pair(at_end.astype(reading.dtype), 0))
        model = object.__new__(cls)
        model._build(Given(rewards, discount, terminal, held, *forms, ending_rewards=at_end), rows)
        return model

    def _read(self, given: Given, reading: Reading, **dynamics: Any) -> Rows:
        successors, probabilities = (
            as_array(name, dynamics[name]) for name in ("successors", "probabilities")
        )
        if probabilities.ndim < 3 or 0 in probabilities.shape:
            raise ValueError(
                f"probabilities has shape {probabilities.shape}, but must be [..., S, A, K], "
                "with no empty axis"
            )
        size = check_num_states(probabilities.shape[-3])
        own = batch_axes("successors", successors, "S, A, K", probabilities.shape[-3:])
        common_batch_shape({"successors": own, "probabilities": probabilities.shape[:-3]})
        if (listing := join_overflow(successors, probabilities, dynamics["overflow"])) is not None:
            if given.reward_per == "transition":
                raise ValueError("a model with overflow takes rewards by action or by state")
            return _store(listing, reading, dynamics["then"], all_pairs=True)[0]

        if shocks := read_then(dynamics["then"], size, reading.dtype, reading.normalize):
            size = shocks.shape[0]
        numbers, unknown = read_successors(successors, size, reading.copy)
        stored, kinds, terms = normalise(probabilities, reading)
        if unknown is not None:
            xp = namespace(unknown, stored)
            if (strays := unless_zero(xp.logical_and(unknown, stored > 0).any(-1))) is not None:
                kinds = xp.where(strays, INVALID, COMPLETE if kinds is None else kinds)

        def explain(at: tuple[int, ...]) -> ValueError:
            row = entry(probabilities, at, 1), entry(successors, at, 1)
            return explain_row("probabilities", describe_row(at), *row, size)

        rows = Padded(adopt(numbers), adopt(stored))
        return Rows(followed_by(rows, shocks), kinds, terms, explain)

    def _dynamics(self) -> dict[str, Any]:
        return {**self._tables(), "then": self.shocks}

    def _tables(self) -> dict[str, Any]:
        if isinstance(self._choices, Padded) or self.reward_per == "transition":
            successors, probabilities, _ = map(for_user, self._outcome_tables())
            return {"successors": successors, "probabilities": probabilities, "overflow": None}
        return split_overflow(entries_of(self._choices))

    @property
    def successors(self) -> Array:
        """``[..., S, A, K]``; padding that was no state number reads -1."""
        return self._tables()["successors"]

    @property
    def probabilities(self) -> Array:
        """``[..., S, A, K]``."""
        return self._tables()["probabilities"]

    @property
    def overflow(self) -> np.ndarray | None:
        """``[..., E, 4]``, the outcomes that are not in the tables, or None."""
        return self._tables()["overflow"]

    @property
    def rewards(self) -> Array:
        if self.reward_per == "transition":
            return for_user(self._outcome_tables()[2])
        return super().rewards

    def contents(self) -> dict[str, Any]:
        """Compressed rows stay flat lists, whose size follows their entries."""
        storage, by_transition = self._choices, self.reward_per == "transition"
        if isinstance(storage, Padded):
            given = {name: x for name, x in self.arguments().items() if name != "then"}
            return given | then_contents(self.shocks)
        listing = entries_of(storage, self._rewards if by_transition else None)
        names = "pairs", "successors", "probabilities", "entry_rewards"
        return {
            **dict(zip(names, listing.entries(), strict=True)),
            "shape": np.array(listing.shape),
            "columns": storage.pairs.flat_places(),
            "rewards": None if by_transition else for_user(self._rewards),
            "terminal": self._terminal,
            "feasible": self._feasible,
            "ending_rewards": for_user(self._ending_rewards),
            **self._options(),
            **then_contents(self.shocks),
        }

    @classmethod
    def from_contents(cls, contents: dict[str, Any]) -> Self:
        """The inverse of `contents`."""
        given = dict(contents)
        then = pop_then(given)
        if "pairs" not in given:
            return cls(**given, then=then)
        shape, columns = tuple(given.pop("shape").tolist()), given.pop("columns")
        pairs, *entries = (given.pop(name) for name in ("pairs", "successors", "probabilities"))
        listing = Listing.of_entries(shape, pairs, *entries, given.pop("entry_rewards", None))
        rewards = given.pop("rewards", None)
        paid = listing.rewards if rewards is None else rewards
        reading = Reading(float_dtype(listing.probabilities, paid), given["episodic"])
        rows, stored = _store(listing, reading, then, columns=columns)
        given |= {
            x: Held(given[x]) for x in ("feasible", "ending_rewards") if given.get(x) is not None
        }
        model = object.__new__(cls)
        model._build(Given(Held(stored.rewards if rewards is None else rewards), **given), rows)
        return model


def _store(listing: Listing, reading: Reading, then: Any, **layout: Any) -> tuple[Rows, Stored]:
    size = listing.shape[-2]
    with precision_of(reading.dtype):
        shocks = read_then(then, size, reading.dtype, reading.normalize)
    if shocks and shocks.shape[0] != size:
        raise ValueError(
            f"then has {shocks.shape[0]:,} rows, but with SciPy rows or overflow it must be "
            f"{size:,} × {size:,}; give successors and probabilities as [S, A, K] tables instead"
        )
    checked, kinds, terms = normalise_listing(listing, reading)
    stored = store(checked, **layout)
    whole = len(listing.pairs) == math.prod(stored.shape)
    per_pair = None
    if reading.episodic or kinds.any() or not whole:
        per_pair = stored.per_pair(kinds, LEAKING if reading.episodic else INVALID)

    def explain(at: tuple[int, ...]) -> ValueError:
        return explain_row("probabilities", describe_row(at), *listing.row(at), listing.shape[-2])

    return Rows(followed_by(stored.transitions, shocks), per_pair, terms, explain), stored
