"""Ordering perishable stock: an example of `FunctionMDP`."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models import FunctionMDP, StateGrid
from jaxdp.problems.parameters import Parameter, check_sizes, namespace, real


def perishable_inventory(
    life: int = 2,
    *,
    lead_time: int = 1,
    max_order: int = 10,
    max_demand: int = 100,
    issue: Literal["fifo", "lifo"] = "fifo",
    demand_mean: Parameter = 4.0,
    demand_variation: Parameter = 0.5,
    order_cost: Parameter = 3.0,
    shortage_cost: Parameter = 5.0,
    waste_cost: Parameter = 7.0,
    holding_cost: Parameter = 1.0,
    discount: Parameter = 0.99,
) -> FunctionMDP:
    """One product that keeps for `life` days (De Moor, Gijsbrechts and Boute, 2022).

    Each day: order up to `max_order` units (the action); meet the demand from the oldest stock
    (`"fifo"`) or the freshest (`"lifo"`); discard what has expired; receive the order that is due.
    Demand is a gamma variable with the given mean and coefficient of variation, rounded to the
    nearest integer and capped at `max_demand`. All four costs are per unit.

    The state is a point of `StateGrid((max_order + 1,) * (lead_time - 1 + life))`: the orders on
    their way and then the stock, each from newest to oldest.

    Args:
        life: the number of days for which a unit keeps.
        lead_time: the number of days that an order takes to arrive.
        max_order: the most units in one order.
        max_demand: the largest demand in one day.
        issue: ``"fifo"`` or ``"lifo"``.
        demand_mean: ``[...]``.
        demand_variation: ``[...]``, the demand's standard deviation over its mean.
        order_cost: ``[...]``, for each unit that is ordered.
        shortage_cost: ``[...]``, for each unit of demand that is not met.
        waste_cost: ``[...]``, for each unit that expires.
        holding_cost: ``[...]``, for each unit that is kept overnight.
        discount: ``[...]``, from 0 to 1.

    Returns:
        A function model with ``max_order + 1`` actions, whose rewards are minus the costs.

    Examples:
        >>> perishable_inventory(life=2)
        FunctionMDP(states=121, actions=11, discount=0.99, float64)
    """
    check_sizes(1, life=life, lead_time=lead_time, max_order=max_order, max_demand=max_demand)
    if issue not in ("fifo", "lifo"):
        raise ValueError(f"issue must be 'fifo' or 'lifo', not {issue!r}")
    params = {
        "demand": _demand_probabilities(demand_mean, demand_variation, max_demand),
        "order_cost": real("order_cost", order_cost),
        "shortage_cost": real("shortage_cost", shortage_cost),
        "waste_cost": real("waste_cost", waste_cost),
        "holding_cost": real("holding_cost", holding_cost),
    }
    step = _make_step(life, lead_time, max_order, issue)
    num_states = (max_order + 1) ** (lead_time - 1 + life)
    batch_axes = {name: leaf.ndim - (name == "demand") for name, leaf in params.items()}
    return FunctionMDP(step, num_states, max_order + 1, discount, params, batch_axes=batch_axes)


def _make_step(life: int, lead_time: int, max_order: int, issue: str) -> Callable:
    grid = StateGrid((max_order + 1,) * (lead_time - 1 + life))

    def step(state: jax.Array, order: jax.Array, params: dict) -> tuple[jax.Array, ...]:
        # Python lists with one entry for each age keep all of this elementwise over the demands,
        # so that XLA fuses it into one loop. A scan or a stack over ages would be written out.
        units = list(grid.coordinates(state))
        on_the_way, stock = units[: lead_time - 1], units[lead_time - 1 :]

        unmet = jnp.arange(params["demand"].shape[-1], dtype=jnp.int32)
        for age in reversed(range(life)) if issue == "fifo" else range(life):
            sold = jnp.minimum(stock[age], unmet)
            stock[age], unmet = stock[age] - sold, unmet - sold
        *kept, expired = stock

        cost = (
            params["order_cost"] * order
            + params["shortage_cost"] * unmet
            + params["waste_cost"] * expired
            + params["holding_cost"] * sum(kept)
        )
        successors = grid.index((order, *on_the_way, *kept))
        return jnp.broadcast_to(successors, unmet.shape), params["demand"], -cost

    return step


def _demand_probabilities(mean: Parameter, variation: Parameter, max_demand: int) -> Any:
    """`[..., max_demand + 1]`; the last entry holds the whole tail."""
    import scipy.special  # slow to import

    positive = float(np.finfo(np.float32).tiny)
    mean = real("demand_mean", mean, 1, low=positive)
    shape = real("demand_variation", variation, 1, low=positive) ** -2
    xp = namespace(mean, shape)
    special = scipy.special if xp is np else jax.scipy.special
    # Differences of the upper tail stay accurate, and never negative, where it is tiny.
    above = special.gammaincc(shape, (np.arange(max_demand) + 0.5) * shape / mean)
    return -xp.diff(above, prepend=1.0, append=0.0)
