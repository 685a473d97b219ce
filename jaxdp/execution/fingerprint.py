"""Recognising the same job in another process."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdp.models.arrays import in_parallel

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
    return digest.hexdigest()


def _text(thing: Any) -> bytes:
    # Addresses differ from process to process.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(thing)).encode() + b"\0"


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return (flat[start : start + _PIECE_BYTES] for start in range(0, flat.size, _PIECE_BYTES))


def _digest(piece: np.ndarray) -> bytes:
    return hashlib.sha256(piece.data).digest()
