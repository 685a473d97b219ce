"""Policy iteration for a model without free loops, in which every state can end surely."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdp.chains.components import Graph, Work, approach, grouped, reaching, strong_components
from jaxdp.solvers.ordered.elimination import Factors, factorise
from jaxdp.solvers.ordered.sweeps import EPSILON, LOWER, UPPER, Buffers, Rule, rounding, sweep

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PATIENCE = 3  # evaluations in a row that improve nothing
_GLANCE = 3  # sweeps before the first look at the proof
_WORK = 10**9  # entries that capped sweeps may read: some seconds


class Outcome(NamedTuple):
    bounds: np.ndarray  # [2, S]: mere estimates unless proved; +inf marks a loop that gains
    policy: np.ndarray  # [S]: pairs
    proved: bool


def improve(graph: Graph, bounds: np.ndarray, rule: Rule) -> Work[Outcome]:
    """Evaluate and sweep in turn, until a sweep proves its result.

    ``bounds[2, S]`` is final at terminal states, and a guess elsewhere. A loop that pays nothing
    is a way to stop.
    """
    gains = graph.any_pair(graph.loops & (graph.rewards > 0))
    stops = np.flatnonzero(graph.loops & (graph.rewards == 0))
    ends = graph.terminal.copy()
    ends[graph.owners[stops]] = True
    order = reaching(graph, ends)
    policy = approach(graph, order)
    policy[graph.owners[stops]] = stops
    live = order[~graph.terminal.take(order)]
    yield
    # Within a component, news of a better action travels best from the nearest state outwards.
    found = strong_components(graph)
    model = Buffers.of(graph, found._replace(order=grouped(found.labels(graph.size), live)))
    # An evaluation costs about as much as these sweeps: elimination fills a large model more.
    sweeps = int(np.clip(len(live) ** 0.5 / 10, 16, 64))
    live = np.sort(live)
    # Following the upper values proves both sides at once, but their bonus rewards dawdling.
    side, best, futile = LOWER if rule.capped else UPPER, np.full(graph.size, -np.inf), 0
    with contextlib.suppress(TimeoutError):
        while futile < _PATIENCE and not gains.any():
            chain = yield from Chain.of(graph, live, policy)
            no_choice = len(live) == len(graph.rewards)
            directly = rule.capped and no_choice and chain.factors.accuracy < 1e-6
            evaluated = yield from chain.evaluate(bounds, rule, directly)
            if not np.isfinite(evaluated).all():
                break
            if directly:
                return Outcome(evaluated, policy, True)
            # Sweeps go on while values move either way, but for an optimal policy a few are proof.
            bounds = evaluated
            for count in _GLANCE, sweeps - _GLANCE:
                swept = yield from sweep(model, rule.plain(count), bounds, policy)
                bounds = np.array(swept.bounds)
                if all(swept.holds):
                    return Outcome(bounds, swept.choices[LOWER], True)
            values, choices = evaluated[side], swept.choices[side]
            futile = 0 if (values - rule.bonus.of(abs(values)) > best).any() else futile + 1
            best, stranded = np.maximum(best, values), _stranded(graph, live, choices)
            if stranded.any() and not rule.capped:
                break
            gains = stranded & swept.holds[LOWER]  # T_π l > l on a closed set
            policy = np.where(stranded, policy, choices)
            yield
        if rule.capped and futile == _PATIENCE:
            patient = dataclasses.replace(rule, sweeps=min(50_000, 100 + _WORK // graph.moves.nnz))
            swept = yield from sweep(model, patient, evaluated, policy)
            if all(swept.holds):
                return Outcome(np.array(swept.bounds), swept.choices[LOWER], True)
    estimates = np.nan_to_num(bounds.mean(0, keepdims=True), posinf=0, neginf=0).repeat(2, 0)
    return Outcome(np.where(gains, np.inf, estimates), policy, False)


def _stranded(graph: Graph, live: np.ndarray, policy: np.ndarray) -> np.ndarray:
    """``[S]``: the states from which ``policy`` never ends or stops."""
    pairs, stranded = policy[live], ~graph.terminal
    chain = graph.only(pairs[~graph.loops[pairs] | (graph.rewards[pairs] != 0)])
    stranded[reaching(chain, chain.terminal)] = False
    return stranded


@dataclasses.dataclass(frozen=True)
class Chain:
    """The n states that are not terminal, under a policy that ends."""

    live: np.ndarray
    moves: csr_array  # [n, S], with the weight of staying put set to 0
    leaving: np.ndarray
    rewards: np.ndarray
    factors: Factors

    @classmethod
    def of(cls, graph: Graph, live: np.ndarray, policy: np.ndarray) -> Work[Chain]:
        pairs, ones = policy[live], np.ones(graph.size)
        moves, stops = graph.moves[pairs], graph.loops[pairs]
        rewards = graph.rewards[pairs] * (moves @ ones)
        moves.data[moves.indices == np.repeat(live, np.diff(moves.indptr))] = 0
        factors = yield from factorise(moves[:, live], moves @ graph.terminal + stops)
        return cls(live, moves, moves @ ones + stops, rewards, factors)

    def _paid(self, values: np.ndarray) -> np.ndarray:
        """``[S] -> [n]``: the expected value of the terminal states that a step enters."""
        ends = values.copy()
        ends[self.live] = 0
        return self.moves @ ends

    def evaluate(self, bounds: np.ndarray, rule: Rule, directly: bool) -> Work[np.ndarray]:
        """The policy's values, moved outwards by a little more than a sweep asks for.

        Or ``directly`` by the error of elimination, which the length of an episode does not affect.
        """
        live, bonus, (low, high) = self.live, rule.bonus, bounds
        paid = abs(self.rewards) + rule.cancellation
        middle, radius = low / 2 + high / 2, high / 2 - low / 2
        rewards, spread = self.rewards + self._paid(middle), self._paid(radius)
        middle[live] = yield from self.factors.total(
            rewards, middle[live], lambda totals, states: bonus.of(abs(totals)) / 8
        )
        radius[live] = 0
        # The margin depends on the radius, which matters only where that is not small.
        for _ in range(2):
            size = (paid + self.moves @ (abs(middle) + radius)) / self.leaving
            if directly:
                share = self.factors.accuracy + 2 * EPSILON * (3 * self.moves.nnz + 8 * len(live))
                margin = 3 * share * (paid + self._paid(abs(middle) + radius)) + 1e-300
            else:
                margin = rounding(np.diff(self.moves.indptr), size, 1 / self.leaving)
                margin = self.leaving * (margin + 1.5 * bonus.of(size))
            noise = bonus.of(size) / 8
            radius[live] = yield from self.factors.total(
                spread + margin, radius[live], lambda totals, states, noise=noise: noise[states]
            )
            if (radius[live] < size / 64).all():
                break
        bounds = bounds.copy()
        bounds[LOWER, live], bounds[UPPER, live] = (middle - radius)[live], (middle + radius)[live]
        return bounds
