"""The components in order: by sweeps where those are quick, and else by policy iteration."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxdp.chains.components import Components, Graph, Work, sparse, strong_components
from jaxdp.solution import Status
from jaxdp.solvers.ordered.improvement import Outcome
from jaxdp.solvers.ordered.loops import solve_loops
from jaxdp.solvers.ordered.sweeps import EPSILON, LARGEST, LOWER, Bonus, Buffers, Rule, sweep

# A slow component takes the next cyclic ones along, up to this many states or this share of
# all. Many small ones then share the fixed costs of policy iteration.
_WINDOW, _SHARE = 100_000, 1 / 32
# The rows of a larger component do not fit in a core's cache, so their order in memory matters.
_CACHED = 1 << 14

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
        sizes, negligible = abs(values), max(_NEGLIGIBLE, np.finfo(self.dtype).tiny.item())
        sizes -= errors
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
            sizes *= self.relative
            sizes += negligible
            within |= errors <= sizes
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
        outcome, late = _carry_out(_attempt(graph, values, rule), out_of_time)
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
    (low, high), status = outcome.bounds, Status.STALLED
    values = (low + high) / 2  # only an invalid value is large enough to overflow
    values[(values < _NEGLIGIBLE) & (values > -_NEGLIGIBLE)] = 0
    values = values.astype(dtype, copy=False).astype(np.float64, copy=False)
    errors = high - values
    np.maximum(errors, values - low, out=errors)
    errors *= 1 + 2 * EPSILON
    np.fmax(errors, 0, out=errors)  # which is NaN between equal infinities
    if (low == np.inf).any():
        status = Status.UNBOUNDED
    elif outcome.proved and (~((values > -LARGEST) & (values < LARGEST)) & (high != -np.inf)).any():
        status = Status.INVALID
    if status != Status.STALLED or not outcome.proved:
        errors[:] = np.inf
    return Answer(values, errors, outcome.policy, status, attempt)


def _attempt(graph: Graph, values: np.ndarray, rule: Rule) -> Work[Outcome]:
    # States from which nothing can be earned or lost are worth 0, and need no sweeps.
    paying = None if rule.must_end else values != 0
    if paying is not None and graph.rewards.any():
        paying |= graph.any_pair(graph.rewards != 0)
    order, opens = components = strong_components(graph, paying)
    if (worst := graph.rewards.min(initial=0)) < 0 and graph.rewards.max() <= 0:
        # From above, costs would build up by one step a sweep in every cycle. From below, a way
        # out is taken as soon as it is seen.
        values = values.copy()
        values[order] = max(worst * len(order), -LARGEST)
    bounds = np.broadcast_to(values, (2, graph.size))
    # A stretch of the order in which no component opens belongs to a large one.
    stretches = opens[: len(opens) // _CACHED * _CACHED].reshape(-1, _CACHED)
    if 4 * _CACHED * np.count_nonzero(~stretches.any(1)) <= len(order):
        return (yield from _in_order(components, rule, graph, bounds))
    renumbered = functools.partial(_in_order, Components(np.arange(len(order)), opens), rule)
    return (yield from _in_part(renumbered, graph, order, Outcome(bounds, graph.starts[:-1], True)))


def _in_order(
    components: Components, rule: Rule, graph: Graph, bounds: np.ndarray
) -> Work[Outcome]:
    """Sweep up to a slow component, solve that by policy iteration, and go on."""
    model, done = Buffers.of(graph, components), 0
    starts = model.component_starts[: model.components + 1]
    known = Outcome(bounds, graph.starts[:-1], True)
    with contextlib.suppress(TimeoutError):
        while known.proved or (rule.capped and known.bounds.max() < np.inf):
            swept = yield from sweep(model, rule.plain(), known.bounds, known.policy, done)
            known = Outcome(swept.bounds, swept.choices[LOWER], known.proved)
            if (slow := swept.component) == model.components:
                return known
            # Sweeps may have left an infinity that the graph will not confirm.
            unsolved = np.zeros(graph.size, bool)
            unsolved[components.order[starts[slow] :]] = True
            known = known._replace(
                bounds=np.where(np.isinf(swept.bounds) & unsolved, 0, swept.bounds)
            )
            reach = np.searchsorted(starts, starts[slow] + max(_WINDOW, int(_SHARE * graph.size)))
            done = slow + 1 + int(np.flatnonzero(model.cyclic[slow : reach - 1]).max(initial=0))
            states = np.sort(components.order[starts[slow] : starts[done]])
            known = yield from _in_part(
                functools.partial(solve_loops, rule=rule), graph, states, known
            )
    return known._replace(proved=False)


def _in_part(
    solve: Callable[..., Work[Outcome]], graph: Graph, states: np.ndarray, known: Outcome
) -> Work[Outcome]:
    """Solve ``states`` as a model of their own, in which the others are terminal."""
    pairs, starts = graph.pairs_of(states)
    rows, numbers = graph.moves[pairs], np.zeros(graph.size, np.int32)
    numbers[rows.indices] = 1
    numbers[states] = 0
    included = np.r_[states, np.flatnonzero(numbers)]
    numbers[included] = np.arange(len(included))
    moves = sparse(rows.data, numbers.take(rows.indices), rows.indptr, len(included))
    starts = np.pad(starts, (0, len(included) - len(states)), "edge")
    bounds, policy = np.array(known.bounds), known.policy.copy()
    found = yield from solve(
        Graph(starts, moves, graph.rewards.take(pairs)), bounds.take(included, 1)
    )
    for side, values in zip(bounds, found.bounds, strict=True):
        side[states] = values[: len(states)]
    policy[states] = pairs.take(found.policy[: len(states)])
    return Outcome(bounds, policy, known.proved and found.proved)
