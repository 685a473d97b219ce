"""The compiled programs that run a function of one member over several.

Each calls ``function(mdp, *arguments, *rows, *shared)``: ``rows`` have one entry for each member
that is run, and ``shared`` are the same for all.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.execution.batch import Batch
from jaxdp.models.arrays import Array
from jaxdp.models.reductions import as_one_kernel

_jit = functools.partial(jax.jit, static_argnums=0)
# A group has this many members only if fetching and storing each costs a third of solving it. One
# kernel for the whole group saves that, but takes longer to compile.
_TINY_MEMBERS = 1024


@dataclasses.dataclass(frozen=True)
class OneKernel:
    """``function`` as one CPU kernel."""

    function: Callable

    def __call__(self, *operands: Any) -> Any:
        return as_one_kernel(self.function)(*operands)


@_jit
def alone(function: Callable, batch: Batch, rows: tuple = (), shared: tuple = ()) -> Any:
    """A batch without batch axes; nor have ``rows`` and the results."""
    return function(*batch.operands, *rows, *shared)


@functools.partial(jax.jit, static_argnums=(0, 2))
def together(
    function: Callable, batch: Batch, size: int, rows: tuple = (), shared: tuple = ()
) -> Any:
    """``vmap`` over one batch axis: all members take each step, until the slowest has ended."""

    def member(leaves: list[Array], rows: tuple) -> Any:
        return function(*batch.structure.unflatten(leaves), *rows, *shared)

    axes = [0 if own else None for own in batch.own_shapes]
    return jax.vmap(member, (axes, 0), axis_size=size)(batch.leaves, rows)


# Every core has a group of its own already, so sharing an operation among threads only costs.
@_jit(compiler_options={"xla_disable_hlo_passes": "cpu-parallel-task-assigner"})
def in_turn(
    function: Callable,
    batch: Batch,
    members: Array,
    count: Array,
    rows: tuple = (),
    shared: tuple = (),
) -> Any:
    """The first ``count`` members one after another, so that each stays in cache until it ends."""
    whole = isinstance(function, OneKernel) and len(members) >= _TINY_MEMBERS
    if isinstance(function, OneKernel) and whole:
        function = function.function
    join: Callable = as_one_kernel if whole else lambda part: part

    @jax.jit
    def run(slot: Array) -> Any:
        def row(x: Array) -> Array:
            return lax.dynamic_index_in_dim(x, slot, keepdims=False, allow_negative_indices=False)

        return function(*batch.member(row(members)), *jax.tree.map(row, rows), *shared)

    def store(slot: Array, results: Any) -> Any:
        write = functools.partial(
            lax.dynamic_update_index_in_dim, index=slot, axis=0, allow_negative_indices=False
        )
        return jax.tree.map(write, results, join(run)(slot))

    shapes = jax.eval_shape(run, count)
    blank = jax.tree.map(lambda x: jnp.zeros((len(members), *x.shape), x.dtype), shapes)
    # JAX 0.12 makes one kernel of the loop only if its body is one already, and 0.10 only if asked.
    return join(functools.partial(lax.fori_loop, np.int32(0), count, store))(blank)


def nested(function: Callable, batch: Batch, vectorised: bool) -> Any:
    """All members, by one ``vmap`` or loop for each batch axis.

    Its transpose costs what it does. Picking members by number would add a whole leaf's cotangent
    for each of them.
    """
    if not batch.shape:
        return function(*batch.operands)
    (size, *others), varying, shared = batch.shape, {}, {}
    for place, (leaf, own) in enumerate(zip(batch.leaves, batch.own_shapes, strict=True)):
        if len(own) > len(others) and own[0] == size:
            varying[place] = leaf
        else:
            shared[place] = leaf[0] if len(own) > len(others) else leaf

    def inner(own: dict[int, Array]) -> Any:
        leaves = [leaf for _, leaf in sorted((shared | own).items())]
        return nested(function, batch.with_leaves(leaves), vectorised)

    if vectorised:
        return jax.vmap(inner)(varying)
    return lax.map(jax.checkpoint(inner, prevent_cse=False), varying)
