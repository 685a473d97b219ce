"""The one host driver. It solves a concrete batch in slices of under a second.

Between slices it can show progress, save, stop, leave finished members behind, and give the others
a program that has more to offer.
"""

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

from jaxdp import programs
from jaxdp.loop import WIDENED_AFTER, Slice, Stage, fits_kernel
from jaxdp.program_cache import code_digest
from jaxdp.runtime import tuning
from jaxdp.runtime.batch import Batch, store_rows
from jaxdp.runtime.checkpoint import SolverCheckpoint, is_recognisable
from jaxdp.runtime.placement import Placement, outside_any_mesh
from jaxdp.runtime.schedules import Schedule, Together
from jaxdp.runtime.watch import Deadline, Watch
from jaxdp.solution import Solution, Status
from jaxdp.stepping import Light

_ONE_STEP = 1e-6  # sweeps
_LEAST_SHARE = 0.05  # seconds
_RUNNING = int(Status.RUNNING)
_FIELDS = [field.name for field in dataclasses.fields(Solution) if field.name != "labels"]


def drive(batch: Batch, watch: Watch, devices: list[jax.Device] | None) -> Solution:
    """``batch`` holds a model and a `Problem`."""
    with outside_any_mesh():
        saved: dict[str, np.ndarray] = {}
        if watch.checkpoint:
            if jax.process_count() > 1 and Placement.of(batch, devices).spans_processes:
                raise ValueError(
                    "checkpoint does not work for a solve that spans several processes"
                )
            batch, saved = _resumed(batch, watch.checkpoint)
        driver = Driver(batch, Placement.of(batch, devices), watch.may_stop)
        driver.restore(saved) if saved else driver.start()
        counted = ("members", driver.members) if batch.shape else ("iterations", None)
        with watch.over(driver, *counted) as attend:
            return driver.run(watch.deadline, attend)


def _resumed(batch: Batch, checkpoint: SolverCheckpoint) -> tuple[Batch, dict[str, np.ndarray]]:
    """The state to go on from exactly, or else a batch that starts from the saved values."""
    mdp, problem = batch.operands
    # The states that are stored mean something only to this code, on a model padded as this is.
    layout = mdp.num_states, mdp.sweep_entries, batch.axes
    saved = checkpoint.resume(f"{code_digest()} {layout}" if is_recognisable(mdp) else "")
    if saved or not checkpoint.saved:
        return batch, saved
    start = checkpoint.values(batch.size, mdp.num_states).astype(mdp.dtype)
    settings = dataclasses.replace(problem.settings, resumed_values=start.reshape(*batch.shape, -1))
    return Batch.of(mdp, dataclasses.replace(problem, settings=settings)), {}


class Pace:
    """How many sweeps of one member take a second: at first a guess, then as measured."""

    def __init__(self, schedule: Schedule) -> None:
        mdp, width = schedule.batch.mdp, schedule.width if isinstance(schedule, Together) else 1
        # Computing an entry takes longer than reading it.
        entries = width * schedule.entries * (1 if mdp.transition_storage else 2)
        rate, overhead = tuning.CPU_PACE if schedule.device.platform == "cpu" else tuning.GPU_PACE
        self._rate, self._measured = width * rate / (entries + overhead), False
        # Each slice also touches fresh memory for all its vectors, which a long one must outweigh.
        self._seconds = tuning.SLICE_SECONDS * (1 + min(mdp.num_states / 1e6, 1))

    def sweeps(self, members: int, remaining: float) -> float:
        """The next slice of a group of ``members``, which may take ``remaining`` seconds."""
        rate = self._rate / members
        usual = min(max(rate * self._seconds, tuning.LEAST_SWEEPS), tuning.MOST_SWEEPS)
        return min(usual, rate * remaining / (1.5 if self._measured else 8))

    def observe(self, done: float, allowed: float, seconds: float) -> None:
        """The time may include compiling, so it only limits the rate from both sides."""
        if math.isfinite(allowed) and seconds > 0:
            self._rate = min(max(self._rate, done / seconds), max(done, allowed) / seconds)
            self._measured |= done >= allowed / 2


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Members that run in one call. Their ``state`` is None until they have started."""

    schedule: Schedule
    members: np.ndarray
    stage: Stage
    state: Any = None
    spent: float = 0.0  # sweeps
    fallbacks: bool = False  # whether one of them may be waiting for a fallback


class Driver:
    """The groups that still have work to do, and every member's latest result.

    A ``resumable`` run keeps every member's state, so that it can be stopped at any time.
    """

    def __init__(self, batch: Batch, placement: Placement, resumable: bool) -> None:
        self._batch, self._placement, self._resumable = batch, placement, resumable
        self._mdp, self._problem = batch.operands
        self._may_widen = self._mdp.dtype == np.float32 and self._problem.algorithm.may_widen
        self._small = fits_kernel(self._mdp, self._problem)
        self._queues = {schedule: collections.deque[Group]() for schedule in placement.schedules}
        self._paces = {schedule: Pace(schedule) for schedule in placement.schedules}
        #: How many this process solves.
        self.members = sum(len(schedule.numbers) for schedule in placement.schedules)
        self.unfinished: set[Group] = set()
        # A batch's is a table on the host, and a single model's stays on its device.
        self._solution: Any = None
        # The results of groups that go on stay on the device until somebody asks for them.
        self._unrecorded: dict[Group, tuple[Solution, np.ndarray]] = {}
        self._on_device = False  # whether `_solution` is that of one group, as its device gave it
        self._lock = threading.Lock()
        # Whatever the time limit, a call takes one step: it needs a result, and a resumed run
        # must get on.
        self._advanced = self._stopped = False

    def start(self) -> None:
        """Queue every member, with the algorithm that its discount needs."""
        for schedule in self._queues:
            mdp, members = schedule.batch.mdp, np.arange(schedule.batch.size)
            is_one = np.zeros(len(members), bool)
            if mdp.maybe_undiscounted and self._problem.algorithm.undiscounted() is not None:
                is_one = np.broadcast_to(np.asarray(mdp._complement) == 0, schedule.batch.shape)
                self._add_all(schedule, members[is_one.ravel()], Stage(undiscounted=True))
            self._add_all(schedule, members[~is_one.ravel()], Stage())

    def run(self, deadline: Deadline, attend: Callable[[], None]) -> Solution:
        """``attend`` is called between slices, on the caller's thread."""
        lanes = [s for s, queue in self._queues.items() for _ in range(min(s.workers, len(queue)))]
        try:
            if len(lanes) == 1:
                self._work(lanes[0], deadline, attend)
            elif lanes:
                pool = futures.ThreadPoolExecutor(len(lanes), thread_name_prefix="jaxdp")
                running = {pool.submit(self._work, s, deadline, lambda: None) for s in lanes}
                pool.shutdown(wait=False)
                while running:
                    done, running = futures.wait(running, 0.1, futures.FIRST_EXCEPTION)
                    for worker in done:
                        worker.result()
                    attend()
        finally:
            self._stopped = True
        return self._result()

    def _work(self, schedule: Schedule, deadline: Deadline, attend: Callable[[], None]) -> None:
        queue, pace = self._queues[schedule], self._paces[schedule]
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
            state, solution, done = schedule.run(
                self._slice(group),
                group.members,
                (group.state,),
                (np.float32(sweeps),),
                group.stage.widened,
            )
            status = np.asarray(solution.status).reshape(-1)[:count]
            running = np.flatnonzero(status == _RUNNING)
            fallbacks = group.fallbacks
            if len(running):
                done = np.asarray(done).reshape(-1)[:count]
                fallbacks |= bool((done[running] < np.float32(sweeps)).any())
                work = (
                    done.max() * schedule.cost(count)
                    if isinstance(schedule, Together)
                    else done.sum()
                )
                seconds = time.perf_counter() - started
                pace.observe(float(work), schedule.cost(count) * sweeps, seconds)
            with self._lock:
                self._unrecorded.pop(group, None)
                later = Group(
                    schedule, group.members, group.stage, state, group.spent + sweeps, fallbacks
                )
                # Under a time limit, all groups get their turn.
                if schedule.regroups(count, len(running)):
                    self._record(group, solution, status)
                    self._regroup(later, status, running, first=math.isinf(left))
                else:
                    self._unrecorded[later] = solution, status
                    self._add(later, first=math.isinf(left))
                self.unfinished.remove(group)
                self._advanced = True
            attend()

    def _slice(self, group: Group) -> Slice:
        schedule, first = group.schedule, not group.spent and group.state is None
        small = self._small and group.stage == Stage() and schedule.fuses
        load = schedule.cost(len(group.members)) * schedule.entries
        return Slice(
            group.stage,
            fallbacks=group.fallbacks or group.stage != Stage() or (small and not first),
            keeps_state=self._resumable or not (first and small),
            small=small,
            light=tuning.light(load, self._mdp.num_actions) if schedule.accelerated else Light(),
        )

    def _regroup(self, group: Group, status: np.ndarray, running: np.ndarray, first: bool) -> None:
        """Leave the finished members behind, and start the stalled ones again in float64."""
        schedule, members = group.schedule, group.members
        if self._may_widen and not group.stage.widened:
            stuck = members[np.isin(status, WIDENED_AFTER)]
            self._add_all(schedule, stuck, group.stage._replace(widened=True))
        if len(running):
            state = schedule.padded(schedule.rows(group.state, running), len(running))
            self._add(dataclasses.replace(group, members=members[running], state=state), first)

    def _add(self, group: Group, first: bool = False) -> None:
        self.unfinished.add(group)
        queue = self._queues[group.schedule]
        (queue.appendleft if first else queue.append)(group)

    def _add_all(self, schedule: Schedule, members: np.ndarray, stage: Stage) -> None:
        for chunk in schedule.chunks(members):
            self._add(Group(schedule, chunk, stage))

    def _record(self, group: Group, solution: Solution, status: np.ndarray) -> None:
        numbers = group.schedule.numbers[group.members]
        which: Any = slice(len(status))
        if group.stage.widened:  # the float32 result stands until there is a better one
            bounds = group.schedule.rows(solution.error_bound, which)
            before = np.asarray(self._solution.error_bound).reshape(-1)[numbers]
            which = np.flatnonzero((status != _RUNNING) | (bounds <= before))
        if self._is_final(group, status):
            self._solution, self._on_device = solution, True
        elif self._batch.shape:
            rows = group.schedule.rows(solution, which)
            self._solution = store_rows(self._solution, self._batch.size, numbers[which], rows)
        elif len(numbers[which]):
            self._solution = solution

    def _is_final(self, group: Group, status: np.ndarray) -> bool:
        """Whether these are the results of the whole batch, and lie where they are wanted."""
        waiting = (_RUNNING, *WIDENED_AFTER * self._may_widen)
        return (
            isinstance(self._placement.members, jax.Device)
            and isinstance(group.schedule, Together)
            and len(status) == self._batch.size
            and not group.stage.widened
            and not np.isin(status, waiting).any()
        )

    def _latest(self) -> Any:
        while self._unrecorded:
            group, results = self._unrecorded.popitem()
            self._record(group, *results)
        return self._solution

    def _result(self) -> Solution:
        solution = self._latest()
        if self._on_device:
            if solution.status.shape == self._batch.shape:
                return solution
            return programs.call(_as_batch, (self._batch.shape,), solution)
        if self.unfinished:
            solution = jax.tree.map(np.array, solution)
            status, bound = solution.status.reshape(-1), solution.error_bound.reshape(-1)
            for group in self.unfinished:
                numbers = group.schedule.numbers[group.members]
                if group.state is None and not group.stage.widened:
                    status[numbers], bound[numbers] = _RUNNING, np.inf
                late = np.isin(status[numbers], (_RUNNING, *WIDENED_AFTER * self._may_widen))
                status[numbers[late]] = Status.TIME_LIMIT
        if self._batch.shape:
            solution = self._placement.gathered(solution)
        return self._placement.over_states(solution)

    def progress(self) -> tuple[int, float | None]:
        """The iterations or members that are done, and the largest bound of what is not."""
        with self._lock:
            solution, groups = self._latest(), list(self.unfinished)
        if solution is None:
            return 0, None
        if not self._batch.shape:
            return int(solution.iterations), float(solution.error_bound)
        running = np.asarray(solution.status) == _RUNNING
        bounds = np.asarray(solution.error_bound)[running]
        done = self.members
        for group in groups:
            numbers = group.schedule.numbers[group.members]
            done -= len(numbers) if group.state is None else int(running[numbers].sum())
        return done, bounds.max() if len(bounds) else None

    def saved(self) -> dict[str, np.ndarray]:
        """The results so far, then the members and states of the unfinished groups by stage."""
        with self._lock:
            groups, solution = list(self.unfinished), jax.tree.map(np.array, self._latest())
        if not self._advanced:
            return {}
        if self._on_device:
            solution = _as_batch((self._batch.size,), solution)
        arrays = {name: x for name in _FIELDS if (x := getattr(solution, name)) is not None}
        parts = collections.defaultdict(list)
        for group in groups:
            name, count = _name(group.stage, group.state is not None), len(group.members)
            parts[name].append(group.schedule.numbers[group.members])
            for i, rows in enumerate(group.schedule.rows(group.state or [], slice(count))):
                parts[f"{name}_{i}"].append(rows)
        return {**arrays, **{name: np.concatenate(x) for name, x in parts.items()}}

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        """Members go by their numbers, so they can resume on other cores or devices."""
        self._solution = Solution(**{name: saved[name] for name in _FIELDS if name in saved})
        either = False, True
        stages = itertools.starmap(Stage, itertools.product(either, either))
        for schedule, stage, started in itertools.product(self._queues, stages, either):
            name = _name(stage, started)
            _, members, rows = np.intersect1d(
                schedule.numbers, saved.get(name, ()), return_indices=True
            )
            names = (f"{name}_{i}" for i in itertools.count())
            leaves = [saved[each] for each in itertools.takewhile(saved.__contains__, names)]
            for chunk, at in zip(schedule.chunks(members), schedule.chunks(rows), strict=True):
                state = schedule.padded([leaf[at] for leaf in leaves], len(chunk))
                self._add(Group(schedule, chunk, stage, state if started else None, 0.0, started))


def _as_batch(shape: tuple[int, ...], rows: Solution) -> Solution:
    return jax.tree.map(lambda x: x[: math.prod(shape)].reshape(shape + x.shape[1:]), rows)


def _name(stage: Stage, started: bool) -> str:
    suffix = "_undiscounted" * stage.undiscounted + "_widened" * stage.widened
    return ("paused" if started else "waiting") + suffix
