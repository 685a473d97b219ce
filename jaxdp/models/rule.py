"""A user's functions of one state and action, evaluated for many."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxdp.arrays import Array, DType, PyTree, on_cpu
from jaxdp.models.base import cancellation_in_use
from jaxdp.models.normalise import divided_by_sum, is_state, normalise_in_jax
from jaxdp.models.snapshot import Signature, Snapshot, equations, snapshot
from jaxdp.models.validation import INVALID, LEAKING
from jaxdp.transitions.interface import average
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.process import masked_rewards
from jaxdp.transitions.reductions import SHORT_AXIS, fused_sum

# How the names begin of the operations that cost more than reading their result from memory.
_COSTLY = re.compile(
    "exp|log|pow|sin|cos|tan|erf|.*gamma|.*beta|cum|sort|top_k|scan|while|dot|conv_|scatter|random"
)


class Outcomes(NamedTuple):
    successors: Array  # [K]
    probabilities: Array  # [K]
    rewards: Array  # [] or [K]
    feasible: Array | None  # []


class Payoffs(NamedTuple):
    """What a pass over all pairs finds, besides their rows."""

    rewards: Any  # [S, A], as in `Block`
    leaks: Array | None  # [S, A]
    cancelled: Array | None  # [S]: the most that cancelled in an expected reward


@dataclasses.dataclass(frozen=True, repr=False)
class Rule:
    """All of a function model that is not an array. Equal rules share compiled programs.

    A model's functions are `Snapshot`s, which are compared by what they compute. Wherever a
    method takes ``params``, it hands them to the functions unread: for snapshots they are `Inputs`.
    """

    step: Callable[..., Any]
    terminal: Callable[..., Any] | None
    feasible: Callable[..., Any] | None
    num_states: int
    num_actions: int
    episodic: bool
    #: The narrowest type that the probabilities went through.
    source: np.dtype
    #: K.
    width: int = 0
    #: In every row, the outcomes from this one on, counted from 1, have the same successor.
    #: Stock runs out and queues fill up, so that can be far fewer than K.
    distinct: int = 0
    pays_by_outcome: bool = False
    #: Whether a pair's functions hold loops, sorts or special functions.
    costly: bool = False
    minimize: bool = False
    #: A row that misses 1 by up to this much is divided by its sum.
    slack: float = 0.0
    #: How many post-decision states the successors number; 0 if they are states.
    targets: int = 0
    #: Whether the successors or probabilities are `costly`, which follows from ``step``.
    costly_rows: bool = dataclasses.field(default=False, compare=False)

    @property
    def num_successors(self) -> int:
        return self.targets or self.num_states

    @property
    def functions(self) -> dict[str, Any]:
        return {"step": self.step, "terminal": self.terminal, "feasible": self.feasible}

    @functools.cached_property
    def digest(self) -> str:
        """Covers what the functions compute and the fields. It is a key if `portable`.

        Checkpoints hold it, so the compared fields must keep their order and their values.
        """
        fields = [getattr(self, field.name) for field in dataclasses.fields(self) if field.compare]
        return hashlib.sha256(repr(fields).encode()).hexdigest()

    @property
    def portable(self) -> bool:
        """Whether equal digests mean equal rules, in this process and in any other."""
        functions = self.functions.values()
        return all(f is None or (isinstance(f, Snapshot) and f.portable) for f in functions)

    def __repr__(self) -> str:
        return f"Rule({self.digest})"

    def outcomes(self, state: Array, action: Array, params: PyTree) -> Outcomes:
        """What the functions return for one pair."""
        successors, probabilities, rewards = self.step(state, action, params)
        feasible = None if self.feasible is None else self.feasible(state, action, params)
        return Outcomes(successors, probabilities, rewards, feasible)

    def ends(self, params: PyTree, states: Array) -> Array | None:
        """``[n] -> [n]``: which states are terminal."""
        if (terminal := self.terminal) is None:
            return None
        return jax.vmap(lambda state: terminal(state, params))(states)

    def for_pairs[T](
        self,
        function: Callable[[Outcomes], T],
        params: PyTree,
        states: Array,
        actions: Array | None,
    ) -> T:
        """``function`` of the outcomes of ``states[n]`` with all actions, or ``actions[n, m]``.

        It runs under ``vmap``, so whatever does not depend on the pair is computed once.
        """
        each = jax.vmap(lambda s, a: function(self.outcomes(s, a, params)), (None, 0))
        if actions is None:
            return jax.vmap(each, (0, None))(states, jnp.arange(self.num_actions, dtype=jnp.int32))
        return jax.vmap(each)(states, actions.astype(jnp.int32))

    def rescaled(self, row: Array, dtype: DType) -> Array:
        """A row's probabilities, divided by their sum if that is within the `slack`."""
        if not self.slack:
            return row.astype(self.source)
        excess = (row := row.astype(dtype)).sum() - 1
        rescaled = (abs(excess) <= self.slack) & ((excess > 0) | (not self.episodic))
        return jnp.where(rescaled, divided_by_sum(row), row)

    def _normalised(self, found: Outcomes, dtype: DType) -> tuple[Array, Array]:
        row = self.rescaled(found.probabilities, dtype)
        return normalise_in_jax(row, dtype, self.episodic, self.source)

    def _merged(self, successors: Array, probabilities: Array) -> tuple[Array, Array]:
        if self.distinct == self.width:
            return successors, probabilities
        last = self.distinct - 1
        return successors[: last + 1], jnp.append(probabilities[:last], probabilities[last:].sum())

    def rows(
        self, params: PyTree, states: Array, actions: Array | None, dtype: DType, merge: bool
    ) -> Padded:
        """With ``merge``, the outcomes that end every row with one successor count as one."""

        def row(found: Outcomes) -> Padded:
            successors, (probabilities, _) = found.successors, self._normalised(found, dtype)
            if merge:
                successors, probabilities = self._merged(successors, probabilities)
            known = is_state(successors, self.num_successors)
            successors = jnp.where(known, successors, 0).astype(jnp.int32)
            # Fused into the gather that reads it, a long row would not be vectorised.
            if len(successors) > 2 * SHORT_AXIS and on_cpu():
                successors = jax.lax.optimization_barrier(successors)
            return Padded(successors, probabilities)

        return self.for_pairs(row, params, states, actions)

    def payoffs(
        self, params: PyTree, states: Array, actions: Array | None, dtype: DType
    ) -> Payoffs:
        """A faulty row makes its reward NaN."""

        def payoff(found: Outcomes) -> tuple[Array, ...]:
            probabilities, kind = self._normalised(found, dtype)
            reward, cancelled = found.rewards.astype(dtype), None
            reward = -reward if self.minimize else reward
            if self.pays_by_outcome:
                reward, cancelled = _average(probabilities, reward)
            successors, probabilities = self._merged(found.successors, probabilities)
            stray = (probabilities > 0) & ~is_state(successors, self.num_successors)
            invalid = (kind == INVALID) | stray.any()
            reward = jnp.where(invalid & (reward != -jnp.inf), jnp.nan, reward)
            return reward, found.feasible, kind == LEAKING if self.episodic else None, cancelled

        rewards, feasible, leaks, cancelled = self.for_pairs(payoff, params, states, actions)
        ends = self.ends(params, states)
        rewards = masked_rewards(rewards, feasible, ends)
        if cancelled is not None:
            cancelled = cancellation_in_use(rewards, ends, cancelled)
        return Payoffs(rewards, leaks, cancelled)


@jax.custom_jvp
def _average(weights: Array, rewards: Array) -> tuple[Array, Array]:
    """`average` in two sums. In a block, a long row is added fastest if it is written out."""
    total = fused_sum if len(weights) <= SHORT_AXIS else jnp.sum
    paid = jnp.where(weights > 0, weights * rewards, 0)
    mean = total(paid)
    return mean, jnp.maximum(total(abs(paid)) - abs(mean), 0)


_average.defjvp(lambda *at: jax.jvp(functools.partial(average, total=fused_sum), *at))


def trace_rule(
    functions: dict[str, Any],
    num_states: int,
    num_actions: int,
    episodic: bool,
    types: Any,
    dtype: np.dtype,
) -> tuple[Rule, dict[str, list[jax.Array]]]:
    """The rule of ``step``, ``terminal`` and ``feasible``, and `Inputs.captured`.

    ``types`` holds the shapes and types of one member's ``params``.
    """
    leaves, structure = jax.tree.flatten(types)
    closures = {
        name: snapshot(function, Signature(name, *_FORMS[name], tuple(leaves), structure, dtype))
        for name, function in functions.items()
        if function is not None
    }
    snapshots = {name: closure.snapshot for name, closure in closures.items()}
    _, probabilities, rewards = snapshots["step"].program.out_avals
    (width,), given = probabilities.shape, probabilities.dtype
    rule = Rule(
        snapshots["step"],
        snapshots.get("terminal"),
        snapshots.get("feasible"),
        num_states,
        num_actions,
        episodic,
        source=given if jnp.issubdtype(given, jnp.floating) else dtype,
        width=width,
        distinct=width,
        pays_by_outcome=rewards.ndim == 1,
        costly=any(_is_costly(each) for name, each in snapshots.items() if name != "terminal"),
        costly_rows=_is_costly(snapshots["step"], (True, True, False)),
    )
    return rule, {name: each.captured for name, each in closures.items() if each.captured}


@functools.lru_cache(32)
def _is_costly(function: Snapshot, results: tuple[bool, ...] | None = None) -> bool:
    """Whether it takes a costly operation, at all or for the marked ``results``."""
    program = function.program.jaxpr
    program = program if results is None else dce_jaxpr(program, results)[0]
    return any(_COSTLY.match(equation.primitive.name) for equation in equations(program))


def _checked_step(returned: Any, dtype: np.dtype) -> tuple[jax.Array, ...]:
    if not isinstance(returned, tuple | list) or len(returned) != 3:
        raise ValueError("step must return three things: successors, probabilities and reward")
    successors, probabilities, rewards = map(jnp.asarray, returned)
    if successors.shape != probabilities.shape or successors.ndim > 1 or not successors.size:
        raise ValueError(
            f"step returned successors of shape {successors.shape} and probabilities of shape "
            f"{probabilities.shape}; both must be [K]"
        )
    if rewards.shape not in ((), successors.shape):
        raise ValueError(
            f"step returned a reward of shape {rewards.shape}; "
            f"it must be a scalar or [K] = {list(successors.shape)}"
        )
    if not jnp.issubdtype(successors.dtype, jnp.integer):
        raise ValueError(f"step returned {successors.dtype} successors; they must be integers")
    if probabilities.dtype.itemsize > dtype.itemsize:
        probabilities = probabilities.astype(dtype)
    return successors.reshape(-1), probabilities.reshape(-1), rewards.astype(dtype)


def _checked_truth(name: str, returned: Any) -> jax.Array:
    value = jnp.asarray(returned)
    if value.shape:
        raise ValueError(f"{name} must return one boolean, not an array of shape {value.shape}")
    return value.astype(bool)


def _checked_terminal(returned: Any, dtype: np.dtype) -> jax.Array:
    return _checked_truth("terminal", returned)


def _checked_feasible(returned: Any, dtype: np.dtype) -> jax.Array:
    return _checked_truth("feasible", returned)


# `Signature.indices` and `Signature.check` of each function.
_FORMS: dict[str, tuple[int, Callable[[Any, np.dtype], Any]]] = {
    "step": (2, _checked_step),
    "terminal": (1, _checked_terminal),
    "feasible": (2, _checked_feasible),
}
