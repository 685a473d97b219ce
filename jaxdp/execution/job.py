"""Solving a concrete batch in slices, between which the host can report, save, regroup or stop."""

import collections
import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import numpy as np

from jaxdp.execution.batch import Batch, store_rows
from jaxdp.execution.checkpoint import Checkpoint
from jaxdp.execution.deadline import Deadline
from jaxdp.execution.fingerprint import fingerprint
from jaxdp.execution.options import Options
from jaxdp.execution.placement import Placement
from jaxdp.execution.programs import OneKernel
from jaxdp.execution.progress import ProgressBar
from jaxdp.execution.schedules import LAUNCH_ENTRIES, InTurn, Schedule, like_accelerator
from jaxdp.execution.slices import Attempt, Layout, Slice, Solve, Start
from jaxdp.solvers.loop import Algorithm
from jaxdp.solvers.solution import Solution, Status

_ONE_STEP = 1e-6  # sweeps
_LEAST_SHARE = 0.05  # seconds
_RUNNING, _STALLED = int(Status.RUNNING), int(Status.STALLED)
_FIELDS = [field.name for field in dataclasses.fields(Solution) if field.name != "labels"]


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Members that run in one call. Their packed ``state`` is None until they have started."""

    schedule: Schedule
    members: np.ndarray
    widened: bool = False
    state: Any = None
    spent: float = 0.0  # sweeps
    attempted: bool = False  # an `Attempt` has left them a result


class Job:
    """The groups that still have work to do, and every member's latest result."""

    def __init__(self, algorithm: Algorithm, batch: Batch, placement: Placement) -> None:
        self._algorithm, self._batch, self._placement = algorithm, batch, placement
        self._may_widen = batch.mdp.dtype == np.float32 and algorithm.stops_on_tolerance
        self._x64 = jax.enable_x64.value
        schedules = placement.schedules
        self._queues: dict[Schedule, collections.deque] = {
            s: collections.deque() for s in schedules
        }
        attempt = Attempt(algorithm)
        self._attempting = {
            s for s in schedules if isinstance(s, InTurn) and attempt.suits(s.batch)
        }
        self._unfinished: set[Group] = set()
        # A batch's is a table on the host, and a single model's stays on its device.
        self._solution: Any = None
        self._lock = threading.Lock()
        # Whatever the time limit, a call takes one step: it needs a result, and a resumed run
        # must get on.
        self._advanced = self._stopped = False

    def run(self, options: Options, deadline: Deadline, state: Any = None) -> Solution:
        """``state`` is a single model's, if it has had a slice already."""
        checkpoint = self._open(options.get("checkpoint"))
        if state is not None:
            self._add(Group(self._placement.schedules[0], np.zeros(1, int), state=state))
        elif checkpoint is not None and checkpoint.saved is not None:
            self._restore(checkpoint.saved)
        else:
            for schedule in self._queues:
                self._add_all(schedule, None)
        had_work, total = bool(self._unfinished), sum(len(s.numbers) for s in self._queues)
        unit, total = ("members", total) if self._batch.shape else ("iterations", 0)

        with ProgressBar(options.get("progress"), unit, total or None) as bar:

            def attend() -> None:
                if bar.wanted:
                    bar.show(*self._progress(total))
                if checkpoint is not None and checkpoint.due and self._unfinished:
                    self._save(checkpoint)

            try:
                self._work_all(deadline, attend)
                attend()
            finally:
                self._stopped = True
                if checkpoint is not None and had_work:
                    self._save(checkpoint)
        return self._result()

    def _work_all(self, deadline: Deadline, attend: Callable[[], None]) -> None:
        lanes = [s for s, queue in self._queues.items() for _ in range(min(s.workers, len(queue)))]
        if len(lanes) <= 1:
            for schedule in lanes:
                self._work(schedule, deadline, attend)
            return
        pool = futures.ThreadPoolExecutor(len(lanes), thread_name_prefix="jaxdp")
        running = {pool.submit(self._work, s, deadline, lambda: None) for s in lanes}
        pool.shutdown(wait=False)
        while running:
            done, running = futures.wait(running, 0.1, futures.FIRST_EXCEPTION)
            for worker in done:
                worker.result()
            attend()

    def _work(self, schedule: Schedule, deadline: Deadline, attend: Callable[[], None]) -> None:
        queue, pace = self._queues[schedule], schedule.pace
        while not self._stopped:
            with self._lock:
                if not queue:
                    return
                group = queue.popleft()
            count = len(group.members)
            # Slow groups must not use up the time of those that wait.
            left = deadline.remaining
            share = max(left / (1 + len(queue) // schedule.workers), min(left, _LEAST_SHARE))
            sweeps = pace.sweeps(schedule.cost(count), share)
            sweeps = schedule.agreed(min(sweeps, schedule.longest_slice(count, group.spent)))
            if not sweeps and self._advanced:
                return
            sweeps, started = max(sweeps, _ONE_STEP), time.perf_counter()
            state, solution = self._slice(group, sweeps)
            status = np.asarray(solution.status).reshape(-1)[:count]
            # An attempt leaves no state, and may have given up early.
            busy = 0 if state is None else schedule.cost(int(np.count_nonzero(status == _RUNNING)))
            pace.observe(
                busy * sweeps, schedule.cost(count) * sweeps, time.perf_counter() - started
            )
            with self._lock:
                self._record(group, solution, status)
                later = dataclasses.replace(group, state=state, spent=group.spent + sweeps)
                if busy == schedule.cost(count):
                    # Under a time limit, all groups get their turn.
                    self._add(later, first=math.isinf(deadline.remaining))
                else:
                    self._regroup(later, status)
                self._unfinished.remove(group)
                self._advanced = True
            attend()

    def _regroup(self, group: Group, status: np.ndarray) -> None:
        """Leave the finished members behind, and start the stalled ones again in float64."""
        schedule = group.schedule
        if self._may_widen and not group.widened:
            self._add_all(schedule, group.members[status == _STALLED], widened=True)
        if not len(running := np.flatnonzero(status == _RUNNING)):
            return
        if group.state is None:
            if 2 * len(running) > len(status):  # attempts waste more than they save
                self._attempting.discard(schedule)
            self._add(Group(schedule, group.members[running], attempted=True))
        else:
            state = schedule.padded(schedule.rows(group.state, running), len(running))
            self._add(dataclasses.replace(group, members=group.members[running], state=state))

    def _slice(self, group: Group, sweeps: float) -> tuple[Any, Solution]:
        schedule, count = group.schedule, len(group.members)
        fresh = group.state is None and not (group.widened or group.attempted)
        if fresh and schedule in self._attempting:
            attempt = OneKernel(Attempt(self._algorithm))
            return None, schedule.run(attempt, group.members, (), (np.float32(sweeps),))
        light = schedule.cost(count) * schedule.entries <= LAUNCH_ENTRIES
        solve = Solve(self._algorithm, group.widened, light and like_accelerator(schedule.platform))
        layout, state = self._layout(schedule, group.widened), group.state
        if state is None:
            state, sweeps = layout.blank(schedule.row_axes(count)), -sweeps
        shared = (np.float32(sweeps),)
        return schedule.run(Slice(solve, layout), group.members, (state,), shared, group.widened)

    def _layout(self, schedule: Schedule, widened: bool) -> Layout:
        start = schedule.viewing(Start(Solve(self._algorithm, widened)))
        return Layout.of(start, schedule.batch, widened or self._x64)

    def _add(self, group: Group, first: bool = False) -> None:
        self._unfinished.add(group)
        queue = self._queues[group.schedule]
        (queue.appendleft if first else queue.append)(group)

    def _add_all(self, schedule: Schedule, members: Any, widened: bool = False) -> None:
        for chunk in schedule.chunks(members):
            self._add(Group(schedule, chunk, widened))

    def _record(self, group: Group, solution: Solution, status: np.ndarray) -> None:
        numbers = group.schedule.numbers[group.members]
        which: Any = slice(len(status))
        if (
            group.widened or group.attempted
        ):  # the earlier result stands until there is a better one
            bounds = group.schedule.rows(solution.error_bound, which)
            before = np.asarray(self._solution.error_bound).reshape(-1)[numbers]
            which = np.flatnonzero((status != _RUNNING) | (bounds <= before))
        if self._batch.shape:
            rows = group.schedule.rows(solution, which)
            self._solution = store_rows(self._solution, self._batch.size, numbers[which], rows)
        elif len(numbers[which]):
            self._solution = solution

    def _progress(self, total: int) -> tuple[int, float | None]:
        with self._lock:
            solution, groups = self._solution, list(self._unfinished)
        if solution is None:
            return 0, None
        if not self._batch.shape:
            return int(solution.iterations), float(solution.error_bound)
        waiting = sum(
            len(group.members) for group in groups if group.state is None and not group.attempted
        )
        bounds = solution.error_bound[solution.status == _RUNNING]
        return total - waiting - len(bounds), bounds.max() if len(bounds) else None

    def _result(self) -> Solution:
        solution = self._solution
        if self._unfinished:
            solution = jax.tree.map(np.array, solution)
            status, bound = solution.status.reshape(-1), solution.error_bound.reshape(-1)
            for group in self._unfinished:
                numbers = group.schedule.numbers[group.members]
                if group.state is None and not (group.widened or group.attempted):
                    status[numbers], bound[numbers] = _RUNNING, np.inf
                late = (status[numbers] == _RUNNING) | (status[numbers] == _STALLED) & group.widened
                status[numbers[late]] = Status.TIME_LIMIT
        if self._batch.shape:
            solution = self._placement.gathered(solution)
        return self._placement.over_states(solution)

    def _open(self, path: Any) -> Checkpoint | None:
        if path is None:
            return None
        if self._placement.spans_processes:
            raise ValueError("checkpoint does not work for a solve that spans several processes")
        # The state's types tell apart versions of an algorithm that could not resume each other.
        types = self._layout(self._placement.schedules[0], False).types
        identity = fingerprint(self._algorithm, self._batch.operands, str(types))
        return Checkpoint(path, "solver checkpoint", identity)

    def _save(self, checkpoint: Checkpoint) -> None:
        with self._lock:
            groups, solution = list(self._unfinished), jax.tree.map(np.array, self._solution)
        if solution is None:
            return
        arrays = {name: x for name in _FIELDS if (x := getattr(solution, name)) is not None}
        parts = collections.defaultdict(list)
        for group in groups:
            stage = _stage(group.widened, group.state is not None, group.attempted)
            parts[stage].append(group.schedule.numbers[group.members])
            for i, rows in enumerate(
                group.schedule.rows(group.state or [], slice(len(group.members)))
            ):
                parts[f"{stage}_{i}"].append(rows)
        checkpoint.save({**arrays, **{name: np.concatenate(x) for name, x in parts.items()}})

    def _restore(self, saved: dict[str, np.ndarray]) -> None:
        """Members go by their numbers, so they can resume on other cores or devices."""
        self._solution = Solution(**{name: saved[name] for name in _FIELDS if name in saved})
        for schedule, *flags in itertools.product(self._queues, *[(False, True)] * 3):
            stage, (widened, started, attempted) = _stage(*flags), flags
            _, members, rows = np.intersect1d(
                schedule.numbers, saved.get(stage, ()), return_indices=True
            )
            for chunk, at in zip(schedule.chunks(members), schedule.chunks(rows), strict=True):
                state = None
                if started:
                    count = len(self._layout(schedule, widened).types)
                    state = [saved[f"{stage}_{i}"][at] for i in range(count)]
                    state = schedule.padded(state, len(chunk))
                self._add(Group(schedule, chunk, widened, state, attempted=attempted))


def _stage(widened: bool, started: bool, attempted: bool) -> str:
    return ("paused" if started else "waiting") + "_widened" * widened + "_again" * attempted
