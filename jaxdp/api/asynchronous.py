"""Value iteration that updates some states before others."""

from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np

from jaxdp.api.arguments import Request
from jaxdp.api.running import run
from jaxdp.api.sizes import static_count
from jaxdp.api.sweeping import sweeping, with_history
from jaxdp.execution.options import Options
from jaxdp.models.arrays import Array, as_array, is_traced
from jaxdp.models.base import MDP
from jaxdp.models.validation import batch_axes, describe_member, first
from jaxdp.solvers.in_place import InPlaceSweep
from jaxdp.solvers.real_time import RealTime, UndiscountedRealTime
from jaxdp.solvers.solution import Solution
from jaxdp.solvers.undiscounted import for_any_discount


def _states(name: str, value: Any, num_states: int) -> Array:
    states = as_array(name, value)
    if not states.size or not jnp.issubdtype(states.dtype, jnp.integer):
        raise ValueError(f"{name} must hold state numbers, not {states.size} of {states.dtype}")
    states = states.reshape(states.shape or 1)
    if not is_traced(states) and (index := first((states < 0) | (states >= num_states))):
        raise ValueError(
            f"{name}{describe_member(index[:-1])} holds {states[index]}, "
            f"but states are the integers from 0 to {num_states - 1}"
        )
    return states


def _add_order(request: Request, value: Any) -> None:
    num_states = request.mdp.num_states
    order = _states("order", value, num_states)
    batch_axes("order", order, "S", (num_states,))
    if not is_traced(order):
        listed = np.zeros(order.shape, bool)
        np.put_along_axis(listed, np.asarray(order), True, -1)
        if index := first(~listed):
            raise ValueError(
                f"order{describe_member(index[:-1])} leaves out state {index[-1]}; "
                "it must list every state once"
            )
    request.add("order", order, 1, np.int32)


def async_value_iteration(
    mdp: MDP,
    order: Any = None,
    *,
    block_size: int = 1,
    start: Any = None,
    seed: Any = 0,
    theta: Any = None,
    history: int | None = None,
    **options: Unpack[Options],
) -> Solution:
    """Value iteration in place, for values ``[..., S]`` and a policy ``[..., S]``.

    Args:
        mdp: The model.
        order: The order of each sweep: ascending by default, a permutation ``[..., S]``,
            ``"random"`` for a new one each time, or ``"prioritised"`` for the largest Bellman
            error first.
        block_size: How many states are backed up at once. 1 is exact Gauss-Seidel.
        start: A state, or states ``[..., n]``, from which to follow greedy trajectories instead
            of sweeping (real-time dynamic programming). ``tol`` then applies to the states that
            the policy can reach from these. ``error_bound`` still covers all states, so it stays
            large if some were never reached.
        seed: ``[...]``, for random orders and trajectories.
        theta: The textbook rule for sweeps, as in `value_iteration`.
        history: Keep the iterates of this many sweeps, as in `value_iteration`.
        **options: See `Options`.
    """
    request = Request(mdp)
    request.add_count("seed", seed, least=0)
    block_size = static_count("block_size", block_size, least=1)
    if start is not None:
        if block_size != 1 or any(x is not None for x in (order, theta, history)):
            raise ValueError(
                "start follows trajectories; order, block_size, theta and history apply to sweeps"
            )
        request.add("start", _states("start", start, mdp.num_states), 1, np.int32)
        return run(for_any_discount(RealTime(), mdp, UndiscountedRealTime()), request, options)

    if isinstance(order, str):
        if order not in ("random", "prioritised"):
            raise ValueError(f"order must be states, 'random' or 'prioritised', not {order!r}")
    elif order is not None:
        _add_order(request, order)
    sweep = InPlaceSweep(order if isinstance(order, str) else "given", block_size)
    algorithm = with_history(sweeping(request, theta, options, sweep), request, history, sweep)
    return run(algorithm, request, options)
