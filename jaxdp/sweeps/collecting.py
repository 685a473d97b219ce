"""The answers of a sweep so far."""

import math
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdp.models.validation import check_fits
from jaxdp.solution import Status
from jaxdp.sweeps.result import REPORTS, SweepResult, labels_at

# Some members' numbers, and one output's rows for them.
Rows = tuple[np.ndarray, np.ndarray]
# The arrays of a `Solution` by name, with a row for each of some members.
Fields = dict[str, np.ndarray]


class Collection:
    """``finished`` members need no more work in this run."""

    def __init__(self, axes: dict[str, np.ndarray]) -> None:
        self.axes, self._shape = axes, tuple(map(len, axes.values()))
        self._size = math.prod(self._shape)
        self.finished = np.zeros(self._size, bool)
        self.count = 0
        self.last_error: Exception | None = None
        self._first_error: tuple[int, Exception] | None = None
        self._errors: dict[int, str] = {}
        self._outputs: dict[str, list[Rows]] = {}
        self._reports = {
            "status": np.full(self._size, Status.TIME_LIMIT, np.int32),
            "error_bound": np.full(self._size, np.inf),
            "iterations": np.zeros(self._size, np.int32),
        }

    def _index(self, number: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(number, self._shape)))

    @property
    def only_errors(self) -> bool:
        return 0 < len(self._errors) == self.count

    def add_error(self, number: int, error: Exception) -> None:
        if self.finished[number]:
            return
        self._first_error, self.last_error = self._first_error or (number, error), error
        self._errors[number] = traceback.format_exception_only(error)[0].strip()
        self._reports["status"][number] = Status.INVALID
        self.finished[number] = True
        self.count += 1

    def raise_if_all_failed(self) -> None:
        if self._first_error and len(self._errors) == self._size:
            number, error = self._first_error
            parameters = labels_at(self.axes, self._index(number))
            error.add_note(f"Every member failed; this one had {parameters}.")
            raise error

    def add_rows(self, name: str, members: np.ndarray, rows: np.ndarray) -> None:
        if not len(members):
            return
        if name in (*REPORTS, *self.axes):
            raise ValueError(f"the output {name!r} has the name of an axis or a report; rename one")
        if not (earlier := self._outputs.get(name)):
            what = f"{name} for {self._size:,} members (summary= keeps less)"
            check_fits(what, self._size * math.prod(rows.shape[1:]) * rows.itemsize)
        elif _form(earlier[0][1]) != _form(rows):
            parameters = labels_at(self.axes, self._index(members[0]))
            raise ValueError(
                f"the output {name!r} is {_form(rows)} for {parameters}, "
                f"but {_form(earlier[0][1])} for earlier members"
            )
        self._outputs.setdefault(name, []).append((members, rows))

    def add_reports(self, members: np.ndarray, reports: Mapping[str, np.ndarray]) -> None:
        """Finish members, after their rows: an interrupt in between then loses only work."""
        for name, report in self._reports.items():
            report[members] = reports[name]
        self.finished[members] = True
        self.count += len(members)

    def saved(self) -> dict[str, Any]:
        """What a later run need not repeat. It tries again where an exception was raised."""
        kept = self.finished & (self._reports["status"] != Status.TIME_LIMIT)
        kept[list(self._errors)] = False
        arrays = {name: report[kept] for name, report in self._reports.items()}
        for number, (name, parts) in enumerate(self._outputs.items()):
            parts = [(members[kept[members]], rows[kept[members]]) for members, rows in parts]
            members = np.unique(np.concatenate([members for members, _ in parts]))
            parts = [(np.searchsorted(members, own), rows) for own, rows in parts]
            arrays[f"members_{number}"] = members
            arrays[f"rows_{number}"] = _assembled(name, parts, len(members))
        return arrays | {
            "members": np.flatnonzero(kept),
            "names": np.array([*self._outputs], str),
            "error_members": np.array([*self._errors], np.int64),
            "error_texts": np.array([*self._errors.values()], str),
        }

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        for number, name in enumerate(saved["names"].tolist()):
            self.add_rows(name, saved[f"members_{number}"], saved[f"rows_{number}"])
        self.add_reports(saved["members"], saved)

    def restore_errors(self, saved: Mapping[str, np.ndarray]) -> None:
        members, texts = saved["error_members"], saved["error_texts"]
        self._errors.update(zip(members.tolist(), texts.tolist(), strict=True))
        self._reports["status"][members] = Status.INVALID

    def result(self) -> SweepResult:
        shape, outputs = self._shape, {}
        for name in list(self._outputs):
            table = _assembled(name, self._outputs.pop(name), self._size)
            outputs[name] = table.reshape(*shape, *table.shape[1:])
        errors = {self._index(number): text for number, text in sorted(self._errors.items())}
        reports = {name: report.reshape(shape) for name, report in self._reports.items()}
        return SweepResult(self.axes, outputs, **reports, errors=errors)


def _form(rows: np.ndarray) -> str:
    return f"{'text' if rows.dtype.kind == 'U' else 'numbers'} with {rows.ndim - 1} axes"


def _assembled(name: str, parts: list[Rows], count: int) -> np.ndarray:
    """One table of ``count`` rows. It empties ``parts``, so that both are never held in full."""
    shapes = {rows.shape[1:] for _, rows in parts}
    dtype = np.result_type(*{rows.dtype for _, rows in parts})
    gaps = len(shapes) > 1 or sum(len(members) for members, _ in parts) < count
    blank: Any = np.nan
    if dtype.kind == "U":
        blank = ""
    elif name == "policy" and dtype.kind == "i":
        blank = -1
    elif gaps and dtype.kind in "biu":
        dtype = np.dtype(np.float64)
    table = np.empty((count, *map(max, zip(*shapes, strict=True))), dtype)
    if gaps:
        table.fill(blank)
    while parts:
        members, rows = parts.pop()
        corner: Any = members, *map(slice, rows.shape[1:])
        table[corner] = rows
    return table
