"""Timing other solvers. Each is optional, and runs in a process of its own interpreter."""

import multiprocessing
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.cases import Case
from benchmarks.peers.solvers import PEERS, solve_all
from benchmarks.timing import ROOT, in_new_processes

START = "from benchmarks.peers.worker import serve; serve({})"
STDERR = 2
PATIENCE = 120  # seconds, for anything but a solve


class Setting:
    """One way to run a peer: `Setting("mdpsolver", "mpi", k=10)`."""

    def __init__(self, peer: str, method: str, **knobs: Any) -> None:
        self.peer, self.method, self.knobs = peer, method, knobs
        self.needs_correction = PEERS[peer].needs_correction

    def __str__(self) -> str:
        method = self.method.upper() if len(self.method) <= 3 else self.method
        knobs = [key if value is True else f"{key}={value}" for key, value in self.knobs.items()]
        return " ".join([self.peer, method, *knobs])


def mpi(peer: str, *sweeps: int, **knobs: Any) -> list[Setting]:
    """Modified policy iteration, at each of these numbers of evaluation sweeps."""
    return [Setting(peer, "mpi", k=k, **knobs) for k in sweeps]


class PeerError(Exception):
    """A peer raised an error, or its process died."""


class Process:
    """A worker, started when first needed and again after it has been stopped.

    `setup` is Python code that it runs before it imports anything.
    """

    def __init__(self, python: str, setup: str = "") -> None:
        self.python, self.setup = os.path.abspath(python), setup
        self.process: subprocess.Popen | None = None
        self.versions: dict[str, str | None] = {}

    def start(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        code = f"{self.setup}\n{START.format(theirs.fileno())}"
        command = [self.python, "-c", code]
        self.process = subprocess.Popen(
            command, cwd=ROOT, pass_fds=[theirs.fileno()], stdout=STDERR
        )
        theirs.close()
        self.case: Case | None = None
        self.versions.clear()

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.connection.close()
            self.process = None

    def version(self, peer: str) -> str | None:
        if self.process is None or peer not in self.versions:
            self.versions[peer] = self.call("version", peer)
        return self.versions[peer]

    def call(
        self, method: str, *arguments: Any, cap: float = PATIENCE, patience: float = PATIENCE
    ) -> Any:
        """Run a method of the worker. Raises `TimeoutError` if one solve outlasts `cap`."""
        if self.process is None:
            self.start()
        status, wait = "building", patience
        try:
            self.connection.send((method, arguments))
            while status in ("building", "solving"):
                if not self.connection.poll(wait):
                    self.stop()
                    raise TimeoutError if status == "solving" else PeerError("no answer in time")
                status, result = self.connection.recv()
                wait = cap if status == "solving" else patience
        except (EOFError, ConnectionError):
            self.stop()
            raise PeerError("its process died") from None
        if status == "failed":
            raise PeerError(result)
        return result


class Peers:
    """Finds each peer in this interpreter or, failing that, in one of `pythons`."""

    def __init__(self, pythons: list[str]) -> None:
        self.processes = [Process(python) for python in [sys.executable, *pythons]]
        self.versions: dict[str, str] = {}  # of the peers that have run

    def _find(self, peer: str) -> Process | None:
        for process in self.processes:
            if version := process.version(peer):
                self.versions[PEERS[peer].package] = version
                return process
        return None

    def time(self, case: Case, setting: Setting, cap: float, seconds: float = 1.0) -> dict:
        """The `seconds` from arrays, those of the `solve` alone, and the `answer`; or why not.

        A solve that is stopped after `cap` seconds is marked `capped`. Runs are repeated until
        they have taken `seconds`.
        """
        result = {"peer": str(setting), "package": setting.peer}
        knobs = {"method": setting.method, **setting.knobs}
        try:
            if (process := self._find(setting.peer)) is None:
                return result | {"failed": "not installed"}
            if process.case is not case:
                process.call("load", case)
                process.case = case
            return result | process.call("measure", setting.peer, knobs, seconds, cap=cap)
        except TimeoutError:
            return result | {"solve": cap, "seconds": cap, "capped": True}
        except PeerError as error:
            return result | {"failed": str(error)}

    def script(self, case: Case, setting: Setting) -> tuple | None:
        """The answer and the seconds of a whole script, once numba's cache has been filled."""
        if (process := self._find(setting.peer)) is None:
            return None
        if PEERS[setting.peer].convert is Case.csr and case.successors is not None:
            case = replace(case, matrix=case.csr(), successors=None, probabilities=None)
        call = partial(solve_all, case, setting.peer, {"method": setting.method, **setting.knobs})
        return in_new_processes(call, 1, process.python)[0]

    def close(self) -> None:
        for process in self.processes:
            process.stop()
