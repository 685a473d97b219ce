"""Checking a batch that was built by tracing, which skips what a plain call would refuse."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.bellman.backup import backup
from jaxdp.execution import map_members
from jaxdp.models.arrays import Array
from jaxdp.models.base import MDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.snapshot import original
from jaxdp.sweeps.chunks import Piece


def validated(mdp: MDP, discount: np.ndarray, members: np.ndarray) -> Piece:
    """The sound members, checked and stored as a model built from concrete arrays would be."""
    try:
        return Piece(_rebuilt(mdp, discount), members)
    except ValueError:
        sound = np.flatnonzero(map_members(_is_sound, mdp))
        if not sound.size:
            raise
        # Repeats keep the batch's size, and so its compiled program.
        kept = np.unravel_index(np.resize(sound, members.size), members.shape)
        return Piece(_rebuilt(mdp[kept], discount[kept]), members[kept])


def _rebuilt(mdp: MDP, discount: np.ndarray) -> MDP:
    # Replacing also refuses the invalid rows that tracing zeroed, which could pass as episodic.
    arguments = mdp.replace(discount=discount).arguments()
    # Tracing folds constants, so a snapshot taken then would not equal a plain model's.
    arguments = {name: original(argument) for name, argument in arguments.items()}
    return type(mdp)(**arguments).with_labels(mdp.labels)


def _is_sound(mdp: MDP) -> Array:
    process = mdp.process()
    return jnp.isfinite(backup(process, None)).all() & jnp.isfinite(process.constants.discount)


def agree(vectorised: MDP, plain: MDP) -> bool:
    """Whether two models are the same but for the last bits."""
    if isinstance(plain, FunctionMDP) and not isinstance(vectorised, FunctionMDP):
        plain = plain.to_sparse()
    if (type(vectorised), vectorised.dtype) != (type(plain), plain.dtype):
        return False
    (ours, structure), (theirs, plain_structure) = (
        jax.tree.flatten((mdp.arguments(), np.asarray(mdp._complement), mdp.labels or ()))
        for mdp in (vectorised, plain)
    )
    unit = 16 * float(np.finfo(plain.dtype).eps)

    def close(a: Any, b: Any) -> bool:
        if not hasattr(b, "dtype"):
            return bool(a == b)
        a, b = np.asarray(a), np.asarray(b)
        if a.shape != b.shape or np.array_equal(a, b):
            return a.shape == b.shape
        if b.dtype.kind != "f":
            return False
        # The typical size forgives cancellation; the largest would hide all beside a penalty.
        typical = np.median(np.concatenate([abs(b[np.isfinite(b) & (b != 0)]), [0.0]]))
        return np.allclose(a, b, rtol=unit, atol=unit * typical, equal_nan=True)

    return operator.eq(structure, plain_structure) and all(map(close, ours, theirs))
