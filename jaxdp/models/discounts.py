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

from jaxdp.arrays import Array, DType, as_array, is_traced, private_copy
from jaxdp.models.validation import batch_axes, describe_member, first
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.process import Block, Process
from jaxdp.transitions.reductions import fused_argmax

DiscountPer = Literal["state", "action"]

# The search gives up when it has read this many entries, within these numbers of steps.
_MOST_ENTRIES, _STEPS = 2e9, (500, 100_000)
_LEAST_RUN = 16  # steps between two backups
_HUGE = 1e12


def say_in_precision(discount: Any, per: Any) -> list[Array]:
    """Unlike one discount, many are held only in the model's precision, so they help to set it."""
    return [] if per is None else [as_array("discount", discount)]


def read_discounts(discount: Any, per: str, pairs: Pairs, dtype: DType) -> Array:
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
    steps: Array
    diverges: Array  # some policy's discounts are known to add up without limit


class _Search(NamedTuple):
    weights: Array
    grown: Array  # M W
    policy: Array  # which attains that
    complement: Array  # what these weights prove, if it is positive
    steps: Array
    rounds: Array
    enough: Array = np.False_
    diverges: Array = np.False_


def weigh(process: Process) -> Weighing:
    """For a process whose rows hold the discounts, by modified policy iteration on W = 1 + M W."""
    slack = float(np.finfo(process.dtype).eps) * (process.constants.terms + 4).astype(process.dtype)
    costs, ones = process.costs, process.zero_terminal(jnp.ones(process.num_states, process.dtype))
    limit = int(np.clip(_MOST_ENTRIES // costs.propagation, *_STEPS))
    longest = max(_LEAST_RUN, int(4 * costs.backup // costs.propagation))

    def grow(values: Array) -> tuple[Array, Array]:
        def most(block: Block) -> tuple[Array, Array]:
            allowed = block.rewards != -np.inf
            return block.pairs.argmax(jnp.where(allowed, block.expect(values), -np.inf))

        return process.map_blocks(most)

    def proof(weights: Array, steps: Array, rounds: Array) -> _Search:
        grown, policy = grow(weights)
        gap = jnp.min(weights - grown * (1 + slack), where=ones > 0, initial=1)
        return _Search(weights, grown, policy, gap / jnp.maximum(weights.max(), 1), steps, rounds)

    def is_sustained(now: _Search) -> Array:
        """Whether the states whose next term is no smaller keep that up among themselves."""
        term, keep = ones + now.grown - now.weights, 1 - slack * now.weights.max()
        own = jnp.where(grow(term)[0] >= term * keep, term, 0)
        return (own.max() > 0.5) & (grow(own)[0] >= own * keep).all()

    def advance(now: _Search) -> _Search:
        propagate = process.under(now.policy).propagator(process.dtype)
        count = now.steps.clip(_LEAST_RUN, longest)
        weights = lax.fori_loop(np.int32(0), count, lambda _, x: ones + propagate(x), now.weights)
        new = proof(weights, now.steps + count, now.rounds + 1)
        # Go on while each step still tightens the bound much.
        gain = (new.complement / now.complement - 1) * now.steps / count
        enough = (new.complement > 0) & (now.complement > 0) & (abs(gain) < 0.3)
        due = (new.rounds & (new.rounds - 1) == 0) & (new.rounds > 2) & (new.complement <= 0)
        diverges = lax.cond(due, is_sustained, lambda _: np.False_, new)
        return new._replace(enough=enough, diverges=diverges)

    def unfinished(now: _Search) -> Array:
        return ~now.enough & ~now.diverges & (now.steps < limit) & (now.weights.max() < _HUGE)

    found = lax.while_loop(unfinished, advance, proof(ones, np.int32(1), np.int32(0)))
    largest = jnp.maximum(found.weights.max(), 1)
    return Weighing(
        jnp.where(found.complement > 0, jnp.minimum(0.999 * found.complement, 0.5), np.nan),
        largest / jnp.min(found.weights, where=ones > 0, initial=largest),
        fused_argmax(found.weights)[1],
        found.steps,
        found.diverges,
    )


def refuse_unweighted(weighing: Weighing) -> None:
    if (at := first(np.isnan(np.asarray(weighing.complement)))) is None:
        return
    _, _, state, steps, diverges = (np.asarray(field)[at] for field in weighing)
    cause = "never shrinks" if diverges else f"had not shrunk below 1 after {steps:,} steps"
    raise ValueError(
        f"no weights were found that make the discounts{describe_member(at)} a contraction, so the "
        f"values may be infinite: under some policy, the expected product of the discounts from "
        f"state {state} on {cause}. Lower the discounts that are 1 or more"
    )
