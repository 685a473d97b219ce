"""Models and policies that change from one stage to the next."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, DType, adopt, namespace, on_cpu, on_host, precision_of
from jaxdp.axes import batch_part, pytree, static
from jaxdp.models.base import MDP
from jaxdp.models.stacking import stack
from jaxdp.transitions.process import is_stochastic


def policy_axes(policy: Array) -> str:
    return "SA" if is_stochastic(policy) else "S"


def row_at(table: Array, time: Array | int) -> Array:
    return lax.dynamic_index_in_dim(table, time, keepdims=False, allow_negative_indices=False)


@pytree
class Plan:
    """A policy, with an axis for time in front of its states if it goes ``by_stage``."""

    policy: Array
    by_stage: bool = static()

    def member_axes(self) -> list[str]:
        return ["?" * self.by_stage + policy_axes(self.policy)]

    @property
    def length(self) -> int:
        """The number of stages, if it has any."""
        return self.policy.shape[-1 - len(policy_axes(self.policy))]

    def at(self, time: Array | int) -> Array:
        return row_at(self.policy, time) if self.by_stage else self.policy


@pytree
class Stages:
    """A model for each stage. What differs has an axis for time, behind its batch axes."""

    arrays: MDP  # only a holder of leaves
    names: tuple[str, ...] = static()
    varies: tuple[bool, ...] = static()
    dtypes: tuple[str, ...] = static()
    length: int = static()

    def member_axes(self) -> list[str]:
        return ["?" * varies + own for varies, own in zip(self.varies, self.names, strict=True)]

    def at(self, time: Array | int, dtype: DType | None = None) -> MDP:
        """One member's model at a stage, widened if ``dtype`` asks for that."""
        leaves, structure = jax.tree.flatten(self.arrays)
        # A solver that retries in float64 casts its arguments, but a model has its own way.
        model = jax.tree.unflatten(
            structure,
            [
                (row_at(leaf, time) if varies else leaf).astype(own)
                for leaf, varies, own in zip(leaves, self.varies, self.dtypes, strict=True)
            ],
        )
        return model.widened() if dtype == np.float64 else model

    def map[T](self, function: Callable[[MDP], T]) -> T:
        times = jnp.arange(self.length, dtype=np.int32)
        return lax.map(lambda time: function(self.at(time)), times)


def read_stages(models: MDP | Sequence[MDP]) -> tuple[MDP, Stages | None]:
    """One model as it is, or the last of a list of them and the whole list."""
    if isinstance(models, MDP):
        return models, None
    if not isinstance(models, list | tuple):
        raise TypeError(
            f"expected a jaxdp model, or a list with one a stage, not {type(models).__name__}"
        )
    stacked = stack(models)
    for time, model in enumerate(models):
        if model.num_states != stacked.num_states:
            raise ValueError(
                f"stage {time} has {model.num_states} states, but another has "
                f"{stacked.num_states}; all stages must share their states"
            )
        if model.labels is not models[0].labels and model.labels != models[0].labels:
            raise ValueError(
                f"stages 0 and {time} have different labels, so one number could mean two states; "
                "build every stage with the same states and actions, in the same order"
            )
    with precision_of(stacked.dtype):
        stacked = stacked.fastest_form() if on_cpu() else stacked
        (leaves, structure), names = jax.tree.flatten(stacked), tuple(stacked.member_axes())
        rank = len(stacked.batch_shape)
        varies = tuple(len(own) == rank for own in map(batch_part, leaves, names))

        def time_last(leaf: Array, varies: bool) -> Array:
            if not varies or rank == 1:
                return leaf
            return adopt(namespace(on_host(leaf)).moveaxis(on_host(leaf), 0, rank - 1))

        arrays = jax.tree.unflatten(structure, map(time_last, leaves, varies))
        dtypes = tuple(leaf.dtype.name for leaf in leaves)
        return stacked[-1], Stages(arrays, names, varies, dtypes, len(models))
