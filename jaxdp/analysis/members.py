"""Running a function of one member over everything that a call was given."""

import functools
from collections.abc import Callable
from typing import Any

from jaxdp.api.arguments import Request
from jaxdp.execution.batch import Batch
from jaxdp.execution.members import absorbing_vmap, as_returned, over_batch
from jaxdp.models.arrays import precision_of


def batch_of(request: Request) -> Batch:
    return Batch.of(request.mdp, [request.arguments], [request.ranks])


def for_each_member(function: Callable, request: Request) -> Any:
    """``function(member, arguments)``, with the batch's axes.

    Unlike `map_members` it absorbs a caller's ``vmap``, which could not batch float64 steps while
    JAX's x64 flag is off.
    """
    with precision_of(request.mdp.dtype):
        results = absorbing_vmap(functools.partial(over_batch, function), batch_of(request))
    return as_returned(results)
