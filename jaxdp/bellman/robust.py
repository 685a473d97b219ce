"""The robust backup max_a min_p (r + γ p·v), where each row p has a set of its own (Iyengar, 2005).

For L1 balls and for intervals alike, the worst row keeps a floor under each outcome, and pours the
spare probability into the outcomes from the worst upwards, each to its capacity. The worth of the
outcome at which it runs out is the row's *level*. Sums over the row find it without a sort, and so
without a copy of the table. The backup is monotone, and moves by γc when the values move by c, so
the usual bracket holds.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.arrays import Array, on_cpu
from jaxdp.axes import axes, pytree, static
from jaxdp.models.validation import COMPLETE, classify_rows
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.padded import Padded
from jaxdp.transitions.process import Block, Process, TableProcess
from jaxdp.transitions.reductions import (
    SHORT_AXIS,
    fused_argmax,
    fused_max,
    fused_sum,
    gather,
    is_positive,
)

# Up to this many outcomes, trying each as the level costs less than bisection.
_FEW_OUTCOMES = 40

#: A number as a sum of arrays in the model's precision, so that a float32 solve that goes on in
#: float64 still has the digits that the user gave.
Parts = tuple[Array, ...]


class Outcomes(NamedTuple):
    """Some outcomes of every row. Each field broadcasts to ``[S, A, k]``."""

    worth: Array  # with the sign that makes the lowest the one to favour
    floor: Array | int
    capacity: Array
    possible: Array


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, map(fused_sum, terms))[..., None]


def _highest(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.maximum, map(fused_max, terms))[..., None]


def _bisect(holds: Callable[[Array], Array], low: Array, high: Array, steps: int) -> Array:
    """The least integers from ``low`` to ``high`` for which it ``holds``, or else ``high``."""

    def halve(_: Array, limits: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = limits
        middle = (low & high) + ((low ^ high) >> 1)  # which cannot overflow
        found = holds(middle)
        return jnp.where(found, low, jnp.minimum(middle + 1, high)), jnp.where(found, middle, high)

    return lax.fori_loop(np.int32(0), np.int32(steps), halve, (low, high))[1]


def _ordered(bits: Array) -> Array:
    """Between the bits of floats and integers that are in the same order, either way."""
    return jnp.where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


@pytree
class Ambiguity:
    """The rows that the other side may choose: an L1 ball if there is a radius, else intervals."""

    successors: Array | None = axes("SAK")  # None if outcome k is state k
    outcome_rewards: Array | None = axes("SAK")  # maximised; None if they go by action
    ending_rewards: Array | None = axes("SA")  # maximised too
    centre: Array | None = axes("SAK", default=None)
    radius: Parts | None = axes(lambda x: "??" if x.shape[-2:] == (1, 1) else "SA", default=None)
    lower: Parts | None = axes("SAK", default=None)
    upper: Parts | None = axes("SAK", default=None)
    unseen: bool = static(default=False)
    optimistic: bool = static(default=False)

    def limits(self, columns: slice = slice(None)) -> tuple[Array | int, Array]:
        """Each outcome's floor and ceiling, before their row is normalised."""
        if self.lower is None or self.upper is None:
            return 0, self.centre[..., columns]  # type: ignore[index]
        lower, upper = (sum(x[..., columns] for x in parts) for parts in (self.lower, self.upper))
        return jnp.maximum(lower, 0), jnp.minimum(upper, 1)

    def process(self, nominal: Process) -> TableProcess:
        """``nominal`` with the robust backup. A row that has no distribution gets a NaN reward."""
        if (stored := nominal.stored) is None:
            raise ValueError("a robust solve cannot divide one model among devices; pass only one")
        pairs, terminal = stored.pairs, stored.terminal
        rewards = pairs.to_table(stored.rewards, -np.inf)
        used = (rewards != -np.inf) & (True if terminal is None else ~terminal[:, None])
        leaks = None if stored.leaks is None else pairs.to_table(stored.leaks, False) & used
        ends = jnp.zeros_like(used) if leaks is None else leaks
        ceiling = self.limits()[1]
        possible = is_positive(ceiling)
        counts = fused_sum(possible.astype(ceiling.dtype))
        shares, valid = self._intervals(ends, counts) if self.radius is None else self._ball(ends)
        if self.successors is not None:
            valid &= ~(possible & (self.successors < 0)).any(-1)

        # Finding the probabilities adds up each row twice more than a plain backup does.
        terms = 4 * jnp.where(used, counts, 0).max().astype(np.int32) + 12
        constants = dataclasses.replace(nominal.constants, terms=terms)
        if self.outcome_rewards is not None:
            sizes = fused_max(jnp.where(possible, abs(self.outcome_rewards), 0))
            if self.ending_rewards is not None:
                sizes = jnp.maximum(sizes, jnp.where(ends, abs(self.ending_rewards), 0))
            valid &= jnp.isfinite(sizes)
            rewards = jnp.where(jnp.isfinite(rewards), 0, rewards)
            largest = jnp.where(used, sizes, 0).max()
            constants = dataclasses.replace(constants, cancellation=largest, averaged=True)

        block = RobustBlock(
            Dense(ceiling) if self.successors is None else Padded(self.successors, ceiling),
            jnp.where(used & ~valid, np.nan, rewards),
            used if self.unseen and leaks is not None else leaks,
            terminal,
            self,
            jax.tree.map(lambda x: jnp.broadcast_to(x, used.shape)[..., None], shares),
            used,
            ends,
        )
        return TableProcess(constants, block)

    def _ball(self, ends: Array) -> tuple["Shares", Array]:
        assert self.radius is not None and self.centre is not None
        radius, total = sum(self.radius), fused_sum(self.centre)
        moved, mass = jnp.minimum(radius / 2, 1), jnp.where(ends, 1, total)
        return Shares(mass, mass * (1 - moved), mass - total, moved), jnp.asarray(radius >= 0)

    def _intervals(self, ends: Array, counts: Array) -> tuple["Shares", Array]:
        assert self.lower is not None and self.upper is not None
        lower, upper = sum(self.lower), sum(self.upper)
        sound = jnp.all((lower <= upper) & (upper >= 0), -1)
        least, most = map(fused_sum, self.limits())
        # Sums that miss 1 only by rounding are forgiven, as a model's are.
        mass = jnp.where(least > 1, least, jnp.where(ends, 1, jnp.minimum(most, 1)))
        valid = classify_rows(mass, sound, counts, False, mass.dtype) == COMPLETE
        return Shares(mass, mass - least, ends.astype(mass.dtype), None), valid


class Shares(NamedTuple):
    """How each row's probability is divided."""

    mass: Array  # what the row is divided by, so that it sums to 1
    spare: Array  # what is poured
    end: Array  # the capacity of the end of the episode
    moved: Array | None  # the fraction that an L1 ball moves to its worst outcome


@pytree
class RobustBlock(Block):
    """It reads the limits where they lie, and keeps only a few numbers for each row."""

    sets: Ambiguity
    shares: Shares  # [S, A, 1]
    used: Array  # [S, A]: allowed, and not at a terminal state
    ends: Array  # [S, A]: the model's own row may end the episode

    def lookahead(self, values: Array, discount: Array) -> Array:
        mass, _, _, moved = self.shares
        discounted, groups, level = self._ranked(values, discount)
        differences = (
            (x.floor + jnp.where(x.worth < level, x.capacity, 0)) * (x.worth - level)
            for x in groups
        )
        mean = level + _total(differences) / mass
        if moved is not None:
            mean += jnp.where(moved > 0, moved * (self._lowest(discounted, groups) - level), 0)
        # Fused with the maximum over actions, this would not be vectorised.
        mean = lax.optimization_barrier(mean[..., 0])
        return self.rewards + jnp.where(self.used, self._signed(mean), 0)

    def highest(self, values: Array) -> Array:
        if not self.sets.unseen:
            return super().highest(values)
        return self.unless_terminal(jnp.full(self.used.shape, values.max()), -np.inf)

    def worst_rows(self, values: Array, discount: Array) -> tuple[Array, Array]:
        """The successors and probabilities that `lookahead` assumes, ``[S, A, K]``.

        One more outcome is the end of the episode if there is one, as successor S. If any state is
        possible, another follows for the worst of them.
        """

        def joined(tables: Iterable[Array | int]) -> Array:
            shapes = (self.used.shape + x.worth.shape[-1:] for x in groups)
            return jnp.concatenate(list(map(jnp.broadcast_to, tables, shapes)), -1)

        mass, spare, _, moved = self.shares
        discounted, groups, level = self._ranked(values, discount)
        level = lax.optimization_barrier(level)  # or it is found again for each outcome
        worth, floor, capacity, possible = map(joined, zip(*groups, strict=True))
        full, tied = jnp.where(worth < level, capacity, 0), jnp.where(worth == level, capacity, 0)
        left = spare - _total([full]) - (tied.cumsum(-1) - tied)
        rows = (floor + full + left.clip(0, tied)) / mass
        successors = self.transitions.outcomes()[0]
        if self.leaks is not None:
            successors = jnp.pad(successors, [(0, 0), (0, 0), (0, 1)], constant_values=len(values))
        if self.sets.unseen:
            worst = fused_argmax(-self._anywhere(discounted))[1]
            successors = jnp.concatenate(
                [successors, jnp.full_like(successors[..., :1], worst)], -1
            )
            rows = jnp.concatenate([rows, moved], -1)
        elif moved is not None:
            lowest = possible & (worth == self._lowest(discounted, groups))
            rows += moved * (lowest & (lowest.cumsum(-1) == 1))
        return successors, jnp.where(self.used[..., None], rows, 0)

    def _ranked(self, values: Array, discount: Array) -> tuple[Array, list[Outcomes], Array]:
        """The discounted values, the outcomes, and each row's level."""
        # Every comparison must see the same rounding.
        discounted = lax.optimization_barrier(discount * values)
        groups = self._outcomes(discounted)
        few = self.transitions.table_shape[2] <= _FEW_OUTCOMES
        find = self._level_by_trial if few else self._level_by_bisection
        return discounted, groups, find(discounted, groups)

    def _level_by_trial(self, discounted: Array, groups: list[Outcomes]) -> Array:
        """``[S, A, 1]``: the lowest worth up to which the outcomes can take the spare."""
        each, top = self._outcomes(discounted, singly=True), _highest(x.worth for x in groups)

        def tried(worth: Array) -> Array:
            room = sum(jnp.where(x.worth <= worth, x.capacity, 0) for x in each)
            found = -jnp.where(room >= self.shares.spare, worth, top)
            # A CPU vectorises this along the row only if it is written out.
            return lax.optimization_barrier(found) if on_cpu() and worth.shape[-1] > 1 else found

        return -_highest(tried(x.worth) for x in groups)

    def _level_by_bisection(self, discounted: Array, groups: list[Outcomes]) -> Array:
        """The same, searching the states' values, or all floats if outcomes have rewards."""
        spare = self.shares.spare

        def search(worth_of: Callable, low: Array, high: Array, steps: int) -> Array:
            def holds(number: Array) -> Array:
                # A loop that closed over the outcomes would have them written out.
                groups, level = self._outcomes(discounted), worth_of(number)
                return _total(jnp.where(x.worth <= level, x.capacity, 0) for x in groups) >= spare

            low, high = (jnp.broadcast_to(x, spare.shape) for x in (low, high))
            return worth_of(_bisect(holds, low, high, steps))

        if self.sets.outcome_rewards is None:
            ranked = jnp.sort(self._anywhere(discounted))
            last = len(ranked) - 1
            return search(
                lambda i: gather(ranked, i), np.int32(0), np.int32(last), last.bit_length()
            )
        bits = 8 * discounted.dtype.itemsize
        limits = -_highest(-x.worth for x in groups), _highest(x.worth for x in groups)
        low, high = (_ordered(x.view(f"int{bits}")) for x in limits)
        return search(lambda i: _ordered(i).view(discounted.dtype), low, high, bits)

    def _outcomes(self, discounted: Array, singly: bool = False) -> list[Outcomes]:
        """A few outcomes go one by one, which vectorises the work on each over the rows."""
        sets, width = self.sets, self.transitions.table_shape[2]

        def group(columns: slice) -> Outcomes:
            floor, ceiling = sets.limits(columns)
            possible = is_positive(ceiling)
            if sets.successors is None:
                worth = discounted[None, None, columns]
            else:
                worth = gather(discounted, sets.successors[..., columns])
            if sets.outcome_rewards is not None:
                worth += jnp.where(possible, sets.outcome_rewards[..., columns], 0)
            return Outcomes(self._signed(worth), floor, ceiling - floor, possible)

        size = 1 if singly or width <= SHORT_AXIS else width
        groups = [group(slice(k, k + size)) for k in range(0, width, size)]
        if self.leaks is not None:
            end, ends = self.shares.end, self.ends[..., None]
            worth = jnp.zeros_like(end)
            if sets.ending_rewards is not None:
                worth += self._signed(jnp.where(ends, sets.ending_rewards[..., None], 0))
            groups.append(Outcomes(worth, 0, end, ends))
        return groups

    def _signed(self, worth: Array) -> Array:
        return -worth if self.sets.optimistic else worth

    def _anywhere(self, discounted: Array) -> Array:
        return self._signed(discounted if self.leaks is None else jnp.pad(discounted, (0, 1)))

    def _lowest(self, discounted: Array, groups: list[Outcomes]) -> Array:
        if self.sets.unseen:
            return self._anywhere(discounted).min()
        return -_highest(jnp.where(x.possible, -x.worth, -np.inf) for x in groups)
