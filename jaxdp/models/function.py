"""Models whose transitions are computed by a function, and need not fit in memory."""

import dataclasses
import functools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp import programs
from jaxdp.arrays import (
    Array,
    ArrayLike,
    PyTree,
    adopt,
    as_array,
    float_dtype,
    for_user,
    is_traced,
    on_cpu,
    precision_of,
    private_copy,
    tracing,
)
from jaxdp.axes import common_batch_shape, member_axes
from jaxdp.models.base import MDP, VARYING
from jaxdp.models.dense import DenseMDP
from jaxdp.models.discounts import DiscountPer, say_in_precision
from jaxdp.models.generated import generate, map_states, stores_payoffs
from jaxdp.models.kronecker import matrices_of, read_then, shock_batches, then_contents
from jaxdp.models.members import each_member, member_at
from jaxdp.models.normalise import distributions
from jaxdp.models.rule import Outcomes, Payoffs, Rule, trace_rule
from jaxdp.models.snapshot import Closure, Inputs
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.validation import (
    COMPLETE,
    INVALID,
    check_fits,
    check_normalize,
    check_num_states,
    check_usable,
    describe_row,
    explain_row,
)
from jaxdp.transitions.interface import cast
from jaxdp.transitions.process import Constants, Process
from jaxdp.transitions.product import Shocks
from jaxdp.transitions.reductions import SHORT_AXIS, fused_argmax, fused_max, gather

# The most memory for the `Payoffs` that checking a model finds, and keeps for its solve.
_KEPT_BYTES = 1 << 26
_latest: dict[str, tuple[Any, list, Any]] = {}


class FunctionMDP(MDP):
    """An MDP, or a batch of them, given by a function of one state and action.

    The functions are plain ``jax.numpy`` on integer scalars. They are traced when the model is
    built, and the model is what they return then, in its precision. Solving takes O(S) memory.

    Args:
        step: ``step(state, action, params)`` returns ``successors[K]``, ``probabilities[K]`` and
            the reward, a scalar or ``[K]``.
        discount: ``[...]``, from 0 to 1. The default, 1, means no discounting.
        params: a pytree of numbers and arrays. It is traced, so new values never recompile.
        terminal: ``terminal(state, params)``, whether the episode is over.
        feasible: ``feasible(state, action, params)``, whether the action is allowed.
        episodic: whether a row may sum to less than 1, the remainder ending the episode.
        batch_axes: how many leading axes of each leaf of ``params`` are batch axes: one number,
            or a pytree of them that is a prefix of ``params``. Batch axes broadcast.
        then: as in `SparseMDP`. With it, ``step`` returns post-decision states.
        discount_per, minimize, normalize: as in `DenseMDP`.

    Examples:
        >>> def step(state, action, params):
        ...     return (state + action) % 10, 1.0, params["pay"] * (state == 9)
        >>> FunctionMDP(step, num_states=10, num_actions=2, discount=0.9, params={"pay": 1.0})
        FunctionMDP(states=10, actions=2, discount=0.9, float64)
    """

    _ARRAYS: ClassVar[tuple[str, ...]]
    _ARRAYS = ("_params", "_shocks", *VARYING, "_discount", "_complement")
    _STATIC = ("_rule", "_ranks", "maybe_undiscounted", "discount_per")

    _params: Inputs
    _shocks: Shocks | None
    _rule: Rule
    #: For each leaf of `_params`, how many trailing axes belong to one member.
    _ranks: tuple[int, ...]
    _payoffs: Payoffs | None = None

    def __init__(
        self,
        step: Callable[[Array, Array, Any], tuple[Array, Array, Array]],
        num_states: int,
        num_actions: int,
        discount: ArrayLike = 1.0,
        params: PyTree | None = None,
        *,
        terminal: Callable[[Array, Any], Array] | None = None,
        feasible: Callable[[Array, Array, Any], Array] | None = None,
        episodic: bool = False,
        batch_axes: Any = 0,
        then: Any = None,
        discount_per: DiscountPer | None = None,
        minimize: bool = False,
        normalize: bool = False,
    ) -> None:
        check_normalize(normalize, episodic)
        functions = {"step": step, "terminal": terminal, "feasible": feasible}
        for name, function in functions.items():
            if not callable(function) and (function is not None or name == "step"):
                raise ValueError(f"{name} must be a function, not {type(function).__name__}")
        num_states = check_num_states(_size("num_states", num_states))
        num_actions = _size("num_actions", num_actions)
        others = *matrices_of(then), *say_in_precision(discount, discount_per)
        dtype = float_dtype(*jax.tree.leaves(params), *others)
        with precision_of(dtype):
            self._set_params(params, batch_axes, dtype)
            types = self._member_types().params
            rule, captured = trace_rule(
                functions, num_states, num_actions, bool(episodic), types, dtype
            )
            shocks = read_then(then, num_states, dtype, normalize)
            rule = dataclasses.replace(
                rule,
                minimize=bool(minimize),
                slack=math.inf if normalize else 0.0,
                targets=shocks.shape[0] if shocks else 0,
            )
            self._set(_rule=rule, _shocks=shocks)
            self._set_captured(rule, captured)
            self._set_own_discount(discount, discount_per, dtype)
            if not tracing():
                leaves, structure = jax.tree.flatten(self._member_types())
                distinct = _distinct(rule, structure, tuple(leaves))
                self._set(_rule=dataclasses.replace(rule, distinct=distinct))
                self._check()
            self._weigh()

    def _set_own_discount(
        self, discount: ArrayLike, per: DiscountPer | None, dtype: np.dtype
    ) -> None:
        """A traced discount may narrow the solve. The functions keep their own precision."""
        dtype = self._dtype_for([np.empty(0, dtype)], discount)
        with precision_of(dtype):
            self._set_discounts(discount, per, dtype, self._batches())

    def _set_params(self, params: PyTree, batch_axes: Any, dtype: np.dtype) -> None:
        named, structure = jax.tree.flatten_with_path(params)
        try:
            counts = jax.tree.leaves(jax.tree.broadcast(batch_axes, params))
        except ValueError:
            raise ValueError("batch_axes must be a number, or a pytree prefix of params") from None
        if len(counts) != len(named):
            raise ValueError("batch_axes must hold numbers; 0, not None, marks a shared leaf")
        leaves, ranks = [], []
        for (path, leaf), count in zip(named, counts, strict=True):
            name = "params" + jax.tree_util.keystr(path)
            leaf = as_array(name, leaf)
            if not 0 <= count <= leaf.ndim:
                raise ValueError(f"{name} has shape {leaf.shape}, so not {count} batch axes")
            leaves.append(adopt(private_copy(leaf, _stored_type(name, leaf, dtype))))
            ranks.append(leaf.ndim - count)
        self._set(_params=Inputs(jax.tree.unflatten(structure, leaves), {}), _ranks=tuple(ranks))

    def _set_captured(self, rule: Rule, captured: dict[str, list[jax.Array]]) -> None:
        ranks = [
            getattr(rule, name).program.in_avals[place].ndim
            for name in sorted(captured)
            for place in range(len(captured[name]))
        ]
        self._set(_params=self._params._replace(captured=captured), _ranks=(*self._ranks, *ranks))

    def _batches(self) -> dict[str, tuple[int, ...]]:
        named = zip(jax.tree.leaves_with_path(self._params), self._ranks, strict=True)
        return {
            jax.tree_util.keystr(path).removeprefix("."): leaf.shape[: leaf.ndim - rank]
            for (path, leaf), rank in named
        } | shock_batches(self._shocks)

    def _member_types(self) -> Any:
        leaves, structure = jax.tree.flatten(self._params)
        return jax.tree.unflatten(
            structure,
            [
                jax.ShapeDtypeStruct(leaf.shape[leaf.ndim - rank :], leaf.dtype)
                for leaf, rank in zip(leaves, self._ranks, strict=True)
            ],
        )

    def _check(self) -> None:
        """Run every row once, to refuse a faulty one."""
        faults = np.asarray(self._survey()[0])
        for member in np.argwhere(faults < self.num_states)[:1]:
            self._explain(tuple(member), int(faults[*member]))

    @property
    def _keeps_payoffs(self) -> bool:
        shared = [leaf.ndim for leaf in jax.tree.leaves(self._params)] == [*self._ranks]
        # A host callback, which is not portable, may answer differently the next time.
        repeatable = shared and self._rule.portable
        return repeatable and on_cpu() and stores_payoffs(self._rule, self.dtype, _KEPT_BYTES)

    def _survey(self) -> tuple[Array, Payoffs | None]:
        """`_faults_and_payoffs`. Only one result is kept, so that a list of models stays small."""
        keep, leaves = self._keeps_payoffs, jax.tree.leaves(self._params)
        static = self._rule, self._ranks, self.dtype, keep
        before, held, found = _latest.get("survey", (None, [], None))
        if static != before or any(x is not own() for x, own in zip(leaves, held, strict=True)):
            found = programs.call(_faults_and_payoffs, static, self._params)
            if keep:  # until one of the parameters is freed
                held = [weakref.ref(x, lambda _: _latest.clear()) for x in leaves]
                _latest["survey"] = static, held, found
        return found

    def _for_solving(self) -> MDP:
        """With the rewards that checking found, which every slice of a solve would find again."""
        leaves = jax.tree.leaves(self._params)
        # Unlike JAX's arrays, NumPy's could have changed since.
        frozen = all(isinstance(x, jax.Array) for x in leaves) and not is_traced(self)
        if tracing() or not frozen or not self._keeps_payoffs:
            return self
        with precision_of(self.dtype):
            payoffs = self._survey()[1]
        model = object.__new__(_WithPayoffs)
        model._set(**{**vars(self), "_payoffs": payoffs})
        return model

    def _explain(self, member: tuple[int, ...], state: int) -> None:
        """Raise for this state, unless its probabilities were only rounded when written."""
        rule, states = self._rule, jnp.array([state], jnp.int32)
        params = member_at(self._params, self._ranks, member)
        found = jax.tree.map(np.asarray, rule.for_pairs(lambda found: found, params, states, None))
        rewards = np.asarray(rule.payoffs(params, states, None, self.dtype)[0])
        # With finite rewards, only a faulty row can make a payoff NaN.
        unpaid = dataclasses.replace(
            rule, step=lambda *at: (*rule.step(*at)[:2], jnp.zeros(())), pays_by_outcome=False
        )
        kinds = np.where(
            np.isnan(unpaid.payoffs(params, states, None, self.dtype)[0]), INVALID, COMPLETE
        )
        rounded = (kinds == INVALID) & ~distributions(found.probabilities)[1]
        misses = abs(found.probabilities.sum(-1, dtype=np.float64) - 1)[rounded]
        if (slack := 2 * float(misses.max(initial=0))) > max(rule.slack, 1e-7):
            self._set(_rule=dataclasses.replace(rule, slack=slack))
            return self._check()

        def place(at: tuple[int, ...]) -> tuple[int, ...]:
            return (*member, state, at[-1])

        def row_error(at: tuple[int, ...]) -> ValueError:
            row = found.probabilities[at], found.successors[at]
            return explain_row("step's row", describe_row(place(at)), *row, rule.num_successors)

        check_usable(
            self.signed(rewards), kinds, None, None, row_error, place, minimize=rule.minimize
        )

    @property
    def num_states(self) -> int:
        return self._rule.num_states

    @property
    def num_actions(self) -> int:
        return self._rule.num_actions

    @property
    def episodic(self) -> bool:
        return self._rule.episodic

    @property
    def params(self) -> Any:
        return jax.tree.map(for_user, self._params.params)

    @property
    def sweep_entries(self) -> int:
        rows = self.num_states * self.num_actions * self._rule.distinct
        return rows + int(getattr(self._shocks, "cost", 0))

    @property
    def shocks(self) -> Shocks | None:
        return self._shocks

    @property
    def minimize(self) -> bool:  # type: ignore[override]
        return self._rule.minimize

    def member_axes(self) -> list[str]:
        own = *member_axes(self._shocks), *self._discount_axes().values(), "", ""
        return [*("?" * rank for rank in self._ranks), *own]

    def contents(self) -> dict[str, Any]:
        arrays = {f"params_{i}": leaf for i, leaf in enumerate(jax.tree.leaves(self._params))}
        arrays |= then_contents(self._shocks)
        arrays |= {"discount_per": self.discount_per} if self.discount_per else {}
        discount, rule = self._own_discount(self._batches()), self._rule
        return {**arrays, "discount": discount, "step": rule.digest, "portable": rule.portable}

    def arguments(self) -> dict[str, Any]:
        rule, (params, captured), batches = self._rule, self._params, self._batches()
        leaves, structure = jax.tree.flatten(params)
        return {
            **{
                name: f and Closure(f, captured.get(name, [])) for name, f in rule.functions.items()
            },
            "num_states": rule.num_states,
            "num_actions": rule.num_actions,
            "episodic": rule.episodic,
            "minimize": rule.minimize,
            "normalize": rule.slack == math.inf,
            "discount": self._own_discount(batches),
            "params": self.params,
            "then": self._shocks,
            "discount_per": self.discount_per,
            "batch_axes": jax.tree.unflatten(
                structure, [*map(len, batches.values())][: len(leaves)]
            ),
        }

    def replace(self, **changes: Any) -> Self:
        arguments = self.arguments()
        self._check_names(changes, tuple(arguments))
        arguments.update(changes)
        if changes.keys() <= {"discount"} and self.discount_per is None:
            model = self._with()
            model._set_own_discount(arguments["discount"], None, self.dtype)
            return model
        if "batch_axes" not in changes and not any(jax.tree.leaves(arguments["batch_axes"])):
            arguments["batch_axes"] = 0
        form: Any = FunctionMDP if self._payoffs else type(self)
        model = form(**arguments)
        if "discount" not in changes:
            model = model._with_discount_of(self)
        resized = (model.num_states, model.num_actions) != (self.num_states, self.num_actions)
        return model if resized else model.with_labels(self.labels)

    def process(self) -> Process:
        with precision_of(self.dtype):
            known = self._payoffs
            known = known if known and known.rewards.dtype == self.dtype else None
            return self._generate(self._rule, self._params, known)

    def _generate(self, rule: Rule, params: PyTree, known: Payoffs | None = None) -> Process:
        shocks, nothing = cast(self._shocks, self.dtype), jnp.zeros((), self.dtype)
        constants = Constants(self._discount, self._complement, jnp.int32(rule.width), nothing)
        return self._discounted(generate(rule, params, shocks, constants, known))

    def widened(self) -> Self:
        if self._shocks is None or self.dtype == np.float64:
            return super().widened()
        return super().widened()._with(_shocks=self._shocks.widened())

    def process_of_part(self, first: Array, size: int) -> Process:
        def shifted(function: Callable, state: Array, *rest: Any) -> Any:
            *action, (params, first) = rest
            return function((first + state).clip(max=self.num_states - 1), *action, params)

        rule = self._rule
        moved: Any = {key: functools.partial(shifted, f) for key, f in rule.functions.items() if f}
        part = dataclasses.replace(rule, **moved, num_states=size, targets=rule.num_successors)
        return self._generate(part, (self._params, first))

    def differentiable_process(self) -> Process:
        """``step`` never sees a forbidden action or a terminal state.

        Its derivative there may be infinite, as for the log of no consumption, and 0 · ∞ is NaN.
        """
        rule, fixed = self._rule, lax.stop_gradient(self).process()
        allowed = fixed.map_blocks(lambda block: block.rewards != -np.inf)
        used = allowed if fixed.terminal is None else allowed & ~fixed.terminal[:, None]
        any_used, action_of = fused_argmax(used.astype(np.float32))
        _, spare = fused_argmax(any_used)
        state_of = jnp.where(any_used > 0, fixed.states(), spare)

        def step(state: Array, action: Array, params: tuple) -> tuple:
            own, _, used, state_of, action_of = params
            stand_in = gather(state_of, state)
            action = jnp.where(used[state, action], action, gather(action_of, stand_in))
            return rule.step(stand_in, action, own)

        ends = rule.terminal
        guarded = dataclasses.replace(
            rule,
            step=step,
            feasible=lambda state, action, params: params[1][state, action],
            terminal=None if ends is None else lambda state, params: ends(state, params[0]),
        )
        params = self._params, allowed, used, state_of, action_of
        return self._generate(guarded, params)

    def outcome_rewards(self, states: Array, actions: Array, outcomes: Array) -> Array | None:
        if not self._rule.pays_by_outcome:
            return None
        paid = self._rule.for_pairs(
            lambda found: found.rewards, self._params, states, actions[:, None]
        )
        drawn = jnp.take_along_axis(paid[:, 0], outcomes[:, None], 1)[:, 0]
        return self.signed(jnp.where(outcomes < 0, 0, drawn).astype(self.dtype))

    def to_sparse(self) -> SparseMDP:
        """The same model as tables, with the K outcomes that ``step`` returns, and its `then`."""
        rule = self._rule
        each = 4 + self.dtype.itemsize * (1 + rule.pays_by_outcome)
        check_fits("the sparse form", self._row_count() * rule.width * each)
        with precision_of(self.dtype):
            found, ends = programs.call(_tabulate, (rule, self._ranks, self.dtype), self._params)
            table = SparseMDP(
                found.successors,
                found.probabilities,
                found.rewards,
                self._own_discount(self._batches()),
                then=self._shocks,
                discount_per=self.discount_per,
                terminal=ends,
                feasible=found.feasible,
                episodic=rule.episodic,
                minimize=rule.minimize,
                reward_per="transition" if rule.pays_by_outcome else "action",
            )
        return table._with_discount_of(self).with_labels(self.labels)

    def to_dense(self) -> DenseMDP:
        """The same model with full rows."""
        check_fits("the dense form", self._row_count() * self.num_states * self.dtype.itemsize)
        return self.to_sparse().to_dense()

    def _row_count(self) -> int:
        return math.prod(common_batch_shape(self._batches())) * self.num_states * self.num_actions


class _WithPayoffs(FunctionMDP):
    """Its `Payoffs` are leaves too, which would not follow a change of its ``params``."""

    _ARRAYS = ("_payoffs", *FunctionMDP._ARRAYS)

    def member_axes(self) -> list[str]:
        ranks = (2, 2, 1)  # of the fields of `Payoffs`
        own = ["?" * n for x, n in zip(self._payoffs or (), ranks, strict=True) if x is not None]
        return [*own, *super().member_axes()]


def _size(name: str, size: Any) -> int:
    if not isinstance(size, int | np.integer) or size < 1:
        raise ValueError(f"{name} must be a positive integer, not {size!r}")
    return operator.index(size)


def _stored_type(name: str, leaf: Array, dtype: np.dtype) -> Any:
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return dtype
    if isinstance(leaf, jax.Array):
        return leaf.dtype
    held = jax.dtypes.canonicalize_dtype(leaf.dtype)
    if (leaf.astype(held) != leaf).any():
        raise ValueError(f"{name} does not fit {held}; give the model float64 parameters")
    return held


@functools.lru_cache(32)
def _distinct(rule: Rule, structure: Any, types: tuple[jax.ShapeDtypeStruct, ...]) -> int:
    """`Rule.distinct`, which holds for any values of the inputs and so is found once."""
    if not _may_merge(rule, jax.tree.unflatten(structure, types)):
        return rule.width
    return int(programs.call(_count_distinct, (rule, structure, types)))


def _may_merge(rule: Rule, params: Inputs) -> bool:
    """Whether rows are long enough to gain, and ``params`` cannot move their successors."""
    if rule.width <= SHORT_AXIS:
        return False
    index = jax.ShapeDtypeStruct((), np.int32)
    two = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), params)
    same_for_both = jax.vmap(lambda *at: rule.step(*at)[0], (None, None, 0), None, axis_size=2)
    try:
        jax.eval_shape(same_for_both, index, index, two)
    except (ValueError, NotImplementedError):
        return False
    return True


def _count_distinct(
    rule: Rule, structure: Any, types: tuple[jax.ShapeDtypeStruct, ...]
) -> jax.Array:
    def of_row(found: Outcomes) -> jax.Array:
        differs = found.successors != found.successors[-1]
        return jnp.where(differs, jnp.arange(rule.width, dtype=jnp.int32) + 2, 1).max()

    params = jax.tree.unflatten(structure, map(jnp.zeros_like, types))
    return map_states(lambda at: rule.for_pairs(of_row, params, at, None).max(1), rule).max()


def _faults_and_payoffs(
    rule: Rule, ranks: tuple[int, ...], dtype: np.dtype, keep: bool, params: Inputs
) -> tuple[Array, Payoffs | None]:
    """Each member's first faulty state, or S if there is none; and the payoffs, if to ``keep``."""

    def among(params: Inputs, states: Array) -> tuple[Array, Payoffs | None]:
        payoffs = rule.payoffs(params, states, None, dtype)
        # The best reward is finite unless one is NaN or +inf, or all are forbidden.
        sound = jnp.isfinite(fused_max(payoffs.rewards))
        return jnp.where(sound, rule.num_states, states), payoffs if keep else None

    def member(params: Inputs) -> tuple[Array, Payoffs | None]:
        faults, payoffs = map_states(functools.partial(among, params), rule)
        return faults.min(), payoffs

    return each_member(member, params, ranks)


def _tabulate(
    rule: Rule, ranks: tuple[int, ...], dtype: np.dtype, params: Inputs
) -> tuple[Outcomes, Array | None]:
    def typed(found: Outcomes) -> Outcomes:
        probabilities = rule.rescaled(found.probabilities, dtype)
        return found._replace(probabilities=probabilities, rewards=found.rewards.astype(dtype))

    def among(params: Inputs, states: Array) -> tuple[Outcomes, Array | None]:
        return rule.for_pairs(typed, params, states, None), rule.ends(params, states)

    return each_member(lambda own: map_states(functools.partial(among, own), rule), params, ranks)
