"""Checking what callers pass beside a model. Each function returns what the algorithms take."""

import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, ArrayLike, as_array, is_traced, on_host, precision_of
from jaxdp.axes import axes, pytree
from jaxdp.loop import Settings
from jaxdp.models.base import MDP
from jaxdp.models.labels import policy_positions, values_positions
from jaxdp.models.normalise import distributions
from jaxdp.models.validation import batch_axes, check_fits, describe_member, entry, first
from jaxdp.runtime.batch import Batch
from jaxdp.runtime.members import map_members
from jaxdp.runtime.options import Options
from jaxdp.solution import Solution
from jaxdp.transitions.process import Block, is_stochastic

_MAX_LENGTH = 2**31 - 2


def model(mdp: Any) -> MDP:
    if not isinstance(mdp, MDP):
        hint = "; jaxdp.stack makes one batch of a list" if isinstance(mdp, list | tuple) else ""
        raise TypeError(f"expected a jaxdp model, not {type(mdp).__name__}{hint}")
    return mdp


def typed(array: Array, dtype: Any) -> Array:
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


def check_rows_fit(what: str, mdp: MDP, task: Any, rows: int, bytes_each: int) -> None:
    """Refuse a result with ``rows`` entries for each state of each member, if it cannot fit."""
    check_fits(what, math.prod(Batch.of(mdp, task).shape) * rows * mdp.num_states * bytes_each)


def values(mdp: MDP, name: str, given: Any) -> Array:
    """``[..., S]``, negated if they are costs."""
    given = values_positions(model(mdp).labels, mdp.num_states, given, _terminal(mdp))
    array = as_array(name, given)
    batch_axes(name, array, "S", (mdp.num_states,))
    if not is_traced(array) and (index := first(~np.isfinite(array))):
        where = f"{describe_member(index[:-1])} at state {_state(mdp, index[-1])}"
        raise ValueError(f"{name}{where} is {array[index]}; values must be finite")
    return mdp.signed(typed(array, mdp.dtype))


def settings(mdp: MDP, options: Options) -> Settings:
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"unexpected keyword {unknown.pop()!r}; the shared ones are {known}")
    tol, limit, start = map(options.get, ("tol", "max_iterations", "initial_values"))
    return Settings(
        np.array(np.nan, model(mdp).dtype) if tol is None else positive(mdp, "tol", tol),
        np.array(10_000_000, np.int32) if limit is None else count("max_iterations", limit, 1),
        None if start is None else values(mdp, "initial_values", start),
    )


def policy_axes(policy: Array) -> str:
    return "SA" if is_stochastic(policy) else "S"


def policy(mdp: MDP, name: str, given: Any, by_stage: bool = False) -> Array:
    """Integers are actions ``[..., S]``, and floats are probabilities ``[..., S, A]``.

    A `Solution` gives its policy, and a Series or dictionary goes by label.
    """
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
    stochastic = is_stochastic(array)
    if array.shape[-1 - stochastic :] != sizes[: 1 + stochastic]:
        raise ValueError(
            f"{name} has dtype {array.dtype} and shape {array.shape}, but must be integer "
            f"actions [..., {sizes[0]}] or float probabilities [..., {sizes[0]}, {sizes[1]}]"
        )
    dtype = mdp.dtype if stochastic else np.int32
    if is_traced(array):
        return typed(array, dtype)
    raw = np.asarray(array)
    if stochastic:
        clean, bad = distributions(raw)
        clean = raw if not bad.any() and np.allclose(clean, raw, 1e-6, 0) else clean
        rule = "probabilities must not be negative, and must sum to 1"
    else:
        bad = (raw < 0) | (raw >= mdp.num_actions)
        clean = np.where(bad, 0, raw)
        rule = f"actions are the integers from 0 to {mdp.num_actions - 1}"
    clean = typed(clean, dtype)
    if is_traced(mdp):  # its terminal states are not known, so the solve itself has to judge
        return typed(raw, dtype) if bad.any() else clean
    if by_stage:  # the stages are checked as members, so they go in front of the batch's axes
        staged = np.moveaxis(clean, -2 - stochastic, 0)
        padding = (1,) * max(0, len(mdp.batch_shape) + 2 + stochastic - clean.ndim)
        faults = map_members(_Faults(staged.reshape(len(staged), *padding, *staged.shape[1:])), mdp)
        faults = faults if is_traced(faults) else np.moveaxis(np.asarray(faults), 0, -2)
    else:
        faults = map_members(_Faults(clean), mdp)
    if is_traced(faults):
        faults = np.where(_ended(mdp), _UNUSED, _ALLOWED)
    faults = np.asarray(faults)
    if index := first(bad & (faults != _UNUSED)):
        where = f"{describe_member(index[:-1])} at state {_state(mdp, index[-1])}"
        raise ValueError(f"{name}{where} is {entry(raw, index, stochastic)}; {rule}")
    if index := first(faults >= 0):
        action = mdp.labels.actions[faults[index]] if mdp.labels else int(faults[index])
        raise ValueError(
            f"{name}{describe_member(index[:-1])} takes action {action!r} "
            f"at state {_state(mdp, index[-1])}, where it is not feasible"
        )
    return clean


_ALLOWED, _UNUSED = -1, -2


@pytree
class _Faults:
    """``[S]``: a forbidden action that the policy takes, `_UNUSED` if terminal, or `_ALLOWED`."""

    policy: Array = axes(policy_axes)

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

        return mdp.process().map_blocks(find, self.policy)


def _terminal(mdp: MDP) -> Array | None:
    return on_host(getattr(mdp, "terminal", None))


def _ended(mdp: MDP) -> Any:
    return False if (terminal := _terminal(mdp)) is None else terminal


def _state(mdp: MDP, number: int) -> str:
    return repr(mdp.labels.states[number] if mdp.labels else number)
