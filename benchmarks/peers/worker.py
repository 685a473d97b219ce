"""The process in which peers run, so that they can be stopped and can have their own packages."""

import gc
import importlib
import importlib.metadata
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.peers.solvers import PEERS, Peer
from benchmarks.reference import corrected

# A loop over a large batch is timed on its leading members, and scaled.
MIN_MEMBERS, MAX_MEMBERS, LOOP_SECONDS = 32, 512, 0.5


def timed(function: Callable, *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - start


class Worker:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.converted: dict[Callable, tuple] = {}

    def version(self, name: str) -> str | None:
        """Import a peer and let it compile; None if it is not installed."""
        peer = PEERS[name]
        try:
            importlib.import_module(peer.module)
        except ImportError:
            return None
        if peer.module == "quantecon":
            case = Case(transitions=np.ones((1, 1, 1)), rewards=np.ones((1, 1)), discount=0.5)
            for method in ["vi", "mpi", "pi"]:
                peer.build(peer.convert(case), case, method)()
        return importlib.metadata.version(peer.package)

    def load(self, case: Case) -> None:
        self.case = case.astype(np.float64)
        self.converted.clear()

    def measure(self, name: str, knobs: dict, seconds: float) -> dict:
        """The best of up to five runs, stopping once they have taken `seconds`."""
        peer, runs, start = PEERS[name], [], time.perf_counter()
        while len(runs) < 1 + peer.takes_batches or (
            len(runs) < 5 and time.perf_counter() - start < seconds
        ):
            gc.collect()
            runs.append(self._run(peer, knobs))
        solve, build, values = min(runs, key=lambda run: run[0])
        values = np.array(values).reshape(len(values), -1)
        if peer.needs_correction or self.case.criterion == "average":
            values = corrected(self.case.member(slice(len(values))), values)
        return {"solve": solve, "from_arrays": solve + build, "answer": values}

    def _announce(self, status: str) -> None:
        """Let the time cap on a single model count its solve alone."""
        if self.case.num_members == 1:
            self.connection.send((status, None))

    def _run(self, peer: Peer, knobs: dict) -> tuple[float, float, list]:
        case = self.case
        if peer.takes_batches:
            data, converting = timed(peer.convert, case)
            values, solving = timed(peer.build(data, case, **knobs))
            return solving, converting, list(values)

        # Tabulating a function model, for a peer that needs a table, is part of solving it.
        tabulates = case.inventory is not None and not peer.takes_functions
        case, once = timed(case.tabulated) if tabulates else (case, 0.0)
        if case.shares_dynamics:
            if peer.convert not in self.converted:
                self.converted = {peer.convert: timed(peer.convert, case.member(0))}
            data, converting = self.converted[peer.convert]
            once += converting

        solving, building, values = 0.0, 0.0, []
        for index in range(min(case.num_members, MAX_MEMBERS)):
            member = case.member(index)
            if not case.shares_dynamics:
                data, converting = timed(peer.convert, member)
                building += converting
            solve, seconds = timed(peer.build, data, member, **knobs)
            building += seconds
            self._announce("solving")
            result, seconds = timed(solve)
            self._announce("building")
            solving += seconds
            values.append(result)
            if len(values) >= MIN_MEMBERS and solving + building > LOOP_SECONDS:
                break
        scale = case.num_members / len(values)
        solving, building = scale * solving, scale * building + once
        return (solving + building, 0.0, values) if tabulates else (solving, building, values)


def serve(descriptor: int) -> None:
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
            connection.send(("failed", traceback.format_exception_only(error)[-1].strip()))
