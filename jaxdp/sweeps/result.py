"""What a sweep returns."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxdp.models import display
from jaxdp.runtime.failure import CAUSES
from jaxdp.solution import Status

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

#: What every member has beside its outputs. No axis or output may take these names.
REPORTS = ("converged", "status", "error_bound", "iterations")

# For the outputs that are fields of a `Solution`: their axes, of which they have the last ones.
_STATES, _PAIRS = ("stage", "state"), ("stage", "state", "action")


class Failure(NamedTuple):
    """A member without an answer, and why."""

    parameters: dict[str, Any]
    reason: str

    def __str__(self) -> str:
        named = ", ".join(f"{name}={value!r}" for name, value in self.parameters.items())
        return f"{named}: {self.reason}"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SweepResult:
    """NumPy results over a grid of parameters. Leading axes ``...`` follow ``axes``, in order.

    ``result[name]`` is an output, or ``converged``, ``status``, ``error_bound`` or ``iterations``.

    Attributes:
        axes: each parameter's labels ``[n]``: numbers, booleans or text.
        outputs: ``[..., *own axes]`` by name: ``values`` and ``policy``, or what the summary
            returned. Failed members, and the states that a smaller model lacks, hold NaN, or -1
            in an integer policy.
        status: ``[...]``, a `Status`. It is ``INVALID`` where an exception was raised.
        error_bound: ``[...]``; ``inf`` where nothing is proved.
        iterations: ``[...]``.
        errors: the text of each exception, by the member's index.

    Examples:
        >>> result = jaxdp.sweep(jaxdp.problems.forest, fire=[0.1, 0.5], discount=[0.5, 0.9])
        >>> result.sel(fire=0.1, discount=0.9)["values"].round(3)
        array([26.244, 29.484, 33.484])
    """

    axes: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    status: np.ndarray
    error_bound: np.ndarray
    iterations: np.ndarray
    errors: dict[tuple[int, ...], str] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self.status.shape

    @property
    def converged(self) -> np.ndarray:
        """``[...]``, whether the member has an answer within its tolerance."""
        return self.status == Status.CONVERGED

    @property
    def failures(self) -> list[Failure]:
        """The parameters of each member that did not converge, and the reason."""
        return [self._failure(tuple(index)) for index in np.argwhere(~self.converged).tolist()]

    def _failure(self, index: tuple[int, ...]) -> Failure:
        reason = self.errors.get(index) or CAUSES[Status(self.status[index])]
        return Failure(labels_at(self.axes, index), reason)

    def describe_failures(self, limit: int = 5) -> str:
        """How many members failed, and a line for each of the first ``limit``."""
        failed = np.argwhere(~self.converged)
        lines = [f"  {self._failure(tuple(index))}" for index in failed[:limit].tolist()]
        more = ["  ..."] * (len(failed) > limit)
        return "\n".join([f"{len(failed):,} of {self.status.size:,} members failed", *lines, *more])

    def __getitem__(self, name: str) -> np.ndarray:
        if name in REPORTS:
            return getattr(self, name)
        if name not in self.outputs:
            raise KeyError(f"no output is called {name!r}; there are {[*self.outputs, *REPORTS]}")
        return self.outputs[name]

    def sel(self, /, **parameters: Any) -> "SweepResult":
        """The members with these parameters, without those axes. Floats match within rounding."""
        if unknown := parameters.keys() - self.axes.keys():
            raise KeyError(f"no axis is called {unknown.pop()!r}; there are {list(self.axes)}")
        places = [
            _find(name, labels, parameters[name]) if name in parameters else None
            for name, labels in self.axes.items()
        ]
        at: Any = (*(slice(None) if place is None else place for place in places), ...)
        errors = {
            tuple(i for i, place in zip(index, places, strict=True) if place is None): text
            for index, text in self.errors.items()
            if all(place in (None, i) for i, place in zip(index, places, strict=True))
        }
        return SweepResult(
            {name: labels for name, labels in self.axes.items() if name not in parameters},
            {name: output[at] for name, output in self.outputs.items()},
            self.status[at],
            self.error_bound[at],
            self.iterations[at],
            errors,
        )

    def to_pandas(self) -> "pd.DataFrame":
        """A table with a row for each member, and columns for parameters, outputs and reports.

        An output with axes of its own has an array in each cell; `to_xarray` spreads it out.
        """
        import pandas as pd

        size, rank = self.status.size, len(self.shape)
        places = np.indices(self.shape).reshape(rank, size)
        columns: dict[str, Any] = {
            name: labels[at] for (name, labels), at in zip(self.axes.items(), places, strict=True)
        }
        for name in (*self.outputs, *REPORTS):
            column = self[name].reshape(size, *self[name].shape[rank:])
            columns[name] = column if column.ndim == 1 else list(column)
        columns["status"] = pd.Categorical.from_codes(columns["status"], [s.name for s in Status])
        return pd.DataFrame(columns)

    def to_xarray(self) -> "xr.Dataset":
        """A ``Dataset`` of the outputs and reports, whose coordinates are the parameters."""
        import xarray as xr

        names = (*self.outputs, *REPORTS)
        variables = {name: ((*self.axes, *self._own_axes(name)), self[name]) for name in names}
        return xr.Dataset(variables, self.axes)

    def _own_axes(self, name: str) -> list[str]:
        own, axes = self[name].shape[len(self.shape) :], None
        if name in ("values", "policy", "q") and "values" in self.outputs:
            states = self["values"].shape[len(self.shape) :]
            axes = list(_PAIRS if len(own) > len(states) else _STATES)[-len(own) :]
            if name != "values" and len(states) == 2:
                axes[:1] = ["decision"]  # a horizon has one decision fewer than it has stages
            if own[len(states) - 1 : len(states)] != states[-1:] or len(axes) != len(own):
                axes = None
        if axes is None or set(axes) & {*self.axes, *self.outputs}:
            return [f"{name}_{number}" for number in range(len(own))]
        return axes

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Everything as plain arrays, whose names do not depend on the caller's."""
        members = np.array(list(self.errors), np.int64).reshape(len(self.errors), len(self.shape))
        return {
            **pack_named("axis", self.axes),
            **pack_named("output", self.outputs),
            "status": self.status,
            "error_bound": self.error_bound,
            "iterations": self.iterations,
            "error_members": members,
            "error_texts": np.array(list(self.errors.values()), str),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "SweepResult":
        """The inverse of `to_arrays`."""
        axes, outputs = unpack_named("axis", arrays), unpack_named("output", arrays)
        members = map(tuple, arrays["error_members"].tolist())
        errors = dict(zip(members, arrays["error_texts"].tolist(), strict=True))
        reports = arrays["status"], arrays["error_bound"], arrays["iterations"]
        return cls(axes, outputs, *reports, errors)

    def __repr__(self) -> str:
        axes = "".join(f"{name}: {len(labels)}, " for name, labels in self.axes.items())
        count = f"{self.converged.sum()} of {self.status.size}"
        return f"SweepResult({axes}outputs={list(self.outputs)}, converged={count})"

    def _repr_html_(self) -> str:
        facts = {f"axis {name}": display.listed(x.tolist()) for name, x in self.axes.items()}
        facts |= {f"output {name}": f"shape {x.shape}" for name, x in self.outputs.items()}
        facts["converged"] = f"{self.converged.sum():,} of {self.status.size:,}"
        return display.card("SweepResult", facts)


def labels_at(axes: Mapping[str, np.ndarray], index: tuple[int, ...]) -> dict[str, Any]:
    return {name: axes[name].item(place) for name, place in zip(axes, index, strict=True)}


def pack_named(kind: str, named: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    numbered = {f"{kind}_{n}": array for n, array in enumerate(named.values())}
    return {f"{kind}_names": np.array(list(named), str), **numbered}


def unpack_named(kind: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: arrays[f"{kind}_{n}"] for n, name in enumerate(arrays[f"{kind}_names"].tolist())}


def _find(name: str, labels: np.ndarray, value: Any) -> int:
    if labels.dtype.kind == "U" and isinstance(value, tuple | numbers.Number | None):
        value = str(value)  # as the sweep labelled it
    if np.ndim(value):
        raise TypeError(f"sel takes one value of {name}; for several, use to_xarray().sel")
    matches = labels == value
    if not matches.any() and labels.dtype.kind == "f" and not isinstance(value, str):
        rounding = 16 * np.finfo(labels.dtype).eps
        matches = np.isclose(labels, value, rtol=rounding, atol=0)
    if not matches.any():
        raise KeyError(f"{name} is never {value!r}; its labels are {labels}")
    return int(matches.argmax())
