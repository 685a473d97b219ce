"""The columns of a pandas table as clean arrays, or an error that names the column and the row."""

import numbers
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Columns:
    """Some columns of a DataFrame, each known by its role, without blank rows or stray spaces.

    ``wanted`` maps a role to its header, or to None for an optional column that goes by one of
    the headers in ``usual``.
    """

    def __init__(
        self, frame: Any, wanted: dict[str, Hashable | None], usual: Mapping[str, Sequence[str]]
    ) -> None:
        import pandas as pd

        if not isinstance(frame, pd.DataFrame):
            raise TypeError(
                f"expected a pandas DataFrame, not {type(frame).__name__}; "
                "read a file with pandas.read_csv or the like"
            )
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        self._rows = frame.index
        if levels:
            frame = frame.reset_index(levels)
        self._excused: dict[str, np.ndarray] = {}
        positions = {}
        for role, header in wanted.items():
            choices = usual[role] if header is None else [header]
            found = (_position(frame, choice) for choice in choices)
            if (position := next((p for p in found if p is not None), None)) is not None:
                positions[role] = position
            elif header is not None:
                raise _missing(frame, role, header)
        self._headers = {role: frame.columns[position] for role, position in positions.items()}
        self._cells = {role: _tidy(frame.iloc[:, position]) for role, position in positions.items()}

        blank = np.logical_and.reduce([cells.isna().to_numpy() for cells in self._cells.values()])
        if blank.all():
            raise ValueError("the table has no rows")
        if blank.any():
            self._rows = self._rows[~blank]
            self._cells = {role: _restore(cells[~blank]) for role, cells in self._cells.items()}

    def __contains__(self, role: str) -> bool:
        return role in self._cells

    def row(self, position: int) -> str:
        """Words for a row, by its label in the DataFrame's index."""
        name = f"row {self._rows[position : position + 1].tolist()[0]!r}"
        return name if self._rows.is_unique else f"{name} (position {position})"

    def refuse(self, role: str, faulty: np.ndarray, problem: str) -> None:
        """Raise for the first faulty cell, if there is one."""
        for position in np.flatnonzero(faulty)[:1]:
            cell = self._cells[role].iloc[position : position + 1].tolist()[0]
            raise ValueError(
                f"column {self._headers[role]!r} has {cell!r} in {self.row(position)}, {problem}"
            )

    def allow_blanks(self, role: str, rows: np.ndarray) -> None:
        """Let these rows go without a label in this column; `numbered` gives them -1."""
        self._excused[role] = rows

    def _filled(self, role: str, hint: str = "") -> Any:
        cells = self._cells[role]
        for position in np.flatnonzero(cells.isna() & ~self._excused.get(role, np.False_))[:1]:
            raise ValueError(
                f"column {self._headers[role]!r} is blank in {self.row(position)}{hint}"
            )
        return cells

    def numbers(self, role: str) -> np.ndarray:
        import pandas as pd

        cells = self._filled(role)
        if cells.dtype.kind in "biuf":
            return cells.to_numpy(np.float32 if cells.to_numpy().dtype == np.float32 else float)
        codes, distinct = pd.factorize(cells.astype(object))
        parsed = np.array([_number(cell) for cell in distinct])[codes]
        for position in np.flatnonzero(np.isnan(parsed))[:1]:
            comma = re.fullmatch(r"[-+]?[\d.]*,[\d.,]+", str(cells.iloc[position]))
            hint = "; tell pandas what the comma means, with decimal=',' or thousands=','"
            self.refuse(role, np.isnan(parsed), f"which is not a number{hint if comma else ''}")
        return parsed

    def flags(self, role: str) -> np.ndarray:
        cells = self._filled(role)
        if cells.dtype.kind not in "biuf":
            cells = cells.astype(str).str.lower().str.removesuffix(".0").map(_FLAGS)
        self.refuse(role, ~cells.astype(float).isin((0, 1)), "which is neither true nor false")
        return cells.to_numpy(bool)

    def numbered(self, *roles: str) -> tuple[list[Hashable], list[np.ndarray]]:
        """The labels that these columns share, and each column as positions among them.

        Numbers come in ascending order, so that 0, 1, 2, ... stay what they are. Other labels come
        in order of appearance.
        """
        import pandas as pd

        hint = "; if the file says None or NA there, read it with keep_default_na=False"
        codes, distinct = {}, {}
        for role in roles:
            codes[role], found = pd.factorize(self._filled(role, hint))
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

    def _united(self, distinct: dict[str, Any], codes: dict[str, np.ndarray]) -> tuple[list, list]:
        """The labels of all the columns, and the places among them of each column's own."""
        own = {role: found.tolist() for role, found in distinct.items()}
        if parsed := {
            x for role in own if self._cells[role].dtype.kind in "iuf" for x in own[role]
        }:
            own = {role: self._matched(role, own[role], codes[role], parsed) for role in own}
        labels = list(dict.fromkeys(label for found in own.values() for label in found))
        if all(issubclass(kind, numbers.Real) for kind in set(map(type, labels))):
            labels.sort()
        number = {label: position for position, label in enumerate(labels)}
        return labels, [[*map(number.get, found)] for found in own.values()]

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


def _plain(header: Hashable) -> str:
    """'Next State', 'next-state' and 'nextState' are one header."""
    return re.sub(r"[\W_]", "", str(header)).casefold()


def _position(frame: Any, header: Hashable) -> int | None:
    headers = list(frame.columns)
    found = [i for i, name in enumerate(headers) if name == header] or [
        i for i, name in enumerate(headers) if _plain(name) == _plain(header)
    ]
    if not found:
        return None
    # pandas renames a repeated header "x" to "x.1".
    found += [i for i, name in enumerate(headers) if name == f"{headers[found[0]]}.1"]
    if len(found) > 1:
        listed = " and ".join(repr(headers[i]) for i in found)
        raise ValueError(f"columns {listed} could both be {header!r}; drop or rename one")
    return found[0]


def _missing(frame: Any, role: str, header: Hashable) -> ValueError:
    headers, top = list(frame.columns), frame.head(20).reset_index()
    hint = f"name the right one with {role}=..."
    for separator in ";\t|,":
        if any(_plain(header) in map(_plain, str(name).split(separator)) for name in headers):
            hint = f"read the file with sep={separator!r}"
    if any(_plain(cell) == _plain(header) for cell in top.to_numpy(object).flat):
        hint = "the header seems to be further down, so read the file with skiprows=..."
    shown = ", ".join(map(repr, headers[:12])) + (", ..." if len(headers) > 12 else "")
    return ValueError(f"the table has no column {header!r}, only {shown}; {hint}")


def _tidy(cells: Any) -> Any:
    """Text without the spaces around it; empty text is blank."""
    import pandas as pd

    if cells.dtype.kind != "O":
        return cells
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:
        raise ValueError(
            f"column {cells.name!r} holds lists or arrays; a label can be a tuple instead"
        ) from None
    tidied = [(cell.strip() or None) if isinstance(cell, str) else cell for cell in distinct]
    # A blank has code -1, which picks the last entry.
    return pd.Series(np.fromiter([*tidied, None], object)[codes], dtype=object)


def _restore(cells: Any) -> Any:
    """Undo pandas' widening of integers to floats, which a blank row causes."""
    if cells.dtype == np.float64 and ((cells % 1 == 0) & (abs(cells) < 2**53)).all():
        return cells.astype(np.int64)
    return cells


def _number(cell: Any) -> float:
    try:
        return float(cell.replace("\N{MINUS SIGN}", "-") if isinstance(cell, str) else cell)
    except (TypeError, ValueError):
        return np.nan
