"""Checking the arguments that set the size of a result."""

import math
import operator
from typing import Any

import numpy as np

from jaxdp.api.arguments import Request
from jaxdp.models.validation import check_fits

_MAX_LENGTH = 2**31 - 2


def static_count(name: str, value: Any, least: int) -> int:
    """A count that sets the shape of a result, and so can be neither traced nor batched."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be one integer, static under jit, not {value!r}") from None
    if isinstance(value, bool) or not least <= count <= _MAX_LENGTH:
        raise ValueError(f"{name} must be an integer from {least} to 2**31 - 2, not {value}")
    return count


def check_rows_fit(what: str, request: Request, rows: int, bytes_each: int) -> None:
    """Refuse a result with ``rows`` entries for each state of each member, if it cannot fit."""
    arguments, ranks, mdp = request.arguments, request.ranks, request.mdp
    batches = [array.shape[: array.ndim - ranks[name]] for name, array in arguments.items()]
    members = math.prod(np.broadcast_shapes(mdp.batch_shape, *batches))
    check_fits(what, members * rows * mdp.num_states * bytes_each)
