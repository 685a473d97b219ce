"""A model whose rows are counts plus a weight on the uniform distribution."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.arrays import Array, adopt, for_user, namespace, precision_of
from jaxdp.axes import axes, member_axes, pytree, static
from jaxdp.models.base import MDP
from jaxdp.models.dense import DenseMDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.validation import check_fits
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.interface import Costs, Scaled, Transitions, cast
from jaxdp.transitions.process import Block, Constants, Process, TableProcess, masked_rewards
from jaxdp.transitions.reductions import choose, fused_max, gather
from jaxdp.transitions.sampling import Sampler

_RADIX = 32


def _total(values: Array) -> Array:
    """A sum whose rounding error grows with the logarithm of its length."""
    while values.size > _RADIX:
        values = jnp.pad(values, (0, -values.size % _RADIX)).reshape(_RADIX, -1).sum(0)
    return values.sum()


def _roundings_in_total(size: int) -> int:
    return size if size <= _RADIX else _RADIX + _roundings_in_total(-(-size // _RADIX))


@pytree
class Smoothed(Transitions):
    """P(t | s, a) = scale[s, a] · counts[s, a, t] + uniform[s, a] / S."""

    counts: Transitions
    scale: Array = axes("SA")
    uniform: Array = axes("SA")
    num_states: int = static()

    def expect(self, values: Array) -> Array:
        mean = _total(values) / self.num_states
        return self.scale * self.counts.expect(values) + self.uniform * mean

    def highest(self, values: Array) -> Array:
        return jnp.where(self.uniform > 0, fused_max(values), self.counts.highest(values))

    def outcomes(self) -> tuple[Array, Array]:
        return Dense(self.matrix(self.num_states)).outcomes()

    def mass(self, dtype: Any) -> Array:
        return self.scale * self.counts.mass(dtype) + self.uniform

    @property
    def table_shape(self) -> tuple[int, ...]:
        return *self.scale.shape[-2:], self.num_states

    @property
    def costs(self) -> Costs:
        return self.counts.costs

    def matrix(self, num_states: int) -> Array:
        seen = self.scale[..., None] * self.counts.matrix(num_states)
        return seen + self.uniform[..., None] / num_states

    def take(self, indices: Array) -> Transitions:
        weights = gather(self.scale, indices), gather(self.uniform, indices)
        return Smoothed(self.counts.take(indices), *weights, self.num_states)

    def restrict(self, actions: Array) -> Transitions:
        weights = choose(self.scale, actions), choose(self.uniform, actions)
        return Smoothed(self.counts.restrict(actions), *weights, self.num_states)

    @property
    def entry_axes(self) -> str:
        return self.counts.entry_axes

    def sampler(self, leaks: Array | None) -> Sampler:
        return _SmoothedSampler(self.counts.sampler(leaks), self)


@pytree
class _SmoothedSampler:
    counts: Sampler
    source: Smoothed

    def draw(self, rows: Array, uniforms: Array) -> tuple[Array, Array]:
        source = self.source
        scale, uniform = (gather(x.reshape(-1), rows) for x in (source.scale, source.uniform))
        anywhere = (uniforms / uniform * source.num_states).astype(np.int32)
        outcomes, seen = self.counts.draw(rows, (uniforms - uniform) / scale)
        return outcomes, jnp.where(
            uniforms < uniform, jnp.minimum(anywhere, source.num_states - 1), seen
        )


class EstimatedMDP(MDP):
    """The model that some experience implies; `Experience.to_mdp` makes one.

    Every solver accepts it. Its memory is proportional to S·A plus the transitions seen.
    """

    _ARRAYS = ("_table", "_terms", "_discount", "_complement")
    _STATIC = ("minimize", "maybe_undiscounted")

    _table: Block
    _terms: Array

    @classmethod
    def _from_counts(
        cls,
        counts: Transitions,
        visits: Array,
        endings: Array,
        rewards: Array,
        feasible: Array | None,
        terminal: Array | None,
        smoothing: Any,
        longest_row: int,
        minimize: bool = False,
    ) -> Self:
        """Unchecked, and still without a discount. ``rewards`` sets the precision."""
        xp, dtype, num_states = namespace(visits), rewards.dtype, visits.shape[0]
        imagined = xp.where(visits == 0, 1, smoothing * num_states)
        total = visits + imagined
        weights = (1 / total).astype(dtype), (imagined / total).astype(dtype)
        with precision_of(dtype):
            rewards = masked_rewards(0 - rewards if minimize else rewards, feasible, terminal)
        table = Block(Smoothed(counts, *weights, num_states), rewards, endings > 0, terminal)
        terms = np.asarray(max(longest_row, _roundings_in_total(num_states)) + 4, np.int32)
        model = object.__new__(cls)
        model._set(_table=jax.tree.map(adopt, table), _terms=adopt(terms), minimize=minimize)
        return model

    def _adopt_discount(self, source: MDP) -> None:
        names = ("_discount", "_complement", "maybe_undiscounted")
        self._set(**{name: getattr(source, name) for name in names})

    @property
    def num_states(self) -> int:
        return self._table.rewards.shape[-2]

    @property
    def num_actions(self) -> int:
        return self._table.rewards.shape[-1]

    @property
    def rewards(self) -> Array:
        """``[S, A]``: mean rewards; 0 for pairs never tried, infinite for forbidden ones."""
        return for_user(self.signed(self._table.rewards))

    @property
    def sweep_entries(self) -> int:
        return max(leaf.size for leaf in jax.tree.leaves(self._table))

    @property
    def transition_storage(self) -> Transitions:
        return self._table.transitions

    def member_axes(self) -> list[str]:
        table = self._table
        fields = (table.rewards, "SA"), (table.leaks, "SA"), (table.terminal, "S")
        own = [names for field, names in fields if field is not None]
        return [*member_axes(table.transitions), *own, "", "", ""]

    def contents(self) -> dict[str, Any]:
        arrays = {f"table_{i}": leaf for i, leaf in enumerate(jax.tree.leaves(self._table))}
        return {**arrays, "discount": self._own_discount({}), "minimize": self.minimize}

    def process(self) -> Process:
        cancellation = jnp.zeros((), self.dtype)
        constants = Constants(self._discount, self._complement, self._terms, cancellation)
        return TableProcess(constants, self._table)

    def replace(self, **changes: Any) -> Self:
        """The same estimate with another ``discount``."""
        self._check_names(changes, ("discount",))
        model = self._with()
        if changes:
            model._set_discount(changes["discount"], self.dtype, {})
        return model

    def to_dense(self) -> DenseMDP:
        """The same model with all S·A·S probabilities written out."""
        entries = self.num_states**2 * self.num_actions
        check_fits("the dense form", entries * self.dtype.itemsize)
        table = self._table
        with precision_of(self.dtype):
            transitions = table.transitions.matrix(self.num_states)
            dense = DenseMDP(
                transitions,
                self.rewards,
                self._own_discount({}),
                terminal=table.terminal,
                episodic=True,
                reward_per="action",
                minimize=self.minimize,
            )
        return dense.with_labels(self.labels)

    def to_sparse(self) -> SparseMDP:
        """By way of `to_dense`, because a uniform or smoothed row has S entries."""
        return self.to_dense().to_sparse()

    def arguments(self) -> dict[str, Any]:
        raise TypeError("an estimate has no constructor; keep its Experience, or use to_dense()")

    def widened(self) -> Self:
        if self.dtype == np.float64:
            return self
        table = cast(self._table, np.float64)
        mass = jnp.where(table.leaks, 1, table.transitions.mass(np.float64))
        table = dataclasses.replace(table, transitions=Scaled(table.transitions, 1 / mass))
        return super().widened()._with(_table=table)
