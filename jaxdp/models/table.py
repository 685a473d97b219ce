"""What the two stored forms share: everything but the layout of their transitions."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models.arrays import (
    Array,
    adopt,
    as_array,
    for_user,
    is_traced,
    namespace,
    on_host,
    precision_of,
    private_copy,
    tracing,
)
from jaxdp.models.base import MDP, cancellation_in_use
from jaxdp.models.process import (
    Block,
    Constants,
    Process,
    TableProcess,
    average_rewards,
    masked_rewards,
)
from jaxdp.models.rows import Rows
from jaxdp.models.validation import (
    COMPLETE,
    INVALID,
    LEAKING,
    as_mask,
    batch_axes,
    check_usable,
    describe_row,
    entry,
)

RewardPer = Literal["state", "action", "transition"]
REWARD_RANKS = {"state": 1, "action": 2, "transition": 3}
RowError = Callable[[tuple[int, ...]], ValueError]


class TableMDP(MDP):
    """A model whose transitions are stored as rows of probabilities ``[..., S, A, width]``."""

    #: The constructor's arguments that describe the transitions; the first holds probabilities.
    _DYNAMICS: ClassVar[tuple[str, ...]]
    #: The name of a row's axis.
    _OUTCOME: ClassVar[str]
    #: The axes of one member in each field; those of the rewards follow ``reward_per``.
    _RANKS: ClassVar[dict[str, Any]] = {
        "_probabilities": 3,
        "_rewards": None,
        "_terminal": 1,
        "_feasible": 2,
        "_kinds": 2,
        "_terms": 0,
        "_discount": 0,
        "_complement": 0,
    }
    _ARRAYS = tuple(_RANKS)
    _STATIC: ClassVar[tuple[str, ...]] = ("episodic", "reward_per", "maybe_undiscounted")

    _probabilities: Array
    _rewards: Array
    _terminal: Array | None
    _feasible: Array | None
    _kinds: Array | None
    _terms: Array
    episodic: bool
    reward_per: RewardPer

    @abc.abstractmethod
    def _set_dynamics(self, given: dict[str, Any], dtype: np.dtype) -> RowError:
        """Store the transitions' fields that are given; return what explains an invalid row."""

    @abc.abstractmethod
    def _dynamics(self) -> dict[str, Any]:
        """The constructor's arguments that describe the transitions."""

    @abc.abstractmethod
    def _rows(self) -> Rows: ...

    @abc.abstractmethod
    def _find_fastest_form(self) -> MDP:
        """`fastest_form`, for a model whose arrays are on the host."""

    def fastest_form(self) -> MDP:
        if "_fastest" not in self.__dict__:
            leaves = map(on_host, jax.tree.leaves(self))
            if namespace(*leaves) is not np:
                return self
            fastest = self._find_fastest_form()
            # A reference to itself would keep the tables alive until the next collection.
            self._set(_fastest=None if fastest is self else fastest)
        return self.__dict__["_fastest"] or self

    def _row_kinds(self, view: Callable[[Array], Array]) -> Array | None:
        return view(self._kinds)

    @property
    def _table_shape(self) -> tuple[int, ...]:
        return self._probabilities.shape

    @property
    def num_states(self) -> int:
        return self._table_shape[-3]

    @property
    def num_actions(self) -> int:
        return self._table_shape[-2]

    @property
    def sweep_entries(self) -> int:
        return math.prod(self._table_shape[-3:])

    @property
    def rewards(self) -> Array:
        """The rewards as given: by state, by action or by transition, as ``reward_per`` says."""
        return for_user(self._rewards)

    @property
    def terminal(self) -> Array | None:
        """``[..., S]``, or None if none was given."""
        return self._terminal

    @property
    def feasible(self) -> Array | None:
        """``[..., S, A]``, or None if none was given."""
        return self._feasible

    def member_ranks(self) -> list[int]:
        ranks = {**self._RANKS, "_rewards": REWARD_RANKS[self.reward_per]}
        return [
            rank
            for name, own in ranks.items()
            if getattr(self, name) is not None
            for rank in (own if isinstance(own, tuple) else (own,))
        ]

    def arguments(self) -> dict[str, Any]:
        return {
            **self._dynamics(),
            "rewards": self.rewards,
            "discount": self._own_discount(self._batches()),
            "terminal": self.terminal,
            "feasible": self.feasible,
            "episodic": self.episodic,
            "reward_per": self.reward_per,
        }

    def replace(self, **changes: Any) -> Self:
        others = ("rewards", "discount", "terminal", "feasible", "episodic", "reward_per")
        self._check_names(changes, self._DYNAMICS + others)
        kept = {} if "discount" in changes else {"discount": self._own_discount(self._batches())}
        model = self._with()
        model._assign({"episodic": self.episodic, **kept, **changes}, self)
        if model._table_shape[-3:-1] != self._table_shape[-3:-1]:
            model._set(labels=None)
        return model._with_discount_of(self) if kept else model

    def _assign(self, given: dict[str, Any], old: Self | None = None) -> None:
        """Check and store the constructor's arguments, or those that change from ``old``."""
        table = self._DYNAMICS[0]
        kept = [np.empty(0, self.dtype)] if old and not {table, "rewards"} <= set(given) else []
        floats = [given[name] for name in (table, "rewards") if name in given]
        dtype = self._dtype_for([*kept, *floats], given["discount"])
        self._set(episodic=bool(given["episodic"]))

        with precision_of(dtype):
            recast = old is not None and dtype != old.dtype
            reread = old and table not in given and (recast or old.episodic != self.episodic)
            if recast:
                given = {"rewards": self._rewards, **given}
            if old and reread:
                given = {**old._dynamics(), **given}
            explain: RowError = discarded_row
            if any(name in given for name in self._DYNAMICS):
                explain = self._set_dynamics(given, dtype)
            if old and reread:
                explain = self._remember_discarded(on_host(old._kinds), explain)

            if "rewards" in given:
                self._set(
                    _rewards=adopt(private_copy(as_array("rewards", given["rewards"]), dtype))
                )
            if "reward_per" in given:
                self._set(reward_per=self._reward_form(given["reward_per"]))
            for name in ("terminal", "feasible"):
                if (mask := given.get(name)) is not None:
                    mask = adopt(private_copy(as_mask(name, as_array(name, mask)), bool))
                if name in given:
                    self._set(**{f"_{name}": mask})
            self._set_discount(given["discount"], dtype, self._batches())
            self._check(explain)

    def _remember_discarded(self, before: Array | None, explain: RowError) -> RowError:
        """Rows that were zeroed stay invalid when the stored table is read again."""
        if before is None:
            return explain
        now = COMPLETE if self._kinds is None else on_host(self._kinds)
        self._set(_kinds=adopt(namespace(before, now).where(before == INVALID, INVALID, now)))
        return lambda at: discarded_row(at) if entry(before, at) == INVALID else explain(at)

    def _reward_form(self, reward_per: RewardPer | None) -> RewardPer:
        if reward_per is not None:
            if reward_per not in REWARD_RANKS:
                raise ValueError(
                    f"reward_per must be 'action', 'state' or 'transition', not {reward_per!r}"
                )
            return reward_per
        shape, table = self._rewards.shape, self._table_shape
        if len(shape) >= len(table) and shape[-3:] == table[-3:] and shape[-2:] == table[-3:-1]:
            raise ValueError(
                f"rewards has shape {shape}, which could be a batch of [S, A] tables or one "
                f"reward for each transition, [S, A, {self._OUTCOME}]; pass reward_per='action' "
                "or reward_per='transition'"
            )
        return "action"

    def _batches(self) -> dict[str, tuple[int, ...]]:
        """The batch axes of each argument but the discount."""
        sizes = self._table_shape[-3:]
        batches = {self._DYNAMICS[0]: self._table_shape[:-3]}
        rank = REWARD_RANKS[self.reward_per]
        try:
            axes = ", ".join(("S", "A", self._OUTCOME)[:rank])
            batches["rewards"] = batch_axes("rewards", self._rewards, axes, sizes[:rank])
        except ValueError as error:
            fitting = [
                per for per, n in REWARD_RANKS.items() if self._rewards.shape[-n:] == sizes[:n]
            ]
            hint = (
                f"; for one reward a {fitting[-1]}, pass reward_per={fitting[-1]!r}"
                if fitting
                else ""
            )
            raise ValueError(f"{error}{hint}") from None
        if self._terminal is not None:
            batches["terminal"] = batch_axes("terminal", self._terminal, "S", sizes[:1])
        if self._feasible is not None:
            batches["feasible"] = batch_axes("feasible", self._feasible, "S, A", sizes[:2])
        return batches

    def _check(self, explain: RowError) -> None:
        """Refuse a fault in a row that is in use. If it is traced, `process` marks it instead."""
        kinds = self._row_kinds(on_host)
        rewards, terminal, feasible = map(on_host, (self._rewards, self._terminal, self._feasible))
        if is_traced(kinds, rewards, terminal, feasible):
            return
        xp = namespace(kinds, rewards, terminal, feasible)
        if xp is not np and tracing():
            return
        if self.reward_per == "state":
            rewards = rewards[..., None]
        elif self.reward_per == "transition":
            finite = xp.isfinite(rewards)
            if finite.all():
                rewards = rewards[..., 0]
            else:
                with np.errstate(invalid="ignore"):
                    paid = on_host(self._probabilities) > 0
                    rewards = xp.where(paid & ~finite, rewards, 0).sum(-1)
        check_usable(rewards, kinds, terminal, feasible, explain)

    def process(self) -> Process:
        with precision_of(self.dtype):
            rewards, cancelled = self._rewards, None
            if self.reward_per == "state":
                rewards = jnp.broadcast_to(rewards[:, None], self._table_shape[:2])
            elif self.reward_per == "transition":
                rewards, cancelled = average_rewards(self._probabilities, rewards)
            kinds = self._row_kinds(lambda leaf: leaf)
            if kinds is not None:
                rewards = jnp.where((kinds == INVALID) & (rewards != -jnp.inf), jnp.nan, rewards)
            rewards = masked_rewards(rewards, self._feasible, self._terminal)
            leaks = kinds == LEAKING if self.episodic else None
            block = Block(self._rows(), rewards, leaks, self._terminal)
            cancellation = jnp.zeros((), self.dtype)
            if cancelled is not None:
                cancellation = cancellation_in_use(rewards, self._terminal, cancelled).max()
            scalars = self._discount, self._complement, self._terms, cancellation
            constants = Constants(*scalars, averaged=cancelled is not None)
            return TableProcess(constants, block)

    def outcome_rewards(self, states: Array, actions: Array, outcomes: Array) -> Array | None:
        if self.reward_per != "transition":
            return None
        with precision_of(self.dtype):
            return self._rewards[states, actions, outcomes]

    def _renormalise(self) -> None:
        divisor = self._divisor(self._probabilities.sum(-1))
        self._set(_probabilities=self._probabilities / divisor[..., None])

    def _divisor(self, mass: Array) -> Array:
        mass = jax.lax.stop_gradient(mass)
        return mass if self._kinds is None else jnp.where(self._kinds == COMPLETE, mass, 1)

    @classmethod
    def _converted(cls, source: "TableMDP", **arrays: Array) -> Self:
        """``source`` in this form, given the arrays that differ. Nothing is checked again."""
        model = object.__new__(cls)
        model._set(**{name: source.__dict__.get(name) for name in cls._ARRAYS + cls._STATIC})
        model._set(**{name: adopt(array) for name, array in arrays.items()}, labels=source.labels)
        return model


def discarded_row(index: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"the row{describe_row(index)} is now in use, but it was no probability distribution when "
        "the model was built, and was discarded; pass the transitions again"
    )
