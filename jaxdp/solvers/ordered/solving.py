"""The components in order: by sweeps where those are quick, and else by policy iteration."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxdp.chains.components import Graph, Work, grouped, reaching, sparse, strong_components
from jaxdp.solution import Status
from jaxdp.solvers.ordered.improvement import Outcome
from jaxdp.solvers.ordered.loops import solve_loops
from jaxdp.solvers.ordered.sweeps import EPSILON, LARGEST, Bonus, Buffers, Rule, sweep

# A slow component takes the next cyclic ones along, up to this many states or this share of
# all. Many small ones then share the fixed costs of policy iteration.
_WINDOW, _SHARE = 100_000, 1 / 32


# An error this small meets any relative tolerance, since smaller values may have underflowed.
_NEGLIGIBLE = 1e-280


class Tolerance(NamedTuple):
    """Each state's error must be within either of the two. With neither, the default applies."""

    absolute: float | None = None
    relative: float | None = None
    dtype: type = np.float64  # of the answer

    def bonus(self) -> Bonus:
        """One that leaves room for ten thousand steps in cycles."""
        if self.relative is None:
            return Bonus(1e-10, 1e-4 * (self.absolute or 1e-6))
        return Bonus(min(1e-4 * self.relative, 1e-8), np.inf)

    def met(self, values: np.ndarray, errors: np.ndarray, least_bonus: bool) -> bool:
        sizes, negligible = abs(values) - errors, max(_NEGLIGIBLE, np.finfo(self.dtype).tiny.item())
        if self.absolute is None and self.relative is None:
            scale = sizes.max(initial=0, where=sizes < np.inf)
            # As in the loop, the default follows rounding up once that is all that is left.
            rounded = least_bonus or self.bonus().absolute < 16 * EPSILON * scale
            wide = 1e-6 * (scale if rounded else min(scale, 1))
            return errors.max() <= max(
                wide if self.dtype == np.float64 else 1e-5 * scale, negligible
            )
        within = errors <= (self.absolute or 0)
        if self.relative is not None:
            within |= errors <= self.relative * sizes + negligible
        return within.all()


class Answer(NamedTuple):
    values: np.ndarray  # [S], exact in the tolerance's dtype
    errors: np.ndarray  # [S]: the policy earns at least the values less these
    policy: np.ndarray  # [S]: pairs; anything at terminal states
    status: Status
    attempts: int


@np.errstate(all="ignore")  # overflow is found from the results
def solve(
    graph: Graph,
    values: np.ndarray,
    tolerance: Tolerance,
    must_end: bool = False,
    cancellation: float = 0.0,
    out_of_time: Callable[[], bool] = lambda: False,
) -> Answer:
    """Make up to three attempts, each slower and more careful than the last.

    Args:
        graph: The model. Each row is taken relative to its sum.
        values: ``[S]``, final at terminal states, and elsewhere a place to start.
        tolerance: When to stop.
        must_end: Whether only policies that surely reach a terminal state count.
        cancellation: The most that cancelled in forming an expected reward.
        out_of_time: Called after each short piece of work.
    """
    answers: list[Answer] = []
    for attempt, bonus in enumerate([tolerance.bonus(), Bonus(), Bonus()], 1):
        rule = Rule(bonus, must_end, cancellation, capped=attempt == 3)
        outcome, late = _carry_out(_solve_in_order(graph, values, rule), out_of_time)
        answer = _answer(outcome, tolerance.dtype, attempt)
        if answer.status != Status.STALLED:
            return answer
        if outcome.proved and tolerance.met(answer.values, answer.errors, attempt > 1):
            return answer._replace(status=Status.CONVERGED)
        # Among equal bounds, the latest attempt that was finished has the best estimates.
        answers = [*answers, answer] if late else [answer, *answers]
        if late:
            break
    best = min(answers, key=lambda answer: answer.errors.max())
    return best._replace(status=Status.TIME_LIMIT if late else Status.STALLED, attempts=attempt)


def _carry_out(work: Work[Outcome], out_of_time: Callable[[], bool]) -> tuple[Outcome, bool]:
    """Once time is up, ``work`` is told so until it returns what it has."""
    late = False
    try:
        while True:
            work.throw(TimeoutError()) if late else next(work)
            late = out_of_time()
    except StopIteration as end:
        return end.value, late


def _answer(outcome: Outcome, dtype: type, attempt: int) -> Answer:
    (low, high), status = outcome.bounds.T, Status.STALLED
    values = low / 2 + high / 2
    values[abs(values) < _NEGLIGIBLE] = 0
    values = values.astype(dtype, copy=False).astype(np.float64, copy=False)
    errors = np.fmax(np.maximum(high - values, values - low) * (1 + 2 * EPSILON), 0)
    if (low == np.inf).any():
        status = Status.UNBOUNDED
    elif outcome.proved and (~(abs(values) < LARGEST) & (high != -np.inf)).any():
        status = Status.INVALID
    if status != Status.STALLED or not outcome.proved:
        errors[:] = np.inf
    return Answer(values, errors, outcome.policy, status, attempt)


def _solve_in_order(graph: Graph, values: np.ndarray, rule: Rule) -> Work[Outcome]:
    labels, live = strong_components(graph), ~graph.terminal
    if not rule.must_end and labels.max() < 0.9 * graph.size:
        # Cycles from which nothing can be earned or lost are worth 0, and need no sweeps.
        paying = graph.any_pair(graph.rewards != 0) | (graph.terminal & (values != 0))
        if (live & ~paying).any():
            live = np.zeros_like(live)
            live[reaching(graph, paying)] = True
            values, live = np.where(live, values, 0), live & ~graph.terminal
    # Models are mostly numbered outwards from their start, so later states are nearer the end.
    order, starts = grouped(labels, np.flatnonzero(live)[::-1])
    model, plain = Buffers.of(graph, order, starts), dataclasses.replace(rule, capped=False)
    bounds, choices = (
        np.broadcast_to(x[:, None], (len(x), 2)) for x in (values, graph.starts[:-1])
    )
    starts, component, proved = model.component_starts[: model.components + 1], 0, True
    with contextlib.suppress(TimeoutError):
        while (proved or rule.capped) and (proved or bounds.max() < np.inf):
            bounds, choices, cursor = yield from sweep(model, plain, bounds, choices, component)
            if not cursor.slow:
                return Outcome(bounds, choices[:, 0], proved)
            begin = starts[cursor.component]
            reach = np.searchsorted(starts, begin + max(_WINDOW, int(_SHARE * graph.size)))
            cyclic = np.flatnonzero(model.cyclic[cursor.component : reach - 1])
            component = int(cursor.component + 1 + cyclic.max(initial=0))
            states = np.sort(order[begin : starts[component]])
            window, pairs, outside = _window(graph, states)
            bounds, choices = bounds.copy(), choices.copy()
            # Sweeps may have left an infinity that the graph will not confirm.
            bounds[states] = np.nan_to_num(bounds[states], posinf=0, neginf=0)
            outcome = yield from solve_loops(window, bounds[np.r_[states, outside]], rule)
            bounds[states], proved = outcome.bounds[: len(states)], proved and outcome.proved
            choices[states, 0] = pairs[outcome.policy[: len(states)]]
    return Outcome(bounds, choices[:, 0], False)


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
