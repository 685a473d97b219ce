"""What one backup proves about the discounted optimum, rounding included.

For any h, with d = Th - h, v* lies between Th + γ/(1-γ) min d and Th + γ/(1-γ) max d
(MacQueen, 1966), and so does the value of the greedy policy. Where episodes can end, the end
counts as one more state with d = 0.

Where they cannot, adding a constant to h changes neither limit. Solvers then keep h centred, so
that rounding grows with the spread of the values and not with their size.

Where discounts vary, γ is the β of `jaxdp.models.discounts`, and 0 always counts.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array
from jaxdp.transitions.process import Block, Process
from jaxdp.transitions.reductions import extremes, fused_argmax, fused_max


class Summary(NamedTuple):
    """What the bounds need to know about a process, found once."""

    closed: Array  # no allowed action can end an episode
    largest_reward: Array
    anchor: Array  # a state that is not terminal, if there is one


def first_live_state(process: Process) -> Array:
    if process.terminal is None:
        return np.int32(0)
    return fused_argmax((~process.terminal).astype(np.float32))[1]


def summarise(process: Process) -> Summary:
    terminal = process.terminal

    def survey(block: Block) -> tuple[Array | None, Array]:
        allowed = block.rewards != -jnp.inf
        ends = block.leaks
        if terminal is not None:
            enters = block.highest(terminal.astype(np.float32)) > 0
            ends = enters if ends is None else block.unless_terminal(ends, False) | enters
        can_end = None if ends is None else block.pairs.max((ends & allowed).astype(process.dtype))
        return can_end, block.pairs.max(jnp.where(allowed, abs(block.rewards), 0))

    can_end, rewards = process.map_blocks(survey)
    closed = jnp.bool_(True) if can_end is None else fused_max(can_end) == 0
    return Summary(closed, fused_max(rewards), first_live_state(process))


class Range(NamedTuple):
    """The extremes of a vector over the states that matter."""

    low: Array
    high: Array

    @property
    def middle(self) -> Array:
        return self.low / 2 + self.high / 2

    @property
    def radius(self) -> Array:
        return self.high / 2 - self.low / 2

    @property
    def magnitude(self) -> Array:
        return jnp.maximum(self.high, -self.low)

    def size(self, closed: Array) -> Array:
        """Of a change in the values. In a closed process, a constant one counts for nothing."""
        return jnp.where(closed, self.radius, self.magnitude)


def ranges(process: Process, closed: Array, *vectors: Array) -> list[Range]:
    """Each vector's range over non-terminal states, with 0 included unless ``closed``."""
    signed = [side for vector in vectors for side in (-vector, vector)]
    if process.terminal is not None:
        # Subtracted, because a choice inside a reduction becomes a branch that is often missed.
        penalty = jnp.where(process.terminal, np.inf, 0).astype(signed[0].dtype)
        signed = [side - penalty for side in signed]
    # Nothing is left to range over if every state is terminal.
    tops = [jnp.where((t < 0) & (~closed | (t == -jnp.inf)), 0, t) for t in extremes(*signed)]
    return [Range(-low, high) for low, high in zip(tops[::2], tops[1::2], strict=True)]


def unit_roundoff(dtype: object) -> float:
    return float(jnp.finfo(dtype).eps) / 2


def backup_rounding(
    process: Process, magnitude: Array, largest_reward: Array, of_input: Array | None = None
) -> Array:
    """The most that rounding moves one backup whose input and output are within ``magnitude``.

    A row's sum and its normalisation each round the input once a term; ``of_input`` is its
    magnitude, if that is known to be less. A tie may cost two ulps. Only the rewards of actions
    that compete for the maximum matter, so a huge penalty on the others costs no accuracy.

    It allows for inputs that were rounded to this precision, for a GPU's division, which may be
    off by two ulps, and for XLA's flushing of each subnormal term to zero. Where
    discounts vary, it allows for what later backups may add to the error.
    """
    return process.constants.amplification * _rounding(process, magnitude, largest_reward, of_input)


def _rounding(
    process: Process, magnitude: Array, largest_reward: Array, of_input: Array | None
) -> Array:
    constants, unit = process.constants, unit_roundoff(process.dtype)
    rewards = jnp.minimum(largest_reward, 2 * magnitude) + constants.cancellation
    summed = magnitude if of_input is None else of_input
    of_rewards = unit * (2 * constants.terms + 2 if constants.averaged else 2) * rewards
    underflow = (1024 * float(np.finfo(process.dtype).tiny)) * (constants.terms + 4)
    return (
        unit * (2 * constants.terms + 3) * summed + unit * 14 * magnitude + of_rewards + underflow
    )


class Bracket(NamedTuple):
    """The evidence of one backup Th: ``Th + shift`` is within ``error + rounding`` of v*."""

    change: Range  # of Th - h
    level: Range  # of Th
    shift: Array
    error: Array
    rounding: Array

    @property
    def scale(self) -> Array:
        return Range(self.level.low + self.shift, self.level.high + self.shift).magnitude


def bracket(process: Process, shape: Summary, backed_up: Array, change: Array) -> Bracket:
    changes, levels = ranges(process, shape.closed, change, backed_up)
    discount, complement = process.constants.discount, process.constants.complement
    horizon = discount / complement
    magnitude = levels.magnitude + changes.magnitude
    before = Range(levels.low - changes.high, levels.high - changes.low).magnitude
    before += 2 * unit_roundoff(process.dtype) * magnitude
    rounding = _rounding(process, magnitude, shape.largest_reward, before) / complement
    return Bracket(changes, levels, horizon * changes.middle, horizon * changes.radius, rounding)


def stride(proof: Bracket) -> Array:
    """How much of the next step to take.

    On a periodic chain, rounding can sustain an oscillation of the size of ``proof.rounding``
    for ever. Slightly shorter steps damp it.
    """
    return jnp.where(proof.change.radius <= 4 * proof.rounding, 0.9, 1).astype(proof.error.dtype)


def centred(process: Process, closed: Array, values: Array, level: Range) -> Array:
    """``values`` moved to the middle of their range, if that changes nothing that is proved."""
    return process.zero_terminal(values - jnp.where(closed, level.middle, 0))
