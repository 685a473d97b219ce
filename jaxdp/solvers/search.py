"""Improving a policy by looking only near each state's current action.

Where actions are ordered, such as amounts to save, that usually finds the best of hundreds in a
few tries. It assumes nothing, because it only steers: a full backup has the last word.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array
from jaxdp.bellman.backup import backup
from jaxdp.transitions.hoisting import hoisted
from jaxdp.transitions.process import Process
from jaxdp.transitions.reductions import fused_max, gather

_MANY_ACTIONS = 64
# Computed rewards are more often smooth in the action than those of a table, so fewer pairs do.
_MANY_COMPUTED_PAIRS, _MANY_STORED_PAIRS = 1 << 16, 1 << 19
_SAMPLE = 32


def may_pay(process: Process) -> bool:
    """Each try must cost about one action's share of a backup, and repay its compiling."""
    states, actions = process.num_states, process.num_actions
    many = _MANY_COMPUTED_PAIRS if process.stored is None else _MANY_STORED_PAIRS
    return actions >= _MANY_ACTIONS and states * actions >= many and process.picks_actions


def tries(reach: Array) -> Array:
    """How many actions `nearby` reads in each state."""
    return 1 + 2 * _halvings(reach)


def _halvings(reach: Array) -> Array:
    return 32 - lax.clz(jnp.maximum(reach, 1).astype(np.int32))


def nearby(process: Process, values: Array, policy: Array, reach: Array) -> tuple[Array, ...]:
    """The best lookahead found up to about ``reach`` actions away, its action, and the first one.

    It steps either way by the largest power of 2 within ``reach``, and then by each smaller one.
    """
    lookahead = hoisted(lambda actions: backup(process.under(actions), values), policy)
    halvings = _halvings(reach)

    def attempt(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        best, actions = carry
        stride = (1 - 2 * (number % 2)) << (halvings - 1 - number // 2)
        tried = (actions + stride).clip(0, process.num_actions - 1)
        found = lookahead(tried)
        return jnp.maximum(found, best), jnp.where(found > best, tried, actions)

    first = lookahead(policy)
    return *lax.fori_loop(np.int32(0), 2 * halvings, attempt, (first, policy)), first


def is_thorough(process: Process, values: Array, first: Array, best: Array, share: float) -> Array:
    """Whether, in a sample of the states, `nearby` missed at most this share of the gain."""
    spaced = np.arange(1, _SAMPLE + 1) * (5**0.5 - 1) / 2 % 1  # in step with no grid
    states = jnp.asarray(spaced * process.num_states, np.int32)
    q = process.block(states).lookahead(values, process.constants.discount)
    top, first, best = fused_max(q), gather(first, states), gather(best, states)
    noise = 16 * np.finfo(top.dtype).eps * abs(top).sum()
    return (top - best).sum() <= share * (top - first).sum() + noise
