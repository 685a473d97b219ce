"""Distributions, equilibria and fits

Each alternative is a few lines of compiled JAX for that one model, with no error bound. The
equilibrium is found by 20 bisections of the interest rate. The fit maximises the likelihood of the
bus engine's two costs with SciPy's BFGS. All times leave out compiling.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import lax

import jaxdp
from benchmarks.race import Options, race_table
from benchmarks.timing import best_time
from jaxdp import problems
from jaxdp.transitions.reductions import fused_argmax

JIT = {True: "with `jit`", False: "without `jit`"}


def forward_iteration(policy: jax.Array, chain: jax.Array) -> jax.Array:
    """The stationary distribution of next wealth levels `policy[W, Y]` and an income `chain`."""

    def step(carry: tuple) -> tuple:
        moved = jnp.zeros_like(carry[0]).at[policy, np.arange(len(chain))].add(carry[0]) @ chain
        return moved, abs(moved - carry[0]).sum()

    uniform = jnp.full(policy.shape, 1 / policy.size)
    return lax.while_loop(lambda carry: carry[1] > 1e-8, step, (uniform, 1.0))[0]


def best_savings(rewards: jax.Array, chain: jax.Array, discount: float) -> jax.Array:
    """Modified policy iteration on `rewards[W, Y, W]`, to a span bound of 1e-6."""
    incomes = np.arange(len(chain))

    def improve(carry: tuple) -> tuple:
        q = rewards + discount * (carry[0] @ chain.T).T
        best, policy = fused_argmax(q)  # several times faster than jnp.argmax
        paid = jnp.take_along_axis(rewards, policy[..., None], -1)[..., 0]
        values = lax.fori_loop(
            0, 50, lambda _, v: paid + discount * (v @ chain.T)[policy, incomes], best
        )
        return values, policy, jnp.ptp(best - carry[0]) * discount / (1 - discount) / 2

    start = jnp.zeros(rewards.shape[:2]), jnp.zeros(rewards.shape[:2], np.int32), 1.0
    return lax.while_loop(lambda carry: carry[2] > 1e-6, improve, start)[1]


def income_chain(household: jaxdp.FunctionMDP) -> np.ndarray:
    incomes = len(household.params["income"])
    poorest = np.eye(incomes, household.num_states)
    return jaxdp.occupancy([household], np.zeros(household.num_states, int), poorest)[
        :, 1, :incomes
    ]


def race(label: str, ours: Callable, theirs: Callable, tol: float, options: Options) -> dict:
    error = float(abs(np.ravel(ours()) - np.ravel(theirs())).sum())
    seconds, other = (best_time(run, options.seconds, at_least=2) for run in (ours, theirs))
    peers = [{"peer": "hand-written JAX", "seconds": other, "correct": True}]
    return {"label": label, "seconds": seconds, "peers": peers, "correct": error <= tol}


def stationary(options: Options) -> dict:
    shape = (40, 10) if options.quick else (150, 100)
    household = problems.savings(*shape)
    policy, chain = jaxdp.solve(household).policy, income_chain(household)
    return race(
        "stationary distribution of savings, {} × {}".format(*shape),
        partial(jaxdp.stationary_distribution, household, policy),
        partial(jax.jit(forward_iteration), policy.reshape(shape), chain),
        2e-6,
        options,
    )


def equilibrium(compiled: bool, options: Options) -> dict:
    levels, discount = 30 if options.quick else 200, 0.96
    household = problems.savings(
        levels,
        2,
        risk_aversion=1,
        max_wealth=20,
        persistence=0.5,
        volatility=0.25,
        discount=discount,
    )
    params, chain = household.params, income_chain(household)
    wealth, income = params["wealth"], params["income"]

    def our_shares(interest: float, wage: float) -> jax.Array:
        mdp = household.replace(params=params | {"interest": interest, "wage": wage})
        return jaxdp.stationary_distribution(mdp, jaxdp.solve(mdp))

    @jax.jit
    def their_shares(interest: float, wage: float) -> jax.Array:
        eaten = ((1 + interest) * wealth[:, None] + wage * income)[..., None] - wealth
        rewards = jnp.where(eaten > 0, jnp.log(eaten), -np.inf)
        return forward_iteration(best_savings(rewards, chain, discount), chain)

    def bisect(shares: Callable) -> float:
        low, high = 0.0, 1 / discount - 1
        for _ in range(20):
            interest = (low + high) / 2
            demand = (0.33 / (interest + 0.05)) ** (1 / 0.67)
            found = np.asarray(shares(interest, 0.67 * demand**0.33)).reshape(levels, 2)
            excess = found.sum(1) @ np.asarray(wealth) > demand * income.mean()
            low, high = (low, interest) if excess else (interest, high)
        return interest

    ours = jax.jit(our_shares) if compiled else our_shares
    sides = (partial(bisect, shares) for shares in (ours, their_shares))
    return race(f"Aiyagari equilibrium, {levels} × 2, {JIT[compiled]}", *sides, 1e-6, options)


def fit(compiled: bool, options: Options) -> dict:
    bus = problems.bus_engine(20 if options.quick else 90)
    table, discount = np.asarray(bus.to_dense().transitions), float(bus.discount)
    mileage = np.arange(bus.num_states)[:, None] * np.array([1, 0])
    features = -np.stack([np.ones_like(mileage) * [0, 1], 0.001 * mileage], -1)
    counts = np.asarray(jaxdp.soft_value_iteration(bus, 1.0).policy) * 100

    def our_loss(costs: jax.Array) -> jax.Array:
        solution = jaxdp.soft_value_iteration(bus.replace(rewards=features @ costs), 1.0)
        return -jnp.vdot(counts, solution.log_policy)

    def their_loss(costs: jax.Array) -> jax.Array:
        def newton(rewards: jax.Array, values: jax.Array) -> tuple:
            q = rewards + discount * table @ values
            chain = jnp.einsum("sa,sat->st", lax.stop_gradient(jax.nn.softmax(q)), table)
            change = jax.nn.logsumexp(q, -1) - values
            step = jnp.linalg.solve(np.eye(len(values)) - discount * chain, change)
            return values + step, abs(change).max()

        rewards, start = features @ costs, (jnp.zeros(bus.num_states), 1.0)
        fixed = lax.stop_gradient(rewards)
        values = lax.while_loop(lambda c: c[1] > 1e-7, lambda c: newton(fixed, c[0]), start)[0]
        # One more of Newton's steps carries the derivative.
        q = rewards + discount * table @ newton(rewards, values)[0]
        return -jnp.vdot(counts, jax.nn.log_softmax(q))

    def estimate(loss: Callable) -> np.ndarray:
        return scipy.optimize.minimize(loss, [5.0, 1.0], jac=True, options={"gtol": 1e-4}).x

    ours, theirs = jax.value_and_grad(our_loss), jax.jit(jax.value_and_grad(their_loss))
    sides = (partial(estimate, loss) for loss in (jax.jit(ours) if compiled else ours, theirs))
    return race(f"fit of the bus engine, {JIT[compiled]}", *sides, 0.05, options)


def in_float64(job: Callable, *arguments: object) -> dict:
    with jax.enable_x64(True):
        return job(*arguments)


def jobs(options: Options) -> dict[str, Callable[[], dict]]:
    found = {
        "stationary": (stationary,),
        "equilibrium": (equilibrium, True),
        "equilibrium-eager": (equilibrium, False),
        "fit": (fit, True),
        "fit-eager": (fit, False),
    }
    return {name: partial(in_float64, *job, options) for name, job in found.items()}


def tables(rows: list[dict]) -> dict[str, str]:
    return {"estimation": race_table(rows)}
