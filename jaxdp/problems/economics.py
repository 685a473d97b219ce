"""Economists' models, in which a choice is followed by a shock: examples of ``then``."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models import FunctionMDP, Kronecker, SparseMDP
from jaxdp.problems.parameters import Parameter, check_sizes, namespace, probability, real

_POSITIVE = float(np.finfo(np.float32).tiny)


def savings(
    num_wealth: int = 150,
    num_incomes: int = 7,
    *,
    interest: Parameter = 0.01,
    wage: Parameter = 1.0,
    risk_aversion: Parameter = 2,
    min_wealth: Parameter = 0.01,
    max_wealth: Parameter = 5.0,
    persistence: Parameter = 0.9,
    volatility: Parameter = 0.1,
    discount: Parameter = 0.98,
) -> FunctionMDP:
    """A household with an uncertain income chooses how much wealth to carry forward.

    The state is `wealth * num_incomes + income`, and the action is the next wealth level. The
    levels are evenly spaced from `min_wealth` to `max_wealth`. The household consumes
    c = (1 + interest) · wealth + wage · income − next wealth, which must be positive, and enjoys
    c^(1 − σ) / (1 − σ) for the `risk_aversion` σ, or log c if σ = 1. An integer σ is compiled
    into the model, which is several times faster than a float.

    The logarithm of income follows an autoregression with the given `persistence` and shocks of
    standard deviation `volatility`, discretised by Tauchen's method. The model's
    `params["wealth"]` and `params["income"]` hold the two grids.

    Args:
        num_wealth, num_incomes: The sizes of the two grids.
        interest, wage, risk_aversion: ``[...]``, as above.
        min_wealth, max_wealth: ``[...]``, the ends of the wealth grid.
        persistence, volatility: ``[...]``, of the logarithm of income.
        discount: ``[...]``.

    Returns:
        A model with `num_wealth * num_incomes` states and `num_wealth` actions.

    Examples:
        >>> savings(50, 3, interest=[0.0, 0.01])
        FunctionMDP(states=150, actions=50, batch=(2,), float64)
    """
    check_sizes(2, num_wealth=num_wealth, num_incomes=num_incomes)
    levels, chain = _tauchen(num_incomes, persistence, volatility)
    low, high = real("min_wealth", min_wealth, 1), real("max_wealth", max_wealth, 1)
    params = {
        "wealth": low + (high - low) * np.linspace(0, 1, num_wealth),
        "income": namespace(levels).exp(levels),
        "interest": real("interest", interest, low=-1),
        "wage": real("wage", wage, low=0),
        "risk_aversion": real("risk_aversion", risk_aversion, low=0),
    }
    return FunctionMDP(
        _savings_step(risk_aversion if isinstance(risk_aversion, int) else None),
        num_wealth * num_incomes,
        num_wealth,
        discount,
        params,
        batch_axes={name: x.ndim - (name in ("wealth", "income")) for name, x in params.items()},
        then=Kronecker(num_wealth, chain),
    )


def _savings_step(whole_aversion: int | None) -> Callable:
    def utility(consumption: jax.Array, aversion: jax.Array) -> jax.Array:
        if whole_aversion == 1:
            return jnp.log(consumption)
        if whole_aversion is not None:
            return consumption ** (1 - whole_aversion) / (1 - whole_aversion)
        power, logarithm = jnp.where(aversion == 1, 1, 1 - aversion), jnp.log(consumption)
        return jnp.where(aversion == 1, logarithm, jnp.exp(power * logarithm) / power)

    def step(state: jax.Array, action: jax.Array, params: dict) -> tuple[Any, ...]:
        grid, incomes = params["wealth"], params["income"]
        wealth, income = jnp.divmod(state, len(incomes))
        cash = (1 + params["interest"]) * grid[wealth] + params["wage"] * incomes[income]
        consumption = cash - grid[action]
        reward = jnp.where(consumption > 0, utility(consumption, params["risk_aversion"]), -np.inf)
        return action * len(incomes) + income, 1.0, reward

    return step


def job_search(
    num_wages: int = 50,
    *,
    compensation: Parameter = 1.0,
    separation: Parameter = 0.0,
    persistence: Parameter = 0.9,
    volatility: Parameter = 0.2,
    discount: Parameter = 0.98,
) -> SparseMDP:
    """A worker rejects (action 0) or accepts (action 1) a wage offer (McCall, 1970).

    The state is `employed * num_wages + wage`. Rejecting pays `compensation`, and another offer
    follows. Accepting pays the wage now and in each later period, until the job ends with
    probability `separation` and another offer follows. An employed worker has only action 1. The
    logarithm of the offer follows an autoregression, as income does in `savings`, and the wages
    are `rewards[..., :num_wages, 1]`.

    Args:
        num_wages: The number of possible offers.
        compensation, separation: ``[...]``, as above.
        persistence, volatility: ``[...]``, of the logarithm of the offer.
        discount: ``[...]``.

    Returns:
        A model with `2 * num_wages` states and two actions.

    Examples:
        >>> jaxdp.solve(job_search(5)).policy[:5].tolist()
        [0, 0, 0, 1, 1]
    """
    check_sizes(2, num_wages=num_wages)
    levels, chain = _tauchen(num_wages, persistence, volatility)
    ends, benefit = probability("separation", separation, 3), real("compensation", compensation, 1)
    xp, states = namespace(levels, chain, ends, benefit), np.arange(2 * num_wages)

    # The post-decision states are searching and working, each with the latest wage.
    successors = (states % num_wages)[:, None, None] + np.array([[0, num_wages]] * 2)
    working = (1 - ends) * np.array([[0.0], [1.0]])
    probabilities = xp.concatenate([1 - working, working], -1) * np.ones((len(states), 1, 1))
    then = xp.concatenate([chain, 0 * chain], -1)
    kept = xp.broadcast_to(np.eye(num_wages, len(states), num_wages), then.shape)
    rewards = xp.stack(xp.broadcast_arrays(benefit, xp.exp(levels)[..., states % num_wages]), -1)
    return SparseMDP(
        successors,
        probabilities,
        rewards,
        discount,
        feasible=(states < num_wages)[:, None] | np.array([False, True]),
        reward_per="action",
        then=xp.concatenate([then, kept], -2),
    )


def bus_engine(
    num_states: int = 90,
    *,
    replacement_cost: Parameter = 10.075,
    cost_slope: Parameter = 2.293,
    increments: Parameter = (0.3919, 0.5953, 0.0128),
    discount: Parameter = 0.9999,
) -> SparseMDP:
    """Each month, keep (action 0) or replace (action 1) the engine of a bus (Rust, 1987).

    The state is the mileage since the last replacement, in steps of 5,000 miles. Replacing costs
    `replacement_cost` and sets it to 0. Running the bus then costs `0.001 * cost_slope` for each
    step of mileage, and adds k steps with probability `increments[..., k]`, up to the last state.
    The defaults are Rust's estimates for his fourth group of buses. His model adds a Gumbel shock
    to each cost, which `soft_value_iteration` with a temperature of 1 accounts for.

    Args:
        num_states: The number of steps of mileage.
        replacement_cost, cost_slope: ``[...]``, as above.
        increments: ``[..., K]``, which sum to 1.
        discount: ``[...]``.

    Returns:
        A model whose rewards are the negated costs.

    Examples:
        >>> bus_engine()
        SparseMDP(states=90, actions=2, discount=0.9999, float64)
    """
    check_sizes(1, num_states=num_states)
    chances = probability("increments", increments)
    if not chances.ndim:
        raise ValueError("increments must hold a probability for each number of steps")
    mileage = np.arange(num_states)[:, None] * np.array([1, 0])
    successors = np.minimum(mileage[..., None] + np.arange(chances.shape[-1]), num_states - 1)
    replacing = real("replacement_cost", replacement_cost, 2) * np.array([0.0, 1.0])
    costs = 0.001 * real("cost_slope", cost_slope, 2) * mileage + replacing
    probabilities = chances[..., None, None, :] * np.ones((num_states, 2, 1))
    return SparseMDP(successors, probabilities, -costs, discount, reward_per="action")


def _tauchen(size: int, persistence: Parameter, volatility: Parameter) -> tuple[Any, Any]:
    """Levels ``[..., n]`` within three standard deviations of 0, and Tauchen's (1986) chain."""
    import scipy.special  # slow to import

    rho = real("persistence", persistence, 1, low=-1 + 1e-9, high=1 - 1e-9)
    sigma = real("volatility", volatility, 1, low=_POSITIVE)
    xp = namespace(rho)
    special = scipy.special if xp is np else jax.scipy.special
    levels = np.linspace(-3, 3, size) / xp.sqrt(1 - rho**2)  # in units of the volatility
    edges = (levels[..., 1:] + levels[..., :-1]) / 2
    below = special.ndtr(edges[..., None, :] - (rho * levels)[..., None])
    return sigma * levels, xp.maximum(xp.diff(below, prepend=0.0, append=1.0), 0)
