"""One random step of a model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array
from jaxdp.axes import pytree
from jaxdp.models.base import MDP
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import gather
from jaxdp.transitions.sampling import NOWHERE, Sampler, table_sampler


class Step(NamedTuple):
    """What happened in n independent steps."""

    next_states: Array  # -1 where the row's missing probability ended the episode
    rewards: Array  # maximised, as in a `Process`
    ended: Array
    outcomes: Array  # the position of the outcome in its row


@pytree
class Simulator:
    """A model without batch axes, made ready for drawing. It checks none of its arguments."""

    mdp: MDP
    process: Process
    stored: Sampler | None  # None if rows are computed when they are needed

    @classmethod
    def of(cls, mdp: MDP, only: Array | None = None) -> "Simulator":
        """Prepare all rows, or ``only[S]`` one action in each state."""
        process = mdp.process()
        # Rows that a batch shares are never picked apart.
        if only is not None and (process.stored is None or process.stored.transitions.may_copy):
            process = process.under(only)
        table = process.stored
        return cls(mdp, process, None if table is None else table.transitions.sampler(table.leaks))

    def allowed(self, states: Array) -> Array:
        """``[n] -> [n, A]``."""
        return self.process.block(states).rewards != -jnp.inf

    def is_terminal(self, states: Array) -> Array:
        terminal = self.process.terminal
        return jnp.zeros(states.shape, bool) if terminal is None else gather(terminal, states)

    def step(self, states: Array, actions: Array, uniforms: Array) -> Step:
        """Take ``actions[n]`` in non-terminal ``states[n]``, given ``uniforms[n]`` in [0, 1)."""
        process = self.process
        columns = actions if process.num_actions > 1 else jnp.zeros_like(actions)
        if process.stored is not None and self.stored is not None:
            rows = process.pairs.number(states, columns)
            rewards = gather(process.stored.rewards.reshape(-1), rows)
            outcomes, reached = self.stored.draw(rows, uniforms)
        else:
            block = process.block(states).under(columns)
            rewards, rows = block.rewards[:, 0], jnp.arange(states.size, dtype=np.int32)
            outcomes, reached = block.transitions.sampler(block.leaks).draw(rows, uniforms)
        leaked = reached == NOWHERE
        drawn = self.mdp.outcome_rewards(states, actions, jnp.where(leaked, NOWHERE, outcomes))
        if drawn is not None:
            # An expected reward that is not finite marks a forbidden action or an invalid row.
            rewards = jnp.where(jnp.isfinite(rewards), drawn, rewards)
        return Step(reached, rewards, leaked | self.is_terminal(jnp.maximum(reached, 0)), outcomes)


def draw_uniforms(key: Array, time: Array | int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Numbers in [0, 1) with as many of 32 random bits as ``dtype`` holds.

    JAX cannot lower 64 random bits inside a caller's ``jit`` while its x64 flag is off.
    """
    kept = min(32, np.finfo(dtype).nmant + 1)
    bits = jax.random.bits(jax.random.fold_in(key, time), shape, np.uint32)
    return (bits >> np.uint32(32 - kept)).astype(dtype) * 2.0**-kept


def draw_starts(start: Array, uniforms: Array) -> Array:
    """First states ``[n]``, from one state or from a distribution ``[S]``."""
    if start.ndim == 0:
        return jnp.full(uniforms.shape, start, np.int32)
    row = jnp.zeros(uniforms.shape, np.int32)
    return table_sampler(start[None], None, None).draw(row, uniforms)[1]
