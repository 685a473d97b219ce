"""Jack's car rental: an example of `DenseMDP` with forbidden actions."""

import numpy as np

from jaxdp.models import DenseMDP
from jaxdp.problems.parameters import Parameter, check_sizes, real


def car_rental(
    max_cars: int = 20,
    max_move: int = 5,
    *,
    requests: tuple[float, float] = (3, 4),
    returns: tuple[float, float] = (3, 2),
    rental_income: Parameter = 10.0,
    move_cost: Parameter = 2.0,
    discount: Parameter = 0.9,
) -> DenseMDP:
    """Move cars between two sites overnight (Sutton and Barto, example 4.2).

    The state is `first * (max_cars + 1) + second`, from the cars at each site in the evening.
    Action `a` moves `a - max_move` cars from the first site to the second, and is allowed if they
    are there. The next day's `requests` and `returns` are Poisson with these means, one for each
    site, and are not truncated. Cars beyond `max_cars` leave the system.

    Args:
        max_cars: the most cars that one site holds.
        max_move: the most cars that can be moved in one night.
        requests: the mean number of requests in a day, at each site.
        returns: the mean number of cars that come back in a day, at each site.
        rental_income: ``[...]``, for each car that is rented.
        move_cost: ``[...]``, for each car that is moved.
        discount: ``[...]``, from 0 to 1.

    Returns:
        A dense model with ``(max_cars + 1)²`` states and ``2 * max_move + 1`` actions.

    Examples:
        >>> car_rental()
        DenseMDP(states=441, actions=11, discount=0.9, float64)
    """
    check_sizes(0, max_cars=max_cars, max_move=max_move)
    if np.shape(requests) != (2,) or np.shape(returns) != (2,):
        raise ValueError("requests and returns must each hold two means, one for each site")
    means = zip(real("requests", requests, low=0), real("returns", returns, low=0), strict=True)
    (day_1, rented_1), (day_2, rented_2) = (_one_day(max_cars, *site) for site in means)

    first, second = np.divmod(np.arange((max_cars + 1) ** 2)[:, None], max_cars + 1)
    moved = np.arange(-max_move, max_move + 1)
    feasible = (moved <= first) & (-moved <= second)
    morning_1, morning_2 = (first - moved).clip(0, max_cars), (second + moved).clip(0, max_cars)

    # The sites are independent during the day, so a row is an outer product.
    transitions = np.einsum("sai,saj->saij", day_1[morning_1], day_2[morning_2])
    income = real("rental_income", rental_income, 2) * (rented_1[morning_1] + rented_2[morning_2])
    rewards = income - real("move_cost", move_cost, 2) * abs(moved)
    return DenseMDP(transitions.reshape(*feasible.shape, -1), rewards, discount, feasible=feasible)


def _one_day(max_cars: int, requests: float, returns: float) -> tuple[np.ndarray, np.ndarray]:
    """At one site: P(cars in the evening | cars in the morning), and the mean number rented."""
    from scipy.stats import poisson  # slow to import, and only needed here

    cars = np.arange(max_cars + 1)
    change = cars - cars[:, None]
    renting = poisson.pmf(-change, requests)
    renting[:, 0] = poisson.sf(cars - 1, requests)
    returning = poisson.pmf(change, returns)
    returning[:, -1] = poisson.sf(max_cars - cars - 1, returns)
    return renting @ returning, cars - renting @ cars
