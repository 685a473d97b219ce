"""Compiled programs. The latest are kept in memory, and any that can be on disk too.

JAX would keep every program for as long as its function lives, and each holds megabytes and
over a hundred memory maps. These are let go without touching the user's own.
"""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxdp import program_cache
from jaxdp.arrays import default_device, is_traced, refuse_after_fork, tracing

MOST_PROGRAMS = 64
_programs: collections.OrderedDict[Hashable, "_Program"] = collections.OrderedDict()
_lock = threading.Lock()


class _Program:
    def __init__(self) -> None:
        self.lock = threading.Lock()  # threads that need it at once compile it once
        self.run: Callable[..., Any] | None = None


def call[T](function: Callable[..., T], static: tuple, *arguments: Any, options: tuple = ()) -> T:
    """``function(*static, *arguments)``, compiled for these static values and array types.

    ``options`` are pairs for the compiler, which apply outside a caller's transformation.
    """
    refuse_after_fork()
    leaves, structure = jax.tree.flatten(arguments)
    inline = tracing() or is_traced(leaves) or getattr(jax.config, "jax_disable_jit", False)
    types = tuple([(x.shape, x.dtype, getattr(x, "weak_type", False)) for x in leaves])
    places = None if inline else tuple([_place(leaf) for leaf in leaves])
    what = function, static, structure, types, options, jax.enable_x64.value
    key = what, places, default_device()
    with _lock:
        if (program := _programs.get(key)) is None:
            program = _programs[key] = _Program()
            while len(_programs) > MOST_PROGRAMS:
                _programs.popitem(last=False)
        _programs.move_to_end(key)
    with program.lock:
        if program.run is None:

            def flat(*leaves: Any) -> T:
                return function(*static, *jax.tree.unflatten(structure, leaves))

            flat.__name__ = function.__name__.strip("_")
            jitted = jax.jit(flat, compiler_options=None if inline else dict(options))
            program.run = jitted if places is None else _compiled(jitted, leaves, what, places)
    return program.run(*leaves)


def _place(leaf: Any) -> Any:
    return leaf.sharding if getattr(leaf, "committed", False) else None


def _compiled(jitted: Any, leaves: list[Any], what: tuple, places: tuple) -> Callable[..., Any]:
    devices = {device for place in places if place for device in place.device_set}
    if len(devices) > 1:
        return jitted
    device = devices.pop() if devices else default_device()
    description = what, [place is not None for place in places]
    return program_cache.load_or_compile(
        description, device, lambda: jitted.lower(*leaves).compile()
    )


def clear() -> None:
    with _lock:
        _programs.clear()
