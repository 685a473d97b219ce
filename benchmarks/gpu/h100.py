"""Compile jaxdp's programs for an H100 on a machine without one, and count what they would do.

It needs JAX's CUDA plugin and NVIDIA's compiler, but no driver. Nothing is autotuned, so a real
card may tile matrix products otherwise.
"""

import importlib.util
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from jaxdp import programs
from jaxdp.loop import Slice
from jaxdp.runtime import schedules

MEMORY = 80 * 10**9
# The H100 SXM, in the terms of XLA's GpuTargetConfigProto.
HARDWARE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "name": '"NVIDIA H100"',
    **{f"block_dim_limit_{x}": n for x, n in [("x", 2**31 - 1), ("y", 65535), ("z", 65535)]},
    **{f"thread_dim_limit_{x}": n for x, n in [("x", 1024), ("y", 1024), ("z", 64)]},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
}
MISSING = "compiling for an H100 needs JAX's CUDA plugin: install benchmarks/gpu/requirements.txt"
# Operations that only name or reinterpret buffers.
NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


def is_available() -> bool:
    return importlib.util.find_spec("jax_cuda13_plugin") is not None


@cache
def device() -> jax.Device:
    hardware = " ".join(f"{field}: {value}" for field, value in HARDWARE.items())
    target = (
        f'gpu_device_info {{{hardware}}} platform_name: "CUDA" '
        'device_description_str: "NVIDIA H100" dnn_version_info {major: 9 minor: 10}'
    )
    return topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1").devices[
        0
    ]


class Loop(NamedTuple):
    """One trip of a loop whose condition the host reads, without the trips of such inner loops."""

    depth: int
    launches: int  # copies included
    waits: int  # its own test, the first test of each inner loop, and each branch
    steps: int  # those of a round, which the host does not wait for; or 1
    trips: int  # of its longest nest of counted loops, rounds included


@dataclass(frozen=True)
class Compiled:
    loops: list[Loop]  # each before those inside it
    launches: int  # outside all of those loops
    atomic_sums: int  # scatters that add floating-point numbers in no fixed order
    temporary_bytes: int
    argument_bytes: int
    seconds: float
    text: str


def compile_function(function: Callable, *arguments: Any) -> Compiled:
    """``jax.jit(function)`` for arguments of these shapes, with the H100 as the default device."""
    place = jax.sharding.make_single_device_sharding(device())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), arguments
    )
    start = time.perf_counter()
    with jax.default_device(device()):
        executable = jax.jit(function).lower(*shapes).compile()
    seconds, memory = time.perf_counter() - start, executable.memory_analysis()
    sizes = memory.temp_size_in_bytes, memory.argument_size_in_bytes
    return Compiled(*read(text := executable.as_text()), *sizes, seconds, text)


class _Caught(Exception):
    pass


def compile_solver(call: Callable[[], Any], **changes: Any) -> Compiled:
    """The first slice of solving that ``call()`` would give the H100. It is not run.

    ``changes`` to the fields of that `Slice` make it a later one.
    """
    run = programs.call

    def intercept(function: Callable, static: tuple, *arguments: Any, **options: Any) -> Any:
        if not (static and isinstance(static[0], Slice)):
            return run(function, static, *arguments, **options)
        work = replace(static[0], **changes)
        with jax.enable_x64(jax.enable_x64.value or work.stage.widened):
            raise _Caught(compile_function(partial(function, work, *static[1:]), *arguments))

    try:
        with (
            mock.patch.dict(os.environ, JAXDP_SCHEDULE="gpu"),
            mock.patch.object(programs, "call", intercept),
            mock.patch.object(schedules, "free_memory", lambda device: MEMORY * 3 // 4),
        ):
            call()
    except _Caught as caught:
        return caught.args[0]
    raise ValueError("the call solved nothing on the device")


def read(text: str) -> tuple[list[Loop], int, int]:
    """The first three fields of `Compiled`, from optimised HLO. A branch counts as its dearest."""
    bodies = {
        "ENTRY" if entry else name: re.findall(r"= .*?[})\]] ([a-z][\w-]*)\((.*)", body)
        for entry, name, body in re.findall(
            r"^(ENTRY )?(%\S+) [^\n]*\{$(.*?)^\}", text, re.M | re.S
        )
    }
    loops: list[Loop] = []

    def called(role: str, details: str) -> Iterator[str]:
        for names in re.findall(rf"\b{role}=(\{{.*?\}}|%[\w.-]+)", details):
            yield from re.findall(r"%[\w.-]+", names)

    def walk(depth: int, *names: str) -> Loop:
        launches, waits, steps, trips = 0, 0, 1, 1
        for operation, details in (line for name in names for line in bodies[name]):
            inner, times = Loop(depth, 0, 0, 1, 1), 1
            if operation == "while" and (n := re.search(r'trip_count":\{"n":"(\d+)', details)):
                inner, times = walk(depth, *called("body", details)), int(n[1])
            elif operation == "while" and re.search(r'run_if\)*/while"', details):  # a branch
                inner, waits = walk(depth, *called("body", details)), waits + 2
            elif operation == "while":
                place, waits = len(loops), waits + 1
                trip = walk(depth + 1, *called("(?:body|condition)", details))
                loops.insert(place, trip._replace(depth=depth, waits=trip.waits + 1))
            elif operation == "conditional":
                branches = called(r"\w+_computations?", details)
                inner, waits = max(walk(depth, branch) for branch in branches), waits + 1
            elif operation == "call":
                inner = walk(depth, *called("to_apply", details))
            else:
                launches += operation not in NO_KERNEL and not operation.endswith("-done")
            launches, waits = launches + times * inner.launches, waits + times * inner.waits
            is_round = re.search(r'round\)*/while"', details)
            steps = max(steps, times if is_round else inner.steps)
            trips = max(trips, times * inner.trips)
        return Loop(depth, launches, waits, steps, trips)

    outside = walk(0, "ENTRY")
    sums = [
        combiner
        for details in re.findall(r"= \(?[fc]\d+\[.* scatter\((.*)", text)
        for combiner in called("to_apply", details)
        if "unique_indices=true" not in details and "add" in dict(bodies[combiner])
    ]
    return loops, outside.launches, len(sums)
