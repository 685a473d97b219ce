"""One batch from a list of models."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models.arrays import (
    Array,
    adopt,
    chunks,
    empty,
    in_parallel,
    is_traced,
    namespace,
    on_host,
    precision_of,
)
from jaxdp.models.base import MDP
from jaxdp.models.dense import DenseMDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.process import average_rewards
from jaxdp.models.rows import Overflow
from jaxdp.models.table import REWARD_RANKS, TableMDP
from jaxdp.models.validation import COMPLETE, INVALID, LEAKING, check_fits

# For a field that a model may lack: what its absence means, and what pads it.
_OPTIONAL = {
    "_terminal": (np.False_, True),
    "_feasible": (np.True_, False),
    "_kinds": (COMPLETE, INVALID),
    "_unknown": (np.False_, False),
    "_strays": (np.False_, False),
}


def stack(models: Iterable[MDP]) -> MDP:
    """One model whose first batch axis runs over ``models``.

    Smaller models are padded with terminal states that nothing reaches and with infeasible
    actions, which changes no result. A field that all the models share stays shared. The batch is
    dense if all are dense, a `FunctionMDP` if they differ only in ``params`` and discount, and
    otherwise sparse.
    """
    if isinstance(models, MDP):
        raise ValueError("stack takes a list of models, not one model")
    models = list(models)
    if not models:
        raise ValueError("stack needs at least one model")
    for number, model in enumerate(models):
        if not isinstance(model, MDP):
            raise ValueError(f"item {number} is a {type(model).__name__}, not a model")
        if model.batch_shape != models[0].batch_shape:
            raise ValueError(
                f"model {number} has batch shape {model.batch_shape}, "
                f"but model 0 has {models[0].batch_shape}"
            )
    dtypes = {model.dtype for model in models}
    with precision_of(max(dtypes)):
        forms = {_function_form(model) for model in models}
        if len(forms) == 1 and None not in forms:
            batch = _stack_functions(models)
        else:
            batch = _stack_tables(_in_one_form(models, widen=len(dtypes) > 1))
    # Different names would mean different things by one state number.
    labels = models[0].labels
    shared = all(model.labels is labels or model.labels == labels for model in models)
    return batch._with(
        maybe_undiscounted=any(model.maybe_undiscounted for model in models),
        labels=labels if shared else None,
    )


def _function_form(model: MDP) -> Any:
    if not isinstance(model, FunctionMDP):
        return None
    leaves, structure = jax.tree.flatten(model._member_types())
    return model._rule, structure, tuple(leaves), model.dtype


def _stack_functions(models: Sequence[Any]) -> MDP:
    first = models[0]
    columns = zip(*map(jax.tree.leaves, models), strict=True)
    ranks = first.member_ranks()
    fields = [
        _join(leaves, rank, first.batch_shape, share=place < len(ranks) - 2)
        for place, (leaves, rank) in enumerate(zip(columns, ranks, strict=True))
    ]
    return jax.tree.unflatten(jax.tree.structure(first), fields)


def _in_one_form(models: Sequence[Any], widen: bool) -> list[Any]:
    """Tables of one class, precision and form of rewards."""
    if not all(isinstance(model, DenseMDP) for model in models):
        traced = any(isinstance(model, DenseMDP) and is_traced(model) for model in models)
        models = [model.to_dense() if traced else model.to_sparse() for model in models]
    if widen:
        models = [
            model.replace(rewards=on_host(model._rewards).astype(np.float64))
            if model.dtype == np.float32
            else model
            for model in models
        ]
    form = max((model.reward_per for model in models), key=REWARD_RANKS.__getitem__)
    if form == "transition" and not all(map(_can_pay_by_transition, models)):
        form = "action"
    return [_paying_per(form, model) for model in models]


def _can_pay_by_transition(model: TableMDP) -> bool:
    """The remainder of a leaking row and the entries of an overflow have no place for a reward."""
    if model.reward_per == "transition":
        return True
    kinds = on_host(model._kinds)
    leaks = model.episodic and (is_traced(kinds) or (kinds == LEAKING).any())
    return not leaks and getattr(model, "_overflow", None) is None


def _paying_per(form: str, model: TableMDP) -> TableMDP:
    if model.reward_per == form:
        return model
    rewards, feasible, chances = map(
        on_host, (model._rewards, model._feasible, model._probabilities)
    )
    xp = namespace(rewards, feasible, chances)
    if model.reward_per == "transition":
        with np.errstate(invalid="ignore"):
            if xp is np:
                rewards = (chances * np.where(chances > 0, rewards, 0)).sum(-1)
            else:
                rewards = average_rewards(chances, rewards)[0]
    elif model.reward_per == "state":
        rewards = xp.repeat(rewards[..., None], model.num_actions, -1)
    if form == "transition":
        # An empty row would hide a reward of -inf.
        feasible = (rewards != -np.inf) & (True if feasible is None else feasible)
        rewards = xp.repeat(rewards[..., None], model._table_shape[-1], -1)
    return model._with(_rewards=rewards, _feasible=feasible, reward_per=form)


def _stack_tables(models: Sequence[Any]) -> MDP:
    first, batch = models[0], models[0].batch_shape
    shapes = [model._table_shape[-3:] for model in models]
    largest = tuple(map(max, zip(*shapes, strict=True)))
    episodic = any(model.episodic for model in models)
    more_states, more_actions = (any(s[i] < largest[i] for s in shapes) for i in range(2))
    needed = {
        "_terminal": more_states,
        "_feasible": more_actions,
        "_kinds": more_states or more_actions,
    }

    fields = {}
    for name, rank in {**first._RANKS, "_rewards": REWARD_RANKS[first.reward_per]}.items():
        leaves = [getattr(model, name) for model in models]
        if not needed.get(name) and all(leaf is None for leaf in leaves):
            continue
        if name == "_overflow":
            fields[name] = _join_overflows(leaves, shapes, batch)
            continue
        absent, padding = _OPTIONAL.get(name, (None, 0))
        leaves = [
            np.full(shape[:rank], absent) if leaf is None else leaf
            for leaf, shape in zip(leaves, shapes, strict=True)
        ]
        share = name not in ("_discount", "_complement")
        fields[name] = _join(leaves, rank, batch, padding, share)
    return first._with(**fields, episodic=episodic)


def _join_overflows(
    overflows: Sequence[Overflow | None], shapes: Sequence[tuple[int, ...]], batch: tuple[int, ...]
) -> Overflow:
    present = [extra for extra in overflows if extra is not None]
    count = max(extra.num_segments for extra in present)
    none, no_chances = np.zeros(0, np.int32), np.zeros(0, present[0].probabilities.dtype)
    members = [
        jax.tree.leaves(extra) or [np.zeros(shape[:2], np.int32), none, none, no_chances]
        for extra, shape in zip(overflows, shapes, strict=True)
    ]
    rows, segments, successors, probabilities = zip(*members, strict=True)
    return Overflow(
        _join(rows, 2, batch),
        _join(segments, 1, batch, padding=count - 1),
        _join(successors, 1, batch),
        _join(probabilities, 1, batch),
        count,
    )


def _join(
    leaves: Sequence[Array], rank: int, batch: tuple[int, ...], padding: Any = 0, share: bool = True
) -> Array:
    """Stack along a new first axis, padding each of the last ``rank`` axes to the longest."""
    if share and all(leaf is leaves[0] for leaf in leaves):
        return adopt(leaves[0])
    leaves = list(map(on_host, leaves))
    shapes = {leaf.shape for leaf in leaves}
    sizes = tuple(map(max, zip(*(shape[len(shape) - rank :] for shape in shapes), strict=True)))
    own = np.broadcast_shapes((1,) * len(batch), *(shape[: len(shape) - rank] for shape in shapes))

    def corner(leaf: Array) -> tuple[Any, ...]:
        return (..., *map(slice, leaf.shape[leaf.ndim - rank :]))

    dtype, shape = leaves[0].dtype, (*own, *sizes)
    check_fits("the batch", len(leaves) * math.prod(shape) * dtype.itemsize)
    if namespace(*leaves) is jnp:
        return jnp.stack([jnp.full(shape, padding, dtype).at[corner(x)].set(x) for x in leaves])
    joined = empty((len(leaves), *shape), dtype)

    def work(part: slice) -> None:
        if shapes == {shape}:
            joined[part] = leaves[part]
            return
        joined[part] = padding
        for number in range(part.start, part.stop):
            joined[number, *corner(leaves[number])] = leaves[number]

    in_parallel(work, chunks(len(leaves), math.prod(shape)))
    return adopt(joined)
