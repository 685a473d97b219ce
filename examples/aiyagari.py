"""The stationary equilibrium of an economy with uninsured income risk (Aiyagari, 1994).

Households save against bad years, and firms rent those savings as capital. We find the interest
rate at which supply meets demand, and plot both curves and the resulting distribution of wealth.
"""

import functools

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize

import jaxdp
from jaxdp import problems

CAPITAL_SHARE, DEPRECIATION, DISCOUNT = 0.33, 0.05, 0.96
LEVELS, INCOMES = 300, 5

household = functools.partial(
    problems.savings,
    LEVELS,
    INCOMES,
    min_wealth=0,
    max_wealth=40,
    volatility=0.15,
    discount=DISCOUNT,
)
wealth, income = (household().params[name] for name in ("wealth", "income"))


def capital_per_worker(interest):
    """What a firm with a Cobb-Douglas technology rents at this interest rate."""
    return (CAPITAL_SHARE / (interest + DEPRECIATION)) ** (1 / (1 - CAPITAL_SHARE))


def population(interest):
    """The long-run shares ``[..., wealth, income]``. An array of rates is solved as one batch."""
    wage = (1 - CAPITAL_SHARE) * capital_per_worker(interest) ** CAPITAL_SHARE
    mdp = household(interest=interest, wage=wage)
    shares = jaxdp.stationary_distribution(mdp, jaxdp.solve(mdp))
    return shares.reshape(*np.shape(interest), LEVELS, INCOMES)


def supply_and_demand(interest):
    shares = population(interest)
    return shares.sum(-1) @ wealth, capital_per_worker(interest) * (shares.sum(-2) @ income)


# At the rate of time preference, households would save without limit.
rates = np.linspace(0.01, 1 / DISCOUNT - 1.003, 12)
interest = scipy.optimize.brentq(
    lambda rate: np.subtract(*supply_and_demand(rate)), rates[0], rates[-1], xtol=1e-6
)
capital = supply_and_demand(interest)[1]
print(f"interest rate {interest:.2%}, capital {capital:.2f}; the plot is in aiyagari.png")

figure, (market, spread) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
for amounts, label in zip(supply_and_demand(rates), ["supply", "demand"], strict=True):
    market.plot(amounts, 100 * rates, label=label)
market.plot(capital, 100 * interest, "ko", label="equilibrium")
market.set(xlabel="capital", ylabel="interest rate (%)")
market.legend()
spread.plot(wealth, population(interest).sum(-1).cumsum())
spread.set(xlabel="wealth", ylabel="share of households with no more")
figure.savefig("aiyagari.png")
