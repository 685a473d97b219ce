"""Checking what callers pass beside a model. Each function returns what the algorithms take."""

import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import (
    Array,
    ArrayLike,
    DType,
    PyTree,
    as_array,
    is_traced,
    namespace,
    on_host,
    precision_of,
)
from jaxdp.axes import pytree
from jaxdp.loop import Settings
from jaxdp.models.base import MDP
from jaxdp.models.labels import policy_positions, values_positions
from jaxdp.models.normalise import distributions
from jaxdp.models.validation import batch_axes, check_fits, describe_member, entry, first
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.members import map_members
from jaxdp.runtime.options import Options
from jaxdp.solution import Solution
from jaxdp.solvers.stages import Plan, Stages, policy_axes
from jaxdp.transitions.process import Block, is_stochastic

_MAX_LENGTH = 2**31 - 2


def model(mdp: Any) -> MDP:
    if not isinstance(mdp, MDP):
        hint = "; jaxdp.stack makes one batch of a list" if isinstance(mdp, list | tuple) else ""
        raise TypeError(f"expected a jaxdp model, not {type(mdp).__name__}{hint}")
    return mdp


def typed(array: Array, dtype: DType) -> Array:
    if array.dtype == dtype:
        return array
    with precision_of(dtype):
        return array.astype(dtype)


def positive(mdp: MDP, name: str, value: ArrayLike) -> Array:
    array = as_array(name, value)
    if not is_traced(array) and not (array > 0).all():
        raise ValueError(f"{name} must be positive, not {array.min()}")
    return typed(array, model(mdp).dtype)


def theta(mdp: MDP, value: ArrayLike | None, options: Options) -> Array | None:
    if value is not None and options.get("tol") is not None:
        raise ValueError("pass tol, which bounds the error, or theta, the textbook rule; not both")
    return None if value is None else positive(mdp, "theta", value)


def count(name: str, value: ArrayLike, least: int) -> Array:
    array = as_array(name, value)
    if not is_traced(array):
        array = np.asarray(array)
        if not ((array >= least) & (array == np.floor(array))).all():
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value}")
        array = np.asarray(np.minimum(array, np.float64(np.iinfo(np.int32).max)))
    return typed(array, np.int32)


def static_count(name: str, value: Any, least: int) -> int:
    """A count that sets the shape of a result, and so can be neither traced nor batched."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be one integer, static under jit, not {value!r}") from None
    if isinstance(value, bool) or not least <= count <= _MAX_LENGTH:
        raise ValueError(f"{name} must be an integer from {least} to 2**31 - 2, not {value}")
    return count


def check_rows_fit(what: str, mdp: MDP, task: PyTree, rows: int, bytes_each: int) -> None:
    """Refuse a result with ``rows`` entries for each state of each member, if it cannot fit."""
    check_fits(what, math.prod(Batch.of(mdp, task).shape) * rows * mdp.num_states * bytes_each)


def values(mdp: MDP, name: str, given: Any, dead_ends: bool = False) -> Array:
    """``[..., S]``, negated if they are costs. Those of ``dead_ends`` are then -inf."""
    given = values_positions(model(mdp).labels, mdp.num_states, given, _terminal(mdp))
    array = as_array(name, given)
    batch_axes(name, array, "S", (mdp.num_states,))
    lost = (np.inf if mdp.minimize else -np.inf) if dead_ends else np.nan
    if not is_traced(array) and (index := first(~np.isfinite(array) & (np.asarray(array) != lost))):
        where = f"{describe_member(index[:-1])} at state {_state(mdp, index[-1])}"
        rule = (
            f"values must be finite, or {lost:+} at a dead end"
            if dead_ends
            else "values must be finite"
        )
        raise ValueError(f"{name}{where} is {array[index]}; {rule}")
    return mdp.signed(typed(array, mdp.dtype))


def settings(mdp: MDP, options: Options) -> Settings:
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"unexpected keyword {unknown.pop()!r}; the shared ones are {known}")
    tol, rtol, limit, start = map(options.get, ("tol", "rtol", "max_iterations", "initial_values"))
    if start is not None:
        start = values(mdp, "initial_values", start, dead_ends=True)
        with precision_of(mdp.dtype):  # the solve finds the dead ends by itself
            start = namespace(start).where(start == -np.inf, 0, start)
    return Settings(
        np.array(np.nan, model(mdp).dtype) if tol is None else positive(mdp, "tol", tol),
        np.array(10_000_000, np.int32) if limit is None else count("max_iterations", limit, 1),
        start,
        rtol=None if rtol is None else positive(mdp, "rtol", rtol),
    )


def policy(mdp: MDP, name: str, given: Any) -> Array:
    """Integers are actions ``[..., S]``, and floats are probabilities ``[..., S, A]``.

    A `Solution` gives its policy, and a Series or dictionary goes by label.
    """
    return _checked(mdp, None, name, Plan(_read_policy(mdp, name, given, False), False)).policy


def plan(
    mdp: MDP,
    stages: Stages | None,
    given: Any,
    by_stage: bool | None,
    horizon: int | None = None,
    steps: int = 0,
) -> Plan:
    """A `policy` that may have stages: ``horizon`` if that is known, and else ``steps`` or more."""
    if by_stage is None and isinstance(given, Solution):
        by_stage = given.has_stages
    array = _read_policy(mdp, "policy", given, bool(by_stage))
    horizon, own = stages.length if stages else horizon, len(policy_axes(array))
    leading = array.shape[:-own]
    if by_stage is None:
        by_stage = _has_stages(array.shape, leading, mdp.batch_shape, horizon, steps)
    length = leading[-1] if leading else -1
    if by_stage and (length < steps if horizon is None else length != horizon):
        raise ValueError(
            f"policy has shape {array.shape}, but one by stage needs an axis of {horizon or steps} "
            "stages in front of its states; for a batch of policies, pass by_stage=False"
        )
    if stages and not by_stage:  # each stage forbids actions of its own
        shape = (*leading, stages.length, *array.shape[-own:])
        with precision_of(array.dtype):
            xp = namespace(array)
            array, by_stage = xp.broadcast_to(xp.expand_dims(array, -own - 1), shape), True
    return _checked(mdp, stages, "policy", Plan(array, bool(by_stage)))


def _has_stages(
    shape: tuple[int, ...],
    leading: tuple[int, ...],
    batch: tuple[int, ...],
    horizon: int | None,
    steps: int,
) -> bool:
    """Whether the last of a policy's ``leading`` axes is time, if only one reading fits."""

    def fits(axes: tuple[int, ...]) -> bool:
        return all(
            1 in sizes or len({*sizes}) == 1 for sizes in zip(axes[::-1], batch[::-1], strict=False)
        )

    extra = len(leading) > len(batch)
    if horizon is None:
        if not (extra and leading[-1] >= steps and fits(leading[:-1])):
            return False
    elif extra or leading[-1:] != (horizon,) or not fits(leading):
        return extra or leading[-1:] == (horizon,)
    raise ValueError(
        f"policy has shape {shape}, which could be a batch of {leading[-1]} policies or one for "
        f"each of {leading[-1]} stages; pass by_stage=False or by_stage=True"
    )


def _read_policy(mdp: MDP, name: str, given: Any, by_stage: bool) -> Array:
    sizes = model(mdp).num_states, mdp.num_actions
    if isinstance(given, Solution):
        if given.has_stages and not by_stage:
            raise ValueError(
                f"{name} is the solution of a finite horizon, with a policy for each stage; "
                "pass solution.policy[..., stage, :] to follow one of them for ever"
            )
        if given.labels and mdp.labels and given.labels != mdp.labels:
            raise ValueError(
                f"{name} solves a model with other labels; pass solution.to_pandas()['action'] "
                "to match states and actions by label"
            )
        given = given.policy
    array = as_array(name, policy_positions(mdp.labels, *sizes, given, _terminal(mdp)))
    own = len(policy_axes(array))
    if array.shape[-own:] != sizes[:own]:
        raise ValueError(
            f"{name} has dtype {array.dtype} and shape {array.shape}, but must be integer "
            f"actions [..., {sizes[0]}] or float probabilities [..., {sizes[0]}, {sizes[1]}]"
        )
    return array


def _checked(mdp: MDP, stages: Stages | None, name: str, given: Plan) -> Plan:
    by_stage, stochastic = given.by_stage, is_stochastic(given.policy)
    dtype = mdp.dtype if stochastic else np.int32
    if is_traced(given):
        return Plan(typed(given.policy, dtype), by_stage)
    raw = np.asarray(given.policy)
    if stochastic:
        clean, bad = distributions(raw)
        clean = raw if not bad.any() and np.allclose(clean, raw, 1e-6, 0) else clean
        rule = "probabilities must not be negative, and must sum to 1"
    else:
        bad = (raw < 0) | (raw >= mdp.num_actions)
        clean = np.where(bad, 0, raw)
        rule = f"actions are the integers from 0 to {mdp.num_actions - 1}"
    checked = Plan(typed(clean, dtype), by_stage)
    if is_traced(mdp, stages):  # its terminal states are not known, so the solve has to judge
        return Plan(typed(raw, dtype), by_stage) if bad.any() else checked
    if not raw.size:
        return checked
    faults = map_members(_Faults(checked, stages), mdp)
    if is_traced(faults):
        faults = np.where(
            np.expand_dims(_ended(mdp), -2) if by_stage else _ended(mdp), _UNUSED, _ALLOWED
        )
    faults = np.asarray(faults)

    def place(index: tuple[int, ...]) -> tuple[str, str]:
        stage = f"stage {index[-2]}, " if by_stage else ""
        member = describe_member(index[: -1 - by_stage])
        return f"{name}{member}", f"at {stage}state {_state(mdp, index[-1])}"

    if index := first(bad & (faults != _UNUSED)):
        raise ValueError(f"{' '.join(place(index))} is {entry(raw, index, stochastic)}; {rule}")
    if index := first(faults >= 0):
        action = mdp.labels.actions[faults[index]] if mdp.labels else int(faults[index])
        who, where = place(index)
        raise ValueError(f"{who} takes action {action!r} {where}, where it is not feasible")
    return checked


def probabilities(mdp: MDP, policy: Array) -> Array:
    """A checked policy as ``[..., S, A]``."""
    if is_stochastic(policy):
        return policy
    return typed(policy[..., None] == np.arange(mdp.num_actions, dtype=np.int32), mdp.dtype)


_ALLOWED, _UNUSED = -1, -2


@pytree
class _Faults:
    """``[S]``: a forbidden action that the policy takes, `_UNUSED` if terminal, or `_ALLOWED`."""

    plan: Plan
    stages: Stages | None

    def __call__(self, mdp: MDP) -> Array:
        def find(block: Block, policy: Array) -> Array:
            pairs = block.pairs
            if is_stochastic(policy):
                taken = (policy > 0) & (pairs.to_table(block.rewards, -np.inf) == -np.inf)
                found = jnp.where(
                    taken, jnp.arange(pairs.num_actions, dtype=np.int32), _ALLOWED
                ).max(1)
            else:
                forbidden = pairs.choose(block.rewards, policy, -np.inf) == -np.inf
                found = jnp.where(forbidden, policy, _ALLOWED)
            return found if block.terminal is None else jnp.where(block.terminal, _UNUSED, found)

        process = mdp.process()

        def at(time: Array) -> Array:
            own = self.stages.at(time).process() if self.stages else process
            return own.map_blocks(find, self.plan.at(time))

        if not self.plan.by_stage:
            return process.map_blocks(find, self.plan.policy)
        return lax.map(at, jnp.arange(self.plan.length, dtype=np.int32))


def _terminal(mdp: MDP) -> Array | None:
    return on_host(getattr(mdp, "terminal", None))


def _ended(mdp: MDP) -> Array:
    terminal = _terminal(mdp)
    return terminal if isinstance(terminal, np.ndarray) else np.zeros(mdp.num_states, bool)


def _state(mdp: MDP, number: int) -> str:
    return repr(mdp.labels.states[number] if mdp.labels else number)
