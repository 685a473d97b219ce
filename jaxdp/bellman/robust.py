"""The robust backup max_a min_p (r + γ p·v), where each row p has a set of its own (Iyengar, 2005).

For L1 balls and for intervals alike, the worst row keeps a floor under each outcome, and pours the
spare probability into the outcomes from the worst upwards, each to its capacity. The backup is
monotone, and moves by γc when the values move by c, so the usual bracket holds.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array
from jaxdp.axes import axes, pytree, static
from jaxdp.models.validation import COMPLETE, classify_rows
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.interface import Transitions
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.process import Block, Process, TableProcess
from jaxdp.transitions.reductions import fused_argmax, fused_sum, gather, is_positive

# Up to this many outcomes, comparing every two of them costs less than XLA's sort.
_FEW_OUTCOMES = 40

#: A number as a sum of arrays in the model's precision, so that a float32 solve that goes on in
#: float64 still has the digits that the user gave.
Parts = tuple[Array, ...]


@pytree
class RobustBlock(Block):
    """Its tables are ``[K, S, A]``, so that the work on one outcome is vectorised over the pairs.

    Successor S is the end of the episode. ``successors`` is ``[K, 1, 1]`` if all rows share them.
    """

    successors: Array
    outcome_rewards: Array | None
    floor: Array | None
    capacity: Array
    spare: Array  # [S, A]
    #: ``[S, A]``: what an L1 ball moves to its worst outcome, among those that are ``possible``.
    moved: Array | None
    possible: Array | None  # None if any state is
    optimistic: bool = static()

    def lookahead(self, values: Array, discount: Array) -> Array:
        worth = self._worth(values, discount)
        total = _over_outcomes(jnp.add, self._poured(worth) * worth)
        if self.moved is not None:
            total += jnp.where(
                self.moved > 0, self.moved * self._lowest(worth, discount * values), 0
            )
        return self.rewards + self.unless_terminal(self._signed(total), 0)

    def highest(self, values: Array) -> Array:
        if self.possible is not None:
            return super().highest(values)
        return self.unless_terminal(jnp.full(self.spare.shape, values.max()), -np.inf)

    def worst_rows(self, values: Array, discount: Array) -> tuple[Array, Array]:
        """The successors and probabilities that `lookahead` assumes, ``[K, S, A]``.

        If any state is possible, one more outcome follows for the worst of them.
        """
        worth = self._worth(values, discount)
        successors, rows = jnp.broadcast_arrays(self.successors, self._poured(worth))
        if self.moved is None:
            return successors, rows
        if self.possible is None:
            worst = jnp.full_like(successors[:1], fused_argmax(-self._anywhere(values))[1])
            return jnp.concatenate([successors, worst]), jnp.concatenate([rows, self.moved[None]])
        lowest = self.possible & (worth == self._lowest(worth, values))
        return successors, rows + self.moved * (lowest & (lowest.cumsum(0) == 1))

    def _signed(self, worth: Array) -> Array:
        return -worth if self.optimistic else worth

    def _anywhere(self, values: Array) -> Array:
        return self._signed(values if self.leaks is None else jnp.pad(values, (0, 1)))

    def _worth(self, values: Array, discount: Array) -> Array:
        """Of each outcome, with the sign that makes the lowest the one to favour."""
        worth = gather(jnp.pad(discount * values, (0, 1)), self.successors)
        worth = worth if self.outcome_rewards is None else worth + self.outcome_rewards
        # Every comparison must see the same rounding.
        return lax.optimization_barrier(self._signed(worth))

    def _lowest(self, worth: Array, discounted: Array) -> Array:
        if self.possible is None:
            return self._anywhere(discounted).min()
        return _over_outcomes(jnp.minimum, jnp.where(self.possible, worth, np.inf))

    def _poured(self, worth: Array) -> Array:
        poured = jnp.clip(self.spare - _ahead(worth, self.capacity), 0, self.capacity)
        return poured if self.floor is None else self.floor + poured


def _over_outcomes(combine: Any, table: Array) -> Array:
    few = len(table) <= _FEW_OUTCOMES
    return functools.reduce(combine, list(table)) if few else combine.reduce(table, 0)


def _ahead(worth: Array, capacity: Array) -> Array:
    """For each outcome, the total capacity of those that are worth less, or as much and earlier."""
    places = lax.broadcasted_iota(np.int32, worth.shape, 0)
    if len(worth) <= _FEW_OUTCOMES:
        earlier = (jnp.where(k < places, x <= worth, x < worth) for k, x in enumerate(worth))
        return sum(jnp.where(x, own, 0) for x, own in zip(earlier, capacity, strict=True))
    order = lax.sort((worth, places), 0, num_keys=1)[1]
    ranks = jnp.put_along_axis(places, order, places, 0, inplace=False)
    totals = jnp.take_along_axis(capacity, order, 0)[:-1].cumsum(0)
    return jnp.take_along_axis(jnp.pad(totals, [(1, 0), (0, 0), (0, 0)]), ranks, 0)


@pytree
class Ambiguity:
    """The rows that the other side may choose: an L1 ball if there is a radius, else intervals."""

    successors: Array | None = axes("SAK")  # None if outcome k is state k
    outcome_rewards: Array | None = axes("SAK")  # maximised; None if they go by action
    centre: Array | None = axes("SAK", default=None)
    radius: Parts | None = axes(lambda x: "??" if x.shape[-2:] == (1, 1) else "SA", default=None)
    lower: Parts | None = axes("SAK", default=None)
    upper: Parts | None = axes("SAK", default=None)
    unseen: bool = static(default=False)
    optimistic: bool = static(default=False)

    def process(self, nominal: Process) -> TableProcess:
        """``nominal`` with the robust backup. A row that has no distribution gets a NaN reward."""
        if (stored := nominal.stored) is None:
            raise ValueError("a robust solve cannot divide one model among devices; pass only one")
        pairs, size, terminal = stored.pairs, nominal.num_states, stored.terminal
        rewards = pairs.to_table(stored.rewards, -np.inf)
        used = (rewards != -np.inf) & (True if terminal is None else ~terminal[:, None])
        leaks = None if stored.leaks is None else pairs.to_table(stored.leaks, False) & used
        ends = jnp.zeros_like(used) if leaks is None else leaks
        limits = self._intervals if self.radius is None else self._ball
        floor, capacity, end, spare, moved, valid = limits(used, ends)
        reach = capacity if floor is None else floor + capacity
        possible, successors, paid = is_positive(reach), self.successors, self.outcome_rewards
        storage: Transitions
        if successors is None:
            storage, successors = Dense(reach), jnp.arange(size, dtype=np.int32)[None, None]
        else:
            valid &= ~(possible & (successors < 0)).any(-1)
            storage = Padded(successors, reach)

        # Finding the probabilities adds up each row twice more than a plain backup does.
        terms = 4 * possible.sum(-1, dtype=np.int32).max() + 12
        constants = dataclasses.replace(nominal.constants, terms=terms)
        if paid is not None:
            paid = jnp.where(possible, paid, 0)
            valid &= jnp.isfinite(paid).all(-1)
            rewards = jnp.where(jnp.isfinite(rewards), 0, rewards)
            constants = dataclasses.replace(constants, cancellation=abs(paid).max(), averaged=True)

        def by_outcome(table: Array | None, at_end: Array | int) -> Array | None:
            if table is not None and leaks is not None:
                last = jnp.broadcast_to(at_end, table.shape[:2]).astype(table.dtype)
                table = jnp.concatenate([table, last[..., None]], -1)
            return None if table is None else jnp.moveaxis(table, -1, 0)

        block = RobustBlock(
            storage,
            jnp.where(used & ~valid, np.nan, rewards),
            used if self.unseen and leaks is not None else leaks,
            terminal,
            by_outcome(successors, size),
            by_outcome(paid, 0),
            by_outcome(floor, 0),
            by_outcome(capacity, end),
            spare,
            moved,
            None if self.unseen else by_outcome(possible, ends),
            self.optimistic,
        )
        return TableProcess(constants, block)

    def _ball(self, used: jax.Array, ends: jax.Array) -> tuple:
        """Floors, capacities, the end's capacity, the spare and moved probability, and validity."""
        assert self.radius is not None
        radius, centre = sum(self.radius), jnp.where(used[..., None], self.centre, 0)
        mass, moved = fused_sum(centre), jnp.minimum(radius / 2, 1) * used
        centre /= jnp.where(used & ~ends, mass, 1)[..., None]
        return None, centre, jnp.where(ends, 1 - mass, 0), 1 - moved, moved, used & (radius >= 0)

    def _intervals(self, used: jax.Array, ends: jax.Array) -> tuple:
        assert self.lower is not None and self.upper is not None
        lower, upper = (jnp.where(used[..., None], sum(x), 0) for x in (self.lower, self.upper))
        sound = ((lower <= upper) & (upper >= 0)).all(-1)
        lower, upper = jnp.maximum(lower, 0), jnp.minimum(upper, 1)
        least, most = fused_sum(lower), jnp.where(ends | ~used, 1, fused_sum(upper))
        # Sums that miss 1 only by rounding are forgiven, as a model's are.
        nearest = jnp.where(least > 1, least, jnp.minimum(most, 1))
        terms = (upper > 0).sum(-1).astype(upper.dtype)
        valid = classify_rows(nearest, sound, terms, False, upper.dtype) == COMPLETE
        lower, upper = lower / nearest[..., None], upper / nearest[..., None]
        return lower, upper - lower, ends, jnp.maximum(1 - least / nearest, 0), None, valid
