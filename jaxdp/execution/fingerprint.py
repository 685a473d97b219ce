"""Recognising the same job in another process."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdp.execution.batch import Batch
from jaxdp.models.arrays import in_parallel, precision_of
from jaxdp.models.base import MDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.snapshot import original_if_unchanged
from jaxdp.models.table import TableMDP

_PIECE_BYTES = 1 << 22


def fingerprint(*things: Any) -> str:
    """A digest of pytrees of concrete models, arrays and other values, which count by ``repr``.

    A model's functions count by what they compute, constants that they close over included.
    """
    leaves, structure = jax.tree.flatten(things)
    digest = hashlib.sha256(_text(structure))
    for leaf in leaves:
        if hasattr(leaf, "dtype") and leaf.dtype != object:
            digest.update(_text((leaf.shape, leaf.dtype)))
            digest.update(b"".join(in_parallel(_digest, _pieces(np.asarray(leaf)))))
        else:
            digest.update(_text(leaf.tolist() if isinstance(leaf, np.ndarray) else leaf))
    for thing in jax.tree.leaves(things, lambda x: isinstance(x, MDP)):
        if isinstance(thing, MDP) and not isinstance(thing, TableMDP):
            digest.update(_program(thing))
    return digest.hexdigest()


def _text(thing: Any) -> bytes:
    # Addresses differ from process to process.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(thing)).encode() + b"\0"


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return (flat[start : start + _PIECE_BYTES] for start in range(0, flat.size, _PIECE_BYTES))


def _digest(piece: np.ndarray) -> bytes:
    return hashlib.sha256(piece.data).digest()


def _program(mdp: MDP) -> bytes:
    def rows(batch: Batch, index: jax.Array) -> Any:
        return batch.member(index[0])[0].process().block(index)

    with precision_of(mdp.dtype):
        if isinstance(mdp, FunctionMDP):
            # Stored digests are of the functions themselves, and of blocks of this size.
            names = "step", "terminal", "feasible"
            functions = {name: original_if_unchanged(getattr(mdp._rule, name)) for name in names}
            rule = dataclasses.replace(mdp._rule, **functions, block_entries=1 << 20)
            mdp = mdp._with(_rule=rule)
        traced = jax.jit(rows).trace(Batch.of(mdp, (), ()), np.zeros(1, np.int32))
        return traced.lower(lowering_platforms=("cpu",)).as_text().encode()
