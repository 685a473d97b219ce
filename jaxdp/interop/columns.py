"""The columns of a pandas table as clean arrays, or an error that names the column and the row."""

import collections
import numbers
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxdp.models.labels import folded, normal_form

_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_WITH_COMMA = r"[-+]?[\d.]*,[\d.,]+"
# What to do about a blank. In the other columns, which hold labels, it may be pandas' doing.
_BLANK_HINTS = {
    "probability": "",
    "reward": "",
    **dict.fromkeys(("ended", "truncated"), "; fill its blanks with False if they mean that"),
}
_BLANK_LABEL_HINT = "; if the file says None or NA there, read it with keep_default_na=False"


class Columns:
    """Some columns of a table, each known by its role, without blank rows or stray spaces.

    Messages call a row by its label in ``rows``.
    """

    def __init__(self, columns: Mapping[str, pd.Series], rows: pd.Index) -> None:
        self._rows, self._cells = rows, {role: tidy(cells) for role, cells in columns.items()}
        blank = np.logical_and.reduce([cells.isna().to_numpy() for cells in self._cells.values()])
        if blank.all():
            raise ValueError("the table has no rows")
        if blank.any():
            self._rows = rows[~blank]
            self._cells = {role: _restore(cells[~blank]) for role, cells in self._cells.items()}

    def __contains__(self, role: str) -> bool:
        return role in self._cells

    def refuse_stray_rows(self) -> None:
        """Raise for a row of units, totals or notes, which spreadsheets put around the data."""
        state, action, reached = (self._cells[x] for x in ("state", "action", "next_state"))
        amounts = [self._cells[x].iloc[0] for x in ("probability", "reward") if x in self]
        only_text = np.isnan([*map(_number, amounts)]).all() and str in map(type, amounts)
        if only_text and len(state) > 1 and _is_alone(state, 0) and _is_alone(action, 0):
            text = next(cell for cell in amounts if isinstance(cell, str))
            if not re.fullmatch(_WITH_COMMA, text):
                raise ValueError(
                    f"{self.row(0)} has {text!r} in place of a number; if it is a row of units or "
                    "a second header, leave it out, for instance with skiprows=[1] in read_csv"
                )
        stray = (action.isna() & reached.isna()).to_numpy().copy()
        if re.fullmatch(r"(grand)?(total|sum)s?", plain(state.iloc[-1])):
            stray[-1] |= _is_alone(state, -1) and _is_alone(action, -1) and _is_alone(reached, -1)
        for position in np.flatnonzero(stray)[:1]:
            raise ValueError(
                f"{self.row(position)} is not a step from a state by an action to a next state; "
                "if it is a row of totals, a note or a terminal state, leave it out of the table"
            )

    def row(self, position: int) -> str:
        """Words for a row, by its label in the DataFrame's index."""
        name = f"row {self._rows[position : position + 1].tolist()[0]!r}"
        return name if self._rows.is_unique else f"{name} (position {position})"

    def refuse(self, role: str, faulty: np.ndarray, problem: str) -> None:
        """Raise for the first faulty cell, if there is one."""
        for position in np.flatnonzero(faulty)[:1]:
            cells = self._cells[role]
            cell = cells.iloc[position : position + 1].tolist()[0]
            raise ValueError(
                f"column {cells.name!r} has {cell!r} in {self.row(position)}, {problem}"
            )

    def refuse_blanks(self, role: str, among: np.ndarray | bool = True) -> None:
        cells, hint = self._cells[role], _BLANK_HINTS.get(role, _BLANK_LABEL_HINT)
        for position in np.flatnonzero(cells.isna().to_numpy() & among)[:1]:
            raise ValueError(f"column {cells.name!r} is blank in {self.row(position)}{hint}")

    def refuse_twins(
        self, labels: Sequence[Hashable], suspect: np.ndarray | None, **uses: np.ndarray
    ) -> None:
        """Raise if a slip may have split a label in two, and either is in the mask ``suspect``.

        ``uses`` holds each column that has these labels, as positions among them.
        """
        if (suspect is not None and not suspect.any()) or str not in set(map(type, labels)):
            return
        spellings = collections.defaultdict(list)
        for number, label in enumerate(labels):
            spellings[folded(label)].append(number)
        for twins in spellings.values():
            if len(twins) > 1 and (suspect is None or suspect[twins].any()):
                counts = np.bincount(np.concatenate([*uses.values()]), minlength=len(labels))
                usual, *_, rare = sorted(twins, key=lambda number: -counts[number])
                problem = (
                    f"but the table also has {labels[usual]!r}; spell them alike, or list both in "
                    "labels=jaxdp.Labels(states, actions) if they differ"
                )
                for role, used in uses.items():
                    self.refuse(role, used == rare, problem)

    def numbers(self, role: str) -> np.ndarray:
        self.refuse_blanks(role)
        cells = self._cells[role]
        if cells.dtype.kind in "biuf":
            return cells.to_numpy(np.float32 if cells.to_numpy().dtype == np.float32 else float)
        try:
            parsed = cells.to_numpy(object).astype(float)
        except (TypeError, ValueError):  # far slower, but it reads more spellings
            parsed = np.fromiter(map(_number, cells.tolist()), float)
        for position in np.flatnonzero(np.isnan(parsed))[:1]:
            comma = re.fullmatch(_WITH_COMMA, str(cells.iloc[position]))
            hint = "; tell pandas what the comma means, with decimal=',' or thousands=','"
            self.refuse(role, np.isnan(parsed), f"which is not a number{hint if comma else ''}")
        return parsed

    def flags(self, role: str) -> np.ndarray:
        self.refuse_blanks(role)
        flags = as_flags(self._cells[role])
        problem = "which is neither true nor false; drop the column if it does not mark endings"
        self.refuse(role, np.isnan(flags), problem)
        return flags.astype(bool)

    def numbered(self, *roles: str) -> tuple[list[Hashable], list[np.ndarray]]:
        """The labels that these columns share, and each column as positions among them, or -1.

        Numbers come in ascending order, so that 0, 1, 2, ... stay what they are. Other labels come
        in order of appearance.
        """
        codes, distinct = {}, {}
        for role in roles:
            codes[role], found = pd.factorize(self._cells[role])
            distinct[role] = _restore(found) if (codes[role] < 0).any() else found
        if all(found.dtype.kind == "i" for found in distinct.values()):
            # Far quicker than a dictionary, with its Python object for each label.
            ascending = pd.Index(np.concatenate([*distinct.values()])).unique().sort_values()
            labels, places = ascending.tolist(), [*map(ascending.get_indexer, distinct.values())]
        else:
            labels, places = self._united(distinct, codes)
        # A blank has code -1, which picks the last entry.
        pairs = zip(places, codes.values(), strict=True)
        return labels, [np.append(place, -1).astype(np.int64)[code] for place, code in pairs]

    def _united(
        self, distinct: dict[str, pd.Index], codes: dict[str, np.ndarray]
    ) -> tuple[list, list]:
        """The labels of all the columns, and the places among them of each column's own."""
        own = {role: found.tolist() for role, found in distinct.items()}
        numeric = [role for role in own if self._cells[role].dtype.kind in "iuf"]
        if parsed := {number for role in numeric for number in own[role]}:
            own = {role: self._matched(role, own[role], codes[role], parsed) for role in own}
        keys = [list(map(normal_form, found)) for found in own.values()]
        # The first spelling stays, so that the user's own text finds it in a pandas index.
        spellings: dict[Any, Any] = {}
        for found, normal in zip(own.values(), keys, strict=True):
            spellings = dict(zip(reversed(normal), reversed(found), strict=True)) | spellings
        order: list[Any] = list(dict.fromkeys(key for normal in keys for key in normal))
        if all(issubclass(kind, numbers.Real) for kind in set(map(type, order))):
            order.sort()
        number = {key: position for position, key in enumerate(order)}
        return [spellings[key] for key in order], [[*map(number.get, normal)] for normal in keys]

    def _matched(self, role: str, labels: list, codes: np.ndarray, parsed: set) -> list:
        """pandas reads 1, 2 as numbers in one column and 1, 2, end as text in the next."""
        if not all(isinstance(label, str) for label in labels):
            return labels
        spelled = {str(number): number for number in parsed}
        unclear = [label not in spelled and _number(label) in parsed for label in labels]
        self.refuse(
            role,
            np.array([*unclear, False])[codes],
            "as text, while another column has the same label as a number; "
            "read the file with dtype=str to keep every label as it is written",
        )
        return [spelled.get(label, label) for label in labels]


def plain(header: Hashable) -> str:
    """'Next State', 'next-state' and 'nextState' are one header."""
    return re.sub(r"[\W_]", "", str(normal_form(header))).casefold()


def as_flags(cells: pd.Series) -> np.ndarray:
    """1 for true, 0 for false, and NaN for anything else."""
    if cells.dtype.kind not in "biuf":
        cells = cells.astype(str).str.lower().str.removesuffix(".0").map(_FLAGS)
    flags = cells.astype(float).to_numpy()
    return np.where((flags == 0) | (flags == 1), flags, np.nan)


def _is_alone(cells: pd.Series, position: int) -> bool:
    """Whether this cell is blank, or no other in its column is like it."""
    cell = cells.iloc[[position]]
    return bool(cell.isna().all() or cells.isin(cell).sum() == 1)


def tidy(cells: pd.Series) -> pd.Series:
    """Text without the spaces around it; empty text is blank."""
    if cells.dtype.kind not in "OU":
        return cells
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:
        raise ValueError(
            f"column {cells.name!r} holds lists or arrays; a label can be a tuple instead"
        ) from None
    tidied = [
        (cell.strip() or None) if isinstance(cell, str) else cell for cell in distinct.tolist()
    ]
    # A blank has code -1, which picks the last entry.
    return pd.Series(np.fromiter([*tidied, None], object)[codes], dtype=object, name=cells.name)


def _restore(cells: pd.Series | pd.Index) -> pd.Series | pd.Index:
    """Undo pandas' widening of integers to floats, which a blank row causes."""
    if cells.dtype == np.float64 and ((cells % 1 == 0) & (abs(cells) < 2**53)).all():
        return cells.astype(np.int64)
    return cells


def _number(cell: Any) -> float:
    if isinstance(cell, str):
        cell = cell.replace("\N{MINUS SIGN}", "-")
        if cell.endswith("%"):
            cell = f"{cell[:-1].rstrip()}e-2"
    try:
        return float(cell)
    except (TypeError, ValueError):
        return np.nan
