"""Column generation for budgets (Dantzig and Wolfe, 1960).

A small linear program mixes the deterministic policies found so far, and puts a price on each
cost. Solving the model with those prices taken off its rewards gives the next policy, and an upper
bound on what any policy can earn. The linear program and the visits only steer: the bounds come
from those solves and from evaluating the final policy.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, adopt, on_cpu
from jaxdp.axes import axes, pytree
from jaxdp.chains.chain import Chain
from jaxdp.chains.linear import solve_linear
from jaxdp.loop import Algorithm, Settings
from jaxdp.models.base import MDP
from jaxdp.models.validation import first
from jaxdp.runtime.members import map_members
from jaxdp.solution import Solution
from jaxdp.solvers.adaptive import Adaptive
from jaxdp.solvers.run import run
from jaxdp.solvers.scope import describe_pair
from jaxdp.solvers.wrappers import Following, Wrapped, Wrapper
from jaxdp.transitions.process import Process, TableProcess

_EPS = float(np.finfo(np.float64).eps)
# Each policy that is kept holds two vectors of length S.
_KEPT_POLICIES = 64


class _Accuracy(NamedTuple):
    margin: float  # the share of a budget left unspent, to prove that the policy keeps within it
    finest: float  # the limits of the default tolerance, relative to the reward
    coarsest: float


_ACCURACY = {"float64": _Accuracy(1e-10, 1e-8, 1e-6), "float32": _Accuracy(1e-6, 1e-5, 1e-4)}


@pytree
class _Priced(Wrapper):
    """Solves with the rewards ``weights[0] · r − weights[1:] · costs``."""

    costs: Array = axes("?SA")
    weights: Array = axes("?")

    name = "solve_constrained"

    @property
    def fits_kernel(self) -> bool:
        return self.inner.fits_kernel

    def prepare(self, process: Process, settings: Settings) -> Wrapped:
        block, constants = process.stored, process.constants
        if block is None:
            raise ValueError("solve_constrained needs a model that lies on one device")
        allowed = block.rewards != -np.inf
        terms = [self.weights[0] * jnp.where(allowed, block.rewards, 0)]
        terms += map(jnp.multiply, -self.weights[1:], block.pairs.from_table(self.costs))
        total = sum(terms)
        cancelled = jnp.max(sum(map(abs, terms)) - abs(total))
        constants = dataclasses.replace(
            constants,
            terms=constants.terms + len(terms),
            cancellation=abs(self.weights[0]) * constants.cancellation + cancelled,
            averaged=True,
        )
        block = dataclasses.replace(block, rewards=jnp.where(allowed, total, -np.inf))
        return super().prepare(TableProcess(constants, block), settings)


@pytree
class _Visits:
    """A policy's expected discounted visits ``[S]``, nearly to the limit of rounding."""

    policy: Array = axes("S")
    start: Array = axes("S")
    guess: Array = axes("S")

    def __call__(self, mdp: MDP) -> Array:
        chain = Chain(mdp.process(), self.policy)
        kept = chain.process.constants.discount * ~chain.terminal

        def forward(visits: Array) -> Array:
            return chain.push(kept * visits)

        def matrix() -> Array:
            return chain.matrix().T * kept

        rhs = self.start + forward(self.guess) - self.guess
        goal = 64 * _EPS * self.guess.sum()
        direct = matrix if chain.process.fits_densely else None
        change = solve_linear(forward, direct, rhs, goal, 100_000, lambda x: abs(x).sum()).x
        return jnp.maximum(self.guess + change, 0)


@pytree
class _Rewards:
    def __call__(self, mdp: MDP) -> tuple[Array, Array]:
        """``[S, A]``: the expected rewards, and where something is chosen."""
        process = mdp.process()
        rewards = process.pairs.to_table(process.map_blocks(lambda block: block.rewards), -np.inf)
        live = process.zero_terminal(jnp.ones(process.num_states))[:, None] > 0
        return rewards, live & (rewards != -np.inf)


class _Column(NamedTuple):
    """A deterministic policy, and what the solve that found it proved."""

    policy: np.ndarray
    visits: np.ndarray
    totals: np.ndarray  # the reward, then the costs
    size: float  # the total of the reward's magnitude
    weights: np.ndarray  # as in `_Priced`
    ceiling: float  # no policy earns more of the priced reward


class Pool:
    """The policies found so far for one model, its costs and its start. Use it with x64 enabled."""

    def __init__(self, mdp: MDP, costs: np.ndarray, start: np.ndarray, where: str) -> None:
        self.mdp = (mdp.fastest_form() if on_cpu() else mdp).widened()
        self.accuracy, self.eps = _ACCURACY[mdp.dtype.name], float(np.finfo(mdp.dtype).eps)
        rewards, used = map(np.asarray, map_members(_Rewards(), self.mdp))
        if (index := first(used & ~np.isfinite(costs))) is not None:
            raise ValueError(
                f"cost {index[0]}{where} {describe_pair(mdp, *index[1:])} is {costs[index]}; "
                "costs must be finite, and the model's feasible= forbids an action"
            )
        self.tables = np.where(used, np.concatenate([rewards[None], costs]), 0)
        self.costs, self.states = adopt(self.tables[1:]), np.arange(mdp.num_states)
        start = (start if start.ndim else start == self.states).astype(np.float64)
        self.start = start / start.sum()
        self.visits = self.start / (1 - mdp.exact_discount())
        self.columns: list[_Column] = []
        # Where the next solve and the next evaluations of the costs start.
        self.values, self.spent = np.zeros(mdp.num_states), np.zeros(costs.shape[:2])
        self.add(np.eye(len(self.tables))[0], None)

    def _run(
        self, algorithm: Algorithm, weights: np.ndarray, tol: Any, start: Array
    ) -> tuple[Solution, float, float]:
        """The solution for priced rewards, its value from the start, and that value's error."""
        tol = None if tol is None else max(tol, 1e-300)
        options: Any = {"tol": tol, "throw": False, "progress": False, "initial_values": start}
        solution = run(self.mdp, _Priced(algorithm, self.costs, weights), options)
        values = np.asarray(self.mdp.signed(solution.values))
        if not np.isfinite(values).all():
            raise ValueError("the priced rewards overflow; scale the rewards and costs down")
        # A float32 model holds its discount only to that precision.
        error = float(solution.error_bound) + (self.eps + 64 * _EPS) * abs(values).max()
        return solution, (self.start * values).sum(), error

    def add(self, weights: np.ndarray, tol: float | None) -> None:
        solution, value, error = self._run(Adaptive(), weights, tol, self.values)
        policy, self.values = np.asarray(solution.policy), np.asarray(solution.values)
        if not self.columns or (policy != self.columns[-1].policy).any():
            self.visits = np.asarray(
                map_members(_Visits(policy, self.start, self.visits), self.mdp)
            )
        paid = self.tables[:, self.states, policy]
        totals, size = (paid * self.visits).sum(1), (abs(paid[0]) * self.visits).sum()
        self.columns.append(_Column(policy, self.visits, totals, size, weights, value + error))

    @property
    def totals(self) -> np.ndarray:
        """``[1 + C, n]``: each column's reward and costs."""
        return np.transpose([column.totals for column in self.columns])

    def mixture(self, shares: np.ndarray) -> np.ndarray:
        """``[S, A]``: the policy whose visits are the columns' in these shares."""
        visits = np.zeros(self.tables.shape[1:])
        for number in np.flatnonzero(shares > 0):
            column = self.columns[number]
            visits[self.states, column.policy] += shares[number] * column.visits
        unreached = np.flatnonzero(visits.sum(1) < 1e-200)
        visits[unreached, self.columns[shares.argmax()].policy[unreached]] = 1
        return visits / visits.sum(1, keepdims=True)

    def evaluate(self, policy: np.ndarray, tols: np.ndarray) -> np.ndarray:
        """``[2, 1 + C]``: the policy's reward and costs, and their errors."""
        following, found = Following(Adaptive(), adopt(policy)), np.empty((2, len(tols)))
        signs = np.diag([1.0, *[-1.0] * len(self.costs)])
        # The policy is nearly the best at the last prices, so its costs tell its rewards.
        guess = self.values
        for i in range(1, len(tols)):
            solution, *found[:, i] = self._run(following, signs[i], tols[i], self.spent[i - 1])
            self.spent[i - 1] = np.asarray(solution.values)
            guess = guess + self.columns[-1].weights[i] * self.spent[i - 1]
        found[:, 0] = self._run(following, signs[0], tols[0], guess)[1:]
        return found

    def ceiling(self, budgets: np.ndarray) -> tuple[float, np.ndarray]:
        """The most that a policy within the budgets can earn, and the prices that prove it."""
        weights = np.array([column.weights for column in self.columns])
        spent = weights[:, 1:] * np.where(weights[:, 1:] > 0, budgets, 0)
        bounds = np.array([column.ceiling for column in self.columns]) + spent.sum(1)
        bounds += (len(budgets) + 2) * _EPS * (abs(bounds) + abs(spent).sum(1))
        # Without the reward, a bound below 0 says that no policy is within the budgets.
        bounds = np.where(weights[:, 0] > 0, bounds, np.where(bounds < 0, -np.inf, np.inf))
        return bounds.min(), weights[bounds.argmin(), 1:]


def _master(
    gains: np.ndarray, overruns: np.ndarray, elastic: bool = False
) -> tuple[np.ndarray, np.ndarray] | None:
    """The best shares of the columns whose mean ``overruns[C, n]`` are at most 0, and the prices.

    If ``elastic``, the shares make the largest mean overrun as small as it can be.
    """
    from scipy.optimize import linprog  # slow to import

    count, extra = len(gains), int(elastic)
    # HiGHS has absolute tolerances, which this factor makes finer.
    found = linprog(
        np.append(-1e4 * gains, [1.0] * extra),
        np.hstack([1e4 * overruns, -np.ones((len(overruns), extra))]),
        np.zeros(len(overruns)),
        [[1.0] * count + [0.0] * extra],
        [1.0],
        [(0, None)] * count + [(-1, None)] * extra,
        options={"presolve": False, "primal_feasibility_tolerance": 1e-9},
    )
    if not found.success:
        return None
    shares = np.maximum(found.x[:count], 0)
    return shares / shares.sum(), np.maximum(-found.ineqlin.marginals, 0)


class Search:
    """One vector of budgets: first for any mixture within them, then for the best."""

    def __init__(self, pool: Pool, budgets: np.ndarray, tol: float | None, limit: int) -> None:
        del pool.columns[_KEPT_POLICIES // 2 : -_KEPT_POLICIES // 2]
        self.pool, self.budgets, self.tol, self.limit = pool, budgets, tol, limit
        self.limited = budgets < np.inf
        self.amounts = np.where(self.limited, budgets, 0)
        self.aim = self.amounts - pool.accuracy.margin * abs(self.amounts)
        self.shares, self.solves = np.ones(1), 0
        self.last: tuple[float, np.ndarray] | None = None

    @property
    def units(self) -> np.ndarray:
        """``[C]``: a typical amount of each cost."""
        units = np.maximum(abs(self.amounts), 1e-3 * abs(self.pool.totals[1:]).max(1))
        return np.where(units > 0, units, 1)

    @property
    def overruns(self) -> np.ndarray:
        """``[C, n]``: how far each column is over each budget."""
        return ((self.pool.totals[1:].T - self.aim) * self.limited / self.units).T

    @property
    def scale(self) -> float:
        """A typical amount of reward."""
        sizes = np.array([column.size for column in self.pool.columns])
        return max(sizes[0], sizes[: len(self.shares)] @ self.shares) or sizes.max() or 1.0

    @property
    def tolerance(self) -> float:
        _, finest, coarsest = self.pool.accuracy
        return self.tol or float(np.clip(1e-6, finest * self.scale, coarsest * self.scale))

    def _extend(self, weights: np.ndarray, gap: float, enough: float, scale: float) -> bool:
        """Add the best policy at these prices, unless the gap is small or has stopped closing."""
        last, self.last = self.last, (gap, weights)
        stalled = last and gap > last[0] / 2 and np.allclose(weights, last[1], 1e-13, 0)
        if gap <= enough or stalled or self.solves >= self.limit:
            return False
        self.pool.add(weights, max(enough / 8, min(gap, scale) / 300))
        self.solves += 1
        return True

    def reach_budgets(self) -> bool:
        """Whether some mixture is within the budgets. If none is, ``shares`` come closest."""
        least, margin = 0.0, self.pool.accuracy.margin
        while not (self.overruns.max(0) <= 0).any():
            if (mixed := _master(0 * self.pool.totals[0], self.overruns, elastic=True)) is None:
                return False
            self.shares, prices = mixed[0], mixed[1] / self.units
            overrun = (self.overruns @ self.shares).max()
            if not self._extend(np.append(0, prices), overrun - least, margin / 8, 1):
                # The budgets may leave no room, but for rounding.
                spent = self.pool.totals[1:] @ self.shares
                self.aim = np.maximum(self.aim, spent + 4 * _EPS * self.units)
                return overrun <= 16 * margin and self.pool.ceiling(self.budgets)[0] > -np.inf
            least = max(least, -self.pool.columns[-1].ceiling - prices @ self.aim)
        return True

    def improve(self) -> None:
        while True:
            gains, scale, tolerance = self.pool.totals[0], self.scale, self.tolerance
            if (mixed := _master((gains - gains.max()) / scale, self.overruns)) is None:
                return
            self.shares, prices = mixed[0], mixed[1] / self.units * scale
            unspent = (self.amounts - self.aim).clip(0)
            if prices @ unspent > tolerance / 4 + 64 * _EPS * prices @ self.units:
                self.aim += unspent / 2
                continue
            gap = self.pool.ceiling(self.budgets)[0] - gains @ self.shares
            if not self._extend(np.append(1, prices), gap, 0.75 * tolerance, scale):
                return

    def solve(self) -> dict[str, Any]:
        """The fields of one member's `ConstrainedSolution`."""
        pool, (margin, _, coarsest) = self.pool, self.pool.accuracy
        if reached := self.reach_budgets():
            self.improve()
        policy = pool.mixture(self.shares)
        room = np.where(self.amounts > self.aim, self.amounts - self.aim, margin * self.units)
        totals, errors = pool.evaluate(policy, np.append(self.tolerance / 8, room / 2))
        ceiling, multipliers = pool.ceiling(self.budgets)
        bound = max(ceiling - totals[0], errors[0]) if reached else np.inf
        excess = np.maximum(totals[1:] + errors[1:] - self.budgets, 0)
        within = (excess <= coarsest * self.units).all()
        return {
            "policy": policy,
            "value": -totals[0] if pool.mdp.minimize else totals[0],
            "costs": totals[1:],
            "multipliers": multipliers if reached else multipliers * np.nan,
            "error_bound": bound,
            "excess": excess,
            "feasible": ceiling > -np.inf,
            "converged": within and bound <= (self.tol or coarsest * self.scale),
            "iterations": self.solves,
        }
