"""Making the traced values that a function model closes over into parameters of it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdp.models.arrays import precision_of, tracing
from jaxdp.models.base import MDP
from jaxdp.models.function import FunctionMDP

# How many integers each function takes before the parameters.
_INDICES = {"step": 2, "feasible": 2, "terminal": 1}


def without_closures(mdp: MDP) -> MDP:
    """An equal model that has all it depends on as leaves, where a derivative rule sees it."""
    if not (isinstance(mdp, FunctionMDP) and tracing()):
        return mdp
    index, types = jax.ShapeDtypeStruct((), np.int32), mdp._member_types()
    functions: dict[str, Any] = {}
    enclosed = {}
    with precision_of(mdp.dtype):
        for name, count in _INDICES.items():
            if (function := getattr(mdp._rule, name)) is not None:
                functions[name], enclosed[name] = _opened(name, function, *[index] * count, types)
    if not (leaves := jax.tree.leaves(enclosed)):
        return mdp
    return mdp._with(
        _params=(mdp._params, enclosed),
        _ranks=(*mdp._ranks, *(leaf.ndim for leaf in leaves)),
        _rule=dataclasses.replace(mdp._rule, **functions),
    )


def _opened(name: str, function: Callable, *types: Any) -> tuple[Callable, list[Any]]:
    converted, enclosed = jax.closure_convert(function, *types)
    dtypes = jax.tree.map(lambda x: x.dtype, (*types, *enclosed))

    def opened(*arguments: Any) -> Any:
        *indices, (params, values) = arguments
        # The traced program has fixed types, but a solver may widen the parameters.
        given = *indices, params, *values[name]
        return converted(*jax.tree.map(lambda x, dtype: x.astype(dtype), given, dtypes))

    # An eager `grad` may hold a Python number, which this makes an array.
    return opened, [value.astype(value.dtype) for value in enclosed]
