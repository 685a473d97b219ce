"""One batch from a list of models."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import (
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
from jaxdp.axes import axis_sizes, batch_part
from jaxdp.models.base import MDP
from jaxdp.models.dense import DenseMDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.table import REWARD_RANKS, TableMDP
from jaxdp.models.validation import COMPLETE, INVALID, check_fits
from jaxdp.transitions.compressed import Compressed
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.listing import Listing, entries_of, store
from jaxdp.transitions.packing import take_columns
from jaxdp.transitions.padded import Padded

# For a field that a model may lack: what its absence means, and what pads it.
_OPTIONAL = {
    "_terminal": (np.False_, True),
    "_feasible": (np.True_, False),
    "_kinds": (COMPLETE, INVALID),
}


def stack(models: Iterable[MDP]) -> MDP:
    """One model whose first batch axis runs over ``models``.

    Smaller models are padded with terminal states that nothing reaches and with infeasible
    actions, which changes no result. A field that all the models share stays shared. The batch is
    dense if all are dense, a `FunctionMDP` if they differ only in ``params`` and discount, and
    otherwise sparse. Models keep their ``then`` if all their arrays have the same shapes; if not,
    it is multiplied out.

    Args:
        models: N models with the same batch shape ``...`` and the same ``minimize``.

    Returns:
        A batch ``[N, ...]`` with as many states and actions as the largest model has. It keeps
        labels only if all the models have the same ones.

    Examples:
        >>> batch = stack([jaxdp.problems.forest(3), jaxdp.problems.forest(5)])
        >>> batch.batch_shape, batch.num_states
        ((2,), 5)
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
        if model.minimize != models[0].minimize:
            raise ValueError(
                f"model {number} and model 0 differ in minimize, which a batch shares; negate the "
                "rewards of some with replace(rewards=-mdp.rewards, minimize=not mdp.minimize)"
            )
        if model.discount_per != models[0].discount_per:
            raise ValueError(
                f"model {number} has discount_per={model.discount_per!r}, but model 0 has "
                f"{models[0].discount_per!r}; give all of them discounts of the same form"
            )
    dtypes = {model.dtype for model in models}
    with precision_of(max(dtypes)):
        forms = {_form(model) for model in models}
        if len(forms) == 1 and None not in forms:
            batch = _stack_alike(models)
        else:
            batch = _stack_tables(_in_one_form(models, widen=len(dtypes) > 1))
    # Different names would mean different things by one state number.
    labels = models[0].labels
    shared = all(model.labels is labels or model.labels == labels for model in models)
    return batch._with(
        maybe_undiscounted=any(model.maybe_undiscounted for model in models),
        labels=labels if shared else None,
    )


def _form(model: MDP) -> Any:
    """For a model that cannot be padded, all but its numbers."""
    if not isinstance(model, FunctionMDP) and model.shocks is None:
        return None
    leaves, structure = jax.tree.flatten(model._with(maybe_undiscounted=False))
    named = zip(leaves, model.member_axes(), strict=True)
    return structure, *((x.shape[x.ndim - len(names) :], x.dtype) for x, names in named)


def _stack_alike(models: Sequence[Any]) -> MDP:
    first = models[0]
    # Each model has its own copy of `then`, but equal matrices are to be shared.
    matrices = set(map(id, jax.tree.leaves(first.shocks)))
    columns = (
        [leaves[0]] * len(leaves) if id(leaves[0]) in matrices and _are_equal(leaves) else leaves
        for leaves in zip(*map(jax.tree.leaves, models), strict=True)
    )
    ranks = [*map(len, first.member_axes())]
    fields = [
        _join(
            leaves,
            leaves[0].shape[leaves[0].ndim - rank :],
            first.batch_shape,
            share=place < len(ranks) - 2,
        )
        for place, (leaves, rank) in enumerate(zip(columns, ranks, strict=True))
    ]
    return jax.tree.unflatten(jax.tree.structure(first), fields)


def _are_equal(leaves: Sequence[Array]) -> bool:
    return not is_traced(leaves) and all(np.array_equal(leaves[0], x) for x in leaves[1:])


def _in_one_form(models: Sequence[Any], widen: bool) -> list[Any]:
    """Tables of one class, precision and form of rewards."""
    models = [model if model.shocks is None else model.to_dense() for model in models]
    if not all(isinstance(model, DenseMDP) for model in models):
        traced = any(isinstance(model, DenseMDP) and is_traced(model) for model in models)
        models = [model.to_dense() if traced else model.to_sparse() for model in models]
    elif any(m._transitions.entry_axes == "SAT" or m.reward_per == "transition" for m in models):
        models = [model.to_dense() for model in models]
    if widen:
        models = [
            model.replace(
                rewards=on_host(model.rewards).astype(np.float64),
                ending_rewards=model.ending_rewards,
            )
            if model.dtype == np.float32
            else model
            for model in models
        ]
    form = max((model.reward_per for model in models), key=REWARD_RANKS.__getitem__)
    return [_paying_per(form, model) for model in models]


def _paying_per(form: str, model: TableMDP) -> TableMDP:
    if model.reward_per == form:
        return model
    rewards, feasible, storage = (
        on_host(model.rewards),
        on_host(model._feasible),
        model._transitions,
    )
    xp = namespace(rewards, feasible)
    if model.reward_per == "state":
        rewards = xp.repeat(rewards[..., None], model.num_actions, -1)
    rewards = storage.pairs.from_table(rewards)
    if form != "transition":
        return model._with(_rewards=adopt(rewards), reward_per=form)
    # An empty row would hide a reward that forbids the action.
    feasible = ~xp.isinf(rewards) & (True if feasible is None else feasible)
    if model.episodic:
        model = model._with(_ending_rewards=xp.where(xp.isinf(rewards), 0, rewards))
    if isinstance(storage, Compressed):
        rewards = rewards.reshape(*batch_part(rewards, storage.pairs.names), -1)
        if storage.owners is not None:
            rewards = take_columns(rewards, on_host(storage.owners))
    rewards = xp.repeat(rewards[..., None], storage.entry_shape[-1], -1)
    return model._with(_rewards=rewards, _feasible=feasible, reward_per=form)


def _stack_tables(models: Sequence[Any]) -> MDP:
    storages = [model._transitions for model in models]
    sizes = tuple(map(max, zip(*{storage.table_shape for storage in storages}, strict=True)))
    if all(storage is storages[0] for storage in storages):
        return _joined(models, storages[0], sizes)
    if any(isinstance(storage, Compressed) for storage in storages):
        return _stack_listings(models, sizes)
    return _joined(models, None, sizes)


def _joined(models: Sequence[Any], storage: Any, sizes: tuple[int, ...]) -> Any:
    """The models' fields, each stacked and padded. ``storage`` is theirs, if it is ready."""
    first, batch = models[0], models[0].batch_shape
    lengths = dict(zip("SAK", sizes, strict=True), T=sizes[0])
    if storage is None:
        form: Any = Dense if isinstance(first._transitions, Dense) else Padded
        columns = zip(*(jax.tree.leaves(model._transitions) for model in models), strict=True)
        shape = tuple(lengths[name] for name in first._transitions.entry_axes)
        storage = form(*(_join(leaves, shape, batch, 0) for leaves in columns))
    else:
        lengths = {**lengths, **axis_sizes(storage)}
    shapes = [model._transitions.table_shape[:2] for model in models]
    more_states, more_actions = (any(s[i] < sizes[i] for s in set(shapes)) for i in range(2))
    needed = {"_terminal": more_states, "_feasible": more_actions}
    needed["_kinds"] = more_states or more_actions

    fields = {}
    for name, names in first._field_axes().items():
        leaves = [model.__dict__[name] for model in models]
        if not needed.get(name) and all(leaf is None for leaf in leaves):
            continue
        absent, padding = _OPTIONAL.get(name, (np.zeros((), first.dtype), 0))
        leaves = [
            np.full(first._transitions.pairs.shape if names == "L" else own[: len(names)], absent)
            if leaf is None
            else leaf
            for leaf, own in zip(leaves, shapes, strict=True)
        ]
        shape, share = tuple(lengths[x] for x in names), name not in ("_discount", "_complement")
        fields[name] = _join(leaves, shape, batch, padding, share=share)
    episodic = any(model.episodic for model in models)
    return first._with(**fields, _transitions=storage, episodic=episodic)


def _stack_listings(models: Sequence[Any], sizes: tuple[int, ...]) -> MDP:
    """Compressed rows are laid out anew, with the pairs that any member has."""
    batch, (states, actions, _) = models[0].batch_shape, sizes
    count, entries = math.prod(batch), []
    by_transition = models[0].reward_per == "transition"
    for number, model in enumerate(models):
        listing = entries_of(model._transitions, model._rewards if by_transition else None, batch)
        pairs, *rest = listing.entries()[: 3 + by_transition]
        member, *pair = np.unravel_index(pairs, (count, *listing.shape[-2:]))
        places = np.ravel_multi_index(
            (number * count + member, *pair), (len(models) * count, states, actions)
        )
        entries.append((places, *rest))
    shape = len(models), *batch, states, actions
    listing = Listing.of_entries(shape, *map(np.concatenate, zip(*entries, strict=True)))
    # The other fields are joined as tables, beside a storage of one entry a row.
    if by_transition:
        models = [m._with(_rewards=np.zeros(m._pairs.shape), reward_per="action") for m in models]
    blank = [np.zeros((m.num_states, m.num_actions, 1), np.int8) for m in models]
    tables = [m._as(SparseMDP, Padded(x, x)) for m, x in zip(models, blank, strict=True)]
    joined = _joined(tables, None, (states, actions, 1))
    columns = (
        None
        if joined._feasible is None
        else np.flatnonzero(np.asarray(joined._feasible).reshape(-1, states * actions).any(0))
    )
    stored, paid, _ = store(listing, columns is None, columns)
    names = (name for name, own in joined._field_axes().items() if own == "SA")
    held = {name: joined.__dict__[name] for name in names if joined.__dict__[name] is not None}
    fields = {name: adopt(stored.pairs.from_table(on_host(x))) for name, x in held.items()}
    if by_transition:
        fields |= {"_rewards": adopt(paid), "reward_per": "transition"}
    return joined._with(**fields, _transitions=stored)


def _corner(leaf: Array, rank: int) -> tuple[Any, ...]:
    return (..., *map(slice, leaf.shape[leaf.ndim - rank :]))


def _join(
    leaves: Sequence[Array],
    sizes: tuple[int, ...],
    batch: tuple[int, ...],
    padding: Any = 0,
    share: bool = True,
) -> Array:
    """Stack along a new first axis, padding the last axes to these ``sizes``."""
    if share and all(leaf is leaves[0] for leaf in leaves):
        return adopt(leaves[0])
    leaves = list(map(on_host, leaves))
    shapes = {leaf.shape for leaf in leaves}
    rank = len(sizes)
    own = np.broadcast_shapes((1,) * len(batch), *(shape[: len(shape) - rank] for shape in shapes))

    dtype, shape = leaves[0].dtype, (*own, *sizes)
    check_fits("the batch", len(leaves) * math.prod(shape) * dtype.itemsize)
    if namespace(*leaves) is jnp:
        return jnp.stack(
            [jnp.full(shape, padding, dtype).at[_corner(x, rank)].set(x) for x in leaves]
        )
    joined = empty((len(leaves), *shape), dtype)

    def work(part: slice) -> None:
        if shapes == {shape}:
            joined[part] = leaves[part]
            return
        joined[part] = padding
        for number in range(part.start, part.stop):
            joined[number, *_corner(leaves[number], rank)] = leaves[number]

    in_parallel(work, chunks(len(leaves), math.prod(shape)))
    return adopt(joined)
