"""Timing other solvers. Each is optional, and runs in a process of its own interpreter."""

import multiprocessing
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.cases import Case
from benchmarks.peers.solvers import PEERS

ROOT = Path(__file__).resolve().parents[2]
# The checkout comes last on the path, so that the other package called jaxdp can be imported.
START = "import sys; sys.path.append({!r}); from benchmarks.peers.worker import serve; serve({})"
STDERR = 2
PATIENCE = 120  # seconds, for anything but a solve


class Setting:
    """One way to run a peer: `Setting("mdpsolver", "mpi", k=10)`."""

    def __init__(self, peer: str, method: str, **knobs: Any) -> None:
        self.peer, self.method, self.knobs = peer, method, knobs

    def __str__(self) -> str:
        method = self.method.upper() if len(self.method) <= 3 else self.method.replace("_", " ")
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
        self.python, self.setup = python, setup
        self.process: subprocess.Popen | None = None
        self.versions: dict[str, str | None] = {}

    def start(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        code = f"{self.setup}\n{START.format(str(ROOT), theirs.fileno())}"
        command = [self.python, "-P", "-c", code]
        self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdout=STDERR)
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

    def time(self, case: Case, setting: Setting, cap: float, seconds: float = 1.0) -> dict:
        """Seconds to `solve` and `from_arrays`, with the `answer`; or why there is none.

        A solve that is stopped after `cap` seconds is marked `capped`. Runs are repeated until
        they have taken `seconds`.
        """
        result = {"peer": str(setting)}
        package = PEERS[setting.peer].package
        knobs = {"method": setting.method, **setting.knobs}
        try:
            process = next((p for p in self.processes if p.version(setting.peer)), None)
            if process is None:
                return result | {"failed": "not installed"}
            label = "jaxdp (PyPI)" if package == "jaxdp" else package
            self.versions[label] = process.version(setting.peer)
            if process.case is not case:
                process.call("load", case)
                process.case = case
            return result | process.call("measure", setting.peer, knobs, seconds, cap=cap)
        except TimeoutError:
            return result | {"solve": cap, "from_arrays": cap, "capped": True}
        except PeerError as error:
            return result | {"failed": str(error)}

    def close(self) -> None:
        for process in self.processes:
            process.stop()
