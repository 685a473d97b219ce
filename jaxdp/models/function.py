"""Models whose transitions are computed by a function, and need not fit in memory."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.models.arrays import (
    Array,
    adopt,
    as_array,
    for_user,
    precision_of,
    private_copy,
    tracing,
)
from jaxdp.models.base import MDP
from jaxdp.models.dense import DenseMDP
from jaxdp.models.generated import block_starts, block_states, generate, map_states
from jaxdp.models.process import Process
from jaxdp.models.reductions import fused_max
from jaxdp.models.rule import Outcomes, Rule
from jaxdp.models.snapshot import snapshot
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.validation import (
    COMPLETE,
    INVALID,
    check_fits,
    check_num_states,
    check_usable,
    common_batch_shape,
    describe_row,
    explain_row,
)

T = TypeVar("T")


class FunctionMDP(MDP):
    """An MDP, or a batch of them, given by a function of one state and action.

    The functions are plain ``jax.numpy`` on int32 scalars. Solving takes O(S) memory.

    Args:
        step: ``step(state, action, params)`` returns ``successors[K]``, ``probabilities[K]`` and
            the reward, a scalar or ``[K]``.
        discount: ``[...]``, from 0 to 1.
        params: a pytree of numbers and arrays. It is traced, so new values never recompile.
        terminal: ``terminal(state, params)``, whether the episode is over.
        feasible: ``feasible(state, action, params)``, whether the action is allowed.
        episodic: whether a row may sum to less than 1, the remainder ending the episode.
        batch_axes: how many leading axes of each leaf of ``params`` are batch axes: one number,
            or a pytree of them that is a prefix of ``params``. Batch axes broadcast.
    """

    _ARRAYS = ("_params", "_discount", "_complement")
    _STATIC = ("_rule", "_ranks", "maybe_undiscounted")

    _params: Any
    _rule: Rule
    _ranks: tuple[int, ...]

    def __init__(
        self,
        step: Callable[[Array, Array, Any], tuple[Array, Array, Array]],
        num_states: int,
        num_actions: int,
        discount: Array,
        params: Any = None,
        *,
        terminal: Callable[[Array, Any], Array] | None = None,
        feasible: Callable[[Array, Array, Any], Array] | None = None,
        episodic: bool = False,
        batch_axes: Any = 0,
    ) -> None:
        for name, function in ("step", step), ("terminal", terminal), ("feasible", feasible):
            if not callable(function) and (function is not None or name == "step"):
                raise ValueError(f"{name} must be a function, not {type(function).__name__}")
        num_states = check_num_states(_size("num_states", num_states))
        num_actions = _size("num_actions", num_actions)
        dtype = self._dtype_for(jax.tree.leaves(params), discount)
        with precision_of(dtype):
            self._set_params(params, batch_axes, dtype)
            self._set_discount(discount, dtype, self._batches())
            index, types = jax.ShapeDtypeStruct((), np.int32), self._member_types()
            step, feasible = (snapshot(each, index, index, types) for each in (step, feasible))
            terminal = snapshot(terminal, index, types)
            rule = Rule(step, terminal, feasible, num_states, num_actions, bool(episodic), dtype)
            if tracing():  # the functions may hold traced values, which no cache should keep
                self._set(_rule=rule.inspected(types))
            else:
                self._set(_rule=_study.eval_shape(rule, types).rule)
                self._check()

    def _set_params(self, params: Any, batch_axes: Any, dtype: np.dtype) -> None:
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
        self._set(_params=jax.tree.unflatten(structure, leaves), _ranks=tuple(ranks))

    def _batches(self) -> dict[str, tuple[int, ...]]:
        named = zip(jax.tree.leaves_with_path(self._params), self._ranks, strict=True)
        return {
            "params" + jax.tree_util.keystr(path): leaf.shape[: leaf.ndim - rank]
            for (path, leaf), rank in named
        }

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
        faults = np.asarray(_first_faults(self._params, self._rule, self._ranks, self.dtype))
        for member in np.argwhere(faults < self.num_states)[:1]:
            self._explain(tuple(member), int(faults[*member]))

    def _explain(self, member: tuple[int, ...], state: int) -> None:
        rule, states = self._rule, jnp.array([state], jnp.int32)
        params = _member(self._params, self._ranks, member)
        found = jax.tree.map(np.asarray, rule.for_pairs(lambda found: found, params, states, None))
        rewards = np.asarray(rule.payoffs(params, states, None, self.dtype)[0])
        # With finite rewards, only a faulty row can make a payoff NaN.
        unpaid = dataclasses.replace(
            rule, step=lambda *at: (*rule.step(*at)[:2], 0.0), pays_by_outcome=False
        )
        kinds = np.where(
            np.isnan(unpaid.payoffs(params, states, None, self.dtype)[0]), INVALID, COMPLETE
        )

        def place(at: tuple[int, ...]) -> tuple[int, ...]:
            return (*member, state, at[-1])

        def row_error(at: tuple[int, ...]) -> ValueError:
            row = found.probabilities[at], found.successors[at]
            return explain_row("step's row", describe_row(place(at)), *row, rule.num_states)

        check_usable(rewards, kinds, None, None, row_error, place)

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
        return jax.tree.map(for_user, self._params)

    @property
    def sweep_entries(self) -> int:
        return self.num_states * self.num_actions * self._rule.distinct

    def member_ranks(self) -> list[int]:
        return [*self._ranks, 0, 0]

    def arguments(self) -> dict[str, Any]:
        names = "step", "num_states", "num_actions", "terminal", "feasible", "episodic"
        batches = self._batches()
        return {
            **{name: getattr(self._rule, name) for name in names},
            "discount": self._own_discount(batches),
            "params": self.params,
            "batch_axes": jax.tree.unflatten(
                jax.tree.structure(self._params), map(len, batches.values())
            ),
        }

    def replace(self, **changes: Any) -> Self:
        arguments = self.arguments()
        self._check_names(changes, tuple(arguments))
        arguments.update(changes)
        dtype = self._dtype_for([np.empty(0, self.dtype)], arguments["discount"])
        if changes.keys() <= {"discount"} and dtype == self.dtype:
            model = self._with()
            with precision_of(dtype):
                model._set_discount(arguments["discount"], dtype, self._batches())
            return model
        if "batch_axes" not in changes and not any(jax.tree.leaves(arguments["batch_axes"])):
            arguments["batch_axes"] = 0
        model = type(self)(**arguments)
        if "discount" not in changes:
            model = model._with_discount_of(self)
        resized = (model.num_states, model.num_actions) != (self.num_states, self.num_actions)
        return model if resized else model.with_labels(self.labels)

    def process(self) -> Process:
        with precision_of(self.dtype):
            return generate(self._rule, self._params, self._discount, self._complement)

    def outcome_rewards(self, states: Array, actions: Array, outcomes: Array) -> Array | None:
        if not self._rule.pays_by_outcome:
            return None
        paid = self._rule.for_pairs(
            lambda found: found.rewards, self._params, states, actions[:, None]
        )
        return jnp.take_along_axis(paid[:, 0], outcomes[:, None], 1)[:, 0].astype(self.dtype)

    def to_sparse(self) -> SparseMDP:
        """The same model as tables, with the K outcomes that ``step`` returns."""
        rule = self._rule
        each = 4 + self.dtype.itemsize * (1 + rule.pays_by_outcome)
        check_fits("the sparse form", self._row_count() * rule.width * each)
        with precision_of(self.dtype):
            found, ends = _tabulate(self._params, rule, self._ranks, self.dtype)
            table = SparseMDP(
                found.successors,
                found.probabilities,
                found.rewards,
                self._own_discount(self._batches()),
                terminal=ends,
                feasible=found.feasible,
                episodic=rule.episodic,
                reward_per="transition" if rule.pays_by_outcome else "action",
            )
        return table._with_discount_of(self).with_labels(self.labels)

    def to_dense(self) -> DenseMDP:
        """The same model with full rows."""
        check_fits("the dense form", self._row_count() * self.num_states * self.dtype.itemsize)
        return self.to_sparse().to_dense()

    def _row_count(self) -> int:
        return math.prod(common_batch_shape(self._batches())) * self.num_states * self.num_actions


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


def _member(params: Any, ranks: tuple[int, ...], index: tuple[Array, ...]) -> Any:
    leaves, structure = jax.tree.flatten(params)
    owns = (leaf.shape[: leaf.ndim - rank] for leaf, rank in zip(leaves, ranks, strict=True))
    return jax.tree.unflatten(
        structure,
        [
            leaf[
                tuple(i % size for i, size in zip(index[len(index) - len(own) :], own, strict=True))
            ]
            for leaf, own in zip(leaves, owns, strict=True)
        ],
    )


def _map_members(function: Callable[[Any], T], params: Any, ranks: tuple[int, ...]) -> T:
    leaves = zip(jax.tree.leaves(params), ranks, strict=True)
    shape = np.broadcast_shapes(*(leaf.shape[: leaf.ndim - rank] for leaf, rank in leaves))
    if not shape:
        return function(params)
    members = tuple(np.indices(shape, np.int32).reshape(len(shape), -1))
    results = lax.map(lambda index: function(_member(params, ranks, index)), members)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), results)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Studied:
    rule: Rule


@functools.partial(jax.jit, static_argnums=0)
def _study(rule: Rule, params: Any) -> _Studied:
    """The rule with all that holds for any values of one member's ``params``.

    This is only ever traced. JAX remembers the result as long as it does the compiled programs.
    """
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    rule = rule.inspected(types)
    if rule.may_merge(types):
        rule = dataclasses.replace(rule, distinct=_count_distinct(rule, types))
    return _Studied(rule)


def _count_distinct(rule: Rule, types: Any) -> int:
    """`Rule.distinct`, for successors that do not depend on the parameters."""

    def of_row(found: Outcomes) -> Array:
        differs = found.successors != found.successors[-1]
        return jnp.where(differs, jnp.arange(rule.width, dtype=jnp.int32) + 2, 1).max()

    def of_states(states: Array) -> Array:
        params = jax.tree.map(jnp.zeros_like, types)
        return rule.for_pairs(of_row, params, states, None).max()

    with jax.core.eval_context():
        return int(jax.jit(lambda: _for_each_block(of_states, rule).max())())


def _for_each_block(function: Callable[[Array], Array], rule: Rule) -> Array:
    starts, size = block_starts(rule, rule.num_actions * rule.width)
    return lax.map(lambda start: function(block_states(start, size, rule.num_states)), starts)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _first_faults(params: Any, rule: Rule, ranks: tuple[int, ...], dtype: Any) -> Array:
    """For each member, its first faulty state, or S if there is none."""

    def among(params: Any, states: Array) -> Array:
        # The best reward is finite unless one is NaN or +inf, or all are forbidden.
        sound = jnp.isfinite(fused_max(rule.payoffs(params, states, None, dtype)[0]))
        return jnp.where(sound, rule.num_states, states).min()

    def member(params: Any) -> Array:
        return _for_each_block(functools.partial(among, params), rule).min()

    return _map_members(member, params, ranks)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _tabulate(
    params: Any, rule: Rule, ranks: tuple[int, ...], dtype: Any
) -> tuple[Outcomes, Array | None]:
    def typed(found: Outcomes) -> Outcomes:
        probabilities = found.probabilities.astype(rule.source)
        return found._replace(probabilities=probabilities, rewards=found.rewards.astype(dtype))

    def member(params: Any) -> tuple[Outcomes, Array | None]:
        return map_states(
            lambda states: (rule.for_pairs(typed, params, states, None), rule.ends(params, states)),
            rule,
            rule.num_actions * rule.width,
        )

    return _map_members(member, params, ranks)
