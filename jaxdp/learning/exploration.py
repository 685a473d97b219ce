"""Rules for choosing actions while the model is still uncertain."""

from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxdp.arrays import Array, ArrayLike, as_array, is_traced, namespace
from jaxdp.axes import pytree
from jaxdp.models.validation import as_mask, describe_member, first


@pytree
class Exploration:
    """The greedy rule, on which the others build. Ties are broken at random.

    A rule is a `jaxdp.axes.pytree` of its parameters, and one that is an array gives a batch. Its
    methods compute with NumPy on NumPy arrays and with JAX on JAX's.
    """

    def _check(self, name: str, low: float, high: float, *, above: bool = False) -> None:
        value = as_array(name, getattr(self, name))
        valid = (value > low if above else value >= low) & (value <= high)
        if is_traced(value):
            value = namespace(value).where(valid, value, np.nan)
        elif (index := first(~valid)) is not None:
            wanted = f"above {low}" if above else f"finite and at least {low}"
            raise ValueError(
                f"{name}{describe_member(index)} is {value[index]}; "
                f"it must be {f'in [{low}, 1]' if high == 1 else wanted}"
            )
        else:
            value = np.array(value, float) if value.ndim else float(value)
        self.__dict__[name] = value

    def probabilities(
        self, q_values: ArrayLike, step: Any = 0, feasible: ArrayLike | None = None
    ) -> Array:
        """``[..., A] -> [..., A]``: the chance of each action, after ``step`` steps of learning.

        An action has chance 0 if its value is -inf or the mask ``feasible[..., A]`` forbids it.
        """
        q_values = as_array("q_values", q_values)
        xp = namespace(q_values, step, feasible, *jax.tree.leaves(self))
        if feasible is not None:
            feasible = as_mask("feasible", as_array("feasible", feasible))
            q_values = xp.where(feasible, q_values, -np.inf)
        best = q_values.max(-1, keepdims=True)
        if not is_traced(best) and (index := first(~xp.isfinite(best))):
            where = f" in row {', '.join(map(str, index[:-1]))}" if best.ndim > 1 else ""
            fault = "no action is feasible" if best[index] == -np.inf else "q_values are not finite"
            raise ValueError(fault + where)
        return self._weigh(xp, 1.0 * (q_values - best), step)

    def _weigh(self, xp: ModuleType, advantages: Array, step: Any) -> Array:
        return _evenly(advantages == 0, advantages.dtype)

    def bonus(self, visits: Array) -> Array:
        """``[..., S, A] -> [..., S, A]``: what the planner adds to each estimated reward."""
        return 0 * visits


def checked_rule(exploration: object) -> Exploration:
    if not isinstance(exploration, Exploration):
        raise TypeError(f"exploration must be a rule like EpsilonGreedy(0.1), not {exploration!r}")
    return exploration


def _evenly(chosen: Array, dtype: np.dtype) -> Array:
    weights = chosen.astype(dtype)
    return weights / weights.sum(-1, keepdims=True)


def _with_axes(parameter: Any, count: int) -> Any:
    return parameter[(..., *(None,) * count)] if np.ndim(parameter) else parameter


@pytree
class Greedy(Exploration):
    """No exploration: always an action that looks best."""


@pytree
class EpsilonGreedy(Exploration):
    """With probability ε any feasible action, and otherwise one that looks best.

    ε starts at ``epsilon``, and its distance from ``final`` halves every ``half_life`` steps.
    """

    epsilon: Any = 0.1
    half_life: Any = np.inf
    final: Any = 0.0

    def __post_init__(self) -> None:
        self._check("epsilon", 0, 1)
        self._check("half_life", 0, np.inf, above=True)
        self._check("final", 0, 1)

    def _weigh(self, xp: ModuleType, advantages: Array, step: Any) -> Array:
        epsilon = self.final + (self.epsilon - self.final) * 2.0 ** (-step / self.half_life)
        epsilon = _with_axes(epsilon, 1)
        anything = _evenly(advantages != -np.inf, advantages.dtype)
        return epsilon * anything + (1 - epsilon) * super()._weigh(xp, advantages, step)


@pytree
class Boltzmann(Exploration):
    """Each feasible action with a chance proportional to exp(Q / ``temperature``)."""

    temperature: Any = 1.0

    def __post_init__(self) -> None:
        self._check("temperature", 0, np.inf, above=True)

    def _weigh(self, xp: ModuleType, advantages: Array, step: Any) -> Array:
        allowed = advantages != -np.inf
        scaled = xp.where(allowed, advantages, 0) / _with_axes(self.temperature, 1)
        return _evenly(allowed * xp.exp(scaled), scaled.dtype)


@pytree
class CountBonus(Exploration):
    """Greedy in a model that pays ``scale / sqrt(1 + n)`` extra for a pair tried n times.

    The bonus enters the plan, so the learner also travels to novelty that is many steps away.
    """

    scale: Any = 1.0

    def __post_init__(self) -> None:
        self._check("scale", 0, np.finfo(float).max)

    def bonus(self, visits: Array) -> Array:
        return _with_axes(self.scale, 2) / (1 + visits) ** 0.5


@pytree
class _OneOf(Exploration):
    """``rules[which]``, so that unlike rules can be members of one batch."""

    which: Array
    rules: tuple[Exploration, ...]

    def _select(self, options: list[Array]) -> Array:
        chosen = [self.which == number for number in range(len(options))]
        return namespace(*chosen, *options).select(chosen, options)

    def probabilities(
        self, q_values: ArrayLike, step: Any = 0, feasible: ArrayLike | None = None
    ) -> Array:
        return self._select([rule.probabilities(q_values, step, feasible) for rule in self.rules])

    def bonus(self, visits: Array) -> Array:
        return self._select([rule.bonus(visits) for rule in self.rules])


def as_one_rule(exploration: object) -> Exploration:
    """A rule, or a list of rules as one more batch axis."""
    if not isinstance(exploration, list | tuple):
        return checked_rule(exploration)
    return _OneOf(np.arange(len(exploration)), tuple(map(checked_rule, exploration)))
