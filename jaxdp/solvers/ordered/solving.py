"""The components in order: by sweeps where those are quick, and else by policy iteration."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdp.chains.components import Graph, T, Work, grouped, reaching, sparse, strong_components
from jaxdp.solvers.ordered.improvement import Outcome
from jaxdp.solvers.ordered.loops import solve_loops
from jaxdp.solvers.ordered.sweeps import EPSILON, LARGEST, Bonus, Buffers, Rule, sweep
from jaxdp.solution import Status

# A slow component takes the next cyclic ones along, up to this many states or this share of
# all. Many small ones then share the fixed costs of policy iteration.
_WINDOW, _SHARE = 50_000, 1 / 32


# An error this small meets any relative tolerance, since smaller values may have underflowed.
_NEGLIGIBLE = 1e-280


class Tolerance(NamedTuple):
    """Each state's error must be within either of the two. With neither, the default applies."""

    absolute: float | None = None
    relative: float | None = None

    def bonus(self) -> Bonus:
        """One that leaves room for ten thousand steps in cycles."""
        if self.relative is None:
            return Bonus(1e-10, 1e-4 * (self.absolute or 1e-6))
        return Bonus(min(1e-4 * self.relative, 1e-8), np.inf)

    def met(self, values: np.ndarray, errors: np.ndarray, least_bonus: bool) -> bool:
        sizes = abs(values) - errors
        if self == (None, None):
            scale = sizes.max(initial=0, where=sizes < np.inf)
            # The default follows rounding up, once that is all that is left.
            rounded = least_bonus or self.bonus().absolute < 16 * EPSILON * scale
            return errors.max() <= max(1e-6 * (scale if rounded else min(scale, 1)), _NEGLIGIBLE)
        within = errors <= (self.absolute or 0)
        if self.relative is not None:
            within |= errors <= self.relative * sizes + _NEGLIGIBLE
        return within.all()


class Answer(NamedTuple):
    values: np.ndarray  # [S]
    errors: np.ndarray  # [S]: the policy earns at least the values less these
    policy: np.ndarray  # [S]: pairs; anything at terminal states
    status: Status


def solve(
    graph: Graph, values: np.ndarray, tolerance: Tolerance, must_end: bool = False
) -> Iterator[Answer | None]:
    """Work in short steps, and yield each better answer. The last is the first not ``RUNNING``.

    Args:
        graph: The model. Its rows count as summing to exactly 1.
        values: ``[S]``, final at terminal states, and elsewhere a place to start.
        tolerance: When to stop.
        must_end: Whether only policies that surely reach a terminal state count.
    """
    best = Answer(values, np.full(graph.size, np.inf), graph.starts[:-1], Status.RUNNING)
    for attempt, bonus in enumerate([tolerance.bonus(), Bonus(), Bonus()]):
        rule = Rule(bonus, must_end, capped=attempt == 2)
        bounds, policy, proved = yield from _quietly(_solve_in_order(graph, values, rule))
        new = _answer(graph, bounds, policy, proved)
        if new.status == Status.RUNNING and proved and tolerance.met(*new[:2], attempt > 0):
            new = new._replace(status=Status.CONVERGED)
        if new.status != Status.RUNNING or new.errors.max() <= best.errors.max():
            best = new
        yield best
        if best.status != Status.RUNNING:
            return
    yield best._replace(status=Status.STALLED)


def _quietly(work: Work[T]) -> Work[T]:
    """Overflow is found from the results. The setting must not outlast a step."""
    while True:
        try:
            with np.errstate(all="ignore"):
                next(work)
        except StopIteration as end:
            return end.value
        yield


@np.errstate(all="ignore")
def _answer(graph: Graph, bounds: np.ndarray, policy: np.ndarray, proved: bool) -> Answer:
    low, high = bounds.T
    values = low / 2 + high / 2
    errors = np.fmax(np.maximum(high - values, values - low) * (1 + 2 * EPSILON), 0)
    tiny = np.flatnonzero(abs(values) <= np.minimum(errors, _NEGLIGIBLE))
    values[tiny], errors[tiny] = 0, 2 * errors[tiny]
    status = Status.RUNNING
    if (low == np.inf).any():
        status, proved = Status.UNBOUNDED, False
    elif proved and (~(abs(values) < LARGEST) & (high != -np.inf)).any():
        status, proved = Status.INVALID, False
    return Answer(values, errors if proved else np.full_like(errors, np.inf), policy, status)


def _solve_in_order(graph: Graph, values: np.ndarray, rule: Rule) -> Work[Outcome]:
    """Start from ``values[S]``, which are final at terminal states."""
    labels, live = strong_components(graph), ~graph.terminal
    yield
    if not rule.must_end and labels.max() < 0.9 * graph.size:
        # Cycles from which nothing can be earned or lost are worth 0, and need no sweeps.
        paying = graph.any_pair(graph.rewards != 0) | (graph.terminal & (values != 0))
        if (live & ~paying).any():
            live = np.zeros_like(live)
            live[reaching(graph, paying)] = True
            values, live = np.where(live, values, 0), live & ~graph.terminal
    # Models are mostly numbered outwards from their start, so later states are nearer the end.
    order, starts = grouped(labels, np.flatnonzero(live)[::-1])
    yield
    model, plain = Buffers.of(graph, order, starts, rule), dataclasses.replace(rule, capped=False)
    bounds = np.broadcast_to(values[:, None], (graph.size, 2))
    choices, component, proved = np.broadcast_to(graph.starts[:-1, None], bounds.shape), 0, True
    while True:
        bounds, choices, cursor = yield from sweep(model, plain, bounds, choices, component)
        if not cursor.slow:
            break
        begin = starts[cursor.component]
        reach = np.searchsorted(starts, begin + max(_WINDOW, int(_SHARE * graph.size)))
        cyclic = np.flatnonzero(np.diff(starts[cursor.component : reach]) > 1)
        component = cursor.component + 1 + int(cyclic.max(initial=0))
        states = np.sort(order[begin : starts[component]])
        window, pairs, outside = _window(graph, states)
        outcome = yield from solve_loops(window, bounds[np.r_[states, outside]], rule)
        bounds, choices, proved = bounds.copy(), choices.copy(), proved and outcome.proved
        bounds[states] = outcome.bounds[: len(states)]
        choices[states, 0] = pairs[outcome.policy[: len(states)]]
        if (outcome.bounds == np.inf).any() or not (proved or rule.capped):
            break
    return Outcome(bounds, choices[:, 0], proved)


def _window(graph: Graph, states: np.ndarray) -> tuple[Graph, np.ndarray, np.ndarray]:
    """These states as a model, their pairs, and the other states that it has as terminal ones."""
    pairs, starts = graph.pairs_of(states)
    rows, numbers = graph.moves[pairs], np.zeros(graph.size, np.int32)
    numbers[rows.indices] = 1
    numbers[states] = 0
    outside = np.flatnonzero(numbers)
    size = len(states) + len(outside)
    numbers[np.r_[states, outside]] = np.arange(size)
    moves = sparse(rows.data, numbers.take(rows.indices), rows.indptr, size)
    starts = np.pad(starts, (0, len(outside)), "edge")
    return Graph(starts, moves, graph.rewards[pairs]), pairs, outside
