"""What a solver returns."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import register_dataclass

from jaxdp.arrays import Array, is_traced
from jaxdp.models.labels import ByState, Labels, label_index


class Status(enum.IntEnum):
    """Why a member's solve ended. ``Solution.status`` holds these as integers.

    Attributes:
        CONVERGED: The tolerance was met.
        MAX_ITERATIONS: ``max_iterations`` was reached first.
        STALLED: Rounding error exceeds the tolerance, so more iterations would not help.
        INVALID: The solve met NaN or overflow. A faulty model that was built under ``jit`` ends
            this way, because it could not be refused.
        UNBOUNDED: Without discounting, some loop gains reward for ever.
        MULTICHAIN: Found only in results that an earlier version saved. The long-run average reward
            differed between states, which ``gains`` now shows.
        TIME_LIMIT: ``time_limit`` was reached first.
        RUNNING: The solve is still under way. A solver never returns this.
    """

    CONVERGED = 0
    MAX_ITERATIONS = 1
    STALLED = 2
    INVALID = 3
    UNBOUNDED = 4
    MULTICHAIN = 5
    TIME_LIMIT = 6
    RUNNING = 7


@register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Solution:
    """What a solver returns: values, a policy and a bound on their error.

    Leading axes ``...`` are the batch's, and ``solution[i]`` is the solution of ``batch[i]``.

    Attributes:
        values: ``[..., S]``, within ``error_bound`` of the exact ones.
        policy: ``[..., S]`` actions, or ``[..., S, A]`` probabilities.
        error_bound: ``[...]``, rounding included; ``inf`` where nothing is proved. The policy
            loses at most twice this.
        iterations: ``[...]``.
        converged: ``[...]``, whether the tolerance was met.
        status: ``[...]``, a `Status`.
        q: ``[..., S, A]`` action values, from the solvers that give them.
        gain: ``[...]``, the long-run average reward, from `relative_value_iteration`.
        history: ``[..., k + 1, S]``, the first iterates, if asked for.
        residuals: ``[..., k]``, the largest change between them.
        log_policy: ``[..., S, A]``, the logarithm of a soft solver's policy.
        gains: ``[..., S]``, the long-run average reward from each state.
        labels: the names of states and actions, if the model has any.

    Examples:
        >>> solution = jaxdp.solve(jaxdp.problems.forest(discount=[0.5, 0.9]))
        >>> solution.values.shape
        (2, 3)
        >>> solution[1].values.round(3)
        array([26.244, 29.484, 33.484])
    """

    values: Array
    policy: Array
    error_bound: Array
    iterations: Array
    converged: Array
    status: Array
    q: Array | None = None
    gain: Array | None = None
    history: Array | None = None
    residuals: Array | None = None
    log_policy: Array | None = None
    gains: Array | None = None
    labels: Labels | None = dataclasses.field(default=None, metadata={"static": True})

    def replace(self, **changes: Any) -> "Solution":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def has_stages(self) -> bool:
        """Whether it holds values and a policy for each stage of a finite horizon."""
        return np.ndim(self.values) > np.ndim(self.status) + 1

    def trailing_axes(self) -> dict[str, str]:
        """For the fields that run over states ("S") and perhaps actions ("A"), those last axes."""
        policy = "SA" if np.issubdtype(self.policy.dtype, np.floating) else "S"
        names = {"values": "S", "policy": policy, "history": "S", "gains": "S"}
        names |= {"q": "SA", "log_policy": "SA"}
        return {name: own for name, own in names.items() if getattr(self, name) is not None}

    def __getitem__(self, index: Any) -> "Solution":
        """The members at ``index``, which addresses the batch axes as it would an array's."""
        if not (shape := np.shape(self.status)):
            raise IndexError("this solution has no batch axes")
        members = np.unravel_index(np.arange(math.prod(shape)).reshape(shape)[index], shape)
        return jax.tree.map(lambda field: field[members], self)

    def __iter__(self) -> Iterator["Solution"]:
        """Over the first batch axis. Python's own rule would find a single solution empty."""
        if not (shape := np.shape(self.status)):
            raise TypeError("this solution has no batch axes to iterate over; use .values, .policy")
        return map(self.__getitem__, range(shape[0]))

    def to_pandas(self) -> Any:
        """A table of each state's ``value`` and ``action``, indexed by member and by state.

        States and actions go by the model's labels, if it has any. A stochastic policy has one
        column of probabilities for each action.
        """
        import pandas as pd

        values, policy = np.asarray(self.values), np.asarray(self.policy)
        batch = np.shape(self.converged)
        levels = {f"member_{axis}": pd.RangeIndex(size) for axis, size in enumerate(batch)}
        if self.has_stages:  # nothing is chosen at the last stage of a horizon
            values = values[..., :-1, :]
            levels["stage"] = pd.RangeIndex(values.shape[-2])
        states = self.labels.states if self.labels else range(values.shape[-1])
        index = label_index(states, "state")
        if levels:
            grid = pd.MultiIndex.from_product([*levels.values(), range(len(index))])
            inner = index[grid.get_level_values(-1)].to_frame(index=False)
            outer = grid.to_frame(index=False, name=[*levels, ""])[list(levels)]
            index = pd.MultiIndex.from_frame(pd.concat([outer, inner], axis=1))
        table = pd.DataFrame({"value": values.reshape(-1)}, index)
        if policy.ndim > values.ndim:
            actions = self.labels.actions if self.labels else range(policy.shape[-1])
            for number, action in enumerate(actions):
                table[f"P({action})"] = policy[..., number].reshape(-1)
        elif self.labels:
            table["action"] = pd.Index(self.labels.actions, tupleize_cols=False)[policy.reshape(-1)]
        else:
            table["action"] = policy.reshape(-1)
        return table

    def __repr__(self) -> str:
        shape = getattr(self.values, "shape", None)
        elsewhere = not getattr(self.converged, "is_fully_addressable", True)
        if shape is None or is_traced(self) or elsewhere:
            return f"Solution(values={shape})"
        converged = np.asarray(self.converged)
        count = f"{converged.sum()} of {converged.size}" if converged.ndim else converged
        bound, iterations = (np.asarray(x).max() for x in (self.error_bound, self.iterations))
        return (
            f"Solution(values={shape}, converged={count}, "
            f"error_bound={bound:.2g}, iterations={iterations})"
        )

    def _repr_html_(self) -> str | None:
        from jaxdp.models import display  # only notebooks need it

        if not display.is_readable(self.values, self.policy, self.status):
            return None
        status, bound = np.asarray(self.status), np.asarray(self.error_bound)
        kinds, counts = np.unique(status, return_counts=True)
        names = [Status(kind).name for kind in kinds.tolist()]
        facts = {
            "status": ", ".join(map("{:,} {}".format, counts, names)) if status.ndim else names[0],
            "error bound": f"{bound.max():.2g}",
            "iterations": np.asarray(self.iterations).max(),
        }
        if status.ndim:
            facts = {"batch": status.shape, **facts}
        elif self.gain is not None:
            facts["gain"] = np.asarray(self.gain)[()]
        # The first states of the first member, at the first stage.
        first = (0,) * (np.ndim(self.values) - 1)
        if first:
            where = [f"member {first[: status.ndim]}"] * bool(status.ndim)
            facts["shown"] = ", ".join(where + ["stage 0"] * self.has_stages)
        values = np.asarray(self.values)[first][: display.SHOWN]
        states = self.labels.states if self.labels else range(len(values))
        columns = {"state": states[: len(values)], "value": values}
        if np.size(self.policy):  # a horizon of 0 has no decision
            policy = np.asarray(self.policy)[first][: len(values)]
            if policy.ndim > 1:
                columns["likeliest action"] = self._action_names(policy.argmax(-1))
                columns["its probability"] = policy.max(-1)
            else:
                columns["action"] = self._action_names(policy)
        return display.card(type(self).__name__, facts, columns, self.values.shape[-1])

    def _action_names(self, actions: np.ndarray) -> list[Any]:
        return [self.labels.actions[a] if self.labels else a for a in actions.tolist()]


#: An action or a row of probabilities for each state, or a solution that holds them.
type Policy = ByState | Solution
