"""Models in continuous time, which are given by the rates of their jumps.

Solvers see the chain of jumps: if a pair's rates sum to Λ and the discount rate is α, a step has
the weights q / (α + Λ) and pays c / (α + Λ). Unlike uniformisation, this leaves slow states as
quick to solve as fast ones. The model keeps the rates as given and divides in the precision of the
solve, so that the error bound holds for them and not for rounded probabilities.
"""

import re
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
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
    on_host,
    precision_of,
    private_copy,
)
from jaxdp.axes import batch_part, common_batch_shape, member_axes
from jaxdp.models.base import MDP, cancellation_in_use
from jaxdp.models.matrices import read_matrices
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.validation import (
    COMPLETE,
    INVALID,
    as_mask,
    batch_axes,
    check_usable,
    describe_member,
    describe_row,
    entry,
    first,
)
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.interface import Scaled, Transitions, cast
from jaxdp.transitions.listing import Listing, entries_of, store
from jaxdp.transitions.process import Block, Constants, Process, TableProcess, masked_rewards

# How far a generator's diagonal may be from minus the sum of its row, relative to that sum.
_DIAGONAL_SLACK = 1e-4


def from_rates(
    rates: Any,
    reward_rates: ArrayLike,
    discount_rate: ArrayLike = 0.0,
    *,
    lump_rewards: Any = None,
    terminal: ArrayLike | None = None,
    feasible: ArrayLike | None = None,
    minimize: bool = False,
) -> "RateMDP":
    """A model in continuous time, or a batch of them with axes ``...``.

    With rates q, reward rates c, lump rewards R and discount rate α, `solve` finds the values in
    α v(s) = max_a [c(s, a) + Σ_t q(s, a, t) (R(s, a, t) + v(t) - v(s))].
    `relative_value_iteration` ignores α and finds the gain per unit of time. Error bounds hold for
    the rates as given.

    Args:
        rates: ``[..., S, A, S]``, the rate of each jump; or a SciPy sparse matrix ``(S·A, S)``, or
            a list of one ``(S, S)`` for each action. A generator's negative diagonal is accepted,
            and a positive one is an event that leaves the state as it is.
        reward_rates: ``[..., S, A]``, the reward per unit of time; -inf forbids an action.
        discount_rate: ``[...]``; a reward at time t counts exp(-α t) times.
        lump_rewards: What each jump pays when it happens, in the form and shape of ``rates``.
        terminal: ``[..., S]``, the states where the episode is over.
        feasible: ``[..., S, A]``, the allowed actions. The rates of the others are ignored.
        minimize: Whether the rewards are costs, so that +inf forbids an action.

    Returns:
        A model that the solvers take as they do any other.

    Examples:
        A machine earns 10 an hour, fails at rate 0.1, and is repaired at rate 0.4:

        >>> machine = from_rates([[[0, 0.1]], [[0.4, 0]]], reward_rates=[[10], [0]])
        >>> print(jaxdp.relative_value_iteration(machine).gain.round(4))
        8.0
    """
    listed = isinstance(rates, list | tuple) and len(rates) > 0
    sparse = hasattr(rates[0] if listed else rates, "tocsr")
    read = _read_sparse if sparse else _read_dense
    storage, lumps, totals, terms = read(rates, lump_rewards)
    model = object.__new__(RateMDP)
    model._set(_rates=storage, _lumps=adopt(lumps), _totals=adopt(totals), _terms=adopt(terms))
    return model._completed(reward_rates, discount_rate, terminal, feasible, minimize)


Rates = tuple[Transitions, Array | None, Array, Array]


def _read_dense(rates: ArrayLike, lumps: ArrayLike | None) -> Rates:
    """The storage, lump rewards, each pair's total rate (NaN if invalid) and the longest row."""
    rates = as_array("rates", rates)
    if rates.ndim < 3 or rates.shape[-3] != rates.shape[-1] or 0 in rates.shape:
        raise ValueError(
            f"rates has shape {rates.shape}, but must be [..., S, A, S]; np.stack(matrices, -2) "
            "makes that of one [S, S] matrix for each action"
        )
    if lumps is not None:
        lumps = as_array("lump_rewards", lumps)
        batch_axes("lump_rewards", lumps, "S, A, S", rates.shape[-3:])
    xp, own = namespace(rates), np.eye(rates.shape[-1], dtype=bool)[:, None]
    with precision_of(dtype := float_dtype(rates)):
        rates = rates.astype(dtype)
        deficit = own & (rates < 0)
        jumps = xp.where(deficit, 0, rates)
        sound = ((jumps >= 0) & (jumps < np.inf)).all(-1)
        totals = _checked_totals(jumps.sum(-1), xp.where(deficit, -rates, 0).sum(-1), sound)
        jumps = xp.where(totals[..., None] >= 0, jumps, 0)
        if lumps is not None:
            lumps = namespace(jumps, lumps).where(jumps > 0, lumps, 0)
            lumps = private_copy(lumps, float_dtype(lumps))
        jumps = jumps + own * (idle := _idle_rates(totals))[..., None]
        terms = (jumps > 0).sum(-1).max((-2, -1)).astype(np.int32)
        return Dense(adopt(private_copy(jumps, dtype))), lumps, totals + idle, terms


def _read_sparse(rates: Any, lumps: Any) -> Rates:
    listing = read_matrices(rates, lumps)
    if lumps is not None and listing.rewards is None:
        raise ValueError("with sparse rates, lump_rewards must be sparse matrices in their layout")
    shape, dtype = listing.shape, float_dtype(listing.probabilities)
    pairs, successors, given, paid = listing.entries()
    deficit = (successors == pairs // shape[1]) & (given < 0)
    jumps = np.where(deficit, 0, given)
    faults = ~((jumps >= 0) & (jumps < np.inf))
    totals, diagonal, count = (
        listing.per_row(x).reshape(shape) for x in (jumps, jumps - given, faults)
    )
    totals = _checked_totals(totals, diagonal, count == 0).astype(dtype)
    idle = _idle_rates(totals)
    kept, waiting = (jumps > 0) & (totals.ravel()[pairs] > 0), np.flatnonzero(idle)
    columns = [
        np.append(pairs[kept], waiting),
        np.append(successors[kept], waiting // shape[1]).astype(np.int32),
        np.append(jumps[kept], idle.ravel()[waiting]).astype(dtype),
    ]
    if paid is not None:
        columns.append(np.append(paid[kept], 0 * waiting).astype(float_dtype(paid)))
    listing = Listing.of_entries(shape, *columns)
    stored = store(listing, all_pairs=True)
    return stored.transitions, stored.rewards, totals + idle, np.int32(listing.lengths.max())


def _checked_totals(totals: Array, diagonal: Array, sound: Array) -> Array:
    """NaN where a rate is not ``sound``, and -inf where minus the ``diagonal`` is not the total."""
    xp = namespace(totals)
    with np.errstate(invalid="ignore"):
        balanced = (diagonal == 0) | (abs(diagonal - totals) <= _DIAGONAL_SLACK * totals)
    return xp.where(sound, xp.where(balanced, totals, -np.inf), np.nan)


def _idle_rates(totals: Array) -> Array:
    """For the pairs where nothing happens, the rate of an event that changes nothing."""
    xp = namespace(totals)
    slowest = xp.where(totals > 0, totals, np.inf).min((-2, -1), keepdims=True)
    idle = xp.where(totals > 0, 0, xp.where(slowest < np.inf, slowest, 1))
    return jax.lax.stop_gradient(idle) if xp is jnp else idle


class RateMDP(MDP):
    """What `from_rates` returns. Its ``discount`` is at least that of any one jump."""

    _ARRAYS = (
        *("_rates", "_lumps", "_totals", "_reward_rates", "_terminal", "_feasible"),
        *("_terms", "_discount_rate", "_discount", "_complement"),
    )
    _STATIC = ("minimize", "maybe_undiscounted")

    _rates: Transitions
    _lumps: Array | None
    _totals: Array
    _reward_rates: Array
    _terminal: Array | None
    _feasible: Array | None
    _terms: Array
    _discount_rate: Array

    def _completed(
        self, reward_rates: Any, discount_rate: Any, terminal: Any, feasible: Any, minimize: bool
    ) -> Self:
        """Check and store all that is not laid out as the rates are."""
        sizes = self._rates.pairs.shape
        dtype = self._dtype_for([self._totals, self._lumps, reward_rates], discount_rate)
        rewards = as_array("reward_rates", reward_rates)
        rate = as_array("discount_rate", discount_rate)
        batches = {
            "rates": self._rates.batch_shape,
            "reward_rates": batch_axes("reward_rates", rewards, "S, A", sizes),
            "discount_rate": rate.shape,
        }
        if self._lumps is not None:
            batches["lump_rewards"] = batch_part(self._lumps, self._rates.entry_axes)
        for name, mask, rank in ("terminal", terminal, 1), ("feasible", feasible, 2):
            if mask is not None:
                mask = as_mask(name, as_array(name, mask))
                batches[name] = batch_axes(name, mask, ", ".join("SA"[:rank]), sizes[:rank])
                mask = adopt(private_copy(mask, bool))
            self._set(**{f"_{name}": mask})
        shape = common_batch_shape(batches)
        if not is_traced(rate) and (at := first(~((rate >= 0) & (rate < np.inf)))) is not None:
            raise ValueError(
                f"discount_rate{describe_member(at)} is {rate[at]}; it must lie in [0, inf)"
            )
        with precision_of(dtype):
            # What is float64 stays so in a float32 model, which may be solved again in float64.
            rewards, rate = (
                private_copy(x, dtype if is_traced(x) else float_dtype(x)) for x in (rewards, rate)
            )
            totals = on_host(self._totals)
            xp = namespace(totals, rate)
            fastest = xp.where(totals > 0, totals, 0).max((-2, -1))
            # A little less, so that rounding cannot leave a jump with a larger discount.
            complement = xp.where(rate >= 0, 0.999 * rate / (rate + fastest), np.nan)
            complement = xp.broadcast_to(complement, shape)
            complement = jax.lax.stop_gradient(complement) if xp is jnp else complement
            self._set(
                _reward_rates=adopt(rewards),
                _discount_rate=adopt(rate),
                _discount=adopt(private_copy(xp.asarray(1 - complement), dtype)),
                _complement=adopt(private_copy(complement, dtype)),
                minimize=bool(minimize),
                maybe_undiscounted=is_traced(rate) or bool((rate == 0).any()),
            )
        self._check()
        return self

    def _check(self) -> None:
        """Refuse a fault in a row that is in use. If it is traced, `process` marks it instead."""
        fields = self._totals, self._reward_rates, self._terminal, self._feasible, self._lumps
        if is_traced(fields):
            return
        totals, rewards, terminal, feasible, lumps = jax.tree.map(np.asarray, fields)
        if lumps is not None and not np.isfinite(lumps).all():
            raise ValueError(
                f"lump_rewards holds {lumps[~np.isfinite(lumps)][0]} for a jump that can happen; "
                "they must be finite, and feasible= forbids an action"
            )

        def explain(at: tuple[int, ...]) -> ValueError:
            if np.isnan(entry(totals, at)):
                cause = "rates must be finite, and only the diagonal may be negative"
            else:
                cause = "a negative diagonal must be minus the sum of the other rates, or else 0"
            return ValueError(f"rates{describe_row(at)} is not valid; {cause}")

        faulty = np.where(totals > 0, COMPLETE, INVALID)
        check_usable(rewards, faulty, terminal, feasible, explain, minimize=self.minimize)

    def process(self) -> Process:
        with precision_of(dtype := self.dtype):
            rates = cast(self._rates, dtype) if dtype == np.float32 else self._rates
            given = self._discount_rate, self._reward_rates, self._lumps
            rate, rewards, lumps = cast(given, dtype)
            spans = 1 / (rate + rates.mass(dtype))  # the discounted time until the next jump
            forbidden = self.signed(rewards) == -np.inf
            rewards, cancelled = jnp.where(forbidden, 0, rewards), jnp.zeros_like(spans)
            if lumps is not None:
                paid, cancelled = rates.average(lumps)
                cancelled += 2 * jax.lax.stop_gradient(jnp.minimum(abs(paid), abs(rewards)))
                rewards += paid
            rewards = jnp.where(self._totals > 0, self.signed(rewards) * spans, np.nan)
            rewards = jnp.where(forbidden, -np.inf, rewards)
            rewards = masked_rewards(rewards, self._feasible, self._terminal)
            cancellation = cancellation_in_use(rewards, self._terminal, cancelled * spans).max()
            scalars = self._discount, self._complement, self._terms + 3, cancellation
            leaks = jnp.broadcast_to(rate > 0, spans.shape)
            block = Block(Scaled(rates, spans / self._discount), rewards, leaks, self._terminal)
            return TableProcess(Constants(*scalars, averaged=True), block)

    def member_axes(self) -> list[str]:
        names = self._rates.entry_axes, "SA", "SA", "S", "SA", "", "", "", ""
        fields = zip(self._ARRAYS[1:], names, strict=True)
        own = [axes for field, axes in fields if self.__dict__[field] is not None]
        return member_axes(self._rates) + own

    @property
    def num_states(self) -> int:
        return self._rates.table_shape[0]

    @property
    def num_actions(self) -> int:
        return self._rates.table_shape[1]

    @property
    def sweep_entries(self) -> int:
        return int(np.prod(self._rates.entry_shape))

    @property
    def terminal(self) -> Array | None:
        """``[..., S]``, or None if none was given."""
        return self._terminal

    @property
    def discount_rate(self) -> Array:
        """α, as given."""
        return for_user(self._discount_rate)

    def _changeable(self) -> dict[str, Any]:
        names = "reward_rates", "discount_rate", "terminal", "feasible"
        fields = {name: on_host(self.__dict__[f"_{name}"]) for name in names}
        return fields | {"minimize": self.minimize}

    def replace(self, **changes: Any) -> Self:
        """For other rates or lump rewards, call `from_rates` again."""
        given = self._changeable()
        self._check_names(changes, tuple(given))
        return self._with()._completed(**given | changes)

    def contents(self) -> dict[str, Any]:
        """Sparse rates are flat lists. The model holds no code, so it is always ``portable``."""
        fields = {"portable": True, **self._changeable()}
        if isinstance(self._rates, Dense):
            return fields | {"rates": self._rates.probabilities, "lump_rewards": self._lumps}
        names = "pairs", "successors", "rates", "lump_rewards"
        entries = entries_of(self._rates, self._lumps).entries()
        return fields | dict(zip(names, entries, strict=True))

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments from which `from_rates` builds an equal model."""
        return _arguments(self.contents())

    @staticmethod
    def from_contents(contents: dict[str, Any]) -> "RateMDP":
        """The inverse of `contents`."""
        return from_rates(**_arguments(contents))

    def fastest_form(self) -> MDP:
        if is_traced(self._rates):
            return self
        with jax.core.eval_context():
            fastest = self._rates.fastest()
        fits = self._lumps is None or fastest.entry_axes == self._rates.entry_axes
        return self._with(_rates=fastest) if fits else self

    def uniformised(self) -> SparseMDP:
        """The float64 model in discrete time whose steps all come at one rate, Λ.

        It has the same values, chances of reaching states and shares of time. Its gain is for each
        step, and a sweep of it advances the slowest states least.
        """
        if is_traced(self):
            raise ValueError("uniformised needs a concrete model; call it outside jit and vmap")
        shape = *self.batch_shape, self.num_states, self.num_actions
        jumps = entries_of(self._rates, self._lumps, self.batch_shape)
        pairs, successors, rates, lumps = jumps.entries()
        rates, rewards = rates.astype(np.float64), np.asarray(self._reward_rates)
        if lumps is not None:
            rewards = rewards + jumps.per_row(rates * lumps).reshape(shape)
        totals = jumps.per_row(rates).reshape(shape)
        # With a margin, no chance of staying is a difference that cancels.
        pace = 1.125 * totals.max((-2, -1), keepdims=True)
        listing = Listing.of_entries(
            shape,
            np.append(pairs, jumps.pairs),
            np.append(successors, jumps.pairs // self.num_actions % self.num_states),
            np.append(rates, pace - totals),
        )
        span = 1 / (pace + np.asarray(self._discount_rate)[..., None, None])
        discount = np.where(np.asarray(self._discount_rate) > 0, (pace * span)[..., 0, 0], 1)
        masks: dict[str, Any] = {"terminal": self._terminal, "feasible": self._feasible}
        model = SparseMDP.from_listing(
            listing, rewards * span, discount, minimize=self.minimize, normalize=True, **masks
        )
        return model.with_labels(self.labels)

    def with_one_discount(self) -> Any:
        return self.replace(discount_rate=np.zeros(self.batch_shape)).uniformised()

    def require_one_discount(self, name: str) -> NoReturn:
        raise ValueError(
            f"{name} needs a model in discrete time; mdp.uniformised() is one with the same "
            "values, although its gain is for each step and not for each unit of time"
        )

    def to_sparse(self) -> NoReturn:
        self.require_one_discount("this")

    def to_dense(self) -> NoReturn:
        self.to_sparse()

    def __repr__(self) -> str:
        return re.sub(r"discount=[^,]*, ", "", super().__repr__())


def _arguments(contents: dict[str, Any]) -> dict[str, Any]:
    given = {name: x for name, x in contents.items() if x is not None and name != "portable"}
    if "pairs" in given:
        from scipy.sparse import csr_array

        places = given.pop("pairs"), given.pop("successors")
        states, actions = given["reward_rates"].shape[-2:]
        for name in {"rates", "lump_rewards"} & given.keys():
            given[name] = csr_array((given[name], places), (states * actions, states))
    return given


def holding_times(process: Process) -> Array:
    """The mean time until the next jump from each pair, given a `RateMDP` with discount rate 0."""
    return process.map_blocks(lambda block: block.transitions.factors)  # type: ignore[attr-defined]
