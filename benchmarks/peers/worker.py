"""The process in which peers run, so that they can be stopped and can have their own packages."""

import gc
import importlib
import importlib.metadata
import os
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.peers.solvers import PEERS, Peer
from benchmarks.timing import timed

# A loop over a large batch is timed on its leading members, and scaled.
MIN_MEMBERS, MAX_MEMBERS, LOOP_SECONDS = 32, 512, 0.3
LONG_RUN = 1.5  # seconds, beside which a warm-up makes no difference


class Worker:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.converted: dict[Callable, tuple] = {}

    def version(self, name: str) -> str | None:
        """Import a peer and let it compile; None if it is not installed."""
        peer = PEERS[name]
        try:
            importlib.import_module(peer.package)
        except ImportError:
            return None
        if peer.package == "quantecon":
            halves = np.full((2, 2, 2), 0.5)
            case = Case(transitions=halves, rewards=halves[0], discount=0.5, horizon=1)
            for method in "vi", "mpi", "pi", "backward", "stationary":
                for dynamics in halves, case.csr():
                    peer.build(dynamics, case, method)()
        return importlib.metadata.version(peer.package)

    def run(self, function: Callable, *arguments: Any) -> Any:
        """Any module-level function, for a caller that must be able to stop it."""
        gc.enable()
        return function(*arguments)

    def load(self, case: Case) -> None:
        self.given, self.case = case, case.astype(np.float64)
        self.converted.clear()

    def measure(self, name: str, knobs: dict, seconds: float) -> dict:
        """The best of up to five runs within `seconds`, and of two unless the first is long."""
        peer, runs, start = PEERS[name], [], time.perf_counter()
        for limit in np.inf, max(seconds, LONG_RUN), seconds, seconds, seconds:
            if time.perf_counter() - start > limit:
                break
            gc.collect()
            runs.append(self._run(peer, knobs))
        solve, _, values = min(runs, key=lambda run: run[0])
        from_arrays = min(solving + building for solving, building, _ in runs)
        values = np.array(values).reshape(len(values), -1)
        return {"solve": solve, "seconds": from_arrays, "answer": values}

    def _solve(self, solve: Callable, capped: bool) -> tuple[Any, float]:
        """Time a solve. If `capped`, the caller is told when it starts and ends, to stop it."""
        if not capped:
            return timed(solve)
        self.connection.send(("solving", None))
        outcome = timed(solve)
        self.connection.send(("building", None))
        return outcome

    def _run(self, peer: Peer, knobs: dict) -> tuple[float, float, list]:
        case = self.case
        if peer.takes_batches:
            data, converting = timed(peer.convert, self.given if peer.takes_float32 else case)
            solve = peer.build(data, case, **knobs)
            values, solving = self._solve(solve, capped=True)
            return solving, converting, list(values)

        # Tabulating a function model, for a peer that needs a table, is part of solving it.
        tabulates = case.inventory is not None and not peer.takes_functions
        case, once = timed(case.tabulated) if tabulates else (case, 0.0)
        # Padded rows are jaxdp's own format, and a CSR matrix of the same rows is the peer's.
        charged = not (peer.convert is Case.csr and self.case.successors is not None)
        if case.shares_dynamics:
            if peer.convert not in self.converted:
                self.converted = {peer.convert: timed(peer.convert, case.member(0))}
            data, converting = self.converted[peer.convert]
            once += charged * converting

        solving, building, values = 0.0, 0.0, []
        for index in range(min(case.num_members, MAX_MEMBERS)):
            member = case.member(index)
            if not case.shares_dynamics:
                data, converting = timed(peer.convert, member)
                building += charged * converting
            solve, seconds = timed(peer.build, data, member, **knobs)
            building += seconds
            result, seconds = self._solve(solve, capped=case.num_members == 1)
            solving += seconds
            values.append(result)
            if len(values) >= MIN_MEMBERS and solving + building > LOOP_SECONDS:
                break
        scale = case.num_members / len(values)
        solving, building = scale * solving, scale * building + once
        return (solving + building, 0.0, values) if tabulates else (solving, building, values)


def end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve(descriptor: int) -> None:
    threading.Thread(target=end_with_parent, args=[os.getppid()], daemon=True).start()
    connection = Connection(descriptor)
    worker = Worker(connection)
    gc.disable()  # collections would slow the peers that take millions of Python lists
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(("done", getattr(worker, method)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            connection.send(("failed", f"{type(error).__name__}: {error}".splitlines()[0]))
