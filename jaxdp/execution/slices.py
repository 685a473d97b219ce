"""One member's solve as a compiled slice of work, which the host repeats until it has ended."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxdp.execution.batch import Batch
from jaxdp.models.arrays import Array, adopt, empty
from jaxdp.models.base import MDP
from jaxdp.solvers.loop import Algorithm, Arguments, Run, State, attempt, can_attempt
from jaxdp.solvers.solution import Solution, Status

# Slices aim at this long, so that Ctrl-C, progress and checkpoints answer within a second.
_SECONDS = 0.7
# Each slice prepares its context and forms an answer again, which costs a sweep or two.
LEAST_SWEEPS = 32.0
# The loop counts them in float32.
_MOST_SWEEPS = 2.0**20
_STEPS_PER_CHECK = 8
_SMALL_LEAF = 256
_FINDING = threading.Lock()


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """A `State` as a few vectors: small arrays are joined, as each costs a call microseconds."""

    structure: Any
    leaves: list[jax.ShapeDtypeStruct]
    _blanks: dict[tuple[int, ...], list[Array]] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(start: Callable, batch: Batch, x64: bool) -> "Layout":
        """For the state that ``start`` gives one member. The same question gets the same object."""
        with _FINDING:  # two threads with a layout each would compile a program each
            return _layout(start, batch.structure, batch.member_types, x64)

    @functools.cached_property
    def _bundles(self) -> list[list[int]]:
        bundles: dict[Any, list[int]] = {}
        for i, leaf in enumerate(self.leaves):
            bundles.setdefault(leaf.dtype.name if leaf.size <= _SMALL_LEAF else i, []).append(i)
        return list(bundles.values())

    @functools.cached_property
    def types(self) -> list[tuple[int, Any]]:
        """The length and dtype of each packed vector."""
        bundles = [[self.leaves[i] for i in bundle] for bundle in self._bundles]
        return [(sum(leaf.size for leaf in bundle), bundle[0].dtype) for bundle in bundles]

    def blank(self, axes: tuple[int, ...]) -> list[Array]:
        """Packed arrays for members that have no state yet. Untouched, they take no memory."""
        if axes not in self._blanks:
            self._blanks[axes] = [adopt(empty((*axes, size), dtype)) for size, dtype in self.types]
        return self._blanks[axes]

    def pack(self, state: State) -> list[Array]:
        leaves = jax.tree.leaves(state)
        return [jnp.concatenate([leaves[i].ravel() for i in bundle]) for bundle in self._bundles]

    def unpack(self, packed: list[Array]) -> State:
        leaves = {}
        for bundle, vector in zip(self._bundles, packed, strict=True):
            parts = lax.split(vector, [self.leaves[i].size for i in bundle])
            for i, part in zip(bundle, parts, strict=True):
                leaves[i] = part.reshape(self.leaves[i].shape)
        return self.structure.unflatten(leaves[i] for i in range(len(leaves)))


@functools.lru_cache(maxsize=512)
def _layout(start: Callable, structure: Any, types: tuple, x64: bool) -> Layout:
    with jax.enable_x64(x64):
        operands = structure.unflatten(jax.ShapeDtypeStruct(*each) for each in types)
        leaves, state = jax.tree.flatten(jax.eval_shape(lambda at: start(*at), operands))
    return Layout(state, leaves)


@dataclasses.dataclass(frozen=True)
class Solve:
    """A member's whole solve; ``widened`` runs a float32 one in float64, which rounds less."""

    algorithm: Algorithm
    widened: bool = False
    #: Whether testing a loop's condition costs more than a step, as on a lightly loaded GPU.
    launch_bound: bool = False

    def __call__(self, mdp: MDP, arguments: Arguments) -> Solution:
        with jax.enable_x64(self.widened or jax.enable_x64.value):
            run = self.run(mdp, arguments)
            return run.finish(self.advance(run, run.start(), np.inf))

    def run(self, mdp: MDP, arguments: Arguments) -> Run:
        def widen(x: Array) -> Array:
            return x.astype(np.float64) if x.dtype == np.float32 else x

        dtype = mdp.dtype
        if self.widened:
            mdp, arguments = mdp.widened(), jax.tree.map(widen, arguments)
        return Run.of(self.algorithm, mdp.process(), arguments, dtype)

    def advance(self, run: Run, state: State, sweeps: Array) -> State:
        if not self.launch_bound or _has_open_loop(jax.make_jaxpr(run.step)(state).jaxpr):
            return run.advance(state, sweeps)

        def unfinished(carry: tuple[State, Array]) -> Array:
            return (carry[0].status == Status.RUNNING) & (carry[1] < sweeps)

        def step(carry: tuple[State, Array], _: None) -> tuple[tuple[State, Array], None]:
            state, cost = run.step(carry[0])
            keep = functools.partial(jnp.where, unfinished(carry))
            return jax.tree.map(keep, (state, carry[1] + cost), carry), None

        # A loop of fixed length runs without asking the device how each step went.
        return lax.while_loop(
            unfinished,
            lambda carry: lax.scan(step, carry, length=_STEPS_PER_CHECK)[0],
            (state, jnp.float32(0)),
        )[0]


@dataclasses.dataclass(frozen=True)
class Start:
    solve: Solve

    def __call__(self, mdp: MDP, arguments: Arguments) -> State:
        return self.solve.run(mdp, arguments).start()


def _has_open_loop(program: Any) -> bool:
    """Whether it tests conditions anyway, which makes a wasted step cost more than a test."""
    return any(
        equation.primitive.name in ("while", "cond")
        or any(map(_has_open_loop, jaxprs_in_params(equation.params)))
        for equation in program.eqns
    )


@dataclasses.dataclass(frozen=True)
class Slice:
    """About ``abs(sweeps)`` of a solve: from its start if that is negative, else from ``packed``.

    Starting, going on and answering are one program, so that a long run compiles only once.
    """

    solve: Solve
    layout: Layout

    def __call__(
        self, mdp: MDP, arguments: Arguments, packed: list[Array], sweeps: Array
    ) -> tuple[list[Array], Solution]:
        run = self.solve.run(mdp, arguments)
        state = lax.cond(sweeps < 0, run.start, lambda: self.layout.unpack(packed))
        state = self.solve.advance(run, state, abs(sweeps))
        return self.layout.pack(state), run.finish(state)


@dataclasses.dataclass(frozen=True)
class Attempt:
    """A small member's whole solve, with no state in or out, which fits one CPU kernel.

    A member that it leaves running starts again, in slices.
    """

    algorithm: Algorithm

    def suits(self, batch: Batch) -> bool:
        x64 = jax.enable_x64.value
        return _can_attempt(self.algorithm, batch.structure, batch.member_types, x64)

    def __call__(self, mdp: MDP, arguments: Arguments, sweeps: Array) -> Solution:
        return attempt(self.algorithm, mdp.process(), arguments, sweeps)


@functools.lru_cache(maxsize=512)
def _can_attempt(algorithm: Algorithm, structure: Any, types: tuple, x64: bool) -> bool:
    mdp = structure.unflatten(jax.ShapeDtypeStruct(*each) for each in types)[0]
    return can_attempt(algorithm, jax.eval_shape(lambda mdp: mdp.process(), mdp))


class Pace:
    """How many sweeps of one member take a second: at first a guess, then as measured."""

    def __init__(self, guess: float, num_states: int) -> None:
        self._rate, self._measured = guess, False
        # Each slice also touches fresh memory for all its vectors, which a long one must outweigh.
        self._seconds = _SECONDS + min(3e-6 * num_states, 4)

    def sweeps(self, members: int, remaining: float) -> float:
        """The next slice of a group of ``members``, which may take ``remaining`` seconds."""
        rate = self._rate / members
        usual = min(max(rate * self._seconds, LEAST_SWEEPS), _MOST_SWEEPS)
        # A function model's entries can cost many times the guess.
        return min(usual, rate * remaining / (1.5 if self._measured else 32))

    def observe(self, certain: float, possible: float, seconds: float) -> None:
        """A slice did between ``certain`` and ``possible`` sweeps, as some members ended early."""
        if math.isfinite(possible) and seconds > 0:
            self._rate = min(max(self._rate, certain / seconds), possible / seconds)
            self._measured |= certain > 0
