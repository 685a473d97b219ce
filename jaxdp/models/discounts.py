"""Discounts that vary by state or action, and the one number that bounds their effect.

Let M u = max_a γ(s, a) P u. If some weights W ≥ 0 satisfy W ≥ 1 + M W, then M is a contraction in
the norm that W weights, and under any policy the discounts of all future steps add up to at most
max W. So every bound for a constant discount β holds with 1 / (1 - β) = max W. Such weights exist
exactly when Mⁿ 1 tends to 0, and then 1 + M 1 + ... + Mⁿ 1 is a multiple of them for large n.
"""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, as_array, is_traced, private_copy
from jaxdp.models.validation import batch_axes, describe_member, first
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.process import Block, Process

DiscountPer = Literal["state", "action"]

# The search gives up when it has read this many entries, within these numbers of backups.
_MOST_ENTRIES, _BACKUPS = 2e9, (500, 100_000)
_HUGE = 1e12


def say_in_precision(discount: Any, per: Any) -> list[Array]:
    """Unlike one discount, many are held only in the model's precision, so they help to set it."""
    return [] if per is None else [as_array("discount", discount)]


def read_discounts(discount: Any, per: str, pairs: Pairs, dtype: Any) -> Array:
    """A private copy, for each state or each pair. A traced fault becomes NaN."""
    if per not in ("state", "action"):
        raise ValueError(f"discount_per must be 'state', 'action' or None, not {per!r}")
    names = "S" if per == "state" else "S, A"
    sizes = (pairs.num_states, pairs.num_actions)[: 1 + (per == "action")]
    discount = as_array("discount", discount)
    try:
        batch = batch_axes("discount", discount, names, sizes)
    except ValueError as error:
        raise ValueError(f"{error}; for one discount a member, pass discount_per=None") from None
    sound = (discount >= 0) & (discount < np.inf)
    if is_traced(sound):
        discount = jnp.where(sound, discount, np.nan)
    elif (at := first(~sound)) is not None:
        place = ", action ".join(map(str, at[len(batch) :]))
        raise ValueError(
            f"discount{describe_member(at[: len(batch)])} at state {place} is {discount[at]}; "
            "it must be finite and not negative"
        )
    return private_copy(discount if per == "state" else pairs.from_table(discount), dtype)


class Weighing(NamedTuple):
    complement: Array  # 1 - β, or NaN if no weights were found
    amplification: Array  # max W / min W
    heaviest: Array  # the state with the largest weight
    backups: Array
    diverges: Array  # some policy's discounts are known to add up without limit


class _Search(NamedTuple):
    weights: Array  # 1 + M 1 + ... + Mⁿ⁻¹ 1
    term: Array  # Mⁿ 1
    count: Array  # n
    enough: Array
    diverges: Array


def weigh(process: Process, entries: int) -> Weighing:
    """For a process whose rows hold the discounts, and whose backup reads so many entries."""
    slack = float(np.finfo(process.dtype).eps) * (process.constants.terms + 4).astype(process.dtype)
    limit = int(np.clip(_MOST_ENTRIES // entries, *_BACKUPS))

    def grow(values: Array) -> Array:
        def most(block: Block) -> Array:
            return block.pairs.max(jnp.where(block.rewards == -np.inf, 0, block.expect(values)))

        return lax.optimization_barrier(process.map_blocks(most))

    def is_sustained(before: Array, after: Array) -> Array:
        """Whether the states that did not shrink keep that up among themselves."""
        own = jnp.where(after >= before * (1 - slack), before, 0)
        return (own.max() > 0) & (grow(own) >= own * (1 - slack)).all()

    def advance(now: _Search) -> _Search:
        term, count = grow(now.term), now.count + 1
        gap = 1 - term.max()
        # 1 - β is about gap / n, so go on while that still rises quickly.
        rising = (now.term.max() - term.max()) * count > 1.5 * gap
        enough = (gap > 2 * slack * count) & ~rising
        due = (count & (count - 1) == 0) & (gap <= 2 * slack * count)
        diverges = lax.cond(due, is_sustained, lambda *_: np.False_, now.term, term)
        return _Search(now.weights + now.term, term, count, enough, diverges)

    def unfinished(now: _Search) -> Array:
        return ~now.enough & ~now.diverges & (now.count < limit) & (now.term.max() < _HUGE)

    ones = process.zero_terminal(jnp.ones(process.num_states, process.dtype))
    found = lax.while_loop(
        unfinished, advance, _Search(0 * ones, ones, np.int32(0), np.False_, np.False_)
    )
    # Only this last backup proves anything.
    weights, live = found.weights, ones > 0
    gap = jnp.min(weights - grow(weights) * (1 + slack), where=live, initial=1)
    largest = jnp.maximum(weights.max(), 1)
    return Weighing(
        jnp.where(gap > 0, jnp.minimum(0.999 * gap / largest, 0.5), np.nan),
        largest / jnp.min(weights, where=live, initial=largest),
        lax.argmax(weights.astype(np.float32), 0, np.int32),
        found.count,
        found.diverges,
    )


def refuse_unweighted(weighing: Weighing) -> None:
    if (at := first(np.isnan(np.asarray(weighing.complement)))) is None:
        return
    _, _, state, backups, diverges = (np.asarray(field)[at] for field in weighing)
    cause = "never shrinks" if diverges else f"had not shrunk below 1 after {backups:,} steps"
    raise ValueError(
        f"no weights were found that make the discounts{describe_member(at)} a contraction, so the "
        f"values may be infinite: under some policy, the expected product of the discounts from "
        f"state {state} on {cause}. Lower the discounts that are 1 or more"
    )
