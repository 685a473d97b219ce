"""Measuring time and memory."""

import ctypes
import gc
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result of one call, and the seconds until it was ready."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def best_time(function: Callable[[], Any], seconds: float = 1.0, at_least: int = 1) -> float:
    """The shortest of as many calls as start within `seconds`. Warm the function up first."""
    gc.collect()
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < at_least or time.perf_counter() < deadline:
        times.append(timed(function)[1])
    return min(times)


def in_fresh_process(function: Callable, *arguments: Any) -> Any:
    """Call a module-level function in a new interpreter, with no caches and no memory in use."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _linux_bytes(file: str, field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path(file).read_text()).group(1))


def resident_bytes() -> int:
    """The memory that this process holds now (Linux only)."""
    return _linux_bytes("/proc/self/status", "VmRSS")


def peak_bytes() -> int:
    """The most memory that this process has held since `reset_peak` (Linux only)."""
    return _linux_bytes("/proc/self/status", "VmHWM")


def reset_peak() -> None:
    """Start a new peak. Freed memory goes back first, or its reuse would not count (glibc only)."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
