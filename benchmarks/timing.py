"""Measuring time, in this process or in a new one."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    call = pickle.load(file)
with open(sys.argv[2], "wb") as file:
    pickle.dump(call(), file)
"""


def timed(function: Callable, *arguments: Any, **options: Any) -> tuple[Any, float]:
    """The result of one call, and the seconds until it was ready."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    if jax := sys.modules.get("jax"):  # a peer's process must not pay for importing it
        jax.block_until_ready(result)
    return result, time.perf_counter() - start


def best_time(function: Callable[[], Any], seconds: float = 1.0, at_least: int = 1) -> float:
    """The shortest of as many calls as start within `seconds`. Warm the function up first."""
    gc.collect()
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < at_least or time.perf_counter() < deadline:
        times.append(timed(function)[1])
    return min(times)


def in_new_processes(call: Callable, runs: int, python: str = sys.executable) -> list[tuple]:
    """The result of each of `runs` scripts that make a call, and its seconds from start to exit.

    They share a cache of jaxdp's compiled programs, which is empty for the first.
    """
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    with tempfile.TemporaryDirectory() as folder:
        given, result, outcomes = Path(folder, "call"), Path(folder, "result"), []
        with given.open("wb") as file:
            pickle.dump(call, file, protocol=5)
        environment["JAXDP_CACHE"] = tempfile.mkdtemp(dir=folder)
        command = [python, "-c", SCRIPT, given, result]
        for _ in range(runs):
            _, seconds = timed(subprocess.run, command, cwd=ROOT, env=environment, check=True)
            outcomes.append((pickle.loads(result.read_bytes()), seconds))
    return outcomes
