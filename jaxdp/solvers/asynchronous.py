"""Value iteration that updates some states before others."""

from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, as_array, is_traced
from jaxdp.loop import Algorithm
from jaxdp.models.base import MDP
from jaxdp.models.labels import start_positions
from jaxdp.models.validation import batch_axes, describe_member, first
from jaxdp.runtime.options import Options
from jaxdp.solution import Solution
from jaxdp.solvers import arguments
from jaxdp.solvers.in_place import InPlaceIteration, InPlaceSweep
from jaxdp.solvers.real_time import RealTime
from jaxdp.solvers.run import run
from jaxdp.solvers.wrappers import with_history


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
    return arguments.typed(states, np.int32)


def _order(value: Any, num_states: int) -> Array:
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
    return order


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
    """Repeat v(s) ← max_a (r + γ P v)(s) in place, so that each state sees the newest values.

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

    Returns:
        ``values[..., S]`` within ``error_bound[...]`` of v*, and a ``policy[..., S]`` that loses
        at most twice that.

    Examples:
        >>> async_value_iteration(jaxdp.problems.forest(), order=[2, 1, 0]).values.round(3)
        array([26.244, 29.484, 33.484])
    """
    size, seed = arguments.model(mdp).num_states, arguments.count("seed", seed, least=0)
    block_size = arguments.static_count("block_size", block_size, least=1)
    if start is not None:
        if block_size != 1 or any(x is not None for x in (order, theta, history)):
            raise ValueError(
                "start follows trajectories; order, block_size, theta and history apply to sweeps"
            )
        start = _states("start", start_positions(mdp.labels, size, start), size)
        return run(mdp, RealTime(start, seed), options)

    if not isinstance(order, str):
        sweep = InPlaceSweep(None if order is None else _order(order, size), seed, None, block_size)
    elif order in ("random", "prioritised"):
        sweep = InPlaceSweep(None, seed, order, block_size)
    else:
        raise ValueError(f"order must be states, 'random' or 'prioritised', not {order!r}")
    algorithm: Algorithm = InPlaceIteration(sweep, arguments.theta(mdp, theta, options))
    if history is not None:
        algorithm = with_history(mdp, algorithm, history, sweep)
    return run(mdp, algorithm, options)
