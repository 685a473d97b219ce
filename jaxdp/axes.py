"""Dataclasses that are pytrees, and whose fields name the axes that one batch member has.

Any further leading axes of a field are batch axes. That is all that batching, padding and
sharding need to know about a storage or an algorithm. The letters are:

    S  states             A  actions          K  outcomes of an action
    T  successor states   L  listed pairs     E  groups of entries      ?  anything else
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax
import numpy as np

from jaxdp.arrays import PyTree


def axes(names: str | Callable[[Any], str], **options: Any) -> Any:
    """A field of arrays with these trailing axes, or with those that a function names for it."""
    return dataclasses.field(metadata={"axes": names}, **options)


def static(**options: Any) -> Any:
    """A field that is no array, and whose every value has a compiled program of its own."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(axes, static))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX can trace."""
    cls = dataclasses.dataclass(frozen=True, eq=False)(cls)
    arrays = [name for name, _ in _array_fields(cls)]  # type: ignore[arg-type]
    fixed = [field.name for field in dataclasses.fields(cls) if field.name not in arrays]  # type: ignore[arg-type]
    keys = [*map(jax.tree_util.GetAttrKey, arrays)]

    def flatten(node: T) -> tuple[list[Any], tuple]:
        fields = node.__dict__
        return [fields[name] for name in arrays], (cls, *[fields[name] for name in fixed])

    def with_keys(node: T) -> tuple[list[Any], tuple]:
        children, others = flatten(node)
        return list(zip(keys, children, strict=True)), others

    def unflatten(others: tuple, children: Any) -> T:
        node = object.__new__(cls)
        node.__dict__.update(zip(arrays + fixed, (*children, *others[1:]), strict=True))
        return node

    # Not `register_dataclass`: its trees are equal if their fields are, whatever their classes.
    jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)
    return cls


@functools.cache
def _array_fields(cls: Any) -> list[tuple[str, Any]]:
    fields = (field for field in dataclasses.fields(cls) if not field.metadata.get("static"))
    return [(field.name, field.metadata.get("axes", "")) for field in fields]


def member_axes(tree: PyTree, names: Any = "") -> list[str]:
    """For each leaf of ``tree``, the axes of one member. ``names`` are those of a bare array."""
    if tree is None:
        return []
    if hasattr(tree, "shape") and not dataclasses.is_dataclass(tree):
        return [names if isinstance(names, str) else names(tree)]
    if hasattr(tree, "member_axes"):
        return tree.member_axes()
    if dataclasses.is_dataclass(tree):
        fields = _array_fields(type(tree))  # type: ignore[arg-type]
        return [each for name, own in fields for each in member_axes(getattr(tree, name), own)]
    parts = tree if isinstance(tree, list | tuple) else jax.tree.leaves(tree)
    return [each for part in parts for each in member_axes(part, names)]


def axis_sizes(tree: PyTree) -> dict[str, int]:
    """The length of each named axis."""
    named = zip(jax.tree.leaves(tree), member_axes(tree), strict=True)
    return {
        name: size
        for leaf, names in named
        for name, size in zip(names[::-1], leaf.shape[::-1], strict=False)
    }


def batch_part(leaf: Any, names: str) -> tuple[int, ...]:
    """The batch axes of a leaf."""
    return leaf.shape[: len(leaf.shape) - len(names)]


def common_batch_shape(batches: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    distinct = set(batches.values()) - {()}
    try:
        shape = np.broadcast_shapes(*distinct) if len(distinct) > 1 else max(distinct, default=())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in batches.items() if shape)
        raise ValueError(f"the batch axes do not broadcast: {listed}") from None
    if 0 in shape:
        raise ValueError(f"the batch is empty: its shape is {shape}")
    return shape
