"""A model whose rows are counts plus a weight on the uniform distribution."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxdp.arrays import Array, ArrayLike, adopt, namespace
from jaxdp.axes import axes, pytree, static
from jaxdp.models.dense import DenseMDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.table import Given, Held, Rows, TableMDP
from jaxdp.models.validation import COMPLETE, LEAKING
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.interface import Costs, Transitions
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

    def mass(self, dtype: DTypeLike) -> Array:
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


class EstimatedMDP(TableMDP):
    """The model that some experience implies; `Experience.to_mdp` makes one.

    Every solver accepts it. Its memory is proportional to S·A plus the transitions seen.
    """

    @classmethod
    def _from_counts(
        cls,
        counts: Transitions,
        longest_row: int,
        visits: Array,
        endings: Array,
        rewards: Array,
        discount: ArrayLike,
        smoothing: Array | float,
        terminal: Array | None = None,
        minimize: bool = False,
    ) -> Self:
        """Unchecked. ``rewards`` sets the precision, and is infinite for forbidden actions."""
        xp, num_states = namespace(visits), visits.shape[0]
        imagined = xp.where(visits == 0, 1, smoothing * num_states)
        scale, uniform = ((x / (visits + imagined)).astype(rewards.dtype) for x in (1, imagined))
        rows = Rows(
            jax.tree.map(adopt, Smoothed(counts, scale, uniform, num_states)),
            xp.where(endings > 0, LEAKING, COMPLETE),
            np.asarray(max(longest_row, _roundings_in_total(num_states)) + 4, np.int32),
        )
        given = Given(
            Held(rewards), discount, terminal, episodic=True, reward_per="action", minimize=minimize
        )
        model = object.__new__(cls)
        model._build(given, rows, check=False)
        return model

    @property
    def sweep_entries(self) -> int:
        return max(leaf.size for leaf in jax.tree.leaves(self._transitions))

    def contents(self) -> dict[str, Any]:
        arrays = {f"table_{i}": x for i, x in enumerate(jax.tree.leaves(self.process().stored))}
        return {**arrays, "discount": self._own_discount({}), "minimize": self.minimize}

    def to_dense(self) -> DenseMDP:
        """The same model with all S·A·S probabilities written out."""
        return self._multiplied_out().to_dense()

    def to_sparse(self) -> SparseMDP:
        """By way of `to_dense`, because a uniform or smoothed row has S entries."""
        return self.to_dense().to_sparse()
