"""Models whose transitions are stored, in any storage."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import (
    Array,
    ArrayLike,
    DType,
    adopt,
    as_array,
    float_dtype,
    for_user,
    is_traced,
    namespace,
    on_host,
    precision_of,
    private_copy,
    tracing,
)
from jaxdp.axes import batch_part, member_axes
from jaxdp.models.base import MDP, VARYING, cancellation_in_use
from jaxdp.models.discounts import DiscountPer, say_in_precision
from jaxdp.models.kronecker import matrices_of, shock_batches
from jaxdp.models.members import each_member
from jaxdp.models.normalise import Reading, is_state, normalise
from jaxdp.models.validation import (
    COMPLETE,
    INVALID,
    LEAKING,
    as_mask,
    batch_axes,
    check_fits,
    check_normalize,
    check_usable,
    describe_row,
    entry,
    explain_row,
)
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.interface import Scaled, Transitions, average, cast
from jaxdp.transitions.listing import all_outcomes, entries_of
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.process import Block, Constants, Process, TableProcess, masked_rewards
from jaxdp.transitions.product import Product, Shocks, followed_by
from jaxdp.transitions.reductions import fused_sum, gather

if TYPE_CHECKING:
    from jaxdp.models.dense import DenseMDP
    from jaxdp.models.sparse import SparseMDP

RewardPer = Literal["state", "action", "transition"]
REWARD_RANKS = {"state": 1, "action": 2, "transition": 3}
RowError = Callable[[tuple[int, ...]], ValueError]
# Up to this size, a copy of the chain for each member costs less than reading all shared rows.
_SMALL_STATES = 64


def discarded_row(index: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"the row{describe_row(index)} is now in use, but it was no probability distribution when "
        "the model was built, and was discarded; pass the transitions again"
    )


class Rows(NamedTuple):
    """Transitions that have been checked."""

    transitions: Transitions
    kinds: Array | None  # for each pair, as in `Normalised`
    terms: Array
    explain: RowError = discarded_row


@dataclasses.dataclass(frozen=True)
class Held:
    """An array that is private already, and laid out as the storage's pairs or entries are."""

    array: Any

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype


@dataclasses.dataclass(frozen=True)
class Given:
    """The constructor's arguments, other than those that describe the transitions."""

    rewards: ArrayLike | Held
    discount: ArrayLike = 1.0
    terminal: ArrayLike | Held | None = None
    feasible: ArrayLike | Held | None = None
    episodic: bool = False
    reward_per: RewardPer | None = None
    discount_per: DiscountPer | None = None
    minimize: bool = False
    normalize: bool = False
    copy: bool = True
    ending_rewards: ArrayLike | Held | None = None


class TableMDP(MDP):
    """An MDP, or a batch of them, whose transitions are any `Transitions` storage.

    `DenseMDP` and `SparseMDP` are the usual ways to make one, and describe the other arguments.
    """

    _ARRAYS = (
        *("_transitions", "_rewards", "_ending_rewards", "_terminal", "_feasible"),
        *("_kinds", "_terms", *VARYING, "_discount", "_complement"),
    )
    _STATIC = ("episodic", "reward_per", "minimize", "maybe_undiscounted", "discount_per")
    #: The constructor's arguments that describe the transitions; the first holds probabilities.
    _DYNAMICS: tuple[str, ...] = ("transitions",)

    _transitions: Transitions
    _rewards: Array
    _ending_rewards: Array | None
    _terminal: Array | None
    _feasible: Array | None
    _kinds: Array | None
    _terms: Array
    episodic: bool
    reward_per: RewardPer

    def __init__(
        self,
        transitions: Any,
        rewards: ArrayLike,
        discount: ArrayLike = 1.0,
        *,
        terminal: ArrayLike | None = None,
        feasible: ArrayLike | None = None,
        episodic: bool = False,
        reward_per: RewardPer | None = None,
        ending_rewards: ArrayLike | None = None,
        discount_per: DiscountPer | None = None,
        minimize: bool = False,
        normalize: bool = False,
        copy: bool = True,
    ) -> None:
        forms = episodic, reward_per, discount_per, minimize, normalize, copy, ending_rewards
        self._build(Given(rewards, discount, terminal, feasible, *forms), transitions=transitions)

    def _read(self, given: Given, reading: Reading, **dynamics: Any) -> Rows:
        """Check the arguments that describe the transitions."""
        storage = jax.tree.map(adopt, dynamics["transitions"])
        successors, chances = (as_array("outcomes", x) for x in all_outcomes(storage))
        xp, size = namespace(successors, chances), storage.table_shape[0]
        usable = xp.where((chances > 0) & ~is_state(successors, size), np.nan, chances)
        _, kinds, terms = normalise(usable, reading)
        mass = jax.lax.stop_gradient(chances) if xp is jnp else chances
        mass = mass.sum(-1, dtype=reading.dtype)
        factors = 1 / (mass if kinds is None else xp.where(kinds == COMPLETE, mass, 1))

        def explain(at: tuple[int, ...]) -> ValueError:
            row = entry(chances, at, 1), entry(successors, at, 1)
            return explain_row("transitions", describe_row(at), *row, size)

        return Rows(Scaled(storage, adopt(factors)), kinds, terms + 2, explain)

    def _dynamics(self) -> dict[str, Any]:
        """The inverse of `_read`."""
        return {"transitions": getattr(self._transitions, "parts", self._transitions)}

    def _build(
        self, given: Given, rows: Rows | None = None, check: bool = True, **dynamics: Any
    ) -> None:
        """Check and store the constructor's arguments; ``rows`` stand for the ``dynamics``."""
        check_normalize(given.normalize, given.episodic)
        table = dynamics[self._DYNAMICS[0]] if rows is None else rows.transitions
        floats = jax.tree.leaves(table) if isinstance(table, Transitions) else [table]
        floats += matrices_of(dynamics.get("then"))
        discounting = given.discount, given.discount_per
        dtype = self._dtype_for(
            [*floats, given.rewards, *say_in_precision(*discounting)], given.discount
        )
        # Tracing can make a model float32. What was float64 is then kept so, for `widened`.
        narrowed = dtype == np.float32 and is_traced(floats, given.rewards, given.discount)

        def kept(*fields: Any) -> np.dtype:
            wide = narrowed and not is_traced(fields) and float_dtype(*fields) == np.float64
            return np.dtype(np.float64) if wide else dtype

        self._set(episodic=bool(given.episodic), minimize=bool(given.minimize))
        with precision_of(dtype):
            if rows is None:
                reading = Reading(kept(*floats), self.episodic, bool(given.normalize), given.copy)
                rows = self._read(given, reading, **dynamics)
            self._set(_transitions=rows.transitions)
            self._set(_kinds=adopt(rows.kinds), _terms=adopt(rows.terms))
            self._set_rewards(given.rewards, given.reward_per, kept(given.rewards), given.copy)
            self._set_ending_rewards(given.ending_rewards)
            masks = ("terminal", given.terminal, "S"), ("feasible", given.feasible, "SA")
            for name, mask, letters in masks:
                if mask is not None and not isinstance(mask, Held):
                    mask = as_mask(name, as_array(name, mask))
                self._set(**{f"_{name}": self._field(name, mask, letters, bool)})
            self._set_discounts(*discounting, dtype, self._batches())
            if check:
                self._check(rows.explain)
                self._weigh()

    def _field(self, name: str, value: Any, letters: str, dtype: DType, copy: bool = True) -> Any:
        """A user's array with these axes, as the model holds it."""
        if isinstance(value, Held):
            return adopt(value.array)
        if value is None:
            return None
        sizes = self._choices.table_shape[: len(letters)]
        if letters == "SAT":
            letters, sizes = "SAS", (*sizes[:2], sizes[0])
        batch_axes(name, value, ", ".join(letters), sizes)
        if letters == "SA":
            value = self._transitions.pairs.from_table(value)
        return adopt(private_copy(value, dtype, copy))

    @property
    def _outcome_axis(self) -> str:
        """The last axis of rewards by transition, as the user gives them."""
        return "K"

    def _set_rewards(self, rewards: Any, per: RewardPer | None, dtype: DType, copy: bool) -> None:
        if per is not None and per not in REWARD_RANKS:
            raise ValueError(f"reward_per must be 'action', 'state' or 'transition', not {per!r}")
        self._set(reward_per=per or "action")
        if isinstance(rewards, Held):
            return self._set(_rewards=adopt(rewards.array))
        rewards, sizes = as_array("rewards", rewards), self._choices.table_shape
        outcome = "K"
        if self._outcome_axis == "T":
            outcome, sizes = "S", (*sizes[:2], sizes[0])
        fitting = [form for form, n in REWARD_RANKS.items() if rewards.shape[-n:] == sizes[:n]]
        unbatched = rewards.ndim < 3 + len(self._transitions.batch_shape) if fitting[1:] else True
        if per is None and {"action", "transition"} <= set(fitting) and not unbatched:
            raise ValueError(
                f"rewards has shape {rewards.shape}, which could be a batch of [S, A] tables or "
                f"one reward for each transition, [S, A, {outcome}]; pass reward_per='action' "
                "or reward_per='transition'"
            )
        letters = f"SA{self._outcome_axis}"[: REWARD_RANKS[self.reward_per]]
        try:
            self._set(_rewards=self._field("rewards", rewards, letters, dtype, copy))
        except ValueError as error:
            hint = (
                f"; for one reward a {fitting[-1]}, pass reward_per={fitting[-1]!r}"
                if fitting
                else ""
            )
            raise ValueError(f"{error}{hint}") from None

    def _set_ending_rewards(self, paid: ArrayLike | Held | None) -> None:
        if paid is None:
            return self._set(_ending_rewards=None)
        if not isinstance(paid, Held):
            paid = as_array("ending_rewards", paid)
            if not is_traced(paid) and not np.isfinite(paid).all():
                raise ValueError("ending_rewards must be finite; forbid an action with feasible=")
        if self.reward_per != "transition" or not self.episodic:
            raise ValueError("ending_rewards needs episodic=True and reward_per='transition'")
        if self.shocks is not None:
            raise ValueError("a model with then= takes no ending_rewards; pay by action instead")
        self._set(_ending_rewards=self._field("ending_rewards", paid, "SA", self._rewards.dtype))

    def _field_axes(self) -> dict[str, str]:
        storage = self._transitions
        pair = storage.pairs.names
        rewards = {"state": "S", "action": pair, "transition": storage.entry_axes}[self.reward_per]
        names = {"_rewards": rewards, "_ending_rewards": pair, "_terminal": "S", "_feasible": pair}
        names |= {"_kinds": pair, "_terms": ""}
        return names | {**self._discount_axes(), "_discount": "", "_complement": ""}

    def member_axes(self) -> list[str]:
        fields = self._field_axes().items()
        own = [names for field, names in fields if self.__dict__[field] is not None]
        return member_axes(self._transitions) + own

    def _batches(self) -> dict[str, tuple[int, ...]]:
        """The batch axes of each argument but the discount."""
        names, batches = self._field_axes(), {self._DYNAMICS[0]: self._choices.batch_shape}
        batches |= shock_batches(self.shocks)
        for field in "_rewards", "_ending_rewards", "_terminal", "_feasible":
            if (array := self.__dict__[field]) is not None:
                batches[field[1:]] = batch_part(array, names[field])
        return batches

    def _check(self, explain: RowError) -> None:
        """Refuse a fault in a row that is in use. If it is traced, `process` marks it instead."""
        fields = [on_host(x) for x in (self._rewards, self._kinds, self._terminal, self._feasible)]
        xp, storage = namespace(*fields), self._transitions
        if is_traced(fields, storage.pairs) or (xp is not np and tracing()):
            return
        rewards, pairs = fields[0], storage.pairs
        if self.reward_per == "state":
            rewards = pairs.spread(rewards)
        elif self.reward_per == "transition" and xp.isfinite(rewards).all():
            rewards = xp.zeros(pairs.shape, np.int8)
        elif self.reward_per == "transition":
            if is_traced(storage):
                return
            with jax.core.eval_context(), np.errstate(invalid="ignore"):
                listing = entries_of(self._choices, rewards)
                unpayable = listing.per_row(
                    np.where(np.isfinite(listing.rewards), 0, listing.rewards)
                )
            rewards = np.zeros(listing.shape)
            rewards.flat[listing.pairs] = unpayable
            rewards = pairs.from_table(rewards)
        _, kinds, terminal, feasible = fields
        check_usable(
            rewards, kinds, terminal, feasible, explain, pairs=pairs, minimize=self.minimize
        )

    def _outcome_tables(self) -> tuple[Array, Array, Array]:
        """Successors, probabilities and rewards; the last are ``[..., S, A, K]`` if by outcome."""
        storage, rewards = self._choices, self._rewards
        if self.reward_per == "transition" and storage.entry_axes[0] != "S":
            entries = math.prod((*storage.batch_shape, *storage.table_shape))
            check_fits("a table in which every row is as long as the longest", 20 * entries)
            rewards = all_outcomes(storage.reweighted(rewards))[1]
        return *all_outcomes(storage), rewards

    def process(self) -> Process:
        with precision_of(self.dtype):
            storage, rewards = self._transitions, self.signed(cast(self._rewards, self.dtype))
            if self.dtype == np.float32:
                storage = cast(storage, self.dtype)
            pairs, kinds, cancelled = storage.pairs, self._kinds, None
            if self.reward_per == "state":
                rewards = jnp.broadcast_to(pairs.spread(rewards), pairs.shape)
            elif self.reward_per == "transition":
                rewards, cancelled = storage.average(rewards)
            if self._ending_rewards is not None:
                paid = self.signed(cast(self._ending_rewards, self.dtype))
                paid = jnp.where(kinds == LEAKING, paid, 0)
                rewards += (1 - storage.mass(self.dtype)) * paid
                cancelled += 2 * abs(jax.lax.stop_gradient(paid))
            if kinds is not None:
                rewards = jnp.where((kinds == INVALID) & (rewards != -jnp.inf), jnp.nan, rewards)
            rewards = masked_rewards(rewards, self._feasible, self._terminal, pairs)
            cancellation = jnp.zeros((), self.dtype)
            if cancelled is not None:
                cancellation = cancellation_in_use(rewards, self._terminal, cancelled, pairs).max()
            scalars = self._discount, self._complement, self._terms, cancellation
            leaks = kinds == LEAKING if self.episodic else None
            block = Block(storage, rewards, leaks, self._terminal)
            constants = Constants(*scalars, averaged=cancelled is not None)
            return self._discounted(TableProcess(constants.followed_by(self.shocks), block))

    def widened(self) -> Self:
        """Rows that summed to 1 in float32 are scaled to do so in float64, without a copy."""
        if self.dtype == np.float64:
            return self
        storage, shocks = self._choices, self.shocks
        mass = jax.lax.stop_gradient(storage.mass(np.float64))
        mass = mass if self._kinds is None else jnp.where(self._kinds == COMPLETE, mass, 1)
        scaled = followed_by(Scaled(storage, 1 / mass), shocks and shocks.widened())
        return super().widened()._with(_transitions=scaled, _terms=self._terms + 1)

    def outcome_rewards(self, states: Array, actions: Array, outcomes: Array) -> Array | None:
        if self.reward_per != "transition":
            return None
        storage = self._transitions
        with precision_of(self.dtype):
            rows = storage.pairs.number(states, actions)
            places = storage.entry(rows, jnp.maximum(outcomes, 0))
            paid, at_end = gather(self._rewards.reshape(-1), places), self._ending_rewards
            at_end = 0 if at_end is None else gather(at_end.reshape(-1), rows)
            return self.signed(cast(jnp.where(outcomes < 0, at_end, paid), self.dtype))

    @property
    def transition_storage(self) -> Transitions:
        return self._transitions

    @property
    def shocks(self) -> Shocks | None:
        return self._transitions.shocks if isinstance(self._transitions, Product) else None

    @property
    def _choices(self) -> Transitions:
        """The rows as they were given: with `then`, they lead to post-decision states."""
        storage = self._transitions
        return storage.choices if isinstance(storage, Product) else storage

    @property
    def num_states(self) -> int:
        return self._transitions.table_shape[0]

    @property
    def num_actions(self) -> int:
        return self._transitions.table_shape[1]

    @property
    def sweep_entries(self) -> int:
        return math.prod(self._transitions.entry_shape) + int(getattr(self.shocks, "cost", 0))

    def _as_table(self, per_pair: Array | None, absent: Any) -> Any:
        pairs = self._transitions.pairs
        if per_pair is None or pairs.names == "SA":
            return for_user(per_pair)
        with precision_of(self.dtype):
            return pairs.to_table(on_host(per_pair), absent)

    @property
    def rewards(self) -> Array:
        """The rewards as given: by state, by action or by transition, as ``reward_per`` says."""
        if self.reward_per == "action":
            return self._as_table(self._rewards, 0)
        return for_user(self._rewards)

    @property
    def ending_rewards(self) -> Array | None:
        """``[..., S, A]``, what a row's missing probability pays, or None if none was given."""
        return self._as_table(self._ending_rewards, 0)

    @property
    def terminal(self) -> Array | None:
        """``[..., S]``, or None if none was given."""
        return self._terminal

    @property
    def feasible(self) -> Array | None:
        """``[..., S, A]``, or None if every action is allowed."""
        pairs, feasible = self._transitions.pairs, self._feasible
        if feasible is None and pairs.names != "SA":
            feasible = np.ones(pairs.shape, bool)
        return self._as_table(feasible, False)

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("episodic", "reward_per", "minimize")}
        options |= {"discount_per": self.discount_per} if self.discount_per else {}
        return {"discount": self._own_discount(self._batches()), **options}

    def arguments(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("rewards", "terminal", "feasible")}
        if self._ending_rewards is not None:
            fields["ending_rewards"] = self.ending_rewards
        return {**fields, **self._dynamics(), **self._options()}

    def contents(self) -> dict[str, Any]:
        return self.to_sparse().contents() if type(self) is TableMDP else self.arguments()

    def _keeps_rows(self, changes: dict[str, Any]) -> bool:
        """Whether the storage can serve a model with these changes as it is."""
        if not changes.keys().isdisjoint(self._DYNAMICS):
            return False
        if changes.get("episodic", self.episodic) != self.episodic:
            return False
        if changes.keys() & {"rewards", "reward_per"}:
            by_outcome = changes.get("reward_per", self.reward_per) in ("transition", None)
            if by_outcome and self._transitions.entry_axes != f"SA{self._outcome_axis}":
                return False
        per = changes.get("discount_per", self.discount_per) if "discount" in changes else None
        new = [changes.get("rewards"), *say_in_precision(changes.get("discount"), per)]
        widens = any(hasattr(x, "dtype") and float_dtype(x) == np.float64 for x in new)
        return not (widens and self.dtype == np.float32)

    def replace(self, **changes: Any) -> Self:
        names = (field.name for field in dataclasses.fields(Given))
        self._check_names(changes, (*self._DYNAMICS, *names))
        if self._ending_rewards is not None and "ending_rewards" not in changes:
            if changes.get("reward_per", "transition") != "transition":
                changes["ending_rewards"] = None
            elif "rewards" in changes:
                raise ValueError(
                    "this model also pays ending_rewards; replace those too, or pass "
                    "reward_per='action' with rewards [S, A] that include them"
                )
        model = object.__new__(type(self))
        if self._keeps_rows(changes):
            held = "rewards", "ending_rewards", "terminal", "feasible"
            arrays = {x: self.__dict__[f"_{x}"] for x in held}
            kept: dict[str, Any] = {x: Held(y) for x, y in arrays.items() if y is not None}
            if "reward_per" in changes:
                kept["rewards"] = self.rewards
            given = Given(**kept | self._options() | changes)
            model._build(given, Rows(self._transitions, self._kinds, self._terms))
        else:
            self._rebuild(model, changes)
            model._share_unchanged(self, changes)
        if (model.num_states, model.num_actions) == (self.num_states, self.num_actions):
            model._set(labels=self.labels)
        return model if "discount" in changes else model._with_discount_of(self)

    def _rebuild(self, model: Self, changes: dict[str, Any]) -> None:
        """Read the transitions again. Rows that were zeroed stay invalid, unless they are new."""
        arguments = self.arguments() | changes
        dynamics = {name: arguments.pop(name) for name in self._DYNAMICS}
        given = Given(**arguments)
        if self._kinds is None or self._DYNAMICS[0] in changes:
            return model._build(given, **dynamics)
        model._build(given, check=False, **dynamics)
        before = self._as_table(on_host(self._kinds), INVALID) == INVALID
        discarded = model._transitions.pairs.from_table(before)
        now = COMPLETE if model._kinds is None else on_host(model._kinds)
        model._set(_kinds=adopt(namespace(discarded, now).where(discarded, INVALID, now)))
        read = functools.partial(
            model._read, given, Reading(model.dtype, model.episodic), **dynamics
        )
        model._check(lambda at: discarded_row(at) if entry(before, at) else read().explain(at))
        model._weigh()

    def _share_unchanged(self, old: Self, changes: dict[str, Any]) -> None:
        """Drop the copies that rebuilding made of the arrays in ``old``."""
        storage, before = self._choices, old._choices
        if self.dtype != old.dtype or "E" in storage.entry_axes + before.entry_axes:
            return
        kept = {"rewards", "terminal", "feasible"} - changes.keys()
        self._set(**{f"_{name}": old.__dict__[f"_{name}"] for name in kept})
        if "successors" in self._DYNAMICS and changes.keys().isdisjoint(("successors", "then")):
            rows = Padded(before.outcomes()[0], storage.outcomes()[1])
            self._set(_transitions=followed_by(rows, self.shocks))

    def _as(self, form: type[Any], storage: Transitions, rewards: Array | None = None) -> Any:
        """This model in another form or storage. Nothing is checked again."""
        fields = {**self.__dict__, "_transitions": storage}
        if storage.pairs.names != self._transitions.pairs.names:
            fields |= {"_rewards": self.rewards, "_feasible": self.feasible}
            fields["_ending_rewards"] = adopt(self.ending_rewards)
            fields["_kinds"] = self._as_table(self._kinds, INVALID)
            fields["_discounts"] = adopt(self.discount) if self.discount_per else None
        if self.reward_per == "transition" and rewards is not None:
            fields["_rewards"] = rewards
        model = object.__new__(form)
        model._set(**fields)
        model._set(**{name: adopt(fields[name]) for name in ("_rewards", "_feasible", "_kinds")})
        return model

    def fastest_form(self) -> MDP:
        storage = self._transitions
        if namespace(*map(on_host, jax.tree.leaves(storage))) is not np:
            return self
        with jax.core.eval_context():
            fastest = storage.fastest()
        if fastest is storage:
            return self
        if self.reward_per != "transition" or fastest.entry_axes == storage.entry_axes:
            return self._as(type(self), fastest)
        return self.to_sparse()._with(_transitions=fastest)

    def sharing_rows(self) -> Self | None:
        storage = self._transitions
        if type(storage) is not Dense or self.num_states <= _SMALL_STATES:
            return None
        alone = math.prod(storage.batch_shape) == 1
        return self._with(_transitions=Dense(storage.probabilities, True)) if alone else None

    def to_dense(self) -> "DenseMDP":
        """The same model with full rows. A repeated successor gets its mean reward."""
        from jaxdp.models.conversions import to_dense  # which needs every form

        return to_dense(self if self.shocks is None else self._multiplied_out())

    def _multiplied_out(self) -> "TableMDP":
        """With full rows in place of `then`. Rewards by outcome become their means."""
        storage, size, model = self._transitions, self.num_states, self
        entries = math.prod(storage.batch_shape) * size * self.num_actions * size
        check_fits("the dense form", entries * self.dtype.itemsize)

        def full_rows(member: Transitions) -> Array:
            columns = jnp.moveaxis(cast(member, self.dtype).matrix(size), -1, 0)
            return jnp.moveaxis(member.pairs.to_table(columns, 0), 0, -1)

        with precision_of(self.dtype):
            if self.reward_per == "transition":
                _, chances, paid = self._outcome_tables()
                means = storage.pairs.from_table(average(chances, paid, fused_sum)[0])
                model = self._with(_rewards=means, reward_per="action")
            rows = each_member(full_rows, storage, tuple(map(len, member_axes(storage))))
            return model._as(TableMDP, Dense(rows))

    def to_sparse(self) -> "SparseMDP":
        """The same model with only the transitions that are possible. It keeps `then`."""
        from jaxdp.models.conversions import to_sparse

        return to_sparse(self) if self.shocks is None else self  # type: ignore[return-value]
