"""Compiled programs on disk, so that the second run of a script starts at once.

A stale program would be a wrong answer, so the key covers all that shapes one. Anything that goes
wrong with the folder or an entry costs only the time to compile.
"""

import contextlib
import copyreg
import dataclasses
import functools
import hashlib
import os
import pickle
import platform
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout

from jaxdp.archive import replacing

MOST_BYTES = 1 << 29
_SUFFIX = ".program"

# The types of a program's results hold this object, which JAX compares by identity. Pickled by
# value, it would come back as another, and `jax.grad` would refuse those results.
copyreg.pickle(type(Layout.AUTO), lambda _: "AutoLayout")


def folder() -> Path | None:
    """None if the cache is off, if JAX's own is set up or turned off, or if it is not private."""
    chosen, config = os.environ.get("JAXDP_CACHE", ""), jax.config.values
    if chosen.lower() in ("off", "0", "false"):
        return None
    # A program that came from JAX's own cache could not be stored again: it lacks its code.
    if config["jax_compilation_cache_dir"] or not config["jax_enable_compilation_cache"]:
        return None
    try:
        path = Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("jaxdp")
        path.mkdir(0o700, parents=True, exist_ok=True)
        return path if _is_private(path.stat()) else None
    except (OSError, RuntimeError):
        return None


def _is_private(status: os.stat_result) -> bool:
    """Loading a program runs its code, so nobody else may have been able to write it."""
    return not hasattr(os, "getuid") or (
        status.st_uid == os.getuid() and not status.st_mode & 0o022
    )


def load_or_compile(description: Any, device: jax.Device, compile: Callable[[], Any]) -> Any:
    """The program that ``description`` stands for. Users' own classes and functions have no key."""
    if (directory := folder()) is None:
        return compile()
    try:
        text = repr((_spelled_out(description), _environment(device)))
    except TypeError:
        return compile()
    key = hashlib.sha256(text.encode()).digest()
    path = directory / (key.hex() + _SUFFIX)
    with contextlib.suppress(Exception):  # absent, damaged, or refused by JAX
        return _load(path, key, device)
    program = compile()
    with contextlib.suppress(Exception):  # the disk is full or read-only, or JAX cannot store it
        payload = pickle.dumps(serialize_executable.serialize(program))
        with replacing(path, mode=0o600) as file:
            file.write(hashlib.sha256(key + payload).digest() + payload)
        _evict(directory)
    return program


def _load(path: Path, key: bytes, device: jax.Device) -> Any:
    with open(path, "rb") as file:
        private, checksum, payload = (
            _is_private(os.fstat(file.fileno())),
            file.read(32),
            file.read(),
        )
    if not private or hashlib.sha256(key + payload).digest() != checksum:
        raise ValueError(f"{path} cannot be trusted")
    with contextlib.suppress(OSError):
        path.touch()
    if b"lapack_" in payload:  # JAX links LAPACK only when it lowers a call to it
        jax.jit(jax.lax.linalg.lu).lower(np.eye(1, dtype=np.float32))
    program, takes, gives = pickle.loads(payload)
    return serialize_executable.deserialize_and_load(program, takes, gives, device.client, [device])


def _evict(directory: Path) -> None:
    """Delete the programs that were used longest ago, and what killed processes left."""
    paths = [*directory.glob("[0-9a-f]" * 64 + _SUFFIX), *directory.glob(".*.partial")]
    entries = sorted(((path.stat(), path) for path in paths), key=lambda entry: -entry[0].st_mtime)
    total = 0
    for status, path in entries:
        if (total := total + status.st_size) > MOST_BYTES:
            path.unlink(missing_ok=True)


@functools.cache
def code_digest() -> str:
    """Of jaxdp's source, and the versions of what it computes with."""
    digest = hashlib.sha256(repr((jax.__version__, jaxlib.__version__, np.__version__)).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _processor() -> str:
    """Machines that share a home directory may differ in the instructions that they have."""
    features = np._core._multiarray_umath.__cpu_features__
    described = [platform.machine(), sorted(name for name, has in features.items() if has)]
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        first = file.read(1 << 13).partition("\n\n")[0].splitlines()
        described += [line for line in first if line.startswith(("flags", "Features", "model"))]
    return repr(described)


def _environment(device: jax.Device) -> tuple:
    ignored = "jax_log_compiles", "jax_explain_cache_misses", "jax_default_device"
    flags = sorted((name, repr(x)) for name, x in jax.config.values.items() if name not in ignored)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    hardware = device.platform, device.device_kind, device.id, device.client.platform_version
    variables = [os.environ.get(name) for name in ("XLA_FLAGS", "JAXDP_SCHEDULE")]
    return code_digest(), sys.version, flags, variables, hardware, _processor(), cores


def _spelled_out(value: Any) -> Any:
    """Something whose ``repr`` tells all of ``value``; ``TypeError`` if that may hide more."""
    if value is None or isinstance(value, bool | int | float | str | np.dtype):
        return value
    if isinstance(value, tuple | list | frozenset):
        parts = sorted(value) if isinstance(value, frozenset) else value
        return [_spelled_out(part) for part in parts]
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.shape, value.dtype
    if isinstance(value, jax.tree_util.PyTreeDef):
        return _spelled_out((value.node_data(), value.children()))
    if isinstance(value, type | types.FunctionType):
        ours = value.__module__.partition(".")[0] in ("jaxdp", "builtins")
        if ours and "<" not in value.__qualname__:
            return value.__module__, value.__qualname__
    elif hasattr(value, "portable"):
        if value.portable:
            return value.digest
    elif dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return _spelled_out((type(value), fields))
    raise TypeError(f"{value!r} has no key")
