"""Checking what callers pass to the solvers."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp.execution import map_members
from jaxdp.execution.options import Options
from jaxdp.models.arrays import Array, as_array, is_traced, precision_of
from jaxdp.models.base import MDP
from jaxdp.models.process import Block
from jaxdp.models.validation import (
    INVALID,
    batch_axes,
    classify_rows,
    common_batch_shape,
    describe_member,
    entry,
    first,
)


class Request:
    """The per-member arguments of one call, and how many trailing axes each has."""

    def __init__(self, mdp: MDP) -> None:
        if not isinstance(mdp, MDP):
            hint = (
                "; jaxdp.stack makes one batch of a list" if isinstance(mdp, list | tuple) else ""
            )
            raise TypeError(f"expected a jaxdp model, not {type(mdp).__name__}{hint}")
        self.mdp = mdp
        self.arguments: dict[str, Array] = {}
        self.ranks: dict[str, int] = {}
        self._batches = {"the model": mdp.batch_shape}

    def add(self, name: str, array: Array, rank: int, dtype: Any) -> None:
        if own := array.shape[: array.ndim - rank]:
            self._batches[name] = own
            common_batch_shape(self._batches)
        if array.dtype != dtype:
            with precision_of(dtype):
                array = array.astype(dtype)
        self.arguments[name], self.ranks[name] = array, rank

    def add_positive(self, name: str, value: Any) -> None:
        array = as_array(name, value)
        if not is_traced(array) and not (array > 0).all():
            raise ValueError(f"{name} must be positive, not {array.min()}")
        self.add(name, array, 0, self.mdp.dtype)

    def add_count(self, name: str, value: Any, least: int) -> None:
        array = as_array(name, value)
        if not is_traced(array):
            array = np.asarray(array)
            if not ((array >= least) & (array == np.floor(array))).all():
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value}")
            array = np.minimum(array, np.float64(np.iinfo(np.int32).max))
        self.add(name, array, 0, np.int32)

    def add_values(self, name: str, value: Any) -> None:
        array = as_array(name, value)
        batch_axes(name, array, "S", (self.mdp.num_states,))
        if not is_traced(array) and (index := first(~np.isfinite(array))):
            where = f"{describe_member(index[:-1])} at state {index[-1]}"
            raise ValueError(f"{name}{where} is {array[index]}; values must be finite")
        self.add(name, array, 1, self.mdp.dtype)

    def add_policy(self, name: str, value: Any) -> None:
        """Integers are actions ``[..., S]``, and floats are probabilities ``[..., S, A]``."""
        array = as_array(name, value)
        rank = 2 if jnp.issubdtype(array.dtype, jnp.floating) else 1
        _check_policy_table(name, array, rank, self.mdp)
        self.add(name, array, rank, self.mdp.dtype if rank == 2 else np.int32)
        if is_traced(self.mdp, array):
            return
        forbidden = map_members(_forbidden_choices, self.mdp, [self.arguments[name]], [rank])
        if not is_traced(forbidden) and (index := first(np.asarray(forbidden) >= 0)):
            raise ValueError(
                f"{name}{describe_member(index[:-1])} takes action {forbidden[index]} "
                f"at state {index[-1]}, where it is not feasible"
            )

    def add_options(self, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"unexpected keyword {unknown.pop()!r}; the shared ones are {known}")
        if options.get("tol") is None:
            self.add("tol", np.array(np.nan, self.mdp.dtype), 0, self.mdp.dtype)
        else:
            self.add_positive("tol", options["tol"])
        if options.get("max_iterations") is None:
            self.add("max_iterations", np.array(10_000_000, np.int32), 0, np.int32)
        else:
            self.add_count("max_iterations", options["max_iterations"], least=1)
        if options.get("initial_values") is not None:
            self.add_values("initial_values", options["initial_values"])


def _check_policy_table(name: str, policy: Array, rank: int, mdp: MDP) -> None:
    sizes = (mdp.num_states, mdp.num_actions)
    if policy.shape[-rank:] != sizes[:rank]:
        raise ValueError(
            f"{name} has dtype {policy.dtype} and shape {policy.shape}, but must be integer "
            f"actions [..., {sizes[0]}] or float probabilities [..., {sizes[0]}, {sizes[1]}]"
        )
    if is_traced(policy):
        return
    policy = np.asarray(policy)
    if rank == 1:
        bad = (policy < 0) | (policy >= mdp.num_actions)
        rule = f"actions are the integers from 0 to {mdp.num_actions - 1}"
    else:
        mass, sound = policy.sum(-1, dtype=np.float64), (policy >= 0).all(-1)
        bad = classify_rows(mass, sound, mdp.num_actions, False, policy.dtype) == INVALID
        rule = "probabilities must not be negative, and must sum to 1"
    if index := first(bad):
        where = f"{describe_member(index[:-1])} at state {index[-1]}"
        raise ValueError(f"{name}{where} is {entry(policy, index, rank - 1)}; {rule}")


def _forbidden_choices(mdp: MDP, policy: Array) -> Array:
    """``[S]``: a forbidden action that the policy takes, or -1."""

    def find(block: Block, policy: Array) -> Array:
        actions = jnp.arange(mdp.num_actions, dtype=np.int32)
        taken = policy[:, None] == actions if policy.ndim == 1 else policy > 0
        bad = taken & (block.rewards == -np.inf)
        if block.terminal is not None:
            bad &= ~block.terminal[:, None]
        return jnp.where(bad, actions, -1).max(1)

    return mdp.process().map_blocks(find, policy)
