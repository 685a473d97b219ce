"""Models with post-decision states, each for jaxdp and as JAX written by hand for that model.

The hand-written solvers take the expectation first and the maximum second, make 50 sweeps of each
policy, and stop when a bound on the error is below the tolerance.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from jax import lax

from jaxdp import FunctionMDP, Kronecker, problems

TOLERANCE, SWEEPS = 1e-6, 50


def _best(q: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The maximum over the last axis and its place, in one fused pass."""

    def better(a: tuple, b: tuple) -> tuple:
        return lax.max(a[0], b[0]), lax.select(b[0] > a[0], b[1], a[1])

    places = lax.broadcasted_iota(np.int32, q.shape, q.ndim - 1)
    return lax.reduce((q, places), (-np.inf, np.int32(0)), better, (q.ndim - 1,))


def _iterate(improve: Callable, shape: tuple[int, ...]) -> jax.Array:
    """``improve(values)`` gives better values, their error, and one sweep of their policy."""

    def step(carry: tuple) -> tuple:
        values, error, sweep = improve(carry[0])
        return lax.fori_loop(0, SWEEPS * (error > TOLERANCE), lambda _, v: sweep(v), values), error

    return lax.while_loop(lambda carry: carry[1] > TOLERANCE, step, (jnp.zeros(shape), 1.0))[0]


def _tauchen(size: int, persistence: float, volatility: float) -> tuple[np.ndarray, np.ndarray]:
    mdp = problems.savings(2, size, persistence=persistence, volatility=volatility)
    return np.log(mdp.params["income"]), np.asarray(mdp.then[0].factors[1])


def savings(num_wealth: int, num_incomes: int) -> tuple[Callable, Callable]:
    """`problems.savings`. Returns what builds the model, and what solves it by hand."""
    levels, chain = _tauchen(num_incomes, 0.9, 0.1)
    grid, incomes, discount = np.linspace(0.01, 5, num_wealth), np.arange(num_incomes), 0.98

    @jax.jit
    def by_hand(grid: jax.Array, levels: jax.Array, chain: jax.Array) -> jax.Array:
        cash = 1.01 * grid[:, None] + jnp.exp(levels)

        def improve(values: jax.Array) -> tuple:
            eaten = cash[..., None] - grid
            top, policy = _best(
                jnp.where(eaten > 0, -1 / eaten, -np.inf) + discount * chain @ values.T
            )
            low, high = (discount / (1 - discount) * f(top - values) for f in (jnp.min, jnp.max))
            paid = -1 / (cash - grid[policy])
            sweep = lambda v: paid + discount * (v @ chain.T)[policy, incomes]  # noqa: E731
            return top + (low + high) / 2, (high - low) / 2, sweep

        return _iterate(improve, cash.shape).ravel()

    return partial(problems.savings, num_wealth, num_incomes), partial(by_hand, grid, levels, chain)


def inventory(capacity: int, num_rates: int) -> tuple[Callable, Callable]:
    """Geometric demand, a fixed cost of ordering, and a discount that follows a Markov chain.

    From Sargent and Stachurski, Dynamic Programming, chapter 6. The highest discounts exceed 1.
    """
    size, (levels, chain) = capacity + 1, _tauchen(num_rates, 0.98, 0.002)
    discounts, units = 0.97 + levels, np.arange(size)
    # left[y, x]: the chance that x of y units are left after the demand.
    left = scipy.stats.geom.pmf(units[:, None] - units + 1, 0.6)
    left[:, 0] = 1 - left[:, 1:].sum(1)
    profit = (units - left @ units)[:, None] - 0.2 * units - 0.8 * (units > 0)
    profit[units[:, None] + units > capacity] = -np.inf
    arrived = np.minimum(units[:, None] + units, capacity)
    # From the stock and the order to the next stock.
    moves = np.einsum("yx,axz->yaz", left, np.eye(size)[arrived]).reshape(-1, size)

    def step(state: jax.Array, order: jax.Array, profit: jax.Array) -> tuple:
        stock, rate = jnp.divmod(state, num_rates)
        return (stock * size + order) * num_rates + rate, 1.0, profit[stock, order]

    def build() -> FunctionMDP:
        options = {"then": Kronecker(moves, chain), "discount_per": "state"}
        return FunctionMDP(
            step, size * num_rates, size, np.tile(discounts, size), profit, **options
        )

    horizon = np.linalg.inv(np.eye(num_rates) - discounts[:, None] * chain).sum(1).max()

    @jax.jit
    def by_hand(profit: jax.Array, moves: jax.Array, weighted: jax.Array) -> jax.Array:
        rows = moves.reshape(size, size, size)

        def improve(values: jax.Array) -> tuple:
            ahead = (moves @ (values @ weighted.T)).reshape(size, size, num_rates)
            top, policy = _best((profit[..., None] + ahead).swapaxes(1, 2))
            paid, own = profit[units[:, None], policy], rows[units[:, None], policy]
            sweep = lambda v: paid + (own * (weighted @ v.T)).sum(-1)  # noqa: E731
            return top, horizon * abs(top - values).max(), sweep

        return _iterate(improve, (size, num_rates)).ravel()

    return build, partial(by_hand, profit, moves, discounts[:, None] * chain)


def two_products(means: tuple[float, float], most: tuple[int, int]) -> tuple[Callable, Callable]:
    """Two products that keep for two days, at an average reward (Hendrix et al., 2019).

    Half of those who find the second sold out ask for the first. The state is the old units of
    each product and then the fresh ones, and the action is the two orders, which arrive overnight.
    """
    sizes, counts = np.add(most, 1), np.arange(60)
    first, second = (scipy.stats.poisson.pmf(counts, mean) for mean in means)
    old_a, old_b, fresh_a, fresh_b = np.indices((*sizes, *sizes)).reshape(4, -1)
    # demands[y, i, j]: of i units of the first and j of the second, with y of that in stock.
    unmet = np.maximum(counts - np.arange(2 * most[1] + 1)[:, None], 0)
    switching = scipy.stats.binom.pmf(counts[:, None], unmet[:, None], 0.5) * second
    demands = scipy.linalg.toeplitz(first, 0 * first + np.eye(60)[0] * first[0]) @ switching
    sales, left = np.zeros(len(old_a)), np.zeros((len(old_a), sizes.prod()))
    for state, (a, b, c, d) in enumerate(zip(fresh_a, fresh_b, old_a, old_b, strict=True)):
        sold = np.minimum(counts, a + c)[:, None], np.minimum(counts, b + d)
        kept = np.minimum(a + c - sold[0], a) * sizes[1] + np.minimum(b + d - sold[1], b)
        sales[state] = (demands[b + d] * (sold[0] + sold[1])).sum()
        left[state] = np.bincount(kept.ravel(), demands[b + d].ravel(), sizes.prod())
    states, orders = left.shape
    costs = 0.5 * np.indices(sizes).sum(0).ravel()

    def step(state: jax.Array, order: jax.Array, params: tuple) -> tuple:
        return state * orders + order, 1.0, params[0][state] - params[1][order]

    @jax.jit
    def by_hand(sales: jax.Array, costs: jax.Array, left: jax.Array) -> jax.Array:
        def back_up(carry: tuple) -> tuple:
            values = carry[0]
            top = sales + (left @ values.reshape(orders, orders) - costs).max(1)
            low, high = (top - values).min(), (top - values).max()
            return top - top[0], (low + high) / 2, (high - low) / 2

        start = jnp.zeros(states), 0.0, 1.0
        return lax.while_loop(lambda carry: carry[2] > TOLERANCE, back_up, start)[1]

    def build() -> FunctionMDP:
        return FunctionMDP(
            step, states, orders, params=(sales, costs), then=Kronecker(left, orders)
        )

    return build, partial(by_hand, sales, costs, left)


def three_chains(num_stocks: int, size: int) -> FunctionMDP:
    """Buying or selling one unit a day, while a price, a cost and a yield each follow a chain."""
    levels, chain = _tauchen(size, 0.7, 0.1)
    grid = num_stocks, size, size, size

    def step(state: jax.Array, action: jax.Array, prices: jax.Array) -> tuple:
        stock, *shocks = (
            state // size**power % n for power, n in zip((3, 2, 1, 0), grid, strict=True)
        )
        price, cost, gain = (prices[shock] for shock in shocks)
        bought = jnp.clip(stock + action - 1, 0, num_stocks - 1) - stock
        reward = 0.1 * gain * stock / (1 + 0.05 * stock) - price * bought - 0.1 * cost * abs(bought)
        return state + bought * size**3, 1.0, reward

    then = Kronecker(num_stocks, chain, chain, chain)
    return FunctionMDP(step, num_stocks * size**3, 3, 0.9, np.exp(levels), then=then)
